"""Convolutions and matrix products. Channels are last; weights are [out, ..., in / groups]."""

from dataclasses import replace

import numpy as np

from npubridge.ir.ops.elementwise import broadcast_shape
from npubridge.ir.ops.movement import Pads
from npubridge.ir.ops.spatial import NO_PADS, spans, window_counts, window_options, windows
from npubridge.ir.ops.spec import (
    Builtin,
    Layout,
    OpSpec,
    Scales,
    activation,
    define,
    require,
    version,
)
from npubridge.ir.tensor import Array, Shape, Tensor, integers


def groups(op: Tensor) -> int:
    return op.inputs[0].shape[-1] // op.inputs[1].shape[-1]


def is_depthwise(op: Tensor) -> bool:
    return op.op == "conv" and op.inputs[1].shape[-1] == 1 and groups(op) > 1


def _is_hybrid(op: Tensor) -> bool:
    return op.inputs[0].dtype == "float32" and op.inputs[1].quant is not None


def _convolved(
    x: Shape, weight: Shape, bias: Shape, strides: Shape, dilations: Shape, pads: Pads, **_: object
) -> Shape:
    fits = x[3] % weight[3] == 0 and weight[0] % (x[3] // weight[3]) == 0 and bias == weight[:1]
    require(fits, f"{weight[0]} filters of {weight[3]} channels do not fit {x[3]} input channels")
    return (x[0], *window_counts(x[1:3], spans(weight[1:3], dilations), strides, pads), weight[0])


def _conv(
    x: Array, weight: Array, bias: Array, strides: Shape, dilations: Shape, pads: Pads, **_: object
) -> Array:
    patches = windows(x, weight.shape[1:3], strides, pads, dilations)
    count = x.shape[3] // weight.shape[3]
    if len(weight) == count == x.shape[3]:  # Depthwise: copying the patches would take far longer.
        taps = np.ascontiguousarray(weight[..., 0].transpose(1, 2, 0))
        return np.asarray(np.einsum("nhwijc,ijc->nhwc", patches, taps) + bias)
    cells = patches.reshape(-1, weight.shape[1] * weight.shape[2], count, weight.shape[3])
    rows = cells.transpose(2, 0, 1, 3).reshape(count, len(cells), -1)
    products = rows @ weight.reshape(count, -1, rows.shape[2]).swapaxes(1, 2)
    return np.asarray(products.swapaxes(0, 1).reshape(*patches.shape[:3], -1) + bias)


def _encode_conv(op: Tensor) -> Builtin:
    x, weight, bias = op.inputs
    height, width = op.attrs["dilations"]
    options = {**window_options(op), "dilationHFactor": height, "dilationWFactor": width}
    if not is_depthwise(op):
        number = 6 if groups(op) > 1 else 5 if _is_hybrid(op) else version(op)
        return Builtin("CONV_2D", op.inputs, number, "Conv2DOptions", options)
    data = weight.value.transpose(3, 1, 2, 0)
    weight = replace(weight, shape=data.shape, data=data, attrs={"channel_axis": 3})
    number = max(version(op, int16=5), 2 if (height, width) != (1, 1) else 1)
    options["depthMultiplier"] = op.shape[3] // x.shape[3]
    table = "DepthwiseConv2DOptions"
    return Builtin("DEPTHWISE_CONV_2D", [x, weight, bias], number, table, options)


def _macs(op: Tensor) -> int:
    return op.size * op.inputs[1].size // op.shape[-1]


define(
    OpSpec(
        "conv",
        _convolved,
        _conv,
        Layout.FIXED,
        _encode_conv,
        {"uint8": 1, "int8": 3, "int16": 4},
        Scales.WEIGHTED,
        takes_clamp=True,
        macs=_macs,
    )
)


def _spread(x: Shape, weight: Shape, _: Shape, strides: Shape, pads: Pads, **__: object) -> Shape:
    require(x[3] == weight[3], f"filters of {weight[3]} channels do not fit {x[3]} input channels")
    extents = ((x[i + 1] - 1) * strides[i] + weight[i + 1] - sum(pads[i]) for i in (0, 1))
    return (x[0], *extents, weight[0])


def _conv_transpose(
    x: Array, weight: Array, bias: Array, strides: Shape, pads: Pads, **_: object
) -> Array:
    full = np.zeros(_spread(x.shape, weight.shape, (), strides, NO_PADS), np.float32)
    for row, column in np.ndindex(weight.shape[1:3]):
        cells = full[:, row :: strides[0], column :: strides[1]]
        cells[:, : x.shape[1], : x.shape[2]] += x @ weight[:, row, column].T
    (top, bottom), (left, right) = pads
    return np.asarray(full[:, top : full.shape[1] - bottom, left : full.shape[2] - right] + bias)


def _encode_conv_transpose(op: Tensor) -> Builtin:
    x, weight, bias = op.inputs
    options = window_options(op)
    number = 4 if options["fusedActivationFunction"] else 3
    inputs = [integers(op.shape), weight, x, bias]
    return Builtin("TRANSPOSE_CONV", inputs, number, "TransposeConvOptions", options)


# `pads` are cropped from the full result.
define(
    OpSpec(
        "conv_transpose",
        _spread,
        _conv_transpose,
        Layout.FIXED,
        _encode_conv_transpose,
        {"uint8": 3, "int8": 3, "int16": 3},
        Scales.WEIGHTED,
        takes_clamp=True,
        macs=lambda op: op.inputs[0].size * op.inputs[1].size // op.inputs[0].shape[3],
    )
)


def _projected(x: Shape, weight: Shape, _: Shape, **__: object) -> Shape:
    require(x[-1] == weight[1], f"a matrix of {weight[1]} rows does not fit {list(x)}")
    return (*x[:-1], weight[0])


def _encode_dense(op: Tensor) -> Builtin:
    options = {**activation(op), "keepNumDims": op.rank != 2}
    weight = op.inputs[1]
    number = max(version(op), 5 if op.rank != 2 else 1, 10 if weight.dtype == "int4" else 1)
    if _is_hybrid(op):
        options["asymmetricQuantizeInputs"] = True
        number = 13 if weight.channel_scales is not None and weight.channel_scales.ndim > 1 else 12
    return Builtin("FULLY_CONNECTED", op.inputs, number, "FullyConnectedOptions", options)


define(
    OpSpec(
        "dense",
        _projected,
        lambda x, weight, bias, **_: x @ weight.T + bias,
        Layout.LAST,
        _encode_dense,
        {"uint8": 1, "int8": 4, "int16": 7},
        Scales.WEIGHTED,
        takes_clamp=True,
        macs=_macs,
    )
)


def _multiplied(left: Shape, right: Shape, transposed: bool, **_: object) -> Shape:
    inner, columns = right[-2:][::-1] if transposed else right[-2:]
    require(left[-1] == inner, f"matrices {list(left)} and {list(right)} cannot be multiplied")
    return (*broadcast_shape(left[:-2], right[:-2]), left[-2], columns)


def _matmul(left: Array, right: Array, transposed: bool, **_: object) -> Array:
    return np.asarray(left @ (right.swapaxes(-1, -2) if transposed else right))


# `transposed` is said of the right operand. `knee`, where the left one is a softmax, asks for
# the probabilities below it to be held in a tensor of their own.
define(
    OpSpec(
        "matmul",
        _multiplied,
        _matmul,
        Layout.FIXED,
        lambda op: Builtin(
            "BATCH_MATMUL",
            op.inputs,
            version(op),
            "BatchMatMulOptions",
            {"adjY": op.attrs["transposed"]},
        ),
        {"int8": 2, "int16": 3},
        macs=lambda op: op.size * op.inputs[0].shape[-1],
    )
)
