"""Activations. Decompositions use only ops that have integer kernels, where that is possible."""

import math

from npubridge.converters import shapes
from npubridge.converters.onnx.operands import number, one_of, onnx_op, positions
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.tensor import Tensor


@onnx_op("Relu")
def relu(b: Builder, x: Tensor) -> Tensor:
    return b.maximum(x, 0)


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


@onnx_op("LeakyRelu")
def leaky_relu(b: Builder, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return b.prelu(x, alpha)


@onnx_op("PRelu")
def prelu(b: Builder, x: Tensor, slope: Tensor) -> Tensor:
    return b.prelu(x, slope)


@onnx_op("ThresholdedRelu")
def thresholded_relu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return b.where(b.binary("greater", x, alpha), x, 0) if alpha else b.relu(x)


@onnx_op("Shrink")
def shrink(b: Builder, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    above = b.where(b.binary("greater", x, lambd), b.sub(x, bias), 0)
    return b.where(b.binary("less", x, -lambd), b.add(x, bias), above)


@onnx_op("Sigmoid")
def sigmoid(b: Builder, x: Tensor) -> Tensor:
    return b.unary("sigmoid", x)


@onnx_op("Tanh")
def tanh(b: Builder, x: Tensor) -> Tensor:
    return b.unary("tanh", x)


@onnx_op("HardSigmoid")
def hard_sigmoid(b: Builder, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return b.hard_sigmoid(x, alpha, beta)


@onnx_op("HardSwish")
def hard_swish(b: Builder, x: Tensor) -> Tensor:
    return b.unary("hard_swish", x)


@onnx_op("Swish")
def swish(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return b.unary("swish", x) if alpha == 1 else b.mul(x, b.unary("sigmoid", b.mul(x, alpha)))


@onnx_op("Gelu")
def gelu(b: Builder, x: Tensor, *, approximate: str = "none") -> Tensor:
    one_of("approximate", approximate, ("none", "tanh"))
    return b.gelu(x, approximate == "tanh")


@onnx_op("SwiGLU")
def swiglu(b: Builder, gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return b.mul(swish(b, gate, alpha=alpha), x)


@onnx_op("GeGLU")
def geglu(b: Builder, gate: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return b.mul(gelu(b, gate, approximate=approximate), x)


@onnx_op("Elu")
def elu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    # The builtin is negative exactly where x is, so a slope on its result scales that side.
    return b.unary("elu", x) if alpha == 1 else b.prelu(b.unary("elu", x), alpha)


@onnx_op("Selu")
def selu(
    b: Builder, x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return b.mul(elu(b, x, alpha=alpha), gamma)


@onnx_op("Celu")
def celu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    if alpha > 0:
        return b.mul(b.unary("elu", b.div(x, alpha)), alpha)
    falling = b.mul(b.sub(b.unary("exp", b.div(b.minimum(x, 0), alpha)), 1), alpha)
    return b.add(b.relu(x), falling)


@onnx_op("Softplus")
def softplus(b: Builder, x: Tensor) -> Tensor:
    """relu(x) + log(1 + exp(-|x|)), which cannot overflow."""
    small = b.unary("exp", b.mul(b.unary("abs", x), -1))
    return b.add(b.relu(x), b.unary("log", b.add(small, 1)))


@onnx_op("Softsign")
def softsign(b: Builder, x: Tensor) -> Tensor:
    root = b.unary("rsqrt", b.add(b.unary("abs", x), 1))
    return b.mul(b.mul(x, root), root)


@onnx_op("Mish")
def mish(b: Builder, x: Tensor) -> Tensor:
    """With s = sigmoid(-x), tanh(softplus(x)) is (1 - s * s) / (1 + s * s)."""
    falling = b.unary("sigmoid", b.mul(x, -1))
    square = b.mul(falling, falling)
    root = b.unary("rsqrt", b.add(square, 1))
    return b.mul(x, b.mul(b.sub(1, square), b.mul(root, root)))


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
