"""Models that were quantized in PyTorch, in any of its ways. Their scales are kept.

One of torch's quantized tensors stands in the graph as its real values, rounded to its scale.
"""

from typing import Any

import numpy as np
import torch

from npubridge.frontend.readers.aten.memory import as_array
from npubridge.frontend.readers.aten.rules import (
    OWN_DOMAIN,
    Call,
    Ints,
    UnsupportedError,
    graph_type,
    rule,
)
from npubridge.frontend.readers.aten.writer import Writer
from npubridge.ir.tensor import QUANTIZED, Array

_aten = torch.ops.aten
_STORED = {torch.quint8: "uint8", torch.qint8: "int8"}
_WEIGHTED = ("linear", "conv1d", "conv2d", "conv3d")
_TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
# Ops that take a float op's arguments, and then the scale and zero point of their result.
_LIKE_FLOAT = (
    "add",
    "mul",
    "matmul",
    "hardswish",
    "sigmoid",
    "softmax",
    "layer_norm",
    "group_norm",
)


def _along(values: Any, axis: int, rank: int) -> Any:
    values = torch.as_tensor(values)
    return (
        values.reshape(-1, *[1] * (rank - 1 - axis % rank))
        if values.numel() > 1
        else values.reshape(())
    )


def _decoded(writer: Writer, whole: str, scale: Array, zero: Array) -> str:
    """Scales and zero points broadcast against the whole numbers."""
    return writer.node("TorchDequantize", [whole, scale, zero], domain=OWN_DOMAIN)[0]


def stored_weight(writer: Writer, x: Any) -> str:
    if x.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        parameters, axis = (x.q_scale(), x.q_zero_point()), 0
    else:
        parameters = x.q_per_channel_scales(), x.q_per_channel_zero_points()
        axis = x.q_per_channel_axis()
    if x.dtype not in _STORED:
        return writer.constant(as_array(x))
    scale, zero = (as_array(_along(each, axis, x.ndim)) for each in parameters)
    return _decoded(writer, writer.constant(as_array(x.int_repr())), scale, zero)


def _encoded(c: Call, x: Any, scale: Array, zero: Array, limits: Ints, dtype: str) -> str:
    def whole(real: Any) -> str:
        name = c.op("TorchQuantize", real, scale, zero, dtype=dtype, domain=OWN_DOMAIN)
        c.writer.inexact[name] = (
            "rounding"  # A value near the middle of a step may round either way.
        )
        return name

    if tuple(limits) == QUANTIZED[dtype]:
        return whole(x)
    # The limits lie on the grid. Rounding first lets the op that makes x have this very scale.
    low, high = (np.asarray((limit - zero.astype(int)) * scale, np.float32) for limit in limits)
    x = _decoded(c.writer, whole(x), scale, zero)
    return whole(c.op("Min", c.op("Max", x, low), high) if low.ndim else c.op("Clip", x, low, high))


def _rounded(c: Call, x: Any, scale: Any, zero: Any, limits: Ints) -> str:
    if not (c.is_constant(scale) and c.is_constant(zero)):
        return _unrounded(c, x)
    scale, zero = (c.recording.array(torch.as_tensor(each)).copy() for each in (scale, zero))
    fitting = (t for t, (low, high) in QUANTIZED.items() if low <= limits[0] <= limits[1] <= high)
    if (dtype := next(fitting, None)) is None or (zero % 1).any():
        raise UnsupportedError("TFLite needs at most 16 bits, and whole zero points.")
    return _decoded(c.writer, _encoded(c, x, scale, zero, limits, dtype), scale, zero)


def _unrounded(c: Call, x: Any) -> str:
    """A scale that is chosen at run time is left to the file's own precision."""
    name = c.op("Identity", x)
    c.writer.inexact[name] = "rounding"
    return name


def rounded_like(c: Call, name: str, x: Any) -> str:
    if x.dtype not in _STORED or x.qscheme() != torch.per_tensor_affine:
        return _unrounded(c, name)
    return _rounded(c, name, x.q_scale(), x.q_zero_point(), QUANTIZED[_STORED[x.dtype]])


