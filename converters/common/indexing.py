"""Ops that are computed from the positions of elements."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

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
