"""Reading an image at computed positions."""

import math
from functools import reduce
from itertools import product

from npubridge.converters.common.operands import one_of, positions
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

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
        # NaN passes the clip above, and rounding can. A gather aborts on an index out of range.
        index = b.minimum(b.maximum(b.cast(whole, "int32"), first), last)
        offset = b.mul(b.add(index, 1), stride)
        if mode == "nearest":
            taps.append([(offset, b.constant(1.0))])
        else:
            past = b.sub(at, whole)
            taps.append([(offset, b.sub(1, past)), (b.add(offset, stride), past)])
    bordered = b.pad(b.move_axis(x, 1, -1), [(0, 0), *[(1, 2)] * len(extents), (0, 0)])
    pixels = b.reshape(bordered, (-1, channels))
    starts = b.mul(positions(b, batch, 0, 3), pixels.shape[0] // batch)
    terms = []
    for corner in product(*taps):
        offsets, weights = zip(*corner, strict=True)
        read = b.take(pixels, b.squeeze(reduce(b.add, offsets, starts), [-1]), 0)
        terms.append(b.mul(read, reduce(b.mul, weights)))
    return b.move_axis(b.reshape(reduce(b.add, terms), (*grid.shape[:-1], channels)), -1, 1)
