"""Convolutions and matrix products."""

from npubridge.converters.common.operands import ints, one_of
from npubridge.converters.tflite.options import activated, tflite_op, window_pads
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spatial import same_pads
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

# From each operator's order of weights to [out, in / groups, *kernel].
_WEIGHT_AXES = {
    "CONV_2D": (0, 3, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
}


@tflite_op(*_WEIGHT_AXES)
def conv(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: str = "SAME",
    stride_d: int = 0,
    stride_h: int = 0,
    stride_w: int = 0,
    dilation_d_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_w_factor: int = 1,
    fused_activation_function: str = "NONE",
    node: Node,
) -> Tensor:
    _require_real(weight, bias)
    x, weight = b.move_axis(x, -1, 1), b.transpose(weight, _WEIGHT_AXES[node.op_type])
    kernel = weight.shape[2:]
    strides = (stride_d, stride_h, stride_w)[-len(kernel) :]
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)[-len(kernel) :]
    pads = window_pads(x, padding, kernel, strides, dilations)
    result = b.conv(x, weight, strides=strides, dilations=dilations, pads=pads)
    return _finished(b, b.move_axis(result, 1, -1), bias, fused_activation_function)


@tflite_op("TRANSPOSE_CONV")
def transpose_conv(
    b: Builder,
    shape: Tensor,
    weight: Tensor,
    x: Tensor,
    bias: Tensor | None = None,
    *,
    padding: str = "SAME",
    stride_h: int = 0,
    stride_w: int = 0,
    fused_activation_function: str = "NONE",
) -> Tensor:
    _require_real(weight, bias)
    one_of("padding", padding, ("SAME", "VALID"))
    extents, kernel, strides = ints(shape)[1:3], weight.shape[1:3], (stride_h, stride_w)
    # The padding is that of the convolution from the result back to x.
    forward = same_pads(extents, kernel, strides) if padding == "SAME" else ((0, 0), (0, 0))
    pads = [
        (before, (old - 1) * stride + k - before - new)
        for (before, _), old, new, k, stride in zip(
            forward, x.shape[1:3], extents, kernel, strides, strict=True
        )
    ]
    weight = b.transpose(weight, (3, 0, 1, 2))
    result = b.conv_transpose(b.move_axis(x, -1, 1), weight, strides=strides, pads=pads)
    return _finished(b, b.move_axis(result, 1, -1), bias, fused_activation_function)


@tflite_op("FULLY_CONNECTED")
def fully_connected(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    keep_num_dims: bool = False,
    fused_activation_function: str = "NONE",
) -> Tensor:
    _require_real(weight, bias)
    rows = x if keep_num_dims else b.reshape(x, (-1, weight.shape[-1]))
    return _finished(
        b, b.matmul(rows, b.transpose(weight, (1, 0))), bias, fused_activation_function
    )


@tflite_op("BATCH_MATMUL")
def batch_matmul(
    b: Builder, x: Tensor, y: Tensor, *, adj_x: bool = False, adj_y: bool = False
) -> Tensor:
    return b.matmul(b.move_axis(x, -1, -2) if adj_x else x, b.move_axis(y, -1, -2) if adj_y else y)


def _require_real(weight: Tensor, bias: Tensor | None) -> None:
    for name, tensor in (("weights are", weight), ("bias is", bias)):
        if tensor is not None and tensor.size:
            require(tensor.dtype == "float32", f"the {name} {tensor.dtype}, with no scale")


def _finished(b: Builder, x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    if bias is not None and bias.size:
        x = b.add(x, b.reshape(bias, x.shape[-1:]))
    return activated(b, x, activation)
