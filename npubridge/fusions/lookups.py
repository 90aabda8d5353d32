"""Whole numbers as indices and positions."""

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.ops import evaluate
from npubridge.ir.program import upstream
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Array, Tensor
from npubridge.ir.values import Analysis, is_local

_VOCABULARY = 256  # a table with this many rows is taken to be an embedding
_LARGEST_TABLE = 2**22  # elements that a lookup may add to the file


@rule("gather", quantized_only=True)
def plain_lookup(b: Builder, op: Tensor) -> Tensor | None:
    """Token ids index their table as they are, so as in PyTorch they must not be negative.

    ONNX counts negative indices from the end, which takes a FLOOR_MOD that no NPU has.
    """
    table, wrapped = op.inputs
    if not table.is_constant or table.rank != 2 or op.attrs["axis"] or wrapped.op != "floor_mod":
        return None
    # A remainder that the source computes itself, as a hashed embedding does, must stay.
    if len(table.value) < _VOCABULARY or not set(wrapped.sources) <= set(op.sources):
        return None
    b.note(f"The indices of node {op.label!r} must not be negative.")
    return b.like(op, table, wrapped.inputs[0])


@rule("sin", "cos", quantized_only=True)
def sine_as_lookup(b: Builder, op: Tensor) -> Tensor | None:
    """The sine or cosine of positions from a constant table is looked up in a table too."""
    steps = upstream([op], lambda t: t.is_constant or t.op == "gather" or not is_local(t))
    ends = {t for step in steps for t in step.operands} - {*steps}
    if len(ends) != 1 or (lookup := ends.pop()).op != "gather":
        return None
    table, ids = lookup.inputs
    rows = table.shape[lookup.attrs["axis"]]
    if not table.is_constant or rows * op.size > _LARGEST_TABLE * ids.size:
        return None

    def result(chosen: Array) -> Array:
        values = {ids: chosen.reshape(ids.shape)}
        for step in (lookup, *steps):
            arrays = [t.value if t.is_constant else values[t] for t in step.inputs]
            values[step] = evaluate(step.op, arrays, step.attrs, step.dtype)
        return values[op]

    count = ids.size
    parts = [result(np.arange(start, start + count) % rows) for start in range(0, rows, count)]
    # Random ids show along which axis the rows lie, and that each follows from its own id alone.
    probe = np.random.default_rng(0).integers(0, rows, count)
    for axis in (axis for axis, extent in enumerate(op.shape) if extent == count):
        sines = np.concatenate(parts, axis).take(np.arange(rows), axis)
        if np.allclose(sines.take(probe, axis), result(probe), rtol=0, atol=1e-6):
            flat = np.moveaxis(sines, axis, 0)
            found = b.take(b.constant(flat.reshape(rows, -1)), b.reshape(ids, [count]), 0)
            return b.move_axis(b.reshape(found, (count, *flat.shape[1:])), 0, axis)
    return None


@rule("div")
def division_as_product(b: Builder, op: Tensor) -> Tensor | None:
    """Whole numbers are multiplied by a divisor's inverse, unless the quotient is then rounded."""
    x, divisor = op.inputs
    if not divisor.is_constant or not (np.abs(divisor.value) > 1e-30).all() or _is_rounded(op):
        return None
    return b.mul(x, 1 / divisor.value)


def _is_rounded(x: Tensor) -> bool:
    """41 times the inverse of 41 is just below one."""
    known = Analysis()
    return any(
        known[op].is_whole or (is_local(op) and known[op].is_counted and _is_rounded(op))
        for op in x.readers
    )
