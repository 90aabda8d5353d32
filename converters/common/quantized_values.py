"""Tensors of quantized values, as quantized models pass them between ops.

They are built as what they are, integers computed from a real tensor that has the source's scale,
so whatever reads them is exact. Decoding then looks through the ops that only moved them, and
where it finds that real tensor, the integers are left unused.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.ops import is_move
from npubridge.ir.tensor import QUANTIZED, Array, Quant, Tensor

# Besides the pure movers, these commute with any rising affine map of their values.
_COMMUTING = ("gather", "max", "min", "maximum", "minimum", "max_pool", "resize")


def encode(b: Builder, real: Tensor, scale: Array, zero: Array, dtype: str) -> Tensor:
    """Only a constant may have several scales, which broadcast against it."""
    scaled = b.pin(real, scale, zero, dtype)
    if scaled.is_constant:
        return b.constant(np.rint(scaled.value / scale) + zero, dtype)
    quant: Quant = scaled.attrs["quant"]
    # Every step has a fixed scale, so that none needs calibration or loses a value.
    steps = b.pin(b.mul(scaled, 1 / quant.scale), 1, quant.zero, dtype)
    return _as_integers(b, b.add(steps, quant.zero), dtype)


def decode(b: Builder, quantized: Tensor, scale: Array, zero: Array, dtype: str = "") -> Tensor:
    """(quantized - zero) * scale, which keeps that scale where TFLite has the type."""
    dtype = dtype or quantized.dtype
    if quantized.is_constant:
        real = b.constant((quantized.value.astype(np.float32) - zero.astype(np.float32)) * scale)
        stored = "int8" if dtype in ("int2", "uint2", "int4", "uint4") else dtype
        if stored not in QUANTIZED or (scale < 0).any():
            return real
        # Some tools give a channel of zeros the scale zero.
        return b.pin(real, np.where(scale == 0, 1, scale), zero, stored)
    if dtype not in QUANTIZED:
        return b.mul(b.sub(b.cast(quantized, "float32"), zero), scale)
    # This checks the scale, and refuses several.
    quant: Quant = b.pin(b.cast(quantized, "float32"), scale, zero, dtype).attrs["quant"]
    if (found := _behind(b, quantized, quant)) is None:
        steps = b.pin(b.sub(_as_reals(b, quantized), quant.zero), 1, quant.zero, dtype)
        found = b.mul(steps, quant.scale)
    return b.pin(found, quant.scale, quant.zero, dtype)


def through_float(b: Builder, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of floats. If x is quantized, so does the result."""
    if x.dtype not in QUANTIZED:
        return function(x)
    return _as_integers(b, function(_as_reals(b, x)), x.dtype)


def _as_reals(b: Builder, quantized: Tensor) -> Tensor:
    return b.pin(b.cast(quantized, "float32"), 1, 0, quantized.dtype)


def _as_integers(b: Builder, x: Tensor, dtype: str) -> Tensor:
    return b.cast(b.unary("round", b.pin(x, 1, 0, dtype)), dtype)


def _behind(b: Builder, quantized: Tensor, quant: Quant) -> Tensor | None:
    """The real tensor that the integers stand for, if they were encoded with this very scale."""
    whole = Quant(quant.dtype, 1.0)

    def is_whole(x: Tensor) -> bool:
        return x.op == "pin" and x.attrs["quant"] == whole

    @cache
    def real(x: Tensor) -> Tensor | None:
        if x.is_constant:
            return decode(
                b, x, np.array(quant.scale, np.float32), np.array(quant.zero), quant.dtype
            )
        if x.op == "cast" and (x.dtype, x.inputs[0].dtype) == ("float32", quant.dtype):
            return real(x.inputs[0])
        if x.op == "cast" and x.dtype == quant.dtype and x.inputs[0].op == "round":
            rounded = x.inputs[0].inputs[0]
            return real(rounded) if is_whole(rounded) else None
        if is_whole(x):
            found = _encoded_from(x, quant) or real(x.inputs[0])
            return found and b.pin(found, quant.scale, quant.zero, quant.dtype)
        if not (is_move(x) or x.op in _COMMUTING):
            return None
        operands = []
        for operand in x.inputs[: 1 if x.op == "gather" else None]:
            if (found := real(operand)) is None:
                return None
            operands.append(found)
        if x.op == "pad":
            return b.like(x, *operands, value=(x.attrs["value"] - quant.zero) * quant.scale)
        return b.like(x, *operands)

    return real(quantized)


def _encoded_from(x: Tensor, quant: Quant) -> Tensor | None:
    """The real tensor from which `encode` computed these whole numbers."""
    for op, operand, neutral, before in (
        ("add", quant.zero, 0, Quant(quant.dtype, 1.0, quant.zero)),
        ("mul", np.float32(1 / quant.scale), 1, quant),
    ):
        if operand != neutral:
            step = x.inputs[0]
            if step.op != op or not np.all(step.inputs[1].data == operand):
                return None
            x = step.inputs[0]
        if x.op != "pin" or x.attrs["quant"] != before:
            return None
    return x
