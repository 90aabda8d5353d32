"""Reading a .tflite file as a source graph.

Tensors keep their names. A quantized tensor becomes a real one with the source's scale, a complex
one becomes two real ones, and a variable becomes an input and an output.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from npubridge import limits
from npubridge.errors import ConversionError
from npubridge.files import read_file
from npubridge.frontend.graph import Graph, Node, Reference
from npubridge.frontend.readers import tflite_tensors as tensors
from npubridge.frontend.readers.tflite_dilation import with_dilations
from npubridge.frontend.readers.tflite_operators import op_type, operands_and_attributes
from npubridge.ir.shuffle import TO_NCHW, TO_NHWC
from npubridge.ir.tensor import QUANTIZED, Array, Tensor
from npubridge.tflite.model import FileModel, Operator, Signature
from npubridge.tflite.model_metadata import NAME, ModelMetadata, Table, read_metadata
from npubridge.tflite.reader import ReadFile, damaged, own_facts, read, require_uncompiled

# Their kernels pass on the stored integers, whatever scale the result claims.
_IGNORING_SCALES = """
    AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE EXPAND_DIMS GATHER GATHER_ND
    MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD PACK PAD PADV2 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SELECT_V2 SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT
    SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK
"""
# What may lie between a port and the TRANSPOSE that shows it to be channels-first.
_AT_PORTS = ("QUANTIZE", "DEQUANTIZE", "CAST", "ADD", "SUB", "MUL", "DIV", "PAD", "LOGISTIC")

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # the mean and the std


class TFLiteGraph(Graph):
    """A source graph, with what else the file says that a conversion should keep."""

    def __init__(self) -> None:
        super().__init__("tflite", 0)
        self.signature = Signature()
        self.stored_types: dict[str, str] = {}  # of the quantized inputs and outputs
        self.channels_first: set[str] = set()  # the ports that are not NHWC already
        self.notes: list[str] = []
        self.entries: dict[str, bytes] = {}  # the file's named metadata, of any kind
        self.metadata = ModelMetadata()
        # The file's own inputs and outputs, in its order.
        self.stored_inputs: dict[str, Tensor] = {}
        self.stored_outputs: dict[str, Tensor] = {}
        # For an image input: the mean and std that make its real values from pixels.
        self.normalisations: dict[str, Normalisation] = {}
        # For an input of npubridge's own that takes raw pixels: what the file then does to them.
        self.inner_normalisations: dict[str, Normalisation] = {}


def is_tflite(path: Path) -> bool:
    return path.suffix.lower() in (".tflite", ".lite")


def tflite_signatures(path: Path) -> list[str]:
    return list(read(read_file(path), str(path)).signatures)


def read_tflite(path: Path, signature: str | None = None) -> TFLiteGraph:
    """The entry point with that key, or the main graph."""
    content = read_file(path)
    file, graph = read(content, str(path)), TFLiteGraph()
    if signature is not None and signature not in file.signatures:
        raise ConversionError(
            f"{path} has no signature {signature!r}. Choose from {list(file.signatures)}."
        )
    model = file.model if signature is None else file.signatures[signature]
    require_uncompiled(model, str(path))
    # Tensors may share one buffer, so their total is not bounded by the file's size.
    budget = _Budget(limits.MAX_NODES, limits.MAX_FOLDED_TOTAL + 2 * len(content))
    reader = _SubgraphReader(file, model, graph, budget, (0 if model is file.model else -1,))
    try:
        reader.read()
        graph.channels_first = {reader.names[tensor] for tensor in _channels_first(model)}
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        raise damaged(str(path), f"an operator does not fit its operands ({error!r})") from error
    ports = [*model.inputs.values(), *model.outputs.values(), *reader.state_tensors]
    graph.stored_types = {reader.names[t]: t.dtype for t in ports if tensors.is_quantized(t)}
    graph.stored_inputs, graph.stored_outputs = (
        {reader.names[tensor]: tensor for tensor in side.values()}
        for side in (model.inputs, model.outputs)
    )
    graph.entries = model.metadata
    try:
        graph.metadata = read_metadata(model.metadata.get(NAME), content)
    except ValueError as error:
        graph.notes.append(f"The source's metadata is left out, since it is damaged: {error}.")
    if graph.metadata.model and model is not file.model:  # It describes the main graph's tensors.
        graph.metadata = replace(graph.metadata, model={**graph.metadata.model, "subgraphs": []})
    inputs, outputs = (
        {alias: reader.names[tensor] for alias, tensor in side.items()}
        for side in (model.inputs, model.outputs)
    )
    if model is not file.model or file.signature_key is not None:
        graph.signature = Signature(model.signature.key, inputs, outputs)
    if graph.state:
        others = [name for name, value in graph.first_state.items() if value.any()]
        start = f"the source's values, which for {others} are not zero" if others else "zero"
        if graph.stored_types.keys() & graph.state.keys():
            start += " (in an integer tensor, the zero point)"
        graph.notes.append(
            f"The source keeps state in variables. They are now the inputs {list(graph.state)}: "
            f"start them at {start}, and feed them from the outputs {list(graph.state.values())}."
        )
    graph.normalisations = _normalisations(graph)
    try:
        _add_own_facts(graph, own_facts(model, str(path)), inputs, outputs)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        graph.notes.append(
            f"The source's npubridge metadata is left out, since it is unreadable: {error}"
        )
    if file.other_signatures and signature is None:
        graph.notes.append(
            f"Only the source's main graph is converted, and not its signatures "
            f"{list(file.other_signatures)}."
        )
    return graph


def _normalisations(graph: TFLiteGraph) -> dict[str, Normalisation]:
    """As the standard metadata gives them."""
    described: Table = next(iter((graph.metadata.model or {}).get("subgraphs", ())), {})
    found = {}
    for name, entry in zip(graph.stored_inputs, described.get("inputs", ()), strict=False):
        for kind, given in (unit.get("options", ("", {})) for unit in entry.get("units", ())):
            mean, std = (tuple(map(float, given.get(key, ()))) for key in ("mean", "std"))
            is_sound = len(mean) == len(std) > 0 and np.isfinite([mean, std]).all() and min(std) > 0
            if kind == "Normalization" and is_sound:
                found[name] = mean, std
    return found


def _add_own_facts(
    graph: TFLiteGraph,
    facts: Mapping[str, Any],
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
) -> None:
    """The state pairs and the normalisation of a file that npubridge wrote."""
    for entry in facts.get("inputs", ()):
        name = inputs[entry["name"]]
        if entry.get("state"):
            graph.state[name] = outputs[entry["state"]]
        if entry.get("mean"):
            mean, std = (tuple(map(float, entry[key])) for key in ("mean", "std"))
            graph.inner_normalisations[name] = mean, std
            graph.normalisations[name] = (float(entry["pixel_offset"]),), (1.0,)
            graph.notes.append(
                f"Input {name!r} still takes raw pixels, which the file normalises with mean "
                f"{list(mean)} and std {list(std)}."
            )


@dataclass
class _Budget:
    nodes: int
    elements: int

    def spend(self, nodes: int = 0, elements: int = 0) -> None:
        self.nodes -= nodes
        self.elements -= elements
        if self.nodes < 0 or self.elements < 0:
            limit = f"{limits.MAX_NODES:,} nodes" if self.nodes < 0 else "its weights' size"
            raise ConversionError(f"the model passes the limit of {limit}. Export it in parts.")


class _SubgraphReader:
    def __init__(
        self, file: ReadFile, model: FileModel, graph: Graph, budget: _Budget, path: tuple[int, ...]
    ) -> None:
        """`path` holds the indices of the subgraphs that lead to this one."""
        self.file, self.model, self.graph, self.budget, self.path = file, model, graph, budget, path
        self.names: dict[Tensor, str] = {}
        self.taken: set[str] = set()
        self.state_tensors: list[Tensor] = []
        # For each variable, by its handle's key or by its tensor: its first and its latest value.
        self.first: dict[object, Tensor] = {}
        self.latest: dict[object, Tensor] = {}
        self.handles: dict[Tensor, tuple[bytes, bytes]] = {}
        self.initial: dict[object, Tensor] = {}  # what the file assigns before its first run
        self.starts: dict[object, Array] = {}

    @cached_property
    def shared(self) -> set[object]:
        """The variables that several signatures use, and that one of them assigns."""
        models = self.file.signatures.values()
        users = Counter(
            key
            for model in models
            for key in {_variable_key(op) for op in model.operators if op.name == "VAR_HANDLE"}
        )
        return {key for model in models for key in _initial_values(model) if users[key] > 1}

    def read(self) -> None:
        model, graph = self.model, self.graph
        self.budget.spend(nodes=len(model.operators) + 1)
        for tensor in (*model.inputs.values(), *model.outputs.values()):
            self._name(tensor)
        for tensor in dict.fromkeys(model.inputs.values()):
            self._input(tensor)
        is_main = len(self.path) == 1
        for op in with_dilations(model):
            if not (is_main and self._access_variable(op)):
                self._operator(op)
        graph.output(*map(self._read, model.outputs.values()))
        for key, first in self.first.items():
            graph.state[name := self.names[first]] = self._read(self.latest[key])
            self.budget.spend(elements=first.size)
            zeros = np.zeros(first.shape, tensors.numpy_type(first))
            graph.first_state[name] = self.starts.get(key, zeros)
            self.state_tensors += [first, self.latest[key]]
        graph.output(*graph.state.values())

    # Tensors

    def _name(self, tensor: Tensor) -> str:
        if tensor not in self.names:
            self.names[tensor] = self._unique(tensor.label or "tensor")
        return self.names[tensor]

    def _unique(self, name: str) -> str:
        while name in self.taken:
            name = f"{name}_{len(self.taken)}"
        self.taken.add(name)
        return name

    def _define(self, tensor: Tensor) -> str:
        if scale := tensors.source_scale(tensor):
            self.graph.scales[self._name(tensor)] = scale
        return self._name(tensor)

    def _input(self, tensor: Tensor) -> None:
        """An axis that may be resized is open if the file holds only the placeholder 1 for it."""
        open_axes = tensor.attrs["open_axes"]
        shape = [None if n == 1 and axis in open_axes else n for axis, n in enumerate(tensor.shape)]
        self.graph.input(self._define(tensor), shape, tensors.numpy_type(tensor))

    def _constant(self, name: str, values: Array) -> str:
        self.budget.spend(elements=values.size)
        return self.graph.constant(name, values)

    def _read(self, tensor: Tensor) -> str:
        """The name to read a tensor by; "" if it is omitted, or is a custom op's scratch memory."""
        if tensor.op == "omitted":
            return ""
        name = self._name(tensor)
        if name in self.graph.defined:
            return name
        if not tensor.is_constant:
            return ""
        values = tensors.real_values(tensor)
        if tensor.dtype == "complex64":
            self._constant(self._imaginary(tensor), values.imag)
        return self._constant(self._define(tensor), values.real)

    def _imaginary(self, tensor: Tensor) -> str:
        return f"{self._name(tensor)}/imaginary"

    # Operators

    def _operator(self, op: Operator) -> None:
        (operands, found), results = operands_and_attributes(op), list(op.outputs)
        if op.name in _IGNORING_SCALES.split():
            operands = [self._reinterpreted(tensor, op.output) for tensor in operands]
        for index, tensor in enumerate(operands):
            if tensor.attrs.get("is_variable"):
                operands[index] = self._variable(tensor, tensor, tensor.label or "state")
                results.append(self._next_value(tensor))
        for key in [key for key in found if key.endswith("_subgraph_index")]:
            found[key.removesuffix("_index")] = self._nested(found.pop(key))
        body = None
        if op.name == "STABLEHLO_COMPOSITE":
            body, found = found["decomposition_subgraph"], {}
        inputs: list[Reference] = [
            (self._read(t), self._imaginary(t)) if t.dtype == "complex64" else self._read(t)
            for t in operands
        ]
        outputs = [*map(self._define, results)]
        outputs += [self._imaginary(tensor) for tensor in results if tensor.dtype == "complex64"]
        domain = "complex" if any(isinstance(each, tuple) for each in inputs) else ""
        self.graph.add(
            Node(
                op_type(op),
                tuple(inputs),
                tuple(outputs),
                found,
                domain=domain,
                opset=op.version,
                body=body,
            )
        )

    def _nested(self, index: int) -> Graph:
        if index in self.path or len(self.path) > limits.MAX_NESTING:
            raise ConversionError(
                f"the model's subgraphs call themselves, or nest more than {limits.MAX_NESTING} "
                "deep. Export it with simpler control flow."
            )
        graph, model = Graph("tflite", 0), self.file.subgraph(index)
        _SubgraphReader(self.file, model, graph, self.budget, (*self.path, index)).read()
        return graph

    def _reinterpreted(self, tensor: Tensor, like: Tensor) -> Tensor:
        """The same stored integers under another tensor's scale, if that is a different one."""
        if tensor.dtype != like.dtype or like.dtype not in QUANTIZED or tensor.quant == like.quant:
            return tensor
        if tensor.channel_scales is not None or like.channel_scales is not None:
            return tensor
        result = _renamed(like, f"{tensor.label}_cast")
        self._operator(Operator("CAST", 1, [tensor], [result]))
        return result

    # Variables

    def _variable(self, key: object, like: Tensor, name: str) -> Tensor:
        """A variable's present value. The first use of one makes it an input."""
        if key not in self.latest:
            self.first[key] = self.latest[key] = _renamed(like, name)
            self._input(self.first[key])
        return self.latest[key]

    def _next_value(self, key: object) -> Tensor:
        self.latest[key] = _renamed(self.first[key], f"{self.names[self.first[key]]}_next")
        return self.latest[key]

    def _access_variable(self, op: Operator) -> bool:
        """Follow an operator on resource variables, if it is one."""
        if op.name == "CALL_ONCE":
            self.initial |= _initial_values(self.file.subgraph(op.options["initSubgraphIndex"]))
        elif op.name == "VAR_HANDLE":
            self.handles[op.output] = _variable_key(op)
        elif op.name == "READ_VARIABLE" and (key := self.handles.get(op.inputs[0])):
            self._copy(self._resource(key, op.output), op.output)
        elif op.name == "ASSIGN_VARIABLE" and (key := self.handles.get(op.inputs[0])):
            if key in self.shared:  # Another signature may read what this one only writes.
                self._resource(key, op.inputs[1])
            if key in self.first:
                self._copy(op.inputs[1], self._next_value(key))
            else:
                self.latest[key] = op.inputs[1]
        else:
            return False
        return True

    def _resource(self, key: tuple[bytes, bytes], like: Tensor) -> Tensor:
        name, initial = key[1].decode(errors="replace") or "state", self.initial.get(key)
        if key not in self.latest and initial is not None:
            if not initial.is_constant:
                raise ConversionError(
                    f"the variable {name!r} starts from a computed value. Export the model with "
                    "constant initial values."
                )
            if key not in self.shared and key not in _initial_values(self.model):
                return initial  # It is never assigned, so it is a weight.
            # The variable holds the stored values, whatever scale they were given with.
            self.starts[key] = tensors.real_values(replace(like, data=initial.value))
        return self._variable(key, like, name)

    def _copy(self, value: Tensor, result: Tensor) -> None:
        self._operator(Operator("CAST", 1, [value], [result]))


