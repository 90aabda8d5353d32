"""Inverse trigonometric and hyperbolic functions. The arc tangent is `b.unary("atan", x)`."""

import math

from npubridge.ir.builder import Builder
from npubridge.ir.emitter import Operand
from npubridge.ir.tensor import Tensor

# From here on, sqrt(x * x + 1) and sqrt(x * x - 1) are x in float32.
_LARGE = 2.0**13


def atan2(b: Builder, y: Operand, x: Operand) -> Tensor:
    """The angle of the point (x, y), from -pi to pi. Minus zero counts as zero."""
    y, x = b.aligned(y, x)
    # The smaller coordinate over the larger one is at most 1 in size, so it quantizes well.
    steep = b.binary("greater", b.unary("abs", y), b.unary("abs", x))
    small, large = b.where(steep, b.mul(x, -1), y), b.where(steep, y, x)
    angle = b.unary("atan", b.div(small, b.where(b.binary("equal", large, 0), 1, large)))
    upright = b.where(b.binary("less", y, 0), -math.pi / 2, math.pi / 2)
    level = b.where(b.binary("less", x, 0), b.mul(upright, 2), 0)
    return b.add(angle, b.where(steep, upright, level))


def asin(b: Builder, x: Tensor) -> Tensor:
    # By the half angle, whose tangent stays finite at both ends.
    cosine = b.unary("sqrt", b.mul(b.sub(1, x), b.add(x, 1)))
    return b.mul(b.unary("atan", b.div(x, b.add(cosine, 1))), 2)


def acos(b: Builder, x: Tensor) -> Tensor:
    return b.sub(math.pi / 2, asin(b, x))


def asinh(b: Builder, x: Tensor) -> Tensor:
    return b.mul(b.unary("sign", x), _area(b, b.unary("abs", x), 1))


def acosh(b: Builder, x: Tensor) -> Tensor:
    return _area(b, x, -1)


def atanh(b: Builder, x: Tensor) -> Tensor:
    return b.mul(b.sub(b.unary("log", b.add(x, 1)), b.unary("log", b.sub(1, x))), 0.5)


def _area(b: Builder, x: Tensor, offset: int) -> Tensor:
    """log(x + sqrt(x * x + offset)), without a square that could overflow."""
    near = b.minimum(x, _LARGE)
    root = b.add(b.unary("sqrt", b.add(b.mul(near, near), offset)), b.sub(x, near))
    return b.unary("log", b.add(x, root))
