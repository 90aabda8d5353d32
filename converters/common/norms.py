"""Normalizations. A scale or bias of None is left out."""

import math

from npubridge.converters.common import geometry
from npubridge.ir.arranger import positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


def affine(b: Builder, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if scale is None else b.mul(x, scale)
    return x if bias is None else b.add(x, bias)


def channel_affine(
    b: Builder, x: Tensor, scale: Tensor | None, bias: Tensor | None, axis: int = 1
) -> Tensor:
    """With one scale and one bias for each index along the axis."""
    axis = positive_axis(axis, x.rank)
    shape = (x.shape[axis], *[1] * (x.rank - 1 - axis))
    return affine(b, x, *(t and b.reshape(t, shape) for t in (scale, bias)))


def batch_norm(
    b: Builder,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    axis: int = 1,
) -> Tensor:
    """The inference form, with the channels on `axis`."""
    factor = affine(b, b.unary("rsqrt", b.add(variance, epsilon)), scale, None)
    return channel_affine(b, x, factor, affine(b, b.mul(mean, -1), factor, bias), axis)


def layer_norm(
    b: Builder,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    axis: int,
    epsilon: float,
    *,
    centre: bool = True,
) -> Tensor:
    """Over `axis` and all after it; without `centre`, RMS norm. Scale and bias broadcast."""
    axes = range(positive_axis(axis, x.rank), x.rank)
    return affine(b, b.normalize(x, axes, epsilon, centre=centre), scale, bias)


def statistics(
    b: Builder, x: Tensor, axis: int, epsilon: float, *, centre: bool = True
) -> list[Tensor]:
    """The mean and the inverse standard deviation that a layer norm uses."""
    axes = range(positive_axis(axis, x.rank), x.rank)
    mean = b.reduce("mean", x, axes)
    mean = mean if centre else b.expand(b.constant(0.0), mean.shape)
    variance = b.reduce("mean", b.pow(b.sub(x, mean), 2), axes)
    return [mean, b.unary("rsqrt", b.add(variance, epsilon))]


def instance_norm(
    b: Builder, x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> Tensor:
    """Of [N, C, *spatial]."""
    return channel_affine(b, b.normalize(x, range(2, x.rank), epsilon), scale, bias)


def group_norm(
    b: Builder, x: Tensor, scale: Tensor | None, bias: Tensor | None, groups: int, epsilon: float
) -> Tensor:
    """Of [N, C, *spatial], with a scale and a bias for each channel."""
    batch, channels = x.shape[:2]
    fits = groups > 0 and channels % groups == 0
    require(fits, f"{channels} channels do not divide into {groups} groups")
    # Channels and positions keep axes of their own, so the view moves no data in any layout.
    grouped = b.reshape(x, (batch, groups, channels // groups, math.prod(x.shape[2:])))
    return channel_affine(b, b.reshape(b.normalize(grouped, (2, 3), epsilon), x.shape), scale, bias)


def local_response_normalization(
    b: Builder,
    x: Tensor,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Tensor:
    # A pool over the last axis of [N, 1, positions, C] slides along the channels.
    squares = b.reshape(b.move_axis(b.mul(x, x), 1, -1), (x.shape[0], 1, -1, x.shape[1]))
    pads = [(0, 0), ((size - 1) // 2, size // 2)]
    means = geometry.pool(b, "average", squares, (1, size), pads=pads, count_pads=True)
    means = b.move_axis(b.reshape(means, (x.shape[0], *x.shape[2:], x.shape[1])), -1, 1)
    base = b.add(b.mul(means, alpha), bias)
    if beta == 0.75:
        # The usual exponent needs no power: base ** -0.75 = root * root * rsqrt(root).
        root = b.unary("rsqrt", base)
        return b.mul(x, b.mul(b.mul(root, root), b.unary("rsqrt", root)))
    return b.mul(x, b.pow(base, -beta))
