"""Matrix products, norms and recurrent layers."""

from typing import Any

import torch

from npubridge.frontend.readers.aten.rules import TRAINING, Call, Ints, UnsupportedError, rule

# The ONNX op, and where torch has each of its gates.
_RECURRENT: dict[str, tuple[str, Ints, dict[str, Any]]] = {
    "lstm": ("LSTM", (0, 3, 1, 2), {}),
    "gru": ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", (0,), {}),
    "rnn_relu": ("RNN", (0,), {}),
}


@rule("matmul", "mm", "bmm", "mv", "dot", "vdot")
def matmul(c: Call, x: Any, y: Any) -> Any:
    if not (x.numel() and y.numel()):
        return torch.zeros_like(c.result)
    return c.op("MatMul", x, y)


@rule("linear")
def linear(c: Call, x: Any, weight: Any, bias: Any = None) -> str:
    if x.ndim == weight.ndim == 2:
        return c.op("Gemm", x, weight, bias, transB=1)
    product = c.op("MatMul", x, c.transpose(weight, range(weight.ndim)[::-1]))
    return product if bias is None else c.op("Add", product, bias)


@rule("addmm", "baddbmm", "addmv", "addbmm")
def add_product(c: Call, addend: Any, x: Any, y: Any, *, beta: float = 1, alpha: float = 1) -> Any:
    if c.name == "addmm" and x.numel() and y.numel():
        return c.op("Gemm", x, y, addend, alpha=float(alpha), beta=float(beta))
    product = (x @ y).sum(0) if c.name == "addbmm" else x @ y
    return product * alpha + addend * beta if beta else product * alpha


@rule("einsum")
def einsum(c: Call, equation: str, operands: Any, *, path: Any = None) -> str:
    return c.op("Einsum", *operands, equation=equation)


@rule("bilinear")
def bilinear(c: Call, x: Any, y: Any, weight: Any, bias: Any = None) -> Any:
    product = torch.einsum("...i,oij,...j->...o", x, weight, y)
    return product if bias is None else product + bias


def _affine(weight: Any, bias: Any, shape: Ints) -> tuple[Any, Any]:
    ones = torch.ones(tuple(shape))
    return ones if weight is None else weight, ones * 0 if bias is None else bias


@rule("batch_norm", "native_batch_norm", "_native_batch_norm_legit_functional")
def batch_norm(
    c: Call, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any
) -> Any:
    training, _, epsilon = settings[:3]
    weight, bias = _affine(weight, bias, x.shape[1:2])
    if training and mean is not None:
        raise UnsupportedError(TRAINING)
    if training:  # Without running statistics, the batch's own are used at inference too.
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    return c.op("BatchNormalization", x, weight, bias, mean, variance, epsilon=epsilon)


@rule("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def trained_batch_norm(c: Call, *operands: Any) -> Any:
    return batch_norm(c, *operands[:5], False, *operands[5:])


@rule("_native_batch_norm_legit")
def exported_batch_norm(c: Call, *operands: Any) -> Any:
    running = () if c.overload != "no_stats" else (None, None)
    return batch_norm(c, *operands[:3], *running, *operands[3:])


@rule("instance_norm")
def instance_norm(
    c: Call, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any
) -> Any:
    own_statistics, _, epsilon = settings[:3]
    if not own_statistics or mean is not None:
        return batch_norm(c, x, weight, bias, mean, variance, *settings)
    return c.op("InstanceNormalization", x, *_affine(weight, bias, x.shape[1:2]), epsilon=epsilon)


@rule("layer_norm", "native_layer_norm")
def layer_norm(
    c: Call, x: Any, shape: Ints, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    operands = x, _affine(weight, bias, shape)[0], bias
    count = 1 if c.name == "layer_norm" else 3
    return c.ops(count, "LayerNormalization", *operands, axis=-len(shape), epsilon=eps)


@rule("rms_norm", "_fused_rms_norm")
def rms_norm(c: Call, x: Any, shape: Ints, weight: Any = None, eps: float | None = None) -> str:
    epsilon = torch.finfo(x.dtype).eps if eps is None else eps
    scale = _affine(weight, None, shape)[0]
    return c.op("RMSNormalization", x, scale, axis=-len(shape), epsilon=epsilon)


@rule("group_norm")
def group_norm(
    c: Call, x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> str:
    operands = _affine(weight, bias, x.shape[1:2])
    return c.op("GroupNormalization", x, *operands, num_groups=groups, epsilon=eps)


@rule("native_group_norm")
def exported_group_norm(c: Call, x: Any, weight: Any, bias: Any, *settings: Any) -> str:
    return group_norm(c, x, settings[-2], weight, bias, settings[-1])


@rule("_weight_norm_interface")
def weight_norm(c: Call, direction: Any, length: Any, dim: int = 0) -> Any:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


@rule(*_RECURRENT)
def recurrent(c: Call, x: Any, first: Any, weights: Any, *settings: Any) -> Any:
    states = list(first) if c.name == "lstm" else [first]
    if c.overload != "input" or states[0].shape != states[-1].shape:  # packed, or with projections
        return NotImplemented
    has_bias, layers, dropout, training, is_bidirectional, batch_first = settings
    if training and dropout:
        raise UnsupportedError(TRAINING)
    op_type, gates, attributes = _RECURRENT[c.name]
    sides, size, each = 1 + is_bidirectional, states[0].shape[-1], 2 + 2 * has_bias
    attributes = {**attributes, "direction": "bidirectional" if is_bidirectional else "forward"}
    attributes |= {"activations": ["Relu"] * sides} if c.name == "rnn_relu" else {}

    def stacked(layer: int, kind: int) -> Any:
        own = (weights[(layer * sides + side) * each + kind] for side in range(sides))
        return torch.stack([torch.cat([w.split(size)[gate] for gate in gates]) for w in own])

    sequence, finals = c.transpose(x, (1, 0, 2) if batch_first else ()), []
    for layer in range(layers):
        bias = torch.cat([stacked(layer, 2), stacked(layer, 3)], 1) if has_bias else None
        starts = [state[layer * sides : (layer + 1) * sides] for state in states]
        operands = sequence, stacked(layer, 0), stacked(layer, 1), bias, None, *starts
        steps, *last = c.ops(1 + len(states), op_type, *operands, hidden_size=size, **attributes)
        sequence = c.op("Reshape", c.transpose(steps, (0, 2, 1, 3)), [0, 0, -1])
        finals.append(last)
    joined = (c.op("Concat", *parts, axis=0) for parts in zip(*finals, strict=True))
    return [c.transpose(sequence, (1, 0, 2) if batch_first else ()), *joined]
