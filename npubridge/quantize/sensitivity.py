"""How much of the outputs' error each rounding causes, from one backward pass for each sample.

To first order an error e in a tensor moves a random projection of the outputs by g * e, where g is
that projection's gradient. Independent errors add in energy.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from npubridge.ir.gradients import backward, through_clamp
from npubridge.ir.ops import SPECS, evaluate, is_weighted
from npubridge.ir.program import Program
from npubridge.ir.tensor import QUANTIZED, Array, Tensor
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.taps import Feed
from npubridge.quantize.weights import stored_weights


@dataclass
class Noise:
    """Shares of the outputs' energy."""

    # Of rounding a tensor, as one reader sees it. A reader may be an output.
    edges: defaultdict[tuple[Tensor, Tensor], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    # Of rounding an op's weights to 8 bits.
    weights: defaultdict[Tensor, float] = field(default_factory=lambda: defaultdict(float))


def sensitivity(
    program: Program, recipe: Recipe, feeds: Iterable[Feed], energies: list[float]
) -> Noise:
    """`energies` are those of the outputs over these feeds, so that all count alike."""
    noise, generator = Noise(), np.random.default_rng(0)
    for feed in feeds:
        values = dict(zip(program.inputs.values(), feed, strict=True))
        for op in program.ops():
            values[op] = evaluate(
                op.op,
                [t.value if t.is_constant else values[t] for t in op.inputs],
                op.attrs,
                op.dtype,
            )
        seeds = [
            generator.choice(np.array([-1, 1], np.float32), x.shape)
            / np.float32(np.sqrt(energy + 1e-30))
            for x, energy in zip(program.outputs.values(), energies, strict=True)
        ]
        for tensor, reader, gradient in _gradients(program, values, seeds, recipe, noise):
            if tensor in recipe.quants and not (
                reader.op in SPECS and SPECS[reader.op].moves_only and reader.op != "concat"
            ):
                noise.edges[tensor, reader] += _energy(
                    gradient * _rounding_error(tensor, values[tensor], recipe)
                )
    return noise


def _gradients(
    program: Program, values: dict[Tensor, Array], seeds: list[Array], recipe: Recipe, noise: Noise
) -> Iterator[tuple[Tensor, Tensor, Array]]:
    """For each edge, from the outputs back. Values are dropped once they are not needed."""
    totals: dict[Tensor, Array] = {}
    for (name, x), seed in zip(program.outputs.items(), seeds, strict=True):
        if x.dtype == "float32" and not x.is_constant:
            totals[x] = totals.get(x, 0) + seed
            yield (
                x,
                next(op for op in x.readers if op.op == "output" and op.attrs["name"] == name),
                seed,
            )
    for op in reversed(program.ops()):
        result = values.pop(op)
        if op not in totals:
            continue
        gradient = through_clamp(op, result, totals.pop(op))
        inputs = [x.value if x.is_constant else values[x] for x in op.inputs]
        if is_weighted(op):
            noise.weights[op] += _weight_noise(op, recipe, inputs[0], gradient)
        for x in dict.fromkeys(op.operands):
            if x.dtype == "float32":
                own = [
                    backward(op, i, inputs, result, gradient)
                    for i, t in enumerate(op.inputs)
                    if t is x
                ]
                sent = sum(own[1:], own[0])
                totals[x] = totals[x] + sent if x in totals else sent
                yield x, op, sent


def _rounding_error(tensor: Tensor, value: Array, recipe: Recipe) -> Array:
    quant = recipe.quants[tensor]
    step = np.float32(quant.scale) / recipe.factors.get(tensor, np.float32(1))
    low, high = (end - quant.zero for end in QUANTIZED[quant.dtype])
    return np.asarray(np.clip(np.rint(value / step), low, high) * step - value)


def _weight_noise(op: Tensor, recipe: Recipe, x: Array, gradient: Array) -> float:
    rows, _ = stored_weights(op, recipe)
    steps = np.abs(rows).max(axis=1) / 127 / recipe.factors.get(op, np.float32(1))
    level = np.square(x * recipe.factors.get(op.inputs[0], np.float32(1))).mean()
    return _energy(gradient * steps) * float(level * rows.shape[1] / 12)


def _energy(x: Array) -> float:
    flat = x.ravel()
    return float(np.nan_to_num(flat @ flat, posinf=0))
