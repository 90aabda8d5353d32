#!/usr/bin/env python3
# Generated from npubridge/validation/runner/ by tools/make_device_script.py. Do not edit.
"""Check that a .tflite model computes on this device what it computes on the desktop.

This file needs Python 3.7 or newer, numpy, and one of tflite-runtime and ai-edge-litert.
"""

from __future__ import annotations
import argparse
import ctypes
import importlib
import inspect
import io
import json
import math
import os
import pickle
import platform
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import time
import weakref
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Sequence

try:
    import numpy as np
except ImportError as _error:
    print(f"cannot validate: numpy does not load ({_error}). Install it.", file=sys.stderr)
    sys.exit(2)


# errors.py

# Python itself exits with 1 when it cannot start a file, which must not read as a mismatch.
PASSED, SETUP_FAILED, MISMATCH = 0, 2, 3


class SetupError(Exception):
    """The check cannot be run. The message gives the cause and a way out."""


# text.py

def _format_decibels(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f} dB"


def _format_outputs(outputs: list[dict[str, Any]]) -> Iterator[str]:
    rows = [["output", "max steps", "allowed", "rms steps", "allowed", "SNR", ""]]
    if outputs[0]["float_snr_db"]:
        rows[0][-1:-1] = ["vs float", "on host"]
    for output in outputs:
        row = [output["name"]]
        for measure in ("max_steps", "rms_steps"):
            row += [f"{round(output[side][measure], 2):g}" for side in ("error", "tolerance")]
        row.append(_format_decibels(output["snr_db"]) if output["error"]["max_steps"] else "exact")
        row += map(_format_decibels, (output["float_snr_db"] or {}).values())
        rows.append([*row, "ok" if output["passed"] else "MISMATCH"])
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        numbers = [cell.rjust(width) for cell, width in zip(row[1:-1], widths[1:])]
        yield "  ".join([row[0].ljust(widths[0]), *numbers, row[-1]]).rstrip()


def _format_ops(ops: dict[str, Any]) -> str:
    op = ops["op"]
    if op is None:
        finding = "No op diverges" if ops["status"] == "agree" else "Cannot judge single ops"
        return f"{finding}: {ops['reason']}."
    source = f", from source node {', '.join(op['sources'])}" if op["sources"] else ""
    place = {True: ", run by the delegate", False: ", run on the CPU", None: ""}[op["delegated"]]
    return (
        f"First diverging op: #{op['index']} {op['type']} (output {op['output']!r}{source})"
        f"{place}: {ops['reason']}."
    )


def _format_delegate(delegate: dict[str, Any]) -> Iterator[str]:
    count, on_cpu = "some", "the other ops; benchmark_model does not say which"
    if delegate["cpu_ops"] is not None:
        count = delegate["delegated_ops"]
        on_cpu = ", ".join(f"{number} {name}" for name, number in delegate["cpu_ops"].items())
    yield (
        f"Delegate  {delegate['name']}: {count} of {delegate['ops']} ops in "
        f"{delegate['partitions']} partition(s)"
    )
    yield f"On CPU    {on_cpu or 'no built-in kernel'}"


def _format_latency(latency: dict[str, Any]) -> str:
    labels = {"median": "median", "p95": "p95", "warm_up": "warm-up", "load": "load"}
    if latency["median"] is None:
        labels = {"mean": "mean", **labels}
    times = [f"{label} {latency[key]:.2f} ms" for key, label in labels.items() if latency[key]]
    if not times:
        return "Latency   not measured"
    return f"Latency   {', '.join(times)} ({latency['runs']} runs, {latency['threads']} thread(s))"


def _report_lines(report: dict[str, Any]) -> list[str]:
    if "signatures" in report:
        lines = [f"{report['status'].upper()}: {len(report['signatures'])} signatures"]
        for key, part in report["signatures"].items():
            lines += ["", f"Signature {key!r}", *_report_lines(part)]
        return lines
    device = report["device"]
    return [
        f"{report['status'].upper()}: {report['model']}, {report['samples']} sample(s)",
        "",
        *_format_outputs(report["outputs"]),
        "",
        *([_format_ops(report["ops"]), ""] if report["ops"] else []),
        *_format_delegate(report["delegate"]),
        _format_latency(report["latency_ms"]),
        "Device    " + ", ".join(filter(None, map(device.get, ("board", "system", "machine")))),
        "Runtime   {runtime}, numpy {numpy}, Python {python}".format(**device),
        *(f"Note      {note}" for note in report["notes"]),
    ]


def format_report(report: dict[str, Any]) -> str:
    lines = _report_lines(report)
    # Names come from the model, and a board's terminal may know only ASCII.
    text = "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
    encoding = sys.stdout.encoding or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_json(report: dict[str, Any]) -> str:
    # JSON has no infinity, so such an error becomes null.
    plain = json.loads(json.dumps(report), parse_constant=lambda _: None)
    return json.dumps({"version": 2 if "signatures" in report else 1, **plain}, indent=2)


# hexagon_worker.py

