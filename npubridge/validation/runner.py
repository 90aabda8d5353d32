#!/usr/bin/env python3
"""Check that a .tflite model computes on this device what it computes on the desktop.

This file is copied to boards on its own, and is the __main__.py of every bundle. So it keeps to
Python 3.8, and imports only numpy and one of tflite-runtime and ai-edge-litert.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib
import io
import json
import math
import platform
import struct
import sys
import time
import zipfile
import zlib
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Sequence

BUNDLE_VERSION = 1
_REPORT_VERSION = 1
# Python itself exits with 1 when it cannot start a file, which must not read as a mismatch.
_PASSED, _SETUP_FAILED, _MISMATCH = 0, 2, 3

try:
    import numpy as np
except ImportError as _error:
    print(f"cannot validate: numpy does not load ({_error}). Install it.", file=sys.stderr)
    sys.exit(_SETUP_FAILED)


class SetupError(Exception):
    """The check cannot be run. The message gives the cause and a way out."""


# Reading and cutting the flatbuffer. Boards have no flatbuffers package; the numbers passed to
# _Table's methods are the field slots of TFLite's schema.fbs.

_DTYPES = {0: "float32", 1: "float16", 10: "float64", 6: "bool", 9: "int8", 7: "int16", 2: "int32"}
_DTYPES.update({4: "int64", 3: "uint8", 16: "uint16", 15: "uint32"})
_FULLY_CONNECTED, _CUSTOM = 9, 32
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
            self._read_ports()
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
        self.custom_ops = sorted({op.custom_name for op in self.operators if op.code == _CUSTOM})
        # What depends on the inputs, unlike a dequantized float16 weight.
        self.activations = set(self._graph.integers(1))
        for op in self.operators:
            if self.activations.intersection(op.inputs):
                self.activations.update(op.outputs)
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

    def _read_ports(self) -> None:
        metadata: dict[str, Any] = {}
        for entry in self._root.tables(6):
            if entry.text(0) == "npubridge":
                metadata = json.loads(self._buffer(entry.scalar(1, "I")))
        if metadata.get("version", 1) != 1:
            raise SetupError(f"{self.label} is from a newer npubridge. Validate it with that one.")
        self.sources = [[str(name) for name in names] for names in metadata.get("sources", [])]
        if len(self.sources) != len(self.operators):  # A compiler merged ops, and kept this.
            self.sources = [[] for _ in self.operators]
        signatures = [s for s in self._root.tables(7) if s.scalar(4, "I") == 0]

        def ports(side: int, key: str) -> list[Port]:
            entries = signatures[0].tables(side) if signatures else []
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

    def cut(self, operators: Sequence[int], inputs: Sequence[int], outputs: Sequence[int]) -> bytes:
        """A model of some of the ops.

        An op whose result is also among the inputs writes it to a copy of that tensor, so that its
        readers see the value that is fed and no error passes from one op to the next.
        """
        body = bytearray(self.content)
        tensors = [table.position for table in self._tensor_tables]
        copies = {}
        for index in operators:
            for place, output in enumerate(self.operators[index].outputs):
                if output in inputs:
                    copies[output] = len(tensors)
                    position = self._operator_tables[index].follow(2) + 4 + 4 * place
                    struct.pack_into("<i", body, position, len(tensors))
                    tensors.append(tensors[output])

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
        return b"".join((head, body))


# Samples. Each array stacks the samples of one tensor along a new first axis.


@dataclass(frozen=True)
class Drift:
    """The size of a difference, in steps."""

    max_steps: float
    rms_steps: float


@dataclass
class Suite:
    """What one validation needs. A bundle is this, stored."""

    model: Model
    inputs: list[np.ndarray]
    expected: list[np.ndarray] | None = None
    rounding: list[Drift] | None = None
    checksums: list[int] | None = None
    floats: list[np.ndarray] | None = None
    compiled: Model | None = None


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
        channels_second = not port.transposed and tensor.shape[1:2] == (len(port.mean),)
        along = (-1,) + (1,) * (len(tensor.shape) - 2 if channels_second else 0)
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


def read_model(path: str) -> Model:
    return Model(Path(path).read_bytes(), path)


def _load_array(content: bytes) -> np.ndarray:
    return np.asarray(np.lib.format.read_array(io.BytesIO(content), allow_pickle=False))


def _read_members(path: str) -> dict[str, bytes]:
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        # Reading a member checks its CRC, which Python does not do for the code it runs.
        return {name: archive.read(name) for name in archive.namelist()}


def _read_loose(model: Model, path: str) -> Suite:
    """Pair a model with an .npz of inputs and, optionally, expected outputs."""
    try:
        arrays = {name[: -len(".npy")]: _load_array(b) for name, b in _read_members(path).items()}
    except Exception as error:  # zipfile, zlib and numpy share no narrower one.
        raise SetupError(f"cannot read {path} as an .npz of numeric arrays ({error}).") from error
    ports = model.inputs + model.outputs
    names = {port.tensor.name: port.name for port in ports}
    arrays = {names.get(name, name): array for name, array in arrays.items()}
    input_names = [port.name for port in model.inputs]
    output_names = [port.name for port in model.outputs]
    if set(arrays) not in ({*input_names}, {*input_names, *output_names}):
        raise SetupError(
            f"{path} holds {sorted(arrays)}. It must hold the inputs {input_names}, and either "
            f"all or none of the outputs {output_names}."
        )
    stacks = [
        encode(port, arrange(port, arrays[port.name])) for port in ports if port.name in arrays
    ]
    if len({len(stack) for stack in stacks}) != 1:
        raise SetupError(f"the arrays in {path} must all hold the same number of samples.")
    return Suite(model, stacks[: len(input_names)], stacks[len(input_names) :] or None)


def _read_bundle(path: str) -> Suite:
    try:
        members = _read_members(path)
        manifest = json.loads(members["manifest.json"])
        if manifest["version"] != BUNDLE_VERSION:
            raise SetupError(
                f"{path} has bundle format {manifest['version']!r}, and this runner reads "
                f"{BUNDLE_VERSION}. Run the bundle itself with python3, or upgrade npubridge."
            )
        return _unpack(manifest, members)
    except (SetupError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise SetupError(
            f"{path} is damaged or is not a bundle ({type(error).__name__}: {error}). Copy it "
            "again in binary mode. A .tflite file needs its samples as a second argument."
        ) from error


def _unpack(manifest: dict[str, Any], members: dict[str, bytes]) -> Suite:
    model = Model(members["model.tflite"], "the bundled model")

    def stacks(folder: str, ports: list[Port], dtype: str = "") -> list[np.ndarray]:
        arrays = [_load_array(members[f"{folder}/{index}.npy"]) for index in range(len(ports))]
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
        Model(members["compiled.tflite"], "the compiled model") if manifest["compiled"] else None,
    )


def match_ports(model: Model, twin: Model) -> tuple[list[int], list[int]]:
    """Where the twin has each input and each output of the model."""

    def contract(tensor: Tensor) -> str:
        return (
            f"{tensor.dtype}{list(tensor.shape)} scale {tensor.scale:.6g} zero {tensor.zero_point}"
        )

    def order(ours: list[Port], theirs: list[Port]) -> list[int]:
        wanted, names = ([port.tensor.name for port in side] for side in (ours, theirs))
        by_name = len(set(names)) == len(names) and sorted(wanted) == sorted(names)
        places = [names.index(name) for name in wanted] if by_name else list(range(len(theirs)))
        needed = [contract(port.tensor) for port in ours]
        found = [contract(theirs[place].tensor) for place in places]
        if found != needed:
            raise SetupError(
                f"{twin.label} was not compiled from {model.label}: it has {found} in place of "
                f"{needed}. Compile the model again."
            )
        return places

    return order(model.inputs, twin.inputs), order(model.outputs, twin.outputs)


# Running.

_RESOLVERS = {"reference": "BUILTIN_REF", "default": "BUILTIN", "xnnpack": "BUILTIN"}
_EDGETPU_OP = "edgetpu-custom-op"
_EDGETPU_LIBRARIES = {"Darwin": "libedgetpu.1.dylib", "Windows": "edgetpu.dll"}


def _runtime() -> tuple[Any, str]:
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


@dataclass(frozen=True)
class _Backend:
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
                "tflite_plugin_create_delegate. Python cannot load a 'stable' delegate; ask the "
                "vendor for the external one."
            )
        try:
            return _runtime()[0].load_delegate(self.library, self.options)
        except ValueError as error:
            raise SetupError(
                f"the delegate did not start ({' '.join(str(error).split())}). Check that the "
                "device is attached and that you may open it, and check each --delegate-option."
            ) from error


class _Session:
    def __init__(self, content: bytes, backend: _Backend) -> None:
        runtime = _runtime()[0]
        # XNNPACK stays off beside an external delegate, so whatever is delegated is the latter's.
        resolver = _RESOLVERS.get(backend.kind, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
        delegates = [backend.load_delegate()] if backend.library else []
        try:
            self._interpreter = runtime.Interpreter(
                model_content=content,
                experimental_delegates=delegates,
                num_threads=backend.threads,
                experimental_op_resolver_type=runtime.OpResolverType[resolver],
            )
            self._interpreter.allocate_tensors()
            self._inputs = self._interpreter.get_input_details()
            self._outputs = self._interpreter.get_output_details()
        except (ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            advice = (
                "A custom op needs its vendor's delegate: give it with --delegate."
                if "custom op" in cause
                else "Try --delegate none; if that fails too, the file is invalid or the runtime "
                "is too old for it."
            )
            raise SetupError(f"the runtime cannot load the model ({cause}). {advice}") from error
        self.milliseconds: list[float] = []

    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        interpreter = self._interpreter
        try:
            for details, feed in zip(self._inputs, feeds):
                interpreter.set_tensor(details["index"], np.asarray(feed))
            interpreter.reset_all_variables()
            start = time.perf_counter()
            interpreter.invoke()
            self.milliseconds.append((time.perf_counter() - start) * 1000)
            return [interpreter.get_tensor(details["index"]) for details in self._outputs]
        except (ValueError, RuntimeError) as error:
            raise SetupError(f"the model fails to run ({' '.join(str(error).split())}).") from error

    def run_all(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results = [self.run(feeds) for feeds in zip(*inputs)]
        if len({tuple(output.shape for output in result) for result in results}) > 1:
            raise SetupError("the output shapes depend on the data. Only static ones are compared.")
        return [np.stack(outputs) for outputs in zip(*results)]

    def nodes(self) -> list[dict[str, Any]]:
        """The model's ops, followed by one node for each delegated partition."""
        return list(self._interpreter._get_ops_details())


