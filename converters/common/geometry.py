"""Padding and pooling conventions that frameworks share. Tensors are [N, C, *spatial]."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal

import numpy as np

from npubridge.ir.arranger import MAX_INDICES, Ints
from npubridge.ir.builder import Builder, PadList
from npubridge.ir.emitter import check_size
from npubridge.ir.ops import spatial
from npubridge.ir.ops.spec import require
from npubridge.ir.resampling import Taps, resample
from npubridge.ir.tensor import Tensor
from npubridge.ir.windowing import Window

PoolKind = Literal["max", "average"]


def same_pads(
    x: Tensor,
    kernel: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    *,
    lower: bool = False,
) -> PadList:
    """Pads that give ceil(extent / stride) windows. The odd one goes last, or first if `lower`."""
    window = Window.of(x, kernel, strides, dilations, None)
    spans = spatial.spans(window.kernel, window.dilations)
    pads = spatial.same_pads(x.shape[2:], spans, window.strides)
    return [(after, before) for before, after in pads] if lower else pads


def ceil_pads(x: Tensor, window: Window) -> PadList:
    """The window's pads, with the end ones changed so that a last, partial window fits.

    A window that would start in the end padding is dropped.
    """
    spans = spatial.spans(window.kernel, window.dilations)
    pads = []
    for extent, span, stride, (before, after) in zip(
        x.shape[2:], spans, window.strides, window.pads, strict=True
    ):
        room = before + extent + after - span
        last = -(-room // stride)
        if last * stride >= before + extent:
            last -= 1
        needed = max(0, last * stride + span - before - extent)
        pads.append((before, after if last == room // stride else needed))
    return pads


def pool(
    b: Builder,
    kind: PoolKind,
    x: Tensor,
    kernel: Ints,
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: PadList | None = None,
    ceil_mode: bool = False,
    count_pads: bool = False,
) -> Tensor:
    """With `count_pads`, an average divides by the pads too, but never by the ceil overhang."""
    window = Window.of(x, kernel, strides, dilations, pads)
    pads = ceil_pads(x, window) if ceil_mode else window.pads
    if kind == "average" and count_pads:
        zeros = [(p, min(q, end)) for (p, q), (_, end) in zip(window.pads, pads, strict=True)]
        require(min(map(min, zeros)) >= 0, "pads must not be negative")
        x = b.pad(x, [(0, 0), (0, 0), *zeros])
        pads = [(0, end - q) for (_, q), (_, end) in zip(zeros, pads, strict=True)]
    return b.pool(kind, x, kernel, strides=strides, dilations=dilations, pads=pads)


def adaptive_pool(b: Builder, kind: PoolKind, x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Window i of n covers floor(i * extent / n) up to ceil((i + 1) * extent / n)."""
    fits = len(sizes) == x.rank - 2 and min(sizes, default=0) > 0
    require(fits, f"{list(x.shape)} cannot be pooled to {list(sizes)}")
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    if all(extent % size == 0 for extent, size in pairs):
        kernel = [extent // size for extent, size in pairs]
        return b.pool(kind, x, kernel, strides=kernel)
    for axis, (extent, size) in enumerate(pairs, 2):
        check_size((size, extent // size + 2), MAX_INDICES)
        starts = np.arange(size)[:, None] * extent // size
        stops = -(-np.arange(1, size + 1)[:, None] * extent // size)
        reach = starts + np.arange((stops - starts).max())
        # Short windows repeat their last element, which a maximum does not notice.
        taps = np.minimum(reach, stops - 1)
        if kind == "average":
            x = resample(b, x, {axis: Taps(taps, (reach < stops) / (stops - starts), extent)})
        else:
            x = reduce(b.maximum, [b.take(x, indices, axis) for indices in taps.T])
    return x