def serve_qualcomm() -> None:
    """Answer each request on standard input with an error or a result."""
    import os
    import pickle
    import subprocess
    import sys
    import tempfile
    from importlib import import_module
    from pathlib import Path

    chip, chip_number = "SM8650", "57"  # a Snapdragon 8 Gen 3, to LiteRT and to QNN
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    held: dict[Any, Any] = {}

    def start() -> None:
        qnn, runtime, _ = map(import_module, ("onnxruntime_qnn", "onnxruntime", "onnx"))
        runtime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())

    def keep(content: bytes) -> None:
        held["file"] = content

    def compile_file(content: bytes) -> Any:
        libraries = import_module("onnxruntime_qnn").LIB_DIR_FULL_PATH
        litert = Path(str(import_module("ai_edge_litert").__file__)).parent
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "model.tflite"), Path(folder, "compiled.tflite")
            source.write_bytes(content)
            flags = {"cmd": "apply", "model": source, "o": result, "soc_manufacturer": "Qualcomm"}
            flags.update(soc_model=chip, libs=litert / "vendors/qualcomm/compiler")
            finished = subprocess.run(
                [litert / "tools/apply_plugin_main", *(f"--{k}={v}" for k, v in flags.items())],
                env={**os.environ, "LD_LIBRARY_PATH": f"{libraries}:{litert}"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
            )
            if finished.returncode:
                lines = (finished.stderr + finished.stdout).splitlines()
                errors = [
                    line.rpartition("ERROR")[2].strip(" ]:") for line in lines if "ERROR" in line
                ]
                raise RuntimeError(" | ".join(errors[-3:]) or f"status {finished.returncode}")
            keep(result.read_bytes())
        return held["file"]

    def load(index: int, options: bytes, inputs: Any, outputs: Any) -> None:
        """An op's options say where in the file its QNN context lies."""
        qnn, runtime, numpy = map(import_module, ("onnxruntime_qnn", "onnxruntime", "numpy"))
        helper, place = (
            import_module("onnx.helper"),
            import_module("flatbuffers.flexbuffers").Loads(options),
        )
        node = helper.make_node(
            "EPContext",
            *([name for name, _, _ in side] for side in (inputs, outputs)),
            name=place["name"],
            domain="com.microsoft",
            embed_mode=1,
            ep_cache_context=held["file"][place["bytecode_offset"] :][: place["bytecode_size"]],
            source=qnn.EP_NAME,
            main_context=1,
            partition_name=place["name"],
        )

        def port(name: str, dtype: str, shape: Any) -> Any:
            kind = helper.np_dtype_to_tensor_dtype(numpy.dtype(dtype))
            return helper.make_tensor_value_info(name, kind, shape)

        ports = ([port(*each) for each in side] for side in (inputs, outputs))
        wrapper = helper.make_model(
            helper.make_graph([node], "partition", *ports),
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
            ir_version=10,
        )
        settings = runtime.SessionOptions()
        devices = [each for each in runtime.get_ep_devices() if each.ep_name == qnn.EP_NAME]
        backend = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": chip_number}
        settings.add_provider_for_devices(devices[:1], backend)
        held[index] = runtime.InferenceSession(wrapper.SerializeToString(), settings), inputs

    def run(index: int, stored: list[bytes]) -> list[bytes]:
        session, inputs = held[index]
        feeds = {
            name: import_module("numpy").frombuffer(content, dtype).reshape(shape)
            for (name, dtype, shape), content in zip(inputs, stored)
        }
        return [result.tobytes() for result in session.run(None, feeds)]

    actions: dict[str, Any] = {"start": start, "keep": keep, "compile": compile_file}
    actions.update(load=load, run=run)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        action, *arguments = pickle.load(sys.stdin.buffer)
        try:
            answer = "", actions[action](*arguments)
        except Exception as error:  # ONNX Runtime's errors share no narrower one.
            answer = " ".join(str(error).split()) or repr(error), None
        pickle.dump(answer, answers)
        answers.flush()


# model.py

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


# session.py

@dataclass(frozen=True)
class Placement:
    """Which ops a delegate runs. None stands for what the runtime does not tell."""

    name: str
    partitions: int
    delegated: set[int] | None
    cpu_ops: dict[str, int] | None
    op_names: list[str] | None = None


class Session(ABC):
    """A loaded model. Inputs and outputs go by position, in the file's own types."""

    @abstractmethod
    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs for one sample."""

    @abstractmethod
    def placement(self, inputs: Sequence[np.ndarray]) -> Placement:
        """Where the ops run. Finding that out may need a run on one of these samples."""

    @abstractmethod
    def latency(self, feeds: Sequence[np.ndarray], runs: int) -> dict[str, Any]:
        """Milliseconds: load, warm_up, mean, median and p95."""

    def run_all(self, inputs: Sequence[np.ndarray], state: dict[int, int]) -> list[np.ndarray]:
        """Run the samples in order. After the first, each state input gets its own output."""
        results: list[list[np.ndarray]] = []
        for sample in zip(*inputs):
            feeds = list(sample)
            if results:
                for place, source in state.items():
                    feeds[place] = results[-1][source]
            results.append(self.run(feeds))
        if len({tuple(output.shape for output in result) for result in results}) > 1:
            raise SetupError("the output shapes depend on the data. Only static ones are compared.")
        return [np.stack(outputs) for outputs in zip(*results)]


# samples.py

def arrange(port: Port, samples: np.ndarray) -> np.ndarray:
    """Stack samples in the tensor's axis order. They may be NCHW where the tensor is NHWC."""
    shape = port.tensor.shape
    layouts = [(shape, tuple(range(len(shape) + 1)))]
    if len(shape) == 4:
        channels_first = ((shape[0], shape[3], shape[1], shape[2]), (0, 1, 3, 4, 2))
        # The order matters where both fit: real values follow the source.
        layouts.insert(0 if port.transposed and samples.dtype.kind == "f" else 1, channels_first)
    for one, axes in layouts:
        batched = one[:1] == (1,) and samples.ndim > 0 and samples.shape[1:] == one[1:]
        if samples.size and (batched or one in (samples.shape, samples.shape[1:])):
            return np.ascontiguousarray(samples.reshape(-1, *one).transpose(axes))
    raise SetupError(
        f"the samples of {port.name!r} have shape {list(samples.shape)}, but the tensor has "
        f"{list(shape)}. Stack one or more samples along the first axis."
    )


def to_steps(port: Port, real: np.ndarray) -> np.ndarray:
    """The values to store in a quantized tensor, before rounding and clipping."""
    tensor = port.tensor
    if port.mean and port.std:  # The model takes raw pixels.
        channels_first = not port.transposed and tensor.shape[-3:-2] == (len(port.mean),)
        along = (-1, 1, 1) if channels_first else (-1,)
        return np.asarray(real * np.reshape(port.std, along) + np.reshape(port.mean, along))
    return real.astype(np.float64) / tensor.scale + tensor.zero_point


def encode(port: Port, samples: np.ndarray) -> np.ndarray:
    """Turn arranged samples into the tensor's type. Floats are real values."""
    tensor = port.tensor
    if samples.dtype == tensor.dtype:
        return samples
    if samples.dtype.kind == "f" and (tensor.scale or port.mean):
        if not np.isfinite(samples).all():
            raise SetupError(f"the samples of {port.name!r} hold NaN or infinity. Remove those.")
        stored = to_steps(port, samples)
        limits = np.iinfo(tensor.dtype)
        return np.asarray(np.clip(np.rint(stored), limits.min, limits.max), tensor.dtype)
    if samples.dtype.kind == "f" and "float" in tensor.dtype:
        return samples.astype(tensor.dtype)
    if samples.dtype.kind in "biu" and not tensor.scale and "float" not in tensor.dtype:
        converted = samples.astype(tensor.dtype)
        if np.array_equal(converted, samples):
            return converted
    raise SetupError(
        f"the samples of {port.name!r} are {samples.dtype}, but the tensor is {tensor.dtype}. "
        "Give values of that type, or floats for a quantized or float tensor."
    )


def initial_state(port: Port, count: int) -> np.ndarray:
    """The stored values of a state of zeros, `count` times."""
    return np.full((count, *port.tensor.shape), port.tensor.zero_point, port.tensor.dtype)


def with_state(
    model: Model, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """The inputs that each step really had, in the run that gave these outputs."""
    fed = list(inputs)
    for place, source in model.state.items():
        fed[place] = np.concatenate([inputs[place][:1], outputs[source][:-1]])
    return fed


# benchmark_tool.py

# Where MediaTek's Genio images keep the settings of the Neuron stable delegate.
APU_SETTINGS = "/usr/share/label_image/stable_delegate_settings.json"
_COMPLETELY = "will be completely executed by the delegate"
_PARTIALLY = re.compile(r"will be partially executed by the delegate w/ ([0-9]+) delegate kernels")
_NOT_AT_ALL = "will not be executed by the delegate"
_TIMINGS = {
    "load": "Init: ",
    "warm_up": "First inference: ",
    "mean": "Inference (avg): ",
    # Older releases print neither of these.
    "median": " median=",
    "p95": " p95=",
}


class BenchmarkSession(Session):
    """Starts the program once for each sample, and exchanges tensors with it as files."""

    def __init__(self, model: Model, settings: str, program: str | None, threads: int) -> None:
        # Genio images keep it in /usr/sbin, which is not on every user's PATH.
        search = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
        found = shutil.which(program or "benchmark_model", path=search)
        if not found:
            raise SetupError(
                f"cannot find the program {program or 'benchmark_model'}, which runs a stable "
                "delegate. Give the path of the board's copy with --benchmark-model."
            )
        if not Path(settings).is_file():
            raise SetupError(
                f"the stable delegate's settings, {settings}, do not exist. Give the path of the "
                "board's JSON settings file to --delegate."
            )
        self._model, self._settings = model, settings
        self._command = [found, f"--stable_delegate_settings_file={settings}"]
        # With XNNPACK off, whatever is delegated is the stable delegate's.
        self._command += ["--use_xnnpack=false", f"--num_threads={threads}"]

    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        log, content = self._execute(feeds, warm_ups=0, runs=1)
        tensors = [port.tensor for port in self._model.outputs]
        ends = np.cumsum([tensor.nbytes for tensor in tensors])
        if len(content) != ends[-1]:
            raise SetupError(
                f"benchmark_model saved {len(content)} bytes of outputs, not {ends[-1]}. It must "
                f"be recent enough to have --output_filepath. It printed: {_last_lines(log)}"
            )
        return [
            np.frombuffer(content[end - tensor.nbytes : end], tensor.dtype).reshape(tensor.shape)
            for tensor, end in zip(tensors, ends)
        ]

    def placement(self, inputs: Sequence[np.ndarray]) -> Placement:
        log = self._execute([stack[0] for stack in inputs], warm_ups=0, runs=1)[0]
        if _COMPLETELY in log:
            return Placement(self._settings, 1, set(self._model.live_operators), {})
        partial = _PARTIALLY.search(log)
        return Placement(self._settings, int(partial.group(1)) if partial else 0, None, None)

    def latency(self, feeds: Sequence[np.ndarray], runs: int) -> dict[str, Any]:
        log = self._execute(feeds, warm_ups=1, runs=runs)[0]
        latency = {}
        for key, label in _TIMINGS.items():
            # The statistics of the warm-up come first.
            microseconds = re.findall(re.escape(label) + r"([0-9][0-9.e+]*)", log)
            latency[key] = float(microseconds[-1]) / 1000 if microseconds else None
        return latency

    def _execute(self, feeds: Sequence[np.ndarray], warm_ups: int, runs: int) -> tuple[str, bytes]:
        """The program's log, and the bytes of all outputs, one after another."""
        # The program matches inputs by position, and its flags cannot hold every tensor name.
        names = [f"input{place}" for place in range(len(feeds))]
        shapes = [",".join(map(str, port.tensor.shape)) for port in self._model.inputs]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            (folder / "model.tflite").write_bytes(self._model.content)
            (folder / "outputs").touch()
            for name, feed in zip(names, feeds):
                (folder / name).write_bytes(feed.tobytes())
            flags = {
                "graph": folder / "model.tflite",
                "input_layer": ",".join(names),
                "input_layer_shape": ":".join(shapes),
                "input_layer_value_files": ",".join(f"{name}:{folder / name}" for name in names),
                "output_filepath": folder / "outputs",
                "warmup_runs": warm_ups,
                "warmup_min_secs": 0,
                "num_runs": runs,
                "min_secs": 0,
            }
            finished = subprocess.run(
                [*self._command, *(f"--{flag}={value}" for flag, value in flags.items())],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            content = (folder / "outputs").read_bytes()
        log = finished.stdout
        if finished.returncode:
            raise SetupError(
                f"benchmark_model failed with status {finished.returncode}: {_last_lines(log)}"
            )
        # It runs on the CPU, and reports success, if it cannot load the delegate.
        if not (_COMPLETELY in log or _NOT_AT_ALL in log or _PARTIALLY.search(log)):
            raise SetupError(
                f"benchmark_model did not apply the delegate. Check delegate_path in "
                f"{self._settings}, and that the program has --stable_delegate_settings_file. It "
                f"printed: {_last_lines(log)}"
            )
        return log, content


def _last_lines(log: str) -> str:
    """The errors and warnings in a log, or else its end."""
    lines = [line for line in log.splitlines() if line.strip()]
    problems = [line for line in lines if line.startswith(("ERROR", "WARN", "FATAL"))]
    return " | ".join((problems or lines)[-5:])


# interpreter.py

_RESOLVERS = {"reference": "BUILTIN_REF", "default": "BUILTIN", "xnnpack": "BUILTIN"}
# Older runtimes load a FULLY_CONNECTED with a scale for each channel, and compute nonsense.
_PER_CHANNEL_DENSE = (2, 10)


def load_runtime() -> tuple[Any, str]:
    """The interpreter module, and its package's name and version."""
    failures = []
    for package in ("ai_edge_litert", "tflite_runtime"):
        try:
            module = importlib.import_module(f"{package}.interpreter")
        except ImportError as error:
            failures.append(str(error))
        else:
            return module, f"{package.replace('_', '-')} {sys.modules[package].__version__}"
    raise SetupError(
        f"no TFLite runtime loads ({'; '.join(failures)}). Install ai-edge-litert, or "
        "tflite-runtime with numpy<2."
    )


def describe_runtime() -> str:
    try:
        return load_runtime()[1]
    except SetupError:
        return "no Python runtime"  # benchmark_model needs none.


def _is_older_than(release: tuple[int, ...]) -> bool:
    runtime = describe_runtime()
    # ai-edge-litert has version numbers of its own, and is newer than every tflite-runtime.
    return runtime.startswith("tflite-runtime") and release_of(runtime) < release


def _has_per_channel_dense(model: Model) -> bool:
    weights = [i for op in model.operators if op.code == FULLY_CONNECTED for i in op.inputs]
    return any(model.tensors[index].per_channel for index in weights)


def outdated_runtime(model: Model, cause: str = "") -> str:
    """A sentence that says so if the runtime is too old for the model, or else nothing."""
    release = max(model.min_runtime, _PER_CHANNEL_DENSE if _has_per_channel_dense(model) else ())
    if not _is_older_than(release) and "Didn't find op for builtin opcode" not in cause:
        return ""
    needed = ".".join(map(str, release))
    return (
        f"The runtime, {describe_runtime()}, is too old for this file"
        + (f", which needs TensorFlow Lite {needed} or newer" if needed else "")
        + ". Install a recent ai-edge-litert, or convert for a target and precision "
        "that this runtime supports."
    )


@dataclass(frozen=True)
class Backend:
    """Which kernels run: reference, none (optimized), default, xnnpack, or external."""

    kind: str
    library: str = ""
    options: dict[str, str] = field(default_factory=dict)
    threads: int = 1

    def load_delegate(self) -> Any:
        try:
            library = ctypes.CDLL(self.library)
        except OSError as error:
            raise SetupError(
                f"cannot load the delegate {self.library} ({error}). Install the vendor's runtime "
                "(libedgetpu for an Edge TPU), or give the library's full path to --delegate. "
                "--delegate none checks the CPU alone."
            ) from error
        if not hasattr(library, "tflite_plugin_create_delegate"):
            raise SetupError(
                f"{self.library} is not an external delegate: it lacks "
                "tflite_plugin_create_delegate. If it is a stable delegate, give its JSON "
                "settings file to --delegate, or use --delegate apu on a MediaTek Genio board."
            )
        try:
            return load_runtime()[0].load_delegate(self.library, self.options)
        except ValueError as error:
            raise SetupError(
                f"the delegate did not start ({' '.join(str(error).split())}). Check that the "
                "device is attached and that you may open it, and check each --delegate-option."
            ) from error


class InterpreterSession(Session):
    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self.backend = model, backend
        runtime = load_runtime()[0]
        start = time.perf_counter()
        # XNNPACK stays off beside an external delegate, so whatever is delegated is the latter's.
        resolver = _RESOLVERS.get(backend.kind, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
        delegates = [backend.load_delegate()] if backend.library else []
        try:
            self._interpreter = runtime.Interpreter(
                model_content=model.content,
                experimental_delegates=delegates,
                num_threads=backend.threads,
                experimental_op_resolver_type=runtime.OpResolverType[resolver],
            )
            self._interpreter.allocate_tensors()
            self._inputs = self._interpreter.get_input_details()
            self._outputs = self._interpreter.get_output_details()
        except (ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            advice = outdated_runtime(model, cause) or (
                "A custom op needs its vendor's delegate: give it with --delegate."
                if "custom op" in cause
                else "Try --delegate none; if that fails too, the file is invalid or the runtime "
                "is too old for it."
            )
            raise SetupError(f"the runtime cannot load the model ({cause}). {advice}") from error
        self._load_milliseconds = (time.perf_counter() - start) * 1000
        self._milliseconds: list[float] = []

    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        interpreter = self._interpreter
        try:
            for details, feed in zip(self._inputs, feeds):
                interpreter.set_tensor(details["index"], np.asarray(feed))
            interpreter.reset_all_variables()
            start = time.perf_counter()
            interpreter.invoke()
            self._milliseconds.append((time.perf_counter() - start) * 1000)
            return [interpreter.get_tensor(details["index"]) for details in self._outputs]
        except (ValueError, RuntimeError) as error:
            failure = f"the model fails to run ({' '.join(str(error).split())})."
            raise SetupError(f"{failure} {outdated_runtime(self._model)}".strip()) from error

    def latency(self, feeds: Sequence[np.ndarray], runs: int) -> dict[str, Any]:
        for _ in range(runs):
            self.run(feeds)
        timed = self._milliseconds[-runs:]
        return {
            "load": self._load_milliseconds,
            "warm_up": self._milliseconds[0],
            "mean": float(np.mean(timed)),
            "median": float(np.median(timed)),
            "p95": float(np.percentile(timed, 95)),
        }

    def op_names(self) -> list[str]:
        return [str(node["op_name"]) for node in self._interpreter._get_ops_details()]

    def placement(self, inputs: Sequence[np.ndarray]) -> Placement:
        model, backend, names = self._model, self.backend, self.op_names()
        # The model's ops are followed by one node for each delegated partition.
        partitions = self._interpreter._get_ops_details()[len(model.operators) :]
        delegated = {
            op for node in partitions for op in model.ancestors(node["outputs"], node["inputs"])
        }
        on_cpu = Counter(names[op] for op in model.live_operators if op not in delegated)
        return Placement(
            backend.library or ("none" if backend.kind == "none" else "xnnpack"),
            len(partitions) if delegated.intersection(model.live_operators) else 0,
            delegated,
            dict(sorted(on_cpu.items())),
            names,
        )


def has_sound_reference(model: Model) -> bool:
    """Whether the reference kernels can run the model. They lag behind the optimized ones."""
    if _has_per_channel_dense(model) and describe_runtime().startswith("tflite-runtime"):
        return False  # They compute nonsense for it, in 2.14 too.
    try:
        InterpreterSession(model, Backend("reference"))
    except SetupError:
        return False  # They know fewer op versions.
    return True


def run_reference(model: Model, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs of the reference kernels, or of the optimized ones where those are unsound."""
    if _has_per_channel_dense(model) and _is_older_than(_PER_CHANNEL_DENSE):
        raise SetupError(outdated_runtime(model))
    backend = Backend("reference" if has_sound_reference(model) else "none")
    outputs = InterpreterSession(model, backend).run_all(inputs, model.state)
    for port, stack in zip(model.outputs, outputs):
        if stack.shape[1:] != port.tensor.shape:
            raise SetupError(
                f"{port.name!r} comes out with shape {list(stack.shape[1:])}, but the file "
                f"declares {list(port.tensor.shape)}. Convert the model with static shapes."
            )
    return outputs


# hexagon.py

EMULATOR = "hexagon-emulator"
_DISPATCH_OP = "DISPATCH_OP"


class _Worker:
    """Qualcomm's libraries need an older LiteRT, and print freely, so they get their own Python."""

    def __init__(self) -> None:
        python = os.environ.get("NPUBRIDGE_QUALCOMM_PYTHON") or sys.executable
        program = f"from __future__ import annotations\n{inspect.getsource(serve_qualcomm)}"
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [python, "-I", "-c", f"{program}\nserve_qualcomm()"],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
        )
        weakref.finalize(self, self._process.communicate)  # The end of its input ends it.
        self.ask(
            "start",
            failure=f"Qualcomm's emulator does not load in {python}",
            advice="It has a licence of its own. In a separate environment on x86-64 Linux, run "
            "`pip install onnxruntime-qnn==2.7.0 ai-edge-litert==2.2.0 onnx`, and set "
            "NPUBRIDGE_QUALCOMM_PYTHON to that Python.",
        )

    def ask(self, *request: object, failure: str, advice: str = "") -> Any:
        process = self._process
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            error, answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            error, answer = "its process ended", None
        if error:
            raise SetupError(f"{failure} ({error}). {advice}".strip())
        return answer


class _Partition:
    def __init__(self, worker: _Worker, model: Model, index: int) -> None:
        def described(tensor: Tensor) -> tuple[str, str, tuple[int, ...]]:
            name = re.sub(r"[^0-9A-Za-z_]", "_", tensor.name)  # as the plugin writes it
            return name, tensor.dtype, tensor.shape or (1,)

        op = model.operators[index]
        self._worker, self._index = worker, index
        self._results = [model.tensors[i] for i in op.outputs]
        ports = ([described(model.tensors[i]) for i in side] for side in (op.inputs, op.outputs))
        failure = "the emulator cannot load the model"
        advice = "It emulates an SM8650, so leave out a file that was compiled for another chip."
        worker.ask("load", index, model.options_of(index), *ports, failure=failure, advice=advice)

    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        stored = [feed.tobytes() for feed in feeds]
        results = self._worker.ask("run", self._index, stored, failure="the emulator failed")
        return [np.frombuffer(b, t.dtype).reshape(t.shape) for b, t in zip(results, self._results)]


class EmulatorSession(Session):
    """The partitions run in the emulator, and the ops between them on LiteRT's kernels."""

    def __init__(self, model: Model) -> None:
        worker, compiled = _Worker(), model
        if _DISPATCH_OP in model.custom_ops:
            worker.ask("keep", model.content, failure="the emulator cannot read the model")
        else:
            # The plugin makes "a:0" and "a_0" one name, and fails if both are outputs.
            model = model.with_plain_names()
            failure, advice = "Qualcomm's compiler failed", "Convert the model for hexagon."
            content = worker.ask("compile", model.content, failure=failure, advice=advice)
            compiled = Model(content, model.label)
        self._model, self._compiled = model, compiled
        self._steps: list[tuple[_Partition | Session, Sequence[int], Sequence[int]]] = []
        for index, op in enumerate(compiled.operators):
            if op.custom_name == _DISPATCH_OP:
                self._steps.append((_Partition(worker, compiled, index), op.inputs, op.outputs))
                continue
            known = {port.tensor.index for port in compiled.inputs}
            known.update(i for _, _, outputs in self._steps for i in outputs)
            read = sorted(known.intersection(op.inputs))
            alone = compiled.cut([index], read or [compiled.inputs[0].tensor.index], op.outputs)
            read = [port.tensor.index for port in alone.inputs]
            self._steps.append((InterpreterSession(alone, Backend("none")), read, op.outputs))

    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = {port.tensor.index: feed for port, feed in zip(self._compiled.inputs, feeds)}
        for step, inputs, outputs in self._steps:
            values.update(zip(outputs, step.run([values[i] for i in inputs])))
        return [values[port.tensor.index] for port in self._compiled.outputs]

    def placement(self, inputs: Sequence[np.ndarray]) -> Placement:
        model, compiled = self._model, self._compiled
        left = [step for step, _, _ in self._steps if isinstance(step, InterpreterSession)]
        kept = {
            compiled.tensors[op.outputs[0]].name
            for op in compiled.operators
            if op.custom_name != _DISPATCH_OP
        }
        delegated = {
            index
            for index, op in enumerate(model.operators)
            if model.tensors[op.outputs[0]].name not in kept
        }
        on_cpu = Counter(session.op_names()[0] for session in left)
        return Placement(EMULATOR, len(self._steps) - len(left), delegated, dict(on_cpu))

    def latency(self, feeds: Sequence[np.ndarray], runs: int) -> dict[str, Any]:
        """An emulator's time says nothing of a chip's."""
        return dict.fromkeys(("load", "warm_up", "mean", "median", "p95"))


# tolerances.py

# A float tensor has no step of its own. This share of its peak is what float16 resolves.
_FLOAT_STEP = 2.0**-10
# Some kernels give infinity where others stop at the largest float, as in an attention mask.
AS_GOOD_AS_INFINITE = 1e38
# An NPU's 16-bit kernels are not exact to a step, and it rounds floats to float16 after each op.
# In Qualcomm's emulator, sound int16 ops were up to 320 steps off, and faulty ones over 2,000.
_NPU_INT16_STEPS, _NPU_FLOAT_STEPS = 128, 4
_NUDGED_RUNS = 4
_NUDGED_SHARE = 0.02
_SHARE_OF_SPREAD = 0.7


@dataclass(frozen=True)
class Drift:
    """The size of a difference, in steps."""

    max_steps: float
    rms_steps: float


def real_values(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float64) - tensor.zero_point) * (tensor.scale or 1.0)


def _saturated(values: np.ndarray) -> np.ndarray:
    wide = values.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(wide) >= AS_GOOD_AS_INFINITE, np.copysign(np.inf, wide), wide)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(_saturated(values)), values, 0.0)


def root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum() / max(values.size, 1))


def step_size(step: float, expected: np.ndarray) -> float:
    """The real size of one step."""
    return step or float(np.abs(_finite(expected)).max(initial=0)) * _FLOAT_STEP or _FLOAT_STEP


def is_label(tensor: Tensor) -> bool:
    """Indices and masks are right or wrong; how far off they are means nothing."""
    return not tensor.scale and "float" not in tensor.dtype


def errors_in_steps(
    tensor: Tensor, step: float, actual: np.ndarray, expected: np.ndarray
) -> np.ndarray:
    """Each element's error in steps."""
    if actual.shape != expected.shape:
        return np.full(expected.shape, np.inf)
    if is_label(tensor):
        return np.asarray(actual != expected, np.float64)
    actual, expected = _saturated(actual), _saturated(expected)
    with np.errstate(invalid="ignore"):
        distance = np.abs(actual - expected)
    if tensor.scale:
        return np.asarray(distance)
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    # Rounded, or a dequantized error of one step would read 1.0000001.
    steps = np.round(distance / step_size(step, expected), 3)
    return np.where(same, 0.0, np.where(np.isnan(steps), np.inf, steps))


def drift_of(errors: np.ndarray) -> Drift:
    largest = float(errors.max(initial=0))
    return Drift(largest, min(largest, root_mean_square(errors)))


def _drifts(model: Model, actual: list[np.ndarray], expected: list[np.ndarray]) -> list[Drift]:
    return [
        drift_of(errors_in_steps(port.tensor, model.step(port.tensor), ours, theirs))
        for port, ours, theirs in zip(model.outputs, actual, expected)
    ]


def decibels(actual: np.ndarray, expected: np.ndarray) -> float | None:
    """Signal to noise; None where it is not finite, as for equal values."""
    if actual.shape != expected.shape or (np.isfinite(actual) != np.isfinite(expected)).any():
        return None
    signal, noise = (
        root_mean_square(_finite(expected)),
        root_mean_square(_finite(actual) - _finite(expected)),
    )
    return 20 * math.log10(signal / noise) if signal and noise else None


def _nudge(model: Model, port: Port, samples: np.ndarray, seed: int) -> np.ndarray:
    """Move a few values by one step, as another device's rounding does."""
    tensor = port.tensor
    if is_label(tensor):
        return samples
    odds = [_NUDGED_SHARE / 2, 1 - _NUDGED_SHARE, _NUDGED_SHARE / 2]
    moves = np.random.RandomState(seed).choice([-1, 0, 1], samples.shape, p=odds)
    if tensor.scale:
        limits = np.iinfo(tensor.dtype)
        return np.asarray(np.clip(samples + moves, limits.min, limits.max), samples.dtype)
    return np.asarray(samples + moves * step_size(model.step(tensor), samples), samples.dtype)


def _first_dynamic_inputs(model: Model) -> list[int]:
    """What the first op that quantizes at run time reads, less the model's own ports."""
    first = next(filter(None, map(model.dynamic_inputs, model.live_operators)), [])
    ports = {port.tensor.index for port in model.inputs + model.outputs}
    return [index for index in first if index not in ports]


def measure_rounding(
    model: Model, inputs: list[np.ndarray], reference: list[np.ndarray]
) -> list[Drift]:
    """How far rounding alone moves each output away from the reference kernels' result.

    Kernel sets differ by a step per op, which a deep model can amplify to the whole range of an
    output, so no fixed tolerance suits all models.
    """
    sessions = []
    for kind in ("none", "default"):
        try:
            sessions.append(InterpreterSession(model, Backend(kind)))
        except SetupError:
            if not sessions:  # XNNPACK refuses some scales that are valid on every other backend.
                raise
    trials = [
        _drifts(model, session.run_all(inputs, model.state), reference) for session in sessions
    ]
    session, opened = sessions[-1], model
    inner = _first_dynamic_inputs(model)
    if inner:  # Token ids cannot be nudged, so the first tensors that are rounded become inputs.
        given = [port.tensor.index for port in model.inputs]
        results = [port.tensor.index for port in model.outputs]
        head = model.cut(model.ancestors(inner, given), given, inner)
        fed = with_state(model, inputs, reference)
        inputs = inputs + InterpreterSession(head, session.backend).run_all(fed, {})
        opened = model.cut(model.ancestors(results, given + inner), given + inner, results)
        session = InterpreterSession(opened, session.backend)
    for seed in range(_NUDGED_RUNS):
        nudged = [_nudge(opened, port, stack, seed) for port, stack in zip(opened.inputs, inputs)]
        trials.append(_drifts(model, session.run_all(nudged, model.state), reference))
    # A trial that gave NaN says nothing about rounding, and must not make every result pass.
    usable = [[d for d in drifts if d.max_steps < math.inf] for drifts in zip(*trials)]
    return [
        Drift(max([d.max_steps for d in ds], default=0), max([d.rms_steps for d in ds], default=0))
        for ds in usable
    ]


def spread_of(tensor: Tensor, step: float, expected: np.ndarray) -> float:
    """The rms error, in steps, of the best constant output."""
    if is_label(tensor):
        return math.sqrt(1 - np.unique(expected, return_counts=True)[1].max() / expected.size)
    deviation = float(_finite(expected).std())
    return deviation if tensor.scale else deviation / step_size(step, expected)


def tolerance_for(tensor: Tensor, rounding: Drift, spread: float) -> Drift:
    # The margin shrinks on noisy outputs, where it would let a constant pass.
    rms = min(3 * rounding.rms_steps, max(1.5 * rounding.rms_steps, _SHARE_OF_SPREAD * spread))
    if is_label(tensor):
        return Drift(math.ceil(rounding.max_steps), rms)
    return Drift(max(4 * rounding.max_steps, 4.0), max(rms, 1.0))


def npu_leeway(model: Model, tensor: Tensor) -> int:
    """How many times the CPU's tolerance an NPU gets for a tensor."""
    step = model.step(tensor)
    if not step:
        return 1 if is_label(tensor) else _NPU_FLOAT_STEPS
    is_wide = any(other.dtype == "int16" and other.scale == step for other in model.tensors)
    return _NPU_INT16_STEPS if is_wide else 1


def widened(tolerance: Drift, factor: int, spread: float) -> Drift:
    """A multiple of the tolerance, short of letting a constant pass."""
    rms = max(tolerance.rms_steps, min(factor * tolerance.rms_steps, _SHARE_OF_SPREAD * spread))
    return Drift(factor * tolerance.max_steps, rms)


def is_within(drift: Drift, tolerance: Drift) -> bool:
    return drift.max_steps <= tolerance.max_steps and drift.rms_steps <= tolerance.rms_steps


# single_ops.py

_WINDOW_BYTES = 32 << 20


def _windows(model: Model) -> Iterator[list[int]]:
    """Runs of ops whose results fit in a small board's memory together."""
    window: list[int] = []
    size = 0
    for index in model.live_operators:
        for tensor in (model.tensors[output] for output in model.operators[index].outputs):
            if not tensor.dtype:
                raise SetupError(f"the tensor {tensor.name!r} is not numeric")
            size += tensor.nbytes
        window.append(index)
        if size >= _WINDOW_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window


def _dither(values: np.ndarray) -> np.ndarray:
    """Move each value by up to one step of the 8 bits that it is given at run time."""
    step = np.abs(values).max(initial=0) / 127
    return np.asarray(
        values + np.random.RandomState(0).uniform(-1, 1, values.shape) * step, values.dtype
    )


def op_errors(
    model: Model,
    tested: Model,
    open_device: Callable[[Model], Session],
    judge: Backend,
    feeds: list[np.ndarray],
) -> Iterator[tuple[int, Tensor, float]]:
    """Each op's largest error in steps, given the very inputs that it had on the device.

    The device runs the model with inner tensors as outputs, which works through any delegate.
    The judge then repeats each op on those tensors, so rounding does not accumulate.
    """
    graph_inputs = [port.tensor.index for port in model.inputs]
    for window in _windows(model):
        results = [index for op in window for index in model.operators[op].outputs]
        read = sorted(model.activations & {i for op in window for i in model.operators[op].inputs})
        exposed = sorted({*results, *read} - {*graph_inputs})
        traced = tested.cut(model.ancestors(exposed, graph_inputs), graph_inputs, exposed)
        values = dict(zip(graph_inputs + exposed, feeds + open_device(traced).run(feeds)))
        weights = {i for op in window for i in model.operators[op].inputs} - model.activations
        apart = model.cut(model.ancestors(weights, []) + window, read, results)
        session = InterpreterSession(apart, judge)
        correct = dict(zip(results, session.run([values[i] for i in read])))
        dynamic = {index for op in window for index in model.dynamic_inputs(op)}
        if dynamic:
            moved = [_dither(values[i]) if i in dynamic else values[i] for i in read]
            dithered = dict(zip(results, session.run(moved)))
        for op in window:
            for index in model.operators[op].outputs:
                tensor, step = model.tensors[index], 0.0
                if model.dynamic_inputs(op):
                    # Kernels round such an op's input in different ways, all of them correct.
                    change = float(np.abs(dithered[index] - correct[index]).max(initial=0))
                    step = max(step_size(0, correct[index]), change)
                errors = errors_in_steps(tensor, step, values[index], correct[index])
                yield op, tensor, float(errors.max(initial=0))


# suite.py

BUNDLE_VERSION = 2  # A bundle of a file with one signature keeps version 1.


@dataclass
class Suite:
    """What the validation of one signature needs."""

    model: Model
    inputs: list[np.ndarray]
    expected: list[np.ndarray] | None = None
    rounding: list[Drift] | None = None
    checksums: list[int] | None = None
    floats: list[np.ndarray] | None = None
    compiled: Model | None = None


def _load_array(content: bytes) -> np.ndarray:
    return np.asarray(np.lib.format.read_array(io.BytesIO(content), allow_pickle=False))


def _read_members(path: str) -> dict[str, bytes]:
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        # Reading a member checks its CRC, which Python does not do for the code it runs.
        return {name: archive.read(name) for name in archive.namelist()}


def read_loose(model: Model, path: str) -> Suite:
    """Pair a model with an .npz of inputs and, optionally, expected outputs."""
    try:
        arrays = {name[: -len(".npy")]: _load_array(b) for name, b in _read_members(path).items()}
    except Exception as error:  # zipfile, zlib and numpy share no narrower one.
        raise SetupError(f"cannot read {path} as an .npz of numeric arrays ({error}).") from error
    input_names = [port.name for port in model.inputs]
    # A state may have one name on both sides. Its expected values then go by that name and "_out".
    results = [replace(p, name=p.name + "_out" * (p.name in input_names)) for p in model.outputs]
    ports, output_names = model.inputs + results, [port.name for port in results]
    names = {port.tensor.name: port.name for port in ports}
    arrays = {names.get(name, name): array for name, array in arrays.items()}
    state = [model.inputs[place] for place in model.state]
    needed = [port.name for port in model.inputs if port not in state]
    if set(arrays) - {port.name for port in state} not in ({*needed}, {*needed, *output_names}):
        raise SetupError(
            f"{path} holds {sorted(arrays)}. It must hold the inputs {needed}, and either "
            f"all or none of the outputs {output_names}."
        )
    given = [port for port in ports if port.name in arrays]
    stacks = {port.name: encode(port, arrange(port, arrays[port.name])) for port in given}
    counts = {len(stack) for stack in stacks.values()}
    if len(counts) != 1:
        raise SetupError(f"the arrays in {path} must all hold the same number of samples.")
    for port in state:
        stacks.setdefault(port.name, initial_state(port, *counts))
    expected = [stacks[name] for name in output_names] if {*output_names} <= {*stacks} else None
    return Suite(model, [stacks[name] for name in input_names], expected)


def read_bundle(path: str) -> list[Suite]:
    try:
        members = _read_members(path)
        manifest = json.loads(members["manifest.json"])
        if manifest["version"] not in range(1, BUNDLE_VERSION + 1):
            raise SetupError(
                f"{path} has bundle format {manifest['version']!r}, and this runner reads "
                f"up to {BUNDLE_VERSION}. Run the bundle itself with python3, or upgrade npubridge."
            )
        model = Model(members["model.tflite"], "the bundled model")
        compiled = (
            Model(members["compiled.tflite"], "the compiled model")
            if manifest["compiled"]
            else None
        )
        if manifest["version"] == 1:
            return [replace(_unpack(model, manifest, members, ""), compiled=compiled)]
        if not manifest["signatures"]:
            raise ValueError("it has no signature")
        return [
            with_compiled(_unpack(model.entry_point(key), part, members, f"{number}/"), compiled)
            for number, (key, part) in enumerate(manifest["signatures"].items())
        ]
    except (SetupError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise SetupError(
            f"{path} is damaged or is not a bundle ({type(error).__name__}: {error}). Copy it "
            "again in binary mode. A .tflite file needs its samples as a second argument."
        ) from error


def with_compiled(suite: Suite, compiled: Model | None) -> Suite:
    return replace(suite, compiled=compiled_part(compiled, suite.model))


def _unpack(
    model: Model, manifest: dict[str, Any], members: dict[str, bytes], prefix: str
) -> Suite:
    def stacks(folder: str, ports: list[Port], dtype: str = "") -> list[np.ndarray]:
        arrays = [
            _load_array(members[f"{prefix}{folder}/{index}.npy"]) for index in range(len(ports))
        ]
        for port, array in zip(ports, arrays):
            fits = len(array) == manifest["samples"] > 0 and array.shape[1:] == port.tensor.shape
            if not fits or array.dtype != (dtype or port.tensor.dtype):
                raise ValueError(f"{folder} of {port.name!r} do not fit the model")
        return arrays

    rounding = [Drift(float(d["max_steps"]), float(d["rms_steps"])) for d in manifest["rounding"]]
    checksums = [int(checksum) for checksum in manifest["checksums"]]
    if len(rounding) != len(model.outputs) or len(checksums) != len(model.operators):
        raise ValueError("the manifest does not fit the model")
    if not all(0 <= drift.rms_steps <= drift.max_steps < math.inf for drift in rounding):
        raise ValueError("the recorded rounding is impossible")
    return Suite(
        model,
        stacks("inputs", model.inputs),
        stacks("expected", model.outputs),
        rounding,
        checksums,
        stacks("float", model.outputs, "float32") if manifest["float"] else None,
    )


# verdict.py

_CPU_DELEGATES = ("none", "xnnpack")
_EDGETPU_OP = "edgetpu-custom-op"
_VX_LIBRARY = "libvx_delegate.so"
_EDGETPU_LIBRARIES = {"Darwin": "libedgetpu.1.dylib", "Windows": "edgetpu.dll"}


class Validation:
    """One run of a suite on one backend."""

    def __init__(self, suite: Suite, arguments: argparse.Namespace) -> None:
        self._suite = suite
        self._model = suite.model
        self._arguments = arguments
        self._notes: list[str] = []
        self._tested = suite.compiled or suite.model
        if suite.compiled and suite.compiled.custom_ops and arguments.delegate in _CPU_DELEGATES:
            self._tested = suite.model
            self._notes.append("The compiled model needs its delegate, and was not run.")
        self._delegate = arguments.delegate
        if self._delegate is None and _EDGETPU_OP in self._tested.custom_ops:
            self._delegate = "edgetpu"
        self._is_vendors = self._delegate not in (None, *_CPU_DELEGATES)

    def _open(self, model: Model) -> Session:
        """Load a model on the delegate that the user chose."""
        arguments, name = self._arguments, self._delegate or "default"
        options = dict(arguments.delegate_option)
        if name == "apu" or name.endswith(".json"):
            if options:
                raise SetupError("a stable delegate reads its options from its settings file.")
            settings = APU_SETTINGS if name == "apu" else name
            return BenchmarkSession(model, settings, arguments.benchmark_model, arguments.threads)
        if arguments.benchmark_model:
            raise SetupError("--benchmark-model needs --delegate apu or --delegate SETTINGS.json.")
        if options and (name == EMULATOR or not self._is_vendors):
            raise SetupError("--delegate-option needs --delegate edgetpu, verisilicon or PATH.")
        if name == EMULATOR:
            return EmulatorSession(model)
        if not self._is_vendors:
            return InterpreterSession(model, Backend(name, threads=arguments.threads))
        if name == "edgetpu":
            name = _EDGETPU_LIBRARIES.get(platform.system(), "libedgetpu.so.1")
        elif name == "verisilicon":
            name = _VX_LIBRARY
        elif Path(name).is_file():
            name = str(Path(name).absolute())  # The loader does not look in the working directory.
        return InterpreterSession(model, Backend("external", name, options, arguments.threads))

    def report(self) -> dict[str, Any]:
        actual, delegation, latency = self._run_device()
        self._settle_expectations()
        outputs = [self._compare(index, stack) for index, stack in enumerate(actual)]
        outputs_pass = all(output["passed"] for output in outputs)
        # Rounding noise or a saturated softmax can hide a faulty op behind outputs that pass.
        outputs_decide = self._arguments.tolerance is not None and outputs_pass
        ops = None
        if not (outputs_decide or self._arguments.outputs_only):
            ops = self._judge_ops(actual, outputs_pass)
            if ops["status"] != "diverged":
                ops = self._find_changed_weights() or ops
        if outputs_pass and (ops is None or ops["status"] == "unavailable"):
            self._note_weak_tolerances()
        passed = outputs_pass and not (ops and ops["status"] == "diverged")
        if not passed:
            self._notes += filter(None, [outdated_runtime(self._tested)])
        if self._model.state:
            self._notes.append(
                "The samples ran in order as one sequence, each on the state that this device "
                "computed from the one before."
            )
        return {
            "status": "passed" if passed else "mismatch",
            "model": self._tested.label,
            "samples": len(self._suite.inputs[0]),
            "device": _describe_device(),
            "delegate": delegation,
            "latency_ms": latency,
            "outputs": outputs,
            "ops": ops,
            "notes": self._notes,
        }

    def _run_device(self) -> tuple[list[np.ndarray], dict[str, Any], dict[str, Any]]:
        input_places, output_places = match_ports(self._model, self._tested)
        inputs = [self._suite.inputs[input_places.index(i)] for i in range(len(input_places))]
        state = {input_places[i]: output_places[o] for i, o in self._model.state.items()}
        session = self._open(self._tested)
        # This comes first, since it tells whether the delegate runs anything at all.
        delegation = self._describe_delegation(session.placement(inputs))
        results = session.run_all(inputs, state)
        latency = session.latency([stack[0] for stack in inputs], self._arguments.runs)
        latency.update(runs=self._arguments.runs, threads=self._arguments.threads)
        return [results[place] for place in output_places], delegation, latency

    def _describe_delegation(self, placement: Placement) -> dict[str, Any]:
        self._delegated, self._op_names = placement.delegated, placement.op_names
        if not placement.partitions and self._is_vendors:
            raise SetupError(
                f"the delegate {placement.name} took no op, so the model would run on the CPU. If "
                "the device needs a compiled model, as an Edge TPU does, give it with --compiled. "
                "Otherwise convert for this device's target; `npubridge inspect` shows what fits."
            )
        if not placement.partitions and self._delegate != "none":
            finding = (
                f"XNNPACK took no op on {describe_runtime()}. It has no int16 kernels, and some "
                "builds, such as tflite-runtime 2.14 on x86, delegate no quantized op."
            )
            if self._delegate == "xnnpack":
                raise SetupError(f"{finding} Install ai-edge-litert, or use --delegate none.")
            self._notes.append(f"{finding} The built-in CPU kernels ran the model.")
        has_products = any(op.code == BATCH_MATMUL for op in self._tested.operators)
        if self._delegate == "apu" and has_products and placement.delegated is None:
            self._notes.append(
                "MediaTek's stable delegate is reported to refuse BATCH_MATMUL, which this model "
                "has. LiteRT's MediaTek plugin takes it."
            )
        live = self._tested.live_operators
        return {
            "name": placement.name,
            "ops": len(live),
            "delegated_ops": None if self._delegated is None else len(self._delegated & {*live}),
            "partitions": placement.partitions,
            "cpu_ops": placement.cpu_ops,
        }

    def _settle_expectations(self) -> None:
        """Work out on this device what no bundle has recorded."""
        suite, model = self._suite, self._model
        expected, rounding = suite.expected, suite.rounding
        if expected is None or rounding is None:
            try:
                reference = run_reference(model, suite.inputs)
                rounding = measure_rounding(model, suite.inputs, reference)
            except SetupError as error:
                if expected is None:
                    raise SetupError(
                        "the samples hold no expected outputs, and the CPU kernels cannot "
                        f"supply them: {error} Or bundle the model as it was before compiling."
                    ) from error
                rounding = [Drift(0, 0)] * len(expected)
                self._notes.append(
                    "The model does not run on the CPU, so its rounding noise is unknown and the "
                    "default tolerance is the tightest. A bundle records that noise."
                )
            if expected is None:
                expected = reference
                self._notes.append("Expected outputs come from this device's own CPU kernels.")
        self._expected = expected
        self._spreads = [
            spread_of(port.tensor, model.step(port.tensor), stack)
            for port, stack in zip(model.outputs, expected)
        ]
        fixed = self._arguments.tolerance
        self._tolerances = [
            widened(tolerance_for(port.tensor, drift, spread), self._leeway(port.tensor), spread)
            if fixed is None or is_label(port.tensor)
            else Drift(fixed, fixed)
            for port, drift, spread in zip(model.outputs, rounding, self._spreads)
        ]

    def _leeway(self, tensor: Tensor) -> int:
        return npu_leeway(self._model, tensor) if self._is_vendors else 1

    def _compare(self, index: int, actual: np.ndarray) -> dict[str, Any]:
        port, expected = self._model.outputs[index], self._expected[index]
        tensor, step = port.tensor, self._model.step(port.tensor)
        drift = drift_of(errors_in_steps(tensor, step, actual, expected))
        ours, theirs = real_values(tensor, actual), real_values(tensor, expected)
        against_float = None
        if self._suite.floats:
            floats = self._suite.floats[index].astype(np.float64)
            against_float = {"device": decibels(ours, floats), "host": decibels(theirs, floats)}
        return {
            "name": port.name,
            "passed": is_within(drift, self._tolerances[index]),
            "step": None if is_label(tensor) else step_size(step, expected),
            "error": asdict(drift),
            "tolerance": asdict(self._tolerances[index]),
            "snr_db": None if is_label(tensor) else decibels(ours, theirs),
            "float_snr_db": against_float,
        }

    def _note_weak_tolerances(self) -> None:
        for port, tolerance, spread in zip(self._model.outputs, self._tolerances, self._spreads):
            if tolerance.rms_steps >= spread:
                self._notes.append(
                    f"The check of {port.name!r} is weak: on these samples it varies by less "
                    "than the tolerance. Bundle more varied samples."
                )

    def _diverged(self, index: int, output: int, reason: str) -> dict[str, Any]:
        names = self._op_names or InterpreterSession(self._model, Backend("none")).op_names()
        op = {
            "index": index,
            "type": names[index],
            "output": self._model.tensors[output].name,
            "sources": self._model.sources[index],
            "delegated": None if self._delegated is None else index in self._delegated,
        }
        return {"status": "diverged", "op": op, "reason": reason}

    def _find_changed_weights(self) -> dict[str, Any] | None:
        """Find a wrong weight that the samples barely touch, or that the judge reads too."""
        model = self._model
        if structure(self._tested) != structure(model):
            return None
        recorded = self._suite.checksums or model.checksums
        for index, (then, now) in enumerate(zip(recorded, self._tested.checksums)):
            if then != now:
                reason = "its weights are not those that gave the expected outputs"
                return self._diverged(index, model.operators[index].outputs[0], reason)
        return None

    def _choose_judge(self, sample: int) -> Backend:
        """The reference kernels, unless the optimized ones are far nearer the expected outputs."""
        feeds = [s[sample] for s in with_state(self._model, self._suite.inputs, self._expected)]
        misses = {"reference": math.inf, "none": math.inf}
        for kind in ("reference", "none") if has_sound_reference(self._model) else ("none",):
            results = InterpreterSession(self._model, Backend(kind)).run(feeds)
            misses[kind] = max(self._miss(i, sample, result) for i, result in enumerate(results))
            if misses[kind] == 0:
                break
        best = "none" if 2 * misses["none"] < misses["reference"] else "reference"
        if misses[best] > math.sqrt(len(self._suite.inputs[0])):
            raise SetupError(
                "this device's CPU kernels miss the expected outputs too, so nothing here can "
                "judge an op. Either the outputs belong to another model or other inputs, or "
                "the runtime is at fault"
            )
        return Backend(best)

    def _miss(self, index: int, sample: int, actual: np.ndarray) -> float:
        """One sample's rms error in one output, as a share of the tolerance."""
        tensor, expected = self._model.outputs[index].tensor, self._expected[index]
        step = step_size(self._model.step(tensor), expected)
        error = root_mean_square(
            errors_in_steps(tensor, step, actual, np.asarray(expected[sample]))
        )
        return error / max(self._tolerances[index].rms_steps, 1e-6 if is_label(tensor) else 1.0)

    def _judge_ops(self, actual: list[np.ndarray], outputs_pass: bool) -> dict[str, Any]:
        def unavailable(reason: str) -> dict[str, Any]:
            return {"status": "unavailable", "op": None, "reason": reason}

        model, tested, limit = self._model, self._tested, self._arguments.op_tolerance
        if tested.custom_ops and (tested is not model or self._is_vendors):
            return unavailable(
                f"the model is compiled into {', '.join(tested.custom_ops)}, whose inner tensors "
                "cannot be read. To narrow a fault down, convert and compile parts of the model"
            )
        if structure(tested) != structure(model):
            return unavailable("the compiled model has other ops or tensors than the original")
        sample = max(
            range(len(actual[0])),
            key=lambda s: max(self._miss(i, s, stack[s]) for i, stack in enumerate(actual)),
        )
        feeds = [stack[sample] for stack in with_state(model, self._suite.inputs, actual)]
        largest, widest = 0.0, limit
        try:
            judge = self._choose_judge(sample)
            kernels = "reference" if judge.kind == "reference" else "optimized CPU"
            standard = f"the {kernels} kernel given the same inputs"
            if judge.kind != "reference" and tested is model and self._delegated == set():
                return unavailable(
                    "this runtime's reference kernels cannot run the model correctly"
                )
            for op, tensor, error in op_errors(model, tested, self._open, judge, feeds):
                allowed = 0 if is_label(tensor) else limit * self._leeway(tensor)
                if error > allowed:
                    reason = f"on sample {sample} it is {error:.4g} step(s) from {standard}"
                    return self._diverged(op, tensor.index, f"{reason} (tolerance {allowed:g})")
                largest, widest = max(largest, error), max(widest, allowed)
        except SetupError as error:
            return unavailable(str(error).rstrip("."))
        reason = f"on sample {sample} each is within {largest:.3g} step(s) of {standard}"
        reason += f" (tolerance {widest:g})"
        if not outputs_pass:
            reason += (
                ". So small errors add up, or the fault lies in a fusion that the delegate "
                "drops when inner tensors are read"
            )
        return {"status": "agree", "op": None, "reason": reason}


def _describe_device() -> dict[str, str]:
    board = Path("/proc/device-tree/model")
    return {
        "board": board.read_text(errors="replace").strip("\0\n") if board.is_file() else "",
        "system": f"{platform.system()} {platform.release()}",
        "machine": platform.machine(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "runtime": describe_runtime(),
    }


# command.py

def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _steps(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def _option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def make_parser(prog: str | None = None, bundle: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        description="Check a .tflite model's outputs, delegation and latency on this device.",
        epilog=f"Exit status: {PASSED} passed, {SETUP_FAILED} cannot run, {MISMATCH} mismatch.",
    )
    add = parser.add_argument
    if bundle:
        parser.set_defaults(file=bundle, arrays=None)
    else:
        add("file", metavar="FILE", help="a bundle, or a .tflite model")
        add("arrays", metavar="NPZ", nargs="?", help="a model's inputs and outputs, by name")
    add(
        "--delegate",
        metavar="NAME|PATH",
        help="xnnpack, edgetpu, apu, verisilicon, hexagon-emulator or none; or an external "
        "delegate's library, or a stable delegate's settings as .json",
    )
    add(
        "--benchmark-model",
        metavar="PATH",
        help="the TFLite program that runs a stable delegate (default: found on PATH)",
    )
    add(
        "--delegate-option",
        metavar="KEY=VALUE",
        type=_option,
        action="append",
        default=[],
        help="passed to an external delegate; repeatable",
    )
    add("--signature", metavar="NAME", help="check only this entry point of the file")
    add("--compiled", metavar="TFLITE", help="run this vendor-compiled file of the model")
    add(
        "--tolerance",
        metavar="STEPS",
        type=_steps,
        help="pass if no output is further off (default: from the measured rounding noise)",
    )
    add(
        "--op-tolerance",
        metavar="STEPS",
        type=_steps,
        default=3.0,
        help="largest error of a single op (default: 3)",
    )
    add("--outputs-only", action="store_true", help="do not judge single ops, which can be slow")
    add("--runs", metavar="N", type=_count, default=20, help="timed runs (default: 20)")
    add("--threads", metavar="N", type=_count, default=1, help="CPU threads (default: 1)")
    add("--json", action="store_true", help="print JSON in place of text")
    add("--save-json", metavar="FILE", help="also write JSON here, safe from a delegate's logging")
    return parser


def read_suites(arguments: argparse.Namespace) -> list[Suite]:
    key = arguments.signature
    if arguments.arrays is None:
        suites = read_bundle(arguments.file)
        keys = [suite.model.signature for suite in suites]
        if key is not None and key not in keys:
            raise SetupError(f"the bundle has no signature {key!r}. It has {keys}.")
        return [suite for suite in suites if key in (None, suite.model.signature)]
    model = read_model(arguments.file)
    if key is None and len(model.signatures) > 1:
        raise SetupError(
            f"{model.label} has the signatures {model.signatures}. Say with --signature which one "
            "the arrays are for."
        )
    return [read_loose(model if key is None else model.entry_point(key), arguments.arrays)]


def _report_on(suites: list[Suite], arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.compiled:
        compiled = read_model(arguments.compiled)
        suites = [with_compiled(suite, compiled) for suite in suites]
    parts = {suite.model.signature: Validation(suite, arguments).report() for suite in suites}
    if len(parts) == 1:
        return parts.popitem()[1]
    has_passed = all(part["status"] == "passed" for part in parts.values())
    return {"status": "passed" if has_passed else "mismatch", "signatures": parts}


def validate(
    arguments: argparse.Namespace, load: Callable[[argparse.Namespace], list[Suite]]
) -> int:
    """Print the report, and return the exit status."""
    try:
        report = _report_on(load(arguments), arguments)
    except (SetupError, OSError, MemoryError) as error:
        message = str(error) or "out of memory. Use fewer samples."
        print(f"cannot validate: {message}", file=sys.stderr)
        report = {"status": "setup_failed", "error": message}
    if arguments.json:
        print(format_json(report))
    elif "error" not in report:
        print(format_report(report))
    if arguments.save_json:
        try:
            Path(arguments.save_json).write_text(format_json(report) + "\n")
        except OSError as error:
            print(f"cannot save the report: {error}", file=sys.stderr)
            return SETUP_FAILED
    return {"passed": PASSED, "mismatch": MISMATCH}.get(report["status"], SETUP_FAILED)


def main(arguments: Sequence[str] | None = None) -> int:
    container = Path(__file__).parent  # A file, if this is the __main__.py of a bundle.
    parser = make_parser(bundle=str(container) if container.is_file() else None)
    return validate(parser.parse_intermixed_args(arguments), read_suites)


if __name__ == "__main__":
    sys.exit(main())
