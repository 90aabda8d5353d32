"""From an ONNX model to the source graph, which keeps no reference to it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
    helper,
)

from npubridge import limits
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Extent, Graph, Node
from npubridge.frontend.readers.onnx_tensors import TensorReader, element_type

# Before it, arithmetic broadcasts by rules of its own.
OLDEST_OPSET = 7
_CONSTANT_TYPES = {"value_float": "float32", "value_floats": "float32", "value_ints": "int64"}


def read_onnx(model: ModelProto, path: Path | None = None) -> Graph:
    """`path` is the model's file, beside which its external data lies."""
    if not model.HasField("graph"):
        raise ConversionError("the ONNX model holds no graph. Export the model again.")
    scope = _Scope(_opsets(model.opset_import))
    return _Reader(model, path).graph(model.graph, scope)


@dataclass(frozen=True)
class _Scope:
    """What the nodes of one graph or function body inherit."""

    opsets: Mapping[str, int]
    depth: int = 0
    # The attributes of the call, inside a function.
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def inner(self) -> "_Scope":
        if self.depth >= limits.MAX_NESTING:
            raise ConversionError(
                f"graphs and functions are nested more than {limits.MAX_NESTING} deep, or a "
                "function calls itself. Export the model with them flattened."
            )
        return replace(self, depth=self.depth + 1)


class _Reader:
    def __init__(self, model: ModelProto, path: Path | None) -> None:
        self._tensors = TensorReader(path)
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._node_count = 0
        # All calls of a function share its constants. Holding a proto keeps its id unique.
        self._arrays: dict[int, tuple[object, NDArray[Any]]] = {}

    def graph(self, proto: GraphProto, scope: _Scope) -> Graph:
        graph = Graph("onnx", scope.opsets.get("", 0))
        for dense in proto.initializer:
            graph.constant(_text(dense.name), self._tensors.read(dense))
        for sparse in proto.sparse_initializer:
            graph.constant(_text(sparse.values.name), self._tensors.read(sparse))
        for value in proto.input:
            # An input with an initializer is a weight that old exporters list twice.
            if _text(value.name) not in graph.constants:
                graph.input(_text(value.name), *_declaration(value))
        self._add_all(graph, proto.node, scope)
        graph.output(*(_text(value.name) for value in proto.output))
        return graph

    def _add_all(self, graph: Graph, protos: Sequence[NodeProto], scope: _Scope) -> None:
        self._node_count += len(protos)
        if self._node_count > limits.MAX_NODES:
            raise ConversionError(
                f"the model has more than {limits.MAX_NODES:,} nodes, the limit. "
                "Export it in parts."
            )
        for proto in protos:
            self._add(graph, proto, scope)

    def _add(self, graph: Graph, proto: NodeProto, scope: _Scope) -> None:
        name, op_type, domain = _text(proto.name), _text(proto.op_type), _domain(proto.domain)
        inputs, outputs = tuple(map(_text, proto.input)), tuple(map(_text, proto.output))
        try:
            attributes = self._attributes(proto.attribute, scope)
        except ConversionError as error:
            raise ConversionError(f"node {name or op_type!r}: {error}") from error
        if (domain, op_type, len(attributes), len(outputs)) == ("", "Constant", 1, 1):
            ((key, value),) = attributes.items()
            if isinstance(value, np.ndarray) or key.startswith(("value_int", "value_float")):
                graph.constant(outputs[0], _constant(key, value))
                return
        if not domain and "" not in scope.opsets:
            raise ConversionError(
                "the model does not say which ONNX opset it uses, so it may be cut short. "
                "Download or export it again."
            )
        function = self._functions.get((domain, proto.op_type, proto.overload))
        body = self._body(function, inputs, attributes, scope.inner()) if function else None
        opset = scope.opsets.get(domain, 0)
        graph.add(Node(op_type, inputs, outputs, attributes, name, domain, opset, body=body))

    def _body(
        self, proto: FunctionProto, inputs: tuple[str, ...], given: dict[str, Any], scope: _Scope
    ) -> Graph:
        """A function as one call sees it: with that call's attributes and omitted inputs."""
        arguments = {**self._attributes(proto.attribute_proto, scope), **given}
        scope = _Scope({**scope.opsets, **_opsets(proto.opset_import)}, scope.depth, arguments)
        graph = Graph("onnx", scope.opsets.get("", 0))
        for formal, actual in zip(proto.input, inputs, strict=False):
            if actual:
                graph.input(_text(formal), None)
        omitted = set(map(_text, proto.input)) - set(graph.inputs)
        self._add_all(graph, proto.node, scope)
        graph.output(*map(_text, proto.output))
        _omit(graph, omitted)
        return graph

    def _attributes(self, protos: Iterable[AttributeProto], scope: _Scope) -> dict[str, Any]:
        found = {}
        for proto in protos:
            if proto.ref_attr_name:
                if (source := _text(proto.ref_attr_name)) in scope.arguments:
                    found[_text(proto.name)] = scope.arguments[source]
            elif proto.type == AttributeProto.UNDEFINED:
                raise ConversionError(
                    f"attribute {proto.name!r} has no type. Export the model again."
                )
            else:
                found[_text(proto.name)] = self._plain(helper.get_attribute_value(proto), scope)
        return found

    def _plain(self, value: Any, scope: _Scope) -> Any:
        if isinstance(value, list):
            return [self._plain(item, scope) for item in value]
        if isinstance(value, bytes):
            return _text(value)
        if isinstance(value, TensorProto | SparseTensorProto):
            if id(value) not in self._arrays:
                self._arrays[id(value)] = value, self._tensors.read(value)
            return self._arrays[id(value)][1]
        if isinstance(value, GraphProto):
            return self.graph(value, scope.inner())
        return value if isinstance(value, int | float) else str(value)


def _omit(graph: Graph, names: set[str]) -> None:
    """Make the nodes that read these names go without those operands."""
    for index, node in enumerate(graph.nodes if names else ()):
        inputs = tuple("" if name in names else name for name in node.inputs)
        graph.nodes[index] = replace(node, inputs=inputs)
        for value in node.attributes.values():
            if isinstance(value, Graph):
                _omit(value, names)


def _constant(key: str, value: Any) -> Any:
    try:
        return np.asarray(value, _CONSTANT_TYPES.get(key))
    except (TypeError, ValueError) as error:
        raise ConversionError(
            f"a Constant node's {key} is no number. Export the model again."
        ) from error


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(entry.domain): entry.version for entry in imports}
    if opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
        raise ConversionError(
            f"the model uses ONNX opset {opsets['']}; the oldest that is read is {OLDEST_OPSET}. "
            "Export it at a newer one, or upgrade it with onnx.version_converter."
        )
    return opsets


def _declaration(value: ValueInfoProto) -> tuple[list[Extent] | None, np.dtype[Any]]:
    tensor = value.type.tensor_type
    # Sequences and maps are refused later, unless a cut leaves them out.
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        return [], np.dtype(object)
    try:
        dtype = element_type(tensor.elem_type or TensorProto.FLOAT)
    except ConversionError as error:
        raise ConversionError(f"input {value.name!r}: {error}") from error
    if not tensor.HasField("shape"):
        return None, dtype
    return [dim.dim_value or _text(dim.dim_param) or None for dim in tensor.shape.dim], dtype


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")
