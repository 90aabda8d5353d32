"""Pools."""

import math
from functools import partial

from npubridge.converters.common import geometry
from npubridge.converters.common.patches import max_pool_indices
from npubridge.converters.common.quantized_values import through_float
from npubridge.converters.onnx.operands import onnx_op, window_pads
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.tensor import Tensor
from npubridge.ir.windowing import Window


@onnx_op("MaxPool")
def max_pool(
    b: Builder,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints | None = None,
    node: Node,
) -> list[Tensor]:
    real = b.cast(x, "float32")
    pairs = window_pads(real, kernel_shape, strides, dilations, auto_pad, pads)
    if ceil_mode:
        pairs = geometry.ceil_pads(real, Window.of(real, kernel_shape, strides, dilations, pairs))
    pool = partial(b.pool, "max", kernel=kernel_shape, strides=strides, dilations=dilations)
    values = through_float(b, x, partial(pool, pads=pairs))
    if not any(node.outputs[1:]):
        return [values]
    window = Window.of(real, kernel_shape, strides, dilations, pairs)
    order = bool(storage_order)
    return [values, max_pool_indices(b, real, window, across_planes=True, column_major=order)]


@onnx_op("AveragePool")
def average_pool(
    b: Builder,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints = (),
    strides: Ints | None = None,
) -> Tensor:
    pairs = window_pads(x, kernel_shape, strides, dilations, auto_pad, pads)
    window = Window.of(x, kernel_shape, strides, dilations, pairs)
    overhangs = ceil_mode and tuple(geometry.ceil_pads(x, window)) != window.pads
    if overhangs and count_include_pad and max(window.dilations) > 1:
        raise ConversionError(
            "ONNX's own tests and ONNX Runtime divide differently where a dilated window hangs "
            "over the edge. Turn count_include_pad off, or replace ceil_mode by explicit pads."
        )
    return geometry.pool(
        b,
        "average",
        x,
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pairs,
        ceil_mode=bool(ceil_mode),
        count_pads=bool(count_include_pad),
    )


@onnx_op("LpPool")
def lp_pool(
    b: Builder,
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints = (),
    strides: Ints | None = None,
) -> Tensor:
    pairs = window_pads(x, kernel_shape, strides, dilations, auto_pad, pads)
    if ceil_mode:
        pairs = geometry.ceil_pads(x, Window.of(x, kernel_shape, strides, dilations, pairs))
    powers = b.pow(b.unary("abs", x), p)
    means = geometry.pool(
        b,
        "average",
        powers,
        kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pairs,
        count_pads=True,
    )
    return b.pow(b.mul(means, math.prod(kernel_shape)), 1 / p)


@onnx_op("GlobalAveragePool")
def global_average_pool(b: Builder, x: Tensor) -> Tensor:
    return b.reduce("mean", x, range(2, x.rank))


@onnx_op("GlobalMaxPool")
def global_max_pool(b: Builder, x: Tensor) -> Tensor:
    return b.reduce("max", x, range(2, x.rank))


@onnx_op("GlobalLpPool")
def global_lp_pool(b: Builder, x: Tensor, *, p: int = 2) -> Tensor:
    return b.pow(b.reduce("sum", b.pow(b.unary("abs", x), p), range(2, x.rank)), 1 / p)
