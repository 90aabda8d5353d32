"""Resizes, and sampling at given points."""

from collections.abc import Sequence

import numpy as np

from npubridge.converters.common import resizing
from npubridge.converters.common.operands import one_of
from npubridge.converters.common.sampling import grid_sample
from npubridge.converters.paddle.operands import IntList, channels_first, ints, paddle_op
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.resampling import Taps, resample
from npubridge.ir.tensor import Tensor

_METHODS = ("nearest", "linear", "bilinear", "trilinear", "bicubic")


@paddle_op(*(f"{method}_interp{version}" for method in _METHODS for version in ("", "_v1")))
def interpolate(
    b: Builder,
    x: Tensor,
    out_size: Tensor | None = None,
    size_tensor: IntList | None = None,
    scale_tensor: Tensor | None = None,
    *,
    interp_method: str,
    out_d: int = 0,
    out_h: int = 0,
    out_w: int = 0,
    scale: float | Sequence[float] = (),
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
    node: Node,
) -> Tensor:
    one_of("interp_method", interp_method, _METHODS)
    count = x.rank - 2
    factors = np.ravel(scale if scale_tensor is None else scale_tensor.value).astype(np.float32)
    scaled = size_tensor is None and factors.size > 0 and bool((factors > 0).all())
    factors = np.broadcast_to(factors, count) if scaled else np.zeros(count, np.float32)

    def resized(x: Tensor) -> Tensor:
        olds = x.shape[2:]
        news = ints(size_tensor) or ints(out_size)
        if not news and scaled:
            news = [int(np.float32(old) * f) for old, f in zip(olds, factors, strict=True)]
        news = news or [out_d, out_h, out_w][-count:]
        require(len(news) == count, f"the size {news} does not fit {list(x.shape)}")
        if tuple(news) == olds:
            return x
        weights = {}
        for axis, (old, new, factor) in enumerate(zip(olds, news, factors, strict=True), 2):
            # The first version of these ops forgets the factor once it has the size.
            given = float(factor) if scaled and not node.op_type.endswith("_v1") else None
            weights[axis] = _weights(interp_method, old, new, given, align_corners, align_mode)
        return resample(b, x, weights)

    return channels_first(b, x, data_format, resized)


@paddle_op("grid_sample")
def sample(
    b: Builder,
    x: Tensor,
    grid: Tensor,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Tensor:
    one_of("mode", mode, ["bilinear"])
    return grid_sample(b, x, grid, align_corners=align_corners, padding_mode=padding_mode)


def _weights(
    method: str, old: int, new: int, factor: float | None, align_corners: bool, align_mode: int
) -> Taps:
    positions = resizing.output_positions(old, new)
    # Paddle multiplies by a float32 ratio, whose rounding decides which neighbour is nearest.
    if new == 1:
        ratio = np.float32(0)
    elif align_corners:
        ratio = np.float32((old - 1) / (new - 1))
    else:
        ratio = np.float32(1 / factor if factor else old / new)
    if method == "nearest":
        rounding: resizing.Rounding = "round_prefer_ceil" if align_corners else "floor"
        return resizing.nearest_weights(positions * ratio, old, rounding)
    half_pixel = not align_corners and (align_mode == 0 or method == "bicubic")
    coordinates = (positions + 0.5) * ratio - 0.5 if half_pixel else positions * ratio
    if method == "bicubic":
        return resizing.cubic_weights(coordinates, old)
    return resizing.linear_weights(coordinates, old)
