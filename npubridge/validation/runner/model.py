"""Reading and cutting a .tflite file.

Boards have no flatbuffers package. The numbers passed to _Table's methods are the field slots of
TFLite's schema.fbs.
"""

from __future__ import annotations

import json
import re
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterable, Sequence

import numpy as np

from .errors import SetupError

_DTYPES = {0: "float32", 1: "float16", 10: "float64", 6: "bool", 9: "int8", 7: "int16", 2: "int32"}
_DTYPES.update({4: "int64", 3: "uint8", 16: "uint16", 15: "uint32"})
# UINT8, INT8, INT4 and INT2.
_WEIGHT_TYPES = {3, 9, 17, 19}
FULLY_CONNECTED, CUSTOM, BATCH_MATMUL = 9, 32, 126
# CONCATENATION, DEQUANTIZE, RESHAPE, TRANSPOSE, SQUEEZE, CAST, EXPAND_DIMS and QUANTIZE.
_KEEPS_VALUES = {2, 6, 22, 39, 43, 53, 70, 114}


class _Table:
    def __init__(self, content: bytes, position: int) -> None:
        self._content = content
        self.position = position

    def _read(self, code: str, position: int) -> int:
        if position < 0:
            raise ValueError("an offset points before the start")
        return int(struct.unpack_from("<" + code, self._content, position)[0])

    def locate(self, slot: int) -> int:
        """The position of a field, or 0 if it is absent."""
        vtable = self.position - self._read("i", self.position)
        entry = 4 + 2 * slot
        offset = self._read("H", vtable + entry) if entry < self._read("H", vtable) else 0
        return offset and self.position + offset

    def scalar(self, slot: int, code: str) -> int:
        position = self.locate(slot)
        return position and self._read(code, position)

    def follow(self, slot: int) -> int:
        position = self.locate(slot)
        return position and position + self._read("I", position)

    def vector(self, slot: int, dtype: str) -> np.ndarray:
        position = self.follow(slot)
        length = position and self._read("I", position)
        return np.frombuffer(self._content, dtype, length, position + 4)

    def integers(self, slot: int) -> tuple[int, ...]:
        return tuple(self.vector(slot, "<i4").tolist())

    def text(self, slot: int) -> str:
        return self.vector(slot, "u1").tobytes().decode(errors="replace")

    def tables(self, slot: int) -> list[_Table]:
        start = self.follow(slot) + 4
        return [
            _Table(self._content, start + 4 * index + offset)
            for index, offset in enumerate(self.vector(slot, "<u4").tolist())
        ]


@dataclass(frozen=True)
class Tensor:
    index: int
    name: str
    shape: tuple[int, ...]
    dtype: str  # Empty for strings, resources and the like.
    scale: float  # 0 unless quantized per tensor.
    zero_point: int
    per_channel: bool

    @property
    def contract(self) -> str:
        """Equal for two tensors whose bytes mean the same."""
        return f"{self.dtype}{list(self.shape)} scale {self.scale:.6g} zero {self.zero_point}"

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Port:
    """An input or output, and how it relates to the source model's."""

    name: str
    tensor: Tensor
    transposed: bool  # Known to be NHWC here and NCHW in the source.
    mean: list[float] | None
    std: list[float] | None


