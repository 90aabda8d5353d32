"""The constants and scales of a .tflite file, as real values."""

import math
from typing import Any

import numpy as np

from npubridge.errors import ConversionError
from npubridge.frontend.graph import SourceScale
from npubridge.ir.emitter import check_size
from npubridge.ir.tensor import QUANTIZED, Array, Tensor

_NUMPY_TYPES = {np.dtype(code).name for code in "?bBhHiIqQefdF"}


def is_real(tensor: Tensor) -> bool:
    """Whether a tensor's integers stand for real values. Some tools give indices the scale 1."""
    quant = tensor.quant
    return quant is not None and (tensor.dtype not in ("int32", "int64") or quant.scale != 1)


def is_quantized(tensor: Tensor) -> bool:
    return tensor.quant is not None and tensor.dtype in QUANTIZED


def numpy_type(tensor: Tensor) -> str:
    """The type that the source graph computes the tensor in."""
    if is_real(tensor) or "float" in tensor.dtype:
        return "float32"
    return tensor.dtype if tensor.dtype in _NUMPY_TYPES else "object"


def source_scale(tensor: Tensor) -> SourceScale | None:
    """The scales that a new file can keep. Those by block it cannot, and biases need none."""
    dtype = "int8" if tensor.dtype == "int4" else tensor.dtype
    if tensor.quant is None or dtype not in QUANTIZED or (found := scales(tensor)).ndim > 1:
        return None
    zeros = np.array(tensor.attrs["zero_points"])
    # Some tools give a channel of zeros the scale zero.
    return SourceScale(np.where(found, found, 1), zeros, dtype, _channel_axis(tensor))


def scales(tensor: Tensor) -> Array:
    assert tensor.quant is not None
    found = tensor.channel_scales
    return np.asarray([tensor.quant.scale] if found is None else found, np.float32)


def real_values(tensor: Tensor) -> Array:
    values = stored_values(tensor)
    if not is_real(tensor):
        return values
    factors, zeros = scales(tensor), np.array(tensor.attrs.get("zero_points", [0]), np.float32)
    if factors.ndim == 2:
        values, shape = values.reshape(factors.size, -1), [-1, 1]
    else:
        shape = [-1 if axis == _channel_axis(tensor) else 1 for axis in range(tensor.rank)]
    with np.errstate(all="ignore"):
        real = (values.astype(np.float32) - zeros.reshape(shape)) * factors.reshape(shape)
    return np.asarray(real).reshape(tensor.shape)


def stored_values(tensor: Tensor) -> Array:
    """In the tensor's shape, and still quantized."""
    data = tensor.value
    if tensor.dtype in ("string", "resource", "variant"):
        return np.empty(0, object)  # refused only if it is needed
    if not tensor.size:
        return np.zeros(tensor.shape, numpy_type(tensor))
    if not data.size or tensor.dtype not in (*_NUMPY_TYPES, "int4", "bfloat16"):
        kind = f"of the type {tensor.dtype}" if data.size else "stored in another file"
        raise ConversionError(
            f"the weights {tensor.label!r} are {kind}, which npubridge does not read. "
            "Export the model as one file, with float, 8-bit or 4-bit weights."
        )
    if tensor.dtype == "bfloat16":
        data = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif tensor.dtype != "int4":
        data = data.view(tensor.dtype)
    sparsity = tensor.attrs.get("sparsity")
    return data.reshape(tensor.shape) if sparsity is None else _dense(data, tensor, sparsity)


def _channel_axis(tensor: Tensor) -> int:
    # Old converters give the bias of a depthwise convolution the axis of its weights.
    return int(tensor.attrs["channel_axis"]) if tensor.rank > 1 else 0


def _dense(values: Array, tensor: Tensor, sparsity: Any) -> Array:
    """Each level of the traversal is one axis, or one axis of a block, and is dense or CSR."""
    check_size(tensor.shape)
    order, levels = list(sparsity.traversalOrder), sparsity.dimMetadata
    blocked = [] if sparsity.blockMap is None else list(sparsity.blockMap)
    blocks = [levels[order.index(tensor.rank + i)].denseSize for i in range(len(blocked))]
    extents = [*tensor.shape, *blocks]
    strides = [math.prod(tensor.shape[axis + 1 :]) for axis in (*range(tensor.rank), *blocked)]
    for axis, block in zip(blocked, blocks, strict=True):
        extents[axis] //= block
        strides[axis] *= block
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.arraySegments is None or not level.format:
            check_size([len(places), extents[axis]])
            places = (places[:, None] + np.arange(extents[axis]) * strides[axis]).ravel()
            continue
        counts = np.diff(level.arraySegments.values.astype(np.int64))
        indices = np.array(() if level.arrayIndices.values is None else level.arrayIndices.values)
        if counts.sum() != len(indices) or ((indices < 0) | (indices >= extents[axis])).any():
            raise ValueError(f"the sparse indices of tensor {tensor.label!r} do not fit its shape")
        places = np.repeat(places, counts) + indices.astype(np.int64) * strides[axis]
    dense = np.zeros(tensor.size, values.dtype)
    dense[places] = values
    return dense.reshape(tensor.shape)
