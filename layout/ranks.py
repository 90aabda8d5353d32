"""Bringing ops to rank 4 or less, by merging the axes that they treat alike."""

import math
from collections.abc import Hashable
from itertools import groupby

from npubridge.ir.builder import Builder
from npubridge.ir.ops import SPECS, Layout
from npubridge.ir.ops.spec import with_axis
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import MAX_RANK, Tensor


def _touched(op: Tensor) -> list[int]:
    """The axes along which the op does more than repeat itself."""
    spec = SPECS[op.op]
    if spec.per_axis:
        return [axis for axis in range(op.rank) if op.shape[axis] != op.inputs[0].shape[axis]]
    if op.op == "matmul" or spec.layout is Layout.LAST:
        return list(range(op.rank - (2 if op.op == "matmul" else 1), op.rank))
    return [op.attrs["axis"]] if "axis" in op.attrs else list(op.attrs.get("axes", ()))


def _neutral(op: Tensor, extent: int) -> object:
    """The per-axis attribute that leaves an axis alone."""
    return range(extent) if op.op == "slice" else (0, 0)


def merged_to(b: Builder, op: Tensor, rank: int, leading: int = 0) -> Tensor | None:
    """The op on at most `rank` merged axes, behind `leading` unit ones; None if they are more."""
    spec, touched = SPECS[op.op], _touched(op)
    operands = op.inputs[:1] if spec.layout is Layout.LAST else op.inputs

    def kind(axis: int) -> Hashable:
        if axis in touched:
            return "reduced" if "axes" in op.attrs else axis
        return tuple(tensor.shape[axis] == 1 for tensor in operands)

    axes = [a for a in range(op.rank) if a in touched or any(t.shape[a] > 1 for t in operands)]
    groups: list[list[int]] = [list(group) for _, group in groupby(axes, kind)] or [[]]
    if len(groups) > rank:
        return None
    groups = [[] for _ in range(leading and leading + rank - len(groups))] + groups
    shapes = [[math.prod(t.shape[axis] for axis in group) for group in groups] for t in operands]
    places = {axis: place for place, group in enumerate(groups) for axis in group}
    attrs: dict[str, object] = {}
    for key in spec.per_axis:
        given = {places[axis]: op.attrs[key][axis] for axis in touched}
        attrs[key] = tuple(given.get(p, _neutral(op, n)) for p, n in enumerate(shapes[0]))
    if "axis" in op.attrs:
        attrs["axis"] = places[op.attrs["axis"]]
    if "axes" in op.attrs:
        attrs["axes"] = tuple(sorted({places[axis] for axis in touched}))
    return b.reshape(b.like(op, *map(b.reshape, operands, shapes), **attrs), op.shape)


def _in_two_steps(b: Builder, op: Tensor) -> Tensor:
    """An op with too many kinds of axes, as ops with fewer."""
    x, touched = op.inputs[0], _touched(op)
    if "axes" in op.attrs:
        return b.like(op, b.like(op, x, axes=tuple(touched[-1:])), axes=tuple(touched[:-1]))
    for key in SPECS[op.op].per_axis:
        for axis in touched:
            entries = [_neutral(op, extent) for extent in x.shape]
            entries[axis] = op.attrs[key][axis]
            x = b.like(op, x, **{key: tuple(entries)})
        return x
    # Expand the broadcast that costs least.
    _, index, axis = min(
        (tensor.size * op.shape[axis] * (not tensor.is_constant), index, axis)
        for index, tensor in enumerate(op.inputs)
        for axis in range(op.rank)
        if axis not in touched and tensor.shape[axis] < op.shape[axis]
    )
    operands = list(op.inputs)
    operands[index] = b.expand(
        operands[index], with_axis(operands[index].shape, axis, op.shape[axis])
    )
    return b.like(op, *operands)


@rule(*(name for name, spec in SPECS.items() if spec.encode or name == "pin"))
def lower_rank(b: Builder, op: Tensor) -> Tensor | None:
    """An op of rank 5 or more works on merged axes."""
    if max(op.rank, op.inputs[0].rank) <= MAX_RANK or op.op == "reshape":
        return None
    if op.op == "gather":
        (x, indices), axis = op.inputs, op.attrs["axis"]
        rows = b.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], -1))
        return b.reshape(b.like(op, rows, b.reshape(indices, [-1]), axis=1), op.shape)
    return merged_to(b, op, MAX_RANK) or _in_two_steps(b, op)
