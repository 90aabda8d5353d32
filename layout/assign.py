"""Choosing the order in which each op holds its axes, so that the fewest bytes are transposed.

Convolutions and pools are channels-last from the start, between views. Every other op gets the
permutation that makes the views around it cheapest.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from npubridge.fusions.selections import split_off_last_axis
from npubridge.ir.builder import Builder
from npubridge.ir.matching import mixes_channels
from npubridge.ir.ops import SPECS, Layout
from npubridge.ir.program import Program, joined_sources
from npubridge.ir.shuffle import Shuffle, composed, inverse, permuted, strides
from npubridge.ir.tensor import Shape, Tensor
from npubridge.layout.solver import Table, minimise
from npubridge.layout.views import transposes

Perm = Shape | None  # None: as it stands
Chain = tuple[Shuffle, ...]

_MAX_CANDIDATES = 5
_MAX_JOINT_CHOICES = 200
# Costs, in elements moved.
_TRANSPOSE_COST = 256
_RESHAPE_COST = 16
_BOUND_FACTOR = 1e6


@dataclass(frozen=True)
class _Edge:
    """A reader's operand, which is `origin` seen through some views."""

    origin: Tensor
    chain: Chain
    operand: Tensor
    reader: Tensor


def assign_layouts(program: Program) -> Program:
    """An equal program with the cheapest views."""
    tensors = program.tensors()
    if not any(tensor.op == "view" and tensor.attrs["shuffle"].moves for tensor in tensors):
        return program
    nodes = [tensor for tensor in tensors if tensor.op != "view"]
    edges = {node: _edges_from(node) for node in nodes}
    candidates = _candidates(nodes, [edge for each in edges.values() for edge in each])
    free = {node: index for index, node in enumerate(candidates)}
    tables = [table for each in edges.values() for table in _tables(each, candidates, free)]
    chosen = minimise([len(perms) for perms in candidates.values()], tables)
    perms = {node: candidates[node][chosen[index]] for node, index in free.items()}
    return _rebuilt(program, nodes, edges, perms)


def _edges_from(origin: Tensor) -> list[_Edge]:
    edges: list[_Edge] = []
    pending: list[tuple[Tensor, Chain]] = [(origin, ())]
    while pending:
        tensor, chain = pending.pop()
        for reader in tensor.readers:
            if reader.op == "view":
                pending.append((reader, composed([*chain, reader.attrs["shuffle"]])))
            else:
                edges.append(_Edge(origin, chain, tensor, reader))
    return edges


def _allows(node: Tensor, perm: Shape) -> bool:
    layout = SPECS[node.op].layout if node.op in SPECS else Layout.FIXED
    if node.op == "normalize" and len(node.inputs) > 1:
        layout = Layout.FIXED
    return layout is not Layout.FIXED and (layout is not Layout.LAST or perm[-1] == node.rank - 1)


def _candidates(nodes: list[Tensor], edges: list[_Edge]) -> dict[Tensor, list[Perm]]:
    """For each op with a choice, the orders that would make some edge near it free."""
    links: defaultdict[Tensor, list[tuple[Shape, Chain, Shape, Tensor]]] = defaultdict(list)
    for edge in edges:
        back = tuple(shuffle.inverted() for shuffle in reversed(edge.chain))
        links[edge.origin].append((edge.origin.shape, edge.chain, edge.operand.shape, edge.reader))
        links[edge.reader].append((edge.operand.shape, back, edge.origin.shape, edge.origin))
    found: dict[Tensor, list[Perm]] = {node: [None] for node in nodes}
    queue: deque[tuple[Tensor, Perm]] = deque((node, None) for node in links)
    while queue:
        node, perm = queue.popleft()
        for shape, chain, far_shape, other in links[node]:
            for new in _matching_orders(shape, perm, chain, far_shape):
                known = found.get(other)
                if (
                    known
                    and new not in known
                    and len(known) < _MAX_CANDIDATES
                    and _allows(other, new)
                ):
                    known.append(new)
                    queue.append((other, new))
    return {node: perms for node, perms in found.items() if len(perms) > 1}


@lru_cache(maxsize=4096)
def _matching_orders(shape: Shape, perm: Perm, chain: Chain, far_shape: Shape) -> list[Shape]:
    """Orders of the far end's axes that follow the near end's memory order."""
    rank = len(far_shape)
    if not chain and shape == far_shape:
        return [perm] if perm else []
    moves = _between(shape, perm, chain, far_shape, None)
    if len(moves) > 1 or rank < 2:
        return []
    shuffle = moves[0] if moves else Shuffle.keeping(math.prod(shape))
    sections = [shuffle.section(*axis) for axis in zip(far_shape, strides(far_shape), strict=True)]
    if any(section is None for section in sections):
        return []
    place = {axis: section[-1][1] for axis, section in enumerate(sections) if section}
    ordered = sorted(place, key=lambda axis: -place[axis])
    orders = [(*(axis for axis in range(rank) if axis not in place), *ordered)]
    # Unit axes may stand anywhere; where convolutions have them, no reshape is needed.
    channels_last = (0, *range(2, rank), 1)
    if [axis for axis in channels_last if axis in place] == ordered:
        orders = [channels_last]
    if ordered == sorted(place) and permuted(far_shape, orders[0]) != _held(shape, perm):
        return []
    return [order for order in orders if order != tuple(range(rank))]


