"""Rewrites that make a quantized model speak of real values.

Between a quantize op and its dequantize op, Paddle's tensors hold quantized values. Here each such
stretch becomes one rounding of real values. What fits no pattern stays, and converts literally.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from npubridge.frontend.graph import Node
from npubridge.frontend.readers.paddle.model import Model, operand
from npubridge.ir.tensor import Array

ROUNDING = "fake_quantize_dequantize_moving_average_abs_max"
QUANTIZERS = (
    "quantize_linear",
    "fake_quantize_range_abs_max",
    "fake_quantize_moving_average_abs_max",
)
DEQUANTIZERS = (
    "dequantize_linear",
    "fake_dequantize_max_abs",
    "fake_channel_wise_dequantize_max_abs",
)
# The axis of an op's weights, its second operand, that runs over the output channels.
CHANNEL_AXES = {
    **dict.fromkeys(("conv2d", "depthwise_conv2d", "conv3d"), 0),
    **dict.fromkeys(("conv2d_transpose", "mul", "matmul", "fc"), 1),
}
_INT8_MAX = 127


def use_real_values(model: Model) -> None:
    model.nodes = [new for node in model.nodes for new in _with_real_weights(model, node)]
    model.nodes = [_without_observer(model, node) for node in model.nodes]
    producers = model.producers()
    uses = Counter([*(name for node in model.nodes for name in node.reads()), *model.outputs])
    edits: dict[Node, list[Node]] = {}
    for node in model.nodes:
        source = producers.get(operand(node, 0))
        if node.op_type not in DEQUANTIZERS or source is None or not node.outputs:
            continue
        if source.op_type in QUANTIZERS:
            edits |= _joined_pair(model, source, node)
        elif source.op_type in CHANNEL_AXES and uses[operand(node, 0)] == 1:
            quantizer = producers.get(operand(source, 0))
            if quantizer is not None and quantizer.op_type in QUANTIZERS:
                edits |= _real_product(model, quantizer, source, node)
    model.nodes = [new for node in model.nodes for new in edits.get(node, [node])]


def stored_number(model: Model, name: str) -> float | None:
    """The value of a weight that holds one number."""
    array = model.weights.get(name)
    return float(array.item()) if array is not None and array.size == 1 else None


def _identity(node: Node) -> Node:
    return Node("assign", node.inputs[:1], node.outputs[:1], name=node.name)


def _without_observer(model: Model, node: Node) -> Node:
    """An observer passes its input on, and only tells its threshold."""
    if node.op_type == "moving_average_abs_max_scale":
        stored = str(node.named_inputs.get("out_scale", ""))
    elif node.op_type.endswith("quantize_linear") and node.attributes.get("only_observer"):
        stored = operand(node, 1)
    else:
        return node
    if (threshold := stored_number(model, stored)) is not None:
        model.thresholds[operand(node, 0)] = threshold
    return _identity(node)


def _real_weights(model: Model, node: Node, thresholds: Array, bits: object, axis: int) -> Node:
    """A node that turns the integers in another's second operand into real values."""
    name = f"{operand(node, 1)}@{''.join(node.outputs[:1])}"
    model.weights[f"{name}.threshold"] = thresholds
    attributes = {"bit_length": bits, "quant_axis": axis}
    return Node("dequantize_linear", (operand(node, 1), f"{name}.threshold"), (name,), attributes)


def _with_real_weights(model: Model, node: Node) -> list[Node]:
    """Weight-only quantization stores integer weights, and their steps as an attribute."""
    attributes = dict(node.attributes)
    bits = attributes.pop("quantize_weight_bits", None)
    steps = attributes.pop(f"{operand(node, 1)}_quant_scale", None)
    weight = model.weights.get(operand(node, 1))
    if bits not in (8, 16) or weight is None or not isinstance(steps, list):
        return [node]
    if not all(isinstance(step, float) for step in steps):
        return [node]
    if weight.dtype.kind == "f":  # the copy for testing, whose weights are real already
        return [replace(node, attributes=attributes)]
    thresholds = np.array(steps) * (2 ** (bits - 1) - 1)
    real = _real_weights(model, node, thresholds, bits, CHANNEL_AXES.get(node.op_type, 0))
    inputs = (node.inputs[0], *real.outputs, *node.inputs[2:])
    return [real, replace(node, inputs=inputs, attributes=attributes)]


