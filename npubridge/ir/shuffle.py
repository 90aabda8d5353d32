"""The algebra of reshapes and transposes: any chain of them reorders factors of the flat index."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from npubridge.ir.tensor import Array, Shape

Factor = tuple[int, int]  # size, and stride in the input's flat index
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def smaller_factor(number: int) -> int:
    """The largest divisor that is at most the square root."""
    return max(d for d in range(1, math.isqrt(number) + 1) if number % d == 0)


def inverse(perm: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def permuted(values: Sequence[int], perm: Sequence[int]) -> Shape:
    return tuple(values[axis] for axis in perm)


@dataclass(frozen=True)
class Shuffle:
    """An order of elements, as factors from the output's outermost to its innermost.

    Unit factors are dropped and neighbours merged, so equal orders are equal objects.
    """

    factors: tuple[Factor, ...]

    @staticmethod
    def merging(factors: Iterable[Factor]) -> "Shuffle":
        merged: list[Factor] = []
        for size, stride in factors:
            if size == 1:
                continue
            if merged and merged[-1][1] == size * stride:
                size *= merged.pop()[0]
            merged.append((size, stride))
        return Shuffle(tuple(merged))

    @staticmethod
    def transposing(shape: Sequence[int], perm: Sequence[int]) -> "Shuffle":
        steps = strides(shape)
        return Shuffle.merging((shape[axis], steps[axis]) for axis in perm)

    @staticmethod
    def keeping(size: int) -> "Shuffle":
        return Shuffle.merging([(size, 1)])

    @property
    def moves(self) -> bool:
        """False for a plain reshape."""
        return len(self.factors) > 1

    def as_transpose(self) -> tuple[Shape, Shape]:
        """The input shape and the permutation of the smallest transpose that does this."""
        order = sorted(range(len(self.factors)), key=lambda i: -self.factors[i][1])
        return tuple(self.factors[i][0] for i in order), inverse(order)

    def inverted(self) -> "Shuffle":
        shape, perm = self.as_transpose()
        return Shuffle.transposing(permuted(shape, perm), inverse(perm))

    def section(self, size: int, stride: int) -> list[Factor] | None:
        """The input factors behind one factor of the output; None if they do not divide."""
        found: list[Factor] = []
        start = 1
        for own_size, own_stride in reversed(self.factors):
            end = start * own_size
            low, high = max(stride, start), min(stride * size, end)
            if low < high:
                if low % start or high % low or end % high:
                    return None
                found.append((high // low, own_stride * (low // start)))
            start = end
        return found[::-1]

    def then(self, other: "Shuffle") -> "Shuffle | None":
        """Both in turn as one shuffle; None if their factors do not divide each other."""
        if not self.moves or not other.moves:
            return other if other.moves else self
        factors: list[Factor] = []
        for factor in other.factors:
            section = self.section(*factor)
            if section is None:
                return None
            factors += section
        return Shuffle.merging(factors)

    def apply(self, array: Array) -> Array:
        """The reordered elements, in the shape of the factors."""
        shape, perm = self.as_transpose()
        return array.reshape(shape).transpose(perm)


def composed(chain: Iterable[Shuffle]) -> tuple[Shuffle, ...]:
    """The fewest moving shuffles that do what the chain does."""
    stack: list[Shuffle] = []
    for shuffle in chain:
        while stack and (joined := stack[-1].then(shuffle)) is not None:
            shuffle = joined
            stack.pop()
        if shuffle.moves:
            stack.append(shuffle)
    return tuple(stack)
