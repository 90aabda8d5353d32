"""Exact forms of typed operators, for vendors that lack the operator itself."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.tensor import Quant, Tensor, constant
from npubridge.targets import facts
from npubridge.targets.finishing.editing import operators_for
from npubridge.tflite.model import FileModel, Operator

# Computes an operator's result from its inputs, or gives None where it cannot.
Form = Callable[[Builder, Operator], Tensor | None]


def applied(file: FileModel, form_of: Callable[[Operator], Form | None]) -> FileModel:
    operators = []
    for op in file.operators:
        result = (form := form_of(op)) and form(Builder(), op)
        operators += operators_for(result, op) if result else [op]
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
