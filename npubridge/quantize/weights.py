"""Quantizing weights, biases and other constants."""

import numpy as np

from npubridge.ir.matching import by_input_channel
from npubridge.ir.tensor import QUANTIZED, Array, Interval, Quant, Tensor, constant
from npubridge.quantize.recipe import Recipe, Weights

# Half of what the bias type holds; the sum of products needs the rest.
_BIAS_LIMITS = {"int32": 2.0**30, "int64": 2.0**38}
_SMALLEST_SCALE = 1e-12
_LARGEST = 1e38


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
    x, weight, bias = op.inputs
    rows, offsets = weight.value, bias.value
    if x in recipe.factors:
        rows = rows * by_input_channel(op, 1 / recipe.factors[x])
    rows = rows.reshape(len(rows), -1)
    if op in recipe.factors:
        rows, offsets = rows * recipe.factors[op][:, None], offsets * recipe.factors[op]
    return rows, offsets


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


def weight_grid(op: Tensor, rows: Array, bias: Array, x: Quant, y: Quant) -> tuple[Array, int]:
    """Scales that fit the weights, hold the bias, and that the kernel can requantize from."""
    floor = np.maximum(np.abs(bias) / _BIAS_LIMITS[bias_type(x)], y.scale * 2.0**-30) / x.scale
    if (given := source_grid(op.inputs[1], x.dtype)) and (given[0] * 2 >= floor).all():
        return given
    if x.dtype == "uint8":
        whole = at_least(covering((float(rows.min()), float(rows.max())), "uint8"), floor.max())
        return np.array([whole.scale], np.float32), whole.zero
    peaks = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    return np.maximum(peaks / 127, floor).astype(np.float32), 0


def weight_limits(x: Quant) -> tuple[int, int]:
    return (0, 255) if x.dtype == "uint8" else (-127, 127)


def rounded(op: Tensor, recipe: Recipe, x: Quant, y: Quant) -> Weights:
    rows, bias = stored_weights(op, recipe)
    scales, zero = weight_grid(op, rows, bias, x, y)
    quantized = rows / scales[:, None]
    np.rint(quantized, out=quantized)
    if x.dtype == "uint8":
        return Weights(np.clip(quantized + zero, 0, 255).astype(np.uint8), scales, zero, bias)
    return Weights(quantized.astype(np.int8), scales, zero, bias)


def constants_of(weights: Weights, shape: tuple[int, ...], x: Quant) -> tuple[Tensor, Tensor]:
    """The weight and bias tensors of the file."""
    scales, dtype = weights.scales, bias_type(x)
    bias_scales = np.float32(x.scale) * scales
    limit = 2 * _BIAS_LIMITS[dtype] - 1
    quantized = np.clip(np.rint(weights.bias.astype(np.float64) / bias_scales), -limit, limit)
    weight_quant = Quant(weights.quantized.dtype.name, float(scales[0]), weights.zero)
    weight = constant(weights.quantized.reshape(shape), weight_quant)
    bias = constant(quantized.astype(dtype), Quant(dtype, float(bias_scales[0])))
    if len(scales) > 1:
        weight.channel_scales, bias.channel_scales = scales, bias_scales
    return weight, bias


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
