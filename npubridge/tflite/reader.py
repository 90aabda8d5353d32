"""Reading any converter's .tflite file."""

import json
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from npubridge.errors import ConversionError
from npubridge.ir.tensor import Array, Quant, Tensor
from npubridge.tflite.model import FileModel, Operator, Signature, omitted

_COMPILED = ("CUSTOM 'ethos-u'", "CUSTOM 'edgetpu-custom-op'")
_OWN_VERSIONS = (1, 2)  # of the entry "npubridge"; 2 is for several signatures
_MAX_RANK = 32  # numpy's
_OPS, _TYPES, _OPTIONS = (
    {code: name for name, code in vars(enum).items() if not name.startswith("_")}
    for enum in (schema.BuiltinOperator, schema.TensorType, schema.BuiltinOptions)
)
_BITS = {np.dtype(code).name: 8 * np.dtype(code).itemsize for code in "?bBhHiIqQefd"} | {"int4": 4}


@dataclass(frozen=True)
class ReadFile:
    """The main subgraph, whose ports have the names of its signature if there is one.

    Each op has its result's name as its source. Each tensor has its `name` in `attrs`, and where
    they apply its `open_axes`, `is_variable`, `sparsity`, `zero_points` and `channel_axis`.
    """

    model: FileModel
    other_subgraphs: int  # those that are no entry point, such as the body of a loop
    # Every entry point by its key, in the file's order, and with the file's metadata. In a
    # file without signatures, that is the main subgraph.
    signatures: dict[str, FileModel]
    signature_key: str | None
    other_signatures: tuple[str, ...]
    subgraph: Callable[[int], FileModel]  # reads any subgraph, by its index


def read(content: bytes, label: str) -> ReadFile:
    if content[4:8] != b"TFL3":
        raise ConversionError(
            f"{label} is not a .tflite file. For an ONNX or Paddle model, use `npubridge check`."
        )
    with _refusing_damage(label):
        _check_counts(schema.Model.GetRootAs(content), len(content))
        root = schema.ModelT.InitFromPackedBuf(content, 0)
        if not root.subgraphs:
            raise ValueError("it has no graph")
        buffers = [_buffer(table, content) for table in root.buffers or [schema.BufferT()]]
        signatures = root.signatureDefs or ()
        main = next((each for each in signatures if each.subgraphIndex == 0), None)
        model = _subgraph(root, 0, buffers, main)
        for entry in root.metadata or ():
            model.metadata[_text(entry.name)] = _at(buffers, entry.buffer).tobytes()
        entry_points = [
            model if each is main else _subgraph(root, each.subgraphIndex, buffers, each)
            for each in signatures
        ]
        for each in entry_points:
            each.metadata = model.metadata

    def subgraph(index: int) -> FileModel:
        with _refusing_damage(label):
            return _subgraph(root, index, buffers, None)

    return ReadFile(
        model,
        len(root.subgraphs) - len({each.subgraphIndex for each in signatures} or {0}),
        {each.signature.key: each for each in entry_points or [model]},
        main and _text(main.signatureKey),
        tuple(_text(each.signatureKey) for each in signatures if each is not main),
        subgraph,
    )


def own_facts(model: FileModel, label: str) -> dict[str, Any]:
    """What npubridge wrote into a file about one of its entry points; empty for other files.

    In every version of the format, the keys are those of a file with one signature.
    """
    if "npubridge" not in model.metadata:
        return {}
    try:
        facts: dict[str, Any] = json.loads(model.metadata["npubridge"])
        if facts["version"] not in _OWN_VERSIONS:
            raise ConversionError(f"{label} is from a newer npubridge. Upgrade to read it.")
        if facts["version"] > 1:
            # Another tool may have added or renamed a signature.
            facts |= facts.pop("signatures").get(model.signature.key, {})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(label, f"its npubridge metadata is unreadable ({error!r})") from error
    return facts


