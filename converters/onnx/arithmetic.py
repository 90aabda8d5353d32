"""Arithmetic, comparisons, logic and casts."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from npubridge.converters.common import angles, arithmetic
from npubridge.converters.onnx.operands import onnx_op
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.frontend.readers.onnx_tensors import element_type
from npubridge.ir.builder import Binary, Builder, Unary
from npubridge.ir.emitter import check_size
from npubridge.ir.tensor import Array, Tensor

_UNARY: dict[str, Unary] = {
    "Atan": "atan", "Ceil": "ceil", "Cos": "cos", "Erf": "erf", "Exp": "exp", "Floor": "floor",
    "Log": "log", "Not": "logical_not", "Round": "round", "Sin": "sin", "Sqrt": "sqrt",
}  # fmt: skip
_BINARY: dict[str, Binary] = {
    "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal", "Greater": "greater",
    "GreaterOrEqual": "greater_equal", "And": "logical_and", "Or": "logical_or",
    "Xor": "not_equal",
}  # fmt: skip
# Constants, such as position encodings, get numpy's values.
_INVERSES: dict[str, tuple[Callable[..., Array], Callable[[Builder, Tensor], Tensor]]] = {
    "Acos": (np.arccos, angles.acos),
    "Acosh": (np.arccosh, angles.acosh),
    "Asin": (np.arcsin, angles.asin),
    "Asinh": (np.arcsinh, angles.asinh),
    "Atanh": (np.arctanh, angles.atanh),
}
_BITWISE: dict[str, tuple[Callable[..., Array], Binary]] = {
    "BitwiseAnd": (np.bitwise_and, "logical_and"),
    "BitwiseOr": (np.bitwise_or, "logical_or"),
    "BitwiseXor": (np.bitwise_xor, "not_equal"),
}
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_WHOLE = ("bool", "int8", "uint8", "int16", "int32", "int64")


onnx_op("Abs")(arithmetic.absolute)
onnx_op("Add", "Sum")(arithmetic.add)
onnx_op("Div")(arithmetic.div)
onnx_op("Mod")(arithmetic.mod)
onnx_op("Neg")(arithmetic.neg)
onnx_op("Pow")(arithmetic.power)
onnx_op("Reciprocal")(arithmetic.reciprocal)
onnx_op("Sign")(arithmetic.sign)
onnx_op("Where")(arithmetic.where)


@onnx_op("Mean")
def mean(b: Builder, *terms: Tensor) -> Tensor:
    return b.div(arithmetic.add(b, *terms), len(terms))


@onnx_op("Max")
def maximum(b: Builder, first: Tensor, *others: Tensor) -> Tensor:
    return reduce(b.maximum, others, first)


@onnx_op("Min")
def minimum(b: Builder, first: Tensor, *others: Tensor) -> Tensor:
    return reduce(b.minimum, others, first)


@onnx_op("Sub")
def sub(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.sub(x, y)


@onnx_op(*_UNARY)
def unary(b: Builder, x: Tensor, *, node: Node) -> Tensor:
    return b.unary(_UNARY[node.op_type], x)


@onnx_op("Tan")
def tan(b: Builder, x: Tensor) -> Tensor:
    return b.div(b.unary("sin", x), b.unary("cos", x))


@onnx_op("Cosh")
def cosh(b: Builder, x: Tensor) -> Tensor:
    return b.mul(b.add(b.unary("exp", x), b.unary("exp", arithmetic.neg(b, x))), 0.5)


@onnx_op("Sinh")
def sinh(b: Builder, x: Tensor) -> Tensor:
    # A difference of exponentials would cancel near zero.
    return b.mul(b.unary("tanh", x), cosh(b, x))


@onnx_op(*_INVERSES)
def inverse_trigonometric(b: Builder, x: Tensor, *, node: Node) -> Tensor:
    function, converter = _INVERSES[node.op_type]
    with np.errstate(all="ignore"):
        return b.constant(function(x.value)) if x.is_constant else converter(b, x)


@onnx_op(*_BINARY)
def binary(b: Builder, x: Tensor, y: Tensor, *, node: Node) -> Tensor:
    return b.binary(_BINARY[node.op_type], x, y)


@onnx_op(*_BITWISE)
def bitwise(b: Builder, x: Tensor, y: Tensor, *, node: Node) -> Tensor:
    function, logical = _BITWISE[node.op_type]
    if x.dtype == "bool":
        return b.binary(logical, x, y)
    check_size(np.broadcast_shapes(x.shape, y.shape))
    return b.constant(function(x.value, y.value))


@onnx_op("BitwiseNot")
def bitwise_not(b: Builder, x: Tensor) -> Tensor:
    return b.unary("logical_not", x) if x.dtype == "bool" else b.constant(np.invert(x.value))


@onnx_op("IsNaN")
def is_nan(b: Builder, x: Tensor) -> Tensor:
    return b.binary("not_equal", x, x)


@onnx_op("IsInf")
def is_inf(b: Builder, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    largest = np.finfo(np.float32).max
    low = b.binary("less", x, -largest if detect_negative else -math.inf)
    high = b.binary("greater", x, largest if detect_positive else math.inf)
    return b.binary("logical_or", low, high)


# `saturate` and `round_mode` only concern 8-bit floats, which are refused.
@onnx_op("Cast")
def cast(b: Builder, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return _cast(b, x, element_type(to).name)


@onnx_op("CastLike")
def cast_like(
    b: Builder, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return _cast(b, x, like.dtype)


def _cast(b: Builder, x: Tensor, dtype: str) -> Tensor:
    folds = x.is_constant and dtype in ("uint16", "uint32", "uint64")
    if dtype not in (*_FLOATS, *_WHOLE) and not folds:
        raise ConversionError(
            f"TFLite cannot compute in {dtype}. Cast to a float or to one of {list(_WHOLE)}."
        )
    return b.cast(x, dtype)
