"""Ops that rearrange elements, and those that make shapes and constants."""

import math
from collections.abc import Sequence

import numpy as np

from npubridge.converters.common import indexing, shapes
from npubridge.converters.common.operands import ints, number, one_of
from npubridge.converters.common.reductions import flipped
from npubridge.converters.tflite.options import tflite_op
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder, PadList
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

_REFLECT, _SYMMETRIC = 0, 1


@tflite_op("RESHAPE")
def reshape(b: Builder, x: Tensor, shape: Tensor | None = None, *, new_shape: Ints = ()) -> Tensor:
    if shape is not None and (shape.rank == 1 or not new_shape):
        return b.reshape(x, ints(shape))
    # Early converters wrote [0] for a scalar.
    return b.reshape(x, () if list(new_shape) == [0] else new_shape)


@tflite_op("SQUEEZE")
def squeeze(b: Builder, x: Tensor, *, squeeze_dims: Ints = ()) -> Tensor:
    return b.squeeze(x, squeeze_dims or [axis for axis, n in enumerate(x.shape) if n == 1])


@tflite_op("EXPAND_DIMS")
def expand_dims(b: Builder, x: Tensor, axis: Tensor) -> Tensor:
    return b.unsqueeze(x, [number(axis)])


@tflite_op("TRANSPOSE")
def transpose(b: Builder, x: Tensor, perm: Tensor) -> Tensor:
    return b.transpose(x, ints(perm))


@tflite_op("CONCATENATION")
def concatenation(b: Builder, *parts: Tensor, axis: int = 0) -> Tensor:
    return b.concat(parts, axis)


@tflite_op("PACK")
def pack(b: Builder, *parts: Tensor, axis: int = 0) -> Tensor:
    return shapes.stack(b, parts, axis)


@tflite_op("UNPACK")
def unpack(b: Builder, x: Tensor, *, num: int = 0, axis: int = 0, node: Node) -> list[Tensor]:
    fits = num == x.shape[axis] <= len(node.outputs)
    require(fits, f"axis {axis} of {list(x.shape)} does not hold {num} parts")
    return shapes.unstack(b, x, axis)


@tflite_op("SPLIT")
def split(b: Builder, axis: Tensor, x: Tensor, *, num_splits: int = 0, node: Node) -> list[Tensor]:
    require(0 < num_splits <= len(node.outputs), f"it does not have {num_splits} results")
    return b.split(x, [x.shape[number(axis)] // num_splits] * num_splits, number(axis))


@tflite_op("SPLIT_V")
def split_v(
    b: Builder, x: Tensor, sizes: Tensor, axis: Tensor, *, num_splits: int = 0
) -> list[Tensor]:
    given = ints(sizes)
    require(len(given) == num_splits, f"{len(given)} sizes do not make {num_splits} parts")
    rest = x.shape[number(axis)] - sum(given) - 1
    return b.split(x, [rest if size == -1 else size for size in given], number(axis))


@tflite_op("PAD", "PADV2")
def pad(b: Builder, x: Tensor, pads: Tensor, value: Tensor | float = 0) -> Tensor:
    return b.pad(x, _pairs(pads), number(value))


@tflite_op("MIRROR_PAD")
def mirror_pad(b: Builder, x: Tensor, pads: Tensor, *, mode: int = _REFLECT) -> Tensor:
    one_of("mode", mode, (_REFLECT, _SYMMETRIC))
    pairs = _pairs(pads)
    fits = all(max(pair) < extent + mode for pair, extent in zip(pairs, x.shape, strict=True))
    require(fits, f"{list(x.shape)} cannot be mirrored by {pairs}")
    if mode == _REFLECT:
        return b.pad(x, pairs, mode="reflect")
    for axis, (before, after) in enumerate(pairs):
        first, last = slice(before), slice(x.shape[axis] - after, None)
        head, tail = (flipped(b, b.slice(x, {axis: side}), axis) for side in (first, last))
        x = b.concat([head, x, tail], axis)
    return x


@tflite_op("TILE")
def tile(b: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    return b.tile(x, ints(repeats))


@tflite_op("BROADCAST_TO")
def broadcast_to(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    return b.expand(x, ints(shape))


@tflite_op("REVERSE_V2")
def reverse(b: Builder, x: Tensor, axes: Tensor) -> Tensor:
    return b.slice(x, dict.fromkeys(ints(axes), slice(None, None, -1)))


@tflite_op("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def depth_and_space(b: Builder, x: Tensor, *, block_size: int = 0, node: Node) -> Tensor:
    move = shapes.depth_to_space if node.op_type == "DEPTH_TO_SPACE" else shapes.space_to_depth
    return b.move_axis(move(b, b.move_axis(x, -1, 1), block_size, blocks_first=True), 1, -1)


@tflite_op("SPACE_TO_BATCH_ND")
def space_to_batch(b: Builder, x: Tensor, block_shape: Tensor, pads: Tensor) -> Tensor:
    x, blocks = b.pad(x, [(0, 0), *_pairs(pads), (0, 0)]), ints(block_shape)
    batch, *extents, channels = x.shape
    counts = [extent // block for extent, block in zip(extents, blocks, strict=True)]
    x = b.reshape(x, (batch, *_interleaved(counts, blocks), channels))
    last = x.rank - 1
    x = b.transpose(x, (*range(2, last, 2), 0, *range(1, last, 2), last))
    return b.reshape(x, (batch * math.prod(blocks), *counts, channels))


@tflite_op("BATCH_TO_SPACE_ND")
def batch_to_space(b: Builder, x: Tensor, block_shape: Tensor, crops: Tensor) -> Tensor:
    (_, *counts, channels), blocks = x.shape, ints(block_shape)
    x, rank = b.reshape(x, (*blocks, -1, *counts, channels)), len(blocks)
    x = b.transpose(x, (rank, *_interleaved(range(rank + 1, 2 * rank + 1), range(rank)), -1))
    extents = [count * block for count, block in zip(counts, blocks, strict=True)]
    x = b.reshape(x, (-1, *extents, channels))
    return b.pad(x, [(0, 0), *((-before, -after) for before, after in _pairs(crops)), (0, 0)])


@tflite_op("SHAPE")
def shape_of(b: Builder, x: Tensor, *, dtype: str) -> Tensor:
    return b.constant(x.shape, dtype)


@tflite_op("RANK")
def rank_of(b: Builder, x: Tensor) -> Tensor:
    return b.constant(x.rank, "int32")


@tflite_op("BROADCAST_ARGS")
def broadcast_args(b: Builder, first: Tensor, second: Tensor) -> Tensor:
    return b.constant(np.broadcast_shapes(ints(first), ints(second)), first.dtype)


@tflite_op("FILL")
def fill(b: Builder, shape: Tensor, value: Tensor) -> Tensor:
    return b.expand(b.reshape(value, ()), ints(shape))


@tflite_op("ZEROS_LIKE")
def zeros_like(b: Builder, x: Tensor) -> Tensor:
    return b.expand(b.constant(0, x.dtype), x.shape)


@tflite_op("RANGE")
def arange(b: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    return indexing.arange(b, start, limit, delta)


def _pairs(pads: Tensor) -> PadList:
    flat = ints(pads)
    require(min(flat, default=0) >= 0, "pads must not be negative")
    return list(zip(flat[::2], flat[1::2], strict=True))


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]
