"""Writing models as a .tflite flatbuffer. Tables list their fields in the order of the schema."""

from collections.abc import Hashable, Mapping

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from npubridge import limits
from npubridge.errors import ConversionError
from npubridge.ir.parameters import Arrays
from npubridge.ir.tensor import Array, Tensor, constant
from npubridge.tflite.flatbuffer import ALIGNMENT, Flatbuffer, Place
from npubridge.tflite.model import FileModel, Operator, public_name
from npubridge.tflite.versions import oldest_runtime

_SHARED_BYTES = 64  # small equal constants, such as shapes, are one tensor
_TABLE_BYTES = 4096  # room for the tables that come after a weight
# Operands that a kernel writes to. They hold zeros only so that they count as constants.
_WITHOUT_DATA = ("variable", "intermediate")
# `edgetpu_compiler -i` reads a list of names, and splits it at these.
_SEPARATORS = str.maketrans(":,", "__")


class _File:
    """What all subgraphs share: buffers, scales, operator codes and options, each stored once."""

    def __init__(self) -> None:
        self.out = Flatbuffer()
        self.buffers = [self.out.table()]
        self.codes: dict[tuple[str, int], int] = {}
        self._data, self._vectors = Arrays(), Arrays()
        self._known: dict[Hashable, Place] = {}

    def buffer(self, data: Array) -> int:
        number = self._data.number(data) + 1
        if number == len(self.buffers):
            size = self.out.size + data.nbytes + _TABLE_BYTES
            if size > limits.MAX_FILE_BYTES:
                raise ConversionError(
                    f"the file needs more than {size:,} bytes, and a flatbuffer holds 2 GB. "
                    "Choose a narrower precision, or convert it in parts with `inputs` and "
                    "`outputs`."
                )
            vector = self.out.array(data, data.nbytes, ALIGNMENT) if data.size else None
            self.buffers.append(self.out.table(vector))
        return number

    def scales(self, tensor: Tensor) -> Place | None:
        if (quant := tensor.quant) is None:
            return None
        if tensor.channel_scales is None:
            if quant not in self._known:
                scale = self.out.array(np.array([quant.scale], np.float32))
                self._known[quant] = self.out.table(None, None, scale, self._zeros(quant.zero, 1))
            return self._known[quant]
        scales = np.asarray(tensor.channel_scales, np.float32)
        if (number := self._vectors.number(scales)) not in self._known:
            self._known[number] = self.out.array(scales)
        zeros, axis = self._zeros(quant.zero, len(scales)), tensor.attrs.get("channel_axis")
        return self.out.table(None, None, self._known[number], zeros, None, None, axis)

    def _zeros(self, zero: int, count: int) -> Place:
        if (zero, count) not in self._known:
            self._known[zero, count] = self.out.array(np.full(count, zero, np.int64))
        return self._known[zero, count]

    def options(self, operator: Operator) -> tuple[int | None, Place | None]:
        if not (kind := operator.options_table):
            return None, None
        if (key := (kind, repr(operator.options))) not in self._known:
            table = getattr(schema, f"{kind}T")()
            for name, value in operator.options.items():
                assert hasattr(table, name), name
                setattr(table, name, value)
            self._known[key] = self.out.packed(table)
        return getattr(schema.BuiltinOptions, kind), self._known[key]


