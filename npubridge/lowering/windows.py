"""Other forms of convolutions, pools and means, for targets with limits on them."""

import math

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.ops.linear import groups, is_depthwise
from npubridge.ir.ops.spatial import NO_PADS, windows
from npubridge.ir.ops.spec import with_axis
from npubridge.ir.rewrite import rule
from npubridge.ir.shuffle import smaller_factor
from npubridge.ir.tensor import Shape, Tensor
from npubridge.ir.windowing import block_diagonal, spaced
from npubridge.lowering.basics import padded_outside

_PLAIN = {"strides": (1, 1), "dilations": (1, 1), "pads": NO_PADS}
# Groups narrower than this leave most of an NPU's multipliers idle, so zeros cost nothing.
_MIN_GROUP_WIDTH = 32


@rule("dense")
def dense_as_conv(b: Builder, op: Tensor) -> Tensor:
    """A fully connected layer becomes a 1x1 convolution, which keeps a scale for each channel."""
    x, weight, bias = op.inputs
    if x.rank != 4 or x.shape[0] > 1:
        rows = x.size // x.shape[-1]
        x = b.reshape(x, (1, smaller_factor(rows), -1, x.shape[-1]))
    return b.reshape(b.op("conv", x, b.unsqueeze(weight, [1, 2]), bias, **_PLAIN), op.shape)


@rule("dense")
def dense_in_parts(b: Builder, op: Tensor) -> Tensor | None:
    """A fully connected layer with very many inputs becomes a sum of narrower ones."""
    x, weight, bias = op.inputs
    if x.shape[-1] <= 8192:
        return None
    total = bias
    for start in range(0, x.shape[-1], 8192):
        part = {-1: slice(start, start + 8192)}
        total = b.add(b.matmul(b.slice(x, part), b.transpose(b.slice(weight, part), (1, 0))), total)
    return total


@rule("conv", "max_pool", "average_pool")
def padding_as_op(b: Builder, op: Tensor) -> Tensor | None:
    """SAME padding becomes a PAD op."""
    return None if op.attrs["pads"] == NO_PADS else padded_outside(b, op)


@rule("conv")
def dilation_as_zeros(b: Builder, op: Tensor) -> Tensor | None:
    """A dilated kernel becomes a larger one with zeros between its weights."""
    if op.attrs["dilations"] == (1, 1):
        return None
    x, weight, _ = op.inputs
    for axis, dilation in enumerate(op.attrs["dilations"], 1):
        weight = spaced(b, weight, axis, dilation)
    return b.like(op, x, weight, dilations=(1, 1))


@rule("conv")
def ungroup(b: Builder, op: Tensor) -> Tensor | None:
    """A grouped convolution becomes plain ones; narrow groups share one, with zeros."""
    return None if groups(op) == 1 or is_depthwise(op) else _ungrouped(b, op)


@rule("conv")
def depthwise_as_conv(b: Builder, op: Tensor) -> Tensor | None:
    """A depthwise convolution becomes plain ones on 32 channels each, with zeros."""
    return _ungrouped(b, op) if is_depthwise(op) else None


def _ungrouped(b: Builder, op: Tensor) -> Tensor:
    (x, weight, bias), count = op.inputs, groups(op)
    depth, filters = weight.shape[-1], weight.shape[0] // count
    together, parts = math.ceil(_MIN_GROUP_WIDTH / depth), []
    for first in range(0, count, together):
        last = min(count, first + together)
        rows = {0: slice(first * filters, last * filters)}
        columns = b.slice(x, {3: slice(first * depth, last * depth)})
        dense = block_diagonal(b, b.slice(weight, rows), last - first)
        parts.append(b.like(op, columns, dense, b.slice(bias, rows)))
    return b.concat(parts, 3)


@rule("conv")
def patches_as_channels(b: Builder, op: Tensor) -> Tensor | None:
    """A convolution over patches that do not overlap reads each patch row as channels."""
    x, weight, _ = op.inputs
    height, width = kernel = weight.shape[1:3]
    plain = {**op.attrs, "strides": (1, 1)} == _PLAIN
    if kernel != op.attrs["strides"] or not plain or groups(op) > 1 or kernel == (1, 1):
        return None
    batch, down, across, filters = op.shape
    x = b.slice(x, {1: slice(down * height), 2: slice(across * width)})
    if width > 1:
        rows = b.reshape(x, (batch, down * height, across, -1))
        return b.like(op, rows, b.reshape(weight, (filters, height, 1, -1)), strides=(height, 1))
    bands = b.transpose(b.reshape(x, (batch * down, height, across, -1)), (0, 2, 1, 3))
    patches = b.reshape(bands, (batch, down, across, -1))
    return b.like(op, patches, b.reshape(weight, (filters, 1, 1, -1)), strides=(1, 1))


