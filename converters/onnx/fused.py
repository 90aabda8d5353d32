"""Layers that ONNX Runtime's optimizer joins with their activation or their neighbours."""

from collections.abc import Sequence
from typing import Any

from npubridge.converters.common import activations
from npubridge.converters.common.operands import one_of
from npubridge.converters.onnx import linear
from npubridge.converters.onnx.operands import onnxruntime_op
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


@onnxruntime_op("FusedConv")
def conv(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **conv_attributes: Any,
) -> Tensor:
    result = b.add(linear.conv(b, x, weight, bias, **conv_attributes), addend or 0)
    if activation == "Clip":
        return b.clip(result, *activation_params)
    require(len(activation_params) <= 2, f"{activation} has at most two parameters")
    parameters = dict(zip(("alpha", "beta"), activation_params, strict=False))
    return _activated(b, result, activation, **parameters)


@onnxruntime_op("FusedGemm")
def gemm(b: Builder, *operands: Any, activation: str = "", **attributes: Any) -> Tensor:
    """The activation's own attributes have the prefix `activation_`."""
    keys = [key for key in attributes if key.startswith("activation_")]
    parameters = {key.removeprefix("activation_"): attributes.pop(key) for key in keys}
    return _activated(b, linear.gemm(b, *operands, **attributes), activation, **parameters)


@onnxruntime_op("FusedMatMul", "TransposeMatMul")
def matmul(
    b: Builder,
    x: Tensor,
    y: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(t: Tensor, rows_lead: int, transposed: int) -> Tensor:
        t = b.move_axis(t, 0, -2) if rows_lead else t
        return b.move_axis(t, -1, -2) if transposed and t.rank > 1 else t

    product = b.matmul(arranged(x, transBatchA, transA), arranged(y, transBatchB, transB))
    return b.mul(product, alpha)


@onnxruntime_op("Gelu", "BiasGelu", "FastGelu")
def gelu(b: Builder, x: Tensor, bias: Tensor | None = None, *, node: Node) -> Tensor:
    return b.gelu(b.add(x, bias or 0), approximate=node.op_type == "FastGelu")


@onnxruntime_op("QuickGelu")
def quick_gelu(b: Builder, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(b, x, alpha=alpha)


def _activated(b: Builder, x: Tensor, name: str, **parameters: float) -> Tensor:
    if not name:
        return x
    if name == "HardSwish":  # its parameters only repeat those of its definition
        return b.unary("hard_swish", x)
    one_of("activation", name.lower(), list(activations.BY_NAME))
    function, _ = activations.BY_NAME[name.lower()]
    return function(b, x, **parameters)