def _has_sound_reference(model: Model) -> bool:
    """tflite-runtime's reference kernels lag behind its optimized ones."""
    if not _runtime()[1].startswith("tflite-runtime"):
        return True
    weights = [i for op in model.operators if op.code == _FULLY_CONNECTED for i in op.inputs]
    if any(model.tensors[index].per_channel for index in weights):
        return False  # It loads these, and computes nonsense.
    try:
        _Session(model.content, _Backend("reference"))
    except SetupError:
        return False  # It knows fewer op versions.
    return True


def run_reference(model: Model, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs of the reference kernels, or of the optimized ones where those are unsound."""
    backend = _Backend("reference" if _has_sound_reference(model) else "none")
    outputs = _Session(model.content, backend).run_all(inputs)
    for port, stack in zip(model.outputs, outputs):
        if stack.shape[1:] != port.tensor.shape:
            raise SetupError(
                f"{port.name!r} comes out with shape {list(stack.shape[1:])}, but the file "
                f"declares {list(port.tensor.shape)}. Convert the model with static shapes."
            )
    return outputs


# Measuring.

# A float tensor has no step of its own. This share of its peak is what float16 resolves.
_FLOAT_STEP = 2.0**-10
_NUDGED_RUNS = 4
_NUDGED_SHARE = 0.02


def _real(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float64) - tensor.zero_point) * (tensor.scale or 1.0)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0.0)


def _rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum() / max(values.size, 1))


def _unit(step: float, expected: np.ndarray) -> float:
    """The real size of one step."""
    return step or float(np.abs(_finite(expected)).max(initial=0)) * _FLOAT_STEP or _FLOAT_STEP


def _is_label(tensor: Tensor) -> bool:
    """Indices and masks are right or wrong; how far off they are means nothing."""
    return not tensor.scale and "float" not in tensor.dtype


def _errors(tensor: Tensor, step: float, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each element's error in steps."""
    if actual.shape != expected.shape:
        return np.full(expected.shape, np.inf)
    if _is_label(tensor):
        return np.asarray(actual != expected, np.float64)
    with np.errstate(invalid="ignore"):
        distance = np.abs(actual.astype(np.float64) - expected)
    if tensor.scale:
        return np.asarray(distance)
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    # Rounded, or a dequantized error of one step would read 1.0000001.
    steps = np.round(distance / _unit(step, expected), 3)
    return np.where(same, 0.0, np.where(np.isnan(steps), np.inf, steps))


def _drift(errors: np.ndarray) -> Drift:
    largest = float(errors.max(initial=0))
    return Drift(largest, min(largest, _rms(errors)))


def _drifts(model: Model, actual: list[np.ndarray], expected: list[np.ndarray]) -> list[Drift]:
    return [
        _drift(_errors(port.tensor, model.step(port.tensor), ours, theirs))
        for port, ours, theirs in zip(model.outputs, actual, expected)
    ]


def _decibels(actual: np.ndarray, expected: np.ndarray) -> float | None:
    """Signal to noise; None where it is not finite, as for equal values."""
    if actual.shape != expected.shape or (np.isfinite(actual) != np.isfinite(expected)).any():
        return None
    signal, noise = _rms(_finite(expected)), _rms(_finite(actual) - _finite(expected))
    return 20 * math.log10(signal / noise) if signal and noise else None


def _nudge(model: Model, port: Port, samples: np.ndarray, seed: int) -> np.ndarray:
    """Move a few values by one step, as another device's rounding does."""
    tensor = port.tensor
    if _is_label(tensor):
        return samples
    odds = [_NUDGED_SHARE / 2, 1 - _NUDGED_SHARE, _NUDGED_SHARE / 2]
    moves = np.random.RandomState(seed).choice([-1, 0, 1], samples.shape, p=odds)
    if tensor.scale:
        limits = np.iinfo(tensor.dtype)
        return np.asarray(np.clip(samples + moves, limits.min, limits.max), samples.dtype)
    return np.asarray(samples + moves * _unit(model.step(tensor), samples), samples.dtype)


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
            sessions.append(_Session(model.content, _Backend(kind)))
        except SetupError:
            if not sessions:  # XNNPACK refuses some scales that are valid on every other backend.
                raise
    trials = [_drifts(model, session.run_all(inputs), reference) for session in sessions]
    for seed in range(_NUDGED_RUNS):
        nudged = [_nudge(model, port, stack, seed) for port, stack in zip(model.inputs, inputs)]
        trials.append(_drifts(model, sessions[-1].run_all(nudged), reference))
    # A trial that gave NaN says nothing about rounding, and must not make every result pass.
    usable = [[d for d in drifts if d.max_steps < math.inf] for drifts in zip(*trials)]
    return [
        Drift(max([d.max_steps for d in ds], default=0), max([d.rms_steps for d in ds], default=0))
        for ds in usable
    ]


def _spread(tensor: Tensor, step: float, expected: np.ndarray) -> float:
    """The rms error, in steps, of the best constant output."""
    if _is_label(tensor):
        return math.sqrt(1 - np.unique(expected, return_counts=True)[1].max() / expected.size)
    deviation = float(_finite(expected).std())
    return deviation if tensor.scale else deviation / _unit(step, expected)


def _tolerance(tensor: Tensor, rounding: Drift, spread: float) -> Drift:
    # The margin shrinks on noisy outputs, where it would let a constant pass.
    rms = min(3 * rounding.rms_steps, max(1.5 * rounding.rms_steps, 0.7 * spread))
    if _is_label(tensor):
        return Drift(math.ceil(rounding.max_steps), rms)
    return Drift(max(4 * rounding.max_steps, 4.0), max(rms, 1.0))


def _within(drift: Drift, tolerance: Drift) -> bool:
    return drift.max_steps <= tolerance.max_steps and drift.rms_steps <= tolerance.rms_steps


# Judging ops one by one.

_WINDOW_BYTES = 32 << 20


def _windows(model: Model) -> Iterator[list[int]]:
    """Runs of ops whose results fit in a small board's memory together."""
    window: list[int] = []
    size = 0
    for index, op in enumerate(model.operators):
        if not model.activations.intersection(op.inputs):
            continue
        for tensor in (model.tensors[output] for output in op.outputs):
            if not tensor.dtype:
                raise SetupError(f"the tensor {tensor.name!r} is not numeric")
            size += math.prod(tensor.shape) * np.dtype(tensor.dtype).itemsize
        window.append(index)
        if size >= _WINDOW_BYTES:
            yield window
            window, size = [], 0
    if window:
        yield window


def _op_errors(
    model: Model, tested: Model, backend: _Backend, judge: _Backend, feeds: list[np.ndarray]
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
        values = dict(zip(graph_inputs + exposed, feeds + _Session(traced, backend).run(feeds)))
        weights = {i for op in window for i in model.operators[op].inputs} - model.activations
        apart = model.cut(model.ancestors(weights, []) + window, read, results)
        correct = dict(zip(results, _Session(apart, judge).run([values[i] for i in read])))
        for op in window:
            for index in model.operators[op].outputs:
                tensor = model.tensors[index]
                errors = _errors(tensor, 0, values[index], correct[index])
                yield op, tensor, float(errors.max(initial=0))


def _structure(model: Model) -> object:
    tensors = [(tensor.shape, tensor.dtype) for tensor in model.tensors]
    return model.operators, tensors, [port.tensor.index for port in model.inputs]


class _Validation:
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
        self._backend = self._choose_backend()

    def _choose_backend(self) -> _Backend:
        name, options = self._arguments.delegate, dict(self._arguments.delegate_option)
        if name is None and _EDGETPU_OP in self._tested.custom_ops:
            name = "edgetpu"
        if name is None or name in _CPU_DELEGATES:
            if options:
                raise SetupError("--delegate-option needs --delegate edgetpu or --delegate PATH.")
            return _Backend(name or "default", threads=self._arguments.threads)
        if name == "edgetpu":
            name = _EDGETPU_LIBRARIES.get(platform.system(), "libedgetpu.so.1")
        elif Path(name).is_file():
            name = str(Path(name).absolute())  # The loader does not look in the working directory.
        return _Backend("external", name, options, self._arguments.threads)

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
        start = time.perf_counter()
        session = _Session(self._tested.content, self._backend)
        load = (time.perf_counter() - start) * 1000
        delegation = self._describe_delegation(session.nodes())
        results = session.run_all(inputs)
        for _ in range(self._arguments.runs):
            session.run([stack[0] for stack in inputs])
        timed = session.milliseconds[-self._arguments.runs :]
        latency = {
            "load": load,
            "warm_up": session.milliseconds[0],
            "median": float(np.median(timed)),
            "p95": float(np.percentile(timed, 95)),
            "runs": len(timed),
            "threads": self._backend.threads,
        }
        return [results[place] for place in output_places], delegation, latency

    def _describe_delegation(self, nodes: list[dict[str, Any]]) -> dict[str, Any]:
        operators, kind = self._tested.operators, self._backend.kind
        self._op_names = [str(node["op_name"]) for node in nodes[: len(operators)]]
        partitions = nodes[len(operators) :]
        self._delegated = {
            op
            for node in partitions
            for op in self._tested.ancestors(node["outputs"], node["inputs"])
        }
        # Ops on constants alone run once at most, wherever they are.
        live = [i for i, op in enumerate(operators) if self._tested.activations & {*op.inputs}]
        on_cpu = Counter(self._op_names[op] for op in live if op not in self._delegated)
        taken = len(self._delegated.intersection(live))
        name = self._backend.library or ("none" if kind == "none" else "xnnpack")
        if not taken and kind == "external":
            raise SetupError(
                f"the delegate {name} took no op, so the model would run on the CPU. If the "
                "device needs a compiled model, as an Edge TPU does, give it with --compiled. "
                "Otherwise convert for this device's target; `npubridge inspect` shows what fits."
            )
        if not taken and kind != "none":
            finding = (
                f"XNNPACK took no op on {_runtime()[1]}. Some builds, such as tflite-runtime 2.14 "
                "on x86, delegate no quantized op."
            )
            if kind == "xnnpack":
                raise SetupError(f"{finding} Install ai-edge-litert, or use --delegate none.")
            self._notes.append(f"{finding} The built-in CPU kernels ran the model.")
        return {
            "name": name,
            "ops": len(live),
            "delegated_ops": taken,
            "partitions": len(partitions),
            "cpu_ops": dict(sorted(on_cpu.items())),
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
            _spread(port.tensor, model.step(port.tensor), stack)
            for port, stack in zip(model.outputs, expected)
        ]
        fixed = self._arguments.tolerance
        self._tolerances = [
            _tolerance(port.tensor, drift, spread)
            if fixed is None or _is_label(port.tensor)
            else Drift(fixed, fixed)
            for port, drift, spread in zip(model.outputs, rounding, self._spreads)
        ]

    def _compare(self, index: int, actual: np.ndarray) -> dict[str, Any]:
        port, expected = self._model.outputs[index], self._expected[index]
        tensor, step = port.tensor, self._model.step(port.tensor)
        drift = _drift(_errors(tensor, step, actual, expected))
        ours, theirs = _real(tensor, actual), _real(tensor, expected)
        against_float = None
        if self._suite.floats:
            floats = self._suite.floats[index].astype(np.float64)
            against_float = {"device": _decibels(ours, floats), "host": _decibels(theirs, floats)}
        return {
            "name": port.name,
            "passed": _within(drift, self._tolerances[index]),
            "step": None if _is_label(tensor) else _unit(step, expected),
            "error": asdict(drift),
            "tolerance": asdict(self._tolerances[index]),
            "snr_db": None if _is_label(tensor) else _decibels(ours, theirs),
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
        op = {
            "index": index,
            "type": self._op_names[index],
            "output": self._model.tensors[output].name,
            "sources": self._model.sources[index],
            "delegated": index in self._delegated,
        }
        return {"status": "diverged", "op": op, "reason": reason}

    def _find_changed_weights(self) -> dict[str, Any] | None:
        """Find a wrong weight that the samples barely touch, or that the judge reads too."""
        model = self._model
        if _structure(self._tested) != _structure(model):
            return None
        recorded = self._suite.checksums or model.checksums
        for index, (then, now) in enumerate(zip(recorded, self._tested.checksums)):
            if then != now:
                reason = "its weights are not those that gave the expected outputs"
                return self._diverged(index, model.operators[index].outputs[0], reason)
        return None

    def _choose_judge(self, sample: int) -> _Backend:
        """The reference kernels, unless the optimized ones are far nearer the expected outputs."""
        feeds = [stack[sample] for stack in self._suite.inputs]
        misses = {"reference": math.inf, "none": math.inf}
        for kind in ("reference", "none") if _has_sound_reference(self._model) else ("none",):
            results = _Session(self._model.content, _Backend(kind)).run(feeds)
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
        return _Backend(best)

    def _miss(self, index: int, sample: int, actual: np.ndarray) -> float:
        """One sample's rms error in one output, as a share of the tolerance."""
        tensor, expected = self._model.outputs[index].tensor, self._expected[index]
        step = _unit(self._model.step(tensor), expected)
        error = _rms(_errors(tensor, step, actual, np.asarray(expected[sample])))
        return error / max(self._tolerances[index].rms_steps, 1e-6 if _is_label(tensor) else 1.0)

    def _judge_ops(self, actual: list[np.ndarray], outputs_pass: bool) -> dict[str, Any]:
        def unavailable(reason: str) -> dict[str, Any]:
            return {"status": "unavailable", "op": None, "reason": reason}

        model, tested, limit = self._model, self._tested, self._arguments.op_tolerance
        if tested.custom_ops and (tested is not model or self._backend.library):
            return unavailable(
                f"the model is compiled into {', '.join(tested.custom_ops)}, whose inner tensors "
                "cannot be read. To narrow a fault down, convert and compile parts of the model"
            )
        if _structure(tested) != _structure(model):
            return unavailable("the compiled model has other ops or tensors than the original")
        sample = max(
            range(len(actual[0])),
            key=lambda s: max(self._miss(i, s, stack[s]) for i, stack in enumerate(actual)),
        )
        feeds = [stack[sample] for stack in self._suite.inputs]
        largest = 0.0
        try:
            judge = self._choose_judge(sample)
            kernels = "reference" if judge.kind == "reference" else "optimized CPU"
            standard = f"the {kernels} kernel given the same inputs (tolerance {limit:g})"
            if judge.kind != "reference" and tested is model and not self._delegated:
                return unavailable(
                    "this runtime's reference kernels cannot run the model correctly"
                )
            for op, tensor, error in _op_errors(model, tested, self._backend, judge, feeds):
                if error > (0 if _is_label(tensor) else limit):
                    reason = f"on sample {sample} it is {error:.4g} step(s) from {standard}"
                    return self._diverged(op, tensor.index, reason)
                largest = max(largest, error)
        except SetupError as error:
            return unavailable(str(error).rstrip("."))
        reason = f"on sample {sample} each is within {largest:.3g} step(s) of {standard}"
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
        "runtime": _runtime()[1],
    }


# The command line.

_CPU_DELEGATES = ("none", "xnnpack")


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
    return (
        f"First diverging op: #{op['index']} {op['type']} (output {op['output']!r}{source}), run "
        f"{'by the delegate' if op['delegated'] else 'on the CPU'}: {ops['reason']}."
    )


def _format_report(report: dict[str, Any]) -> str:
    device, delegate, latency = report["device"], report["delegate"], report["latency_ms"]
    on_cpu = ", ".join(f"{count} {name}" for name, count in delegate["cpu_ops"].items())
    lines = [
        f"{report['status'].upper()}: {report['model']}, {report['samples']} sample(s)",
        "",
        *_format_outputs(report["outputs"]),
        "",
        *([_format_ops(report["ops"]), ""] if report["ops"] else []),
        f"Delegate  {delegate['name']}: {delegate['delegated_ops']} of {delegate['ops']} ops in "
        f"{delegate['partitions']} partition(s)",
        f"On CPU    {on_cpu or 'no built-in kernel'}",
        "Latency   median {median:.2f} ms, p95 {p95:.2f} ms, warm-up {warm_up:.2f} ms, load "
        "{load:.0f} ms ({runs} runs, {threads} thread(s))".format(**latency),
        "Device    " + ", ".join(filter(None, map(device.get, ("board", "system", "machine")))),
        "Runtime   {runtime}, numpy {numpy}, Python {python}".format(**device),
        *(f"Note      {note}" for note in report["notes"]),
    ]
    # Names come from the model, and a board's terminal may know only ASCII.
    text = "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
    encoding = sys.stdout.encoding or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _format_json(report: dict[str, Any]) -> str:
    # JSON has no infinity, so such an error becomes null.
    plain = json.loads(json.dumps(report), parse_constant=lambda _: None)
    return json.dumps({"version": _REPORT_VERSION, **plain}, indent=2)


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
        epilog=f"Exit status: {_PASSED} passed, {_SETUP_FAILED} cannot run, {_MISMATCH} mismatch.",
    )
    add = parser.add_argument
    if bundle:
        parser.set_defaults(file=bundle, arrays=None)
    else:
        add("file", metavar="FILE", help="a bundle, or a .tflite model")
        add("arrays", metavar="NPZ", nargs="?", help="a model's inputs and outputs, by name")
    add("--delegate", metavar="xnnpack|edgetpu|none|PATH", help="it must take at least one op")
    add(
        "--delegate-option",
        metavar="KEY=VALUE",
        type=_option,
        action="append",
        default=[],
        help="passed to an external delegate; repeatable",
    )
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


def read_suite(arguments: argparse.Namespace) -> Suite:
    if arguments.arrays is None:
        return _read_bundle(arguments.file)
    return _read_loose(read_model(arguments.file), arguments.arrays)


def validate(arguments: argparse.Namespace, load: Callable[[argparse.Namespace], Suite]) -> int:
    """Print the report, and return the exit status."""
    try:
        suite = load(arguments)
        if arguments.compiled:
            suite = replace(suite, compiled=read_model(arguments.compiled))
        report = _Validation(suite, arguments).report()
    except (SetupError, OSError, MemoryError) as error:
        message = str(error) or "out of memory. Use fewer samples."
        print(f"cannot validate: {message}", file=sys.stderr)
        report = {"status": "setup_failed", "error": message}
    if arguments.json:
        print(_format_json(report))
    elif "error" not in report:
        print(_format_report(report))
    if arguments.save_json:
        try:
            Path(arguments.save_json).write_text(_format_json(report) + "\n")
        except OSError as error:
            print(f"cannot save the report: {error}", file=sys.stderr)
            return _SETUP_FAILED
    return {"passed": _PASSED, "mismatch": _MISMATCH}.get(report["status"], _SETUP_FAILED)


def main(arguments: Sequence[str] | None = None) -> int:
    container = Path(__file__).parent  # A file, if this is the __main__.py of a bundle.
    parser = make_parser(bundle=str(container) if container.is_file() else None)
    return validate(parser.parse_intermixed_args(arguments), read_suite)


if __name__ == "__main__":
    sys.exit(main())
