"""Putting the elements of windows back into an image. Tensors are [N, C, *spatial]."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from weakref import WeakKeyDictionary

import numpy as np

from npubridge.converters.common.operands import positions
from npubridge.converters.common.run_time_places import MAX_COMPARISONS
from npubridge.errors import ConversionError
from npubridge.ir.arranger import MAX_INDICES, Ints
from npubridge.ir.builder import Builder, PadList
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spatial import spans
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Array, Shape, Tensor
from npubridge.ir.windowing import Window, members, spaced


@dataclass(frozen=True)
class _Peaks:
    """What is known of a max pool's indices: each lies in its own window."""

    in_plane: Tensor
    window: Window
    extents: Shape
    across_planes: bool


# A builder lasts for one translation.
_PEAKS: WeakKeyDictionary[Builder, dict[Tensor, _Peaks]] = WeakKeyDictionary()


def col2im(
    b: Builder,
    columns: Tensor,
    extents: Ints,
    kernel: Ints,
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: PadList | None = None,
) -> Tensor:
    """Add up patches [N, C * kernel elements, windows] where they overlap, as `fold` does."""
    image = Tensor("input", (1, 1, *extents))
    window = Window.of(image, kernel, strides, dilations, pads)
    counts = window.counts(tuple(extents))
    fits = columns.rank == 3 and columns.shape[1] % math.prod(kernel) == 0
    fits = fits and columns.shape[2] == math.prod(counts)
    require(fits, f"the patches {list(columns.shape)} do not fit {list(counts)} windows")
    return _folded(b, columns, window, tuple(extents), b.add)


def max_pool_indices(
    b: Builder,
    x: Tensor,
    window: Window,
    *,
    across_planes: bool = False,
    column_major: bool = False,
) -> Tensor:
    """Where each window has its first maximum, in int64. For ceil mode, pass `ceil_pads`.

    An index counts through one channel's plane, as in PyTorch, or with `across_planes` through
    the whole tensor, as in ONNX.
    """
    (batch, channels), extents = x.shape[:2], x.shape[2:]
    counts, axes = window.counts(extents), range(len(extents))
    check_size((math.prod(counts), math.prod(window.kernel)), MAX_INDICES)
    # Each window repeats its last element in place of padding; the first maximum stays the first.
    taps, seen = [], b.move_axis(x, 1, -1)
    for axis in axes:
        first, last = members(window, axis, extents[axis], counts[axis])
        steps = np.arange(window.kernel[axis]) * window.dilations[axis]
        taps.append(np.minimum(first[:, None] + steps, last[:, None]))
        seen = b.take(seen, taps[-1].ravel(), axis + 1)
    seen = b.reshape(seen, (batch, *(n for tap in taps for n in tap.shape), channels))
    seen = b.transpose(seen, (0, *(1 + 2 * a for a in axes), *(2 + 2 * a for a in axes), -1))
    seen = b.reshape(seen, (batch, math.prod(counts), -1, channels))
    choice = b.arg_extreme(seen, 2, dtype="int32")
    table = _places(taps, extents, column_major)
    entries = b.add(choice, b.mul(positions(b, len(table), 1, 4), table.shape[1]))
    found = b.take(b.constant(table.ravel(), "int32"), b.reshape(entries, (batch, -1, channels)), 0)
    in_plane = b.reshape(b.move_axis(found, -1, 1), (batch, channels, *counts))
    planes = np.arange(batch * channels).reshape(batch, channels, *[1] * len(extents))
    indices = b.cast(b.add(in_plane, planes * math.prod(extents) * across_planes), "int64")
    if not column_major:
        _PEAKS.setdefault(b, {})[indices] = _Peaks(in_plane, window, extents, across_planes)
    return indices


def are_pool_indices(b: Builder, indices: Tensor) -> bool:
    return indices in _PEAKS.get(b, {})


