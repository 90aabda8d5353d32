"""What every target needs: forms for the ops and paddings that TFLite lacks."""

import math
from functools import reduce
from itertools import pairwise

import numpy as np

from npubridge.ir.bounds import is_nonnegative
from npubridge.ir.builder import Builder
from npubridge.ir.ops import SPECS
from npubridge.ir.ops.movement import Pads
from npubridge.ir.ops.spatial import NO_PADS, same_pads, spans, windows
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Shape, Tensor
from npubridge.lowering.activations import erf_tail, fitted, gated, polynomial

_MAX_RUNS = 8
# Rates and sizes, fitted for the least largest error. The smallest terms are added first.
_ATAN_CURVES = ((0.014, 0.0496), (0.0964, 0.2164), (0.375, 0.6004), (1.0575, 0.7019))


@rule("swish")
def decompose_swish(b: Builder, op: Tensor) -> Tensor:
    """Swish becomes x * sigmoid(x)."""
    return gated(b, op.inputs[0], b.unary("sigmoid", op.inputs[0]), SPECS["swish"].responds[0])


@rule("hard_sigmoid")
def decompose_hard_sigmoid(b: Builder, op: Tensor) -> Tensor:
    """Hard-sigmoid becomes an affine, which weights before it absorb, and a clip."""
    return b.clip(b.add(b.mul(op.inputs[0], op.attrs["slope"]), op.attrs["offset"]), 0.0, 1.0)


@rule("erf", approximate=True, quantized_only=True)
def erf_as_tanh(b: Builder, op: Tensor) -> Tensor:
    """Erf becomes tanh of a cubic, within 0.0005."""
    x = b.clip(op.inputs[0], -3.0, 3.0)
    return b.unary("tanh", b.mul(x, b.add(b.mul(b.mul(x, x), 0.1028), 1.1284)))


@rule("erf")
def decompose_erf(b: Builder, op: Tensor) -> Tensor:
    """Erf becomes a series that is as exact as float32."""
    x = op.inputs[0]
    tail = erf_tail(b, x, b.unary("abs", x), 1.0)
    return b.mul(b.sub(1.0, tail), b.unary("sign", x))


@rule("atan", approximate=True, quantized_only=True)
def atan_as_tanh(b: Builder, op: Tensor) -> Tensor:
    """The arc tangent becomes a sum of four tanh curves, within 0.003."""
    terms = (b.mul(b.unary("tanh", b.mul(op.inputs[0], rate)), size) for rate, size in _ATAN_CURVES)
    return reduce(b.add, terms)


@rule("atan")
def decompose_atan(b: Builder, op: Tensor) -> Tensor:
    """The arc tangent becomes a series in the half angle's tangent, as exact as float32."""
    x = b.clip(op.inputs[0], -1e8, 1e8)  # its square must not overflow
    half = b.div(x, b.add(b.unary("sqrt", b.add(b.mul(x, x), 1.0)), 1.0))
    series = fitted(lambda square: 2 * np.arctan(square**0.5) / square**0.5, (0, 1), 8)
    return b.mul(half, polynomial(b, b.mul(half, half), series))


@rule("floor_div")
def wide_floor_div(b: Builder, op: Tensor) -> Tensor | None:
    """An int64 division, which has no kernel, becomes float estimates that are corrected."""
    if op.dtype != "int64":
        return None
    x, divisor = op.inputs
    rest, quotient = b.sub(x, b.binary("floor_mod", x, divisor)), b.constant(0, "int64")
    # Each estimate settles 22 more bits, and the last is either right or one too low.
    for _ in range(3):
        estimate = b.binary("floor_div", b.cast(rest, "float32"), b.cast(divisor, "float32"))
        part = b.cast(estimate, "int64")
        rest, quotient = b.sub(rest, b.mul(part, divisor)), b.add(quotient, part)
    return b.add(quotient, b.cast(b.binary("not_equal", rest, 0), "int64"))


@rule("floor_div")
def narrow_floor_div(b: Builder, op: Tensor) -> Tensor | None:
    """Where the file holds int32 in place of int64 anyway, an int64 division is done in int32."""
    if op.dtype != "int64":
        return None
    return b.cast(b.binary("floor_div", *(b.cast(x, "int32") for x in op.inputs)), "int64")


@rule("div", quantized_only=True)
def div_as_rsqrt(b: Builder, op: Tensor) -> Tensor | None:
    """Dividing by a tensor that is never negative becomes multiplying twice by its RSQRT."""
    x, divisor = op.inputs
    if not is_nonnegative(divisor):
        return None
    root = b.unary("rsqrt", divisor)
    # The square of the root would span the divisor's whole range in one tensor.
    return b.mul(b.mul(x, root), root)


