"""How much of the outputs' error each rounding causes, from one backward pass for each sample.

To first order an error e in a tensor moves a random projection of the outputs by g * e, where g is
that projection's gradient. Independent errors add in energy.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from npubridge import progress
from npubridge.execute.cores import in_parallel
from npubridge.execute.samples import Feed
from npubridge.ir.gradients import backward, through_clamp
from npubridge.ir.ops import evaluate, is_move, is_weighted
from npubridge.ir.ops.linear import groups
from npubridge.ir.parameters import is_table
from npubridge.ir.program import Program
from npubridge.ir.tensor import QUANTIZED, Array, Tensor
from npubridge.ir.values import HIDDEN
from npubridge.quantize.figure import FEW_VALUES, level, unmoved
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.weights import stored_weights

Found = TypeVar("Found")
_MEASURED_ROWS = 256  # of a layer's weights, or of its result
_NEAR_THE_PEAK = 0.03  # of a channel's range
_BY_CHANCE = 4  # of the measured rows, which lie so near in a smooth distribution too


@dataclass
class Noise:
    """Shares of the outputs' energy."""

    # Of rounding a tensor, as one reader sees it. A reader may be an output.
    edges: defaultdict[tuple[Tensor, Tensor], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    # Of the rounding that a dynamic op's kernel does to its input.
    inputs: defaultdict[Tensor, float] = field(default_factory=lambda: defaultdict(float))
    # Of rounding an op's weights to 8 bits.
    weights: defaultdict[Tensor, float] = field(default_factory=lambda: defaultdict(float))


@dataclass(frozen=True)
class Visit:
    """One op on the way back."""

    op: Tensor
    inputs: list[Array]
    result: Array
    gradient: Array  # of its result, before its clamp
    sent: dict[Tensor, Array]  # to each real operand


@dataclass
class Importance:
    """What errors cost at the outputs, by channel. It holds for any scales."""

    channels: dict[Tensor, Array] = field(default_factory=dict)  # of a variance of 1 in a tensor
    # By weighted op: the variance of each input channel, and the size of its column of weights.
    # The weights' noise is the square of about the largest size, times the sum of the variances.
    variances: dict[Tensor, Array] = field(default_factory=dict)
    columns: dict[Tensor, Array] = field(default_factory=dict)
    # [2, channels]: how many elements of a sample share its lowest and its highest value.
    crowds: dict[Tensor, Array] = field(default_factory=dict)


def importance(program: Program, feeds: Sequence[Feed], levels: Mapping[str, float]) -> Importance:
    def collect(visits: Iterator[Visit]) -> Importance:
        own = Importance()
        for visit in visits:
            if visit.op.op == "output" or is_move(visit.op):
                continue
            rows = visit.gradient.reshape(-1, *visit.gradient.shape[-1:] or (1,))
            own.channels[visit.op] = np.nan_to_num(np.einsum("rc,rc->c", rows, rows), posinf=0)
            own.crowds[visit.op] = _crowds(visit.result.reshape(rows.shape))
            if is_weighted(visit.op) and groups(visit.op) == 1:
                x = visit.inputs[0].reshape(-1, visit.inputs[0].shape[-1])
                # With one row, the variance over samples is not seen, and the square stands in.
                centred = x - x.mean(axis=0) if len(x) > 1 else x
                own.variances[visit.op] = np.einsum("rc,rc->c", centred, centred) / len(x)
        return own

    found = Importance()
    for each in backward_passes(program, feeds, levels, collect, from_logits=True):
        for total, own in zip(vars(found).values(), vars(each).values(), strict=True):
            total |= {op: total.get(op, 0) + x.astype(float) / len(feeds) for op, x in own.items()}
    for op in found.variances:
        weight, step = op.inputs[1].value, max(1, op.shape[-1] // _MEASURED_ROWS)
        peaks = np.abs(weight[::step]).reshape(
            -1, weight[0].size // weight.shape[-1], weight.shape[-1]
        )
        harm = found.channels[op][::step] * step * peaks.shape[1] / (12 * 127**2)
        found.columns[op] = np.sqrt(harm @ np.square(peaks.max(axis=1)))
    return found


def _crowds(rows: Array) -> Array:
    """A flat background puts much of a channel at its peak, and clipping then moves it all."""
    step = len(rows) // _MEASURED_ROWS | 1
    some = rows[::step]
    low, high = some.min(axis=0), some.max(axis=0)
    near = (high - low) * np.float32(_NEAR_THE_PEAK)
    counts = np.stack([(some <= low + near).sum(axis=0), (some >= high - near).sum(axis=0)])
    return np.asarray(np.maximum(counts - _BY_CHANCE, 0) * step)


def sensitivity(
    program: Program, recipe: Recipe, feeds: Sequence[Feed], levels: Mapping[str, float]
) -> Noise:
    def collect(visits: Iterator[Visit]) -> Noise:
        own = Noise()
        for visit in visits:
            _add_noise(own, visit, recipe)
        return own

    noise = Noise()
    for each in backward_passes(program, feeds, levels, collect):
        for name, shares in vars(each).items():
            for key, share in shares.items():
                getattr(noise, name)[key] += share / len(feeds)
    return noise


def _add_noise(noise: Noise, visit: Visit, recipe: Recipe) -> None:
    op = visit.op
    if is_weighted(op):
        noise.weights[op] += _weight_noise(op, recipe, visit.inputs[0], visit.gradient)
        if op in recipe.formats and recipe.types[op] not in QUANTIZED:
            # The kernel of a dense layer scales each row, and that of a convolution each sample.
            given, axes = visit.inputs[0], -1 if op.op == "dense" else (1, 2, 3)
            steps = np.ptp(given, axes, keepdims=True) / 255 + np.float32(1e-30)
            error = np.rint(given / steps) * steps - given
            noise.inputs[op] += _energy(visit.sent[op.inputs[0]] * error)
    elif is_table(op):
        steps = np.abs(op.inputs[0].value[visit.inputs[1]]).max(axis=-1, keepdims=True) / 127
        noise.weights[op] += _energy(visit.gradient * steps) / 12
    if is_move(op) and op.op != "concat":
        return
    for x, gradient in visit.sent.items():
        if x in recipe.quants and QUANTIZED.keys() & {recipe.types.get(x), recipe.types.get(op)}:
            error = _rounding_error(x, visit.inputs[op.inputs.index(x)], recipe)
            noise.edges[x, op] += _energy(gradient * error)


def backward_passes(
    program: Program,
    feeds: Sequence[Feed],
    levels: Mapping[str, float],
    collect: Callable[[Iterator[Visit]], Found],
    until: Collection[Tensor] | None = None,
    *,
    from_logits: bool = False,
) -> Iterator[Found]:
    """What `collect` makes of each feed's way back from some outputs.

    `levels` has the usual energy of those outputs, by which their errors are divided. With
    `until`, only those ops and the ones after them are visited. With `from_logits`, the way starts
    before the softmax of a few classes, since no gradient passes one that is sure of its answer.
    """
    visited = set(program.tensors() if until is None else until)
    for op in program.ops():
        if not visited.isdisjoint(op.inputs):
            visited.add(op)
    ops = {names: program.ops(names) for names in {tuple(feed) for feed in feeds}}
    outputs = dict.fromkeys(program.outputs.values())
    sinks = [op for x in outputs for op in x.readers if op.op == "output" and op.dtype == "float32"]

    def visits(number: int) -> Iterator[Visit]:
        values = {program.inputs[name]: value for name, value in feeds[number].items()}
        own, generator = ops[tuple(feeds[number])], np.random.default_rng(number)
        for op in own:
            inputs = [x.value if x.is_constant else values[x] for x in op.inputs]
            values[op] = evaluate(op.op, inputs, op.attrs, op.dtype)
        totals: dict[Tensor, Array] = {}
        for sink in sinks:
            if (x := sink.inputs[0]) in values and sink.attrs["name"] in levels:
                energy = levels[sink.attrs["name"]]
                if from_logits and (last := unmoved(x)).op == "softmax" and x.size < FEW_VALUES:
                    x = last.inputs[0]
                    energy = level(values[x])
                size = np.float32(np.sqrt(energy + 1e-20))
                seed = generator.choice(np.array([-1, 1], np.float32), x.shape) / size
                totals[x] = totals.get(x, 0) + seed
                yield Visit(sink, [values[x]], values[x], seed, {x: seed})
        for op in reversed(own):
            result = values.pop(op)
            if op not in totals or op not in visited:
                continue
            gradient = through_clamp(op, result, totals.pop(op))
            inputs = [x.value if x.is_constant else values[x] for x in op.inputs]
            sent: dict[Tensor, Array] = {}
            for index, x in enumerate(op.inputs):
                if x.dtype == "float32" and not x.is_constant:
                    part = backward(op, index, inputs, result, gradient)
                    sent[x] = sent[x] + part if x in sent else part
            for x, part in sent.items():
                totals[x] = totals[x] + part if x in totals else part
            yield Visit(op, inputs, result, gradient, sent)

    def one(number: int) -> Found:
        with np.errstate(all="ignore"):
            return collect(visits(number))

    # A pass holds every activation of its sample.
    held = max(sum(4 * op.size for op in own if not is_move(op)) for own in ops.values())
    for done, found in enumerate(in_parallel(one, range(len(feeds)), 2 * held), 1):
        yield found
        progress.advance(done / len(feeds))


def _rounding_error(tensor: Tensor, value: Array, recipe: Recipe) -> Array:
    quant = recipe.quants[tensor]
    step = np.float32(quant.scale) / recipe.factors.get(tensor, np.float32(1))
    low, high = (end - quant.zero for end in QUANTIZED[quant.dtype])
    value = np.maximum(value, HIDDEN)  # A mask may hold minus infinity.
    return np.asarray(np.clip(np.rint(value / step), low, high) * step - value)


def _weight_noise(op: Tensor, recipe: Recipe, x: Array, gradient: Array) -> float:
    rows, _ = stored_weights(op, recipe)
    steps = np.abs(rows).max(axis=1) / 127 / recipe.factors.get(op, np.float32(1))
    level = np.square(x * recipe.factors.get(op.inputs[0], np.float32(1))).mean()
    return _energy(gradient * steps) * float(level * rows.shape[1] / 12)


def _energy(x: Array) -> float:
    flat = x.ravel()
    return float(np.nan_to_num(flat @ flat, posinf=0))
