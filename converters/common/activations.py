"""Activations. Decompositions use only ops that have integer kernels, where that is possible."""

from collections.abc import Callable

from npubridge.ir.builder import Builder
from npubridge.ir.tensor import Tensor


def elu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    # The builtin is negative exactly where x is, so a slope on its result scales that side.
    return b.unary("elu", x) if alpha == 1 else b.prelu(b.unary("elu", x), alpha)


def hard_sigmoid(b: Builder, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return b.hard_sigmoid(x, alpha, beta)


def leaky_relu(b: Builder, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return b.prelu(x, alpha)


def mish(b: Builder, x: Tensor) -> Tensor:
    """With s = sigmoid(-x), tanh(softplus(x)) is (1 - s * s) / (1 + s * s)."""
    falling = b.unary("sigmoid", b.mul(x, -1))
    square = b.mul(falling, falling)
    root = b.unary("rsqrt", b.add(square, 1))
    return b.mul(x, b.mul(b.sub(1, square), b.mul(root, root)))


def relu(b: Builder, x: Tensor) -> Tensor:
    return b.maximum(x, 0)


def selu(
    b: Builder, x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return b.mul(elu(b, x, alpha=alpha), gamma)


def sigmoid(b: Builder, x: Tensor) -> Tensor:
    return b.unary("sigmoid", x)


def softplus(b: Builder, x: Tensor) -> Tensor:
    """relu(x) + log(1 + exp(-|x|)), which cannot overflow."""
    small = b.unary("exp", b.mul(b.unary("abs", x), -1))
    return b.add(b.relu(x), b.unary("log", b.add(small, 1)))


def softsign(b: Builder, x: Tensor) -> Tensor:
    root = b.unary("rsqrt", b.add(b.unary("abs", x), 1))
    return b.mul(b.mul(x, root), root)


def swish(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return b.unary("swish", x) if alpha == 1 else b.mul(x, b.unary("sigmoid", b.mul(x, alpha)))


def tanh(b: Builder, x: Tensor) -> Tensor:
    return b.unary("tanh", x)


def thresholded_relu(b: Builder, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return b.where(b.binary("greater", x, alpha), x, 0) if alpha else b.relu(x)


def _affine(b: Builder, x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return b.add(b.mul(x, alpha), beta)


def _scaled_tanh(b: Builder, x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return b.mul(b.unary("tanh", b.mul(x, beta)), alpha)


# Those that other ops name in an attribute, each with how many of alpha and beta it has.
BY_NAME: dict[str, tuple[Callable[..., Tensor], int]] = {
    "relu": (relu, 0),
    "tanh": (tanh, 0),
    "sigmoid": (sigmoid, 0),
    "softsign": (softsign, 0),
    "softplus": (softplus, 0),
    "elu": (elu, 1),
    "selu": (selu, 0),
    "leakyrelu": (leaky_relu, 1),
    "thresholdedrelu": (thresholded_relu, 1),
    "hardsigmoid": (hard_sigmoid, 2),
    "affine": (_affine, 2),
    "scaledtanh": (_scaled_tanh, 2),
}