@rule("sqrt", quantized_only=True)
def sqrt_as_rsqrt(b: Builder, op: Tensor) -> Tensor:
    """A square root becomes x * RSQRT(x)."""
    return b.mul(op.inputs[0], b.unary("rsqrt", b.add(op.inputs[0], 1e-30)))


@rule("roll")
def decompose_roll(b: Builder, op: Tensor) -> Tensor:
    """A roll becomes two slices and a concat for each axis."""
    x = op.inputs[0]
    for axis, shift in enumerate(op.attrs["shifts"]):
        if shift:
            x = b.concat(b.split(x, [x.shape[axis] - shift, shift], axis)[::-1], axis)
    return x


@rule("tile")
def decompose_tile(b: Builder, op: Tensor) -> Tensor:
    """A tile becomes concats that double their input."""
    x = op.inputs[0]
    for axis, count in enumerate(op.attrs["repeats"]):
        powers = [x]
        while 2 ** len(powers) <= count:
            powers.append(b.concat([powers[-1]] * 2, axis))
        x = b.concat([part for bit, part in enumerate(powers) if count >> bit & 1], axis)
    return x


@rule("take")
def take_as_slices(b: Builder, op: Tensor) -> Tensor | None:
    """A gather of a few runs of neighbours becomes slices and a concat."""
    return joined_runs(b, op.inputs[0], op.attrs["indices"], op.attrs["axis"], _MAX_RUNS)


def joined_runs(b: Builder, x: Tensor, indices: Shape, axis: int, limit: int) -> Tensor | None:
    """The gather as slices and a concat, if it needs no more slices than the limit."""
    breaks = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1), len(indices)]
    if len(breaks) - 1 > limit:
        return None
    return b.concat(
        [b.take(x, indices[start:stop], axis) for start, stop in pairwise(breaks)], axis
    )


@rule("arg_max", "arg_min")
def drop_reduced_axis(b: Builder, op: Tensor) -> Tensor | None:
    """ARG_MAX and ARG_MIN drop their axis, so a reshape restores it."""
    return b.reshape(b.like(op, keep=False), op.shape) if op.attrs["keep"] else None


def odd_pads(op: Tensor) -> Pads | None:
    """The pads of a convolution or pool, if they are neither none nor what SAME gives."""
    pads: Pads = op.attrs["pads"]
    kernel = op.attrs.get("kernel") or spans(op.inputs[1].shape[1:3], op.attrs["dilations"])
    same = same_pads(op.inputs[0].shape[1:3], kernel, op.attrs["strides"])
    return None if pads in (NO_PADS, same) else pads


@rule("conv", "max_pool", "average_pool")
def explicit_padding(b: Builder, op: Tensor) -> Tensor | None:
    """Padding other than SAME becomes a PAD op: with zeros, or with the lowest value."""
    if (pads := odd_pads(op)) is None:
        return None
    x = op.inputs[0]
    kernel = op.attrs.get("kernel") or spans(op.inputs[1].shape[1:3], op.attrs["dilations"])
    # Padding at the end that no window reaches is not needed.
    reached = tuple(
        (before, max(0, (count - 1) * stride + k - before - extent))
        for (before, _), count, stride, k, extent in zip(
            pads, op.shape[1:3], op.attrs["strides"], kernel, x.shape[1:3], strict=True
        )
    )
    if reached != pads:
        return b.like(op, x, pads=reached)
    return padded_outside(b, op)


def padded_outside(b: Builder, op: Tensor) -> Tensor:
    """The convolution or pool without padding of its own, behind a PAD op."""
    x, pads = op.inputs[0], ((0, 0), *op.attrs["pads"], (0, 0))
    if op.op == "max_pool" and not is_nonnegative(x):
        return b.like(op, b.op("pad", x, pads=pads, value=-math.inf, for_pool=True), pads=NO_PADS)
    result = b.like(op, b.pad(x, pads), pads=NO_PADS)
    if op.op != "average_pool":
        return result
    ones = np.ones((1, *x.shape[1:3], 1), np.float32)
    shares = windows(ones, op.attrs["kernel"], op.attrs["strides"], op.attrs["pads"]).mean((3, 4))
    return b.div(result, shares)


RULES = (
    decompose_swish,
    decompose_hard_sigmoid,
    erf_as_tanh,
    decompose_erf,
    atan_as_tanh,
    decompose_atan,
    div_as_rsqrt,
    sqrt_as_rsqrt,
    decompose_roll,
    decompose_tile,
    take_as_slices,
    explicit_padding,
)
