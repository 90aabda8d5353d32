"""Clips join the ops before them. This comes last, so that no other rule meets a fused clamp."""

import math

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.matching import constant_operand, per_channel, private
from npubridge.ir.ops import SPECS, Scales
from npubridge.ir.ops.spatial import NO_PADS
from npubridge.ir.ops.spec import ACTIVATIONS
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Array, Interval, Tensor


def _limits(clip: Tensor) -> Interval:
    return clip.attrs["low"], clip.attrs["high"]


def is_activation(clip: Tensor) -> bool:
    return _limits(clip) in ACTIVATIONS and clip.dtype == "float32"


def _fused(b: Builder, clip: Tensor) -> Tensor | None:
    producer = clip.inputs[0]
    if producer.op not in SPECS or not producer.has_one_reader or "clamp" in producer.attrs:
        return None
    spec = SPECS[producer.op]
    # Not into pools: some targets refuse that, and their scale is not their own.
    if not spec.takes_clamp or spec.scales is Scales.SAME or clip.dtype != "float32":
        return None
    fused = b.like(producer, *producer.inputs, clamp=_limits(clip))
    fused.scheme = producer.scheme or clip.scheme
    return fused


@rule("clip")
def fuse_activation(b: Builder, clip: Tensor) -> Tensor | None:
    """ReLU, ReLU6 and a clip to [-1, 1] become the activation of the op before them."""
    return _fused(b, clip) if _limits(clip) in ACTIVATIONS else None


@rule("clip", quantized_only=True)
def clip_into_range(b: Builder, clip: Tensor) -> Tensor | None:
    """Any other clip around zero is left to the integer range of the op before it."""
    low, high = _limits(clip)
    if (low, high) in ACTIVATIONS or not low <= 0 <= high or low == high:
        return None
    return _fused(b, clip) or _on_added_zero(b, clip)


@rule("clip", quantized_only=True)
def clip_as_add(b: Builder, clip: Tensor) -> Tensor | None:
    """An activation that has no op to join is fused into an ADD of zero."""
    return _on_added_zero(b, clip) if _limits(clip) in ACTIVATIONS else None


def _on_added_zero(b: Builder, clip: Tensor) -> Tensor | None:
    if clip.dtype != "float32":
        return None
    return b.op("add", clip.inputs[0], b.constant(np.zeros((1,) * clip.rank)), clamp=_limits(clip))


@rule("clip")
def clip_as_extremes(b: Builder, clip: Tensor) -> Tensor | None:
    """A clip that TFLite has no activation for becomes MAXIMUM and MINIMUM."""
    if is_activation(clip):
        return None
    x = clip.inputs[0]
    for name, limit in zip(("maximum", "minimum"), _limits(clip), strict=True):
        if math.isfinite(limit):
            x = b.op(name, x, b.constant(np.full((1,) * x.rank, limit), x.dtype))
    return x


def channel_affine(
    b: Builder, x: Tensor, factors: Array, addends: Array, **attrs: object
) -> Tensor:
    """x * factors + addends on an NHWC tensor as one op, which rounds once and keeps both exact."""
    weight, bias = (np.broadcast_to(values, x.shape[-1:]) for values in (factors, addends))
    window = {"strides": (1, 1), "dilations": (1, 1), "pads": NO_PADS}
    return b.op(
        "conv", x, b.constant(weight.reshape(-1, 1, 1, 1)), b.constant(bias), **window, **attrs
    )


@rule("add", quantized_only=True)
def affine_as_depthwise(b: Builder, op: Tensor) -> Tensor | None:
    """A per-channel factor and addend that no weights took become one 1x1 depthwise op."""
    product, addends = op.inputs[0], per_channel(constant_operand(op, "add"))
    factors = per_channel(constant_operand(product, "mul")) if private(product, "mul") else None
    if addends is None or factors is None or max(addends.size, factors.size) == 1:
        return None
    x = product.inputs[0]
    image = x if x.rank == 4 else b.reshape(x, (1, 1, -1, x.shape[-1]))
    return b.reshape(channel_affine(b, image, factors, addends), op.shape)
