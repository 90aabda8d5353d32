"""Activations."""

import math

from npubridge.converters.common import activations, shapes
from npubridge.converters.common.operands import number, one_of, positions
from npubridge.converters.onnx.operands import onnx_op
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.tensor import Tensor

onnx_op("Elu")(activations.elu)
onnx_op("HardSigmoid")(activations.hard_sigmoid)
onnx_op("LeakyRelu")(activations.leaky_relu)
onnx_op("Mish")(activations.mish)
onnx_op("Relu")(activations.relu)
onnx_op("Selu")(activations.selu)
onnx_op("Sigmoid")(activations.sigmoid)
onnx_op("Softplus")(activations.softplus)
onnx_op("Softsign")(activations.softsign)
onnx_op("Swish")(activations.swish)
onnx_op("Tanh")(activations.tanh)
onnx_op("ThresholdedRelu")(activations.thresholded_relu)


@onnx_op("Clip")
def clip(
    b: Builder, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    live = any(isinstance(bound, Tensor) and not bound.is_constant for bound in (min, max))
    if x.dtype == "float32" and not live:
        low = -math.inf if min is None else number(min)
        return b.clip(x, low, math.inf if max is None else number(max))
    x = x if min is None else b.maximum(x, min)
    return x if max is None else b.minimum(x, max)


@onnx_op("PRelu")
def prelu(b: Builder, x: Tensor, slope: Tensor) -> Tensor:
    return b.prelu(x, slope)


@onnx_op("Shrink")
def shrink(b: Builder, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    above = b.where(b.binary("greater", x, lambd), b.sub(x, bias), 0)
    return b.where(b.binary("less", x, -lambd), b.add(x, bias), above)


@onnx_op("HardSwish")
def hard_swish(b: Builder, x: Tensor) -> Tensor:
    return b.unary("hard_swish", x)


@onnx_op("Gelu")
def gelu(b: Builder, x: Tensor, *, approximate: str = "none") -> Tensor:
    one_of("approximate", approximate, ("none", "tanh"))
    return b.gelu(x, approximate == "tanh")


@onnx_op("SwiGLU")
def swiglu(b: Builder, gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return b.mul(activations.swish(b, gate, alpha=alpha), x)


@onnx_op("GeGLU")
def geglu(b: Builder, gate: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return b.mul(gelu(b, gate, approximate=approximate), x)


@onnx_op("Celu")
def celu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    if alpha > 0:
        return b.mul(b.unary("elu", b.div(x, alpha)), alpha)
    falling = b.mul(b.sub(b.unary("exp", b.div(b.minimum(x, 0), alpha)), 1), alpha)
    return b.add(b.relu(x), falling)


@onnx_op("Softmax", "LogSoftmax", "Hardmax")
def softmax(b: Builder, x: Tensor, *, axis: int | None = None, node: Node) -> Tensor:
    def along(x: Tensor, axis: int) -> Tensor:
        if node.op_type != "Hardmax":
            return b.softmax(x, axis, log=node.op_type == "LogSoftmax")
        places = positions(b, x.shape[axis], axis, x.rank)
        return b.cast(b.binary("equal", b.arg_extreme(x, axis, dtype="int32"), places), "float32")

    axis = positive_axis((-1 if node.opset >= 13 else 1) if axis is None else axis, x.rank)
    if node.opset >= 13 or math.prod(x.shape[axis + 1 :]) == 1:
        return along(x, axis)
    # Old opsets normalize over the axis and all after it together.
    return b.reshape(along(shapes.flatten(b, x, axis), axis), x.shape)
