"""Fewer ops that only move data."""

from npubridge.ir.builder import Builder
from npubridge.ir.matching import private
from npubridge.ir.ops import SPECS, Layout
from npubridge.ir.ops.elementwise import broadcast_shape
from npubridge.ir.rewrite import rule
from npubridge.ir.shuffle import Shuffle, strides
from npubridge.ir.tensor import MAX_RANK, Tensor

_ELEMENTWISE = [name for name, spec in SPECS.items() if spec.layout is Layout.ELEMENTWISE]


def _follows_channels(view: Tensor, constant: Tensor) -> bool:
    """Whether a constant varies, if at all, along what is the last axis before the view."""
    if constant.size == 1:
        return True
    if (constant.size,) != view.inputs[0].shape[-1:] or constant.size not in constant.shape:
        return False
    stride = strides(view.shape)[constant.shape.index(constant.size)]
    return bool(view.attrs["shuffle"].section(constant.size, stride) == [(constant.size, 1)])


@rule(*_ELEMENTWISE)
def hoist_above_view(b: Builder, op: Tensor) -> Tensor | None:
    """An elementwise op moves above a reshape or transpose, so that those can meet and cancel."""
    view, *constants = op.inputs
    if not private(view, "view") or view.shape != op.shape or op.operands != [view]:
        return None
    x = view.inputs[0]
    if x.rank > max(op.rank, MAX_RANK) or not all(_follows_channels(view, t) for t in constants):
        return None
    shapes = [(*[1] * (x.rank - 1), tensor.size)[: x.rank] for tensor in constants]
    return b.like(view, b.like(op, x, *map(b.reshape, constants, shapes)))


@rule(*_ELEMENTWISE)
def expand_into_broadcast(b: Builder, op: Tensor) -> Tensor | None:
    """An expand is dropped where the op that reads it broadcasts anyway."""
    for index, tile in enumerate(op.inputs):
        if tile.op != "tile" or len(op.inputs) == 1 or op.op == "prelu":
            continue
        x = tile.inputs[0]
        operands = [*op.inputs[:index], x, *op.inputs[index + 1 :]]
        expands = all(old in (1, new) for old, new in zip(x.shape, tile.shape, strict=True))
        if expands and broadcast_shape(*(t.shape for t in operands)) == op.shape:
            return b.like(op, *operands)
    return None


@rule("concat")
def merge_concats(b: Builder, op: Tensor) -> Tensor | None:
    """A concat of concats on one axis becomes one."""
    nested = [private(part, "concat") and part.attrs == op.attrs for part in op.inputs]
    if not any(nested) or len(set(op.inputs)) < len(op.inputs):
        return None
    pairs = zip(op.inputs, nested, strict=True)
    return b.like(op, *(t for part, inner in pairs for t in (part.inputs if inner else [part])))


@rule("matmul")
def transpose_into_matmul(b: Builder, op: Tensor) -> Tensor | None:
    """A swap of the right operand's last two axes becomes an option of the product."""
    left, right = op.inputs
    if right.op != "view" or not right.attrs["shuffle"].moves:
        return None
    swapped = b.move_axis(right, -1, -2)
    shuffle: Shuffle = swapped.attrs["shuffle"] if swapped.op == "view" else Shuffle(())
    if shuffle.moves or (swapped.op == "view" and swapped.inputs[0] is right):
        return None
    return b.like(op, left, swapped, transposed=not op.attrs["transposed"])


@rule("pin")
def drop_repeated_pin(b: Builder, op: Tensor) -> Tensor | None:
    """Rounding to the same scale twice is done once."""
    inner = op.inputs[0]
    return inner if inner.op == "pin" and inner.attrs == op.attrs else None
