"""Which ops to raise to a wider type: the choice that trades noise against time best.

A tensor is wide only between two wide ops, so the choices depend on each other. They are solved
together, once for each price of time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from npubridge.ir.ops import SPECS, is_move, is_weighted
from npubridge.ir.ops.linear import is_depthwise
from npubridge.ir.program import Program
from npubridge.ir.tensor import Scheme, Tensor
from npubridge.layout.solver import Table, minimise
from npubridge.quantize.sensitivity import Noise

# Times are in cycles for 8 bits, fitted to Vela's estimates for an Ethos-U65 with 256 MACs.
_MACS_A_CYCLE = 256
_ELEMENTS_A_CYCLE = 10  # read or written
_CASTS_A_CYCLE = 1
_LANES = 32  # a filter on fewer channels is no faster
_DEPTHWISE_SLOWDOWN = 10
_SOFTMAX_PASSES = 10
# A deep input that SRAM cannot hold is read again for each block of filters.
_CACHED_ELEMENTS, _DEEP, _UNCACHED_SLOWDOWN = 2**19, 256, 5
_STEPS_BETWEEN = 16
_MIN_GAIN_DB = 0.1
_FIXED = 256  # of any op
_SLOWDOWN = {"int16": 2.0, "float32": 3.0}
_PRICES = np.geomspace(30, 1e-4, 23)  # in noise of the narrow model, for its time

# A scheme that may be raised; True for what is wide anyway, and False for what cannot be.
Side = Scheme | bool


@dataclass(frozen=True)
class Plan:
    raised: frozenset[Scheme]
    noise: float
    time: float  # over that of the narrow model


@dataclass(frozen=True)
class _Edge:
    ends: tuple[Side, Side]
    noise: float
    cast_time: float


def time_of(op: Tensor) -> float:
    if op.op in ("reshape", "pin"):
        return 0.0
    macs = float(SPECS[op.op].macs(op))
    if is_weighted(op):
        macs *= _DEPTHWISE_SLOWDOWN if is_depthwise(op) else max(1, _LANES / op.inputs[1].shape[-1])
        if op.inputs[0].size > _CACHED_ELEMENTS and op.inputs[1].shape[-1] >= _DEEP:
            macs *= _UNCACHED_SLOWDOWN
    passes = _SOFTMAX_PASSES if op.op == "softmax" else 1
    elements = passes * (op.size + sum(x.size for x in op.operands))
    return _FIXED + max(macs / _MACS_A_CYCLE, elements / _ELEMENTS_A_CYCLE)


def plans(
    program: Program,
    noise: Noise,
    side_of: Callable[[Tensor], Side],
    wide: str,
    costly: Collection[Tensor] = (),
) -> list[Plan]:
    """From raising nothing to raising nearly all. `costly` ops become several when raised."""
    ops = program.ops()
    extra: defaultdict[Scheme, float] = defaultdict(float)
    saved: defaultdict[Scheme, float] = defaultdict(float)
    for op in ops:
        if isinstance(side := side_of(op), Scheme):
            extra[side] += time_of(op) * (_SLOWDOWN[wide] * (5 if op in costly else 1) - 1)
            saved[side] += noise.weights[op] if wide == "float32" and is_weighted(op) else 0.0
    edges = []
    for (tensor, reader), share in noise.edges.items():
        ends = side_of(_origin(tensor)), side_of(reader)
        is_inner = reader.op != "output" and _origin(tensor).op != "input"
        cast = _FIXED + tensor.size / _CASTS_A_CYCLE
        edges.append(_Edge(ends, share, is_inner * cast / max(1, len(tensor.readers))))
    floor, base = sum(noise.weights.values()), sum(map(time_of, ops)) or 1.0

    def priced(raised: frozenset[Scheme]) -> Plan:
        left, time = (
            floor - sum(saved[each] for each in raised),
            sum(extra[each] for each in raised),
        )
        for edge in edges:
            first, second = (end is True or end in raised for end in edge.ends)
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


def _table(edge: _Edge, numbers: dict[Scheme, int], price: float) -> Table | None:
    cast = price * edge.cast_time
    costs = np.array([[edge.noise, edge.noise + cast], [edge.noise + cast, 0.0]])
    first, second = edge.ends
    if isinstance(first, Scheme) and isinstance(second, Scheme):
        pair = tuple(sorted({numbers[first], numbers[second]}))
        return Table(pair, costs if len(pair) == 2 else costs.diagonal())
    for one, other in ((first, second), (second, first)):
        if isinstance(one, Scheme) and isinstance(other, bool):
            return Table((numbers[one],), costs[int(other)])
    return None


def gain_db(plan: Plan, other: Plan) -> float:
    return 10 * math.log10(other.noise / plan.noise)
