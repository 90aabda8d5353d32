"""Rearrangements that frameworks share."""

import math
from collections.abc import Sequence

from npubridge.ir.arranger import Ints, positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


def reshape(b: Builder, x: Tensor, shape: Ints) -> Tensor:
    """0 copies the extent of that axis of x, and -1 stands for what is left."""
    require(0 not in shape[x.rank :], f"shape {list(shape)} copies an axis that the input lacks")
    return b.reshape(x, [extent or x.shape[axis] for axis, extent in enumerate(shape)])


def flatten(b: Builder, x: Tensor, first: int, last: int = -1) -> Tensor:
    """Merge the axes from `first` to `last`, both included."""
    shape = x.shape or (1,)
    start, stop = positive_axis(first, len(shape)), positive_axis(last, len(shape)) + 1
    require(start < stop, f"axis {first} comes after axis {last}")
    return b.reshape(x, (*shape[:start], math.prod(shape[start:stop]), *shape[stop:]))


def as_matrix(b: Builder, x: Tensor, axis: int) -> Tensor:
    """The axes before `axis` become the rows, and the others the columns."""
    require(abs(axis) <= x.rank, f"axis {axis} is outside a tensor of rank {x.rank}")
    return b.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def depth_to_space(b: Builder, x: Tensor, block: int, *, blocks_first: bool) -> Tensor:
    """Of NCHW. Channels count (row, column, channel) if `blocks_first`, else as pixel shuffle."""
    fits = x.rank == 4 and block > 0 and x.shape[1] % block**2 == 0
    require(fits, f"the channels of {list(x.shape)} do not fill blocks of {block} by {block}")
    batch, channels, height, width = x.shape
    depth = channels // block**2
    if blocks_first:
        x = b.move_axis(b.reshape(x, (batch, block, block, depth, height, width)), 3, 1)
    x = b.transpose(b.reshape(x, (batch, depth, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    return b.reshape(x, (batch, depth, height * block, width * block))


def space_to_depth(b: Builder, x: Tensor, block: int, *, blocks_first: bool) -> Tensor:
    """The inverse of `depth_to_space`."""
    fits = x.rank == 4 and block > 0 and x.shape[2] % block == x.shape[3] % block == 0
    require(fits, f"{list(x.shape)} does not divide into blocks of {block} by {block}")
    batch, depth, height, width = *x.shape[:2], x.shape[2] // block, x.shape[3] // block
    x = b.reshape(x, (batch, depth, height, block, width, block))
    x = b.transpose(x, (0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4))
    return b.reshape(x, (batch, depth * block**2, height, width))


def stack(b: Builder, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return b.concat([b.unsqueeze(part, [axis]) for part in parts], axis)


def unstack(b: Builder, x: Tensor, axis: int) -> list[Tensor]:
    return [b.take(x, index, axis) for index in range(x.shape[positive_axis(axis, x.rank)])]