def _renamed(like: Tensor, name: str) -> Tensor:
    """A new run-time tensor with another's shape, type and scale."""
    attrs = {**like.attrs, "name": name, "is_variable": False, "open_axes": []}
    return replace(like, op="value", data=None, attrs=attrs)


def _variable_key(handle: Operator) -> tuple[bytes, bytes]:
    return handle.options["container"] or b"", handle.options["sharedName"] or b""


def _initial_values(model: FileModel) -> dict[Any, Tensor]:
    """What a subgraph assigns to each resource variable."""
    keys = {op.output: _variable_key(op) for op in model.operators if op.name == "VAR_HANDLE"}
    assignments = (op.inputs for op in model.operators if op.name == "ASSIGN_VARIABLE")
    return {keys[handle]: value for handle, value in assignments}


def _channels_first(model: FileModel) -> list[Tensor]:
    """The ports that the file itself transposes to or from NHWC, as PyTorch's exporter does."""
    readers, makers = model.readers(), defaultdict(list)
    for op in model.operators:
        makers[op.output].append(op)

    def meets_transpose(tensor: Tensor, forward: bool) -> bool:
        ops = (readers if forward else makers)[tensor]
        while len(ops) == 1 and ops[0].name in _AT_PORTS and len(ops[0].operands) == 1:
            ops = readers[ops[0].output] if forward else makers[ops[0].operands[0]]
        wanted = TO_NHWC if forward else TO_NCHW
        orders = (op.inputs[1].data for op in ops if op.name == "TRANSPOSE")
        return any(order is not None and tuple(order) == wanted for order in orders)

    sides = ((model.inputs, True), (model.outputs, False))
    return [t for side, forward in sides for t in side.values() if meets_transpose(t, forward)]
