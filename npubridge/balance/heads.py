"""Attention one head at a time, each with the bases, scales and softmax that suit it."""

import math

import numpy as np

from npubridge.balance.bases import best_basis, damped
from npubridge.balance.observe import Observations
from npubridge.balance.structure import Attention, attentions
from npubridge.ir.builder import Builder
from npubridge.ir.matching import is_pointwise_on_one_tensor
from npubridge.ir.program import Program
from npubridge.ir.shuffle import Shuffle
from npubridge.ir.tensor import Array, Tensor
from npubridge.ir.values import VAST

_KNEES = (1 / 8, 1 / 24, 1 / 72)
_MIN_KEYS = 32
_MIN_GAIN = 1.5  # by which two levels must divide a head's noise
_LONG_ROW = 1024  # keys, from which Vela's SOFTMAX is slower than two levels
_MAX_HEADS = 512  # in all; more give a graph that compilers take very long over


def mark_knees(program: Program, seen: Observations) -> bool:
    """Until the heads are split, `knees` holds each one's own."""
    marked = False
    for op, samples in seen.attended.items():
        scores = np.stack([each for each, _ in samples], 1)
        values = np.stack([np.broadcast_to(v, (len(scores), *v.shape[1:])) for _, v in samples], 1)
        # A row that is hidden wholly has a peak that no range should hold.
        if scores.shape[-1] < _MIN_KEYS or scores.max(axis=-1).min() < -VAST:
            continue
        noises = np.array([_noises(*pair) for pair in zip(scores, values, strict=True)])
        gain = _MIN_GAIN if scores.shape[-1] < _LONG_ROW else 0.0
        if (knee := _best_knee(noises.sum(axis=0), gain)) is not None:
            op.attrs = {**op.attrs, "knee": knee}
        op.attrs = {**op.attrs, "knees": tuple(_best_knee(each, gain) for each in noises)}
        marked |= any(op.attrs["knees"])
    return marked


def _best_knee(noises: Array, gain: float) -> float | None:
    best = int(np.argmin(noises[1:]))
    return _KNEES[best] if noises[1 + best] * gain < noises[0] else None


def _noises(scores: Array, values: Array) -> list[float]:
    """Of one head in 8 bits: with a plain softmax, and with each knee."""
    exact = np.exp(scores - scores.max(axis=-1, keepdims=True))
    exact /= exact.sum(axis=-1, keepdims=True)
    values = values - (exact @ values).mean(axis=(0, 1))
    result = exact @ values
    rounding = result.size * (2 * np.abs(result).max() / 255) ** 2 / 12

    def rounded(x: Array) -> Array:
        return np.asarray(np.rint(x * 256) / 256)

    noises = [np.square(rounded(exact) @ values - result).sum() + rounding]
    for knee in _KNEES:
        small = rounded(exact / (exact + knee))
        weights = rounded(rounded(exact) * small) + knee * small
        weights /= np.maximum(weights.sum(axis=-1, keepdims=True), 1e-9)
        noises.append(np.square(weights @ values - result).sum() + 3 * rounding)
    return list(map(float, noises))


def split_heads(program: Program, seen: Observations) -> bool:
    """Fusions then move the slices and matrices made here into the projections' weights."""
    found = [each for each in attentions(program) if (each.product, "keys") in seen.moments]
    found = [each for each in found if each.scores and _has_whole_heads(each, each.scores)]
    if (count := sum(each.heads for each in found)) > _MAX_HEADS:
        seen.notes.append(
            f"The {count:,} attention heads share their scales, since each would add a dozen ops."
        )
        return False
    for each in found:
        program.replace(each.product, _split(each, seen))
    return bool(found)


def _has_whole_heads(attention: Attention, scores: Tensor) -> bool:
    operands = (*scores.inputs, attention.product.inputs[1])
    return all(x.shape[:-2] == attention.product.shape[:-2] for x in operands)


