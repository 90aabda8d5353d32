"""A TFLite operator's type, operands and options, as its converter gets them."""

import re
import struct
from ast import literal_eval
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from npubridge.frontend.readers import tflite_tensors as tensors
from npubridge.ir.tensor import Tensor
from npubridge.tflite.model import Operator

# These choose a kernel, or repeat what the operands say. None changes what the operator means.
_IGNORED = {
    *("asymmetricQuantizeInputs", "potScaleInt16", "quantizedBiasType", "validateIndices"),
    *("depthMultiplier", "valuesCount", "inDataType", "outDataType", "outputType", "outType"),
}
_NAMES = {
    option: {code: name for name, code in vars(enum).items() if name.isupper()}
    for option, enum in (
        ("fusedActivationFunction", schema.ActivationFunctionType),
        ("padding", schema.Padding),
    )
}
# The places of the input, the weights and the bias among an operator's operands.
_BIASED = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1, 2)),
    "TRANSPOSE_CONV": (2, 1, 3),
}
_TYPED_BY_RESULT = ("ARG_MAX", "ARG_MIN", "SHAPE")
# Which of an LSTM's operands are given if it has no peepholes, projection or layer norm.
_PLAIN_LSTM = [*range(9), *range(12, 16), 18, 19]


def op_type(op: Operator) -> str:
    """A custom or composite operator goes by its own name."""
    if op.name == "STABLEHLO_COMPOSITE":
        return str(op.options["name"].decode())
    return str(literal_eval(op.name[7:])) if op.name.startswith("CUSTOM ") else op.name


def operands_and_attributes(op: Operator) -> tuple[list[Tensor], dict[str, Any]]:
    """With what LiteRT's kernels read from the tensors' types made explicit."""
    operands, found = list(op.inputs), _attributes(op)
    if _stays_native(op, found):
        if cell := operands[19].quant:
            found["cell_scale"] = cell.scale
        operands = operands[:16]
    elif op.name == "CAST":
        found |= _cast_attributes(operands[0], op.output)
    elif op.name in _TYPED_BY_RESULT:
        found["dtype"] = op.output.dtype
    elif op.name == "SVDF" and op.output.quant:
        found.pop("fused_activation_function", None)  # The integer kernel leaves it to the range.
    if op.output.dtype == "float32" and op.name not in ("DEQUANTIZE", "CAST"):
        operands = [_as_hybrid_weights(tensor) for tensor in operands]
    if op.name in _BIASED:
        operands = _with_kernel_bias_scale(operands, *_BIASED[op.name])
    return operands, found


def _attributes(op: Operator) -> dict[str, Any]:
    """The options that differ from the schema's defaults, so newer ones do no harm until set."""
    if op.name.startswith("CUSTOM"):
        return _custom(op.options.get("customOptions", b""))
    defaults = vars(getattr(schema, f"{op.options_table}T")()) if op.options_table else {}
    return {
        re.sub("(?=[A-Z])", "_", key).lower(): _NAMES[key].get(value, value)
        if key in _NAMES
        else value
        for key, value in op.options.items()
        if key not in _IGNORED and value != defaults.get(key) and value != b""
    }


def _custom(content: bytes) -> dict[str, Any]:
    """The entries of a FlexBuffer map. Some ops store a C struct instead, which stays bytes."""
    try:
        root = flexbuffers.GetRoot(content)
        if root.IsMap:
            return dict(_value(root, iter(range(len(content)))))
    except (struct.error, ValueError, LookupError, TypeError, RuntimeError, StopIteration):
        pass
    return {"custom_options": content} if content else {}


def _value(item: Any, budget: Iterator[int]) -> Any:
    """Entries may point to one another, so no more are read than there are bytes."""
    next(budget)
    if item.IsMap:
        pairs = zip(item.AsMap.Keys, item.AsMap.Values, strict=True)
        return {key.AsKey: _value(value, budget) for key, value in pairs}
    return [_value(each, budget) for each in item.AsVector] if item.IsVector else item.Value


def _cast_attributes(x: Tensor, result: Tensor) -> dict[str, Any]:
    """A CAST works on the stored integers, so it needs the scale of each side that has one."""
    if x.quant == result.quant and x.quant is not None:
        return {"dtype": "float32"}
    sides = {"input_quant": x, "output_quant": result}
    return {"dtype": result.dtype} | {
        k: t.quant for k, t in sides.items() if tensors.is_quantized(t)
    }


def _as_hybrid_weights(tensor: Tensor) -> Tensor:
    """Early converters marked the int8 weights of a float operator as uint8."""
    if tensor.dtype != "uint8" or tensor.quant is None or not tensor.is_constant:
        return tensor
    attrs = {**tensor.attrs, "zero_points": [0]}
    return replace(tensor, dtype="int8", data=tensor.value.view(np.int8), attrs=attrs)


def _with_kernel_bias_scale(operands: list[Tensor], x: int, weight: int, bias: int) -> list[Tensor]:
    """Integer kernels add the bias to their sums, so its own scale does not count."""
    given = operands[bias] if bias < len(operands) else None
    quant = operands[x].quant
    if not (given and given.size and given.is_constant and quant and operands[weight].quant):
        return operands
    if given.dtype not in ("int32", "int64", "int16"):
        return operands
    real = tensors.stored_values(given) * (quant.scale * tensors.scales(operands[weight]))
    data = real.astype(np.float32)
    attrs = {"name": given.label}
    return [*operands[:bias], Tensor("constant", data.shape, attrs=attrs, data=data)]


def _stays_native(op: Operator, found: dict[str, Any]) -> bool:
    """Whether an operator is the plain LSTM over a sequence, which keeps its variables."""
    given = [index for index, tensor in enumerate(op.inputs) if tensor.op != "omitted"]
    return (
        op.name == "UNIDIRECTIONAL_SEQUENCE_LSTM"
        and given == _PLAIN_LSTM
        and found.get("fused_activation_function") == "TANH"
        and not found.get("diagonal_recurrent_tensors")
        and op.inputs[0].dtype != "int16"
        and all(tensor.attrs["is_variable"] for tensor in op.inputs[18:20])
        and op.inputs[18].quant == op.output.quant
        and _has_several_steps(op.inputs[0], 0 if found.get("time_major") else 1)
    )


def _has_several_steps(x: Tensor, time_axis: int) -> bool:
    return x.shape[time_axis] > 1 or time_axis in x.attrs["open_axes"]
