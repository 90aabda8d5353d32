"""Forms of attention for integer kernels.

An integer SOFTMAX has a step of 1/256, so most of a long row rounds to nothing. With the knee t,
let y = p / (p + t), which is a sigmoid of the scores. Then p = p * y + t * y. The first term holds
the few large probabilities and the second all small ones, each in a tensor with its own scale.
"""

import math

from npubridge.ir.builder import Builder
from npubridge.ir.matching import private
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Tensor

# Of a matrix product that is written out: its elements, and the matrices in its batch.
_MAX_PRODUCTS = 2**20
_MAX_MATRICES = 16


@rule("matmul", quantized_only=True)
def late_division(b: Builder, op: Tensor) -> Tensor | None:
    """Attention multiplies exponentials, in two levels, with the values, and divides afterwards."""
    if not _has_knee(op):
        return None
    knee, shifted = op.attrs["knee"], _less_row_peak(b, op)
    total = b.reduce("sum", b.unary("exp", shifted), [-1])
    # In units of the knee, and with a rough sum that the division at the end corrects.
    logits = b.sub(shifted, b.add(_rough_log(b, total, inverse=False), math.log(knee)))
    nearly, small = b.unary("exp", logits), b.unary("sigmoid", logits)
    large = b.mul(nearly, small)
    sums = [b.reduce("sum", level, [-1]) for level in (large, small)]
    total = b.add(*sums)
    root = b.unary("rsqrt", total)
    inverse = b.mul(root, root)
    _allow(1.2, logits, nearly, large, root)
    _allow(1.5, *sums, total, inverse)
    return b.mul(b.add(_times_values(b, op, large), _times_values(b, op, small)), inverse)


@rule("matmul", quantized_only=True)
def two_level_softmax(b: Builder, op: Tensor) -> Tensor | None:
    """Attention takes large probabilities from SOFTMAX, and small ones from a sigmoid."""
    if not _has_knee(op):
        return None
    probabilities = op.inputs[0]
    peak = b.reduce("max", probabilities, [-1])
    shift = b.add(_rough_log(b, peak, inverse=True), math.log(op.attrs["knee"]))
    small = b.unary("sigmoid", b.sub(_less_row_peak(b, op), shift))
    large = b.mul(probabilities, small)
    # The shift was rough, so each row has a knee of its own. It follows from the sum being one.
    rest = b.relu(b.sub(1.0, b.reduce("sum", large, [-1])))
    total = b.reduce("sum", small, [-1])
    root = b.unary("rsqrt", total)
    knee = b.mul(b.mul(rest, root), root)
    _allow(1.3, total, root, knee)
    return b.add(_times_values(b, op, large), b.mul(_times_values(b, op, small), knee))


def _has_knee(op: Tensor) -> bool:
    return "knee" in op.attrs and private(op.inputs[0], "softmax")


def _less_row_peak(b: Builder, op: Tensor) -> Tensor:
    scores = op.inputs[0].inputs[0]
    return b.sub(scores, b.reduce("max", scores, [-1]))


def _times_values(b: Builder, op: Tensor, weights: Tensor) -> Tensor:
    return b.op("matmul", weights, op.inputs[1], transposed=op.attrs["transposed"])


def _rough_log(b: Builder, x: Tensor, *, inverse: bool) -> Tensor:
    """log(z) within 0.4 for z from 1 to 300, where x is z or 1 / z. LOG has no integer kernel."""
    for _ in range(3):
        x = b.unary("rsqrt", x)
    if inverse:
        return b.add(b.mul(x, 6.0), -6.0)
    return b.add(b.mul(x, -10.5), 10.5)


def _allow(headroom: float, *tensors: Tensor) -> None:
    for tensor in tensors:
        tensor.headroom = headroom


@rule("matmul", quantized_only=True)
def matmul_as_products(b: Builder, op: Tensor) -> Tensor | None:
    """A small product of two activations becomes a broadcast MUL and a SUM."""
    left, right = op.inputs
    depth, (rows, columns) = left.shape[-1], op.shape[-2:]
    count = op.size // (rows * columns)
    if op.size * depth > _MAX_PRODUCTS or count > _MAX_MATRICES or op.dtype != "float32":
        return None
    right = right if op.attrs["transposed"] else b.move_axis(right, -1, -2)
    sides = [
        b.split(b.reshape(b.expand(x, (*op.shape[:-2], 1, 1)), (count, -1, depth)), [1] * count, 0)
        for x in (left, right)
    ]
    products = (
        b.mul(b.reshape(one, (1, rows, 1, depth)), b.reshape(other, (1, 1, columns, depth)))
        for one, other in zip(*sides, strict=True)
    )
    return b.reshape(b.concat([b.reduce("sum", each, [3]) for each in products], 1), op.shape)