def _is_projected(x: Tensor) -> bool:
    """Whether weights compute x, so that they can absorb a change of basis."""
    while x.op in ("view", "slice", "take") or (
        x.op in ("add", "mul") and is_pointwise_on_one_tensor(x)
    ):
        x = x.inputs[0]
    return x.op in ("dense", "conv")


def _output_weights(op: Tensor) -> Array | None:
    """[heads, out, width] of the dense layer that reads the joined heads, if that is all."""
    view = op.readers[0]
    if not op.has_one_reader or view.op != "view" or op.rank < 3 or not view.has_one_reader:
        return None
    joining = Shuffle.transposing(
        op.shape, (*range(op.rank - 3), op.rank - 2, op.rank - 3, op.rank - 1)
    )
    (dense,), heads, width = view.readers, op.shape[-3], op.shape[-1]
    if dense.op != "dense" or view.attrs["shuffle"] != joining or view.shape[-1] != heads * width:
        return None
    return dense.inputs[1].value.reshape(-1, heads, width).swapaxes(0, 1).astype(np.float64)


def _split(attention: Attention, seen: Observations) -> Tensor:
    b, op, scores, count = Builder(), attention.product, attention.scores, attention.heads
    assert scores is not None
    b.sources = op.sources
    queries, keys, values = (seen.moments[op, role] for role in ("queries", "keys", "values"))
    results = seen.moments[op, "result"]
    q, k, v = *scores.inputs, op.inputs[1]
    k = k if scores.attrs["transposed"] else b.move_axis(k, -1, -2)
    v = b.move_axis(v, -1, -2) if op.attrs["transposed"] else v
    readers = _output_weights(op) if _is_projected(v) else None
    # Only sums may follow the scores, since a softmax then ignores what all keys share.
    balances = (
        _is_projected(q)
        and _is_projected(k)
        and all(t.op == "add" or t.inputs[1].size == 1 for t in attention.between)
    )

    def own(x: Tensor, head: int) -> Tensor:
        """One head's [batch, rows, width]."""
        x = b.take(x, [head], -3) if x.rank > 2 and x.shape[-3] > 1 else x
        if x.size > math.prod(x.shape[-2:]):
            x = b.expand(x, (*op.shape[:-3], 1, 1, 1))
        return b.reshape(x, (-1, *x.shape[-2:]))

    parts, restoring = [], np.zeros((count * op.shape[-1],) * 2)
    for head in range(count):
        qh, kh, vh = (own(x, head) for x in (q, k, v))
        if balances:
            basis = best_basis(queries.extreme[head] / 2, keys.covariance[head])
            qh = b.matmul(qh, basis)
            kh = b.matmul(b.sub(kh, keys.mean[head]), np.linalg.inv(basis).T)
        if readers is not None:
            moment = results.covariance[head] + 0.25 * values.covariance[head]
            found = seen.gradients.get((op, "result"))
            basis = best_basis(
                moment, damped(found.second[head], 0.1) if found else np.eye(len(moment))
            )
            vh = b.matmul(b.sub(vh, results.mean[head]), basis)
            block = slice(head * len(basis), (head + 1) * len(basis))
            restoring[block, block] = np.linalg.inv(basis)
        previous, x = scores, b.like(scores, qh, kh, transposed=True)
        for step in attention.between:
            operands = (x if t is previous else own(t, head) for t in step.inputs)
            previous, x = step, b.like(step, *operands)
        weights = b.like(attention.softmax, x)
        knee = op.attrs.get("knees", [None] * count)[head]
        parts.append(
            b.op("matmul", weights, vh, transposed=False, **{"knee": knee} if knee else {})
        )
    joined = b.concat(parts, -1)
    if readers is not None:
        joined = b.add(b.matmul(joined, restoring), results.mean.ravel())
    by_head = b.reshape(joined, (-1, op.shape[-2], count, op.shape[-1]))
    return b.reshape(b.transpose(by_head, (0, 2, 1, 3)), op.shape)
