"""Masks: what is added to scores so that a softmax ignores some of them.

A mask is known by its place in the graph, never by the values that samples gave it.
"""

from functools import reduce

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.matching import close, constant_operand, peeled
from npubridge.ir.ops import is_elementwise, is_move
from npubridge.ir.program import Program, upstream
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Array, Tensor, is_all

MASKING = -1000.0  # an addend below this hides a score
HIDDEN = -65536.0  # what stands for minus infinity; a range ends far above it
_MARGIN = 1 / 64  # a few steps of a quantized mask of zeros and ones
_LOOK = 12  # ops
_VOCABULARY = 256  # a table with this many rows is taken to be an embedding
_SINGULAR = ("div", "log", "rsqrt", "sqrt", "pow", "exp")


def _origins(x: Tensor) -> list[Tensor]:
    """The inputs, and the ops with real work, from which x follows element by element."""
    steps = upstream(
        [x], lambda t: t.is_constant or not (is_move(t) or is_elementwise(t) or t.op == "gather")
    )
    ends = [x, *(t for op in steps for t in op.operands)]
    return [t for t in ends if t not in steps and not t.is_constant]


def _is_computed(x: Tensor) -> bool:
    return any(origin.op != "input" for origin in _origins(x))


def mask_terms(softmax: Tensor) -> list[Tensor]:
    """All that is added to the scores before a softmax."""
    return _summands(softmax)[1:]


def _summands(softmax: Tensor) -> list[Tensor]:
    """The terms of the sum that a softmax reads, with the scores first."""
    terms, pending = list[Tensor](), [softmax.inputs[0]]
    while pending and len(terms) < _LOOK:
        if (x := pending.pop()).op == "add":
            pending += reversed(x.inputs)
        else:
            terms.append(x)

    def rank(term: Tensor) -> tuple[bool, bool, int]:
        return not term.is_constant, _is_computed(term), term.size

    return sorted(terms, key=rank, reverse=True)


def masks_by_input(program: Program) -> dict[str, list[Tensor]]:
    """For each input, the masks that it alone decides."""
    found: dict[str, list[Tensor]] = {}
    for op in program.ops():
        for term in mask_terms(op) if op.op == "softmax" else ():
            origins = set(_origins(term))
            if len(origins) == 1 and (origin := origins.pop()).op == "input":
                found.setdefault(origin.attrs["name"], []).append(term)
    return {name: list(dict.fromkeys(masks)) for name, masks in found.items()}


def _lowest(x: Tensor, depth: int = _LOOK) -> Array:
    """How low a mask can make x, by element where that is known. Computed scores count as zero."""
    if x.is_constant:
        return x.value
    if x.op == "input" or not depth:
        return np.array(-np.inf if x.dtype == "float32" else 0.0, np.float32)
    if x.op == "where":
        return np.asarray(min(_lowest(side, depth - 1).min() for side in x.inputs[1:]))
    if x.op == "add":
        return np.asarray(sum(_lowest(side, depth - 1) for side in x.inputs))
    if x.op == "mul" and x.inputs[1].is_constant:
        # A product of inputs alone makes a mask of zeros and ones. Any other scales what it reads.
        only_scales = _is_computed(x) or not _is_finite(x)
        if only_scales and _lowest(x.inputs[0], depth - 1).min() == -np.inf:
            return np.array(-np.inf, np.float32)
        return np.asarray(-np.abs(x.inputs[1].value).max())
    if is_move(x) or x.op == "gather":
        return np.asarray(min(_lowest(part, depth - 1).min() for part in x.inputs))
    return np.array(0.0 if _is_finite(x) else -np.inf, np.float32)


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
    with np.errstate(over="ignore"):
        lowest = np.atleast_1d(sum(map(_lowest, _summands(softmax))))
    return softmax if np.isfinite(lowest).any(axis=-1).all() else None


@rule("where", quantized_only=True)
def nan_guard_as_product(b: Builder, op: Tensor) -> Tensor | None:
    """Rows that a mask hides wholly are set to zero by a product, since integers have no NaN."""
    if (softmax := _guarded_softmax(op)) is None:
        return None
    if not (terms := [term for term in mask_terms(softmax) if _lowest(term).min() < MASKING]):
        return None
    # Each is 1 down to -6, and 0 from -7, which a mask's range always reaches.
    shown = [b.clip(b.add(term, 7.0), 0.0, 1.0) for term in terms]
    return b.mul(softmax, b.reduce("max", reduce(b.mul, shown), [-1]))


def _reaches_softmax(x: Tensor, depth: int = _LOOK) -> bool:
    """Whether x only ever adds to the scores of softmaxes."""

    def passes(op: Tensor) -> bool:
        is_linear = op.op in ("add", "where") or is_move(op)
        return is_linear and depth > 0 and _reaches_softmax(op, depth - 1)

    return all(op.op == "softmax" or passes(op) or op.op == "max" for op in x.readers)


def holds_vast_mask(x: Tensor) -> bool:
    """Whether x is scores that the graph has masked with far less than HIDDEN."""
    # A softmax that was decomposed starts with a maximum.
    is_scores = _reaches_softmax(x) or any(op.op == "max" for op in x.readers)
    with np.errstate(over="ignore"):
        return x.op != "input" and is_scores and bool(_lowest(x).min() < 16 * HIDDEN)


