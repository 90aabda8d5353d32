"""Writing a model as a .tflite flatbuffer."""

import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from npubridge import limits
from npubridge.errors import ConversionError
from npubridge.ir.tensor import Array, Tensor, constant
from npubridge.tflite.model import FileModel, Operator, public_name
from npubridge.tflite.versions import oldest_runtime

_ALIGNMENT = 16
_SHARED_BYTES = 64  # small equal constants, such as shapes, are stored once
# Operands that a kernel writes to. They hold zeros only so that they count as constants.
_WITHOUT_DATA = ("variable", "intermediate")
# `edgetpu_compiler -i` reads a list of names, and splits it at these.
_SEPARATORS = str.maketrans(":,", "__")


class _AlignedBuffer:
    """A Buffer table. The generated one ignores the alignment that the schema asks for."""

    def __init__(self, data: Array | None = None) -> None:
        self.data = data

    def Pack(self, builder: Any) -> int:
        vector = None
        if self.data is not None and self.data.size:
            builder.StartVector(1, self.data.nbytes, _ALIGNMENT)
            builder.head -= self.data.nbytes
            place = np.frombuffer(builder.Bytes, self.data.dtype, self.data.size, builder.head)
            place.reshape(self.data.shape)[...] = self.data
            del place
            vector = builder.EndVector()
        schema.BufferStart(builder)
        if vector is not None:
            schema.BufferAddData(builder, vector)
        return int(schema.BufferEnd(builder))


class _Tables:
    """The file's tensors, buffers and operator codes, each stored once."""

    def __init__(self, names: Mapping[Tensor, str]) -> None:
        self.names, self.taken = names, set(names.values())
        self.tensors: list[Any] = []
        self.buffers = [_AlignedBuffer()]
        self.indices: dict[Hashable, int] = {}
        self.codes: dict[tuple[str, int], int] = {}

    def buffer(self, data: Array) -> int:
        """Equal weights, as the steps of an unrolled loop have, share one buffer."""
        key = buffer_key(data)
        if key not in self.indices:
            self.indices[key] = len(self.buffers)
            self.buffers.append(_AlignedBuffer(data))
        return self.indices[key]

    def index(self, tensor: Tensor, hint: str = "") -> int:
        if tensor.op == "omitted":
            return -1
        key: Hashable = tensor
        data = None if tensor.op in _WITHOUT_DATA else tensor.data
        if data is not None and data.nbytes <= _SHARED_BYTES and tensor.channel_scales is None:
            key = tensor.shape, tensor.dtype, tensor.quant, data.tobytes()
        if key not in self.indices:
            table = self._table(tensor, hint)  # which may add a tensor of scales first
            self.indices[key] = len(self.tensors)
            self.tensors.append(table)
        return self.indices[key]

    def _table(self, tensor: Tensor, hint: str) -> Any:
        table = schema.TensorT()
        table.shape, table.type = (
            list(tensor.shape),
            getattr(schema.TensorType, tensor.dtype.upper()),
        )
        table.hasRank = True
        table.name = self.names.get(tensor, hint.translate(_SEPARATORS))
        while tensor not in self.names and table.name in self.taken:
            table.name = f"{table.name}_{len(self.tensors)}"
        self.taken.add(table.name)
        table.isVariable = tensor.op == "variable"
        if tensor.data is not None and tensor.op not in _WITHOUT_DATA:
            is_packed = tensor.dtype == "int4"
            table.buffer = self.buffer(_packed(tensor.data) if is_packed else tensor.data)
        scales = tensor.channel_scales
        if scales is not None and scales.ndim == 2:
            table.quantization = self._blockwise(tensor, scales, table.name)
        elif tensor.quant is not None:
            table.quantization = params = schema.QuantizationParametersT()
            params.scale = np.asarray(
                [tensor.quant.scale] if scales is None else scales, np.float32
            )
            params.zeroPoint = np.full(len(params.scale), tensor.quant.zero, np.int64)
            params.quantizedDimension = 0 if scales is None else tensor.attrs.get("channel_axis", 0)
        return table

    def _blockwise(self, weight: Tensor, scales: Array, name: str) -> Any:
        """One scale for each block of a row. They are a float16 tensor that no operator reads."""
        details = _filled(
            schema.BlockwiseQuantizationT,
            scales=self.index(constant(scales.astype(np.float16)), f"{name}_scales"),
            zeroPoints=-1,
            blockSize=weight.shape[-1] // scales.shape[-1],
        )
        kind = schema.QuantizationDetails.BlockwiseQuantization
        return _filled(schema.QuantizationParametersT, detailsType=kind, details=details)

    def operator(self, operator: Operator) -> Any:
        table, stem = schema.OperatorT(), operator.sources[0] if operator.sources else operator.name
        table.opcodeIndex = self.codes.setdefault(
            (operator.name, operator.version), len(self.codes)
        )
        indices = [self.index(t, f"{stem}_in{i}") for i, t in enumerate(operator.inputs)]
        count = sum(tensor.op != "intermediate" for tensor in operator.inputs)
        table.inputs, table.intermediates = indices[:count], indices[count:] or None
        table.outputs = [self.index(tensor, stem) for tensor in operator.outputs]
        if operator.options_table:
            table.builtinOptionsType = getattr(schema.BuiltinOptions, operator.options_table)
            table.builtinOptions = getattr(schema, f"{operator.options_table}T")()
            for key, value in operator.options.items():
                assert hasattr(table.builtinOptions, key), key
                setattr(table.builtinOptions, key, value)
        return table


