"""The PIR format: JSON, whose ops read and make numbered values."""

import json
import math
from typing import Any, TypeVar

from npubridge.errors import ConversionError
from npubridge.files import read_file
from npubridge.frontend.graph import Node, Reference
from npubridge.frontend.readers.paddle.files import Files
from npubridge.frontend.readers.paddle.hints import without_hints
from npubridge.frontend.readers.paddle.model import Model, check_op_count, control_flow_error
from npubridge.frontend.readers.paddle.schema import DTYPES
from npubridge.frontend.readers.paddle.weights import read_weights

Kind = TypeVar("Kind")
_NOT_FINITE = {"INF": math.inf, "-INF": -math.inf, "NaN": math.nan}
# Variants of an op that one converter covers.
_SYNONYMS = {"sync_batch_norm": "batch_norm"}
# How many operands an op has before its state, which only training reads and updates.
_STATELESS_OPERANDS = {
    "batch_norm": 5,
    "rnn": 4,
    "quantize_linear": 3,
    "dequantize_linear": 3,
    "fake_quantize_range_abs_max": 2,
    "fake_quantize_moving_average_abs_max": 2,
    "fake_quantize_dequantize_moving_average_abs_max": 2,
}
_UNSET_DTYPE = "Undefined(ALL_DTYPE)"


def read_pir(files: Files) -> Model:
    content = read_file(files.program)
    try:
        document = json.loads(content)
        if not isinstance(document, dict) or document.get("base_code", {}).get("magic") != "pir":
            raise ConversionError(
                f"{files.program} is JSON, but no Paddle program. "
                "Give the .json file that lies beside the .pdiparams file."
            )
        ops = document["program"]["regions"][0]["blocks"][0]["ops"]
        check_op_count(files.program, len(ops))
        if branching := [op["#"].partition(".")[2] for op in ops if "regions" in op]:
            raise control_flow_error(files.program, branching)
        reader = _Reader()
        for op in ops:
            reader.add(op)
        reader.model.outputs = [name for _, name in sorted(reader.fetched)]
    # The document may have any structure, and these are the ways in which it can fail to fit.
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ConversionError(
            f"{files.program} is damaged or cut short ({type(error).__name__}: {error}). "
            "Download or export the model again."
        ) from error
    reader.model.weights = read_weights(files, reader.declared)
    return reader.model


def _typed(value: object, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} stands where a {kind.__name__} belongs")
    if isinstance(value, str):
        value.encode()  # JSON can hold half a surrogate pair, which no file can hold as a name
    return value


def _dims(values: object) -> list[int]:
    return [_typed(extent, int) for extent in _typed(values, list)]


def _value(tagged: Any) -> Any:
    if "VD" in tagged:
        return _NOT_FINITE[tagged["VD"]]
    if tagged["#"] == "0.a_array":
        return [_value(item) for item in tagged["D"]]
    return None if tagged.get("D") == _UNSET_DTYPE else tagged.get("D")


class _Reader:
    def __init__(self) -> None:
        self.model = Model()
        self.declared: dict[str, list[int]] = {}
        self.fetched: list[tuple[int, str]] = []
        self.values: dict[int, Reference] = {0: ""}  # 0 is an omitted operand

    def add(self, op: Any) -> None:
        if op["#"] == "p":
            name = _typed(op["A"][3], str)
            if op.get("OA", [True])[0]:  # what is not persistable is not in the weights file
                self.declared[name] = _dims(op["O"]["TT"]["D"][1])
            self.values[op["O"]["%"]] = name
            return
        attributes = {_typed(entry["N"], str): _value(entry["AT"]) for entry in op.get("A", ())}
        operands = [self._read(entry["%"]) for entry in op["I"]]
        results = [entry["%"] for entry in op["O"]]
        match op["#"]:
            case "0.combine":
                self.values[results[0]] = tuple(_typed(name, str) for name in operands)
            case "0.split":
                self.values.update(zip(results, _typed(operands[0], tuple), strict=True))
            case "0.slice":
                self.values[results[0]] = _typed(operands[0], tuple)[attributes["index"]]
            case "1.data" | "1.feed":
                name = self.values[results[0]] = _typed(attributes["name"], str)
                self._input(name, attributes["dtype"], _dims(attributes["shape"]))
            case "1.fetch":
                self._output(_typed(attributes["name"], str), attributes["col"], operands[0])
            case _:
                self._compute(op, operands, attributes)

    def _read(self, number: int) -> Reference:
        if number not in self.values:
            raise ValueError(f"value {number} is read before any op makes it")
        return self.values[number]

    def _input(self, name: str, dtype: str, dims: list[int]) -> None:
        if dtype not in DTYPES.values() or dtype == "bfloat16":
            raise ConversionError(
                f"input {name!r} has the element type {dtype}. "
                "Export the model with float32 or integer inputs."
            )
        self.model.declare_input(name, dims, dtype)

    def _output(self, name: str, column: object, source: Reference) -> None:
        if name != source:
            self.model.nodes.append(Node("assign", (_typed(source, str),), (name,)))
        self.fetched.append((_typed(column, int), name))

    def _compute(self, op: Any, operands: list[Reference], attributes: dict[str, Any]) -> None:
        stored = _typed(op["#"], str).rpartition(".")[2]
        op_type = _SYNONYMS.get(stored.removesuffix("_"), stored.removesuffix("_"))
        outputs: list[str] = []
        for result in op["O"]:
            # Values have no names in the file, so they are known by their op and number.
            name = f"{op_type}.{_typed(result['%'], int)}"
            if result["TT"]["#"] == "0.t_vec":
                parts = tuple(f"{name}.{index}" for index in range(len(result["TT"]["D"])))
                self.values[result["%"]] = parts
                outputs += parts
            elif result["%"]:
                self.values[result["%"]] = name
                outputs.append(name)
            else:
                outputs.append("")
        if op_type in _STATELESS_OPERANDS:
            operands = operands[: _STATELESS_OPERANDS[op_type]]
        elif stored.endswith("_") and op_type != "share_data":
            # Later readers of the operand that an in-place op overwrites see its result.
            overwritten = op["I"][1 if op_type == "assign_out" else 0]["%"]
            if overwritten:
                self.values[overwritten] = outputs[0]
        label = _typed(attributes.get("struct_name", ""), str) + "".join(outputs[:1])
        kept = without_hints(op_type, attributes)
        self.model.nodes.append(Node(op_type, tuple(operands), tuple(outputs), kept, label))
