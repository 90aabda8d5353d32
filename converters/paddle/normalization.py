"""Normalizations."""

import math

from npubridge.converters.common import norms
from npubridge.converters.common.operands import one_of
from npubridge.converters.paddle.operands import (
    channel_axis,
    channels_first,
    paddle_op,
    require_inference,
)
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


@paddle_op("batch_norm")
def batch_norm(
    b: Builder,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    is_test: bool = True,
    use_global_stats: bool = False,
    trainable_statistics: bool = False,
    fuse_with_relu: bool = False,
) -> Tensor:
    require_inference(use_global_stats or (is_test and not trainable_statistics))
    result = norms.batch_norm(b, x, scale, bias, mean, variance, epsilon, channel_axis(data_format))
    return b.relu(result) if fuse_with_relu else result


@paddle_op("affine_channel")
def affine_channel(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, data_layout: str = "NCHW"
) -> Tensor:
    return norms.channel_affine(b, x, scale, bias, channel_axis(data_layout))


@paddle_op("layer_norm")
def layer_norm(
    b: Builder,
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> Tensor:
    """Scale and bias are stored flat."""
    scale, bias = (t and b.reshape(t, x.shape[begin_norm_axis:]) for t in (scale, bias))
    return norms.layer_norm(b, x, scale, bias, begin_norm_axis, epsilon)


@paddle_op("instance_norm")
def instance_norm(
    b: Builder,
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
) -> Tensor:
    return norms.instance_norm(b, x, scale, bias, epsilon)


@paddle_op("group_norm")
def group_norm(
    b: Builder,
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
) -> Tensor:
    return channels_first(
        b, x, data_format, lambda x: norms.group_norm(b, x, scale, bias, groups, epsilon)
    )


@paddle_op("lrn")
def lrn(
    b: Builder,
    x: Tensor,
    *,
    n: int = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    data_format: str = "NCHW",
) -> Tensor:
    """Paddle's alpha weighs the sum of the squares, and ONNX's their mean."""
    require(n % 2 == 1, f"its window of {n} channels has no centre")
    return channels_first(
        b,
        x,
        data_format,
        lambda x: norms.local_response_normalization(
            b, x, size=n, alpha=alpha * n, beta=beta, bias=k
        ),
    )


@paddle_op("norm")
def l2_normalize(b: Builder, x: Tensor, *, axis: int, epsilon: float = 1e-10) -> Tensor:
    """x / sqrt(sum(x * x) + epsilon), which is an RMS norm but for a factor."""
    count = x.shape[axis]
    return b.mul(b.normalize(x, [axis], epsilon / count, centre=False), count**-0.5)


# `epsilon` only guards the gradient.
@paddle_op("p_norm")
def p_norm(
    b: Builder,
    x: Tensor,
    *,
    porder: float = 2.0,
    axis: int = -1,
    keepdim: bool = False,
    asvector: bool = False,
    epsilon: float = 1e-12,
) -> Tensor:
    one_of("porder", porder, (1, 2, math.inf))
    axes = range(x.rank) if asvector else [axis]
    if porder == 2:
        return b.unary("sqrt", b.reduce("sum", b.mul(x, x), axes, keepdims=keepdim))
    return b.reduce("sum" if porder == 1 else "max", b.unary("abs", x), axes, keepdims=keepdim)
