"""Normalizations. `stash_type` asks for statistics in float32, which they are in anyway."""

import math

from npubridge.converters.common import norms, shapes
from npubridge.converters.common.operands import one_of
from npubridge.converters.onnx.operands import onnx_op
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.tensor import Tensor

# Keeps a norm of zero from being divided by, and changes no other result in float32.
_TINY = 1e-30


@onnx_op("BatchNormalization")
def batch_normalization(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    node: Node,
) -> Tensor:
    # Before opset 14, asking for the statistics is what turns training on.
    if training_mode or any(node.outputs[1:]):
        raise ConversionError("it is in training mode. Export the model for inference.")
    rows = x if spatial and x.rank > 1 else shapes.as_matrix(b, x, 1)
    scale, bias, mean, variance = (b.reshape(t, [-1]) for t in (scale, bias, mean, variance))
    return b.reshape(norms.batch_norm(b, rows, scale, bias, mean, variance, epsilon), x.shape)


@onnx_op("LayerNormalization")
def layer_normalization(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    result = norms.layer_norm(b, x, scale, bias, axis, epsilon)
    return [result, *norms.statistics(b, x, axis, epsilon)]


# ONNX Runtime writes the second name, in the standard domain.
@onnx_op("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return norms.layer_norm(b, x, scale, None, axis, epsilon, centre=False)


@onnx_op("InstanceNormalization")
def instance_normalization(
    b: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    # Exporters write a group norm as this op on a reshape to [N, groups, -1]. With the channels
    # and positions merged into one axis, it would need a transpose on either side.
    if x.op == "view" and not x.attrs["shuffle"].moves and x.rank == 3:
        image, groups = x.inputs[0], x.shape[1]
        if image.rank > 3 and image.shape[0] == x.shape[0] and image.shape[1] % groups == 0:
            normalized = norms.group_norm(b, image, None, None, groups, epsilon)
            return norms.channel_affine(b, b.reshape(normalized, x.shape), scale, bias)
    return norms.instance_norm(b, x, scale, bias, epsilon)


@onnx_op("GroupNormalization")
def group_normalization(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    # Before opset 21 there is one scale and one bias for each group.
    if scale.size == num_groups:
        shape = (num_groups, x.shape[1] // num_groups)
        scale, bias = (b.expand(b.reshape(t, (-1, 1)), shape) for t in (scale, bias))
    return norms.group_norm(b, x, scale, bias, num_groups, epsilon)


@onnx_op("MeanVarianceNormalization")
def mean_variance_normalization(
    b: Builder, x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    """Here epsilon is added to the deviation, not to the variance."""
    centred = b.sub(x, b.reduce("mean", x, axes))
    deviation = b.unary("sqrt", b.reduce("mean", b.pow(centred, 2), axes))
    return b.div(centred, b.add(deviation, epsilon))


@onnx_op("LpNormalization")
def lp_normalization(b: Builder, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    one_of("p", p, (1, 2))
    if p == 2:
        unit_mean_square = b.normalize(x, [axis], _TINY, centre=False)
        return b.mul(unit_mean_square, 1 / math.sqrt(x.shape[axis]))
    root = b.unary("rsqrt", b.add(b.reduce("sum", b.unary("abs", x), [axis]), _TINY))
    return b.mul(x, b.mul(root, root))


onnx_op("LRN")(norms.local_response_normalization)
