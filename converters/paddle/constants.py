"""Ops whose result is known at conversion, since all shapes are."""

from collections.abc import Sequence

from npubridge.converters.common import indexing
from npubridge.converters.paddle.arithmetic import cast
from npubridge.converters.paddle.operands import IntList, Number, ints, paddle_op
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Builder
from npubridge.ir.tensor import Tensor


@paddle_op("shape", "shape64")
def shape(b: Builder, x: Tensor, *, node: Node) -> Tensor:
    return b.constant(x.shape, "int64" if node.op_type == "shape64" else "int32")


@paddle_op("numel", "size")
def size(b: Builder, x: Tensor) -> Tensor:
    return b.constant(x.size, "int64")


@paddle_op("full", "full_with_tensor")
def full(
    b: Builder, value: Number | str = 0.0, shape: IntList = (), *, dtype: str = "float32"
) -> Tensor:
    """Legacy files store the value as text, to keep all digits of a wide integer."""
    if isinstance(value, str):
        value = int(value) if value.lstrip("-").isdigit() else float(value)
    # A float32 on the way would lose digits too.
    scalar = b.constant(value, None if "float" in dtype else "int64")
    return b.expand(b.reshape(cast(b, scalar, dtype=dtype), ()), ints(shape))


@paddle_op("full_like")
def full_like(b: Builder, x: Tensor, value: Number = 0.0, *, dtype: str | None = None) -> Tensor:
    return full(b, value, x.shape, dtype=dtype or x.dtype)


@paddle_op("fill_zeros_like")
def zeros_like(b: Builder, x: Tensor) -> Tensor:
    return full_like(b, x)


@paddle_op("full_batch_size_like")
def full_batch_size_like(
    b: Builder,
    x: Tensor,
    *,
    shape: IntList,
    value: Number | str = 0.0,
    dtype: str = "float32",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Tensor:
    extents = ints(shape)
    extents[output_dim_idx] = x.shape[input_dim_idx]
    return full(b, value, extents, dtype=dtype)


@paddle_op("full_int_array")
def full_int_array(b: Builder, *, value: Sequence[int], dtype: str = "int64") -> Tensor:
    return cast(b, b.constant(value, "int64"), dtype=dtype)


@paddle_op("assign_value")
def assign_value(
    b: Builder,
    overwritten: Tensor | None = None,
    *,
    shape: IntList,
    dtype: str,
    values: Sequence[float] = (),
) -> Tensor:
    exact = b.constant(values, None if "float" in dtype else "int64")
    return b.reshape(cast(b, exact, dtype=dtype), ints(shape))


@paddle_op("arange")
def arange(
    b: Builder, start: Tensor, end: Tensor, step: Tensor, *, dtype: str | None = None
) -> Tensor:
    return indexing.arange(
        b, *(cast(b, bound, dtype=dtype or start.dtype) for bound in (start, end, step))
    )