def _held(shape: Shape, perm: Perm) -> Shape:
    return permuted(shape, perm) if perm else shape


@lru_cache(maxsize=4096)
def _between(shape: Shape, perm: Perm, chain: Chain, far_shape: Shape, far_perm: Perm) -> Chain:
    """The shuffles from one end's memory order to the other's."""
    first = [Shuffle.transposing(permuted(shape, perm), inverse(perm))] if perm else []
    last = [Shuffle.transposing(far_shape, far_perm)] if far_perm else []
    return composed([*first, *chain, *last])


def _cost(edges: Iterable[tuple[_Edge, Perm, Perm]]) -> float:
    """Of some edges from one origin. Readers that want the same order share one transpose."""
    costs: dict[object, float] = {}
    for edge, perm, far_perm in edges:
        origin, operand = edge.origin, edge.operand
        moves = _between(origin.shape, perm, edge.chain, operand.shape, far_perm)
        shape = _held(operand.shape, far_perm)
        if moves and mixes_channels(edge.reader):
            split = split_off_last_axis(moves[-1], shape[-1])
            moves = composed([*moves[:-1], split[0]]) if split else moves
        count = sum(len(transposes(shuffle)) for shuffle in moves)
        costs[moves] = count * (origin.size + _TRANSPOSE_COST)
        if shape != _held(origin.shape, perm):
            costs[moves, shape] = _RESHAPE_COST
        if "bound" in edge.reader.attrs and edge.reader.inputs[0] is origin and perm != far_perm:
            costs[edge] = _BOUND_FACTOR * origin.size
    return sum(costs.values())


def _tables(
    edges: Sequence[_Edge], candidates: dict[Tensor, list[Perm]], free: dict[Tensor, int]
) -> list[Table]:
    ends = {end for edge in edges for end in (edge.origin, edge.reader) if end in free}
    nodes = sorted(ends, key=free.__getitem__)
    if not nodes:
        return []
    counts = [len(candidates[node]) for node in nodes]
    if len(edges) > 1 and math.prod(counts) > _MAX_JOINT_CHOICES:
        # Too many readers to price together: each pays a share.
        singles = [table for edge in edges for table in _tables([edge], candidates, free)]
        return [Table(table.variables, table.costs / math.sqrt(len(edges))) for table in singles]
    costs = []
    for choice in product(*(candidates[node] for node in nodes)):
        perms = dict(zip(nodes, choice, strict=True))
        costs.append(_cost((e, perms.get(e.origin), perms.get(e.reader)) for e in edges))
    return [Table(tuple(free[node] for node in nodes), np.reshape(costs, counts))]


def _rebuilt(
    program: Program,
    nodes: list[Tensor],
    edges: dict[Tensor, list[_Edge]],
    perms: dict[Tensor, Perm],
) -> Program:
    b = Builder()
    edge_to = {edge.operand: edge for each in edges.values() for edge in each}
    made: dict[Tensor, Tensor] = {}

    def operand(tensor: Tensor, perm: Perm, reader: Tensor | None = None) -> Tensor:
        if tensor.is_constant:
            return b.transpose(tensor, perm) if perm else tensor
        edge = edge_to[tensor]
        origin, result = edge.origin, made[edge.origin]
        moves = _between(origin.shape, perms.get(origin), edge.chain, tensor.shape, perm)
        b.sources = joined_sources([tensor if tensor.op == "view" else reader or tensor])
        for shuffle in moves or [Shuffle.keeping(tensor.size)]:
            result = b.view(result, shuffle, _held(tensor.shape, perm))
        return result

    for node in nodes:
        if node.op == "input":
            made[node] = node
            continue
        spec, perm, attrs = SPECS[node.op], perms.get(node), dict(node.attrs)
        count = 1 if spec.layout is Layout.LAST else len(node.inputs)
        inputs = [operand(tensor, perm, node) for tensor in node.inputs[:count]]
        if perm:
            attrs |= {key: permuted(attrs[key], perm) for key in spec.per_axis}
            if "axis" in attrs:
                attrs["axis"] = perm.index(attrs["axis"])
            if "axes" in attrs:
                attrs["axes"] = tuple(sorted(map(perm.index, attrs["axes"])))
        made[node] = b.like(node, *inputs, **attrs)
    outputs = {name: operand(tensor, None) for name, tensor in program.outputs.items()}
    program.dismantle()
    return Program(program.inputs, outputs)
