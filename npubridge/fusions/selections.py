"""Slices, gathers and shuffles of channels travel to weights, which absorb them.

Subsets move up, to the rows of the op that computes them. Pure reorderings that cannot go up
move down, to the columns of the ops that read them.
"""

import math
from itertools import accumulate

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.matching import is_pointwise_on_one_tensor, mixes_channels
from npubridge.ir.ops import SPECS
from npubridge.ir.ops.linear import is_depthwise
from npubridge.ir.rewrite import rule
from npubridge.ir.shuffle import Factor, Shuffle, strides
from npubridge.ir.tensor import Array, Tensor

_LOOK_AHEAD = 48  # ops


def selection(op: Tensor) -> tuple[int, Array] | None:
    """The axis and indices of a take, or of a slice that cuts one axis."""
    if op.op == "take":
        return op.attrs["axis"], np.array(op.attrs["indices"])
    if op.op != "slice":
        return None
    cut = [axis for axis in range(op.rank) if op.shape[axis] != op.inputs[0].shape[axis]]
    return (cut[0], np.array(op.attrs["ranges"][cut[0]])) if len(cut) == 1 else None


def _channels(op: Tensor) -> Array | None:
    found = selection(op)
    return found[1] if found and found[0] == op.rank - 1 else None


def _order(op: Tensor) -> Array | None:
    """The indices of a take that only reorders the channels."""
    indices = _channels(op) if op.op == "take" and op.shape == op.inputs[0].shape else None
    return indices if indices is not None and len(np.unique(indices)) == len(indices) else None


def _is_channelwise(op: Tensor) -> bool:
    """Whether each output channel depends on the same input channel alone."""
    if op.op == "mean":
        return op.rank - 1 not in op.attrs["axes"]
    if is_depthwise(op):
        return op.shape[-1] == op.inputs[0].shape[-1]
    return op.op in ("max_pool", "average_pool", "resize") or is_pointwise_on_one_tensor(op)


def _on_channels(b: Builder, op: Tensor, x: Tensor, indices: Array) -> Tensor:
    """A channelwise op for those channels of its input that x holds."""
    axis = 0 if op.op == "conv" else -1
    constants = (b.take(t, indices, axis) if t.shape[axis] > 1 else t for t in op.inputs[1:])
    return b.like(op, x, *constants)


def _comes_from_weights(x: Tensor, reader: Tensor | None = None, taken: int = 0) -> bool:
    """Whether selections of x's channels can all reach weights, with no channel computed twice.

    `reader` is to be replaced by a selection of `taken` channels.
    """
    for _ in range(_LOOK_AHEAD):
        others = [_channels(op) for op in x.readers if op is not reader]
        taken += sum(x.shape[-1] + 1 if indices is None else len(indices) for indices in others)
        if taken > x.shape[-1] or not (mixes_channels(x) or _is_channelwise(x)):
            return False
        if mixes_channels(x):
            return True
        x, reader = x.inputs[0], x
    return False


def _goes_to_weights(x: Tensor) -> bool:
    """Whether any order of x's channels is absorbed further down."""
    pending = x.readers
    for _ in range(_LOOK_AHEAD):
        if not pending:
            return True
        op = pending.pop()
        if _is_channelwise(op) or (op.op == "concat" and op.attrs["axis"] == op.rank - 1):
            pending += op.readers
        elif not mixes_channels(op) and _channels(op) is None:
            return False
    return False


@rule("slice", "take")
def merge_selections(b: Builder, op: Tensor) -> Tensor | None:
    """A slice or gather of another becomes one."""
    inner = op.inputs[0]
    if op.op == inner.op == "slice":
        pairs = zip(inner.attrs["ranges"], op.attrs["ranges"], strict=True)
        ranges = [first[then.start : then.stop : then.step] for first, then in pairs]
        slices = {axis: slice(r.start, r.stop, r.step) for axis, r in enumerate(ranges)}
        return b.slice(inner.inputs[0], slices)
    outer, first = selection(op), selection(inner)
    if not outer or not first or outer[0] != first[0] or not all(map(selection, inner.readers)):
        return None
    return b.take(inner.inputs[0], first[1][outer[1]], outer[0])


