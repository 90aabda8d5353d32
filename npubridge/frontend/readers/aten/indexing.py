"""Ops that read and write elements by index."""

import math
from typing import Any

import torch

from npubridge.frontend.readers.aten.rules import Call, UnsupportedError, rule

_REDUCTIONS = {
    None: "none", "add": "add", "sum": "add", "multiply": "mul", "prod": "mul", "amax": "max",
    "amin": "min",
}  # fmt: skip


@rule("embedding")
def embedding(c: Call, table: Any, indices: Any, *_: Any) -> str:
    return c.op("Gather", table, indices, axis=0)


@rule("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(c: Call, table: Any, indices: Any, starts: Any, *settings: Any) -> Any:
    """Which rows are in which bag is a matrix of zeros and ones."""
    defaults = False, 0, False, None, False, None
    _, mode, _, weights, has_end, padding = settings + defaults[len(settings) :]
    places, rows = torch.arange(len(indices)), table[indices]
    bounds = starts if has_end else torch.cat([starts, starts.new_tensor([len(indices)])])
    inside = (bounds[:-1, None] <= places) & (places < bounds[1:, None])
    inside = inside if padding is None or padding < 0 else inside & (indices != padding)
    if mode == 2:  # the maximum
        peaks = torch.where(inside[..., None], rows, -math.inf).amax(1)
        return torch.where(inside.any(1, keepdim=True), peaks, 0.0)
    shares = inside.to(rows.dtype) if weights is None else inside * weights
    return (shares / shares.sum(1, keepdim=True).clamp_min(1) if mode else shares) @ rows


@rule("index_select")
def index_select(c: Call, x: Any, dim: int, index: Any) -> Any:
    return c.op("Gather", x, index.reshape(-1), axis=dim) if x.ndim else x


@rule("gather")
def gather(c: Call, x: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Any:
    if not index.numel():
        return torch.zeros_like(c.result)
    x, index = torch.atleast_1d(x, index)
    return c.reshape(c.op("GatherElements", x, index, axis=dim))


@rule("take")
def take(c: Call, x: Any, index: Any) -> str:
    return c.op("Gather", x.reshape(-1), index, axis=0)


@rule("one_hot")
def one_hot(c: Call, x: Any, count: int = -1) -> Any:
    return NotImplemented if count < 0 else x.unsqueeze(-1) == torch.arange(count)


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _by_axis(indices: Any) -> dict[int, Any]:
    """A mask counts as the indices of its true elements, which refuses one that is no constant."""
    spread = [
        i for each in indices for i in (each.nonzero().unbind(1) if _is_mask(each) else [each])
    ]
    return {axis: index for axis, index in enumerate(spread) if index is not None}


def _arrangement(x: Any, chosen: dict[int, Any]) -> tuple[list[int], Any, int]:
    """The axes with the indexed ones first, the coordinates, and where torch puts their axes."""
    axes = list(chosen)
    coordinates = torch.stack([i.long() for i in torch.broadcast_tensors(*chosen.values())], -1)
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    return [*axes, *(axis for axis in range(x.ndim) if axis not in chosen)], coordinates, place


@rule("index", "_unsafe_index")
def index(c: Call, x: Any, indices: Any) -> Any:
    chosen = _by_axis(indices)
    # Indices that each vary along an axis of their own select axis by axis.
    shapes = [tuple(each.shape) for each in chosen.values()]
    count, axes = len(chosen), list(chosen)
    is_outer = axes[-1] - axes[0] == count - 1 and all(
        shape[-count + n :][:1] == (each.numel(),) and len(shape) >= count - n
        for n, (shape, each) in enumerate(zip(shapes, chosen.values(), strict=True))
    )
    if count == 1 or is_outer:
        for axis, each in chosen.items():
            x = c.op("Gather", x, each if count == 1 else each.reshape(-1), axis=axis)
        return x if count == 1 else c.reshape(x)
    order, coordinates, place = _arrangement(x, chosen)
    rank = coordinates.ndim - 1
    rest = list(range(rank, c.result.ndim))
    gathered = c.op("GatherND", c.transpose(x, order), coordinates)
    return c.transpose(gathered, [*rest[:place], *range(rank), *rest[place:]])


@rule("index_put", "_unsafe_index_put")
def index_put(c: Call, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if len(given) == 1:
        ((axis, mask),) = given.items()
        after = x.ndim - axis - mask.ndim
        # Every chosen element must get the same values, however many are chosen.
        if _is_mask(mask) and (values.ndim <= after or values.shape[-after - 1] == 1):
            if values.ndim > after:
                split = values.ndim - after - 1
                values = values.unflatten(split, [1] * mask.ndim) if mask.ndim else values
            mask = mask.bool().reshape(mask.shape + (1,) * after)
            return torch.where(mask, x + values if accumulate else values, x).reshape(x.shape)
    order, coordinates, place = _arrangement(x, chosen := _by_axis(indices))
    rest, spread = [x.shape[axis] for axis in order[len(chosen) :]], coordinates.shape[:-1]
    shape = [*rest[:place], *spread, *rest[place:]]
    values = values.reshape(values.shape[max(0, values.ndim - len(shape)) :]).expand(shape)
    values = values.movedim(list(range(place, place + len(spread))), list(range(len(spread))))
    reduction = "add" if accumulate else "none"
    result = c.op("ScatterND", c.transpose(x, order), coordinates, values, reduction=reduction)
    return c.transpose(result, [order.index(axis) for axis in range(x.ndim)])


@rule("index_copy", "index_add", "index_fill")
def write_rows(c: Call, x: Any, dim: int, index: Any, rows: Any, *, alpha: float = 1) -> Any:
    rows, whole = torch.as_tensor(rows, dtype=x.dtype), torch.atleast_1d(x)
    indices = [*[None] * (dim % whole.ndim), index.reshape(-1)]
    rows = rows if alpha == 1 else rows * alpha
    return torch.ops.aten.index_put(whole, indices, rows, c.name == "index_add").reshape(x.shape)


@rule("scatter", "scatter_add", "scatter_reduce")
def scatter(
    c: Call,
    x: Any,
    dim: int,
    index: Any,
    values: Any,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Any:
    if not index.numel():
        return x
    x, index = torch.atleast_1d(x, index)
    if not isinstance(values, torch.Tensor):
        values = torch.full(index.shape, values, dtype=x.dtype)
    values = torch.atleast_1d(values)[tuple(map(slice, index.shape))]
    reduce = "add" if c.name == "scatter_add" else reduce
    if reduce == "mean":
        if not x.is_floating_point():
            raise UnsupportedError("It can average only floats.")
        total = x.scatter_reduce(dim, index, values, "sum", include_self=include_self)
        counts = torch.ones_like(x).scatter_reduce(
            dim, index, torch.ones_like(values), "sum", include_self=include_self
        )
        return (total / counts).reshape(c.result.shape)
    if not include_self:
        # An extreme may start from any of the values that are written to its place.
        x = x.scatter(dim, index, {"sum": 0, "prod": 1}.get(str(reduce), values))
    reduction = _REDUCTIONS[reduce]
    return c.reshape(c.op("ScatterElements", x, index, values, axis=dim, reduction=reduction))


@rule("index_reduce")
def reduce_rows(c: Call, x: Any, dim: int, index: Any, rows: Any, reduce: str, **more: Any) -> Any:
    rows = torch.atleast_1d(rows)
    index = index.long().reshape(-1, *[1] * (rows.ndim - 1 - dim % rows.ndim)).expand(rows.shape)
    return torch.atleast_1d(x).scatter_reduce(dim, index, rows, reduce, **more).reshape(x.shape)


@rule("put")
def put(c: Call, x: Any, index: Any, values: Any, accumulate: bool = False) -> Any:
    return x.flatten().index_put([index.flatten()], values.flatten(), accumulate).reshape(x.shape)


@rule("masked_scatter")
def masked_scatter(c: Call, x: Any, mask: Any, source: Any) -> Any:
    if not source.numel():
        return x
    mask = mask.expand(c.result.shape)
    places = (mask.flatten().cumsum(0, dtype=torch.int32) - 1).clamp(0, source.numel() - 1)
    return torch.where(mask, source.flatten()[places].reshape(mask.shape), x)


@rule("bucketize", "searchsorted")
def search(
    c: Call,
    first: Any,
    second: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Any:
    values, edges = (first, second) if c.name == "bucketize" else (second, first)
    edges = edges if sorter is None else edges.gather(-1, sorter)
    values, edges = (
        torch.as_tensor(values)[..., None],
        edges.unsqueeze(-2) if edges.ndim > 1 else edges,
    )
    return (edges <= values if right or side == "right" else edges < values).sum(-1)
