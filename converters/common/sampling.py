"""Reading an image at computed positions."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product

import numpy as np

from npubridge.converters.common.operands import one_of, positions
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor
from npubridge.ir.windowing import Window

# The element that each point reads along one axis, and its weight.
Tap = tuple[Tensor, Tensor]
_MAX_SPATIAL_AXES = 3


def grid_sample(
    b: Builder,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    one_of("mode", mode, ("linear", "bilinear", "nearest"))
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    batch, channels, *extents = x.shape
    fits = grid.rank == x.rank and (grid.shape[0], grid.shape[-1]) == (batch, len(extents))
    fits = fits and len(extents) <= _MAX_SPATIAL_AXES
    require(fits, f"the grid {list(grid.shape)} does not fit {list(x.shape)}")
    points = b.reshape(grid, (batch, -1, len(extents)))
    # For each axis, the elements that a point reads: their flat offsets and their weights.
    taps = []
    for axis, extent in enumerate(extents):
        unit = b.take(points, [len(extents) - 1 - axis], -1)  # the grid lists x before y
        if padding_mode == "reflection":
            unit = b.sub(b.unary("abs", b.sub(b.binary("floor_mod", b.sub(unit, 1), 4), 2)), 1)
        at = b.add(b.mul(unit, (extent - bool(align_corners)) / 2), (extent - 1) / 2)
        # Zero padding is a real border, of one element before the image and two after it.
        first, last = (-1, extent) if padding_mode == "zeros" else (0, extent - 1)
        at = b.clip(at, first, last)
        stride = math.prod(n + 3 for n in extents[axis + 1 :])
        whole = b.unary("round" if mode == "nearest" else "floor", at)
        offset = b.mul(b.add(index_within(b, whole, first, last), 1), stride)
        if mode == "nearest":
            taps.append([(offset, b.constant(1.0))])
        else:
            past = b.sub(at, whole)
            taps.append([(offset, b.sub(1, past)), (b.add(offset, stride), past)])
    bordered = b.pad(b.move_axis(x, 1, -1), [(0, 0), *[(1, 2)] * len(extents), (0, 0)])
    values = _blended(b, bordered, taps)
    return b.move_axis(b.reshape(values, (*grid.shape[:-1], channels)), -1, 1)


def affine_grid(b: Builder, theta: Tensor, extents: Ints, *, align_corners: bool = False) -> Tensor:
    """The grid [N, *extents, axes] for `grid_sample`, from matrices [N, axes, axes + 1]."""
    rank = len(extents)
    require(theta.shape[1:] == (rank, rank + 1), f"{list(theta.shape)} holds no affine maps")
    check_size((*extents, rank + 1))
    lines = [(2 * np.arange(n) + 1 - n) / max(1, n - align_corners) for n in extents]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(extents)])
    moved = b.matmul(theta, points.reshape(rank + 1, -1))
    return b.reshape(b.move_axis(moved, 1, -1), (-1, *extents, rank))


def deform_conv(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Window,
    offset_groups: int,
) -> Tensor:
    """A convolution whose kernel elements each read at an offset, and are scaled by the mask.

    The offset's channels count (group, kernel element, axis), and the mask's the first two.
    """
    (batch, channels), extents = x.shape[:2], x.shape[2:]
    counts, size, rank = window.counts(extents), math.prod(window.kernel), len(extents)
    fits = offset.shape == (batch, offset_groups * size * rank, *counts)
    fits = fits and channels % offset_groups == 0 and rank <= _MAX_SPATIAL_AXES
    require(fits, f"the offsets {list(offset.shape)} do not fit {list(x.shape)}")
    images, points = batch * offset_groups, math.prod(counts)

    def by_point(t: Tensor) -> Tensor:
        """[images, windows * kernel elements, the rest]"""
        grouped = b.move_axis(b.reshape(t, (images, -1, points)), -1, 1)
        return b.reshape(grouped, (images, points * size, -1))

    taps, shifts = [], by_point(offset)
    for axis, extent in enumerate(extents):
        starts = np.indices(counts)[axis].reshape(-1, 1) * window.strides[axis]
        steps = np.indices(window.kernel)[axis].ravel() * window.dilations[axis]
        plain = (starts + steps - window.pads[axis][0]).reshape(-1, 1)
        # Positions stay whole numbers, so only the small offsets are ever rounded.
        shift = b.take(shifts, [axis], -1)
        whole, reach = b.unary("floor", shift), extent + int(np.abs(plain).max()) + 2
        index = b.add(b.cast(b.clip(whole, -reach, reach), "int32"), plain + 2)
        stride, past = math.prod(n + 4 for n in extents[axis + 1 :]), b.sub(shift, whole)
        place = b.mul(index_within(b, index, 0, extent + 2), stride)
        taps.append([(place, b.sub(1, past)), (b.add(place, stride), past)])
    if mask is not None:
        taps.append([(b.constant(0, "int32"), by_point(mask))])
    planes = b.move_axis(b.reshape(x, (images, -1, *extents)), 1, -1)
    # With a border of two zeros, a point that is held at the border reads nothing but zeros.
    read = _blended(b, b.pad(planes, [(0, 0), *[(2, 2)] * rank, (0, 0)]), taps)
    read = b.transpose(b.reshape(read, (batch, offset_groups, points, size, -1)), (0, 3, 1, 4, 2))
    groups = channels // weight.shape[1]
    columns = b.move_axis(b.reshape(read, (batch, size, groups, -1, points)), 1, 2)
    kernel = b.reshape(b.move_axis(weight, 1, -1), (weight.shape[0], -1, *[1] * rank))
    return b.conv(b.reshape(columns, (batch, -1, *counts)), kernel, bias)


def index_within(b: Builder, whole: Tensor, first: int, last: int) -> Tensor:
    """As int32. NaN passes a float clip, and rounding can; a gather would abort on either."""
    if first == last:
        return b.expand(b.constant(first, "int32"), whole.shape)
    return b.minimum(b.maximum(b.cast(whole, "int32"), first), last)


def _blended(b: Builder, images: Tensor, taps: Sequence[Sequence[Tap]]) -> Tensor:
    """[N, points, C] from channels-last images. Each tap is a flat offset [N, points, 1]."""
    batch, pixels = images.shape[0], b.reshape(images, (-1, images.shape[-1]))
    starts = b.mul(positions(b, batch, 0, 3), pixels.shape[0] // batch)
    terms = []
    for corner in product(*taps):
        offsets, weights = zip(*corner, strict=True)
        read = b.take(pixels, b.squeeze(reduce(b.add, offsets, starts), [-1]), 0)
        terms.append(b.mul(read, reduce(b.mul, weights)))
    return reduce(b.add, terms)
