"""Ops that read elements by index."""

import math

import numpy as np

from npubridge.converters.common.indexing import flat_places, trilu
from npubridge.converters.common.operands import number, positions
from npubridge.converters.onnx.operands import onnx_op
from npubridge.ir.arranger import MAX_INDICES, positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

onnx_op("Trilu")(trilu)


@onnx_op("Gather")
def gather(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return b.take(x, from_start(b, indices, x.shape[positive_axis(axis, x.rank)]), axis)


@onnx_op("GatherElements")
def gather_elements(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return b.take(b.reshape(x, [-1]), element_places(b, x, indices, axis), 0)


@onnx_op("GatherND")
def gather_nd(b: Builder, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rows, places = rows_and_places(b, x, indices, batch_dims)
    return b.take(rows, places, 0)


@onnx_op("Compress")
def compress(b: Builder, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    check_size(condition.shape, MAX_INDICES)
    chosen = np.flatnonzero(condition.value)
    return b.take(b.reshape(x, [-1]), chosen, 0) if axis is None else b.take(x, chosen, axis)


@onnx_op("OneHot")
def one_hot(
    b: Builder, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    count, along = int(number(depth)), positive_axis(axis, indices.rank + 1)
    chosen = b.unsqueeze(b.cast(indices, "int32"), [along])
    places = positions(b, count, along, chosen.rank)
    hits = (b.binary("equal", chosen, p) for p in (places, b.sub(places, count)))
    return b.where(b.binary("logical_or", *hits), b.take(values, 1, 0), b.take(values, 0, 0))


def from_start(b: Builder, indices: Tensor, extent: int) -> Tensor:
    """Negative indices count from the end, which TFLite's do not."""
    require("int" in indices.dtype, f"the indices are {indices.dtype}, not integers")
    if indices.is_constant:
        inside = not indices.size or -extent <= indices.value.min() <= indices.value.max() < extent
        require(inside, f"an index is outside an axis of {extent} elements")
    origin = indices
    while origin.op in ("cast", "view", "slice", "tile"):
        origin = origin.inputs[0]
    narrow = b.cast(indices, "int32")
    if origin.op in ("arg_max", "arg_min", "top_indices"):
        return narrow
    return b.binary("floor_mod", narrow, extent)


def element_places(b: Builder, x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis = positive_axis(axis, x.rank)
    fits = indices.rank == x.rank and all(
        indices.shape[other] <= x.shape[other] for other in range(x.rank) if other != axis
    )
    require(fits, f"indices {list(indices.shape)} do not fit {list(x.shape)}")
    coordinates = [
        from_start(b, indices, x.shape[axis]) if other == axis else positions(b, n, other, x.rank)
        for other, n in enumerate(indices.shape)
    ]
    return flat_places(b, coordinates, x.shape)


def rows_and_places(b: Builder, x: Tensor, indices: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """x with its indexed axes merged into the first, and the indices as positions along that."""
    fits = 0 <= batch < indices.rank and indices.shape[:batch] == x.shape[:batch]
    fits = fits and 0 < indices.shape[-1] <= x.rank - batch
    require(fits, f"indices {list(indices.shape)} do not fit {list(x.shape)}")
    extents = x.shape[: batch + indices.shape[-1]]
    coordinates = [
        positions(b, extent, axis, indices.rank - 1)
        if axis < batch
        else from_start(b, b.take(indices, axis - batch, -1), extent)
        for axis, extent in enumerate(extents)
    ]
    rows = b.reshape(x, (math.prod(extents), *x.shape[len(extents) :]))
    return rows, flat_places(b, coordinates, extents)
