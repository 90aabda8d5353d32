"""Plain integers, as opposed to quantized reals: which of their ops must be computed in int32."""

import math
from collections.abc import Sequence

from npubridge.ir.tensor import QUANTIZED, Tensor

# LiteRT takes narrow operands of these for quantized ones: without scales it aborts or gives zeros.
_NEVER_NARROW = (
    *("add", "sub", "mul", "pow", "floor_div", "floor_mod", "sum", "prod", "cumsum"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
)
_NEVER_INT64 = ("floor_div", "arg_max", "arg_min")
_LOOK_BACK = 8


def needs_int32(name: str, operands: Sequence[Tensor]) -> bool:
    """Whether the op lacks a kernel for its operands' type, and is exact in int32."""
    if operands[0].dtype in QUANTIZED:
        return name in _NEVER_NARROW and operands[0].quant is None
    if operands[0].dtype == "int64" and name in _NEVER_INT64:
        return all(_magnitude(operand, _LOOK_BACK) < 2**31 for operand in operands)
    return False


def _magnitude(x: Tensor, depth: int) -> float:
    """A bound on the absolute values. Most int64 tensors are indices, far below their type's."""
    if x.dtype == "float32" or not depth:
        return math.inf
    if x.is_constant:
        return max(int(x.value.max()), -int(x.value.min()))
    if x.op in ("arg_max", "arg_min", "top_indices"):
        return x.inputs[0].size
    if x.dtype in ("bool", *QUANTIZED):
        return 2**15
    if x.op == "floor_mod":
        return _magnitude(x.inputs[1], depth - 1)
    if x.op in ("cast", "view", "slice", "take", "gather", "tile", "floor_div"):
        return _magnitude(x.inputs[0], depth - 1)
    if x.op not in ("add", "sub", "mul", "where", "maximum", "minimum"):
        return math.inf
    bounds = [_magnitude(operand, depth - 1) for operand in x.inputs]
    return math.prod(bounds) if x.op == "mul" else sum(bounds)
