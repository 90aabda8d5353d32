"""Decompositions of activations, for targets that lack the builtin."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from npubridge.ir.bounds import bounds
from npubridge.ir.builder import Builder
from npubridge.ir.ops import SPECS
from npubridge.ir.ops.elementwise import ERF_RATE, ERF_SERIES
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Array, Interval, Tensor, is_all

# The linear and cubic coefficients of the sigmoid's argument: fitted to erf, and the tanh form's.
_ERF_GELU = (1.60031, 0.0694)
_TANH_GELU = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
_GELU_FLAT = 4.0  # past this, GELU is x or zero


def gated(b: Builder, x: Tensor, gate: Tensor, flat_below: float) -> Tensor:
    """x * gate, noting where the gate is shut, so that the range of x can end there."""
    return b.op("mul", x, gate, responds=(flat_below, math.inf))


def fitted(function: Callable[[Array], Array], interval: Interval, degree: int) -> list[float]:
    """A polynomial that is close to the function throughout the interval, lowest power first."""
    series = Chebyshev.interpolate(function, degree, interval).convert(kind=Polynomial)
    # Rounded, so that another build of numpy gives the same file.
    return [float(f"{coefficient:.8g}") for coefficient in series.coef]


def polynomial(b: Builder, x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Lowest power first."""
    total = b.constant(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = b.add(b.mul(x, total), coefficient)
    return total


def erf_tail(b: Builder, x: Tensor, size: Tensor, rate: float) -> Tensor:
    """1 - erf(sqrt(rate) * size), where `size` is |x|, as exact as float32."""
    t = b.div(1.0, b.add(b.mul(size, ERF_RATE * math.sqrt(rate)), 1.0))
    return b.mul(polynomial(b, t, ERF_SERIES[::-1]), b.unary("exp", b.mul(b.mul(x, x), -rate)))


@rule("hard_swish")
def hard_swish_as_product(b: Builder, op: Tensor) -> Tensor:
    """Hard-swish becomes an ADD with a fused clip, and a MUL."""
    if op.inputs[0].op == "pin":  # No weights could absorb a factor, so x keeps its scale.
        x = op.inputs[0]
        return gated(b, x, b.mul(b.clip(b.add(x, 3.0), 0.0, 6.0), 1 / 6), -3.0)
    # Each factor takes the root of the 1/6, which the weights before then absorb.
    root = math.sqrt(6)
    x = b.mul(op.inputs[0], 1 / root)
    return gated(b, x, b.clip(b.add(x, 3 / root), 0.0, root), -3 / root)


@rule("gelu", approximate=True, quantized_only=True)
def gelu_as_sigmoid(b: Builder, op: Tensor) -> Tensor | None:
    """GELU becomes x * sigmoid(1.702 x), within 0.021, where that was measured to do no harm."""
    if not op.attrs.get("rough"):
        return None
    x = b.mul(op.inputs[0], 1.702)
    return b.mul(gated(b, x, b.unary("sigmoid", x), SPECS["swish"].responds[0]), 1 / 1.702)


@rule("gelu", approximate=True, quantized_only=True)
def gelu_as_cubic(b: Builder, op: Tensor) -> Tensor:
    """GELU becomes x times the sigmoid of a cubic, within 0.0005."""
    linear, cubic = _TANH_GELU if op.attrs["approximate"] else _ERF_GELU
    # The weights on both sides absorb this factor, which leaves the cubic without one.
    factor = cubic ** (1 / 3)
    x, flat = b.mul(op.inputs[0], factor), _GELU_FLAT * factor
    square = b.op("mul", x, x, clamp=(0.0, flat**2), responds=(-flat, flat))
    exponent = b.op("mul", x, b.add(square, linear / factor), responds=(-flat, flat))
    return b.mul(gated(b, x, b.unary("sigmoid", exponent), -flat), 1 / factor)


@rule("gelu")
def decompose_gelu(b: Builder, op: Tensor) -> Tensor | None:
    """The tanh form of GELU becomes x times the sigmoid of a cubic."""
    if not op.attrs["approximate"]:
        return None
    x, (linear, cubic) = op.inputs[0], _TANH_GELU
    return b.mul(x, b.unary("sigmoid", b.mul(x, b.add(b.mul(b.mul(x, x), cubic), linear))))


@rule("gelu")
def gelu_as_erf(b: Builder, op: Tensor) -> Tensor | None:
    """A float GELU becomes a series for erf, for a compiler that is too old for the builtin."""
    if op.attrs["approximate"]:
        return None
    x = op.inputs[0]
    # Erf is odd, so only its half above zero is needed, and no SIGN, which is too new as well.
    size = b.unary("abs", x)
    tail = erf_tail(b, x, size, 0.5)
    return b.sub(b.relu(x), b.mul(b.mul(size, tail), 0.5))


@rule("log", approximate=True, quantized_only=True)
def softplus_by_exp(b: Builder, op: Tensor) -> Tensor | None:
    """The logarithm in softplus, which has no integer kernel, becomes a cubic, within 0.002."""
    if (parts := _softplus_parts(b, op)) is None:
        return None
    small = b.unary("exp", parts[1])
    series = fitted(lambda y: np.log1p(y) / y, (0, 1), 2)
    return b.add(parts[0], b.mul(small, polynomial(b, small, series)))


@rule("log", approximate=True, quantized_only=True)
def softplus_by_sigmoid(b: Builder, op: Tensor) -> Tensor | None:
    """Without EXP, the logarithm in softplus becomes a cubic of a sigmoid, within 0.002."""
    if (parts := _softplus_parts(b, op)) is None:
        return None
    small = b.unary("sigmoid", parts[1])
    series = fitted(lambda y: -np.log1p(-y) / y, (0, 0.5), 2)
    return b.add(parts[0], b.mul(small, polynomial(b, small, series)))


def _softplus_parts(b: Builder, log: Tensor) -> tuple[Tensor, Tensor] | None:
    """a and z such that the op is a + log(1 + exp(z)), where z is never above zero."""
    total = log.inputs[0]
    if total.op != "add" or total.inputs[0].op != "exp" or not is_all(total.inputs[1], 1):
        return None
    x = total.inputs[0].inputs[0]
    if x.shape != log.shape or "clamp" in total.attrs | total.inputs[0].attrs:
        return None
    if bounds(x)[1] <= 0:
        return b.constant(0.0), x
    return b.relu(x), b.mul(b.unary("abs", x), -1)


@rule("tanh")
def tanh_as_sigmoid(b: Builder, op: Tensor) -> Tensor:
    """Tanh becomes 2 * sigmoid(2 x) - 1."""
    return b.add(b.mul(b.unary("sigmoid", b.mul(op.inputs[0], 2.0)), 2.0), -1.0)


@rule("leaky_relu")
def leaky_relu_as_prelu(b: Builder, op: Tensor) -> Tensor:
    """Leaky ReLU becomes PRELU with one slope for all channels."""
    slope = b.expand(b.constant(op.attrs["alpha"]), (*[1] * (op.rank - 1), *op.shape[-1:]))
    return b.op("prelu", op.inputs[0], slope)


@rule("abs")
def abs_as_maximum(b: Builder, op: Tensor) -> Tensor:
    """An absolute value becomes the larger of x and -x."""
    return b.op("maximum", op.inputs[0], b.mul(op.inputs[0], -1))


@rule("leaky_relu", "prelu", "abs")
def slopes_as_relu(b: Builder, op: Tensor) -> Tensor:
    """An activation with slope a below zero becomes a * x + (1 - a) * relu(x)."""
    x = op.inputs[0]
    slope = op.inputs[1] if op.op == "prelu" else b.constant(op.attrs.get("alpha", -1.0))
    return b.add(b.mul(x, slope), b.mul(b.relu(x), b.sub(1.0, slope)))
