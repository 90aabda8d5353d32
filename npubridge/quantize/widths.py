"""Which ops to raise to a wider type: the choice that trades noise against time best.

A tensor is wide only between two wide ops, so the choices depend on each other. They are solved
together, once for each price of time.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from npubridge.ir.ops import is_move
from npubridge.ir.program import Program
from npubridge.ir.tensor import Tensor
from npubridge.layout.solver import Table, minimise
from npubridge.quantize.sensitivity import Noise

_STEPS_BETWEEN = 16
_MIN_GAIN_DB = 0.1
_PRICES = np.geomspace(30, 1e-6, 31)  # in noise of the narrow model, for its time

# An op's origin if it may be raised, and otherwise what it is.
Side = int | Literal["narrow", "wide"]


@dataclass(frozen=True)
class Plan:
    raised: frozenset[int]
    noise: float
    time: float  # over that of the narrow model


@dataclass(frozen=True)
class _Edge:
    ends: tuple[Side, Side]
    noise: float
    cast_time: float


def plans(
    program: Program,
    noise: Noise,
    side_of: Callable[[Tensor], Side],
    time_of: Callable[[Tensor, bool], float],
    cast_time_of: Callable[[Tensor], float],
    has_exact_weights: bool,
) -> list[Plan]:
    """From raising nothing to raising nearly all. `time_of` is told whether the op is raised."""
    ops = program.ops()
    extra: defaultdict[int, float] = defaultdict(float)
    saved: defaultdict[int, float] = defaultdict(float)
    for op in ops:
        if isinstance(side := side_of(op), int):
            extra[side] += max(0.0, time_of(op, True) - time_of(op, False))
            saved[side] += noise.weights[op] * has_exact_weights + noise.inputs[op]
    edges = []
    for (tensor, reader), share in noise.edges.items():
        ends = side_of(_origin(tensor)), side_of(reader)
        is_inner = reader.op != "output" and _origin(tensor).op != "input"
        edges.append(
            _Edge(ends, share, is_inner * cast_time_of(tensor) / max(1, len(tensor.readers)))
        )
    floor = sum(noise.weights.values()) + sum(noise.inputs.values())
    base = sum(time_of(op, False) for op in ops) or 1.0

    def priced(raised: frozenset[int]) -> Plan:
        left, time = (
            floor - sum(saved[each] for each in raised),
            sum(extra[each] for each in raised),
        )
        for edge in edges:
            first, second = (end == "wide" or end in raised for end in edge.ends)
            left += edge.noise * (not (first and second))
            time += edge.cast_time * (first != second)
        return Plan(raised, max(left, 1e-15), 1 + time / base)

    narrow, numbers = priced(frozenset()), {each: index for index, each in enumerate(extra)}
    found = {narrow.raised: narrow}
    for price in _PRICES * narrow.noise / base:
        tables = [
            Table((numbers[each],), np.array([saved[each], price * extra[each]])) for each in extra
        ]
        tables += filter(None, (_table(edge, numbers, price) for edge in edges))
        chosen = minimise([2] * len(numbers), tables)
        raised = frozenset(each for each, index in numbers.items() if chosen[index])
        found.setdefault(raised, priced(raised))
    solved = sorted(found.values(), key=lambda plan: plan.time)
    # A price makes whole chains of ops worth raising at once, so their ends are offered too.
    for less, more in pairwise(solved[:]):
        added = [each for each in extra if each in more.raised and each not in less.raised]
        for count in range(1, len(added), math.ceil(len(added) / _STEPS_BETWEEN) or 1):
            for end in (added[:count], added[-count:]):
                solved.append(priced(less.raised.union(end)))
    frontier = [narrow]
    for plan in sorted(solved, key=lambda plan: plan.time):
        if gain_db(plan, frontier[-1]) > _MIN_GAIN_DB:
            frontier.append(plan)
    return frontier


def _origin(x: Tensor) -> Tensor:
    """Moves take the type of their two sides, so an edge runs through them."""
    while is_move(x) and x.op != "concat":
        x = x.inputs[0]
    return x


def _table(edge: _Edge, numbers: dict[int, int], price: float) -> Table | None:
    cast = price * edge.cast_time
    costs = np.array([[edge.noise, edge.noise + cast], [edge.noise + cast, 0.0]])
    first, second = edge.ends
    if isinstance(first, int) and isinstance(second, int):
        pair = tuple(sorted({numbers[first], numbers[second]}))
        return Table(pair, costs if len(pair) == 2 else costs.diagonal())
    for one, other in ((first, second), (second, first)):
        if isinstance(one, int) and isinstance(other, str):
            return Table((numbers[one],), costs[int(other == "wide")])
    return None


def gain_db(plan: Plan, other: Plan) -> float:
    return 10 * math.log10(other.noise / plan.noise)
