"""Arithmetic, comparisons, logic and casts."""

from collections.abc import Callable

from npubridge.converters.common import arithmetic
from npubridge.converters.common.operands import one_of
from npubridge.converters.paddle.activations import fused_activation
from npubridge.converters.paddle.operands import Number, paddle_op
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Binary, Builder, Unary
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

Pairwise = Callable[[Builder, Tensor, Tensor], Tensor]
DTYPES = (
    *("float16", "bfloat16", "float32", "float64"),
    *("bool", "int8", "uint8", "int16", "int32", "int64"),
)


def _binary(name: Binary) -> Pairwise:
    return lambda b, x, y: b.binary(name, x, y)


def _unary(name: Unary) -> Callable[[Builder, Tensor], Tensor]:
    return lambda b, x: b.unary(name, x)


_PAIRWISE: dict[str, Pairwise] = {
    "add": Builder.add,
    "subtract": Builder.sub,
    "multiply": Builder.mul,
    "divide": arithmetic.div,
    "maximum": Builder.maximum,
    "minimum": Builder.minimum,
    "elementwise_pow": arithmetic.power,
    "remainder": arithmetic.mod,
    "floor_divide": _binary("floor_div"),
    "equal": _binary("equal"),
    "not_equal": _binary("not_equal"),
    "less_than": _binary("less"),
    "less_equal": _binary("less_equal"),
    "greater_than": _binary("greater"),
    "greater_equal": _binary("greater_equal"),
}
_LOGICAL: dict[str, Binary] = {
    "logical_and": "logical_and",
    "logical_or": "logical_or",
    "logical_xor": "not_equal",
}
_SINGLE: dict[str, Callable[[Builder, Tensor], Tensor]] = {
    "abs": arithmetic.absolute,
    "sign": arithmetic.sign,
    "reciprocal": arithmetic.reciprocal,
    "square": lambda b, x: b.mul(x, x),
    "logical_not": lambda b, x: b.unary("logical_not", b.cast(x, "bool")),
    "ceil": _unary("ceil"),
    "floor": _unary("floor"),
    "cos": _unary("cos"),
    "sin": _unary("sin"),
    "erf": _unary("erf"),
    "exp": _unary("exp"),
    "log": _unary("log"),
    "sqrt": _unary("sqrt"),
    "rsqrt": _unary("rsqrt"),
}


@paddle_op(*_PAIRWISE)
def pairwise(
    b: Builder, x: Tensor, y: Tensor, *, axis: int = -1, act_type: str = "", node: Node
) -> Tensor:
    """An `axis` other than -1 is where the operand of lower rank starts within the other."""
    if axis != -1 and x.rank != y.rank:
        rank, lower = max(x.rank, y.rank), min(x.rank, y.rank)
        require(0 <= axis <= rank - lower, f"axis {axis} does not align ranks {rank} and {lower}")
        x, y = (
            t if t.rank == rank else b.reshape(t, (*t.shape, *[1] * (rank - lower - axis)))
            for t in (x, y)
        )
    return fused_activation(b, _PAIRWISE[node.op_type](b, x, y), act_type)


@paddle_op(*_LOGICAL)
def logical(b: Builder, x: Tensor, y: Tensor, *, node: Node) -> Tensor:
    return b.binary(_LOGICAL[node.op_type], b.cast(x, "bool"), b.cast(y, "bool"))


@paddle_op(*_SINGLE)
def single(b: Builder, x: Tensor, *, node: Node) -> Tensor:
    return _SINGLE[node.op_type](b, x)


@paddle_op("add_n")
def add_n(b: Builder, terms: list[Tensor]) -> Tensor:
    return arithmetic.add(b, *terms)


@paddle_op("scale")
def scale(
    b: Builder, x: Tensor, scale: Number = 1.0, *, bias: float = 0.0, bias_after_scale: bool = True
) -> Tensor:
    factor = _like(b, scale, x)
    return b.add(b.mul(x, factor), bias) if bias_after_scale else b.mul(b.add(x, bias), factor)


@paddle_op("pow")
def power(b: Builder, x: Tensor, y: Number = 1.0) -> Tensor:
    return b.pow(x, _like(b, y, x))


paddle_op("where")(arithmetic.where)


@paddle_op("cast")
def cast(b: Builder, x: Tensor, *, dtype: str) -> Tensor:
    one_of("dtype", dtype, DTYPES)
    return b.cast(x, dtype)


def _like(b: Builder, number: Number, x: Tensor) -> Tensor:
    """One number as a scalar of x's type."""
    return b.cast(b.reshape(b.constant(number), ()), x.dtype)