def _is_plain(model: Model, node: Node) -> bool:
    """Whether a quantize or dequantize op is symmetric, as all of PaddleSlim's are."""
    if not node.op_type.endswith("_linear") or not operand(node, 2):
        return True
    return stored_number(model, operand(node, 2)) == 0


def _rounding(quantizer: Node, output: str) -> Node:
    attributes = {"round_type": 0} if quantizer.op_type == "quantize_linear" else {}
    attributes |= quantizer.attributes
    kept = {k: v for k, v in attributes.items() if k not in ("quant_axis", "only_observer")}
    return Node(ROUNDING, quantizer.inputs[:2], (output,), kept)


def _joined_pair(model: Model, quantizer: Node, dequantizer: Node) -> dict[Node, list[Node]]:
    """dequantize(quantize(x)) -> round(x), where both have one and the same grid."""
    threshold = stored_number(model, operand(quantizer, 1))
    bits = quantizer.attributes.get("bit_length", 8)
    given = dequantizer.attributes
    if dequantizer.op_type == "dequantize_linear":
        same_values = given.get("bit_length", 8) == bits and (
            given.get("qmax") == quantizer.attributes.get("qmax")
        )
    else:
        same_values = bits == 8 and given.get("max_range") == _INT8_MAX
    if (
        same_values
        and threshold is not None
        and threshold == stored_number(model, operand(dequantizer, 1))
        and _is_plain(model, quantizer)
        and _is_plain(model, dequantizer)
    ):
        return {dequantizer: [_rounding(quantizer, dequantizer.outputs[0])]}
    return {}


def _real_product(
    model: Model, quantizer: Node, product: Node, dequantizer: Node
) -> dict[Node, list[Node]]:
    """dequantize(product(quantize(x), w)) -> product(round(x), dequantize(w))."""
    weight = model.weights.get(operand(product, 1))
    threshold = stored_number(model, operand(quantizer, 1))
    if (
        weight is None
        or weight.ndim < 2
        or threshold is None
        or quantizer.op_type == "quantize_linear"
        or quantizer.attributes.get("bit_length", 8) != 8
        # A bias would be quantized too, and an activation would act on the integers.
        or product.named_inputs
        or product.op_type == "fc"
        or product.attributes.get("fuse_activation")
    ):
        return {}
    axis = CHANNEL_AXES[product.op_type]
    if product.op_type == "matmul":
        axis = weight.ndim - (2 if product.attributes.get("transpose_y") else 1)
    scales = dequantizer.inputs[1] if len(dequantizer.inputs) > 1 else ""
    max_range = dequantizer.attributes.get("max_range")
    if isinstance(scales, str) and isinstance(max_range, float) and max_range > 0:
        input_scale, thresholds = scales, np.array(_INT8_MAX**2 / max_range)
    elif (
        isinstance(scales, tuple)
        and len(scales) == 2
        and dequantizer.attributes.get("quant_bits") == [8, 8]
        and scales[0] in model.weights
        and model.weights[scales[0]].size == weight.shape[axis]
    ):
        input_scale, thresholds = scales[1], model.weights[scales[0]]
    else:
        return {}
    if stored_number(model, input_scale) != threshold:
        return {}
    rounded = _rounding(quantizer, f"{operand(product, 0)}@{operand(dequantizer, 0)}")
    real = _real_weights(model, product, thresholds, 8, axis)
    inputs = (*rounded.outputs, *real.outputs, *product.inputs[2:])
    return {
        product: [rounded, real, replace(product, inputs=inputs)],
        dequantizer: [_identity(dequantizer)],
    }
