"""Questions that rules ask of ops."""

import math

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.ops import is_elementwise, is_weighted
from npubridge.ir.ops.linear import groups
from npubridge.ir.tensor import Array, Tensor


def private(tensor: Tensor, *kinds: str) -> bool:
    """Whether the tensor is an op of one of these kinds that only one op reads."""
    return tensor.op in kinds and tensor.has_one_reader


def constant_operand(op: Tensor, kind: str) -> Array | None:
    """The c of a float `x + c` or `x * c` that has the shape of x."""
    if op.op != kind or op.dtype != "float32" or "clamp" in op.attrs:
        return None
    x, other = op.inputs
    return other.data if x.shape == op.shape and not x.is_constant else None


def per_channel(array: Array | None) -> Array | None:
    """The array as a vector, if it is finite and varies along the last axis alone."""
    if array is None or math.prod(array.shape[:-1]) != 1 or not np.isfinite(array).all():
        return None
    return array.reshape(-1)


def peeled(tensor: Tensor) -> tuple[Tensor, float, float]:
    """(x, a, b) for a tensor that is a * x + b through scalar ops that nothing else reads."""
    slope, offset = 1.0, 0.0
    while tensor.op in ("add", "mul") and tensor.has_one_reader:
        number = constant_operand(tensor, tensor.op)
        if number is None or number.size != 1:
            break
        if tensor.op == "mul":
            slope *= number.item()
        else:
            offset += slope * number.item()
        tensor = tensor.inputs[0]
    return tensor, slope, offset


def close(value: float, wanted: float) -> bool:
    """Equal but for the rounding of constants to float32."""
    return math.isclose(value, wanted, rel_tol=2e-6, abs_tol=1e-6)


def mixes_channels(op: Tensor) -> bool:
    """Whether each output channel of a weighted op reads every input channel."""
    return is_weighted(op) and groups(op) == 1


def keeps_last_axis(view: Tensor) -> bool:
    """Whether a view leaves each element at its index along the last axis."""
    depth = view.shape[-1:]
    if not depth or view.inputs[0].shape[-1:] != depth:
        return False
    return depth == (1,) or view.attrs["shuffle"].section(depth[0], 1) == [(depth[0], 1)]


def is_pointwise_on_one_tensor(op: Tensor) -> bool:
    """Whether an op is elementwise in its first input, with at most per-channel constants."""
    return (
        is_elementwise(op)
        and op.inputs[0].shape == op.shape
        and not op.inputs[0].is_constant
        and all(t.is_constant and math.prod(t.shape[:-1]) == 1 for t in op.inputs[1:])
    )


def rows_scaled(b: Builder, op: Tensor, factors: Array) -> Tensor:
    """The weighted op with its output channels multiplied."""
    x, weight, bias = op.inputs
    column = b.constant(factors.reshape(-1, *[1] * (weight.rank - 1)))
    return b.like(op, x, b.op("mul", weight, column), b.constant(bias.value * factors))


def by_input_channel(op: Tensor, values: Array) -> Array:
    """One value for each input channel, in a shape that broadcasts against the op's weights."""
    weight, count = op.inputs[1], groups(op)
    grouped = np.broadcast_to(values, op.inputs[0].shape[-1:]).reshape(count, -1)
    if count > 1:
        grouped = np.repeat(grouped, weight.shape[0] // count, axis=0)
    return grouped.reshape(len(grouped), *[1] * (weight.rank - 2), -1)