@rule("conv", "max_pool", "average_pool")
def stride_as_slice(b: Builder, op: Tensor) -> Tensor | None:
    """A stride that the target lacks becomes a smaller one and a strided slice."""
    strides: Shape = op.attrs["strides"]
    if strides == (1, 1) or op.attrs["pads"] != NO_PADS:
        return None
    kept = tuple(map(smaller_factor, strides))
    steps = {axis + 1: slice(None, None, strides[axis] // kept[axis]) for axis in (0, 1)}
    return b.slice(b.like(op, op.inputs[0], strides=kept), steps)


@rule("conv_transpose")
def conv_transpose_as_conv(b: Builder, op: Tensor) -> Tensor:
    """A transposed convolution becomes a plain one for all its phases, and a transpose."""
    (x, weight, bias), strides = op.inputs, op.attrs["strides"]
    filters, depth = weight.shape[0], weight.shape[3]
    taps = [math.ceil(k / s) for k, s in zip(weight.shape[1:3], strides, strict=True)]
    extra = [(0, t * s - k) for t, s, k in zip(taps, strides, weight.shape[1:3], strict=True)]
    phases = b.pad(weight, [(0, 0), *extra, (0, 0)])
    phases = b.reshape(phases, (filters, taps[0], strides[0], taps[1], strides[1], depth))
    phases = b.slice(phases, dict.fromkeys((1, 3), slice(None, None, -1)))
    phases = b.reshape(b.transpose(phases, (2, 4, 0, 1, 3, 5)), (-1, *taps, depth))
    pads = tuple((count - 1, count - 1) for count in taps)
    y = b.op("conv", x, phases, b.tile(bias, [math.prod(strides)]), **{**_PLAIN, "pads": pads})
    batch, height, width, _ = y.shape
    y = b.transpose(b.reshape(y, (batch * height, width, strides[0], -1)), (0, 2, 1, 3))
    y = b.reshape(y, (batch, height * strides[0], width * strides[1], filters))
    starts = [before for before, _ in op.attrs["pads"]]
    return b.slice(y, {a + 1: slice(starts[a], starts[a] + op.shape[a + 1]) for a in (0, 1)})


@rule("average_pool", "max_pool")
def pool_in_stages(b: Builder, op: Tensor) -> Tensor | None:
    """A large pool becomes two smaller ones."""
    kernel, strides = op.attrs["kernel"], op.attrs["strides"]
    shared = [
        k if n == 1 else math.gcd(k, s)
        for k, s, n in zip(kernel, strides, op.shape[1:3], strict=True)
    ]
    first = tuple(max(d for d in range(1, 9) if each % d == 0) for each in shared)
    if op.attrs["pads"] != NO_PADS or first in ((1, 1), kernel):
        return None
    return b.like(
        op,
        b.like(op, op.inputs[0], kernel=first, strides=first),
        kernel=tuple(k // f for k, f in zip(kernel, first, strict=True)),
        strides=tuple(
            1 if n == 1 else s // f for s, f, n in zip(strides, first, op.shape[1:3], strict=True)
        ),
    )


@rule("average_pool")
def average_as_depthwise(b: Builder, op: Tensor) -> Tensor:
    """An average pool becomes a depthwise convolution."""
    x, kernel, strides, pads = (
        op.inputs[0],
        *(op.attrs[key] for key in ("kernel", "strides", "pads")),
    )
    weight = b.constant(np.full((x.shape[3], *kernel, 1), 1 / math.prod(kernel)))
    zeros = b.constant(np.zeros(x.shape[3]))
    sums = b.op("conv", x, weight, zeros, strides=strides, dilations=(1, 1), pads=pads)
    return b.div(sums, windows(np.ones((1, *x.shape[1:3], 1)), kernel, strides, pads).mean((3, 4)))


@rule("mean")
def mean_in_stages(b: Builder, op: Tensor) -> Tensor | None:
    """A large mean goes one axis at a time, and a long axis is folded into two."""
    x, axes = op.inputs[0], op.attrs["axes"]
    if len(axes) > 1:
        return b.reduce("mean", b.reduce("mean", x, axes[-1:]), axes[:-1])
    extent, after = x.shape[axes[0]], math.prod(x.shape[axes[0] + 1 :])
    if extent < 1024:
        return None
    factor, side = smaller_factor(extent), math.isqrt(extent)
    if 2 * factor < side:  # No divisor is near the root, so zeros fill the last row.
        pads = [(0, -extent % side if axis in axes else 0) for axis in range(x.rank)]
        x, factor = b.pad(x, pads), side
    partial = b.reduce("mean", b.reshape(x, (1, -1, factor, after)), [2])
    mean = b.reduce("mean", b.reshape(partial, with_axis(x.shape, axes[0], -1)), axes)
    return b.mul(mean, x.shape[axes[0]] / extent)


@rule("mean", "sum", quantized_only=True)
def reduction_as_dense(b: Builder, op: Tensor) -> Tensor | None:
    """A mean or sum over channels becomes a product with one column."""
    x = op.inputs[0]
    if op.attrs["axes"] != (op.rank - 1,) or op.dtype != "float32":
        return None
    return b.matmul(x, np.full((x.shape[-1], 1), 1 / x.shape[-1] if op.op == "mean" else 1.0))


@rule("sum")
def sum_as_mean(b: Builder, op: Tensor) -> Tensor | None:
    """A sum becomes a mean times the count."""
    x = op.inputs[0]
    if op.dtype != "float32":
        return None
    return b.mul(b.reduce("mean", x, op.attrs["axes"]), x.size / op.size)