def max_unpool(
    b: Builder, x: Tensor, indices: Tensor, extents: Ints, *, across_planes: bool = False
) -> Tensor:
    """Zeros, with x at the indices that `max_pool_indices` describes. The last write wins."""
    require(indices.shape == x.shape, f"indices {list(indices.shape)} do not fit {list(x.shape)}")
    shape, peaks = (*x.shape[:2], *extents), _PEAKS.get(b, {}).get(indices)
    numbers = b.reshape(b.add(positions(b, x.size), 1), x.shape)
    if peaks and (peaks.extents, peaks.across_planes) == (shape[2:], across_planes):
        window = peaks.window
        reaches = zip(spans(window.kernel, window.dilations), window.strides, strict=True)
        if all(span <= stride for span, stride in reaches):
            return _folded(b, _at_peaks(b, x, peaks), window, peaks.extents, b.add)
        writers = _folded(b, _at_peaks(b, numbers, peaks), window, peaks.extents, b.maximum)
    else:
        groups = 1 if across_planes else math.prod(x.shape[:2])
        places = b.reshape(b.cast(indices, "int32"), (groups, -1))
        writers = _last_writers(b, places, numbers, math.prod(shape) // groups)
    values = b.pad(b.reshape(x, [-1]), [(1, 0)])
    return b.reshape(b.take(values, b.reshape(writers, [-1]), 0), shape)


def _places(taps: list[Array], extents: Shape, column_major: bool = False) -> Array:
    """[windows, kernel elements] of flat positions, from [windows, kernel] along each axis.

    One in the padding is -1.
    """
    rank, total, inside = len(taps), np.zeros((), int), np.ones((), bool)
    for axis, tap in enumerate(taps):
        tap = np.expand_dims(tap, [a for a in range(2 * rank) if a % rank != axis])
        total = total + tap * math.prod(extents[:axis] if column_major else extents[axis + 1 :])
        inside = inside & (tap >= 0) & (tap < extents[axis])
    return np.where(inside, total, -1).reshape(math.prod(total.shape[:rank]), -1)


def _at_peaks(b: Builder, x: Tensor, peaks: _Peaks) -> Tensor:
    """Patches that hold each window's element of x where its maximum was, and zeros elsewhere."""
    window = peaks.window
    taps = [
        np.arange(count)[:, None] * stride - before + np.arange(size) * dilation
        for count, size, stride, dilation, (before, _) in zip(
            x.shape[2:], window.kernel, window.strides, window.dilations, window.pads, strict=True
        )
    ]
    rows = (*x.shape[:2], 1, -1)
    hits = b.binary("equal", b.reshape(peaks.in_plane, rows), _places(taps, peaks.extents).T)
    patches = b.mul(b.reshape(x, rows), b.cast(hits, x.dtype))
    return b.reshape(patches, (x.shape[0], -1, patches.shape[-1]))


def _last_writers(b: Builder, places: Tensor, numbers: Tensor, count: int) -> Tensor:
    """For each of a group's `count` places, the highest number that names it, or 0."""
    numbers = b.reshape(numbers, places.shape)
    if places.is_constant:
        inside = 0 <= places.value.min() <= places.value.max() < count
        require(inside, f"an index is outside a result of {count} elements")
        check_size((places.shape[0], count), MAX_INDICES)
        writers = np.zeros((places.shape[0], count), np.int32)
        np.put_along_axis(writers, places.value, numbers.value, 1)
        return b.constant(writers)
    if places.size * count > MAX_COMPARISONS:
        raise ConversionError(
            f"its indices may lie anywhere, which needs {places.size * count:,} comparisons; the "
            f"limit is {MAX_COMPARISONS:,}. Give it the indices straight from a max pool, and "
            "the size of that pool's input."
        )
    hits = b.binary("equal", b.unsqueeze(places, [1]), positions(b, count, 1, 3))
    return b.reduce("max", b.where(hits, b.unsqueeze(numbers, [1]), 0), [2])


def _folded(
    b: Builder,
    columns: Tensor,
    window: Window,
    extents: Shape,
    combine: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """One axis at a time. Pieces of a patch that are one stride long tile the image by a view."""
    batch, rank, counts = columns.shape[0], len(extents), window.counts(extents)
    x = b.reshape(columns, (batch, -1, *window.kernel, *counts))
    channels = x.shape[1]
    x = b.transpose(x, (0, *(a for axis in range(rank) for a in (2 + rank + axis, 2 + axis)), 1))
    for axis, (count, stride) in enumerate(zip(counts, window.strides, strict=True)):
        before = batch * math.prod(extents[:axis])
        x = b.reshape(x, (before * count, window.kernel[axis], -1))
        x = spaced(b, x, 1, window.dilations[axis])
        x = b.pad(x, [(0, 0), (0, -x.shape[1] % stride), (0, 0)])
        pieces = []
        for offset in range(0, x.shape[1], stride):
            piece = b.slice(x, {1: slice(offset, offset + stride)})
            start = offset - window.pads[axis][0]
            pads = [(0, 0), (start, extents[axis] - start - count * stride), (0, 0)]
            pieces.append(b.pad(b.reshape(piece, (before, count * stride, -1)), pads))
        x = reduce(combine, pieces)
    return b.move_axis(b.reshape(x, (batch, *extents, channels)), -1, 1)
