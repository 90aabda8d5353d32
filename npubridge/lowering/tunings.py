"""Faster or more exact forms of ops that a target accepts anyway."""

import math

from npubridge.ir.builder import Builder
from npubridge.ir.ops.linear import groups
from npubridge.ir.ops.spatial import NO_PADS
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Tensor
from npubridge.lowering.windows import (
    average_as_depthwise,
    conv_transpose_as_conv,
    dense_as_conv,
    patches_as_channels,
)

_LANES = 8  # integer kernels read this many channels at a time
_NPU_LANES = 16
_LARGE_STRIDE = 4
_LONG_SIGNAL = 2048  # samples; no image is so wide
_LARGE_WINDOW = 16  # the mean of so many values can be four times smaller than they are


@rule("conv", quantized_only=True)
def pixels_as_channels(b: Builder, op: Tensor) -> Tensor | None:
    """A strided convolution on few channels reads neighbouring pixels as one, filling its lanes."""
    return _stride_as_channels(b, op, op.inputs[0], only_if_faster=True)


@rule("conv", quantized_only=True)
def samples_as_channels(b: Builder, op: Tensor) -> Tensor | None:
    """A large stride over a long signal reads neighbouring samples as one, or Vela never ends."""
    x, step, (before, _) = op.inputs[0], op.attrs["strides"][1], op.attrs["pads"][1]
    if step < _LARGE_STRIDE or x.shape[2] < _LONG_SIGNAL:
        return None
    read = (op.shape[2] - 1) * step + op.inputs[1].shape[2] - before
    length = math.ceil(min(read, x.shape[2]) / step) * step
    x = b.pad(x, [(0, 0), (0, 0), (0, max(0, length - x.shape[2])), (0, 0)])
    return _stride_as_channels(b, op, b.slice(x, {2: slice(length)}), only_if_faster=False)


def _stride_as_channels(b: Builder, op: Tensor, x: Tensor, only_if_faster: bool) -> Tensor | None:
    weight = op.inputs[1]
    (down, step), (rows, (before, _)) = op.attrs["strides"], op.attrs["pads"]
    if step == 1 or x.shape[2] % step or groups(op) > 1 or op.attrs["dilations"][1] > 1:
        return None
    cells, depth, width = x.shape[2] // step, x.shape[3], weight.shape[2]
    lead = math.ceil(before / step)
    shift = lead * step - before
    taps = math.ceil((shift + width) / step)
    trail = op.shape[2] - 1 + taps - lead - cells
    is_slower = taps * math.ceil(step * depth / _LANES) >= width * math.ceil(depth / _LANES)
    if trail < 0 or (is_slower and only_if_faster):
        return None
    weight = b.pad(weight, [(0, 0), (0, 0), (shift, taps * step - shift - width), (0, 0)])
    return b.like(
        op,
        b.reshape(x, (*x.shape[:2], cells, -1)),
        b.reshape(weight, (*weight.shape[:2], taps, -1)),
        strides=(down, 1),
        pads=(rows, (lead, trail)),
    )


@rule("conv_transpose", quantized_only=True)
def spread_as_pointwise(b: Builder, op: Tensor) -> Tensor | None:
    """A transposed convolution without overlap becomes a 1x1 convolution and a pixel shuffle."""
    tiles = op.inputs[1].shape[1:3] == op.attrs["strides"] != (1, 1)
    return conv_transpose_as_conv.function(b, op) if tiles else None


@rule("average_pool", quantized_only=True)
def large_average_as_means(b: Builder, op: Tensor) -> Tensor | None:
    """A large average pool becomes means or a depthwise op, with a scale of its own."""
    (height, width), x = op.attrs["kernel"], op.inputs[0]
    if height * width < _LARGE_WINDOW:
        return None
    if op.attrs["strides"] != (height, width) or op.attrs["pads"] != NO_PADS:
        return average_as_depthwise.function(b, op)
    x = b.slice(x, {1: slice(op.shape[1] * height), 2: slice(op.shape[2] * width)})
    rows = b.reduce("mean", b.reshape(x, (1, -1, width, x.shape[3])), [2])
    bands = b.reshape(rows, (1, -1, height, op.shape[2] * op.shape[3]))
    return b.reshape(b.reduce("mean", bands, [2]), op.shape)


@rule("dense", quantized_only=True)
def wide_dense_as_conv(b: Builder, op: Tensor) -> Tensor | None:
    """In int16, a fully connected layer becomes a 1x1 convolution, which old runtimes get right."""
    # They accept a weight scale for each channel of an int16 FULLY_CONNECTED, and use only one.
    steps = op.inputs[1].steps
    return (
        None if steps is not None and steps.min() == steps.max() else dense_as_conv.function(b, op)
    )


@rule("conv", quantized_only=True)
def patches_as_rows(b: Builder, op: Tensor) -> Tensor | None:
    """A convolution over large patches becomes a 1x1 one, which Vela need not split by position."""
    return patches_as_channels.function(b, op) if max(op.attrs["strides"]) > _LARGE_STRIDE else None


@rule("max", quantized_only=True)
def row_peak_in_lanes(b: Builder, op: Tensor) -> Tensor | None:
    """The maximum along a long last axis is first taken for 16 lanes at once."""
    x, depth = op.inputs[0], op.inputs[0].shape[-1]
    if op.attrs["axes"] != (op.rank - 1,) or not 4 * _NPU_LANES <= depth <= 256 * _NPU_LANES:
        return None
    rows = b.reshape(x, (1, -1, 1, depth))
    whole = b.slice(rows, {3: slice(depth - depth % _NPU_LANES)})
    lanes = b.reduce("max", b.reshape(whole, (1, op.size, -1, _NPU_LANES)), [2])
    if depth % _NPU_LANES:
        lanes = b.maximum(lanes, b.slice(rows, {3: slice(-_NPU_LANES, None)}))
    return b.reshape(b.reduce("max", lanes, [3]), op.shape)
