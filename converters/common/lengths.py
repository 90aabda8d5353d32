"""The length of a slice whose two ends are computed at run time, as in x[at : at + 4]."""

from collections import Counter

import numpy as np

from npubridge.errors import ConversionError
from npubridge.ir.ops import evaluate, is_move
from npubridge.ir.tensor import Tensor

# A multiple of each of some elements, which are a tensor and a flat index. None is the constant.
_Sum = Counter[tuple[Tensor, int] | None]
_LOOK_BACK = 12
_MAX_ELEMENTS = 4096  # bounds come from short lists, so longer ones are not looked into


def fixed_length(start: Tensor, stop: Tensor) -> int:
    """stop - start, for single integers. It must be the same for every input."""
    difference = _as_sum(stop, 0, _LOOK_BACK)
    difference.subtract(_as_sum(start, 0, _LOOK_BACK))
    length = difference.pop(None, 0)
    if any(difference.values()):
        raise ConversionError(
            "the length of its slice is only known at run time. Compute the end as the start plus "
            "a constant, or cut the graph before this node."
        )
    return length


def known_element(x: Tensor, index: int) -> int | None:
    """An element of a list of integers, if it is constant even though others may not be."""
    terms = _as_sum(x, index, _LOOK_BACK)
    value = terms.pop(None, 0)
    return None if any(terms.values()) else value


def _as_sum(x: Tensor, index: int, depth: int) -> _Sum:
    if x.is_constant:
        return Counter({None: int(x.value.flat[index])})
    operands = x.inputs if depth and all(t.size <= _MAX_ELEMENTS for t in (x, *x.inputs)) else ()
    if not operands or any("int" not in t.dtype for t in operands):
        return Counter({(x, index): 1})
    if x.op == "cast" and x.dtype in ("int32", "int64"):
        return _as_sum(operands[0], index, depth - 1)
    if is_move(x) and x.op != "pad":
        numbers = [
            np.arange(t.size).reshape(t.shape) + i * _MAX_ELEMENTS for i, t in enumerate(operands)
        ]
        which, at = divmod(evaluate(x.op, numbers, x.attrs, "int64").item(index), _MAX_ELEMENTS)
        return _as_sum(operands[which], at, depth - 1)
    if x.op not in ("add", "sub") and not (x.op == "mul" and operands[1].is_constant):
        return Counter({(x, index): 1})
    first, second = (
        _as_sum(
            t, np.broadcast_to(np.arange(t.size).reshape(t.shape), x.shape).item(index), depth - 1
        )
        for t in operands
    )
    if x.op == "mul":
        return Counter({term: factor * second[None] for term, factor in first.items()})
    (first.update if x.op == "add" else first.subtract)(second)
    return first
