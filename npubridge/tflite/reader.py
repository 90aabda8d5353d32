"""Reading the main subgraph of any converter's .tflite file."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from npubridge.errors import ConversionError
from npubridge.ir.tensor import Array, Quant, Tensor, integers
from npubridge.tflite.model import FileModel, Operator

_MAX_RANK = 32  # numpy's
_OPS, _TYPES, _OPTIONS = (
    {code: name for name, code in vars(enum).items() if not name.startswith("_")}
    for enum in (schema.BuiltinOperator, schema.TensorType, schema.BuiltinOptions)
)
_BITS = {np.dtype(code).name: 8 * np.dtype(code).itemsize for code in "?bBhHiIqQefd"} | {"int4": 4}


@dataclass(frozen=True)
class ReadFile:
    """Each tensor has its name in `attrs`, and each op has its result's as its source."""

    model: FileModel
    other_subgraphs: int
    open_inputs: tuple[str, ...]  # those with an axis that may be resized


def read(content: bytes, label: str) -> ReadFile:
    if content[4:8] != b"TFL3":
        raise ConversionError(
            f"{label} is not a .tflite file. For an ONNX or Paddle model, use `npubridge check`."
        )
    try:
        return _read(schema.ModelT.InitFromPackedBuf(content, 0), content)
    # The generated reader checks nothing, and fails in all these ways.
    except (struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(label, str(error)) from error


def damaged(label: str, cause: str) -> ConversionError:
    return ConversionError(f"{label} is damaged or cut short: {cause}. Convert or copy it again.")


def _read(root: Any, content: bytes) -> ReadFile:
    if not root.subgraphs:
        raise ValueError("it has no graph")
    graph = root.subgraphs[0]
    buffers = [_buffer(table, content) for table in root.buffers or [schema.BufferT()]]
    tensors = [_tensor(table, buffers) for table in graph.tensors or ()]
    for tensor, table in zip(tensors, graph.tensors or (), strict=True):
        _add_block_scales(tensor, table.quantization, tensors)
    signature = next((s for s in root.signatureDefs or () if s.subgraphIndex == 0), None)
    inputs = _ports(graph.inputs, signature and signature.inputs, tensors)
    outputs = _ports(graph.outputs, signature and signature.outputs, tensors)
    operators = [_operator(table, root.operatorCodes, tensors) for table in graph.operators or ()]
    states = {t for t, table in zip(tensors, graph.tensors or (), strict=True) if table.isVariable}
    _check_order(operators, {*inputs.values(), *states}, list(outputs.values()))
    metadata = {
        _text(entry.name): _at(buffers, entry.buffer).tobytes() for entry in root.metadata or ()
    }
    open_inputs = tuple(
        name
        for name, index in zip(inputs, _list(graph.inputs), strict=True)
        if -1 in _list(graph.tensors[index].shapeSignature)
    )
    model = FileModel(inputs, outputs, operators, metadata)
    return ReadFile(model, len(root.subgraphs) - 1, open_inputs)


def _list(vector: Array | None) -> list[Any]:
    return [] if vector is None else list(vector.tolist())


def _text(name: bytes | str | None) -> str:
    return name.decode(errors="backslashreplace") if isinstance(name, bytes) else name or ""


def _at(items: list[Any], index: int) -> Any:
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to entry {index} of {len(items)}")
    return items[index]


def _buffer(table: Any, content: bytes) -> Array:
    if table.offset > 1:  # The data follows the flatbuffer.
        if table.offset + table.size > len(content):
            raise ValueError("some weights lie past its end")
        return np.frombuffer(content, np.uint8, table.size, table.offset)
    return np.empty(0, np.uint8) if table.data is None else np.asarray(table.data)


def _tensor(table: Any, buffers: list[Array]) -> Tensor:
    name, shape = _text(table.name), tuple(_list(table.shape))
    if len(shape) > _MAX_RANK or min(shape, default=0) < 0:
        raise ValueError(f"tensor {name!r} has an impossible shape")
    if table.type not in _TYPES:
        raise ValueError(f"tensor {name!r} has the unknown type {table.type}")
    tensor = Tensor("value", shape, _TYPES[table.type].lower(), attrs={"name": name})
    stored = _at(buffers, table.buffer)
    if stored.size or not tensor.size or getattr(table, "externalBuffer", 0):
        tensor.op, tensor.data = "constant", stored
        # Sparse and string constants stay as bytes.
        if stored.size and tensor.dtype in _BITS and table.sparsity is None:
            if stored.size != (tensor.size * _BITS[tensor.dtype] + 7) // 8:
                raise ValueError(f"the data of tensor {name!r} does not fit its shape")
            values = _unpacked(stored) if tensor.dtype == "int4" else stored.view(tensor.dtype)
            tensor.data = values[: tensor.size].reshape(shape)
    scales = _list(table.quantization and table.quantization.scale)
    if any(scales) and "int" in tensor.dtype:
        if not all(0 <= scale < math.inf for scale in scales):
            raise ValueError(f"tensor {name!r} has a scale that is negative or not finite")
        zero, *_ = _list(table.quantization.zeroPoint) or [0]
        tensor.quant = Quant(tensor.dtype, max(scales), zero)
        tensor.channel_scales = np.array(scales) if len(scales) > 1 else None
    return tensor


def _unpacked(packed: Array) -> Array:
    """The two signed 4-bit values of each byte, the low half first."""
    return np.stack([packed << 4, packed], axis=1).view(np.int8).ravel() >> 4


def _add_block_scales(weight: Tensor, params: Any, tensors: list[Tensor]) -> None:
    """Scales for blocks of each row become `channel_scales` of shape [rows, blocks]."""
    if not params or not isinstance(params.details, schema.BlockwiseQuantizationT):
        return
    scales, block = _at(tensors, params.details.scales), params.details.blockSize
    fits = block > 0 and weight.rank and weight.shape[-1] % block == 0
    if not fits or scales.data is None or not 0 < scales.size * block == weight.size:
        raise ValueError(f"the block scales of tensor {weight.label!r} do not fit its shape")
    weight.channel_scales = scales.data.astype(np.float32).reshape(-1, weight.shape[-1] // block)
    weight.quant = Quant(weight.dtype, float(weight.channel_scales.max()))


def _ports(indices: Array | None, aliases: Any, tensors: list[Tensor]) -> dict[str, Tensor]:
    names = {alias.tensorIndex: _text(alias.name) for alias in aliases or ()}
    ports: dict[str, Tensor] = {}
    for index in _list(indices):
        tensor = _at(tensors, index)
        name = names.get(index, tensor.attrs["name"])
        while name in ports:
            name = f"{name}:{len(ports)}"
        ports[name] = tensor
    return ports


def _operator(table: Any, codes: list[Any], tensors: list[Tensor]) -> Operator:
    code = _at(codes, table.opcodeIndex)
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    name = _OPS.get(number, f"BUILTIN {number}")
    if name == "CUSTOM":
        name = f"CUSTOM {_text(code.customCode)!r}"
    # An omitted operand keeps its place, and an op that only changes state gets an empty result.
    inputs = [integers([]) if i == -1 else _at(tensors, i) for i in _list(table.inputs)]
    outputs = [_at(tensors, index) for index in _list(table.outputs)]
    outputs = outputs or [Tensor("value", (0,), "resource", attrs={"name": name})]
    if name in ("CAST", "DEQUANTIZE", "QUANTIZE") and not inputs:
        raise ValueError(f"a {name} has no operand")
    # Constraints ask for these two producers by their names in the IR.
    if name == "DEQUANTIZE" and inputs[0].is_constant:
        outputs[0].op = "requantize"
    elif name in ("PAD", "PADV2"):
        outputs[0].op = "pad"
    options = dict(_options(table.builtinOptions))
    options_table = _OPTIONS.get(table.builtinOptionsType) if table.builtinOptions else None
    sources = (outputs[0].attrs["name"],)
    return Operator(name, code.version, inputs, outputs, options, options_table, sources)


def _options(table: Any) -> Iterator[tuple[str, Any]]:
    for key, value in vars(table).items() if table else ():
        yield key, value.tolist() if isinstance(value, np.ndarray) else value


def _check_order(operators: list[Operator], known: set[Tensor], outputs: list[Tensor]) -> None:
    def require(tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in known and not tensor.is_constant:
                raise ValueError(f"tensor {tensor.attrs['name']!r} is read before it is computed")

    for op in operators:
        if not op.name.startswith("CUSTOM"):  # which may take scratch memory as an operand
            require(op.operands)
        known.update(op.inputs)
        if known.intersection(op.outputs):
            raise ValueError(f"a {op.name} overwrites a tensor that is in use")
        known.update(op.outputs)
    require(outputs)