def on_grid_of(c: Call, name: str, x: Any) -> str:
    """For a result that holds only values of x, and zeros. It needs no scale of its own."""
    source = c.writer.producers.get(c.named(x))
    if source is None or source.op_type != "TorchDequantize":
        return name
    whole, *parameters = map(str, source.inputs)
    if (encoder := c.writer.producers.get(whole)) is None or encoder.op_type != "TorchQuantize":
        return name
    whole = c.op(encoder.op_type, name, *parameters, domain=OWN_DOMAIN, **encoder.attributes)
    return c.op(source.op_type, whole, *parameters, domain=OWN_DOMAIN)


# Eager mode, before `convert`


@rule("fake_quantize_per_tensor_affine", folds=False)
@rule("_fake_quantize_learnable_per_tensor_affine", folds=False)
@rule("fake_quantize_per_tensor_affine_cachemask", folds=False)
@rule("quantized_decomposed::fake_quant_per_tensor", folds=False)
def fake_quantize(c: Call, x: Any, scale: Any, zero: Any, low: int, high: int, *_: Any) -> str:
    return fake_quantize_channels(c, x, scale, zero, 0, low, high)


@rule("fake_quantize_per_channel_affine", folds=False)
@rule("_fake_quantize_learnable_per_channel_affine", folds=False)
@rule("fake_quantize_per_channel_affine_cachemask", folds=False)
@rule("quantized_decomposed::fake_quant_per_channel", folds=False)
def fake_quantize_channels(
    c: Call, x: Any, scale: Any, zero: Any, axis: int, low: int, high: int, *_: Any
) -> str:
    zero = zero.round().clamp(low, high) if "learnable" in c.name else zero
    return _rounded(c, x, _along(scale, axis, x.ndim), _along(zero, axis, x.ndim), (low, high))


@rule("fused_moving_avg_obs_fake_quant", folds=False)
def observe_and_fake_quantize(c: Call, x: Any, observes: Any, rounds: Any, *settings: Any) -> Any:
    scale, zero, _, low, high, axis = settings[2:8]
    if observes.any():
        raise UnsupportedError(
            "Its observer still changes the scale. Call "
            "model.apply(torch.ao.quantization.disable_observer) before exporting."
        )
    return fake_quantize_channels(c, x, scale, zero, axis, low, high) if rounds.any() else x


# Eager mode, after `convert`. The recorder rounds each quantized result.


@rule("quantize_per_tensor", "quantize_per_channel")
def quantize(c: Call, x: Any, *_: Any) -> Any:
    return c.named(x)


@rule("dequantize", folds=False)
def dequantize(c: Call, x: Any) -> Any:
    return c.named(x)


@rule(*(f"quantized::{n}{form}" for n in _WEIGHTED for form in ("", "_relu", "_dynamic")))
@rule(*(f"quantized::{name}" for name in (*_TRANSPOSED, "linear_relu_dynamic")))
def packed_layer(c: Call, x: Any, packed: Any, *_: Any) -> Any:
    kind = c.name.removesuffix("_dynamic").removesuffix("_relu")
    weight, bias = getattr(torch.ops.quantized, f"{kind}_unpack")(packed)
    real = x.dequantize(), weight.dequantize(), bias
    if kind == "linear":
        result = _aten.linear(*real)
    else:
        rank = weight.ndim - 2  # A 1-D convolution is packed as a 2-D one.
        window = [each[-rank:] for each in (packed.stride(), packed.padding(), packed.dilation())]
        extra = packed.output_padding()[-rank:]
        result = _aten.convolution(*real, *window, kind in _TRANSPOSED, extra, packed.groups())
    result = result.relu() if "relu" in c.name else result
    return _unrounded(c, result) if "dynamic" in c.name else result