def _hides(x: Tensor) -> bool:
    return x.is_constant and bool((x.value < MASKING).all())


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
    if condition.op == "logical_and" and (if_true, if_false) == (0.0, HIDDEN):
        return b.add(*(_looked_up(b, part, if_true, if_false) for part in condition.inputs))
    if condition.op == "view":
        (inner,) = condition.inputs
        return b.like(condition, b.expand(_looked_up(b, inner, if_true, if_false), inner.shape))
    return b.take(b.constant([if_false, if_true], "float32"), b.cast(condition, "int32"), 0)


@rule("where", "cast", quantized_only=True)
def select_as_arithmetic(b: Builder, op: Tensor) -> Tensor | None:
    """A selection by a mask becomes sums and products, so that no truth value reaches the NPU."""
    condition = op.inputs[0]
    if op.dtype != "float32" or condition.dtype != "bool":
        return None
    if op.op == "where" and _inverted_mask(op) and _reaches_softmax(op):
        return None  # finite_mask needs no truth values for it
    if any(origin.op != "input" and origin.dtype == "float32" for origin in _origins(condition)):
        return None
    if op.op == "cast":
        return b.expand(_looked_up(b, condition, 1.0, 0.0), op.shape)
    _, chosen, other = op.inputs
    if _hides(other) and _reaches_softmax(op):
        return b.expand(b.add(_looked_up(b, condition, 0.0, HIDDEN), chosen), op.shape)
    if _hides(chosen) and _reaches_softmax(op):
        return b.expand(b.add(_looked_up(b, condition, HIDDEN, 0.0), other), op.shape)
    sides = [(chosen, (1.0, 0.0)), (other, (0.0, 1.0))]
    # Zero times the side that is not chosen must be zero.
    if not all(_is_finite(side) for side, _ in sides):
        return None
    terms = [
        b.mul(side, _looked_up(b, condition, *weights))
        for side, weights in sides
        if not is_all(side, 0)
    ]
    return b.expand(reduce(b.add, terms), op.shape) if terms else None


def _is_finite(x: Tensor) -> bool:
    """Whether the element-wise ops that lead to x cannot make infinity or NaN of finite values."""
    steps = upstream([x], lambda t: not (t.is_constant or is_move(t) or is_elementwise(t)))
    return all(
        np.isfinite(t.value).all() if t.is_constant else t.op not in _SINGULAR for t in steps
    )


@rule("add", "mul", "where", quantized_only=True)
def finite_mask(b: Builder, op: Tensor) -> Tensor | None:
    """A mask's vast values become moderate ones, and its two values stay exact."""
    if not _reaches_softmax(op):
        return None
    if (found := _inverted_mask(op)) is not None:
        keep, hidden = found
        # 1 - keep may be off by a step, which the factor would make vast. The ReLU removes it.
        hides = b.relu(b.sub(1 - _MARGIN, _without_repeats(b, keep)))
        return b.expand(b.mul(hides, max(hidden, HIDDEN)), op.shape)
    addend = constant_operand(op, "add")
    if addend is None or addend.min() >= HIDDEN:
        return None
    return b.add(op.inputs[0], np.maximum(addend, HIDDEN))


def _inverted_mask(op: Tensor) -> tuple[Tensor, float] | None:
    """(keep, hidden) for (1 - keep) * hidden, in any of its forms."""
    if op.op == "where":
        # The transformers library fills 1 - keep with the hidden value wherever it is not zero.
        test, hidden, x = op.inputs
        is_filled = test.op == "cast" and test.inputs[0] is x
        if not (is_filled and _hides(hidden) and x.shape == op.shape):
            return None
        slope, offset = float(hidden.value.max()), 0.0
    elif (number := constant_operand(op, op.op)) is not None and number.size == 1:
        x, slope, offset = peeled(op.inputs[0])
        if op.op == "mul":
            slope, offset = slope * number.item(), offset * number.item()
        else:
            offset += number.item()
    else:
        return None
    if x.op == "sub" and is_all(x.inputs[0], 1) and x.inputs[1].shape == x.shape:
        return (x.inputs[1], slope) if slope < MASKING and not offset else None
    return (x, offset) if offset < MASKING and close(slope, -offset) else None


@rule("gather", quantized_only=True)
def plain_lookup(b: Builder, op: Tensor) -> Tensor | None:
    """Token ids index their table as they are, so as in PyTorch they must not be negative.

    ONNX counts negative indices from the end, which takes a FLOOR_MOD that no NPU has.
    """
    table, wrapped = op.inputs
    if not table.is_constant or table.rank != 2 or op.attrs["axis"] or wrapped.op != "floor_mod":
        return None
    # A remainder that the source computes itself, as a hashed embedding does, must stay.
    if len(table.value) < _VOCABULARY or not set(wrapped.sources) <= set(op.sources):
        return None
    b.note(f"The indices of node {op.label!r} must not be negative.")
    return b.like(op, table, wrapped.inputs[0])
