"""Exact forms of typed operators, for vendors that lack the operator itself."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.tensor import UNBOUNDED, Interval, Quant, Tensor, constant
from npubridge.targets import facts
from npubridge.targets.finishing.editing import operators_for
from npubridge.targets.target import Target
from npubridge.tflite.model import FileModel, Operator

# Computes an operator's result from its inputs, or gives None where it cannot.
Form = Callable[[Builder, Operator], Tensor | None]
_FUSED_LIMITS = {1: (0.0, math.inf), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
_PLAIN_TRANSPOSE_CONV_VERSION = 3


def applied(file: FileModel, form_of: Callable[[Operator], Form | None]) -> FileModel:
    operators = []
    for op in file.operators:
        result = (form := form_of(op)) and form(Builder(), op)
        operators += operators_for(result, op) if result else [op]
    return replace(file, operators=operators)


def fused_limits(op: Operator) -> Interval:
    return _FUSED_LIMITS.get(op.options.get("fusedActivationFunction", 0), UNBOUNDED)


def clipped(op: Operator, low: float, high: float) -> list[Operator]:
    """The op, and a MAXIMUM and a MINIMUM where its output's range does not do their work."""
    quant = op.output.quant
    first, last = quant.interval if quant else UNBOUNDED
    # A range that was made for a limit can end a step beyond it.
    slack = 1.5 * quant.scale if quant else 0.0
    limits = {"maximum": low} if first < low - slack else {}
    limits |= {"minimum": high} if last > high + slack else {}
    if not limits:
        return [op]
    result = unclipped = replace(op.output)
    for name, limit in limits.items():
        value = np.full((1,) * result.rank, limit, np.float32)
        bound = constant(quant.encode(value) if quant else value, quant)
        result = Tensor(name, result.shape, result.dtype, (result, bound), quant=quant)
    after = operators_for(result, replace(op, inputs=[unclipped]))
    return [replace(op, outputs=[unclipped]), *after]


def without_spread_activations(file: FileModel, target: Target) -> FileModel:
    """A finishing step for vendors that drop the activation of a TRANSPOSE_CONV."""
    operators = []
    for op in file.operators:
        if facts.PLAIN_TRANSPOSE_CONV.is_broken_by(op):
            options = {**op.options, "fusedActivationFunction": 0}
            plain = replace(op, version=_PLAIN_TRANSPOSE_CONV_VERSION, options=options)
            operators += clipped(plain, *fused_limits(op))
        else:
            operators.append(op)
    return replace(file, operators=operators)


def times(x: Tensor, sign: int, quant: Quant) -> Tensor:
    # In 16 bits, the Hexagon drops the low half of a product.
    unit = Quant(x.dtype, 2.0**-14 if x.dtype == "int16" else 1.0, int(x.dtype == "uint8"))
    factor = constant(unit.encode(np.full((1,) * x.rank, sign)), unit)
    return Tensor("mul", x.shape, x.dtype, (x, factor), quant=quant)


def minimum_as_maximum(b: Builder, op: Operator) -> Tensor:
    x, quant = op.inputs[0], op.output.quant
    assert quant is not None
    zero = {"int8": -1 - quant.zero, "uint8": 255 - quant.zero}.get(x.dtype, 0)
    mirrored, axes = replace(quant, zero=zero), {"axes": facts.ints(op, 1)}
    negated = times(x, -1, mirrored)
    return times(
        Tensor("max", op.output.shape, x.dtype, (negated,), axes, quant=mirrored), -1, quant
    )


def product_in_halves(b: Builder, op: Operator) -> Tensor:
    x = op.inputs[0]
    for axis in facts.reduced_axes(op):
        while (extent := x.shape[axis]) > 1:
            half = extent // 2
            left, right, rest = b.split(x, [half, half, extent % 2], axis)
            x = b.concat([b.mul(left, right), rest], axis)
    return x


def _modulo(b: Builder, x: Tensor, divisor: Tensor) -> Tensor:
    """Python's x % divisor, from the integer DIV, which rounds towards zero."""

    def remainder(value: Tensor) -> Tensor:
        return b.sub(value, b.mul(b.op("div", value, divisor), divisor))

    return remainder(b.add(remainder(x), divisor))


def floor_mod(b: Builder, op: Operator) -> Tensor | None:
    return _modulo(b, *op.inputs) if op.output.dtype == "int32" else None


def floor_div(b: Builder, op: Operator) -> Tensor | None:
    x, divisor = op.inputs
    return b.op("div", b.sub(x, _modulo(b, x, divisor)), divisor) if x.dtype == "int32" else None
