"""Dynamic quantization: integer weights in float ops, whose kernels scale each row as it comes."""

from dataclasses import replace

import numpy as np

from npubridge.ir.ops.linear import groups
from npubridge.ir.parameters import is_table
from npubridge.ir.tensor import Array, Tensor, constant
from npubridge.quantize.recipe import Format, Recipe, Weights
from npubridge.quantize.weights import nearest, stored_weights, symmetric_scales, weight_tensor

_MIN_WEIGHTS = 1024  # fewer are not worth a pass over the activations


def has_hybrid_kernel(op: Tensor) -> bool:
    """Depthwise weights are few and sensitive, so they stay float."""
    if is_table(op):
        return op.inputs[0].size >= _MIN_WEIGHTS and bool(np.isfinite(op.inputs[0].value).all())
    return op.op in ("dense", "conv") and groups(op) == 1 and op.inputs[1].size >= _MIN_WEIGHTS


def real_rows(op: Tensor, recipe: Recipe) -> tuple[Array, Array]:
    """An op's weights or its table as [out, rest], and its bias."""
    return (op.inputs[0].value, np.zeros(0)) if is_table(op) else stored_weights(op, recipe)


def rounded(rows: Array, bias: Array, stored: Format) -> Weights:
    return nearest(rows, symmetric_scales(rows, stored), 0, bias, stored.limits)


def hybrid(op: Tensor, operand: Tensor, recipe: Recipe) -> Tensor:
    """The float op with integer weights, on its one run-time operand."""
    stored = recipe.formats[op]
    given = recipe.weights.get(op) or recipe.remembered(
        op, stored, lambda: rounded(*real_rows(op, recipe), stored)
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
