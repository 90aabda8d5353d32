"""Convolutions and matrix products."""

from npubridge.converters.common import einsum, norms, shapes
from npubridge.converters.paddle.activations import fused_activation
from npubridge.converters.paddle.operands import (
    IntList,
    channels_first,
    ints,
    paddle_op,
    window_pads,
)
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


def _dilations(weight: Tensor, dilations: Ints, padding_algorithm: str) -> Ints:
    """SAME padding resets them, whatever the file says."""
    return dilations if dilations and padding_algorithm != "SAME" else [1] * (weight.rank - 2)


@paddle_op("conv2d", "depthwise_conv2d", "conv3d")
def conv(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    strides: Ints = (),
    paddings: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
    fuse_activation: str = "",
) -> Tensor:
    def convolve(x: Tensor) -> Tensor:
        fits = weight.shape[1] * groups == x.shape[1]
        require(fits, f"{groups} groups of weights {list(weight.shape)} do not fit {list(x.shape)}")
        pads = window_pads(x, weight.shape[2:], strides, paddings, padding_algorithm)
        spacing = _dilations(weight, dilations, padding_algorithm)
        return b.conv(x, weight, bias, strides=strides, dilations=spacing, pads=pads)

    return fused_activation(b, channels_first(b, x, data_format, convolve), fuse_activation)


@paddle_op("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def conv_transpose(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    output_size: IntList | None = None,
    *,
    bias: Tensor | None = None,
    strides: Ints = (),
    paddings: Ints = (),
    output_padding: Ints = (),
    dilations: Ints = (),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
    fuse_activation: str = "",
) -> Tensor:
    def convolve(x: Tensor) -> Tensor:
        kernel = weight.shape[2:]
        steps, spacing = (
            strides or [1] * len(kernel),
            _dilations(weight, dilations, padding_algorithm),
        )
        pads = window_pads(x, kernel, steps, paddings, padding_algorithm)
        extra = output_padding or [0] * len(kernel)
        if sizes := ints(output_size):
            extra = [
                size - ((extent - 1) * step + (k - 1) * d + 1 - sum(pad))
                for size, extent, step, k, d, pad in zip(
                    sizes, x.shape[2:], steps, kernel, spacing, pads, strict=True
                )
            ]
        fits = all(0 <= e < max(s, d) for e, s, d in zip(extra, steps, spacing, strict=True))
        require(fits, f"its output is {list(extra)} longer than the strides {list(steps)} allow")
        crops = [(before, after - e) for (before, after), e in zip(pads, extra, strict=True)]
        return b.conv_transpose(
            x, weight, bias, strides=steps, dilations=spacing, pads=crops, groups=groups
        )

    return fused_activation(b, channels_first(b, x, data_format, convolve), fuse_activation)


def _transposed(b: Builder, x: Tensor, wanted: bool) -> Tensor:
    return b.move_axis(x, -1, -2) if wanted and x.rank > 1 else x


@paddle_op("matmul", "bmm")
def matmul(
    b: Builder,
    x: Tensor,
    y: Tensor,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
) -> Tensor:
    return b.mul(b.matmul(_transposed(b, x, transpose_x), _transposed(b, y, transpose_y)), alpha)


@paddle_op("linear_v2")
def linear(
    b: Builder, x: Tensor, weight: Tensor, bias: Tensor, *, transpose_weight: bool = False
) -> Tensor:
    return b.add(matmul(b, x, weight, transpose_y=transpose_weight), bias)


@paddle_op("mul")
def flattening_matmul(
    b: Builder, x: Tensor, y: Tensor, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1
) -> Tensor:
    rows = shapes.flatten(b, x, x_num_col_dims)
    product = b.matmul(rows, shapes.as_matrix(b, y, y_num_col_dims))
    return b.reshape(product, (*rows.shape[:-1], *y.shape[y_num_col_dims:]))


@paddle_op("fc")
def fully_connected(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    in_num_col_dims: int = 1,
    activation_type: str = "",
) -> Tensor:
    product = flattening_matmul(b, x, weight, x_num_col_dims=in_num_col_dims)
    return fused_activation(b, norms.channel_affine(b, product, None, bias, -1), activation_type)


@paddle_op("einsum")
def contract(b: Builder, operands: list[Tensor], *, equation: str) -> Tensor:
    return einsum.einsum(b, equation, operands)
