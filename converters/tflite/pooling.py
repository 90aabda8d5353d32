"""Pools and resizes."""

from typing import Literal

from npubridge.converters.common.operands import ints
from npubridge.converters.tflite.options import activated, tflite_op, window_pads
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


@tflite_op("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool(
    b: Builder,
    x: Tensor,
    *,
    padding: str = "SAME",
    stride_h: int = 0,
    stride_w: int = 0,
    filter_height: int = 0,
    filter_width: int = 0,
    fused_activation_function: str = "NONE",
    node: Node,
) -> Tensor:
    kind: Literal["max", "average"] = "max" if node.op_type == "MAX_POOL_2D" else "average"
    is_l2 = node.op_type == "L2_POOL_2D"
    x = b.move_axis(b.mul(x, x) if is_l2 else x, -1, 1)
    kernel, strides = (filter_height, filter_width), (stride_h, stride_w)
    pads = window_pads(x, padding, kernel, strides)
    result = b.move_axis(b.pool(kind, x, kernel, strides=strides, pads=pads), 1, -1)
    return activated(b, b.unary("sqrt", result) if is_l2 else result, fused_activation_function)


@tflite_op("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resize(
    b: Builder,
    x: Tensor,
    size: Tensor,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    node: Node,
) -> Tensor:
    extents = tuple(ints(size))
    fits = x.rank == 4 and len(extents) == 2 and min(extents) > 0
    require(fits, f"{list(x.shape)} cannot be resized to {list(extents)}")
    require(not (align_corners and half_pixel_centers), "it has both ways to align pixels")
    mode = {"corners": align_corners, "half_pixel": half_pixel_centers}
    nearest = node.op_type == "RESIZE_NEAREST_NEIGHBOR"
    if x.dtype != "float32":
        require(nearest, f"interpolation needs real values, and the {x.dtype} input has no scale")
    if extents == x.shape[1:3]:
        return x
    return b.op("resize", x, size=extents, nearest=nearest, **mode)
