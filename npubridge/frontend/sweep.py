"""Calling each node's converter in turn, which also folds constants and shapes."""

import inspect
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from npubridge import limits
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph, Node, Reference
from npubridge.frontend.registry import Converter, find_converter
from npubridge.ir.arranger import positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.program import upstream
from npubridge.ir.tensor import Array, Shape, Tensor, constant

Values = MutableMapping[str, Tensor]
TYPES = ("float32", "bool", "int8", "uint8", "int16", "int32", "int64")
# The op and type of a stand-in for a list of tensors, which are its inputs.
SEQUENCE = "sequence"
# What to do about a node of these domains that has no converter.
_DOMAIN_ADVICE = {
    "com.microsoft.nchwc": " ONNX Runtime rearranged it for one kind of CPU. Convert the original "
    "model, or optimize it at the level ORT_ENABLE_EXTENDED."
}


@dataclass
class _Budget:
    """Elements of constants that nodes have computed, less an allowance for each weight."""

    elements: int = 0
    inner_nodes: int = 0

    def unroll(self, nodes: Sequence[Node]) -> None:
        """Count one run of a nested graph. Loops in loops would otherwise never end."""
        self.inner_nodes += max(1, len(nodes))
        if self.inner_nodes > limits.MAX_NODES:
            raise ConversionError(
                f"with its loops unrolled, the model has more than {limits.MAX_NODES:,} nodes, the "
                "limit. Export it for fewer steps, with its states as inputs and outputs."
            )

    def grant(self, weight: Tensor) -> None:
        # Enough for a model to cast, dequantize, scale and transpose each of its weights.
        self.elements -= 8 * weight.size

    def spend(self, node: Node, results: Sequence[Tensor]) -> None:
        self.elements += sum(tensor.size for tensor in results if tensor.is_constant)
        if self.elements > limits.MAX_FOLDED_TOTAL:
            raise ConversionError(
                f"at node {node.name!r}, the constants that the model computes pass the limit of "
                f"{limits.MAX_FOLDED_TOTAL:,} elements. Check the model's shapes and constants."
            )


