"""Writing rows of a cache: in place on a CPU, and through a mask on an NPU."""

import math

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import with_axis
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import MAX_RANK, Array, Tensor

_MAX_UPDATES = 16  # rows at unrelated places that get an operator each
_UPDATED_TYPES = ("float32", "bool", "int8", "int32", "int64")


@rule("write")
def write_in_place(b: Builder, op: Tensor) -> Tensor:
    """Rows of a cache are written by DYNAMIC_UPDATE_SLICE, which leaves the others alone."""
    (cache, new, places), axis = op.inputs, op.attrs["axis"]
    if places.size > _MAX_UPDATES or op.dtype not in _UPDATED_TYPES:
        return _gathered(b, op)
    if op.rank > MAX_RANK:
        cache, new, axis = _in_three_axes(b, cache, axis), _in_three_axes(b, new, axis), 1
    runs = b.split(new, [new.shape[axis] // places.size] * places.size, axis)
    along = np.arange(cache.rank) == axis
    for run, start in zip(runs, b.split(b.reshape(places, [-1]), [1] * len(runs), 0), strict=True):
        cache = b.op("update_slice", cache, run, b.mul(start, along))
    return b.reshape(cache, op.shape)


@rule("write")
def write_through_mask(b: Builder, op: Tensor) -> Tensor:
    """Rows of a cache are blended in, by a mask that depends on the positions alone."""
    (cache, new, places), axis = op.inputs, op.attrs["axis"]
    if op.dtype != "float32":
        return _gathered(b, op)
    count = new.shape[axis]
    if count == 1:
        hit = b.binary("equal", np.arange(op.shape[axis]), b.reshape(places, [1]))
    else:
        sources = _sources(b, op)
        hit = b.binary("equal", sources, b.minimum(b.maximum(sources, 0), count - 1))
        new = b.reshape(_spread(b, _in_three_axes(b, new, axis), sources), op.shape)
    hit = b.reshape(hit, with_axis((1,) * op.rank, axis, hit.size))
    return b.op("blend", cache, new, hit, zeroed=count > 1)


def _in_three_axes(b: Builder, x: Tensor, axis: int) -> Tensor:
    return b.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], -1))


def _sources(b: Builder, op: Tensor) -> Tensor:
    """For each row of the cache, the number of the new row that it takes, or one that none has."""
    own, places = np.arange(op.shape[op.attrs["axis"]]), b.reshape(op.inputs[2], [-1])
    if places.size == 1:
        return b.sub(own, places)
    hits = b.binary("equal", own[:, None], places)
    numbers = b.constant(np.arange(places.size), "int32")
    return b.reduce("max", b.where(hits, numbers, -1), [1], keepdims=False)


def _spread(b: Builder, new: Tensor, sources: Tensor) -> Tensor:
    """Rows [lines, count, width] at their places among zeros, by a one-hot product."""

    def one_hot(shape: tuple[int, ...], numbers: Array) -> Tensor:
        hits = b.binary("equal", b.reshape(sources, shape), numbers)
        # A table gives them in integers, where a cast would need a float op.
        return b.take(b.constant([0.0, 1.0]), b.cast(hits, "int32"), 0)

    numbers = np.arange(new.shape[1])
    if new.shape[2] == 1:
        return b.matmul(b.reshape(new, (1, *new.shape[:2])), one_hot((1, 1, -1), numbers[:, None]))
    return b.matmul(one_hot((1, -1, 1), numbers), new)


def _gathered(b: Builder, op: Tensor) -> Tensor:
    (cache, new, _), axis = op.inputs, op.attrs["axis"]
    extent, sources = cache.shape[axis], _sources(b, op)
    nearest = b.minimum(b.maximum(sources, 0), new.shape[axis] - 1)
    rows = b.where(b.binary("equal", sources, nearest), b.add(sources, extent), np.arange(extent))
    return b.take(b.concat([cache, new], axis), rows, axis)