def require_uncompiled(model: FileModel, label: str) -> None:
    if any(op.name in _COMPILED for op in model.operators):
        raise ConversionError(
            f"{label} is compiled already, so its ops cannot be read. Give the file that the "
            "vendor's compiler was given."
        )


def damaged(label: str, cause: str) -> ConversionError:
    return ConversionError(f"{label} is damaged or cut short: {cause}. Convert or copy it again.")


@contextmanager
def _refusing_damage(label: str) -> Iterator[None]:
    try:
        yield
    # The generated reader checks nothing, and fails in all these ways.
    except (struct.error, ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(label, str(error)) from error


def _check_counts(root: Any, size: int) -> None:
    """Entries may share one table, so a small file could otherwise unpack to any size."""
    graphs = map(root.Subgraphs, range(root.SubgraphsLength()))
    counts = [graph.TensorsLength() + graph.OperatorsLength() for graph in graphs]
    signatures = map(root.SignatureDefs, range(root.SignatureDefsLength()))
    entered = sum(_at(counts, each.SubgraphIndex()) for each in signatures if counts)
    if 8 * max(sum(counts), entered) > size:
        raise ValueError("it lists more tensors and operators than it has room for")


def _subgraph(root: Any, index: int, buffers: list[Array], signature: Any) -> FileModel:
    graph = _at(root.subgraphs, index)
    tensors = [_tensor(table, buffers) for table in graph.tensors or ()]
    for tensor, table in zip(tensors, graph.tensors or (), strict=True):
        _add_block_scales(tensor, table.quantization, tensors)
    inputs = _ports(graph.inputs, signature and signature.inputs, tensors)
    outputs = _ports(graph.outputs, signature and signature.outputs, tensors)
    operators = [_operator(table, root.operatorCodes, tensors) for table in graph.operators or ()]
    states = [tensor for tensor in tensors if tensor.attrs["is_variable"]]
    _check_order(operators, {*inputs.values(), *states}, list(outputs.values()))
    known_as = Signature(_text(signature.signatureKey)) if signature else Signature()
    return FileModel(inputs, outputs, operators, signature=known_as)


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
    attrs = {
        "name": name,
        "open_axes": [axis for axis, n in enumerate(_list(table.shapeSignature)) if n == -1],
        "is_variable": table.isVariable,
        "sparsity": table.sparsity,
    }
    tensor = Tensor("value", shape, _TYPES[table.type].lower(), attrs=attrs)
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
        attrs["zero_points"] = zeros = _list(table.quantization.zeroPoint) or [0]
        attrs["channel_axis"] = table.quantization.quantizedDimension
        tensor.quant = Quant(tensor.dtype, max(scales), zeros[0])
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
    if params.details.zeroPoints > 0:  # Some writers leave the schema's default, 0, for none.
        weight.attrs["zero_points"] = _at(tensors, params.details.zeroPoints).data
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
    inputs = [omitted() if i == -1 else _at(tensors, i) for i in _list(table.inputs)]
    outputs = [_at(tensors, index) for index in _list(table.outputs)]
    outputs = outputs or [Tensor("value", (0,), "resource", attrs={"name": name})]
    if name in ("CAST", "DEQUANTIZE", "QUANTIZE") and not inputs:
        raise ValueError(f"a {name} has no operand")
    # Constraints ask for these two producers by their names in the IR.
    if name == "DEQUANTIZE" and inputs[0].is_constant:
        outputs[0].op = "requantize"
    elif name in ("PAD", "PADV2"):
        outputs[0].op = "pad"
    options = dict(_options(table.builtinOptions or table.builtinOptions2))
    if table.customOptions is not None:
        options["customOptions"] = np.asarray(table.customOptions, np.uint8).tobytes()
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
        if known.intersection(op.outputs) and not op.name.startswith("CUSTOM"):
            raise ValueError(f"a {op.name} overwrites a tensor that is in use")
        known.update(op.outputs)
    require(outputs)
