"""Norms as means, products and RSQRT, all of which have integer kernels."""

import math

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Interval, Tensor

# The widest ratio of row sizes that one rough pass evens out; the largest row then has six steps.
_ROUGH_SPAN = 40.0
# Below this ratio, the product of both passes' factors is fine enough to scale x in one step.
_JOINT_SPAN = 8.0
_PROJECTIONS = 32
_TINY = 1e-12  # keeps a blank row finite in float; integer ops drop it


@rule("normalize")
def decompose_normalize(b: Builder, op: Tensor) -> Tensor:
    """A norm becomes means, products and RSQRT, all of which have integer kernels."""
    x = _centred(b, op)
    factor = b.unary("rsqrt", b.add(_variance(b, op, x), op.attrs["epsilon"]))
    factor.headroom = 1.25  # Clipping it would scale a whole row wrongly.
    return b.mul(x, factor)


@rule("normalize", quantized_only=True)
def two_pass_norm(b: Builder, op: Tensor) -> Tensor | None:
    """A norm first scales each row roughly, so that an integer can hold every row's variance."""
    if "spread" not in op.attrs:
        return None
    epsilon, (low, high) = op.attrs["epsilon"], op.attrs["spread"]
    x = even = _centred(b, op)
    counts, span = epsilon > 1e-4 * low**2, high / low
    rest = b.constant(math.sqrt(epsilon))
    while True:
        floor = max(low * 0.7, high / _ROUGH_SPAN)
        rough = _inverse_size(b, op, even, (floor, high), rest if counts else None)
        even, rest = b.mul(even, rough), b.mul(rough, rest)
        if floor < 2 * low:
            break
        low, high = low / floor, 1.0
    variance = _variance(b, op, even)
    variance = b.add(variance, b.mul(rest, rest) if counts else _TINY)
    # Rounding the rough factor leaves rows a little larger or smaller than they are in float.
    slack = 1 + min(span, _ROUGH_SPAN) / 200
    even.headroom, variance.headroom = slack, slack**2 * 1.2
    fine = b.op("rsqrt", variance, clamp=(-math.inf, 4.0))
    fine.headroom = slack * 1.1
    return b.mul(x, b.mul(rough, fine)) if span < _JOINT_SPAN else b.mul(even, fine)


def _centred(b: Builder, op: Tensor) -> Tensor:
    x = op.inputs[0]
    return b.sub(x, b.reduce("mean", x, op.attrs["axes"])) if op.attrs["centre"] else x


def _variance(b: Builder, op: Tensor, x: Tensor) -> Tensor:
    variance = b.reduce("mean", b.mul(x, x), op.attrs["axes"])
    if len(op.inputs) == 1:
        return variance
    _, directions, signs = op.inputs
    extra = b.matmul(x, directions.value.T)
    squares = b.mul(extra, extra)
    lacking = b.matmul(squares, signs.value[:, None] / x.shape[-1])
    if "spread" in op.attrs:
        slack = 1.1 + min(op.attrs["spread"][1] / op.attrs["spread"][0], _ROUGH_SPAN) / 200
        extra.headroom, squares.headroom, lacking.headroom = slack, slack**2, slack**2
        variance.headroom = slack**2
    return b.relu(b.add(variance, lacking))


def _inverse_size(
    b: Builder, op: Tensor, x: Tensor, spread: Interval, offset: Tensor | None
) -> Tensor:
    """About one over each row's root mean square. A square would double the span."""
    axes = op.attrs["axes"]
    if len(op.inputs) > 1:
        # The mean magnitude of a few random projections. Their pairs let a ReLU stand for ABS.
        directions = op.inputs[1].value[op.inputs[2].value > 0]
        basis = np.vstack([np.eye(x.shape[-1]), directions]) / math.sqrt(x.shape[-1])
        columns = basis.T @ np.random.default_rng(0).normal(size=(len(basis), _PROJECTIONS))
        pairs = np.hstack([columns, -columns]) * math.sqrt(2 * math.pi)
        size = b.reduce("mean", b.relu(b.matmul(x, pairs)), axes)
    else:
        size = b.reduce("mean", b.unary("abs", x), axes)
    size = b.add(size, _TINY * spread[0] if offset is None else offset)
    root = b.op("rsqrt", size, clamp=(-math.inf, (spread[0] / 2) ** -0.5))
    root.headroom = 1.1
    inverse = b.mul(root, root)
    inverse.headroom = 1.2
    return inverse
