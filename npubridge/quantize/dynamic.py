"""Dynamic quantization: integer weights in float ops, whose kernels scale each row as it comes."""

from dataclasses import replace

import numpy as np

from npubridge.ir.ops.linear import groups
from npubridge.ir.parameters import is_table, weights_of
from npubridge.ir.tensor import Array, Tensor, constant
from npubridge.quantize.recipe import Format, Recipe, Weights
from npubridge.quantize.weights import nearest, stored_weights, symmetric_scales, weight_tensor

_MIN_WEIGHTS = 1024  # fewer are not worth a pass over the activations
_ON_GRID = 1e-3  # of a step; float32 loses less


def has_hybrid_kernel(op: Tensor) -> bool:
    """Depthwise weights are few and sensitive, so they stay float."""
    if is_table(op):
        return op.inputs[0].size >= _MIN_WEIGHTS and bool(np.isfinite(op.inputs[0].value).all())
    return op.op in ("dense", "conv") and groups(op) == 1 and op.inputs[1].size >= _MIN_WEIGHTS


def real_rows(op: Tensor, recipe: Recipe) -> tuple[Array, Array]:
    """An op's weights or its table as [out, rest], and its bias."""
    return (op.inputs[0].value, np.zeros(0)) if is_table(op) else stored_weights(op, recipe)


def source_steps(op: Tensor) -> Array | None:
    """The step of each of those weights, if the source had quantized them."""
    weight = weights_of(op)
    if weight.steps is None:
        return None
    return np.broadcast_to(weight.steps, weight.shape).reshape(weight.shape[0], -1)


def rounded(rows: Array, bias: Array, stored: Format, steps: Array | None = None) -> Weights:
    """The source's own scales are kept where this format can hold its values with them."""
    if steps is not None and steps.all():
        scales = steps[:, 0]
        if stored.block:  # The file holds these as float16, and a block of zeros may have less.
            scales = np.maximum(steps[:, :: stored.block], np.finfo(np.float16).tiny)
        kept = nearest(rows, np.array(scales, np.float32), 0, bias, stored.limits)
        if (np.abs(kept.real() - rows) <= _ON_GRID * steps).all():
            return kept
    return nearest(rows, symmetric_scales(rows, stored), 0, bias, stored.limits)


def hybrid(op: Tensor, operand: Tensor, recipe: Recipe) -> Tensor:
    """The float op with integer weights, on its one run-time operand."""
    stored = recipe.formats[op]
    given = recipe.weights.get(op) or recipe.remembered(
        op, stored, lambda: rounded(*real_rows(op, recipe), stored, source_steps(op))
    )
    if not is_table(op):
        weight = weight_tensor(given, op.inputs[1].shape, stored)
        bias = constant(given.bias.astype(np.float32))
        return replace(op, inputs=(operand, weight, bias), _readers=None)

    def made(
        name: str, shape: tuple[int, ...], dtype: str, /, *inputs: Tensor, **attrs: object
    ) -> Tensor:
        return Tensor(name, shape, dtype, inputs, attrs, op.sources)

    if operand.dtype != "int32":
        operand = made("cast", operand.shape, "int32", operand, to="int32")
    ids = made("reshape", (operand.size,), "int32", operand, shape=(operand.size,))
    table = weight_tensor(given, op.inputs[0].shape, stored)
    rows = made("lookup", (ids.size, op.shape[-1]), op.dtype, table, ids)
    return made("reshape", op.shape, op.dtype, rows, shape=op.shape)
