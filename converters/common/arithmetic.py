"""Arithmetic that works on floats and on integers."""

from functools import reduce

from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


def absolute(b: Builder, x: Tensor) -> Tensor:
    if x.dtype.startswith("uint"):
        return x
    return b.unary("abs", x) if x.dtype == "float32" else b.maximum(x, neg(b, x))


def add(b: Builder, first: Tensor, *others: Tensor) -> Tensor:
    return reduce(b.add, others, first)


def div(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == "float32":
        return b.div(x, y)
    # Integer quotients are cut towards zero, and without its remainder x divides exactly.
    return b.binary("floor_div", b.sub(x, mod(b, x, y, fmod=1)), y)


def mod(b: Builder, x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    """The remainder has the sign of y, or with `fmod` that of x."""
    if y.is_constant and y.dtype != "float32":
        require(y.value.all(), "an integer is divided by zero")
    if not fmod:
        return b.binary("floor_mod", x, y)
    size = b.binary("floor_mod", absolute(b, x), absolute(b, y))
    return b.where(b.binary("less", x, 0), neg(b, size), size)


def neg(b: Builder, x: Tensor) -> Tensor:
    return b.mul(x, -1) if x.dtype == "float32" else b.sub(0, x)


def power(b: Builder, x: Tensor, exponent: Tensor) -> Tensor:
    if x.dtype == "float32" or exponent.dtype == "float32":
        return b.cast(b.pow(b.cast(x, "float32"), b.cast(exponent, "float32")), x.dtype)
    return b.pow(x, b.cast(exponent, x.dtype))


def reciprocal(b: Builder, x: Tensor) -> Tensor:
    return b.div(1, x)


def sign(b: Builder, x: Tensor) -> Tensor:
    if x.dtype == "float32":
        return b.unary("sign", x)
    return b.minimum(x if x.dtype.startswith("uint") else b.maximum(x, -1), 1)


def where(b: Builder, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    require(condition.dtype == "bool", f"the condition is {condition.dtype}, not bool")
    return b.where(condition, chosen, otherwise)
