"""A model as its file holds it. Targets judge this form, whoever wrote the file."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from npubridge.ir.ops import encode
from npubridge.ir.program import is_op, upstream
from npubridge.ir.tensor import Tensor, integers

METADATA_VERSION = 2  # of the entry "npubridge", where the file has several signatures


@dataclass(eq=False)
class Operator:
    """One operator of a .tflite file. Options have the names of the schema, in camel case."""

    name: str
    version: int
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    options: Mapping[str, Any] = field(default_factory=dict)
    options_table: str | None = None
    sources: Sequence[str] = ()

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are computed at run time."""
        return [tensor for tensor in self.inputs if not tensor.is_constant]

    @property
    def macs(self) -> int:
        if self.name == "TRANSPOSE_CONV":
            return self.inputs[2].size * math.prod(self.inputs[1].shape[:3])
        if self.name in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
            return self.output.size * self.inputs[1].size // self.output.shape[-1]
        if self.name == "BATCH_MATMUL":
            return self.output.size * self.inputs[0].shape[-2 if self.options.get("adjX") else -1]
        if self.name == "UNIDIRECTIONAL_SEQUENCE_LSTM":
            return math.prod(self.output.shape[:-1]) * sum(t.size for t in self.inputs[1:9])
        return 0


@dataclass(frozen=True)
class Signature:
    """How callers know a file: by a key, and by names that stand for those of its ports."""

    key: str = "serving_default"
    inputs: Mapping[str, str] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)


@dataclass
class FileModel:
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    operators: list[Operator]
    metadata: dict[str, bytes] = field(default_factory=dict)
    signature: Signature = Signature()

    def readers(self) -> defaultdict[Tensor, list[Operator]]:
        """The distinct operators that read each tensor that is computed at run time."""
        readers = defaultdict(list)
        for op in self.operators:
            for tensor in dict.fromkeys(op.operands):
                readers[tensor].append(op)
        return readers


def omitted() -> Tensor:
    """What stands in the place of an optional operand that an operator does without."""
    return replace(integers([]), op="omitted")


def public_name(aliases: Mapping[str, str], port: str) -> str:
    """The name that one side of a signature gives to a port."""
    return next((alias for alias, name in aliases.items() if name == port), port)


def operator_of(op: Tensor) -> Operator:
    builtin = encode(op)
    results = [op if dtype is None else Tensor(op.op, op.shape, dtype) for dtype in builtin.results]
    return Operator(
        builtin.name,
        builtin.version,
        builtin.inputs,
        results,
        builtin.options,
        builtin.options_table,
        op.sources,
    )


def file_model(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> FileModel:
    """The operators behind some lowered tensors. Each output is finished before the next begins."""
    operators = [operator_of(op) for op in upstream(outputs.values()) if is_op(op)]
    results: dict[str, Tensor] = {}
    named: set[Tensor] = set()
    for name, tensor in outputs.items():
        # A tensor has one name, so an output that is an input, a constant or another is copied.
        if tensor in named or not is_op(tensor):
            operands = [tensor, integers(tensor.shape)]
            tensor = replace(tensor, op="reshape", data=None, inputs=(tensor,))
            operators.append(Operator("RESHAPE", 1, operands, [tensor], sources=(name,)))
        named.add(tensor)
        results[name] = tensor
    return FileModel(dict(inputs), results, operators)
