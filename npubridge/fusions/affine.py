"""Multiplying by and adding constants: batch norm, bias and scale vanish into weights."""

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.matching import (
    by_input_channel,
    constant_operand,
    keeps_last_axis,
    per_channel,
    private,
    rows_scaled,
)
from npubridge.ir.ops import is_weighted
from npubridge.ir.ops.spatial import NO_PADS
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Tensor


@rule("add", "mul")
def merge_affines(b: Builder, op: Tensor) -> Tensor | None:
    """A chain of constant factors and addends becomes one product and one sum."""
    outer, inner_op = constant_operand(op, op.op), op.inputs[0]
    if outer is None or not private(inner_op, "add", "mul"):
        return None
    inner, x = constant_operand(inner_op, inner_op.op), inner_op.inputs[0]
    if inner is None or np.broadcast(inner, outer).size > max(inner.size, outer.size):
        return None
    with np.errstate(all="ignore"):
        merged = inner + outer if op.op == "add" else inner * outer
    if not np.isfinite(merged).all():
        return None
    if op.op == "add":
        return b.add(x, merged) if inner_op.op == "add" else None
    return b.mul(x, merged) if inner_op.op == "mul" else b.add(b.mul(x, outer), merged)


@rule("add", "mul")
def affine_into_producer(b: Builder, op: Tensor) -> Tensor | None:
    """A scalar or per-channel factor or addend joins the weights and bias of the op before it."""
    producer = op.inputs[0]
    values = per_channel(constant_operand(op, op.op))
    if values is None or not is_weighted(producer) or not producer.has_one_reader:
        return None
    if op.scheme and op.scheme.precision == "float32" and not producer.scheme:
        return None  # It would be rounded with the producer's result.
    if op.op == "mul":
        return None if producer.inputs[1].is_shared else rows_scaled(b, producer, values)
    x, weight, bias = producer.inputs
    return b.like(producer, x, weight, b.constant(bias.value + values))


@rule("add")
def matmul_add(b: Builder, op: Tensor) -> Tensor | None:
    """An addend of a matrix product becomes its bias, joins its weights, or is bound to it."""
    for product, addend in (op.inputs, op.inputs[::-1]):
        if not private(product, "dense", "matmul") or product.shape != op.shape:
            continue
        if product.op == "dense":
            x, weight, bias = product.inputs
            if (values := per_channel(addend.data)) is not None:
                return b.like(product, x, weight, b.constant(bias.value + values))
            if (
                addend is x
                and x.shape == op.shape
                and weight.steps is None
                and not weight.is_shared
            ):
                identity = np.eye(weight.shape[0], dtype=np.float32)
                return b.like(product, x, b.constant(weight.value + identity), bias)
        if not addend.is_constant and addend is not product and not op.attrs:
            # No layout op may come between the two.
            return b.like(op, product, addend, bound=True)
    return None


@rule("mul")
def scale_into_matmul(b: Builder, op: Tensor) -> Tensor | None:
    """A scalar factor on a matrix product moves to an operand whose weights can take it."""
    factor, product = constant_operand(op, "mul"), op.inputs[0]
    if factor is None or factor.size != 1 or not private(product, "matmul"):
        return None
    for side, operand in enumerate(product.inputs):
        origin = operand.inputs[0] if private(operand, "view") else operand
        if private(origin, "dense", "conv") and product.inputs[0] is not product.inputs[1]:
            operands = list(product.inputs)
            operands[side] = b.mul(operand, factor.item())
            return b.like(product, *operands)
    return None


def _commutes_with_affine(op: Tensor) -> bool:
    if op.op == "view":
        return keeps_last_axis(op)
    if op.op == "roll":
        return bool(op.attrs["shifts"][-1] == 0)
    return op.op == "mean" and op.rank - 1 not in op.attrs["axes"]


@rule("conv", "dense", "conv_transpose")
def affine_into_reader(b: Builder, op: Tensor) -> Tensor | None:
    """A scalar or per-channel factor joins the weights after it; an addend too, if unpadded."""
    affine, weight, bias = op.inputs
    between: list[Tensor] = []
    while _commutes_with_affine(affine) and all(map(is_weighted, affine.readers)) | bool(
        between and affine.has_one_reader
    ):
        between.append(affine)
        affine = affine.inputs[0]
    values = (
        per_channel(constant_operand(affine, affine.op)) if affine.op in ("add", "mul") else None
    )
    if values is None or not (affine.has_one_reader or all(map(is_weighted, affine.readers))):
        return None
    x = affine.inputs[0]
    factors = values if affine.op == "mul" else None
    if factors is None and op.op != "conv_transpose" and op.attrs.get("pads", NO_PADS) == NO_PADS:
        shifts = weight.value * by_input_channel(op, values)
        bias = b.constant(
            bias.value + shifts.reshape(len(shifts), -1).sum(axis=1, dtype=np.float64)
        )
    elif factors is None:
        # Borders must see zeros, so the addend stays; a factor before it can still move.
        factors = per_channel(constant_operand(x, "mul"))
        if factors is None or np.abs(factors).min() < 1e-3 * max(np.abs(values).max(), 1e-9):
            return None
        x = b.add(x.inputs[0], values / factors)
    if factors is not None:
        if weight.is_shared or (weight.steps is not None and factors.size > 1):
            return None  # They would be stored twice, or leave the source's grid.
        scale = factors if factors.size == 1 else by_input_channel(op, factors)
        weight = b.mul(weight, scale)
    for mover in reversed(between):
        x = b.like(mover, x)
    return b.like(op, x, weight, bias)
