"""Ops that read an image at computed positions, or put patches back into one."""

from npubridge.converters.common import patches, regions, sampling
from npubridge.converters.common.operands import ints, one_of
from npubridge.converters.onnx.operands import onnx_op, paired
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor
from npubridge.ir.windowing import Window

onnx_op("GridSample")(sampling.grid_sample)


@onnx_op("AffineGrid")
def affine_grid(b: Builder, theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    return sampling.affine_grid(b, theta, ints(size)[2:], align_corners=bool(align_corners))


@onnx_op("RoiAlign")
def roi_align(
    b: Builder,
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    node: Node,
) -> Tensor:
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    transformation = coordinate_transformation_mode or default
    one_of("coordinate_transformation_mode", transformation, ("half_pixel", "output_half_pixel"))
    one_of("mode", mode, ("avg", "max"))
    return regions.roi_align(
        b,
        x,
        boxes,
        images,
        (output_height, output_width),
        spatial_scale=spatial_scale,
        sampling_ratio=sampling_ratio,
        aligned=transformation == "half_pixel",
        largest=mode == "max",
    )


@onnx_op("DeformConv")
def deform_conv(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints | None = None,
) -> Tensor:
    window = Window.of(x, weight.shape[2:], strides, dilations, paired(pads))
    fits = tuple(kernel_shape) in ((), window.kernel) and weight.shape[1] * group == x.shape[1]
    require(fits, f"weights {list(weight.shape)} do not fit its attributes")
    return sampling.deform_conv(b, x, weight, offset, bias, mask, window, offset_group)


@onnx_op("Col2Im")
def col2im(
    b: Builder,
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints | None = None,
    pads: Ints = (),
    strides: Ints | None = None,
) -> Tensor:
    extents, kernel = ints(image_shape), ints(block_shape)
    return patches.col2im(
        b, columns, extents, kernel, strides=strides, dilations=dilations, pads=paired(pads)
    )


@onnx_op("MaxUnpool")
def max_unpool(
    b: Builder,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints | None = None,
) -> Tensor:
    window = Window.of(x, kernel_shape, strides, None, paired(pads))
    inferred = [
        (count - 1) * stride + size - sum(pad)
        for count, stride, size, pad in zip(
            x.shape[2:], window.strides, window.kernel, window.pads, strict=True
        )
    ]
    shape = ints(output_shape) or [*x.shape[:2], *inferred]
    require(shape[:2] == list(x.shape[:2]), f"the shape {shape} does not fit {list(x.shape)}")
    if shape[2:] != inferred and not patches.are_pool_indices(b, indices):
        raise ConversionError(
            "ONNX's own tests and ONNX Runtime disagree on whether its indices count through "
            "output_shape. Give it the indices straight from a MaxPool, or pad its result instead."
        )
    return patches.max_unpool(b, x, indices, shape[2:], across_planes=True)
