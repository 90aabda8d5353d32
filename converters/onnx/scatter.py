"""Writing elements by index, with ops that only read and compare."""

import math

import numpy as np

from npubridge.converters.common.operands import one_of, positions
from npubridge.converters.common.run_time_places import (
    CONSTANT,
    Terms,
    check_comparisons,
    write_lines,
    write_rows,
)
from npubridge.converters.onnx.indexing import element_places, from_start, rows_and_places
from npubridge.converters.onnx.operands import onnx_op
from npubridge.ir.arranger import MAX_INDICES, positive_axis
from npubridge.ir.builder import Builder, Reduction
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require, with_axis
from npubridge.ir.tensor import Array, Tensor

# Of one place by a scatter that combines; each repeat needs ops of its own.
_MAX_REPEATS = 256
_COMBINERS = {
    "add": Builder.add,
    "mul": Builder.mul,
    "max": Builder.maximum,
    "min": Builder.minimum,
}
_REDUCTIONS: dict[str, Reduction] = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}


@onnx_op("ScatterElements", "Scatter")
def scatter_elements(
    b: Builder,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    one_of("reduction", reduction, ("none", *_COMBINERS))
    places = element_places(b, x, indices, axis)
    if places.is_constant:
        return b.reshape(_at_constants(b, b.reshape(x, [-1]), places, updates, reduction), x.shape)
    axis = positive_axis(axis, x.rank)
    if reduction == "none" and with_axis(indices.shape, axis, x.shape[axis]) == x.shape:
        numbers = np.moveaxis(np.arange(indices.size).reshape(indices.shape), axis, -1)
        numbers = numbers.reshape(-1, indices.shape[axis])
        if written := write_lines(b, x, updates, indices, numbers, axis):
            return written
    # Each line along the axis is scattered into by itself. Lines that the indices do not reach get
    # the place -1, which names nothing.
    missing = [(0, 0 if a == axis else x.shape[a] - indices.shape[a]) for a in range(x.rank)]
    places = b.pad(from_start(b, indices, x.shape[axis]), missing, -1)
    lines, places, updates = (
        b.reshape(b.move_axis(t, axis, -1), (-1, t.shape[axis], 1))
        for t in (x, places, b.pad(updates, missing))
    )
    result = _at_run_time(b, lines, places, updates, reduction)
    return b.move_axis(b.reshape(result, b.move_axis(x, axis, -1).shape), -1, axis)


@onnx_op("ScatterND")
def scatter_nd(
    b: Builder, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    one_of("reduction", reduction, ("none", *_COMBINERS))
    rows, places = rows_and_places(b, x, indices, 0)
    if places.is_constant:
        return b.reshape(_at_constants(b, rows, places, updates, reduction), x.shape)
    if reduction == "none":
        new = b.reshape(updates, (places.size, *rows.shape[1:]))
        written = _along_one_axis(b, x, indices, new) or write_rows(b, rows, new, places, 0)
        return b.reshape(written, x.shape)
    width = math.prod(rows.shape[1:])
    rows, updates = b.reshape(rows, (1, -1, width)), b.reshape(updates, (1, places.size, width))
    return b.reshape(_at_run_time(b, rows, places, updates, reduction), x.shape)


def _along_one_axis(b: Builder, x: Tensor, indices: Tensor, new: Tensor) -> Tensor | None:
    """The write, if one coordinate is given at run time, and the others span their axes."""
    depth, terms = indices.shape[-1], Terms.of(indices)
    varies = (terms.unknowns.reshape(-1, depth) != CONSTANT).any(axis=0)
    if varies.sum() != 1:
        return None
    axis = int(varies.argmax())
    others = with_axis(x.shape[:depth], axis, 1)
    coordinates = tuple(terms.offsets.reshape(-1, depth).T)
    line_of = np.ravel_multi_index(coordinates, others, "wrap")
    if np.ptp(np.bincount(line_of, minlength=math.prod(others))):
        return None
    lines = np.argsort(line_of, kind="stable").reshape(math.prod(others), -1)
    order = np.moveaxis(lines.reshape(*others, -1), -1, axis + 1).squeeze(axis)
    return write_lines(b, x, b.take(new, order, 0), indices, lines * depth + axis, axis)


@onnx_op("TensorScatter")
def tensor_scatter(
    b: Builder,
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    """A linear write must not pass the end, so wrapping round is right in both modes."""
    one_of("mode", mode, ("linear", "circular"))
    require(positive_axis(axis, cache.rank), "it cannot write along the batch axis")
    old, new = b.move_axis(cache, axis, 1), b.move_axis(update, axis, 1)
    (batch, extent), count = old.shape[:2], new.shape[1]
    starts = b.cast(write_indices or b.constant(np.zeros(batch)), "int32")
    places = b.binary("floor_mod", b.add(b.reshape(starts, (-1, 1)), positions(b, count)), extent)
    if batch == 1 and not places.is_constant:
        places = starts if mode == "linear" else places
        return write_rows(b, cache, update, places, positive_axis(axis, cache.rank))
    rows, updates = b.reshape(old, (batch, extent, -1)), b.reshape(new, (batch, count, -1))
    written = _at_run_time(b, rows, places, updates, "none")
    return b.move_axis(b.reshape(written, old.shape), 1, axis)


def _at_run_time(
    b: Builder, rows: Tensor, places: Tensor, updates: Tensor, reduction: str
) -> Tensor:
    """Scatter updates [groups, writes, width] into rows [groups, count, width], group by group.

    Every place is compared with every row's number. Of several writes to one row, the last wins.
    """
    (groups, count, width), writes = rows.shape, updates.shape[1]
    check_comparisons(groups * count * writes * (1 if reduction == "none" else width), writes)
    own = positions(b, count, 1, 3)
    hits = b.binary("equal", b.reshape(places, (groups, 1, writes)), own)
    if reduction == "none":
        sources = b.reduce("max", b.where(hits, b.add(positions(b, writes), count), own), [2])
        sources = b.add(sources, b.mul(positions(b, groups, 0, 3), count + writes))
        both = b.reshape(b.concat([rows, updates], 1), (-1, width))
        return b.reshape(b.take(both, b.reshape(sources, [-1]), 0), rows.shape)
    neutral = {"add": 0, "mul": 1}.get(reduction, b.unsqueeze(rows, [2]))
    offered = b.where(b.unsqueeze(hits, [3]), b.unsqueeze(updates, [1]), neutral)
    combined = b.reduce(_REDUCTIONS[reduction], offered, [2], keepdims=False)
    return _COMBINERS[reduction](b, rows, combined)


def _at_constants(
    b: Builder, rows: Tensor, places: Tensor, updates: Tensor, reduction: str
) -> Tensor:
    """With constant places, writing is a selection from the old rows and the new ones."""
    count, targets = rows.shape[0], places.value.ravel()
    check_size([count + len(targets)], MAX_INDICES)
    updates = b.reshape(updates, (len(targets), *rows.shape[1:]))

    def written(old: Tensor, new: Tensor, at: Array) -> Tensor:
        sources = np.arange(count)
        sources[at] = count + np.arange(len(at))
        if (sources >= count).all():
            return b.take(new, sources - count, 0)
        return b.take(b.concat([old, new], 0), sources, 0)

    if reduction == "none":
        return written(rows, updates, targets)
    repeats = np.bincount(targets, minlength=1).max()
    require(repeats <= _MAX_REPEATS, f"one place is written more than {_MAX_REPEATS} times")
    waiting = np.arange(len(targets))
    while waiting.size:
        distinct, first = np.unique(targets[waiting], return_index=True)
        new = _COMBINERS[reduction](
            b, b.take(rows, distinct, 0), b.take(updates, waiting[first], 0)
        )
        rows, waiting = written(rows, new, distinct), np.delete(waiting, first)
    return rows
