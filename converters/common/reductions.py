"""Ranking and running sums along one axis."""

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
    along = positive_axis(number(axis), x.rank)
    x = flipped(b, x, along) if reverse else x
    if exclusive:
        later = b.pad(x, [(int(index == along), 0) for index in range(x.rank)])
        x = b.slice(later, {along: slice(-1)})
    sums = b.cumsum(x, along)
    return flipped(b, sums, along) if reverse else sums


def flipped(b: Builder, x: Tensor, axis: int) -> Tensor:
    return b.slice(x, {axis: slice(None, None, -1)})
