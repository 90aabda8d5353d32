"""Quantized ops: each is its float op between tensors that keep the source's scales."""

from typing import Any

import numpy as np

from npubridge.converters.common import quantized_values
from npubridge.converters.onnx import activations, dynamic, linear, pooling
from npubridge.converters.onnx.operands import onnx_op, onnxruntime_op
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.frontend.readers.onnx_tensors import element_type
from npubridge.ir.arranger import positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import QUANTIZED, Array, Tensor

Zero = Tensor | None


# `saturate` only concerns 8-bit floats; `precision` is that of the division, here float32.
@onnx_op("QuantizeLinear")
@onnxruntime_op("QuantizeLinear")
def quantize(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Zero = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = element_type(output_dtype).name if output_dtype else zero.dtype if zero else "uint8"
    if dtype not in QUANTIZED:
        kind = "a small float type" if "float" in dtype else dtype
        raise ConversionError(
            f"it quantizes to {kind}, which TFLite lacks. Quantize to one of {list(QUANTIZED)}."
        )
    scales, zeros = _parameters(x, scale, zero, axis, block_size)
    return quantized_values.encode(b, b.cast(x, "float32"), scales, zeros, dtype)


@onnx_op("DequantizeLinear")
@onnxruntime_op("DequantizeLinear")
def dequantize(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Zero = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    if not scale.is_constant and scale.size == 1:
        return dynamic.dequantized(b, x, scale, zero)
    real = quantized_values.decode(b, x, *_parameters(x, scale, zero, axis, block_size))
    # TFLite has no scales by block, so such weights count as plain floats.
    return b.constant(real.value) if block_size and real.is_constant else real


@onnx_op("QLinearConv")
def conv(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Zero,
    scale: Tensor,
    zero: Zero,
    bias: Tensor | None = None,
    **conv_attributes: Any,
) -> Tensor:
    real, weight = dequantize(b, x, x_scale, x_zero), dequantize(b, w, w_scale, w_zero, axis=0)
    bias = bias and dequantize(b, bias, b.mul(x_scale, w_scale), axis=0)
    return _requantized(b, linear.conv(b, real, weight, bias, **conv_attributes), scale, zero, x)


@onnx_op("QLinearMatMul")
@onnxruntime_op("QLinearAdd", "QLinearMul")
def binary(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    y: Tensor,
    y_scale: Tensor,
    y_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
    *,
    node: Node,
) -> Tensor:
    combine = {"QLinearMatMul": b.matmul, "QLinearAdd": b.add, "QLinearMul": b.mul}[node.op_type]
    rows = dequantize(b, x, x_scale, x_zero, axis=-2)
    columns = dequantize(b, y, y_scale, y_zero, axis=-1)
    return _requantized(b, combine(rows, columns), scale, zero, x)


@onnxruntime_op("QGemm")
def gemm(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Zero = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Zero = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    real = dequantize(b, x, x_scale, x_zero)
    weight = dequantize(b, w, w_scale, w_zero, axis=0 if transB else 1)
    bias = bias and b.mul(b.cast(bias, "float32"), b.mul(x_scale, w_scale))
    result = linear.gemm(
        b, real, weight, bias, alpha=alpha, beta=alpha, transA=transA, transB=transB
    )
    return result if scale is None else _requantized(b, result, scale, zero, x)


@onnxruntime_op("QLinearConcat")
def concat(b: Builder, scale: Tensor, zero: Zero, *triples: Tensor, axis: int) -> Tensor:
    parts = [dequantize(b, *triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _requantized(b, b.concat(parts, axis), scale, zero, triples[0])


@onnxruntime_op("QLinearWhere")
def where(b: Builder, condition: Tensor, *operands: Tensor) -> Tensor:
    """The operands are two values with their scales and zero points, then the result's two."""
    chosen, otherwise = dequantize(b, *operands[:3]), dequantize(b, *operands[3:6])
    scale, zero = operands[6:]
    return quantize(b, b.where(condition, chosen, otherwise), scale, zero)


@onnxruntime_op("QLinearSigmoid", "QLinearLeakyRelu")
def activation(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
    *,
    alpha: float = 0.01,
    node: Node,
) -> Tensor:
    real = dequantize(b, x, x_scale, x_zero)
    result = b.unary("sigmoid", real) if node.op_type == "QLinearSigmoid" else b.prelu(real, alpha)
    return _requantized(b, result, scale, zero, x)


@onnxruntime_op("QLinearSoftmax")
def softmax(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
    *,
    opset: int,
    axis: int | None = None,
) -> Tensor:
    real, float_node = dequantize(b, x, x_scale, x_zero), Node("Softmax", (), (), opset=opset)
    return _requantized(b, activations.softmax(b, real, axis=axis, node=float_node), scale, zero, x)


@onnxruntime_op("QLinearAveragePool", "QLinearGlobalAveragePool")
def average_pool(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Zero,
    scale: Tensor,
    zero: Zero = None,
    *,
    channels_last: int = 0,
    node: Node,
    **pool_attributes: Any,
) -> Tensor:
    channels = -1 if channels_last else 1
    real = b.move_axis(dequantize(b, x, x_scale, x_zero), channels, 1)
    if node.op_type == "QLinearAveragePool":
        pooled = pooling.average_pool(b, real, **pool_attributes)
    else:
        pooled = pooling.global_average_pool(b, real, **pool_attributes)
    return _requantized(b, b.move_axis(pooled, 1, channels), scale, zero, x)


def _requantized(b: Builder, real: Tensor, scale: Tensor, zero: Zero, like: Tensor) -> Tensor:
    return quantize(b, real, scale, zero or b.constant(0, like.dtype))


def _parameters(x: Tensor, scale: Tensor, zero: Zero, axis: int, block: int) -> tuple[Array, Array]:
    """The scales and zero points, shaped to broadcast against x."""

    def spread(values: Array) -> Array:
        if values.size == 1:
            return values.reshape(())
        along = positive_axis(axis, x.rank)
        if block:
            require(x.is_constant, "only weights can have scales by block")
            values = values.take(np.arange(x.shape[along]) // block, along)
        elif values.ndim == 1:
            values = values.reshape(-1, *[1] * (x.rank - 1 - along))
        fits = np.broadcast_shapes(values.shape, x.shape) == x.shape
        require(fits, f"scales or zero points of shape {values.shape} do not fit {list(x.shape)}")
        return values

    zeros = np.zeros((), np.int64) if zero is None else zero.value.astype(np.int64)
    return spread(scale.value.astype(np.float32)), spread(zeros)
