"""How far each layer of a typed program is from the float one, by running both."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from npubridge.execute.runner import run
from npubridge.execute.samples import Feed
from npubridge.execute.taps import copy_onto, tap
from npubridge.ir.ops import is_move
from npubridge.ir.tensor import Interval, Tensor, constant
from npubridge.layout.boundary import Casts
from npubridge.quantize.figure import decibels
from npubridge.quantize.graph import QuantizedGraph
from npubridge.quantize.recipe import Recipe
from npubridge.targets.kernels import FLOAT

_MAX_LAYERS = 2000  # of more, an even spread is measured, since each takes a dozen taps


def layer_errors(
    typed: QuantizedGraph,
    ops: Sequence[Tensor],
    feeds: Sequence[Feed],
    useful: Mapping[Tensor, Interval],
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
        return _energy(tap("sub", _clipped(got, useful[op]), wanted))

    measured, taps = [], []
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
        wanted = _clipped(floats.real(op), useful[op])
        taps += [
            _energy(wanted),
            noise(op, wanted, chained[result]),
            noise(op, wanted, alone[result]),
        ]
        measured.append(op)
    if not measured:
        return {}
    totals = dict.fromkeys(taps, 0.0)
    for _, values in run(floats.inputs, taps, feeds):
        totals |= {each: totals[each] + value.item() for each, value in values.items()}
    sums = [totals[each] for each in taps]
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
