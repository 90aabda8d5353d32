"""Elementwise arithmetic, comparisons, and changes of type."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from npubridge.converters.common import arithmetic, quantized_values
from npubridge.converters.tflite.options import activated, tflite_op
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Quant, Tensor

_WITH_ACTIVATION: dict[str, Callable[[Builder, Tensor, Tensor], Tensor]] = {
    "ADD": Builder.add,
    "SUB": Builder.sub,
    "MUL": Builder.mul,
    "DIV": arithmetic.div,
}
_PLAIN: dict[str, Callable[..., Tensor]] = {
    "ABS": arithmetic.absolute,
    "ADD_N": arithmetic.add,
    "FLOOR_MOD": arithmetic.mod,
    "MAXIMUM": Builder.maximum,
    "MINIMUM": Builder.minimum,
    "NEG": arithmetic.neg,
    "POW": arithmetic.power,
    "SELECT_V2": arithmetic.where,
    "SIGN": arithmetic.sign,
}


@tflite_op(*_WITH_ACTIVATION)
def with_activation(
    b: Builder, x: Tensor, y: Tensor, *, fused_activation_function: str = "NONE", node: Node
) -> Tensor:
    return activated(b, _WITH_ACTIVATION[node.op_type](b, x, y), fused_activation_function)


@tflite_op(*_PLAIN)
def plain(b: Builder, *operands: Tensor, node: Node) -> Tensor:
    return _PLAIN[node.op_type](b, *operands)


@tflite_op(
    "CEIL", "COS", "EXP", "FLOOR", "HARD_SWISH", "LOG", "ROUND", "RSQRT", "SIN", "SQRT", "TANH"
)
def unary(b: Builder, x: Tensor, *, node: Node) -> Tensor:
    require(x.dtype == "float32", f"the operand is {x.dtype}, with no scale")
    name: Any = node.op_type.lower()
    return b.unary(name, x)


@tflite_op("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
@tflite_op("LOGICAL_AND", "LOGICAL_OR")
def binary(b: Builder, x: Tensor, y: Tensor, *, node: Node) -> Tensor:
    name: Any = node.op_type.lower()
    return b.binary(name, x, y)


@tflite_op("LOGICAL_NOT")
def logical_not(b: Builder, x: Tensor) -> Tensor:
    return b.unary("logical_not", x)


@tflite_op("FLOOR_DIV")
def floor_div(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == "float32":
        return b.unary("floor", b.op("div", *b.aligned(x, y)))
    require(y.data is None or y.data.all(), "an integer is divided by zero")
    return b.binary("floor_div", x, y)


@tflite_op("SQUARE")
def square(b: Builder, x: Tensor) -> Tensor:
    return b.mul(x, x)


@tflite_op("SQUARED_DIFFERENCE")
def squared_difference(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return square(b, b.sub(x, y))


@tflite_op("SELECT")
def select(b: Builder, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """A condition of rank 1 chooses whole rows."""
    rows = b.reshape(condition, (*condition.shape, *[1] * (chosen.rank - condition.rank)))
    return arithmetic.where(b, rows, chosen, otherwise)


@tflite_op("QUANTIZE", "DEQUANTIZE", "DENSIFY")
def same_values(b: Builder, x: Tensor) -> Tensor:
    """Tensors hold dense real values already, and the reader gives each its scale."""
    require(x.dtype == "float32" or x.is_constant, f"the operand is {x.dtype}, with no scale")
    return x


@tflite_op("CAST")
def cast(
    b: Builder,
    x: Tensor,
    *,
    dtype: str,
    input_quant: Quant | None = None,
    output_quant: Quant | None = None,
) -> Tensor:
    """Of a quantized tensor, it casts the stored integers."""
    require(dtype != "complex64", "complex numbers are supported only as the result of RFFT2D")
    if quant := input_quant:
        x = quantized_values.encode(b, x, np.array(quant.scale), np.array(quant.zero), quant.dtype)
    x = b.cast(x, dtype)
    if quant := output_quant:
        x = quantized_values.decode(b, x, np.array(quant.scale, np.float32), np.array(quant.zero))
    return x


@tflite_op("FAKE_QUANT")
def fake_quant(
    b: Builder, x: Tensor, *, min: float = 0.0, max: float = 0.0, num_bits: int = 0
) -> Tensor:
    require(min < max and 0 < num_bits <= 16, f"{num_bits} bits cannot span {min} to {max}")
    steps = 2**num_bits - 1
    scale = (max - min) / steps
    zero = int(np.clip(math.floor(0.5 - min / scale), 0, steps))
    if num_bits == 8:
        return b.pin(x, scale, zero - 128)
    inside = b.clip(x, -zero * scale, (steps - zero) * scale)
    return b.mul(b.unary("round", b.div(inside, scale)), scale)
