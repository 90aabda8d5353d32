"""Quantizing weights, biases and other constants."""

from dataclasses import replace

import numpy as np

from npubridge.ir.matching import by_input_channel
from npubridge.ir.ops.spatial import windows
from npubridge.ir.tensor import QUANTIZED, Array, Interval, Quant, Tensor, constant
from npubridge.quantize.recipe import Format, Recipe, Weights

# Half of what int32 holds; the sum of products needs the rest. NPUs narrow an int64 bias too.
_BIAS_LIMIT = 2.0**30
_SMALLEST_SCALE = 1e-12
_LARGEST = 1e38
_SMALLEST_BLOCK_SCALE = 2.0**-14  # of float16
_SHARES = np.array([1.0, 0.9, 0.8, 0.7, 0.6, 0.5], np.float32)


def covering(interval: Interval, dtype: str, symmetric: bool = False) -> Quant:
    """The finest scale whose type spans the interval and zero."""
    low, high = max(min(interval[0], 0.0), -_LARGEST), min(max(interval[1], 0.0), _LARGEST)
    first, last = QUANTIZED[dtype]
    if high - low < _SMALLEST_SCALE:
        high = 1e-6
    if symmetric or dtype == "int16":
        zero = (first + last + 1) // 2
        return Quant(dtype, float(np.float32(max(-low, high) / (last - zero))), zero)
    scale = float(np.float32((high - low) / (last - first)))
    return Quant(dtype, scale, first + round(-low / scale))


def at_least(quant: Quant, scale: float) -> Quant:
    """A scale no finer than the given one, over a range that holds the old."""
    return (
        quant if quant.scale >= scale else Quant(quant.dtype, float(np.float32(scale)), quant.zero)
    )


def stored_weights(op: Tensor, recipe: Recipe) -> tuple[Array, Array]:
    """The real weights as [out, rest] and the bias, between equalized tensors."""
    x, rows = op.inputs[0], op.inputs[1].value
    if x in recipe.factors:
        rows = rows * by_input_channel(op, 1 / recipe.factors[x])
    rows = rows.reshape(len(rows), -1)
    rows = rows * recipe.factors[op][:, None] if op in recipe.factors else rows
    return rows, stored_bias(op, recipe)


def stored_bias(op: Tensor, recipe: Recipe) -> Array:
    return np.asarray(op.inputs[2].value * recipe.factors.get(op, np.float32(1)))


def source_grid(weight: Tensor, dtype: str) -> tuple[Array, int] | None:
    """The scales and zero point that keep the source's quantized values in this type, if any."""
    if weight.steps is None:
        return None
    steps = np.broadcast_to(weight.steps, weight.shape).reshape(weight.shape[0], -1)
    # Zeros that a rewrite put between the weights have no step.
    scales = steps.max(axis=1)
    if not ((steps == scales[:, None]) | (steps == 0)).all() or not scales.all():
        return None
    quantized = np.rint(weight.value.reshape(steps.shape) / scales[:, None])
    low, high, is_uniform = int(quantized.min()), int(quantized.max()), (scales == scales[0]).all()
    scales = scales[:1] if is_uniform else scales
    if low >= -128 and high <= 127 and (dtype != "uint8" or is_uniform):
        return scales, 128 if dtype == "uint8" else 0
    if dtype == "uint8" and is_uniform and max(high, 0) - min(low, 0) <= 255:
        return scales, -min(low, 0)
    return None


def bias_type(x: Quant) -> str:
    return "int64" if x.dtype == "int16" else "int32"


def _smallest_scales(bias: Array, x: Quant, y: Quant) -> Array:
    by_bias = np.abs(bias) / _BIAS_LIMIT
    return np.asarray(np.maximum(by_bias, y.scale * 2.0**-30) / x.scale)


def weight_grid(
    op: Tensor, recipe: Recipe, rows: Array, bias: Array, x: Quant, y: Quant
) -> tuple[Array, int]:
    """Scales that fit the weights, hold the bias, and that the kernel can requantize from."""
    floor = _smallest_scales(bias, x, y)
    if (given := source_grid(op.inputs[1], x.dtype)) and (given[0] * 2 >= floor).all():
        return given
    if x.dtype == "uint8":
        whole = at_least(covering((float(rows.min()), float(rows.max())), "uint8"), floor.max())
        return np.array([whole.scale], np.float32), whole.zero
    scales = symmetric_scales(rows, recipe.formats.get(op, Format()))
    return np.maximum(scales, floor).astype(np.float32), 0


def symmetric_scales(rows: Array, stored: Format) -> Array:
    """For each row, or each block of one. With 4 bits, it pays to clip the largest weights."""
    blocks = rows.reshape(len(rows), -1, stored.block or rows.shape[1])
    scales = np.maximum(blocks.max(axis=2), -blocks.min(axis=2)) / np.float32(stored.limits[1])
    scales = np.maximum(scales, _SMALLEST_BLOCK_SCALE if stored.block else _SMALLEST_SCALE)
    if stored.bits < 8:
        options = [scales * share for share in _SHARES]
        errors = [_block_errors(blocks, each[..., None], stored) for each in options]
        scales = np.choose(np.argmin(errors, axis=0), options)
    if not stored.block:
        return np.asarray(scales[:, 0], np.float32)
    # The file holds these as float16, and XNNPACK then as bfloat16.
    bits = np.maximum(scales, _SMALLEST_BLOCK_SCALE).astype(np.float32).view(np.uint32)
    return np.asarray((bits + 0x8000) & 0xFFFF0000, np.uint32).view(np.float32)


