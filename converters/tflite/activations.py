"""Activations and normalizations."""

import math

from npubridge.converters.common import activations, norms
from npubridge.converters.tflite.options import activated, tflite_op
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Builder
from npubridge.ir.tensor import Tensor

_SMALLEST_NORM = 1e-6  # that L2_NORMALIZATION divides by


@tflite_op("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
def relu(b: Builder, x: Tensor, *, node: Node) -> Tensor:
    return activated(b, x, node.op_type)


@tflite_op("LEAKY_RELU")
def leaky_relu(b: Builder, x: Tensor, *, alpha: float = 0.0) -> Tensor:
    return b.prelu(x, alpha)


@tflite_op("PRELU")
def prelu(b: Builder, x: Tensor, slope: Tensor) -> Tensor:
    return b.prelu(x, slope)


@tflite_op("ELU")
def elu(b: Builder, x: Tensor) -> Tensor:
    return activations.elu(b, x)


@tflite_op("LOGISTIC")
def logistic(b: Builder, x: Tensor) -> Tensor:
    return b.unary("sigmoid", x)


@tflite_op("GELU")
def gelu(b: Builder, x: Tensor, *, approximate: bool = False) -> Tensor:
    return b.gelu(x, approximate)


@tflite_op("SOFTMAX")
def softmax(b: Builder, x: Tensor, *, beta: float = 0.0) -> Tensor:
    return b.softmax(b.mul(x, beta))


@tflite_op("LOG_SOFTMAX")
def log_softmax(b: Builder, x: Tensor) -> Tensor:
    return b.softmax(x, log=True)


@tflite_op("L2_NORMALIZATION")
def l2_normalization(b: Builder, x: Tensor) -> Tensor:
    count = x.shape[-1]
    unit_mean_square = b.normalize(x, [-1], _SMALLEST_NORM**2 / count, centre=False)
    return b.mul(unit_mean_square, 1 / math.sqrt(count))


@tflite_op("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    b: Builder,
    x: Tensor,
    *,
    radius: int = 0,
    bias: float = 0.0,
    alpha: float = 0.0,
    beta: float = 0.0,
) -> Tensor:
    size = 2 * radius + 1
    result = norms.local_response_normalization(
        b, b.move_axis(x, -1, 1), size=size, alpha=alpha * size, beta=beta, bias=bias
    )
    return b.move_axis(result, 1, -1)