@dataclass(frozen=True)
class _Operator:
    code: int
    custom_name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Model:
    """The main subgraph of a .tflite file."""

    def __init__(self, content: bytes, label: str) -> None:
        if content[4:8] != b"TFL3":
            raise SetupError(f"{label} is not a .tflite file.")
        self.content = content
        self.label = label
        try:
            self._read_graph()
            self._read_ports(self._read_metadata())
        except (struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
            raise SetupError(f"{label} is damaged ({error}). Convert or copy it again.") from error
        if not self.inputs or not self.outputs:
            raise SetupError(f"{label} has no input or no output, so there is nothing to compare.")
        for port in self.inputs + self.outputs:
            if not port.tensor.dtype:
                raise SetupError(f"{port.name!r} of {label} is not numeric: it cannot be compared.")

    def _read_graph(self) -> None:
        self._root = _Table(self.content, struct.unpack_from("<I", self.content)[0])
        self._graph = self._root.tables(2)[0]
        self._entries = {table.text(2): table for table in self._root.tables(7)}
        own = [key for key, table in self._entries.items() if table.scalar(4, "I") == 0]
        # The keys of all entry points, and this subgraph's. A file may have none.
        self.signatures, self.signature = list(self._entries) or [""], own[0] if own else ""
        self._buffers = self._root.tables(4)
        self._tensor_tables = self._graph.tables(0)
        self._operator_tables = self._graph.tables(3)
        self.tensors = [self._read_tensor(index) for index in range(len(self._tensor_tables))]
        codes = [
            (max(code.scalar(0, "b"), code.scalar(3, "i")), code.text(1))
            for code in self._root.tables(1)
        ]
        self.operators = [
            _Operator(
                *codes[table.scalar(0, "I")],
                tuple(self.tensors[index].index for index in table.integers(1) if index >= 0),
                tuple(self.tensors[index].index for index in table.integers(2)),
            )
            for table in self._operator_tables
        ]
        self.custom_ops = sorted({op.custom_name for op in self.operators if op.code == CUSTOM})
        # What depends on the inputs, unlike a dequantized float16 weight.
        self.activations = set(self._graph.integers(1))
        for op in self.operators:
            if self.activations.intersection(op.inputs):
                self.activations.update(op.outputs)
        # Ops on constants alone run once at most, wherever they are.
        self.live_operators = [
            index for index, op in enumerate(self.operators) if self.activations & {*op.inputs}
        ]
        constants = [zlib.crc32(self._buffer(t.scalar(2, "I"))) for t in self._tensor_tables]
        self.checksums = [
            zlib.crc32(b"".join(struct.pack("<I", constants[index]) for index in op.inputs))
            for op in self.operators
        ]

    def _read_tensor(self, index: int) -> Tensor:
        table = self._tensor_tables[index]
        dtype = _DTYPES.get(table.scalar(1, "b"), "")
        scale, zero_point, per_channel = 0.0, 0, False
        if table.follow(4) and "int" in dtype:
            quantization = _Table(self.content, table.follow(4))
            scales = quantization.vector(2, "<f4")
            per_channel = len(scales) > 1
            if len(scales) == 1:
                scale, zero_point = float(scales[0]), int(quantization.vector(3, "<i8").sum())
        name, shape = table.text(3), table.integers(0)
        return Tensor(index, name, shape, dtype, scale, zero_point, per_channel)

    def _buffer(self, index: int) -> bytes:
        buffer = self._buffers[index]
        offset = buffer.scalar(1, "Q")
        if offset > 1:
            if offset + buffer.scalar(2, "Q") > len(self.content):
                raise ValueError("it is cut short")
            return self.content[offset : offset + buffer.scalar(2, "Q")]
        return buffer.vector(0, "u1").tobytes()

    def _read_metadata(self) -> dict[str, Any]:
        entries = {entry.text(0): entry.scalar(1, "I") for entry in self._root.tables(6)}
        # The oldest TensorFlow Lite release that runs the file; empty if the file does not say.
        self.min_runtime: tuple[int, ...] = ()
        if "min_runtime_version" in entries:
            self.min_runtime = release_of(self._buffer(entries["min_runtime_version"]).decode())
        metadata: dict[str, Any] = {}
        if "npubridge" in entries:
            metadata = json.loads(self._buffer(entries["npubridge"]))
        if metadata.get("version", 1) not in (1, 2):
            raise SetupError(f"{self.label} is from a newer npubridge. Validate it with that one.")
        if "signatures" in metadata:
            metadata = metadata["signatures"].get(self.signature, {})
        self.sources = [[str(name) for name in names] for names in metadata.get("sources", [])]
        if len(self.sources) != len(self.operators):  # A compiler merged ops, and kept this.
            self.sources = [[] for _ in self.operators]
        return metadata

    def _read_ports(self, metadata: dict[str, Any]) -> None:
        signature = self._entries.get(self.signature)

        def ports(side: int, key: str) -> list[Port]:
            entries = signature.tables(side) if signature else []
            aliases = {entry.scalar(1, "I"): entry.text(0) for entry in entries}
            described = {port["name"]: port for port in metadata.get(key, [])}
            found = []
            for index in self._graph.integers(1 + side):
                tensor = self.tensors[index]
                name = aliases.get(index, tensor.name)
                facts = described.get(name, {})
                transposed = facts.get("layout") == "nhwc" and len(tensor.shape) == 4
                found.append(Port(name, tensor, transposed, facts.get("mean"), facts.get("std")))
            return found

        self.inputs, self.outputs = ports(0, "inputs"), ports(1, "outputs")
        fed_by = {port["name"]: port.get("state") for port in metadata.get("inputs", [])}
        output_names = [port.name for port in self.outputs]
        # The position of each state input, and of the output that feeds it at the next step.
        self.state = {
            place: output_names.index(fed_by[port.name])
            for place, port in enumerate(self.inputs)
            if fed_by.get(port.name)
        }
        for place, source in self.state.items():
            pair = self.inputs[place], self.outputs[source]
            if pair[0].tensor.contract != pair[1].tensor.contract:
                shown = " and ".join(f"{port.name!r} is {port.tensor.contract}" for port in pair)
                raise SetupError(
                    f"a state of {self.label} cannot be copied from step to step: {shown}. "
                    "Convert the model again."
                )

    def options_of(self, operator: int) -> bytes:
        """A custom op's own options."""
        return self._operator_tables[operator].vector(5, "u1").tobytes()

    def dynamic_inputs(self, operator: int) -> list[int]:
        """The float tensors that an op quantizes at run time, to meet its integer weights."""
        inputs = self.operators[operator].inputs
        constants = (self._tensor_tables[i] for i in inputs if i not in self.activations)
        if not any(table.scalar(1, "b") in _WEIGHT_TYPES for table in constants):
            return []
        return [i for i in inputs if i in self.activations and "float" in self.tensors[i].dtype]

    def ancestors(self, outputs: Iterable[int], inputs: Iterable[int]) -> list[int]:
        """The ops that compute these outputs from these inputs, in order."""
        given = set(inputs)
        wanted = set(outputs) - given
        found = []
        for index, op in reversed(list(enumerate(self.operators))):
            if wanted.intersection(op.outputs):
                found.append(index)
                wanted.update(set(op.inputs) - given)
        return found[::-1]

    def step(self, tensor: Tensor) -> float:
        """A tensor's quantization step, seen through the casts at the model's edges, or 0."""
        if "float" not in tensor.dtype:
            return tensor.scale
        reached, pending, step = {tensor.index}, [tensor.index], 0.0
        while pending:
            index = pending.pop()
            for op in self.operators:
                if op.code in _KEEPS_VALUES and index in op.inputs + op.outputs:
                    for other in self.activations.intersection(op.inputs + op.outputs) - reached:
                        reached.add(other)
                        step = max(step, self.tensors[other].scale)
                        if "float" in self.tensors[other].dtype:
                            pending.append(other)
        return step

    def entry_point(self, key: str) -> Model:
        """The file with this signature's subgraph as its main one, which every runtime can run."""
        if key not in self.signatures:
            raise SetupError(f"{self.label} has no signature {key!r}. It has {self.signatures}.")
        if len(self.signatures) == 1:
            return self
        body, graphs, entry = bytearray(self.content), self._root.tables(2), self._entries[key]
        number = entry.scalar(4, "I")
        if number >= len(graphs):
            raise SetupError(f"{self.label} is damaged: signature {key!r} has no subgraph.")

        def put(link: int, target: int) -> None:
            struct.pack_into("<I", body, link, target - link)

        graph_list, entry_list = self._root.follow(2), self._root.follow(7)
        put(graph_list + 4 + 4 * number, graphs[0].position)
        put(graph_list + 4, graphs[number].position)
        put(entry_list + 4, entry.position)
        struct.pack_into("<I", body, entry_list, 1)
        if number:
            struct.pack_into("<I", body, entry.locate(4), 0)
        if len(graphs) <= len(self._entries):  # Otherwise some are the bodies of loops.
            struct.pack_into("<I", body, graph_list, 1)
            self._keep_memory_plan(body, [len(graph.vector(0, "<u4")) for graph in graphs], number)
        return Model(bytes(body), self.label)

    def _keep_memory_plan(self, body: bytearray, counts: list[int], number: int) -> None:
        """Vela's plan has a version, two counts, and an offset for each tensor of each subgraph."""
        for entry in self._root.tables(6):
            if entry.text(0) == "OfflineMemoryAllocation":
                buffer = self._buffers[entry.scalar(1, "I")]
                version, _, _, *offsets = buffer.vector(0, "u1").view("<i4").tolist()
                own = offsets[sum(counts[:number]) :][: counts[number]]
                words = [4 * (3 + len(own)), version, 1, len(own), *own]
                struct.pack_into(f"<{len(words)}i", body, buffer.follow(0), *words)

    def with_plain_names(self) -> Model:
        """The model with its tensors called t0, t1 and so on."""
        body = bytearray(self.content + bytes(-len(self.content) % 4))
        for index, table in enumerate(self._tensor_tables):
            link, name = table.locate(3), b"t%d" % index
            if link:
                struct.pack_into("<I", body, link, len(body) - link)
                body.extend(struct.pack("<I", len(name)) + name + bytes(4 - len(name) % 4))
        return Model(bytes(body), self.label)

    def cut(self, operators: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]) -> Model:
        """A model of some of the ops.

        An op whose result is also among the inputs writes it to a copy of that tensor, so that its
        readers see the value that is fed and no error passes from one op to the next.
        """
        body, given = bytearray(self.content + bytes(-len(self.content) % 4)), set(inputs)
        tensors = [table.position for table in self._tensor_tables]
        copies = {}
        for index in operators:
            results = self.operators[index].outputs
            for output in given.intersection(results):
                copies[output] = len(tensors)
                tensors.append(tensors[output])
            if given.intersection(results):
                # The old list of outputs may be shared, even with a tensor's shape.
                link = self._operator_tables[index].locate(2)
                struct.pack_into("<I", body, link, len(body) - link)
                listed = [len(results), *(copies.get(output, output) for output in results)]
                body.extend(struct.pack(f"<{len(listed)}i", *listed))

        # Offsets only point forwards, so the new root goes in front of the old file.
        head = bytearray(b"\0\0\0\0TFL3")
        links_to_body: list[tuple[int, int]] = []

        def append(link: int, words: Sequence[int], vtable: bytes = b"") -> int:
            head.extend(vtable)
            struct.pack_into("<I", head, link, len(head) - link)
            first = len(head) + 4
            head.extend(struct.pack(f"<{len(words) + 1}i", len(vtable) or len(words), *words))
            return first

        def append_links(link: int, targets: Sequence[int]) -> int:
            first = append(link, [0] * len(targets))
            links_to_body.extend((first + 4 * i, at) for i, at in enumerate(targets) if at)
            return first

        # Model: version, operator_codes, subgraphs, no description, buffers.
        root = append(0, [3, 0, 0, 0], struct.pack("<7H2x", 14, 20, 4, 8, 12, 0, 16))
        links_to_body += [(root + 4, self._root.follow(1)), (root + 12, self._root.follow(4))]
        graphs = append_links(root + 8, [0] + [g.position for g in self._root.tables(2)[1:]])
        # SubGraph: tensors, inputs, outputs, operators.
        graph = append(graphs, [0, 0, 0, 0], struct.pack("<6H", 12, 20, 4, 8, 12, 16))
        append_links(graph, tensors)
        append(graph + 4, inputs)
        append(graph + 8, [copies.get(index, index) for index in outputs])
        append_links(graph + 12, [self._operator_tables[index].position for index in operators])
        head.extend(bytes(-len(head) % 64))  # Keeps the weights aligned.
        for link, target in links_to_body:
            struct.pack_into("<I", head, link, len(head) + target - link)
        for buffer in self._buffers:  # Weights after the flatbuffer have absolute offsets.
            if buffer.scalar(1, "Q") > 1:
                struct.pack_into("<Q", body, buffer.locate(1), buffer.scalar(1, "Q") + len(head))
        return Model(b"".join((head, body)), self.label)


