"""Slices, and ops that read or write elements by index."""

import math

import numpy as np

from npubridge.converters.common.indexing import flat_places, slice_between
from npubridge.converters.common.operands import ints, number, positions
from npubridge.converters.common.run_time_places import write_rows
from npubridge.converters.tflite.options import tflite_op
from npubridge.ir.arranger import Ints, positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


@tflite_op("SLICE")
def slice_by_size(b: Builder, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    sizes = ints(size)
    require(begin.size == len(sizes) == x.rank, f"its bounds do not fit {list(x.shape)}")
    for axis, (count, extent) in enumerate(zip(sizes, x.shape, strict=True)):
        start = _element(b, begin, axis)
        if start.is_constant or count < 0:
            first = number(start)
            stop = extent if count == -1 else first + count
            require(0 <= first <= stop <= extent, f"{first}:{stop} is outside an axis of {extent}")
            x = b.slice(x, {axis: slice(first, stop)})
        elif count != extent:
            x = b.take(x, b.add(positions(b, count), start), axis)
    return x


@tflite_op("STRIDED_SLICE")
def strided_slice(
    b: Builder,
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    strides: Tensor,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Tensor:
    """Each entry is one index of `x[...]` in numpy."""
    steps, axis = ints(strides), 0
    require(begin.size == end.size == len(steps) <= 16, "its bounds differ in length")
    for entry, step in enumerate(steps):
        bit, start = 1 << entry, _element(b, begin, entry)
        if ellipsis_mask & bit:
            axis = x.rank - sum(not new_axis_mask >> i & 1 for i in range(entry + 1, len(steps)))
        elif new_axis_mask & bit:
            x, axis = b.unsqueeze(x, [axis]), axis + 1
        elif shrink_axis_mask & bit:
            index = b.constant(0) if begin_mask & bit else start
            if not index.is_constant:
                index = b.binary("floor_mod", index, x.shape[axis])
            x = b.take(x, index, axis)
        else:
            first = None if begin_mask & bit else start
            stop = None if end_mask & bit else _element(b, end, entry)
            if first and stop and not first.is_constant:
                x = slice_between(b, x, first, stop, axis, step)
            else:
                x = b.slice(x, {axis: slice(first and number(first), stop and number(stop), step)})
            axis += 1
    return x


@tflite_op("GATHER")
def gather(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0, batch_dims: int = 0) -> Tensor:
    axis, indices = positive_axis(axis, x.rank), _as_int32(b, indices)
    batch = batch_dims + indices.rank * (batch_dims < 0)
    fits = 0 <= batch <= axis and indices.shape[:batch] == x.shape[:batch]
    require(fits, f"indices {list(indices.shape)} do not fit {list(x.shape)}")
    if not batch:
        return b.take(x, indices, axis)
    coordinates = [positions(b, x.shape[i], i, indices.rank) for i in range(batch)]
    taken = _at(b, b.move_axis(x, axis, batch), [*coordinates, indices])
    between = range(indices.rank, indices.rank + axis - batch)
    order = (*range(batch), *between, *range(batch, indices.rank), *range(between.stop, taken.rank))
    return b.transpose(taken, order)


@tflite_op("GATHER_ND")
def gather_nd(b: Builder, x: Tensor, indices: Tensor) -> Tensor:
    return _at(b, x, _coordinates(b, indices, x.shape))


@tflite_op("EMBEDDING_LOOKUP")
def embedding_lookup(b: Builder, ids: Tensor, table: Tensor) -> Tensor:
    return b.take(table, _as_int32(b, ids), 0)


@tflite_op("ONE_HOT")
def one_hot(
    b: Builder, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, *, axis: int = 0
) -> Tensor:
    along = positive_axis(axis, indices.rank + 1)
    chosen = b.unsqueeze(_as_int32(b, indices), [along])
    hits = b.binary("equal", chosen, positions(b, number(depth), along, chosen.rank))
    return b.where(hits, b.reshape(on, ()), b.reshape(off, ()))


@tflite_op("SCATTER_ND")
def scatter_nd(b: Builder, indices: Tensor, updates: Tensor, shape: Tensor) -> Tensor:
    """Each row of the result is the sum of the updates that point to it."""
    extents = ints(shape)
    coordinates = _coordinates(b, indices, extents)
    places = b.reshape(flat_places(b, coordinates, extents), (1, -1, 1))
    hits = b.binary("equal", positions(b, math.prod(extents[: len(coordinates)]), 0, 3), places)
    rows = b.reshape(updates, (1, places.size, -1))
    return b.reshape(b.reduce("sum", b.where(hits, rows, 0), [1]), extents)


@tflite_op("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(b: Builder, x: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    """A start is moved as far as it must be for the update to fit."""
    room = np.subtract(x.shape, update.shape)
    require(update.rank == starts.size == x.rank and room.min() >= 0, "the update does not fit")
    if not room.any():
        return update
    axis = int(np.flatnonzero(room)[0])
    start, count = _element(b, starts, axis), update.shape[axis]
    start = b.minimum(b.maximum(start, 0), int(room[axis]))
    old = b.take(x, b.add(positions(b, count), start), axis)
    new = dynamic_update_slice(b, old, update, starts)
    if start.is_constant:
        head, _, tail = b.split(x, [number(start), count, room[axis] - number(start)], axis)
        return b.concat([head, new, tail], axis)
    return write_rows(b, x, new, start, axis)


def _as_int32(b: Builder, indices: Tensor) -> Tensor:
    require("int" in indices.dtype, f"the indices are {indices.dtype}, not integers")
    return b.cast(indices, "int32")


def _element(b: Builder, vector: Tensor, index: int) -> Tensor:
    """One element, which is constant if the part that it was packed from is."""
    while vector.op == "concat" and vector.rank == 1:
        for part in vector.inputs:
            if index < part.size:
                break
            index -= part.size
        vector = part
    return _as_int32(b, b.take(b.reshape(vector, [-1]), index, 0))


def _coordinates(b: Builder, indices: Tensor, extents: Ints) -> list[Tensor]:
    fits = indices.rank and 0 < indices.shape[-1] <= len(extents)
    require(fits, f"indices {list(indices.shape)} do not fit {list(extents)}")
    return [b.take(_as_int32(b, indices), axis, -1) for axis in range(indices.shape[-1])]


def _at(b: Builder, x: Tensor, coordinates: list[Tensor]) -> Tensor:
    rows = b.reshape(x, (-1, *x.shape[len(coordinates) :]))
    return b.take(rows, flat_places(b, coordinates, x.shape), 0)