def _block_errors(blocks: Array, scales: Array, stored: Format) -> Array:
    errors = np.clip(np.rint(blocks / scales), *stored.limits) * scales - blocks
    return np.asarray(np.einsum("rbc,rbc->rb", errors, errors))


def nearest(rows: Array, scales: Array, zero: int, bias: Array, limits: tuple[int, int]) -> Weights:
    steps = scales.reshape(len(scales), -1, 1)
    quantized = rows.reshape(len(rows), steps.shape[1], -1) / steps
    quantized = np.rint(quantized, out=quantized).reshape(rows.shape)
    quantized += zero
    quantized.clip(*limits, out=quantized)
    return Weights(quantized.astype(np.uint8 if limits[1] > 127 else np.int8), scales, zero, bias)


def weight_limits(op: Tensor, recipe: Recipe, x: Quant) -> tuple[int, int]:
    if x.dtype == "uint8":
        return QUANTIZED["uint8"]
    return (
        QUANTIZED["int8"]
        if op.inputs[1].steps is not None
        else recipe.formats.get(op, Format()).limits
    )


def rounded(op: Tensor, recipe: Recipe, x: Quant, y: Quant) -> Weights:
    """To the nearest step, with the mean error that this causes taken off the bias."""
    factors = [recipe.factors.get(each, np.ones(1, np.float32)) for each in (op.inputs[0], op)]

    def compute() -> Weights:
        rows, bias = stored_weights(op, recipe)
        scales, zero = weight_grid(op, recipe, rows, bias, x, y)
        found = nearest(rows, scales, zero, bias, weight_limits(op, recipe, x))
        if op.inputs[0] not in recipe.means or op.op == "conv_transpose":
            return found
        means = _mean_inputs(op, recipe.means[op.inputs[0]] * factors[0])
        exact, steps = (np.einsum("oi,oi->o", each, means) for each in (rows, found.quantized))
        shift = exact - (steps - zero * means.sum(axis=1)) * scales
        return replace(found, bias=bias + np.nan_to_num(shift, posinf=0, neginf=0))

    key = x.dtype, recipe.formats.get(op), *(each.tobytes() for each in factors)
    found = recipe.remembered(op, key, compute)
    floor = _smallest_scales(found.bias, x, y)
    return found if (found.scales > 2 * floor).all() else compute()


def _mean_inputs(op: Tensor, means: Array) -> Array:
    """[out, rest]: the mean of what each weight multiplies."""
    weight, by_weight = op.inputs[1], by_input_channel(op, means)
    if op.op == "conv" and np.any(op.attrs["pads"]):
        ones = np.ones((1, *op.inputs[0].shape[1:3], 1), np.float32)
        geometry = (op.attrs[key] for key in ("strides", "pads", "dilations"))
        by_weight = by_weight * windows(ones, weight.shape[1:3], *geometry).mean((0, 1, 2))
    flat = np.broadcast_to(by_weight, (len(by_weight), *weight.shape[1:])).reshape(
        len(by_weight), -1
    )
    return np.broadcast_to(flat, (weight.shape[0], flat.shape[1]))


def table_as_weights(table: Tensor, dtype: str) -> Weights:
    """The rows of a table, rounded as those of a layer in this type are."""
    rows = table.value
    if dtype != "uint8":
        return nearest(rows, symmetric_scales(rows, Format()), 0, np.zeros(0), Format().limits)
    whole = covering((float(rows.min()), float(rows.max())), dtype)
    scales = np.array([whole.scale], np.float32)
    return nearest(rows, scales, whole.zero, np.zeros(0), QUANTIZED[dtype])


def weight_tensor(weights: Weights, shape: tuple[int, ...], stored: Format) -> Tensor:
    dtype = "int4" if stored.packed else weights.quantized.dtype.name
    tensor = constant(
        weights.quantized.reshape(shape), Quant(dtype, float(weights.scales.flat[0]), weights.zero)
    )
    tensor.dtype = dtype
    if weights.scales.size > 1:
        tensor.channel_scales = weights.scales
    return tensor


def constants_of(
    weights: Weights, shape: tuple[int, ...], x: Quant, stored: Format
) -> tuple[Tensor, Tensor]:
    """The weight and bias tensors of the file."""
    scales, dtype = weights.scales, bias_type(x)
    bias_scales = np.float32(x.scale) * scales
    limit = 2 * _BIAS_LIMIT - 1
    quantized = np.clip(np.rint(weights.bias.astype(np.float64) / bias_scales), -limit, limit)
    bias = constant(quantized.astype(dtype), Quant(dtype, float(bias_scales[0])))
    if len(scales) > 1:
        bias.channel_scales = bias_scales
    return weight_tensor(weights, shape, stored), bias


def constant_quant(tensor: Tensor, values: Array, dtype: str, symmetric: bool = False) -> Quant:
    """The scale of a constant operand: the source's if it gave one, or else its own range."""
    interval = float(values.min()), float(values.max())
    if tensor.steps is not None and dtype != "int16" and (step := float(tensor.steps.max())):
        low, high = (round(end / step) for end in interval)
        if float(tensor.steps.min()) == step and low >= -128 and high <= 127:
            return Quant("int8", step).as_type(dtype)
        if (
            float(tensor.steps.min()) == step
            and max(high, 0) - min(low, 0) <= 255
            and not symmetric
        ):
            return Quant("uint8", step, -min(low, 0)).as_type(dtype)
    return covering(interval, dtype, symmetric)
