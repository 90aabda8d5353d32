"""Splitting ops that are too large for a target into tiles."""

import math

from npubridge.ir.builder import Builder
from npubridge.ir.ops.spatial import NO_PADS
from npubridge.ir.rewrite import Rule, rule
from npubridge.ir.tensor import Tensor
from npubridge.layout.views import write_view

_MAX_TILES = 32


def _tiles(b: Builder, op: Tensor, axis: int, limit: int) -> list[Tensor] | None:
    """Even slices of the op's input, such that the op gives at most `limit` elements for each."""
    x = op.inputs[0]
    extent = x.shape[axis]
    widest = extent * limit // op.size
    if not widest or not 1 < (count := math.ceil(extent / widest)) <= _MAX_TILES:
        return None
    width = math.ceil(extent / count)
    return [b.slice(x, {axis: slice(start, start + width)}) for start in range(0, extent, width)]


def resize_in_tiles(limit: int) -> Rule:
    @rule("resize", name="resize_in_tiles")
    def tiled(b: Builder, op: Tensor) -> Tensor | None:
        """A large resize works on a share of the channels at a time."""
        tiles = _tiles(b, op, 3, limit)
        return b.concat([b.like(op, tile) for tile in tiles], 3) if tiles else None

    return tiled


@rule("resize")
def resize_by_image(b: Builder, op: Tensor) -> Tensor | None:
    """A resize of a batch works on one image at a time."""
    tiles = _tiles(b, op, 0, op.size // op.shape[0])
    return b.concat([b.like(op, tile) for tile in tiles], 0) if tiles else None


def transpose_in_tiles(limit: int) -> Rule:
    @rule("view", "transpose", name="transpose_in_tiles")
    def tiled(b: Builder, op: Tensor) -> Tensor | None:
        """A large transpose works on a share of its longest axis at a time."""
        # The CPU can transpose an input before the accelerator starts, which is the surer way.
        if op.size <= limit or _is_input(op.inputs[0]):
            return None
        if op.op == "view":
            return write_view.function(b, op) if op.attrs["shuffle"].moves else None
        shape, perm = op.inputs[0].shape, op.attrs["perm"]
        axis = shape.index(max(shape))
        tiles = _tiles(b, op, axis, limit)
        return b.concat([b.like(op, tile) for tile in tiles], perm.index(axis)) if tiles else None

    return tiled


def _is_input(x: Tensor) -> bool:
    return _is_input(x.inputs[0]) if x.op in ("pin", "reshape", "view") else x.op == "input"


@rule("slice")
def stride_as_pool(b: Builder, op: Tensor) -> Tensor | None:
    """A slice with strides along height and width becomes a max pool with a 1x1 window."""
    ranges: tuple[range, ...] = op.attrs["ranges"]
    steps = tuple(indices.step for indices in ranges)
    if op.rank != 4 or op.dtype != "float32" or (steps[0], steps[3]) != (1, 1) or max(steps) == 1:
        return None
    spans = {axis: slice(indices.start, indices[-1] + 1) for axis, indices in enumerate(ranges)}
    x = b.slice(op.inputs[0], spans)
    return b.op("max_pool", x, kernel=(1, 1), strides=steps[1:3], pads=NO_PADS)
