"""Resize in all its modes, and Upsample, which it replaced."""

from collections.abc import Sequence

import numpy as np

from npubridge.converters.common import resizing
from npubridge.converters.common.operands import ints, one_of
from npubridge.converters.common.quantized_values import through_float
from npubridge.converters.onnx.operands import onnx_op
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import Ints, positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.resampling import resample
from npubridge.ir.tensor import Array, Tensor

_TRANSFORMATIONS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", "tf_crop_and_resize",
)  # fmt: skip


@onnx_op("Upsample")
def upsample(
    b: Builder, x: Tensor, scales: Tensor | Sequence[float], *, mode: str = "nearest"
) -> Tensor:
    one_of("mode", mode, ("nearest", "linear", "bilinear"))
    weights = {}
    for axis, (new, scale) in enumerate(_scaled(x.shape, b.constant(scales).value)):
        old = x.shape[axis]
        if scale == 1:
            continue
        at = resizing.source_coordinates("asymmetric", old, new, scale)
        if mode == "nearest":
            weights[axis] = resizing.nearest_weights(at, old, "floor" if scale > 1 else "ceil")
        else:
            weights[axis] = resizing.linear_weights(at, old)
    return through_float(b, x, lambda real: resample(b, real, weights))


@onnx_op("Resize")
def resize(
    b: Builder,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: resizing.Rounding = "round_prefer_floor",
    node: Node,
) -> Tensor:
    if node.opset < 11 and roi is not None:  # there, the second input holds the scales
        return upsample(b, x, roi, mode=mode)
    transformation = coordinate_transformation_mode
    one_of("mode", mode, ("nearest", "linear", "cubic"))
    one_of("coordinate_transformation_mode", transformation, _TRANSFORMATIONS)
    chosen = [positive_axis(axis, x.rank) for axis in axes or range(x.rank)]
    extents = [x.shape[axis] for axis in chosen]
    if sizes is not None and sizes.size:
        targets = _sized(extents, ints(sizes), keep_aspect_ratio_policy)
    else:
        targets = _scaled(extents, np.ones(0) if scales is None else scales.value)
    crops = transformation == "tf_crop_and_resize"
    regions = roi.value.reshape(2, -1).T.tolist() if crops and roi else [[0, 1]] * len(chosen)

    weights, inside = {}, b.constant(1.0)
    for axis, old, (new, scale), region in zip(chosen, extents, targets, regions, strict=True):
        if (new, scale, region) == (old, 1, [0, 1]):
            continue
        at = _coordinates(transformation, old, new, scale, region)
        stretch, exclude = max(1, 1 / scale) if antialias else 1, bool(exclude_outside)
        if mode == "nearest":
            weights[axis] = resizing.nearest_weights(at, old, nearest_mode)
        elif mode == "linear":
            weights[axis] = resizing.linear_weights(
                at, old, stretch=stretch, exclude_outside=exclude
            )
        else:
            weights[axis] = resizing.cubic_weights(
                at, old, cubic_coeff_a, stretch=stretch, exclude_outside=exclude
            )
        if crops:
            within = (at >= 0) & (at <= old - 1)
            inside = b.mul(inside, within.reshape(-1, *[1] * (x.rank - 1 - axis)))
    result = through_float(b, x, lambda real: resample(b, real, weights))
    if inside.value.all():
        return result
    fill = b.cast(b.mul(b.sub(1, inside), extrapolation_value), x.dtype)
    return b.add(b.mul(result, b.cast(inside, x.dtype)), fill)


def _scaled(extents: Ints, scales: Array) -> list[tuple[int, float]]:
    """Each axis's new extent and its scale, which need not be their exact ratio."""
    fits = scales.shape == (len(extents),) and ((scales > 0) & (scales < 2**31)).all()
    require(fits, f"it needs sizes, or a positive scale for each of {len(extents)} axes")
    # The product is rounded to float32 first, so that 10 * 0.7 is 7.
    return [(int(np.float32(s) * n), float(s)) for n, s in zip(extents, scales, strict=True)]


def _sized(extents: Ints, sizes: Ints, policy: str) -> list[tuple[int, float]]:
    one_of("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    require(len(sizes) == len(extents), f"the sizes {list(sizes)} do not fit {list(extents)}")
    ratios = [new / old for old, new in zip(extents, sizes, strict=True)]
    if policy == "stretch":
        return list(zip(sizes, ratios, strict=True))
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(ratio * old + 0.5), ratio) for old in extents]


def _coordinates(
    transformation: str, old: int, new: int, scale: float, region: Sequence[float]
) -> Array:
    positions = resizing.output_positions(old, new)
    if transformation == "tf_crop_and_resize":
        start, end = np.float32(region[0]), np.float32(region[1])
        if new == 1:
            return np.full(1, (start + end) / 2 * (old - 1))
        return start * (old - 1) + positions * (end - start) * (old - 1) / (new - 1)
    if transformation == "tf_half_pixel_for_nn":
        return (positions + 0.5) / np.float32(scale)
    if transformation == "align_corners":
        return resizing.source_coordinates("align_corners", old, new)
    if transformation == "asymmetric" or (transformation == "pytorch_half_pixel" and new == 1):
        return resizing.source_coordinates("asymmetric", old, new, scale)
    centred = transformation == "half_pixel_symmetric"
    offset = (old - new / scale) / 2 if centred else 0
    return resizing.source_coordinates("half_pixel", old, new, scale) + offset
