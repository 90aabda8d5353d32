"""A TFLite operator's options, as the attributes of a node."""

import re
import struct
from collections.abc import Iterator
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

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


def attributes(op: Operator) -> dict[str, Any]:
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
