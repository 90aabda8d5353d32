"""Returning the unlike parts of an output, such as boxes and scores, as separate outputs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npubridge.ir.bounds import bounds
from npubridge.ir.builder import Builder
from npubridge.ir.interpret import interpret
from npubridge.ir.ops import evaluate
from npubridge.ir.parts import joined_parts
from npubridge.ir.program import Program
from npubridge.ir.shuffle import Factor, Shuffle
from npubridge.ir.tensor import Array, Tensor

# Under one scale, a part this much smaller than another loses three of its eight bits.
_UNLIKE = 8.0


@dataclass(frozen=True)
class _Part:
    """A range along one axis of an output."""

    start: int
    stop: int
    peak: float
    is_probability: bool

    def is_like(self, other: "_Part") -> bool:
        if self.is_probability or other.is_probability:
            return self.is_probability == other.is_probability
        low, high = sorted((self.peak, other.peak))
        return not low or high < _UNLIKE * low


def split_outputs(
    program: Program, feeds: Iterable[Mapping[str, Array]], kept: Collection[str], notes: list[str]
) -> tuple[Program, dict[str, list[str]]]:
    """The program with its outputs split, but for those in `kept`, and the new names by old."""
    joins = {
        name: found
        for name, output in program.outputs.items()
        if name not in kept and (found := joined_parts(output))
    }
    peaks = _peaks(program, [piece for pieces, _ in joins.values() for piece in pieces], feeds)
    outputs: dict[str, Tensor] = {}
    renamed: dict[str, list[str]] = {}
    for name, output in program.outputs.items():
        axis, parts = _best_split(*joins[name], peaks) if name in joins else (0, [])
        if len(parts) < 2:
            outputs[name] = output
            continue
        renamed[name] = []
        for part in parts:
            own = f"{name}_{part.start}_{part.stop}"
            while own in (*program.inputs, *program.outputs):
                own += "_"
            outputs[own] = _sliced(output, axis, range(part.start, part.stop))
            renamed[name].append(own)
        notes.append(f"Output {name!r} is split along axis {axis} into {renamed[name]}.")
    if not renamed:
        notes.append("`split_outputs` found no output that joins unlike parts.")
    return Program(program.inputs, outputs), renamed


def _peaks(
    program: Program, pieces: Sequence[Tensor], feeds: Iterable[Mapping[str, Array]]
) -> dict[Tensor, float]:
    peaks = dict.fromkeys(pieces, 0.0)
    probed = Program(program.inputs, {str(index): piece for index, piece in enumerate(peaks)})
    for feed in feeds if pieces else ():
        for piece, value in zip(peaks, interpret(probed, feed).values(), strict=True):
            peaks[piece] = float(np.abs(value).max(where=np.isfinite(value), initial=peaks[piece]))
    return peaks


def _best_split(
    pieces: Sequence[Tensor], owner: Array, peaks: Mapping[Tensor, float]
) -> tuple[int, list[_Part]]:
    """The axis along which the parts differ most. A detector's levels all hold the same mix."""
    peak = np.array([peaks[piece] for piece in pieces])[owner]
    is_probability = np.array([_is_probability(piece) for piece in pieces])[owner]
    splits = []
    for axis in range(owner.ndim):
        others = tuple(n for n in range(owner.ndim) if n != axis)
        parts: list[_Part] = []
        for index, facts in enumerate(
            zip(peak.max(others), np.ravel(is_probability.all(others)).tolist(), strict=True)
        ):
            part = _Part(index, index + 1, *facts)
            if parts and parts[-1].is_like(part):
                last = parts.pop()
                part = _Part(last.start, part.stop, max(last.peak, part.peak), last.is_probability)
            parts.append(part)
        splits.append((axis, parts))

    def contrast(parts: Sequence[_Part]) -> tuple[int, float]:
        sizes = [part.peak for part in parts if part.peak] or [1.0]
        return len({part.is_probability for part in parts}), max(sizes) / min(sizes)

    return max(splits, key=lambda split: contrast(split[1]))


def _is_probability(piece: Tensor) -> bool:
    low, high = bounds(piece)
    return not piece.is_constant and low >= 0 and high <= 1


def _sliced(tensor: Tensor, axis: int, wanted: range) -> Tensor:
    """The slice, taken before the joins so that it never shares a tensor with the other parts."""
    b = Builder()
    b.sources = tensor.sources
    if len(wanted) == tensor.shape[axis]:
        return tensor
    if tensor.op == "concat" and tensor.attrs["axis"] != axis:
        return b.concat([_sliced(t, axis, wanted) for t in tensor.inputs], tensor.attrs["axis"])
    if tensor.op == "concat":
        parts, start = [], 0
        for operand in tensor.inputs:
            stop = start + operand.shape[axis]
            if own := range(max(wanted.start, start) - start, min(wanted.stop, stop) - start):
                parts.append(_sliced(operand, axis, own))
            start = stop
        return b.concat(parts, axis)
    if tensor.op == "view" and (before := _sliced_before(b, tensor, axis, wanted)) is not None:
        return before
    return b.slice(tensor, {axis: slice(wanted.start, wanted.stop)})


def _sliced_before(b: Builder, view: Tensor, axis: int, wanted: range) -> Tensor | None:
    """The same slice as a view of a slice of the view's input, if it is one."""
    (x,) = view.inputs
    places = np.arange(x.size).reshape(x.shape)
    picked = evaluate("view", [places], view.attrs, "int64").take(wanted, axis)
    spans = [range(n.min(), n.max() + 1) for n in np.unravel_index(picked.ravel(), x.shape)]
    shuffle = _as_shuffle(picked.ravel().argsort().argsort())
    if shuffle is None or np.prod([len(span) for span in spans]) != picked.size:
        return None
    for inner, span in enumerate(spans):
        x = _sliced(x, inner, span)
    return b.view(x, shuffle, picked.shape)


def _as_shuffle(order: Array) -> Shuffle | None:
    """The reshape and transpose that put the elements in this order, if there is one."""
    factors: list[Factor] = []
    rest = order
    while len(rest) > 1:
        steps = np.diff(rest)
        size = 1 + int(np.argmax(np.append(steps != steps[0], True)))
        factors.insert(0, (size, int(steps[0])))
        rest = rest[::size]
    shuffle = Shuffle.merging(factors)
    if np.prod([size for size, _ in factors]) != order.size:
        return None
    return shuffle if (shuffle.apply(np.arange(order.size)).ravel() == order).all() else None
