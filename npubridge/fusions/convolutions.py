"""Convolutions and pools that take in their neighbours."""

import math

import numpy as np

from npubridge.ir.bounds import is_nonnegative
from npubridge.ir.builder import Builder
from npubridge.ir.matching import mixes_channels, private
from npubridge.ir.ops import SPECS
from npubridge.ir.ops.linear import groups
from npubridge.ir.ops.spatial import NO_PADS
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Tensor
from npubridge.ir.windowing import block_diagonal


def is_pointwise(op: Tensor) -> bool:
    """Whether a weighted op is one matrix applied to each position."""
    return op.op == "dense" or (
        op.op == "conv"
        and mixes_channels(op)
        and op.inputs[1].shape[1:3] == op.attrs["strides"] == (1, 1)
        and op.attrs["pads"] == NO_PADS
    )


@rule("conv", "dense")
def conv_pointwise(b: Builder, second: Tensor) -> Tensor | None:
    """A convolution and the 1x1 convolution after it become one, if that costs no more."""
    first = second.inputs[0]
    if not private(first, "conv", "dense", "conv_transpose") or not is_pointwise(second):
        return None
    x, weight, bias = first.inputs
    if any(each.steps is not None or each.is_shared for each in (weight, second.inputs[1])):
        return None
    first_macs, second_macs = (SPECS[op.op].macs(op) for op in (first, second))
    if first_macs * groups(first) * second.shape[-1] > (first_macs + second_macs) * first.shape[-1]:
        return None
    mix = second.inputs[1].value.reshape(second.shape[-1], -1)
    merged = np.tensordot(mix, block_diagonal(b, weight, groups(first)).value, 1)
    return b.like(
        first, x, b.constant(merged), b.constant(mix @ bias.value + second.inputs[2].value)
    )


@rule("conv", "max_pool")
def pad_into_window(b: Builder, op: Tensor) -> Tensor | None:
    """A pad becomes the padding of the convolution or max pool after it, where that is exact."""
    pad = op.inputs[0]
    if not private(pad, "pad") or pad.attrs["pads"][::3] != NO_PADS:
        return None
    x, value = pad.inputs[0], pad.attrs["value"]
    pads = tuple(
        (own[0] + added[0], own[1] + added[1])
        for own, added in zip(op.attrs["pads"], pad.attrs["pads"][1:3], strict=True)
    )
    if op.op == "conv":
        return b.like(op, x, pads=pads) if value == 0 else None
    never_wins = value == -math.inf or (value <= 0 and is_nonnegative(x))
    reaches_data = all(max(p) < k for p, k in zip(pads, op.attrs["kernel"], strict=True))
    return b.like(op, x, pads=pads) if never_wins and reaches_data else None