class _Subgraph:
    def __init__(self, file: _File, names: Mapping[Tensor, str]) -> None:
        self.file, self.names, self.taken = file, names, set(names.values())
        self.tensors: list[Place] = []
        self.indices: dict[Hashable, int] = {}

    def index(self, tensor: Tensor, hint: str = "") -> int:
        if tensor.op == "omitted":
            return -1
        key: Hashable = tensor
        data = None if tensor.op in _WITHOUT_DATA else tensor.data
        if data is not None and data.nbytes <= _SHARED_BYTES and tensor.channel_scales is None:
            key = tensor.shape, tensor.dtype, tensor.quant, data.tobytes()
        if key not in self.indices:
            table = self._table(tensor, data, hint)  # which may add a tensor of scales first
            self.indices[key] = len(self.tensors)
            self.tensors.append(table)
        return self.indices[key]

    def _table(self, tensor: Tensor, data: Array | None, hint: str) -> Place:
        name = self.names.get(tensor) or hint.translate(_SEPARATORS)
        while tensor not in self.names and name in self.taken:
            name = f"{name}_{len(self.tensors)}"
        self.taken.add(name)
        if data is not None and tensor.dtype == "int4":
            data = _packed(data)
        scales, out = tensor.channel_scales, self.file.out
        return out.table(
            out.integers(tensor.shape),
            getattr(schema.TensorType, tensor.dtype.upper()),
            None if data is None else self.file.buffer(data),
            out.text(name),
            self._blockwise(tensor, scales, name)
            if scales is not None and scales.ndim == 2
            else self.file.scales(tensor),
            tensor.op == "variable" or None,
            None,
            None,
            True,  # has_rank
        )

    def _blockwise(self, weight: Tensor, scales: Array, name: str) -> Place:
        """One scale for each block of a row. They are a float16 tensor that no operator reads."""
        index = self.index(constant(scales.astype(np.float16)), f"{name}_scales")
        details = self.file.out.table(index, -1, weight.shape[-1] // scales.shape[-1])
        kind = schema.QuantizationDetails.BlockwiseQuantization
        return self.file.out.table(None, None, None, None, kind, details)

    def operator(self, operator: Operator) -> Place:
        file, stem = self.file, operator.sources[0] if operator.sources else operator.name
        indices = [self.index(t, f"{stem}_in{i}") for i, t in enumerate(operator.inputs)]
        count = sum(tensor.op != "intermediate" for tensor in operator.inputs)
        return file.out.table(
            file.codes.setdefault((operator.name, operator.version), len(file.codes)),
            file.out.integers(indices[:count]),
            file.out.integers([self.index(tensor, stem) for tensor in operator.outputs]),
            *file.options(operator),
            *[None] * 3,
            file.out.integers(indices[count:]) if indices[count:] else None,
        )


def _packed(values: Array) -> Array:
    """Two 4-bit values in each byte, the first in the low half."""
    halves = values.astype(np.uint8).ravel() & 0x0F
    packed = halves[::2].copy()
    packed[: halves.size // 2] |= halves[1::2] << 4
    return packed


def _entry_point(file: _File, model: FileModel, number: int, name: str) -> tuple[Place, Place]:
    """The model's subgraph and its signature."""
    # A state may have one name on both sides of the signature, but each tensor has its own.
    names = {x: name + "_out" * (name in model.inputs) for name, x in model.outputs.items()}
    out, graph = file.out, _Subgraph(file, names | {x: name for name, x in model.inputs.items()})
    sides = [
        {name: graph.index(tensor) for name, tensor in side.items()}
        for side in (model.inputs, model.outputs)
    ]
    operators = out.tables([graph.operator(operator) for operator in model.operators])
    indices = [out.integers(list(side.values())) for side in sides]
    maps = [
        out.tables([out.table(out.text(public_name(aliases, n)), i) for n, i in side.items()])
        for side, aliases in zip(
            sides, (model.signature.inputs, model.signature.outputs), strict=True
        )
    ]
    return (
        out.table(out.tables(graph.tensors), *indices, operators, out.text(name)),
        out.table(*maps, out.text(model.signature.key), None, number),
    )


def write(*models: FileModel) -> bytes:
    """One subgraph and signature for each model. The metadata is the first one's."""
    file = _File()
    out, names = file.out, [each.signature.key for each in models] if models[1:] else ["main"]
    graphs, signatures = zip(
        *(_entry_point(file, model, n, names[n]) for n, model in enumerate(models)), strict=True
    )
    major, minor = oldest_runtime([op for model in models for op in model.operators])
    entries = {"min_runtime_version": f"{major}.{minor}.0".encode().ljust(16, b"\0")}
    metadata = [
        out.table(out.text(name), file.buffer(np.frombuffer(data, np.uint8)))
        for name, data in (entries | models[0].metadata).items()
    ]
    codes = [
        out.table(min(code, 127), None, version, code)
        for name, version in file.codes
        for code in [getattr(schema.BuiltinOperator, name)]
    ]
    root = out.table(
        3,
        out.tables(codes),
        out.tables(graphs),
        out.text("npubridge"),
        out.tables(file.buffers),
        None,
        out.tables(metadata),
        out.tables(signatures),
    )
    return out.finished(root, b"TFL3")
