"""The Fourier transform, and ops on its result.

A complex tensor arrives as its real and its imaginary part, and ops on one have the domain
`complex`. An op with a complex result returns both parts.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from npubridge.converters.common.operands import ints
from npubridge.converters.tflite import indexing, movement
from npubridge.converters.tflite.options import tflite_op
from npubridge.frontend.graph import Node
from npubridge.frontend.registry import register_converter
from npubridge.ir.builder import Builder
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

complex_op = partial(register_converter, framework="tflite", domain="complex")
Parts = Sequence[Tensor]
_MOVES: dict[str, Callable[..., Tensor]] = {
    "CONCATENATION": movement.concatenation,
    "EXPAND_DIMS": movement.expand_dims,
    "RESHAPE": movement.reshape,
    "SLICE": indexing.slice_by_size,
    "SQUEEZE": movement.squeeze,
    "STRIDED_SLICE": indexing.strided_slice,
    "TRANSPOSE": movement.transpose,
}


@tflite_op("RFFT2D")
def rfft2d(b: Builder, x: Tensor, lengths: Tensor) -> Parts:
    """Each of the last two axes is cut, or padded with zeros, to its length."""
    height, width = ints(lengths)
    require(x.rank >= 2 and min(height, width) > 0, f"{list(x.shape)} has no such transform")
    x = b.slice(x, {-2: slice(height), -1: slice(width)})
    real, imaginary = _transformed(b, x, width, width // 2 + 1)
    if height == 1:
        return real, imaginary
    (p, q), (r, s) = (
        _transformed(b, b.move_axis(t, -2, -1), height, height) for t in (real, imaginary)
    )
    return [b.move_axis(part, -1, -2) for part in (b.sub(p, s), b.add(q, r))]


def _transformed(b: Builder, x: Tensor, length: int, bins: int) -> Parts:
    """The first bins of the transform of a real last axis, as two matrix products."""
    check_size((x.shape[-1], bins, 4))
    angles = np.outer(np.arange(x.shape[-1]), np.arange(bins)) % length * (-2 * np.pi / length)
    return b.matmul(x, np.cos(angles)), b.matmul(x, np.sin(angles))


@complex_op("COMPLEX_ABS")
def magnitude(b: Builder, x: Parts) -> Tensor:
    return b.unary("sqrt", b.add(*(b.mul(part, part) for part in x)))


@complex_op("REAL", "IMAG")
def part(b: Builder, x: Parts, *, node: Node) -> Tensor:
    return x[node.op_type == "IMAG"]


@complex_op("CAST")
def cast(b: Builder, x: Parts, *, dtype: str) -> Tensor | Parts:
    return x if dtype == "complex64" else b.cast(x[0], dtype)


@complex_op("SHAPE")
def shape_of(b: Builder, x: Parts, *, dtype: str) -> Tensor:
    return movement.shape_of(b, x[0], dtype=dtype)


@complex_op(*_MOVES)
def moved(b: Builder, *operands: Tensor | Parts, node: Node, **attributes: Any) -> Parts:
    sides = ([t if isinstance(t, Tensor) else t[side] for t in operands] for side in (0, 1))
    return [_MOVES[node.op_type](b, *each, **attributes) for each in sides]
