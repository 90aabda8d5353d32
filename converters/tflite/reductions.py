"""Reductions, ranking and running sums."""

from npubridge.converters.common import reductions
from npubridge.converters.common.operands import ints, number
from npubridge.converters.tflite.options import tflite_op
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Builder, Reduction
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

_KINDS: dict[str, Reduction] = {
    "MEAN": "mean",
    "SUM": "sum",
    "REDUCE_PROD": "prod",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}


@tflite_op(*_KINDS)
def reduce(b: Builder, x: Tensor, axes: Tensor, *, keep_dims: bool = False, node: Node) -> Tensor:
    kind = _KINDS[node.op_type]
    require(kind != "mean" or x.dtype == "float32", f"the operand is {x.dtype}, with no scale")
    numbers = b.cast(x, "int32") if x.dtype == "bool" else x
    return b.cast(
        b.reduce(kind, numbers, ints(axes) if x.rank else (), keepdims=keep_dims), x.dtype
    )


@tflite_op("ARG_MAX", "ARG_MIN")
def arg_extreme(b: Builder, x: Tensor, axis: Tensor, *, dtype: str, node: Node) -> Tensor:
    found = b.arg_extreme(x, number(axis), largest=node.op_type == "ARG_MAX", dtype=dtype)
    return b.squeeze(found, [number(axis)])


@tflite_op("TOPK_V2")
def top_k(b: Builder, x: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return b.top_k(x, number(k))


@tflite_op("CUMSUM")
def cumsum(
    b: Builder, x: Tensor, axis: Tensor, *, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    return reductions.cumsum(b, x, axis, exclusive=exclusive, reverse=reverse)
