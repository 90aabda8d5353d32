"""Rotating an embedding table that is also the weights of the last layer."""

import numpy as np

from npubridge.balance.bases import flat_rotation
from npubridge.ir.builder import Builder
from npubridge.ir.parameters import is_table, uses_by_parameter, weights_of
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor

_ROWS_FOR_A_COLUMN = 8  # so that the square matrices at its two ends are small beside the table
_SAME = 1e-5  # what is left of zero in the float32 product of a rotation and its inverse


def rotate_tied_tables(program: Program) -> bool:
    """A dense layer at each use undoes the rotation, and can absorb the stream's basis in turn."""
    b, tied = Builder(), [uses for uses in uses_by_parameter(program.ops()) if _is_tied(uses)]

    def turned(x: Tensor, matrix: Array) -> Tensor:
        return b.op("dense", x, b.constant(matrix), b.constant(np.zeros(len(matrix))))

    for uses in tied:
        table = weights_of(uses[0]).value
        rotation = flat_rotation(table.shape[1]).astype(np.float32)
        rotated = table @ rotation
        for op in uses:
            b.sources, stored = op.sources, b.constant(rotated)
            stored.attrs = {"shared": True}
            if is_table(op):
                program.replace(op, turned(b.like(op, stored), rotation))
            else:
                program.replace(op, b.like(op, turned(op.inputs[0], rotation.T), stored))
    return bool(tied)


def _is_tied(uses: list[Tensor]) -> bool:
    weight, kinds = weights_of(uses[0]), {op.op for op in uses}
    is_free = all(op.scheme is None and weights_of(op).steps is None for op in uses)
    is_tall = weight.shape[0] >= _ROWS_FOR_A_COLUMN * weight.shape[-1]
    return kinds == {"gather", "dense"} and is_free and is_tall


def drop_identities(program: Program) -> None:
    """Where the stream has the table's rotation, nothing is left to undo after a lookup."""
    for op in program.ops():
        if op.op == "dense" and is_table(op.inputs[0]) and op.shape == op.inputs[0].shape:
            x, weight, bias = op.inputs
            is_identity = np.allclose(weight.value, np.eye(op.shape[-1]), 0, _SAME)
            if is_identity and not bias.value.any() and not op.attrs:
                program.replace(op, x)