@rule(*(f"quantized::{name}" for name in (*_LIKE_FLOAT, "add_relu", "mul_relu")))
@rule("quantized::add_scalar", "quantized::mul_scalar")
def like_float(c: Call, *args: Any) -> Any:
    real = [x.dequantize() if isinstance(x, torch.Tensor) else x for x in args]
    name = c.name.removesuffix("_relu").removesuffix("_scalar")
    result = getattr(_aten, name)(*(real if len(args) == 2 else real[:-2]))
    return result.relu() if c.name.endswith("relu") else result


@rule("quantized::cat")
def join(c: Call, parts: Any, dim: int, *_: Any) -> Any:
    return torch.cat([part.dequantize() for part in parts], dim)


@rule("quantized::relu6")
def relu6(c: Call, x: Any, *_: Any) -> Any:
    return x.dequantize().clamp(0, 6)


@rule("quantized::leaky_relu")
def leaky_relu(c: Call, x: Any, slope: float, *_: Any) -> Any:
    return _aten.leaky_relu(x.dequantize(), slope)


@rule(*(f"quantized::batch_norm{n}{form}" for n in ("", "2d", "3d") for form in ("", "_relu")))
def batch_norm(c: Call, x: Any, *operands: Any) -> Any:
    result = _aten.batch_norm(x.dequantize(), *operands[:4], False, 0.0, operands[4], False)
    return result.relu() if c.name.endswith("relu") else result


# PT2E and torchao, whose whole numbers are plain tensors


def _spread(c: Call, x: Any, settings: Any) -> tuple[Any, Any, Any]:
    """The scale and zero point, shaped to broadcast against x, and the settings after them."""
    if "affine" in c.name:
        block, scale, zero, _, *rest = settings
    elif "group" in c.name:
        scale, zero, *rest = settings
        block = [1] * (x.ndim - 1) + [rest[3] if len(rest) > 3 else 128]
    elif "token" in c.name:
        scale, zero, *rest = settings
        block = [1] * (x.ndim - 1) + [x.shape[-1]]
    else:
        scale, zero, *rest = settings
        axis = rest.pop(0) if "channel" in c.name else 0
        return _along(scale, axis, x.ndim), _along(0 if zero is None else zero, axis, x.ndim), rest

    def by_element(values: Any) -> Any:
        values = values.reshape([n // size for n, size in zip(x.shape, block, strict=True)])
        for axis, size in enumerate(block):
            values = values.repeat_interleave(size, axis) if size < x.shape[axis] else values
        return values

    return by_element(scale), torch.tensor(0) if zero is None else by_element(zero), rest


_FORMS = ("per_tensor", "per_channel", "per_channel_group", "per_token")


@rule("torchao::quantize_affine", *(f"quantized_decomposed::quantize_{form}" for form in _FORMS))
def to_whole_numbers(c: Call, x: Any, *settings: Any) -> Any:
    dtype = graph_type(c.result.dtype).name
    if not all(map(c.is_constant, settings)) or dtype not in QUANTIZED:
        return c.op("RoundedAtRunTime", x, domain=OWN_DOMAIN)
    scale, zero, rest = _spread(c, x, settings)
    limits = [QUANTIZED[dtype][n] if n >= len(rest) or rest[n] is None else rest[n] for n in (0, 1)]
    return _encoded(c, x, c.recording.array(scale), c.recording.array(zero), limits, dtype)


@rule("torchao::dequantize_affine", folds=False)
@rule(*(f"quantized_decomposed::dequantize_{form}" for form in _FORMS), folds=False)
def from_whole_numbers(c: Call, x: Any, *settings: Any, **_: Any) -> Any:
    source = c.writer.producers.get(c.named(x))
    if source and source.op_type == "RoundedAtRunTime":
        return _unrounded(c, source.inputs[0])
    scale, zero, _rest = _spread(c, x, settings)
    if not all(map(c.is_constant, settings)) or x.is_floating_point():
        return (x.float() - zero) * scale
    return _decoded(c.writer, c.named(x), c.recording.array(scale), c.recording.array(zero))
