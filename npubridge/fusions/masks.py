"""Masks, in forms that integers hold. The value analysis says what is one."""

from functools import reduce

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.matching import constant_operand
from npubridge.ir.program import upstream
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Array, Tensor, is_all
from npubridge.ir.values import HIDDEN, NO_FILLS, SINGULAR, VAST, Analysis

_MARGIN = 1 / 64  # a few steps of a quantized mask of zeros and ones


def _summands(x: Tensor) -> list[Tensor]:
    return [term for part in x.inputs for term in _summands(part)] if x.op == "add" else [x]


def _lowest(x: Tensor, known: Analysis) -> Array:
    """How low a mask can make x, by element where that is known. Scores count as zero."""
    if x.is_constant:
        return x.value
    values = known[x]
    if values.switch and values.switch.fills != NO_FILLS:
        return np.array([values.switch.fills[0]], np.float32)
    return np.array([values.fills[0] if values.is_finite else -np.inf], np.float32)


def _guarded_softmax(op: Tensor) -> Tensor | None:
    """The p of where(isnan(p), 0, p)."""
    test, zero, p = op.inputs
    is_guard = test.op == "not_equal" and test.inputs == (p, p) and p.op == "softmax"
    return p if is_guard and is_all(zero, 0) and p.shape == op.shape else None


@rule("where")
def idle_nan_guard(b: Builder, op: Tensor) -> Tensor | None:
    """The test for NaN after a softmax is dropped where no mask can hide a whole row."""
    if (softmax := _guarded_softmax(op)) is None:
        return None
    known = Analysis()
    with np.errstate(over="ignore"):
        lowest = np.atleast_1d(sum(_lowest(x, known) for x in _summands(softmax.inputs[0])))
    return softmax if np.isfinite(lowest).any(axis=-1).all() else None


@rule("where", quantized_only=True)
def nan_guard_as_product(b: Builder, op: Tensor) -> Tensor | None:
    """Rows that a mask hides wholly are set to zero by a product, since integers have no NaN."""
    if (softmax := _guarded_softmax(op)) is None:
        return None
    known = Analysis()
    terms = [x for x in _summands(softmax.inputs[0]) if _lowest(x, known).min() <= -VAST]
    if not terms or any(known[x].inputs is None and not known[x].switch for x in terms):
        return None
    # Each is 1 down to -6, and 0 from -7, which a mask's range always reaches.
    shown = [b.clip(b.add(term, 7.0), 0.0, 1.0) for term in terms]
    return b.mul(softmax, b.reduce("max", reduce(b.mul, shown), [-1]))


def _moderate(fill: float, gain: float) -> float:
    """What hides as well as the fill, or zero if the fill does not hide."""
    return max(fill * gain, HIDDEN) / gain if fill * gain <= -VAST / 16 else 0.0


def _without_repeats(b: Builder, x: Tensor) -> Tensor:
    """A mask without the repeats that broadcasting restores."""
    if x.op == "cast" and (inner := _without_repeats(b, x.inputs[0])) is not x.inputs[0]:
        return b.cast(inner, x.dtype)
    if x.op == "logical_and":
        for known, other in (x.inputs, x.inputs[::-1]):
            if known.is_constant and known.value.all():
                return _without_repeats(b, other)
    if x.op == "tile" and all(
        old in (1, new) for old, new in zip(x.inputs[0].shape, x.shape, strict=True)
    ):
        return _without_repeats(b, x.inputs[0])
    return x


def _looked_up(b: Builder, condition: Tensor, if_true: float, if_false: float) -> Tensor:
    """One of two numbers. A table gives them in integers, with a range that needs no samples."""
    condition = _without_repeats(b, condition)
    if condition.op == "logical_not":
        return _looked_up(b, condition.inputs[0], if_false, if_true)
    if condition.op == "logical_and" and if_true == 0 and abs(if_false) >= VAST:
        return b.add(*(_looked_up(b, part, if_true, if_false) for part in condition.inputs))
    if condition.op == "view":
        (inner,) = condition.inputs
        return b.like(condition, b.expand(_looked_up(b, inner, if_true, if_false), inner.shape))
    return b.take(b.constant([if_false, if_true], "float32"), b.cast(condition, "int32"), 0)


