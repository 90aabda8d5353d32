"""Ops whose result is known at conversion, since all shapes are."""

import numpy as np

from npubridge.converters.common.indexing import arange
from npubridge.converters.common.operands import ints, positions
from npubridge.converters.onnx.operands import onnx_op
from npubridge.frontend.readers.onnx_tensors import element_type
from npubridge.ir.builder import Builder
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Array, Tensor

onnx_op("Range")(arange)


@onnx_op("Constant")
def constant(
    b: Builder,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    forms = (value, sparse_value, value_float, value_floats, value_int, value_ints)
    given = [form for form in forms if form is not None]
    require(len(given) == 1, f"a constant needs one value, not {len(given)}")
    return b.constant(given[0], None if value_ints is None else "int64")


@onnx_op("Shape")
def shape(b: Builder, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return b.constant(x.shape[start:end], "int64")


@onnx_op("Size")
def size(b: Builder, x: Tensor) -> Tensor:
    return b.constant(x.size, "int64")


@onnx_op("ConstantOfShape")
def constant_of_shape(b: Builder, shape: Tensor, *, value: Array | float = 0.0) -> Tensor:
    return b.expand(b.reshape(b.constant(value), ()), ints(shape))


@onnx_op("EyeLike")
def eye_like(b: Builder, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require(x.rank == 2, f"the input {list(x.shape)} is no matrix")
    rows, columns = b.add(positions(b, x.shape[0], 0, 2), k), positions(b, x.shape[1])
    wanted = x.dtype if dtype is None else element_type(dtype).name
    return b.cast(b.binary("equal", rows, columns), wanted)


@onnx_op("NonZero")
def non_zero(b: Builder, x: Tensor) -> Tensor:
    check_size((x.rank, int(np.count_nonzero(x.value))))
    return b.constant(np.argwhere(x.value).T, "int64")
