"""Activations."""

import math
from collections.abc import Callable

from npubridge.converters.common import activations
from npubridge.converters.common.operands import number, one_of
from npubridge.converters.paddle.operands import Number, channel_axis, paddle_op
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

# From here on, softplus(x) is x to within the rounding of float32.
_SOFTPLUS_IS_LINEAR = 14.0

paddle_op("sigmoid")(activations.sigmoid)
paddle_op("tanh")(activations.tanh)


@paddle_op("relu")
def relu(b: Builder, x: Tensor) -> Tensor:
    return b.relu(x)


@paddle_op("relu6")
def relu6(b: Builder, x: Tensor, *, threshold: float = 6.0) -> Tensor:
    return b.clip(x, 0.0, threshold)


@paddle_op("clip")
def clip(b: Builder, x: Tensor, min: Number = -math.inf, max: Number = math.inf) -> Tensor:
    low, high = number(min), number(max)
    if x.dtype == "float32":
        return b.clip(x, low, high)
    # An open bound is the type's own limit, which is past it once stored as a float.
    x = b.maximum(x, int(low)) if low > -(2**31) + 1 else x
    return b.minimum(x, int(high)) if high < 2**31 - 128 else x


@paddle_op("hardtanh")
def hardtanh(b: Builder, x: Tensor, *, t_min: float = 0.0, t_max: float = 24.0) -> Tensor:
    return b.clip(x, t_min, t_max)


@paddle_op("leaky_relu")
def leaky_relu(b: Builder, x: Tensor, *, negative_slope: float = 0.02) -> Tensor:
    return b.prelu(x, negative_slope)


@paddle_op("prelu")
def prelu(
    b: Builder, x: Tensor, alpha: Tensor, *, mode: str = "all", data_format: str = "NCHW"
) -> Tensor:
    one_of("mode", mode, ("all", "channel", "element"))
    if mode == "element":
        return b.prelu(x, b.reshape(alpha, x.shape[1:]))
    trailing = max(0, x.rank - 2) if channel_axis(data_format) == 1 else 0
    return b.prelu(x, b.reshape(alpha, () if mode == "all" else (-1, *[1] * trailing)))


@paddle_op("hardsigmoid")
def hardsigmoid(b: Builder, x: Tensor, *, slope: float = 0.2, offset: float = 0.5) -> Tensor:
    return b.hard_sigmoid(x, slope, offset)


@paddle_op("hardswish")
def hardswish(
    b: Builder, x: Tensor, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Tensor:
    if (threshold, scale, offset) == (6, 6, 3):
        return b.unary("hard_swish", x)
    return b.mul(x, b.div(b.clip(b.add(x, offset), 0.0, threshold), scale))


@paddle_op("swish", "silu")
def swish(b: Builder, x: Tensor, *, beta: float = 1.0) -> Tensor:
    return activations.swish(b, x, alpha=beta)


@paddle_op("gelu")
def gelu(b: Builder, x: Tensor, *, approximate: bool = False) -> Tensor:
    return b.gelu(x, approximate)


@paddle_op("elu")
def elu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activations.elu(b, x, alpha=alpha)


@paddle_op("selu")
def selu(b: Builder, x: Tensor, *, scale: float, alpha: float) -> Tensor:
    return activations.selu(b, x, alpha=alpha, gamma=scale)


@paddle_op("softplus")
def softplus(b: Builder, x: Tensor, *, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    scaled = b.mul(x, beta)
    smooth = b.div(activations.softplus(b, scaled), beta)
    if threshold >= _SOFTPLUS_IS_LINEAR:
        return smooth
    return b.where(b.binary("greater", scaled, threshold), x, smooth)


@paddle_op("mish")
def mish(b: Builder, x: Tensor, *, lambda_: float = 20.0) -> Tensor:
    require(lambda_ >= _SOFTPLUS_IS_LINEAR, f"its threshold is {lambda_}, not the usual 20")
    return activations.mish(b, x)


@paddle_op("softmax", "log_softmax")
def softmax(b: Builder, x: Tensor, *, axis: int = -1, node: Node) -> Tensor:
    return b.softmax(x, axis, log=node.op_type == "log_softmax")


_FUSED: dict[str, Callable[[Builder, Tensor], Tensor]] = {
    "": lambda b, x: x,
    "relu": relu,
    "sigmoid": activations.sigmoid,
    "tanh": activations.tanh,
}


def fused_activation(b: Builder, x: Tensor, name: str) -> Tensor:
    """The activation that an optimised model names in an attribute of the op before it."""
    one_of("fused activation", name, list(_FUSED))
    return _FUSED[name](b, x)