def buffer_key(data: Array) -> Hashable:
    """Equal for arrays that the file holds once."""
    return data.shape, data.dtype.str, hashlib.sha256(data.ravel().data).digest()


def _packed(values: Array) -> Array:
    """Two 4-bit values in each byte, the first in the low half."""
    halves = values.astype(np.uint8).ravel() & 0x0F
    packed = halves[::2].copy()
    packed[: halves.size // 2] |= halves[1::2] << 4
    return packed


def _filled(kind: Any, **fields: object) -> Any:
    table = kind()
    vars(table).update(fields)
    return table


def write(model: FileModel) -> bytes:
    ports = [*model.inputs.items(), *model.outputs.items()]
    tables = _Tables({tensor: name for name, tensor in ports})
    inputs, outputs = (
        {name: tables.index(tensor) for name, tensor in side.items()}
        for side in (model.inputs, model.outputs)
    )
    graph = _filled(
        schema.SubGraphT,
        name="main",
        operators=[tables.operator(operator) for operator in model.operators],
        tensors=tables.tensors,
        inputs=list(inputs.values()),
        outputs=list(outputs.values()),
    )
    signature = _filled(schema.SignatureDefT, signatureKey=model.signature.key)
    signature.inputs, signature.outputs = (
        [
            _filled(schema.TensorMapT, name=public_name(aliases, name), tensorIndex=index)
            for name, index in side.items()
        ]
        for side, aliases in ((inputs, model.signature.inputs), (outputs, model.signature.outputs))
    )
    major, minor = oldest_runtime(model.operators)
    metadata = {"min_runtime_version": f"{major}.{minor}.0".encode().ljust(16, b"\0")}
    root = _filled(
        schema.ModelT,
        version=3,
        description="npubridge",
        subgraphs=[graph],
        signatureDefs=[signature],
        operatorCodes=[_operator_code(*code) for code in tables.codes],
        metadata=[
            _filled(
                schema.MetadataT, name=name, buffer=tables.buffer(np.frombuffer(data, np.uint8))
            )
            for name, data in (metadata | model.metadata).items()
        ],
        buffers=tables.buffers,
    )
    payload = sum(buffer.data.nbytes for buffer in tables.buffers if buffer.data is not None)
    scales = sum(12 * np.size(t.quantization.scale) for t in tables.tensors if t.quantization)
    size = payload + scales + 400 * len(tables.tensors) + 4096
    if size > limits.MAX_FILE_BYTES:
        raise ConversionError(
            f"the model needs {size:,} bytes, and a flatbuffer holds 2 GB. "
            "Convert it in parts, with `inputs` and `outputs`."
        )
    builder = flatbuffers.Builder(size)
    builder.Finish(root.Pack(builder), b"TFL3")
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


def _operator_code(name: str, version: int) -> Any:
    code = getattr(schema.BuiltinOperator, name)
    fields = {"builtinCode": code, "deprecatedBuiltinCode": min(code, 127), "version": version}
    return _filled(schema.OperatorCodeT, **fields)