def release_of(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a version such as 2.14.0."""
    return tuple(int(number) for number in re.findall(r"[0-9]+", version)[:2])


def read_model(path: str) -> Model:
    return Model(Path(path).read_bytes(), path)


def compiled_part(compiled: Model | None, model: Model) -> Model | None:
    """A compiled file's entry point for the model's. Some compilers drop a lone signature."""
    has_several = compiled and len(compiled.signatures) > 1
    return compiled.entry_point(model.signature) if compiled and has_several else compiled


def match_ports(model: Model, compiled: Model) -> tuple[list[int], list[int]]:
    """Where the compiled file has each input and each output of the model."""

    def order(ours: list[Port], theirs: list[Port]) -> list[int]:
        wanted, names = ([port.tensor.name for port in side] for side in (ours, theirs))
        by_name = len(set(names)) == len(names) and sorted(wanted) == sorted(names)
        places = [names.index(name) for name in wanted] if by_name else list(range(len(theirs)))
        needed = [port.tensor.contract for port in ours]
        found = [theirs[place].tensor.contract for place in places]
        if found != needed:
            raise SetupError(
                f"{compiled.label} was not compiled from {model.label}: it has {found} in place of "
                f"{needed}. Compile the model again."
            )
        return places

    return order(model.inputs, compiled.inputs), order(model.outputs, compiled.outputs)


def structure(model: Model) -> object:
    """Equal for two models that differ in nothing but their weights and scales."""
    tensors = [(tensor.shape, tensor.dtype) for tensor in model.tensors]
    return model.operators, tensors, [port.tensor.index for port in model.inputs]