@rule("where", "cast", quantized_only=True)
def select_as_arithmetic(b: Builder, op: Tensor) -> Tensor | None:
    """A selection by a mask becomes sums and products, so that no truth value reaches the NPU."""
    condition, known = op.inputs[0], Analysis()
    if op.dtype != "float32" or condition.dtype != "bool":
        return None
    # A comparison of rounded values is no mask.
    reals = upstream([condition], lambda t: t.is_constant or not t.inputs)
    if known[condition].inputs is None and any(x.dtype == "float32" for x in reals):
        return None
    if op.op == "cast":
        return b.expand(_looked_up(b, condition, 1.0, 0.0), op.shape)
    sides = [(op.inputs[1], (1.0, 0.0)), (op.inputs[2], (0.0, 1.0))]
    gain = known.absorption(op)
    if all(side.is_constant and side.size == 1 for side, _ in sides):
        pair = [_moderate(n, gain) or n for n in (side.value.item() for side, _ in sides)]
        return b.expand(_looked_up(b, condition, *pair), op.shape)
    for (side, (first, second)), (rest, _) in (sides[::-1], sides):
        fill = float(side.value.flat[0]) if side.is_constant else 0.0
        hidden = abs(fill) >= VAST and is_all(side, fill) and _moderate(fill, gain)
        if hidden and max(end * gain for end in known[rest].fills) <= 0:
            addend = _looked_up(b, condition, first * hidden, second * hidden)
            if hidden == fill:  # Real values may lie further apart than so modest a fill.
                rest = b.mul(rest, _looked_up(b, condition, second, first))
            return b.expand(b.add(addend, rest), op.shape)
    # Zero times the side that is not chosen must be zero.
    if not all(_is_finite(side, known) for side, _ in sides):
        return None
    terms = [
        _looked_up(b, condition, *(side.value.item() * each for each in weights))
        if side.is_constant and side.size == 1
        else b.mul(side, _looked_up(b, condition, *weights))
        for side, weights in sides
        if not is_all(side, 0)
    ]
    return b.expand(reduce(b.add, terms), op.shape) if terms else None


def _is_finite(x: Tensor, known: Analysis) -> bool:
    """An input counts as finite here, since an integer file rounds it before any selection."""
    steps = upstream([x], lambda t: t is not x and known[t].is_finite)
    is_singular = any(t.op in SINGULAR and not known[t].is_finite for t in steps)
    return not is_singular and bool(np.isfinite(known[x].fills).all())


@rule("add", "sub", "mul", "log", "where", quantized_only=True)
def finite_mask(b: Builder, op: Tensor) -> Tensor | None:
    """A mask's vast values become moderate ones, and its two values stay exact."""
    known = Analysis()
    if op.dtype != "float32" or not (gain := known.absorption(op)):
        return None
    addend = constant_operand(op, "add")
    if addend is not None and addend.size > 1:
        with np.errstate(over="ignore"):
            is_vast = addend * gain < HIDDEN * (1 + _MARGIN)
        return (
            b.add(op.inputs[0], np.where(is_vast, HIDDEN / gain, addend)) if is_vast.any() else None
        )
    switch = known[op].switch
    if not switch or switch.fills == NO_FILLS or 0 not in switch.values:
        return None
    shown = switch.values.index(0)
    hidden = _moderate(switch.values[1 - shown], gain)
    if not hidden or op.inputs[0].op == "clip" or max(map(abs, switch.given)) >= VAST:
        return None
    if switch.base.dtype == "bool" and not switch.is_assumed:
        pair = (0.0, hidden) if switch.given[shown] else (hidden, 0.0)
        return b.expand(_looked_up(b, switch.base, *pair), op.shape)
    start, span = switch.given[shown], switch.given[1 - shown] - switch.given[shown]
    base = _without_repeats(b, b.cast(switch.base, "float32"))
    # The base may be off by a step, which the factor would make vast. The ReLU removes that.
    hides = (
        b.sub(start - _MARGIN, base)
        if span == -1
        else b.add(b.mul(base, 1 / span), -start / span - _MARGIN)
    )
    return b.expand(b.mul(b.relu(hides), hidden), op.shape)
