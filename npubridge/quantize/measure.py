"""How far a typed program is from the float one, by running both."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from npubridge.ir.ops import is_move
from npubridge.ir.tensor import UNBOUNDED, Array, Interval, Tensor, constant
from npubridge.layout.boundary import Casts
from npubridge.quantize.calibrate import Calibration
from npubridge.quantize.realize import QuantizedGraph
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.taps import Feed, copy_onto, run_taps, tap
from npubridge.targets.kernels import FLOAT

CEILING_DB = 150.0
# Of more, an even spread is measured: the time that LiteRT takes to load a graph is quadratic.
_MAX_LAYERS = 2000
_DRAWS = 200
_MARGIN_DB = 3.0


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return CEILING_DB
    ratio = signal / noise
    return min(CEILING_DB, 10 * math.log10(ratio)) if ratio > 1e-15 else -CEILING_DB


def energy(array: Array) -> float:
    return float(np.square(array, dtype=np.float64).sum())


def probe_errors(
    typed: QuantizedGraph,
    calibration: Calibration,
    demand: Mapping[Tensor, Interval],
    cautious: bool = False,
) -> list[float]:
    """Each probe's signal-to-noise ratio in dB, on the samples that nothing was fitted to.

    A few samples with a strong signal can flatter. `cautious` takes a margin off a ratio that one
    in twenty other draws of these samples would miss by more than that.
    """
    probes, samples = calibration.probes, calibration.checks
    energies = np.zeros((len(samples), 2, len(probes)))
    runs = run_taps(typed.inputs, [*map(typed.real, probes)], (sample.feed for sample in samples))
    for sample, (_, values), own in zip(samples, runs, energies, strict=True):
        for index, (probe, wanted, got) in enumerate(
            zip(probes, sample.expected, values, strict=True)
        ):
            if probe.dtype == FLOAT:
                limits = demand.get(probe, UNBOUNDED)
                wanted = np.clip(wanted, *limits)
                got = np.clip(got / typed.recipe.factors.get(probe, np.float32(1)), *limits)
                own[:, index] = energy(wanted), energy(got - wanted)
            else:
                own[:, index] = wanted.size, np.count_nonzero(got != wanted)
    measured = list(map(decibels, *energies.sum(axis=0)))
    if not cautious:
        return measured
    draws = np.random.default_rng(0).integers(len(samples), size=(_DRAWS, len(samples)))
    ratios = [list(map(decibels, *energies[draw].sum(axis=0))) for draw in draws]
    return [
        ratio - _MARGIN_DB if unlucky < ratio - _MARGIN_DB else ratio
        for ratio, unlucky in zip(measured, np.quantile(ratios, 0.05, axis=0), strict=True)
    ]


def layer_errors(
    typed: QuantizedGraph, feeds: Sequence[Feed], demand: Mapping[Tensor, Interval]
) -> dict[Tensor, tuple[float, float]]:
    """For each integer op, its ratio in dB with all the error before it, and from exact inputs.

    One graph holds the float ops, the typed ops and each typed op alone, and sums the errors.
    """
    program, factors = typed.program, typed.recipe.factors
    floats, casts = QuantizedGraph(program, Recipe()), Casts()
    chained = {
        given: casts.to(floats.inputs[name], given.quant or given.dtype)
        for name, given in typed.inputs.items()
    }

    def stored(tensor: Tensor) -> Tensor:
        real = floats.real(tensor)
        if tensor not in factors:
            return real
        return tap("mul", real, constant(factors[tensor].reshape((1,) * (tensor.rank - 1) + (-1,))))

    def noise(op: Tensor, wanted: Tensor, result: Tensor) -> Tensor:
        got = casts.to(result, FLOAT)
        if op in factors:
            got = tap("mul", got, constant(1 / factors[op].reshape((1,) * (op.rank - 1) + (-1,))))
        return _energy(tap("sub", _clipped(got, demand[op]), wanted))

    measured, taps = [], []
    ops = program.ops()
    for index, op in enumerate(ops):
        result = typed.typed[op]
        copy_onto(result, chained)
        if result.quant is None or is_move(op) or op.op == "pin":
            continue
        if index % math.ceil(len(ops) / _MAX_LAYERS):
            continue
        alone = {}
        for operand in op.operands:
            given = typed.typed[operand]
            alone[given] = casts.to(stored(operand), given.quant or given.dtype)
        copy_onto(result, alone)
        wanted = _clipped(floats.real(op), demand[op])
        taps += [
            _energy(wanted),
            noise(op, wanted, chained[result]),
            noise(op, wanted, alone[result]),
        ]
        measured.append(op)
    if not measured:
        return {}
    runs = run_taps(floats.inputs, taps, feeds)
    sums = sum(np.concatenate(values, None, dtype=np.float64) for _, values in runs)
    return {
        op: (decibels(signal, accumulated), decibels(signal, own))
        for op, (signal, accumulated, own) in zip(measured, np.reshape(sums, (-1, 3)), strict=True)
    }


def _clipped(x: Tensor, limits: Interval) -> Tensor:
    for name, limit in zip(("maximum", "minimum"), limits, strict=True):
        if math.isfinite(limit):
            x = tap(name, x, constant(np.full((1,) * x.rank, limit, np.float32)))
    return x


def _energy(x: Tensor) -> Tensor:
    return tap("sum", tap("reshape", tap("mul", x, x), shape=(x.size,)), axes=(0,))
