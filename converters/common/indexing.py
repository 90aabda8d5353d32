"""Ops that are computed from the positions of elements."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from npubridge.converters.common.lengths import fixed_length
from npubridge.converters.common.operands import number, positions
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


def trilu(b: Builder, x: Tensor, k: Tensor | int = 0, *, upper: int = 1) -> Tensor:
    require(x.rank >= 2, f"the input {list(x.shape)} holds no matrix")
    rows, columns = (positions(b, x.shape[axis - 2], axis, 2) for axis in (0, 1))
    diagonal = b.add(rows, min(max(number(k), -x.shape[-2]), x.shape[-1]))
    kept = b.binary("greater_equal" if upper else "less_equal", columns, diagonal)
    return b.where(kept, x, 0)


def arange(
    b: Builder, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    first, last, step = map(number, (start, limit, delta))
    require(step and math.isfinite(last - first), f"{first} to {last} by {step} is no range")
    if start.dtype == "float32":
        count = math.ceil(np.float32(last - first) / np.float32(step))
    else:
        count = -((first - last) // step)
    return b.add(b.mul(b.cast(positions(b, max(0, count)), start.dtype), step), first)


def flat_places(b: Builder, coordinates: Sequence[Tensor], extents: Sequence[int]) -> Tensor:
    """Positions in the leading axes once these are merged, from the coordinates along each."""
    merged = extents[: len(coordinates)]
    terms = [b.mul(c, math.prod(merged[axis + 1 :])) for axis, c in enumerate(coordinates)]
    return reduce(b.add, sorted(terms, key=lambda term: not term.is_constant))


def slice_at(b: Builder, x: Tensor, start: Tensor, length: int, axis: int, step: int = 1) -> Tensor:
    """x[start : start + length : step] along the axis. A negative start counts from the end.

    The shape is fixed, so a slice that would pass an end of the axis is moved to lie within it.
    """
    extent, count = x.shape[axis], len(range(0, length, step))
    span = (count - 1) * abs(step) + 1
    require(span <= extent, f"a slice of {length} does not fit an axis of {extent} elements")
    first = b.cast(b.reshape(start, [1]), "int32")
    first = b.add(first, b.mul(b.cast(b.binary("less", first, 0), "int32"), extent))
    low, high = (0, extent - span) if step > 0 else (span - 1, extent - 1)
    first = b.minimum(b.maximum(first, low), high)
    if not first.is_constant:
        b.note(
            f"The slice in node {b.sources[0]!r} starts at a run-time position, and always has "
            f"{count} elements. One that would pass the end of its axis is moved back."
        )
    return b.take(x, b.add(b.mul(positions(b, count), step), first), axis)


def slice_between(
    b: Builder, x: Tensor, start: Tensor, stop: Tensor, axis: int, step: int = 1
) -> Tensor:
    """For ends that are computed at run time, a fixed distance apart."""
    return slice_at(b, x, start, fixed_length(start, stop), axis, step)
