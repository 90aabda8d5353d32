"""How much of the outputs' error each rounding causes, from one backward pass for each sample.

To first order an error e in a tensor moves a random projection of the outputs by g * e, where g is
that projection's gradient. Independent errors add in energy.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from npubridge.fusions.masks import HIDDEN
from npubridge.ir.gradients import backward, through_clamp
from npubridge.ir.interpret import work
from npubridge.ir.ops import evaluate, is_move, is_weighted
from npubridge.ir.program import Program
from npubridge.ir.tensor import QUANTIZED, Array, Tensor
from npubridge.quantize.dynamic import is_table
from npubridge.quantize.realize import QuantizedGraph
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.taps import Feed, run_taps
from npubridge.quantize.weights import stored_weights

_WORK = 6e10  # multiply-accumulates, for all samples
_MAX_SAMPLES = 25


@dataclass
class Noise:
    """Shares of the outputs' energy."""

    # Of rounding a tensor, as one reader sees it. A reader may be an output.
    edges: defaultdict[tuple[Tensor, Tensor], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    # Of rounding an op's weights to 8 bits.
    weights: defaultdict[Tensor, float] = field(default_factory=lambda: defaultdict(float))


@dataclass(frozen=True)
class Visit:
    """One op on the way back."""

    op: Tensor
    inputs: list[Array]
    gradient: Array  # of its result, before its clamp
    sent: dict[Tensor, Array]  # to each real operand


def sensitivity(program: Program, recipe: Recipe, feeds: Sequence[Feed]) -> Noise:
    """From as many of the feeds as the program's size allows."""
    noise, count = Noise(), int(np.clip(_WORK / work(program), 1, _MAX_SAMPLES))
    for visit in backward_passes(program, feeds[:count]):
        op = visit.op
        if is_weighted(op):
            noise.weights[op] += _weight_noise(op, recipe, visit.inputs[0], visit.gradient)
        elif is_table(op):
            steps = np.abs(op.inputs[0].value).max(axis=1)[visit.inputs[1], None] / 127
            noise.weights[op] += _energy(visit.gradient * steps) / 12
        if is_move(op) and op.op != "concat":
            continue
        for x, gradient in visit.sent.items():
            if x in recipe.quants and QUANTIZED.keys() & {
                recipe.types.get(x),
                recipe.types.get(op),
            }:
                error = _rounding_error(x, visit.inputs[op.inputs.index(x)], recipe)
                noise.edges[x, op] += _energy(gradient * error)
    return noise


def backward_passes(
    program: Program,
    feeds: Sequence[Feed],
    names: Collection[str] | None = None,
    until: Collection[Tensor] | None = None,
) -> Iterator[Visit]:
    """For each feed, from the named outputs back. Each is divided by its own size.

    With `until`, only those ops and the ones after them are visited.
    """
    generator, ops = np.random.default_rng(0), program.ops()
    visited = set(ops if until is None else until)
    for op in ops:
        if not visited.isdisjoint(op.inputs):
            visited.add(op)
    sinks = [
        op for x in dict.fromkeys(program.outputs.values()) for op in x.readers if op.op == "output"
    ]
    sinks = [op for op in sinks if names is None or op.attrs["name"] in names]
    floats = QuantizedGraph(program, Recipe())
    runs = run_taps(floats.inputs, [floats.real(sink.inputs[0]) for sink in sinks], feeds)
    energies = np.sum([[_energy(x.astype(np.float32)) for x in each] for _, each in runs], axis=0)
    for feed in feeds:
        values = dict(zip(program.inputs.values(), feed, strict=True))
        for op in ops:
            inputs = [x.value if x.is_constant else values[x] for x in op.inputs]
            values[op] = evaluate(op.op, inputs, op.attrs, op.dtype)
        totals: dict[Tensor, Array] = {}
        for sink, energy in zip(sinks, energies, strict=True):
            for x in sink.operands if sink.dtype == "float32" else ():
                size = np.float32(np.sqrt(energy + 1e-20))
                seed = generator.choice(np.array([-1, 1], np.float32), x.shape) / size
                totals[x] = totals.get(x, 0) + seed
                yield Visit(sink, [values[x]], seed, {x: seed})
        for op in reversed(ops):
            result = values.pop(op)
            if op not in totals or op not in visited:
                continue
            gradient = through_clamp(op, result, totals.pop(op))
            inputs = [x.value if x.is_constant else values[x] for x in op.inputs]
            sent: dict[Tensor, Array] = {}
            for index, x in enumerate(op.inputs):
                if x.dtype == "float32" and not x.is_constant:
                    own = backward(op, index, inputs, result, gradient)
                    sent[x] = sent[x] + own if x in sent else own
            for x, own in sent.items():
                totals[x] = totals[x] + own if x in totals else own
            yield Visit(op, inputs, gradient, sent)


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
