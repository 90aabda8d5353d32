"""Ops that combine or rank the elements along axes."""

from npubridge.converters.common import reductions
from npubridge.converters.paddle.arithmetic import cast
from npubridge.converters.paddle.operands import IntList, integer, ints, paddle_op
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Builder, Reduction
from npubridge.ir.tensor import Tensor

_KINDS: dict[str, Reduction] = {
    "mean": "mean",
    "mean_all": "mean",
    "sum": "sum",
    "prod": "prod",
    "max": "max",
    "amax": "max",
    "min": "min",
    "amin": "min",
}


@paddle_op(*_KINDS)
def reduce(
    b: Builder,
    x: Tensor,
    axis: IntList | None = None,
    *,
    keepdim: bool = False,
    reduce_all: bool = False,
    dtype: str | None = None,
    node: Node,
) -> Tensor:
    kind = _KINDS[node.op_type]
    if dtype:
        x = cast(b, x, dtype=dtype)
    elif kind == "sum" and x.dtype in ("bool", "int32"):
        x = b.cast(x, "int64")
    axes = [] if reduce_all else ints(axis)
    return b.reduce(kind, x, axes or range(x.rank), keepdims=keepdim)


@paddle_op("argmax", "argmin")
def arg_extreme(
    b: Builder,
    x: Tensor,
    axis: IntList = -1,
    *,
    keepdims: bool = False,
    flatten: bool = False,
    dtype: str | None = None,
    node: Node,
) -> Tensor:
    along = 0 if flatten else integer(axis)
    index = b.arg_extreme(
        b.reshape(x, [-1]) if flatten else x,
        along,
        largest=node.op_type == "argmax",
        dtype="int32" if dtype == "int32" else "int64",
    )
    if not keepdims:
        return b.squeeze(index, [along])
    return b.reshape(index, [1] * x.rank) if flatten else index


# Without `sorted` any order will do.
@paddle_op("topk")
def top_k(
    b: Builder,
    x: Tensor,
    k: IntList = 1,
    *,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
) -> list[Tensor]:
    return reductions.top_k(b, x, integer(k), axis=axis, largest=largest)


@paddle_op("cumsum")
def cumsum(
    b: Builder,
    x: Tensor,
    axis: IntList = -1,
    *,
    flatten: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
) -> Tensor:
    x, along = (b.reshape(x, [-1]), 0) if flatten else (x, integer(axis))
    return reductions.cumsum(b, x, b.constant(along), exclusive=exclusive, reverse=reverse)
