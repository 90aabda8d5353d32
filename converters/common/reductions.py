"""Ranking and running results along one axis."""

from collections.abc import Callable
from functools import partial

from npubridge.converters.common.arithmetic import neg
from npubridge.converters.common.operands import number
from npubridge.ir.arranger import positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.tensor import Tensor


# Without `sorted` any order will do.
def top_k(
    b: Builder, x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    def ranked(t: Tensor) -> Tensor:
        """Turns the order round, and back. For integers, -1 - t never overflows."""
        if largest:
            return t
        return neg(b, t) if t.dtype == "float32" else b.sub(neg(b, b.constant(1, t.dtype)), t)

    values, indices = b.top_k(ranked(x), number(k), axis)
    return [ranked(values), b.cast(indices, "int64")]


def cumsum(b: Builder, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(b, b.cumsum, 0, x, number(axis), exclusive, reverse)


def cumprod(
    b: Builder, x: Tensor, axis: Tensor | int, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    return _running(b, partial(scan, b, b.mul), 1, x, number(axis), exclusive, reverse)


def scan(b: Builder, combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, axis: int) -> Tensor:
    """The running results of an associative op, in steps that each double the reach."""
    for power in range((x.shape[axis] - 1).bit_length()):
        done, rest = b.split(x, [2**power, x.shape[axis] - 2**power], axis)
        x = b.concat([done, combine(b.slice(x, {axis: slice(-(2**power))}), rest)], axis)
    return x


def _running(
    b: Builder,
    function: Callable[[Tensor, int], Tensor],
    neutral: int,
    x: Tensor,
    axis: int,
    exclusive: int,
    reverse: int,
) -> Tensor:
    along = positive_axis(axis, x.rank)
    x = flipped(b, x, along) if reverse else x
    if exclusive:
        later = b.pad(x, [(int(index == along), 0) for index in range(x.rank)], neutral)
        x = b.slice(later, {along: slice(-1)})
    results = function(x, along)
    return flipped(b, results, along) if reverse else results


def flipped(b: Builder, x: Tensor, axis: int) -> Tensor:
    return b.slice(x, {axis: slice(None, None, -1)})
