"""The identity of weights: equal arrays are one parameter, whatever ops or signatures use them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from npubridge.ir.ops import is_weighted
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor

_SAMPLED = 64  # elements, by which most unequal arrays are told apart without reading them
# Of fewer elements, a second copy costs less than tying the ops that use it would.
MIN_SHARED = 1024


class Arrays:
    """Numbers arrays, so that those with the same elements in the same order have one number."""

    def __init__(self) -> None:
        self.distinct: list[Array] = []
        self._similar: defaultdict[Hashable, list[int]] = defaultdict(list)

    def number(self, array: Array) -> int:
        sample = array.flat[:: array.size // _SAMPLED | 1].tobytes()
        similar = self._similar[array.size, array.dtype.str, sample]
        for number in similar:
            known = self.distinct[number]
            if known is array or np.array_equal(known.reshape(array.shape), array):
                return number
        similar.append(len(self.distinct))
        self.distinct.append(array)
        return similar[-1]


def is_table(op: Tensor) -> bool:
    """Whether an op looks up rows of a constant matrix."""
    table = op.inputs[0] if op.op == "gather" and op.attrs["axis"] == 0 else None
    return bool(table and table.is_constant and table.dtype == "float32" and table.rank == 2)


def weights_of(op: Tensor) -> Tensor:
    return op.inputs[0 if is_table(op) else 1]


def uses_by_parameter(ops: Iterable[Tensor]) -> list[list[Tensor]]:
    """The weighted ops and lookups, grouped by the parameter that they use."""
    arrays, uses = Arrays(), defaultdict[Hashable, list[Tensor]](list)
    for op in ops:
        if is_weighted(op) or is_table(op):
            weight = weights_of(op)
            is_large = weight.size >= MIN_SHARED
            uses[(arrays.number(weight.value), weight.shape[0]) if is_large else op].append(op)
    return list(uses.values())


def keep_one_copy(program: Program) -> None:
    """Rules compute new weights for each use. Those that came out equal share their memory."""
    for first, *others in uses_by_parameter(program.ops()):
        for weight in map(weights_of, others):
            weight.data = weights_of(first).value.reshape(weight.shape)


def mark_unlike_uses(program: Program) -> None:
    """Mark the weights into which fusions would fold one thing here and another there."""
    arrays = Arrays()

    def affines(x: Tensor, step: Callable[[Tensor], Sequence[Tensor]]) -> tuple[int, ...]:
        found = []
        while len(near := step(x)) == 1 and near[0].op in ("view", "add", "mul"):
            x = near[0]
            if x.op != "view" and not x.inputs[1].is_constant:
                break
            found += [arrays.number(x.inputs[1].value)] if x.op == "mul" else []
        return tuple(found)

    def surroundings(op: Tensor) -> Hashable:
        return is_table(op), affines(op, lambda x: x.operands), affines(op, lambda x: x.readers)

    for uses in uses_by_parameter(program.ops()):
        if uses[1:] and len(set(map(surroundings, uses))) > 1:
            for op in uses:
                weights_of(op).attrs = {"shared": True}