@dataclass
class Sweep:
    """One pass over one graph. A nested graph has its own, since its names may repeat."""

    graph: Graph
    nodes: list[Node]  # those that the outputs need, in a running order
    outputs: Sequence[str]
    lineage: Sequence[str]
    cut_inputs: Sequence[str] = ()
    values: Values = field(default_factory=dict)
    builder: Builder = field(default_factory=Builder)
    budget: _Budget = field(default_factory=_Budget)
    # Of a nested graph: the outermost node, which its ops then stand for.
    owner: str = ""
    inputs: dict[str, Tensor] = field(default_factory=dict)
    causes: dict[str, str] = field(default_factory=dict)
    # False where the graph may later be cut between any two nodes.
    stays_whole: bool = True

    @cached_property
    def read(self) -> set[str]:
        return {*self.outputs, *(name for node in self.nodes for name in node.reads())}

    def add_input(self, name: str, shape: Shape, dtype: str) -> None:
        dtype = "float32" if "float" in dtype else dtype
        try:
            check_size(shape, limits.MAX_ACTIVATION_ELEMENTS)
            if dtype not in TYPES:
                kind = "no tensor of numbers" if dtype == "object" else dtype
                raise ConversionError(f"it is {kind}. Use a tensor of one of {list(TYPES)}.")
        except ConversionError as error:
            raise ConversionError(f"input {name!r}: {error}") from error
        self.inputs[name] = Tensor("input", shape, dtype, attrs={"name": name})
        self.values[name] = self._with_source_scale(name, self.inputs[name])

    def add_constants(self) -> None:
        for name, array in self.graph.constants.items():
            if name not in self.read:
                continue
            if array.dtype.kind in "OSUc":
                raise ConversionError(f"constant {name!r} holds {array.dtype}, not real numbers.")
            # Narrow types stay what they are, for the ops that dequantize them.
            narrow = array.dtype.itemsize == 1
            weight = constant(array) if narrow else self.builder.constant(array)
            self.budget.grant(weight)
            self.define(name, weight)

    def add_node(self, node: Node) -> None:
        """Give the node's outputs their values, or record the cause for which it fails."""
        try:
            results = self._convert(node, self.values)
            if results is None:
                return
            if missing := [name for name in node.outputs[len(results) :] if name in self.read]:
                raise ConversionError(
                    f"its converter does not give the outputs {missing}. "
                    "Export the model for inference, or cut the graph before them."
                )
            named = zip(node.outputs, results, strict=False)
            lists = [name for name, result in named if result.op == SEQUENCE]
            if lists and not self.owner and not self.stays_whole:
                raise ConversionError("it gives a sequence, which a .tflite file cannot pass on.")
            if not self.owner and not self.stays_whole and _draws_noise(node, results):
                raise ConversionError("it draws random numbers, which a .tflite file cannot.")
            if not self.owner and any(name in (*self.outputs, *self.cut_inputs) for name in lists):
                raise ConversionError(
                    "it gives a sequence, and the inputs and outputs of a .tflite file are "
                    "tensors. Join it with ConcatFromSequence, or return its elements one by one."
                )
        except ConversionError as error:
            self.causes[node.name] = str(error)
        # Converters meet whatever a damaged file holds, so any fault is the node's.
        except Exception as error:
            self.causes[node.name] = f"its operands or attributes do not fit: {error!r}."
        else:
            self.budget.spend(node, results)
            for name, result in zip(node.outputs, results, strict=False):
                self.define(name, result)

    def define(self, name: str, tensor: Tensor) -> None:
        """Give a name its value, unless the graph is cut there."""
        if not name or name in self.inputs:
            return
        if name in self.cut_inputs:
            self.add_input(name, tensor.shape, tensor.dtype)
        else:
            self.values[name] = self._with_source_scale(name, tensor)

    def _with_source_scale(self, name: str, tensor: Tensor) -> Tensor:
        if (given := self.graph.scales.get(name)) is None:
            return tensor
        self.builder.sources = tensor.sources[-1:] or (name,)

        def spread(values: Array) -> Array:
            if values.size == 1:
                return values.reshape(())
            axis = positive_axis(given.axis, tensor.rank)
            fits = values.shape == (tensor.shape[axis],)
            require(fits, f"{values.size} values do not fit axis {axis} of {list(tensor.shape)}")
            return values.reshape(-1, *[1] * (tensor.rank - 1 - axis))

        try:
            require(tensor.dtype == "float32", f"the tensor is {tensor.dtype}, not float")
            scale, zero = spread(given.scale), spread(given.zero_point)
            return self.builder.pin(tensor, scale, zero, given.dtype)
        except ConversionError as error:
            raise ConversionError(f"the scale of {name!r}: {error}") from error

    def _convert(self, node: Node, values: Values) -> list[Tensor] | None:
        """The node's results; None where an earlier failure leaves its operands unknown."""
        converter = find_converter(node, self.graph.framework, self.lineage)
        if converter is not None:
            _check_call(converter, node)
        elif node.body is None:
            advice = f" {node.advice}" if node.advice else _DOMAIN_ADVICE.get(node.domain, "")
            raise ConversionError(f"no converter is registered for it.{advice}")
        if not all(name in values for name in node.reads()):
            return None
        self.builder.sources = (self.owner or node.name,)
        if converter is None:
            assert node.body is not None
            return self._inline(node.body, {}, *(values[str(name)] for name in node.inputs if name))

        def resolve(reference: Reference) -> Tensor | list[Tensor] | None:
            if isinstance(reference, str):
                return values[reference] if reference else None
            return [values[name] for name in reference]

        keywords: dict[str, Any] = {
            key: partial(self._inline, value, values) if isinstance(value, Graph) else value
            for key, value in node.attributes.items()
        }
        keywords |= {key: resolve(reference) for key, reference in node.named_inputs.items()}
        if "node" in converter.signature.parameters:
            keywords["node"] = node
        result = converter.function(self.builder, *map(resolve, _operands(node)), **keywords)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if not all(isinstance(tensor, Tensor) for tensor in results):
            raise ConversionError(f"{converter.origin} must return tensors, not {result!r}.")
        if not all(tensor.is_constant for tensor in results):
            _check_weights(node, values)
        return results

    def _inline(self, graph: Graph, outer: Values, *arguments: Tensor) -> list[Tensor]:
        """A nested graph's outputs. Its converter gets this as a function of the graph's inputs."""
        values = ChainMap(dict(zip(graph.inputs, arguments, strict=True)), outer)
        (owner,) = sources = self.builder.sources
        visible = dict.fromkeys(name for name in graph.outer_names() if name in outer)
        nodes, shared = graph.needed(graph.outputs, visible), (self.builder, self.budget)
        self.budget.unroll(nodes)
        inner = Sweep(graph, nodes, graph.outputs, self.lineage, (), values, *shared, owner)
        inner.add_constants()
        for node in nodes:
            inner.add_node(node)
        self.builder.sources = sources
        if inner.causes:
            kinds = {node.name: node.op_type for node in graph.nodes}
            raise ConversionError(
                " ".join(f"inner node {k!r} ({kinds[k]}): {v}" for k, v in inner.causes.items())
            )
        return [values[name] for name in graph.outputs]


def _draws_noise(node: Node, results: Sequence[Tensor]) -> bool:
    own = upstream(results, lambda tensor: tensor.op != "input" and node.name not in tensor.sources)
    return any("noise" in tensor.attrs for tensor in own)


def _operands(node: Node) -> list[Reference]:
    operands = list(node.inputs)
    while operands and operands[-1] == "":
        operands.pop()
    return operands


def _check_call(converter: Converter, node: Node) -> None:
    parameters = converter.signature.parameters
    keywords = dict.fromkeys([*node.attributes, *node.named_inputs])
    accepts_any = any(p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters.values())
    if not accepts_any and (unknown := [key for key in keywords if key not in parameters]):
        raise ConversionError(
            f"its converter does not handle the attribute {', '.join(map(repr, unknown))}. "
            "Export without it, or register a converter that does."
        )
    if "node" in parameters:
        keywords["node"] = None
    try:
        converter.signature.bind(None, *_operands(node), **keywords)
    except TypeError as error:
        raise ConversionError(f"it does not fit its converter: {error}.") from error


def _check_weights(node: Node, values: Values) -> None:
    for name in node.reads():
        data = values[name].data
        if data is not None and data.dtype == np.float32 and data.size and np.isnan(data.min()):
            raise ConversionError(f"constant {name!r} holds NaN. Export a sound checkpoint.")
