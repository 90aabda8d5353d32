"""Ops that combine or rank the elements along axes."""

from collections.abc import Callable

from npubridge.converters.common import distances, reductions
from npubridge.converters.common.arithmetic import absolute, div
from npubridge.converters.common.operands import IntList, ints, one_of
from npubridge.converters.onnx.operands import onnx_op, onnxruntime_op
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder, Reduction
from npubridge.ir.tensor import Tensor


def _sum(b: Builder, x: Tensor, axes: Ints) -> Tensor:
    return b.reduce("sum", x, axes)


def _mean(b: Builder, x: Tensor, axes: Ints) -> Tensor:
    if x.dtype == "float32":
        return b.reduce("mean", x, axes)
    total = _sum(b, x, axes)
    return div(b, total, b.constant(x.size // total.size, x.dtype))


def _extreme(b: Builder, kind: Reduction, x: Tensor, axes: Ints) -> Tensor:
    """Of booleans, this is any or all."""
    if x.dtype == "bool":
        return b.cast(b.reduce(kind, b.cast(x, "int32"), axes), "bool")
    return b.reduce(kind, x, axes)


def _l2(b: Builder, x: Tensor, axes: Ints) -> Tensor:
    return b.cast(b.unary("sqrt", b.cast(_sum(b, b.mul(x, x), axes), "float32")), x.dtype)


def _log_sum_exp(b: Builder, x: Tensor, axes: Ints) -> Tensor:
    # The bounds keep an infinite peak from being subtracted from itself.
    peak = b.clip(b.reduce("max", x, axes), -1e38, 1e38)
    return b.add(b.unary("log", _sum(b, b.unary("exp", b.sub(x, peak)), axes)), peak)


_REDUCTIONS: dict[str, Callable[[Builder, Tensor, Ints], Tensor]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceMax": lambda b, x, axes: _extreme(b, "max", x, axes),
    "ReduceMin": lambda b, x, axes: _extreme(b, "min", x, axes),
    "ReduceProd": lambda b, x, axes: b.reduce("prod", x, axes),
    "ReduceL1": lambda b, x, axes: _sum(b, absolute(b, x), axes),
    "ReduceL2": _l2,
    "ReduceSumSquare": lambda b, x, axes: _sum(b, b.mul(x, x), axes),
    "ReduceLogSum": lambda b, x, axes: b.unary("log", _sum(b, x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@onnx_op(*_REDUCTIONS)
def reduce(
    b: Builder,
    x: Tensor,
    axes: IntList | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    node: Node,
) -> Tensor:
    chosen = ints(axes) or range(0 if noop_with_empty_axes else x.rank)
    result = _REDUCTIONS[node.op_type](b, x, chosen)
    return result if keepdims else b.squeeze(result, chosen)


@onnx_op("ArgMax", "ArgMin")
def arg_extreme(
    b: Builder,
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
    node: Node,
) -> Tensor:
    largest = node.op_type == "ArgMax"
    if select_last_index:
        from_end = b.arg_extreme(
            reductions.flipped(b, x, axis), axis, largest=largest, dtype="int32"
        )
        index = b.cast(b.sub(x.shape[axis] - 1, from_end), "int64")
    else:
        index = b.arg_extreme(x, axis, largest=largest)
    return index if keepdims else b.squeeze(index, [axis])


onnx_op("TopK")(reductions.top_k)
onnx_op("CumSum")(reductions.cumsum)
onnx_op("CumProd")(reductions.cumprod)


@onnxruntime_op("CDist")
def cdist(b: Builder, x: Tensor, y: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    one_of("metric", metric, ("euclidean", "sqeuclidean"))
    return (distances.cdist if metric == "euclidean" else distances.squared_distances)(b, x, y)
