"""The few PyTorch ops that ONNX cannot say. The PyTorch reader writes all others as ONNX nodes."""

from functools import partial

import numpy as np

from npubridge.converters.common import angles, distances, geometry, patches, quantized_values
from npubridge.converters.common.operands import ints
from npubridge.converters.onnx.operands import paired
from npubridge.frontend.registry import register_converter
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.resampling import Taps, resample
from npubridge.ir.tensor import Tensor
from npubridge.ir.windowing import Window

torch_op = partial(register_converter, framework="onnx", domain="npubridge")


@torch_op("TorchAtan2")
def atan2(b: Builder, y: Tensor, x: Tensor) -> Tensor:
    return angles.atan2(b, y, x)


@torch_op("TorchFloorDiv")
def floor_div(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    return b.binary("floor_div", x, y)


@torch_op("TorchDistances")
def row_distances(b: Builder, x: Tensor, y: Tensor | None = None, *, p: float) -> Tensor:
    return distances.pdist(b, x, p) if y is None else distances.cdist(b, x, y, p)


@torch_op("TorchAdaptivePool")
def adaptive_pool(b: Builder, x: Tensor, sizes: Tensor, *, kind: geometry.PoolKind) -> Tensor:
    return geometry.adaptive_pool(b, kind, x, ints(sizes))


@torch_op("TorchPoolIndices")
def pool_indices(
    b: Builder,
    x: Tensor,
    *,
    kernel_shape: Ints,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    ceil_mode: int,
) -> Tensor:
    window = Window.of(x, kernel_shape, strides, dilations, paired(pads))
    if ceil_mode:
        window = Window.of(x, kernel_shape, strides, dilations, geometry.ceil_pads(x, window))
    return patches.max_pool_indices(b, x, window)


@torch_op("TorchUnpool")
def unpool(b: Builder, x: Tensor, indices: Tensor, extents: Tensor) -> Tensor:
    return patches.max_unpool(b, x, indices, ints(extents))


@torch_op("TorchResample")
def resize(b: Builder, x: Tensor, *maps: Tensor) -> Tensor:
    """For each spatial axis, a [new, old] matrix, or the element that each result copies."""
    taps = {
        axis: Taps(each.value[:, None], np.ones((each.size, 1)), x.shape[axis])
        if each.rank == 1
        else Taps.of(each.value)
        for axis, each in enumerate(maps, 2)
    }
    return quantized_values.through_float(b, x, lambda real: resample(b, real, taps))


# The scale and the zero point of these two broadcast against x.
@torch_op("TorchQuantize")
def quantize(b: Builder, x: Tensor, scale: Tensor, zero: Tensor, *, dtype: str) -> Tensor:
    return quantized_values.encode(b, x, scale.value, zero.value, dtype)


@torch_op("TorchDequantize")
def dequantize(b: Builder, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return quantized_values.decode(b, x, scale.value, zero.value)
