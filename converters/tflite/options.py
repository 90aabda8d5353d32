"""Registering TFLite converters, and the options that many operators share."""

import math
from functools import partial

from npubridge.converters.common import geometry
from npubridge.converters.common.operands import one_of
from npubridge.frontend.registry import register_converter
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder, PadList
from npubridge.ir.tensor import Tensor

tflite_op = partial(register_converter, framework="tflite", domain="")
_CLIPS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def activated(b: Builder, x: Tensor, activation: str) -> Tensor:
    one_of("activation", activation, ("NONE", *_CLIPS))
    if activation == "NONE":
        return x
    low, high = _CLIPS[activation]
    if x.dtype == "float32":
        return b.clip(x, low, high)
    return b.maximum(x if math.isinf(high) else b.minimum(x, high), low)


def window_pads(
    x: Tensor, padding: str, kernel: Ints, strides: Ints, dilations: Ints | None = None
) -> PadList | None:
    """For a channels-first x."""
    one_of("padding", padding, ("SAME", "VALID"))
    return geometry.same_pads(x, kernel, strides, dilations) if padding == "SAME" else None
