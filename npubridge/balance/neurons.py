"""A feed-forward layer's large neurons: scaled down, or run apart with scales of their own."""

from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import numpy as np

from npubridge.balance.observe import Observations, in_float
from npubridge.balance.spaces import is_dense
from npubridge.execute.runner import run_all
from npubridge.execute.samples import Sample
from npubridge.ir.builder import Builder
from npubridge.ir.matching import mixes_channels, private
from npubridge.ir.parameters import keep_one_copy, uses_by_parameter
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor

_LANES = 16  # a group is a multiple of this
_MAX_GROUPS = 3
_QUIET = 0.01  # of the median energy; a neuron that the samples left silent may yet speak
_MIN_GAIN = 1.7  # each further group must divide the noise by this, since it adds a rounded sum


def split_neurons(program: Program, seen: Observations) -> bool:
    """The selections made here travel up to the first layer's weights, as fusions move them."""
    b, done = Builder(), False
    for x, peaks in seen.peaks.items():
        if not x.has_one_reader or not mixes_channels(op := x.readers[0]):
            continue
        _, weight, bias = op.inputs
        if weight.is_shared:
            continue
        order = np.argsort(-peaks, kind="stable")
        cuts = _cuts(
            peaks[order], np.square(weight.value).reshape(-1, len(peaks)).sum(axis=0)[order]
        )
        if len(cuts) > 2:
            b.sources = op.sources
            parts = [
                b.like(
                    op, b.take(x, own, -1), b.take(weight, own, -1), b.mul(bias, float(not start))
                )
                for start, stop in pairwise(cuts)
                for own in [np.sort(order[start:stop])]
            ]
            program.replace(op, reduce(b.add, parts))
            done = True
    return done


def _cuts(peaks: Array, weights: Array) -> list[int]:
    """Where to cut the neurons, which come largest first. A group's step is set by its first."""
    before = np.concatenate([[0], np.cumsum(weights, dtype=np.float64)])

    def noise(cuts: list[int]) -> float:
        return float(sum(peaks[a] ** 2 * (before[z] - before[a]) for a, z in pairwise(cuts)))

    cuts = [0, len(peaks)]
    while len(cuts) <= _MAX_GROUPS:
        options = [sorted({*cuts, cut}) for cut in range(_LANES, len(peaks), _LANES)]
        best = min(options, key=noise, default=cuts)
        if noise(best) * _MIN_GAIN >= noise(cuts):
            break
        cuts = best
    return cuts


def gated_layers(program: Program) -> list[list[Tensor]]:
    """The uses of each matrix that reads gated neurons."""
    return [uses for uses in uses_by_parameter(program.ops()) if all(map(_linear_factor, uses))]


def even_neurons(program: Program, samples: Sequence[Sample]) -> None:
    """Share the differences between gated neurons with the weights that read them.

    One factor of the product is a dense layer, whose rows take the scaling. So no op is added.
    """
    layers = gated_layers(program)
    b, energies = Builder(), _energies(program, [op for uses in layers for op in uses], samples)
    for uses in (uses for uses in layers if not energies.keys().isdisjoint(uses)):
        weight = uses[0].inputs[1].value
        inputs, columns = sum(energies.get(op, 0) for op in uses), np.square(weight).sum(axis=0)
        ratios = (inputs + _QUIET * np.median(inputs) + 1e-30) / (
            columns + _QUIET * np.median(columns) + 1e-30
        )
        factors = ((ratios / np.median(ratios)) ** 0.25).astype(np.float32)
        scaled = weight * factors
        for op in uses:
            x, _, bias = op.inputs
            op.inputs = x, b.constant(scaled), bias
            first = _linear_factor(op)
            assert first is not None
            x, rows, bias = first.inputs
            first.inputs = (
                x,
                b.constant(rows.value / factors[:, None]),
                b.constant(bias.value / factors),
            )
    keep_one_copy(program.relinked())


def _linear_factor(op: Tensor) -> Tensor | None:
    """Of the product that a dense layer reads."""
    product = op.inputs[0]
    if op.op != "dense" or op.scheme or not is_dense(op) or not private(product, "mul"):
        return None
    factors = (x for x in product.inputs if private(x, "dense") and x.shape == product.shape)
    found = [x for x in factors if is_dense(x) and "clamp" not in {**x.attrs, **product.attrs}]
    return found[0] if len(found) == 1 and product.inputs.count(found[0]) == 1 else None


def _energies(
    program: Program, layers: Sequence[Tensor], samples: Sequence[Sample]
) -> dict[Tensor, Array]:
    """Of each input channel of the layers that the samples reach."""
    b, (copy, copies), taps = Builder(), program.copy(), {}
    for number, op in enumerate(layers):
        rows = b.reshape(copies[op.inputs[0]], (-1, op.inputs[0].shape[-1]))
        taps[str(number)] = b.reduce("sum", b.mul(rows, rows), [0], keepdims=False)
    tapped = Program(copy.inputs, taps)
    floats = in_float(tapped)
    wanted = [floats.real(x) for x in tapped.outputs.values()]
    found: dict[Tensor, Array] = {}
    for values in run_all(floats.inputs, wanted, samples):
        found |= {
            op: found.get(op, 0) + values[x]
            for op, x in zip(layers, wanted, strict=True)
            if x in values
        }
    tapped.dismantle()
    return found
