"""Forms for the typed operators that Qualcomm's compiler refuses."""

import math
from dataclasses import replace

from npubridge.ir.builder import Builder
from npubridge.ir.tensor import Tensor, constant
from npubridge.targets import facts
from npubridge.targets.finishing import forms, order, ports
from npubridge.targets.finishing.editing import requantized
from npubridge.targets.qualcomm.joins import without_misjoins
from npubridge.targets.target import Target
from npubridge.tflite.model import FileModel, Operator, operator_of

_NONE, _RELU = 0, 1
_GROUPED_VERSION = 6


def for_hexagon(file: FileModel, target: Target) -> FileModel:
    file = ports.int64_as_int32(file)
    for change in (_as_groups, _with_plain_relu):
        operators = [new for op in file.operators for new in change(op)]
        file = replace(file, operators=operators)
    file = forms.applied(file, lambda op: None if target.takes(op) else _FORMS.get(op.name))
    operators = [new for op in file.operators for new in _in_another_type(op, target)]
    return order.in_turns(without_misjoins(replace(file, operators=operators), target), target)


def _as_groups(op: Operator) -> list[Operator]:
    """An int16 depthwise convolution is taken as a CONV_2D with one group for each channel."""
    if op.name != "DEPTHWISE_CONV_2D" or op.output.dtype != "int16":
        return [op]
    x, weight, bias = op.inputs
    data = weight.value.transpose(3, 1, 2, 0)
    filters = replace(weight, shape=data.shape, data=data, attrs={})
    options = {key: value for key, value in op.options.items() if key != "depthMultiplier"}
    inputs = [x, filters, bias]
    grouped = Operator(
        "CONV_2D", _GROUPED_VERSION, inputs, op.outputs, options, "Conv2DOptions", op.sources
    )
    return [grouped]


def _with_plain_relu(op: Operator) -> list[Operator]:
    if op.output.dtype != "int16" or not op.output.quant:
        return [op]
    if op.name == "RELU6":
        return forms.clipped(replace(op, name="RELU"), -math.inf, 6.0)
    low, high = forms.fused_limits(op)
    if high == math.inf:
        return [op]
    plain = replace(op, options={**op.options, "fusedActivationFunction": _NONE if low else _RELU})
    return forms.clipped(plain, low or -math.inf, high)


def _minimum(b: Builder, op: Operator) -> Tensor | None:
    quant = op.output.quant
    if not quant or quant.dtype != "int16":
        return None
    negated = tuple(
        constant(quant.encode(-quant.decode(x.value)), quant)
        if x.is_constant
        else forms.times(x, -1, quant)
        for x in op.inputs
    )
    largest = Tensor("maximum", op.output.shape, quant.dtype, negated, quant=quant)
    return forms.times(largest, -1, quant)


def _float_modulo(b: Builder, op: Operator) -> Tensor | None:
    x, divisor = op.inputs
    return b.sub(x, b.mul(b.op("floor_div", x, divisor), divisor))


def _in_another_type(op: Operator, target: Target) -> list[Operator]:
    """A quantized op in float, or an op on truth values in int32, if that keeps it on the NPU."""
    x = facts.data_operand(op)
    # The NPU's int16 RSQRT is exact, but LiteRT's is far off below 300 steps. In float, both agree.
    is_fine = target.takes(op) and (op.name, x.dtype) != ("RSQRT", "int16")
    if is_fine or op.macs or len(op.outputs) > 1 or not (x.quant or x.dtype == "bool"):
        return [op]
    dtype = "float32" if x.quant else "int32"

    def is_data(tensor: Tensor) -> bool:
        is_condition = op.name == "SELECT_V2" and tensor is op.inputs[0]
        return tensor.dtype == x.dtype and not is_condition

    def widened(tensor: Tensor) -> Tensor:
        if tensor.is_constant:
            values = tensor.quant.decode(tensor.value) if tensor.quant else tensor.value
            return constant(values.astype(dtype))
        return requantized(tensor, None) if x.quant else Builder().cast(tensor, dtype)

    wide = {tensor: widened(tensor) for tensor in op.inputs if is_data(tensor)}
    inner = replace(op, version=1, inputs=[wide.get(tensor, tensor) for tensor in op.inputs])
    casts = [operator_of(tensor) for tensor in wide.values() if not tensor.is_constant]
    operators = [*(replace(cast, sources=op.sources) for cast in casts), inner]
    if op.output.dtype == x.dtype and op.name not in ("EQUAL", "NOT_EQUAL"):
        result = Tensor(op.output.op, op.output.shape, dtype)
        inner.outputs = [result]
        back = requantized(result, op.output.quant) if x.quant else Builder().cast(result, "bool")
        operators.append(replace(operator_of(back), outputs=op.outputs, sources=op.sources))
    return operators if all(map(target.takes, operators)) else [op]


_FORMS: dict[str, forms.Form] = {
    "FLOOR_DIV": forms.floor_div,
    "FLOOR_MOD": _float_modulo,
    "MINIMUM": _minimum,
    "REDUCE_MIN": lambda b, op: forms.minimum_as_maximum(b, op) if op.output.quant else None,
    "REDUCE_PROD": forms.product_in_halves,
}