@rule("slice", "take")
def select_before_view(b: Builder, op: Tensor) -> Tensor | None:
    """A slice or gather moves above reshapes and transposes, to the axis that it really cuts."""
    found, view = selection(op), op.inputs[0]
    if not found or view.op != "view" or not all(map(selection, view.readers)):
        return None
    (axis, indices), x, shuffle = found, view.inputs[0], view.attrs["shuffle"]
    extent, step = view.shape[axis], strides(view.shape)[axis]
    outer = math.prod(view.shape[:axis])
    spans = (outer, extent * step), (extent, step), (step, 1)
    before, cut, after = (shuffle.section(*span) for span in spans)
    if before is None or after is None or not cut or len(_in_input_order(cut).factors) != 1:
        return None
    inner = min(stride for _, stride in cut)
    homes = [
        (home, stride)
        for home, stride in enumerate(strides(x.shape))
        if inner % stride == 0 and (stride * x.shape[home]) % (inner * extent) == 0
    ]
    if not homes:
        return None
    home, stride = homes[0]
    order = Shuffle.merging(cut).apply(np.arange(extent)).ravel()
    chosen = np.arange(x.shape[home]).reshape(-1, extent, inner // stride)[:, order[indices]]
    taken = b.take(x, chosen.ravel(), home)
    absorbed = home == x.rank - 1 and _comes_from_weights(
        x, view, sum(reader.size * x.shape[-1] // x.size for reader in view.readers)
    )
    if taken.op == "take" and op.op != "take" and not absorbed:
        return None

    def shrunk(factors: list[Factor]) -> list[Factor]:
        return [(n, s // extent * len(indices) if s > inner else s) for n, s in factors]

    factors = [*shrunk(before), (len(indices), inner), *shrunk(after)]
    return b.view(taken, Shuffle.merging(factors), op.shape)


def _in_input_order(factors: list[Factor]) -> Shuffle:
    return Shuffle.merging(sorted(factors, key=lambda factor: -factor[1]))


@rule("slice", "take")
def select_in_concat(b: Builder, op: Tensor) -> Tensor | None:
    """A slice or gather of a concat reads the parts instead."""
    found, joined = selection(op), op.inputs[0]
    if not found or joined.op != "concat" or joined.attrs["axis"] != found[0]:
        return None
    axis, indices = found
    needed = np.unique(indices)
    starts = accumulate((part.shape[axis] for part in joined.inputs), initial=0)
    shares = [
        (part, own - start)
        for part, start in zip(joined.inputs, starts, strict=False)
        if (own := needed[(start <= needed) & (needed < start + part.shape[axis])]).size
    ]
    if len(needed) == joined.shape[axis]:
        return None
    cut = [part for part, own in shares if len(own) < part.shape[axis]]
    absorbed = axis == op.rank - 1 and all(map(_is_made_by_weights, cut))
    if len(shares) > 1 and not (absorbed and all(map(selection, joined.readers))):
        return None
    smaller = b.concat([b.take(part, own, axis) for part, own in shares], axis)
    return b.take(smaller, np.searchsorted(needed, indices), axis)


def _is_made_by_weights(x: Tensor) -> bool:
    while _is_channelwise(x) or _channels(x) is not None:
        x = x.inputs[0]
    return mixes_channels(x)


@rule("slice", "take")
def channels_into_producer(b: Builder, op: Tensor) -> Tensor | None:
    """A slice, gather or shuffle of channels picks rows of the weights that compute them."""
    indices, producer = _channels(op), op.inputs[0]
    if indices is None or not _comes_from_weights(producer):
        return None
    x, *constants = producer.inputs
    if mixes_channels(producer):
        return b.like(producer, x, *(b.take(tensor, indices, 0) for tensor in constants))
    return _on_channels(b, producer, b.take(x, indices, -1), indices)


@rule(*SPECS)
def channels_into_reader(b: Builder, op: Tensor) -> Tensor | None:
    """A shuffle of channels reorders the columns of the weights that read them."""
    if op.op == "concat":
        orders = [_order(part) for part in op.inputs]
        if all(order is None for order in orders) or op.attrs["axis"] != op.rank - 1:
            return None
        if not _goes_to_weights(op):
            return None
        pairs = list(zip(op.inputs, orders, strict=True))
        starts = accumulate((part.shape[-1] for part in op.inputs), initial=0)
        indices = [
            start + (np.arange(part.shape[-1]) if order is None else order)
            for (part, order), start in zip(pairs, starts, strict=False)
        ]
        parts = [part if order is None else part.inputs[0] for part, order in pairs]
        return b.take(b.like(op, *parts), np.concatenate(indices), -1)
    if (order := _order(op.inputs[0])) is None:
        return None
    x = op.inputs[0].inputs[0]
    if mixes_channels(op):
        return b.like(op, x, b.take(op.inputs[1], np.argsort(order), -1))
    if _is_channelwise(op) and _goes_to_weights(op):
        return b.take(_on_channels(b, op, x, np.argsort(order)), order, -1)
    return None


def split_off_last_axis(shuffle: Shuffle, depth: int) -> tuple[Shuffle, Shuffle] | None:
    """A shuffle as (one that moves less, then one within the last axis), if that helps."""
    size = math.prod(size for size, _ in shuffle.factors)
    outer, last = shuffle.section(size // depth, depth), shuffle.section(depth, 1)
    if outer is None or not last:
        return None
    calmer = Shuffle.merging([*outer, *_in_input_order(last).factors])
    if len(calmer.factors) >= len(shuffle.factors):
        return None
    ranks = sorted(last, key=lambda factor: -factor[1])
    sizes = [size for size, _ in ranks]
    return calmer, Shuffle.transposing(sizes, [ranks.index(factor) for factor in last])


@rule("view")
def shuffle_into_weights(b: Builder, view: Tensor) -> Tensor | None:
    """What a transpose does within the channel axis is done by the weights beside it instead."""
    x, shuffle = view.inputs[0], view.attrs["shuffle"]
    if not shuffle.moves:
        return None
    split = split_off_last_axis(shuffle.inverted(), x.shape[-1])
    if split and _comes_from_weights(x, view, x.shape[-1]):
        order = split[1].inverted().apply(np.arange(x.shape[-1])).ravel()
        return b.view(b.take(x, order, -1), split[0].inverted(), view.shape)
    split = split_off_last_axis(shuffle, view.shape[-1])
    if split and _goes_to_weights(view):
        order = split[1].apply(np.arange(view.shape[-1])).ravel()
        return b.take(b.view(x, split[0], view.shape), order, -1)
    return None
