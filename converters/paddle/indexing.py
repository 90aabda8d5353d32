"""Ops that read or write elements by position."""

from collections.abc import Sequence

import numpy as np

from npubridge import limits
from npubridge.converters.common.indexing import trilu
from npubridge.converters.paddle.operands import IntList, integer, ints, paddle_op
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import Ints, positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

# Of a tensor whose every position is listed in a constant.
_MAX_POSITIONS = limits.MAX_FOLDED_ELEMENTS // 16


def _slices(
    x: Tensor, axes: Ints, starts: IntList, ends: IntList, steps: IntList, dropped: Ints, node: Node
) -> dict[int, slice]:
    is_legacy = len(node.inputs) == 1  # PIR has the bounds as further operands
    chosen = {}
    strides = ints(steps) or [1] * len(axes)
    for axis, start, end, step in zip(axes, ints(starts), ints(ends), strides, strict=True):
        # Two bounds that would select nothing in Python: x[-1] as -1 to 0, and Paddle 2's end
        # for a backward slice that runs through the first element.
        is_last = (start, end) == (-1, 0) and axis in dropped
        open_end = is_last or (is_legacy and end == -1 and step < 0)
        chosen[positive_axis(axis, x.rank)] = slice(start, None if open_end else end, step)
    return chosen


@paddle_op("slice", "strided_slice")
def slice_(
    b: Builder,
    x: Tensor,
    starts: IntList = (),
    ends: IntList = (),
    strides: IntList = (),
    *,
    axes: Ints,
    decrease_axis: Ints = (),
    node: Node,
) -> Tensor:
    part = b.slice(x, _slices(x, axes, starts, ends, strides, decrease_axis, node))
    return b.squeeze(part, decrease_axis)


@paddle_op("flip")
def flip(b: Builder, x: Tensor, *, axis: Ints) -> Tensor:
    return b.slice(x, dict.fromkeys(axis, slice(None, None, -1)))


@paddle_op("gather", "index_select")
def gather(b: Builder, x: Tensor, index: Tensor, axis: IntList = 0) -> Tensor:
    require(index.shape[1:] in ((), (1,)), f"the indices {list(index.shape)} are no list")
    return b.take(x, b.reshape(index, index.shape[:1]), integer(axis))


@paddle_op("embedding", "lookup_table")
def embedding(
    b: Builder, ids: Tensor, table: Tensor, *, padding_idx: int = -1, node: Node
) -> Tensor:
    """The row `padding_idx` reads as zeros. The older op has a last axis of 1 on its ids."""
    if padding_idx != -1:
        table = b.mul(table, (np.arange(table.shape[0]) != padding_idx)[:, None])
    return b.take(table, b.squeeze(ids, [-1]) if node.op_type == "lookup_table" else ids, 0)


@paddle_op("tril", "triu", "tril_triu")
def triangle(
    b: Builder, x: Tensor, *, diagonal: int = 0, lower: bool = False, node: Node
) -> Tensor:
    return trilu(b, x, diagonal, upper=not (lower or node.op_type == "tril"))


@paddle_op("set_value")
def set_value(
    b: Builder,
    x: Tensor,
    starts: IntList = (),
    ends: IntList = (),
    steps: IntList = (),
    *,
    axes: Ints,
    values: Tensor | Sequence[float],
    decrease_axes: Ints = (),
    none_axes: Ints = (),
    shape: Ints = (),
    dtype: str | None = None,
    node: Node,
) -> Tensor:
    """x, with a slice of it replaced by values that broadcast against that slice."""
    if not isinstance(values, Tensor):
        values = b.reshape(b.constant(values, x.dtype), shape)
    chosen = _slices(x, axes, starts, ends, steps, decrease_axes, node)
    region = tuple(chosen.get(axis, slice(None)) for axis in range(x.rank))
    check_size(x.shape, _MAX_POSITIONS)
    check_size(values.shape, _MAX_POSITIONS)
    # Which element of the values lands at each position of x; -1 where none does.
    sources = np.full(x.shape, -1, np.int32)
    target = np.expand_dims(sources[region].squeeze(tuple(decrease_axes)), tuple(none_axes))
    target[...] = np.arange(values.size).reshape(values.shape)
    flat = b.cast(b.reshape(values, [-1]), x.dtype)
    spread = b.reshape(flat, ()) if flat.size == 1 else b.take(flat, np.maximum(sources, 0), 0)
    return b.where(b.constant(sources >= 0), spread, x)


@paddle_op("set_value_with_tensor")
def set_value_with_tensor(
    b: Builder,
    x: Tensor,
    values: Tensor,
    starts: IntList,
    ends: IntList,
    steps: IntList,
    *,
    axes: Ints,
    decrease_axes: Ints = (),
    none_axes: Ints = (),
    node: Node,
) -> Tensor:
    return set_value(
        b, x, starts, ends, steps, axes=axes, values=values, decrease_axes=decrease_axes,
        none_axes=none_axes, node=node,
    )  # fmt: skip
