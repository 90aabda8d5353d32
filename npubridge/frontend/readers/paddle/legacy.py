"""The legacy format: a ProgramDesc message, whose ops read and write variables through slots."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from google.protobuf.message import DecodeError

from npubridge.errors import ConversionError
from npubridge.files import read_file
from npubridge.frontend.graph import Node, Reference
from npubridge.frontend.readers.paddle.files import Files
from npubridge.frontend.readers.paddle.hints import without_hints
from npubridge.frontend.readers.paddle.legacy_ops import PIR_FORMS, TRAINING_SLOTS, PirForm
from npubridge.frontend.readers.paddle.model import Model, check_op_count, control_flow_error
from npubridge.frontend.readers.paddle.schema import ATTRIBUTE_FIELDS, DTYPES, ProgramDesc
from npubridge.frontend.readers.paddle.weights import read_weights

Slots = dict[str, tuple[str, ...]]
_UNSAVED_KINDS = (9, 10, 15, 17)  # feed list, fetch list, reader, raw
# In inference, these ops read the threshold that they wrote in training.
_READ_OUT_SCALE = ("moving_average_abs_max_scale", "fake_channel_wise_quantize_abs_max")
_SLOT_THRESHOLD = re.compile(r"([A-Z][A-Za-z]*)(\d{1,4})_threshold")


def read_legacy(files: Files) -> Model:
    damaged = ConversionError(
        f"{files.program} is no Paddle program: it is damaged, cut short or of another format. "
        "Download or export the model again."
    )
    try:
        program = ProgramDesc.FromString(read_file(files.program))
    except DecodeError as error:
        raise damaged from error
    if not program.blocks or not program.blocks[0].ops:
        raise damaged
    ops = [_Op(op) for op in _checked_ops(files, program.blocks[0].ops)]
    variables = {_text(variable.name): variable for variable in program.blocks[0].variables}
    saved = {
        name: variable.type.dense.tensor.dims
        for name, variable in variables.items()
        if variable.persistable and variable.type.kind not in _UNSAVED_KINDS
    }
    if not any(op.type == "fetch" for op in ops):
        raise ConversionError(
            f"{files.program} has no outputs, so it is a training program. Export an inference "
            "model with paddle.jit.save or paddle.static.save_inference_model."
        )
    model = Model(weights=read_weights(files, saved))
    for name in _by_column(ops, "feed"):
        tensor = variables[name].type.dense.tensor if name in variables else None
        if tensor is None or DTYPES.get(tensor.dtype, "bfloat16") == "bfloat16":
            raise ConversionError(
                f"input {name!r} of {files.program} is not declared with a usable element type. "
                "Export the model with float32 or integer inputs."
            )
        model.declare_input(name, tensor.dims, DTYPES[tensor.dtype])
    floats = {
        name
        for name, variable in variables.items()
        if "float" in DTYPES.get(variable.type.dense.tensor.dtype, "")
    }
    working = [op for op in ops if op.type not in ("feed", "fetch")]
    binder = _Binder(model, working, floats)
    for op in working:
        binder.add(op)
    model.outputs = [binder.read(name) for name in _by_column(ops, "fetch")]
    return model


def _checked_ops(files: Files, ops: Any) -> Any:
    check_op_count(files.program, len(ops))
    if branching := [
        _text(op.type)
        for op in ops
        if any(ATTRIBUTE_FIELDS.get(a.type) in ("block", "blocks") for a in op.attributes)
    ]:
        raise control_flow_error(files.program, branching)
    return ops


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _plain(value: Any) -> Any:
    """A protobuf field's value in Python's own types."""
    if isinstance(value, bytes):
        return _text(value)
    if isinstance(value, int | float):
        return value
    if isinstance(value, Iterable):
        return [_plain(item) for item in value]
    return next((number for _, number in value.ListFields()), 0)  # a Scalar message


class _Op:
    """An op as the file has it. Empty slots are left out."""

    def __init__(self, message: Any) -> None:
        self.type = _text(message.type)
        self.inputs, self.outputs = self._slots(message.inputs), self._slots(message.outputs)
        self.attributes: dict[str, Any] = {}
        self.variable_attributes: Slots = {}
        for attribute in message.attributes:
            name, kind = _text(attribute.name), ATTRIBUTE_FIELDS.get(attribute.type)
            if kind is None:
                raise ConversionError(
                    f"attribute {name!r} of a {self.type} op has the unknown type "
                    f"{attribute.type}. The file is damaged; export the model again."
                )
            value = _plain(getattr(attribute, kind))
            if kind in ("variable", "variables"):
                self.variable_attributes[name] = (value,) if kind == "variable" else tuple(value)
            else:
                self.attributes[name] = value

    @staticmethod
    def _slots(slots: Any) -> Slots:
        names = {
            _text(slot.name): tuple(map(_text, filter(None, slot.variables))) for slot in slots
        }
        return {slot: variables for slot, variables in sorted(names.items()) if variables}

    def pir_form(self) -> PirForm:
        if self.type in PIR_FORMS:
            return PIR_FORMS[self.type]
        leading = [slot for slot in ("X", "Input", "Y") if slot in self.inputs]
        inputs = " ".join(slot + "*" * (len(self.inputs[slot]) > 1) for slot in leading)
        main = next((slot for slot in ("Out", "Output", "Y") if slot in self.outputs), "")
        return PirForm(self.type, inputs, outputs=main and f"{main}*")


def _by_column(ops: list[_Op], op_type: str) -> list[str]:
    """The variables that are fed or fetched."""
    chosen = [op for op in ops if op.type == op_type]
    if all(isinstance(op.attributes.get("col"), int) for op in chosen):
        chosen.sort(key=lambda op: op.attributes["col"])
    slots = [op.outputs if op_type == "feed" else op.inputs for op in chosen]
    return [name for slot in slots for names in slot.values() for name in names]


def _dtype(code: int) -> str | None:
    return None if code == -1 else DTYPES.get(code, f"type {code}")


def _snake_case(slot: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", slot).lower()


class _Binder:
    """Turns ops into nodes. A variable may be written many times; each value gets its own name."""

    def __init__(self, model: Model, ops: list[_Op], floats: set[str]) -> None:
        self.model, self.floats = model, floats
        self.current: dict[str, str] = {}
        self.writes_left = Counter(name for op in ops for name in self._results(op))

    def read(self, variable: str) -> str:
        return self.current.get(variable, variable)

    def add(self, op: _Op) -> None:
        form = op.pir_form()
        slots = {slot: tuple(map(self.read, names)) for slot, names in op.inputs.items()}
        computed = {k: tuple(map(self.read, names)) for k, names in op.variable_attributes.items()}
        read = {slot: list(zip(op.inputs[slot], slots[slot], strict=True)) for slot in slots}
        outputs = tuple(map(self._write, self._results(op)))
        self._note_thresholds(op, read)

        inputs: list[Reference] = []
        for slot in form.inputs.split():
            names = slots.pop(slot.removesuffix("*"), ())
            inputs.append(names if len(names) > 1 or (names and "*" in slot) else "".join(names))
        operands: dict[str, Reference] = {
            slot: names if len(names) > 1 else names[0]
            for slot, names in (slots | computed).items()
            if names and slot not in TRAINING_SLOTS
        }
        renamed = form.keywords
        attributes = {k: v for k, v in op.attributes.items() if k not in renamed}
        named = {_snake_case(k): v for k, v in operands.items() if k not in renamed}
        for old, new in renamed.items():
            if old in operands:
                named[new] = operands[old]
            elif op.attributes.get(old) not in (None, "", []):
                attributes[new] = op.attributes[old]
        attributes = {
            name: _dtype(value) if name == "dtype" and isinstance(value, int) else value
            for name, value in without_hints(form.op_type, attributes).items()
            if name not in named
        }
        stored = op.outputs.get("OutScale", ("",))[0]
        is_test = op.attributes.get("is_test", True)
        if op.type in _READ_OUT_SCALE and is_test and stored in self.model.weights:
            named["out_scale"] = stored
        node = Node(form.op_type, tuple(inputs), outputs, attributes, named_inputs=named)
        self.model.nodes.append(node)

    def _results(self, op: _Op) -> list[str]:
        """The variables that an op writes, main ones first; "" where one is left out."""
        listed = [slot.removesuffix("*") for slot in op.pir_form().outputs.split()]
        main = [name for slot in listed for name in op.outputs.get(slot, ("",))]
        others = [
            name for slot, names in op.outputs.items() if slot not in listed for name in names
        ]
        # Running statistics are written back to their weights, but only in training.
        return main + [name for name in others if name not in self.model.weights]

    def _write(self, variable: str) -> str:
        """The last value keeps the variable's name, unless an input or a weight has that."""
        if not variable:
            return ""
        self.writes_left[variable] -= 1
        left = self.writes_left[variable]
        taken = variable in self.model.inputs or variable in self.model.weights
        self.current[variable] = f"{variable}@{left + 1}" if left or taken else variable
        return self.current[variable]

    def _note_thresholds(self, op: _Op, read: dict[str, list[tuple[str, str]]]) -> None:
        """Move the thresholds that are attributes of the op to the tensors that they are for."""
        written = {
            slot: [(name, self.read(name)) for name in names] for slot, names in op.outputs.items()
        }
        main = op.pir_form().outputs.partition(" ")[0].removesuffix("*")
        for key in sorted(op.attributes, reverse=True):
            if key == "out_threshold":
                # Of several results, it is only known to hold for one.
                tensors = written.get(main, []) if len(written.get(main, [])) == 1 else []
            elif match := _SLOT_THRESHOLD.fullmatch(key):
                tensors = (read | written).get(match[1], [])[int(match[2]) :][:1]
            else:
                continue
            threshold = op.attributes.pop(key)
            for variable, tensor in tensors:
                if variable in self.floats and isinstance(threshold, float):
                    self.model.thresholds.setdefault(tensor, threshold)
