"""Convolutions and pools of any rank, built from the IR's 2-D channels-last ops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product

import numpy as np

from npubridge.errors import ConversionError
from npubridge.ir.arranger import MAX_INDICES, Arranger, Ints
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.movement import Pads
from npubridge.ir.ops.spatial import NO_PADS, same_pads, spans, window_counts
from npubridge.ir.ops.spec import require
from npubridge.ir.resampling import Taps, along_axis
from npubridge.ir.tensor import Array, Shape, Tensor

_MAX_TAPS = 4096  # of a kernel that is decomposed into slices


@dataclass(frozen=True)
class Window:
    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Pads

    @staticmethod
    def of(
        x: Tensor,
        kernel: Ints,
        strides: Ints | None,
        dilations: Ints | None,
        pads: Sequence[tuple[int, int]] | None,
    ) -> "Window":
        count = len(kernel)
        window = Window(
            tuple(map(int, kernel)),
            tuple(map(int, strides or (1,) * count)),
            tuple(map(int, dilations or (1,) * count)),
            tuple((int(before), int(after)) for before, after in pads or ((0, 0),) * count),
        )
        lengths = {len(values) for values in vars(window).values()}
        fits = count > 0 and lengths == {x.rank - 2}
        require(fits, f"the kernel, strides, dilations or pads do not fit {list(x.shape)}")
        positive = min((*window.kernel, *window.strides, *window.dilations)) > 0
        require(positive, "kernel sizes, strides and dilations must be positive")
        largest = max(*spans(window.kernel, window.dilations), *window.strides)
        require(largest < 2**31, f"a window or stride of {largest} does not fit 32 bits")
        require(x.dtype == "float32", f"the input is {x.dtype}, not float")
        return window

    def last_two(self) -> "Window":
        """The 2-D window on the last axes; a 1-D one gets height 1."""
        return Window(
            (1, *self.kernel)[-2:],
            (1, *self.strides)[-2:],
            (1, *self.dilations)[-2:],
            ((0, 0), *self.pads)[-2:],
        )

    def counts(self, extents: Shape) -> Shape:
        return window_counts(extents, spans(self.kernel, self.dilations), self.strides, self.pads)

    def taps(self, b: Arranger, x: Tensor, axes: int, fill: float = 0.0) -> list[Tensor]:
        """What each kernel position sees of a channels-last x, on its first spatial axes."""
        check_size([math.prod(self.kernel[:axes])], _MAX_TAPS)
        counts = self.counts(x.shape[1:-1])
        x = b.pad(x, [(0, 0), *self.pads[:axes], *[(0, 0)] * (x.rank - 1 - axes)], fill)

        def seen(axis: int, position: int) -> slice:
            start, stride = position * self.dilations[axis], self.strides[axis]
            return slice(start, start + (counts[axis] - 1) * stride + 1, stride)

        return [
            b.slice(x, {axis + 1: seen(axis, at) for axis, at in enumerate(position)})
            for position in product(*map(range, self.kernel[:axes]))
        ]


def _as_image(b: Arranger, x: Tensor) -> Tensor:
    """A channels-last tensor at rank 4: extra leading axes join the batch."""
    return b.unsqueeze(x, [1]) if x.rank == 3 else b.reshape(x, (-1, *x.shape[-3:]))


def _restored(b: Arranger, image: Tensor, batch: int, extents: Shape) -> Tensor:
    return b.move_axis(b.reshape(image, (batch, *extents, image.shape[-1])), -1, 1)


def conv(b: Arranger, x: Tensor, weight: Tensor, window: Window) -> Tensor:
    batch, filters, depth = x.shape[0], weight.shape[0], weight.shape[1]
    fits = depth and x.shape[1] % depth == 0 and filters and filters % (x.shape[1] // depth) == 0
    require(fits, f"weights {list(weight.shape)} do not fit the input {list(x.shape)}")
    require(min(map(min, window.pads)) >= 0, "pads must not be negative")
    # LiteRT's convolutions keep these in 16 bits.
    require(max(*window.strides, *window.dilations) < 2**15, "a stride or dilation is above 32767")
    groups, counts = x.shape[1] // depth, window.counts(x.shape[2:])
    x, weight = b.move_axis(x, 1, -1), b.move_axis(weight, 1, -1)
    # Kernel axes that the builtin cannot cover become channels of each group.
    unrolled = len(counts) if not weight.is_constant else max(0, len(counts) - 2)
    if unrolled:
        taps = window.taps(b, x, unrolled)
        joined = b.concat([b.reshape(tap, (-1, groups, depth)) for tap in taps], -1)
        x = b.reshape(joined, (*taps[0].shape[:-1], -1))
        weight = b.reshape(weight, (filters, len(taps), *window.kernel[unrolled:], depth))
        weight = b.reshape(b.move_axis(weight, 1, -2), (filters, *window.kernel[unrolled:], -1))
    if not weight.is_constant:
        rows = b.move_axis(b.reshape(x, (-1, groups, weight.shape[-1])), 1, 0)
        columns = b.reshape(weight, (groups, -1, weight.shape[-1]))
        products = b.move_axis(b.op("matmul", rows, columns, transposed=True), 0, 1)
        return _restored(b, b.reshape(products, (-1, filters)), batch, counts)
    flat = window.last_two()
    result = b.op(
        "conv",
        _as_image(b, x),
        _as_image(b, weight),
        b.constant(np.zeros(filters)),
        strides=flat.strides,
        dilations=tuple(
            d if k > 1 else 1 for k, d in zip(flat.kernel, flat.dilations, strict=True)
        ),
        pads=flat.pads,
    )
    return _restored(b, result, batch, counts)


def spaced(b: Arranger, x: Tensor, axis: int, step: int) -> Tensor:
    """x with step - 1 zeros between neighbours along the axis."""
    extent = x.shape[axis]
    rows = b.reshape(x, (math.prod(x.shape[: axis + 1]), 1, -1))
    rows = b.pad(rows, [(0, 0), (0, step - 1), (0, 0)])
    spread = b.reshape(rows, (*x.shape[:axis], extent * step, *x.shape[axis + 1 :]))
    return b.slice(spread, {axis: slice((extent - 1) * step + 1)})


def block_diagonal(b: Arranger, weight: Tensor, groups: int) -> Tensor:
    """Grouped weights [out, ..., in / groups] as ungrouped ones."""
    depth = weight.shape[-1]
    blocks = b.split(weight, [weight.shape[0] // groups] * groups, 0)
    leading = [(0, 0)] * (weight.rank - 1)
    return b.concat(
        [
            b.pad(block, [*leading, (index * depth, (groups - 1 - index) * depth)])
            for index, block in enumerate(blocks)
        ],
        0,
    )


def conv_transpose(b: Arranger, x: Tensor, weight: Tensor, window: Window, groups: int) -> Tensor:
    fits = groups > 0 and weight.shape[0] == x.shape[1] and x.shape[1] % groups == 0
    require(fits, f"weights {list(weight.shape)} do not fit the input {list(x.shape)}")
    axes = range(2, x.rank)
    weight = b.reshape(weight, (groups, -1, *weight.shape[1:]))
    weight = b.reshape(b.move_axis(weight, 2, 1), (-1, weight.shape[1], *window.kernel))
    span = spans(window.kernel, window.dilations)
    if x.rank > 4 or groups > 1 or not weight.is_constant:
        # The same map as a plain convolution of the spread input with the flipped kernel.
        for axis, stride in zip(axes, window.strides, strict=True):
            x = b.move_axis(spaced(b, b.move_axis(x, 1, -1), axis - 1, stride), -1, 1)
        border = [(k - 1 - p, k - 1 - q) for k, (p, q) in zip(span, window.pads, strict=True)]
        flipped = b.slice(weight, dict.fromkeys(axes, slice(None, None, -1)))
        plain = Window.of(x, window.kernel, None, window.dilations, None)
        return conv(b, b.pad(x, [(0, 0), (0, 0), *border]), flipped, plain)
    for axis, dilation in zip(axes, window.dilations, strict=True):
        weight = spaced(b, weight, axis, dilation)
    # Zeros around the kernel extend the result, and bring the kernel up to the stride.
    extra = [
        (max(0, -before), max(0, -after, stride - k))
        for k, stride, (before, after) in zip(span, window.strides, window.pads, strict=True)
    ]
    weight = _as_image(b, b.move_axis(b.pad(weight, [(0, 0), (0, 0), *extra]), 1, -1))
    crops = [(p + e, q + f) for (p, q), (e, f) in zip(window.pads, extra, strict=True)]
    image, strides = _as_image(b, b.move_axis(x, 1, -1)), window.last_two().strides
    wanted = ((0, 0), *crops)[-2:]
    full = [extent * stride for extent, stride in zip(image.shape[1:3], strides, strict=True)]
    pads = wanted if wanted == same_pads(full, weight.shape[1:3], strides) else NO_PADS
    bias = b.constant(np.zeros(weight.shape[0]))
    result = b.op("conv_transpose", image, weight, bias, strides=strides, pads=pads)
    if pads != wanted:
        result = b.pad(result, [(0, 0), *((-p, -q) for p, q in wanted), (0, 0)])
    require(result.size, "the pads leave nothing of the result")
    return _restored(b, result, x.shape[0], result.shape[5 - x.rank : 3])


def pool(b: Arranger, kind: str, x: Tensor, window: Window) -> Tensor:
    batch, counts = x.shape[0], window.counts(x.shape[2:])
    require(min(map(min, window.pads)) >= 0, "pads must not be negative")
    ends = [members(window, axis, x.shape[axis + 2], n) for axis, n in enumerate(counts)]
    if not all((first <= last).all() for first, last in ends):
        raise ConversionError(
            "a pooling window lies wholly in the padding, where it has no value. "
            "Use smaller pads, or turn ceil_mode off."
        )
    sizes = [
        (last - first) // dilation + 1
        for (first, last), dilation in zip(ends, window.dilations, strict=True)
    ]
    if set(counts) == {1} and tuple(size[0] for size in sizes) == x.shape[2:]:
        axes = tuple(axis for axis in range(2, x.rank) if x.shape[axis] > 1)
        return b.op("max" if kind == "max" else "mean", x, axes=axes) if axes else x
    if len(counts) > 2 or set(window.dilations) != {1}:
        for axis, ((first, last), size) in enumerate(zip(ends, sizes, strict=True), 2):
            check_size([size.max()], _MAX_TAPS)
            check_size((size.max(), len(size)), MAX_INDICES)
            # Short windows repeat their last element, which a maximum does not notice.
            steps = np.arange(size.max())[:, None] * window.dilations[axis - 2]
            taps = np.minimum(first + steps, last)
            if kind == "max":
                x = reduce(partial(b.op, "maximum"), [b.take(x, tap, axis) for tap in taps])
            else:
                shares = (first + steps <= last) / size
                x = along_axis(b, x, axis, Taps(taps.T, shares.T, x.shape[axis]))
        return x
    flat, image = window.last_two(), _as_image(b, b.move_axis(x, 1, -1))
    result = b.op(f"{kind}_pool", image, kernel=flat.kernel, strides=flat.strides, pads=flat.pads)
    return _restored(b, result, batch, counts)


def members(window: Window, axis: int, extent: int, count: int) -> tuple[Array, Array]:
    """The first and the last element that each window along one axis holds."""
    check_size([count], MAX_INDICES)
    dilation = window.dilations[axis]
    starts = np.arange(count) * window.strides[axis] - window.pads[axis][0]
    reach = np.minimum(window.kernel[axis] - 1, (extent - 1 - starts) // dilation)
    return np.maximum(starts, starts % dilation), starts + reach * dilation
