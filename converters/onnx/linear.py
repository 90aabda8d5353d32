"""Convolutions and matrix products."""

from npubridge.converters.common.einsum import einsum
from npubridge.converters.common.operands import one_of
from npubridge.converters.onnx.operands import onnx_op, paired, window_pads
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spatial import spans
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor
from npubridge.ir.windowing import Window


@onnx_op("MatMul")
def matmul(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.matmul(x, y)


@onnx_op("Einsum")
def contraction(b: Builder, *operands: Tensor, equation: str) -> Tensor:
    return einsum(b, equation, operands)


@onnx_op("Gemm")
def gemm(
    b: Builder,
    x: Tensor,
    y: Tensor,
    addend: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(y.rank == 2, f"the second operand {list(y.shape)} is no matrix")
    x = b.move_axis(x, -1, -2) if transA and x.rank > 1 else x
    y = b.transpose(y, (1, 0)) if transB else y
    product = b.matmul(x, y) if alpha == 1 else b.mul(b.matmul(x, y), alpha)
    if addend is None or beta == 0:
        return product
    return b.add(product, addend if beta == 1 else b.mul(addend, beta))


@onnx_op("Conv")
def conv(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints | None = None,
) -> Tensor:
    kernel = _kernel(weight, kernel_shape)
    fits = x.rank > 2 and x.shape[1] == weight.shape[1] * group
    require(fits, f"weights {list(weight.shape)} in {group} groups do not fit {list(x.shape)}")
    pairs = window_pads(x, kernel, strides, dilations, auto_pad, pads)
    return b.conv(x, weight, bias, strides=strides, dilations=dilations, pads=pairs)


@onnx_op("ConvTranspose")
def conv_transpose(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints | None = None,
) -> Tensor:
    one_of("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    given = None if auto_pad == "VALID" else paired(pads)
    window = Window.of(x, _kernel(weight, kernel_shape), strides, dilations, given)
    crops = []
    for axis, span in enumerate(spans(window.kernel, window.dilations)):
        extent, stride = x.shape[axis + 2], window.strides[axis]
        extra = output_padding[axis] if output_padding else 0
        before, after = window.pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            full = (extent - 1) * stride + span + extra
            # `output_shape` may also list the batch and the channels.
            wanted = output_shape[axis + 2 - x.rank] if output_shape else min(full, extent * stride)
            total = full - wanted
            before = max(0, total // 2 if auto_pad == "SAME_UPPER" else total - total // 2)
            after = total - before
        crops.append((before, after - extra))
    return b.conv_transpose(
        x, weight, bias, strides=strides, dilations=dilations, pads=crops, groups=group
    )


def _kernel(weight: Tensor, declared: Ints) -> Ints:
    fits = weight.rank > 2 and tuple(declared) in ((), weight.shape[2:])
    require(fits, f"weights {list(weight.shape)} do not hold a kernel of {list(declared)}")
    return weight.shape[2:]
