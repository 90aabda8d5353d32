"""Dynamically quantized ops, read back as the float ops that they stand for.

A dynamic quantizer writes `Cast(MatMulInteger(quantize(x), w)) * (x's scale * w's scale)`. Each of
these nodes is built with the values that it really has, so that any reader of it is right. Beside
that, the real tensor behind each integer one is remembered. Where the scales are multiplied back
in, the real product is used, and the integer ops are left unused.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from npubridge.converters.common import recurrent
from npubridge.converters.common.operands import one_of
from npubridge.converters.onnx import linear
from npubridge.converters.onnx.indexing import gather
from npubridge.converters.onnx.operands import onnx_op, onnxruntime_op
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Array, Tensor

Zero = Tensor | None


@dataclass(frozen=True)
class _Meaning:
    """An integer tensor, less `zero` and times all of `scales`, is `real` but for rounding."""

    real: Tensor
    scales: tuple[Tensor, ...] = ()
    zero: Zero = None


# A builder lasts for one translation.
_MEANINGS: WeakKeyDictionary[Builder, dict[Tensor, _Meaning]] = WeakKeyDictionary()


@onnx_op("DynamicQuantizeLinear")
def quantize(b: Builder, x: Tensor) -> list[Tensor]:
    low = b.minimum(b.reduce("min", x, range(x.rank), keepdims=False), 0)
    span = b.sub(b.maximum(b.reduce("max", x, range(x.rank), keepdims=False), 0), low)
    scale = b.where(b.binary("greater", span, 0), b.op("div", span, b.constant(255.0)), 1)
    offset = b.unary("round", b.div(b.mul(low, -1), scale))
    quantized = b.cast(b.clip(b.add(b.unary("round", b.div(x, scale)), offset), 0, 255), "uint8")
    zero = b.cast(offset, "uint8")
    if not x.is_constant:
        _MEANINGS.setdefault(b, {})[quantized] = _Meaning(x, (scale,), zero)
    return [quantized, scale, zero]


@onnx_op("MatMulInteger")
def matmul_integer(
    b: Builder, x: Tensor, y: Tensor, x_zero: Zero = None, y_zero: Zero = None
) -> Tensor:
    return _product(b, b.matmul, _centred(b, x, x_zero, -2), _centred(b, y, y_zero, -1))


@onnx_op("ConvInteger")
def conv_integer(
    b: Builder, x: Tensor, w: Tensor, x_zero: Zero = None, w_zero: Zero = None, **attributes: Any
) -> Tensor:
    def conv(image: Tensor, weight: Tensor) -> Tensor:
        return linear.conv(b, image, weight, **attributes)

    return _product(b, conv, _centred(b, x, x_zero, 1), _centred(b, w, w_zero, 0))


@onnxruntime_op("MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: Builder,
    x: Tensor,
    y: Tensor,
    x_scale: Tensor,
    y_scale: Tensor,
    x_zero: Zero = None,
    y_zero: Zero = None,
    bias: Tensor | None = None,
) -> Tensor:
    # The optimizer may give the two scales in either order.
    product = b.cast(matmul_integer(b, x, y, x_zero, y_zero), "float32")
    return b.add(multiply(b, product, b.mul(x_scale, y_scale)), bias or 0)


@onnxruntime_op("DynamicQuantizeMatMul")
def quantize_and_matmul(
    b: Builder, x: Tensor, w: Tensor, scale: Tensor, zero: Zero = None, bias: Tensor | None = None
) -> Tensor:
    return b.add(b.matmul(x, dequantized(b, w, scale, zero)), bias or 0)


@onnxruntime_op("DynamicQuantizeLSTM")
def lstm(
    b: Builder, x: Tensor, w: Tensor, r: Tensor, *operands: Any, **attributes: Any
) -> list[Tensor]:
    """The weights are transposed. Their scales and zero points follow the usual five operands."""

    def real(weight: Tensor, *parameters: Tensor) -> Tensor:
        scale, zero = (b.reshape(t, (weight.shape[0], 1, -1)) for t in parameters)
        return b.move_axis(dequantized(b, weight, scale, zero), 1, 2)

    w, r = real(w, *operands[5:7]), real(r, *operands[7:])
    return recurrent.lstm(b, x, w, r, *operands[:5], **attributes)


# `accuracy_level` only says how coarsely the runtime may quantize x.
@onnxruntime_op("MatMulNBits")
def matmul_low_bits(
    b: Builder,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Zero = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """Each of the N rows of weights has a scale and a zero point for each block of its K values."""
    one_of("bits", bits, (2, 4, 8))
    values, steps = _unpacked(packed, N, bits), scales.value.reshape(N, -1)
    require(0 < K <= values.shape[1] and block_size > 0, f"the weights do not hold {N} by {K}")
    blocks = np.arange(K) // block_size if groups is None else groups.value
    require(blocks.shape == (K,), f"it needs the number of a block for each of {K} values")
    if zeros is None:
        offsets = np.full(steps.shape, 2 ** (bits - 1), np.uint8)
    else:
        offsets = (
            _unpacked(zeros, N, bits) if zeros.dtype == "uint8" else zeros.value.reshape(N, -1)
        )
    weight = (values[:, :K].astype(np.float32) - offsets[:, blocks]) * steps[:, blocks]
    return b.add(b.matmul(x, weight.T), bias or 0)


@onnxruntime_op("GatherBlockQuantized")
def gather_low_bits(
    b: Builder,
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Zero = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """A table of uint8 packs its values, and its zero points, along the last axis."""
    one_of("bits", bits, (2, 4, 8))
    is_packed = table.dtype == "uint8"

    def whole(x: Tensor) -> Array:
        values = _unpacked(x, x.size, bits).reshape(*x.shape[:-1], -1) if is_packed else x.value
        return values.astype(np.float32)

    values = whole(table)
    extent = values.shape[quantize_axis]
    blocks = np.arange(extent) // (block_size or extent)
    if zeros is None:
        values -= 2 ** (bits - 1) * is_packed
    else:
        values -= whole(zeros)[..., : scales.shape[-1]].take(blocks, quantize_axis)
    values *= scales.value.take(blocks, quantize_axis)
    return gather(b, b.constant(values), indices, axis=gather_axis)


@onnx_op("Mul")
def multiply(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """x * y, which is the real tensor if it puts the scales back on an integer one."""
    for integers, factor in ((x, y), (y, x)):
        meaning = _meaning(b, integers.inputs[0]) if integers.op == "cast" else None
        if meaning and meaning.zero is None and integers.dtype == "float32":
            factors = _factors(factor, meaning.scales)
            if Counter(t for t in factors if not t.is_constant) == Counter(meaning.scales):
                fixed = [t for t in factors if t.is_constant]
                return b.expand(reduce(b.mul, fixed, meaning.real), factor.shape)
    return b.mul(x, y)


def dequantized(b: Builder, x: Tensor, scale: Tensor, zero: Zero) -> Tensor:
    """(x - zero) * scale, with no scale kept for the file. Lists run along the last axis."""
    meaning = _centred(b, x, zero, -1)
    if meaning.scales == (scale,):
        return meaning.real
    return b.mul(reduce(b.div, meaning.scales, meaning.real), scale)


def _meaning(b: Builder, x: Tensor) -> _Meaning | None:
    if x.op == "view" and (inner := _meaning(b, x.inputs[0])):
        return _Meaning(b.like(x, inner.real), inner.scales, inner.zero)
    return _MEANINGS.get(b, {}).get(x)


def _centred(b: Builder, x: Tensor, zero: Zero, axis: int) -> _Meaning:
    """x - zero in float. A list of zero points runs along the axis."""
    if (meaning := _meaning(b, x)) and meaning.zero is zero:
        return meaning
    if zero is None:
        return _Meaning(b.cast(x, "float32"))
    if zero.rank == 1:
        zero = b.reshape(zero, (-1, *[1] * (x.rank - 1 - axis % x.rank)))
    return _Meaning(b.sub(b.cast(x, "float32"), b.cast(zero, "float32")))


def _product(
    b: Builder, function: Callable[[Tensor, Tensor], Tensor], x: _Meaning, y: _Meaning
) -> Tensor:
    real, scales = function(x.real, y.real), x.scales + y.scales
    sums = b.cast(b.unary("round", reduce(b.div, scales, real)), "int32")
    if scales:
        _MEANINGS[b][sums] = _Meaning(real, scales)
    return sums


def _factors(x: Tensor, scales: tuple[Tensor, ...], depth: int = 4) -> list[Tensor]:
    """Tensors whose product is x, but for leading axes of extent 1."""
    if depth and x not in scales and (x.op == "mul" or (x.op == "view" and x.size == 1)):
        return [t for operand in x.inputs for t in _factors(operand, scales, depth - 1)]
    return [x]


def _unpacked(packed: Tensor, rows: int, bits: int) -> Array:
    """Each byte holds its first value in its lowest bits."""
    require(packed.dtype == "uint8", f"the packed values are {packed.dtype}, not uint8")
    fields = packed.value.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(fields & (2**bits - 1)).reshape(rows, -1)
