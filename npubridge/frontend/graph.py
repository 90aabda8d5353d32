"""The source graph: what every reader yields, and what users build in Python."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from npubridge.errors import ConversionError

# An extent that is not a positive integer is open; a string names it.
Extent = int | str | None
# A tensor's name, "" for an omitted operand, or several names for a list of tensors.
Reference = str | tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Node:
    """One op of the source. A converter gets it by naming a keyword argument `node`."""

    op_type: str
    inputs: tuple[Reference, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    name: str = ""
    domain: str = ""
    opset: int = 0
    # Operands that reach the converter as keyword arguments.
    named_inputs: Mapping[str, Reference] = field(default_factory=dict)
    # What the op does, where the model itself defines it. A registered converter wins over it.
    body: "Graph | None" = None
    # The paths of the PyTorch modules that it lies in, outermost first.
    modules: tuple[str, ...] = ()
    # The line of the user's code that it comes from, and what to say if it has no converter.
    line: str = ""
    advice: str = ""

    def reads(self) -> Iterator[str]:
        for reference in (*self.inputs, *self.named_inputs.values()):
            yield from filter(None, [reference] if isinstance(reference, str) else reference)
        for value in self.attributes.values():
            if isinstance(value, Graph):
                yield from value.outer_names()


@dataclass(frozen=True)
class Declaration:
    shape: tuple[Extent, ...] | None
    dtype: str


@dataclass(frozen=True)
class SourceScale:
    scale: NDArray[Any]
    zero_point: NDArray[Any]
    dtype: str
    axis: int


class Graph:
    """A model in its framework's terms. Tensors are known by name.

    Op types and attributes are those of `framework`; for ONNX, at `opset`.
    """

    def __init__(self, framework: str = "onnx", opset: int = 21) -> None:
        self.framework = framework
        self.opset = opset
        self.inputs: dict[str, Declaration] = {}
        self.constants: dict[str, NDArray[Any]] = {}
        self.nodes: list[Node] = []
        self.outputs: list[str] = []
        self.scales: dict[str, SourceScale] = {}
        # State that the model itself keeps: each input, the output that feeds it, its first value.
        self.state: dict[str, str] = {}
        self.first_state: dict[str, NDArray[Any]] = {}
        self.defined: set[str] = set()
        self._node_names: set[str] = set()

    def input(self, name: str, shape: Sequence[Extent] | None, dtype: DTypeLike = "float32") -> str:
        """Declare an input. None or a string leaves an extent open, for `shapes` to fix."""
        try:
            declaration = Declaration(None if shape is None else tuple(shape), np.dtype(dtype).name)
        except TypeError as error:
            raise ConversionError(
                f"input {name!r} needs a list of extents and a numpy type: {error}."
            ) from error
        self._define(name)
        self.inputs[name] = declaration
        return name

    def constant(self, name: str, value: ArrayLike) -> str:
        array = _array(f"constant {name!r}", value)
        self._define(name)
        self.constants[name] = array
        return name

    def node(
        self,
        op_type: str,
        inputs: Sequence[str],
        outputs: str | Sequence[str],
        /,
        *,
        name: str = "",
        domain: str = "",
        **attributes: Any,
    ) -> str:
        """Add an op, and return the name of its first output. "" omits an operand."""
        results = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        operands = (inputs,) if isinstance(inputs, str) else tuple(inputs)
        if not results or not all(isinstance(each, str) for each in (*operands, *results)):
            raise ConversionError(
                f"node {name or op_type!r} needs an output, and refers to tensors by name. "
                "Add an array with `constant` first."
            )
        self.add(Node(op_type, operands, results, attributes, name, domain, self.opset))
        return results[0]

    def output(self, *names: str) -> None:
        self.outputs += names

    def set_scale(
        self,
        name: str,
        scale: ArrayLike,
        zero_point: ArrayLike = 0,
        *,
        dtype: str = "int8",
        axis: int = 0,
    ) -> None:
        """Fix a tensor's quantization: real = (quantized - zero_point) * scale.

        A constant may have one scale for each index along `axis`.
        """
        scales, zeros = (_array(f"the scale of {name!r}", each) for each in (scale, zero_point))
        if scales.dtype.kind not in "iuf" or zeros.dtype.kind not in "iuf" or (zeros % 1).any():
            raise ConversionError(f"{name!r} needs a number as scale, and a whole zero point.")
        self.scales[name] = SourceScale(scales, zeros, dtype, axis)

    def add(self, node: Node) -> None:
        """Add a node, under a name that no other has."""
        for output in filter(None, node.outputs):
            self._define(output)
        name = node.name or next(filter(None, node.outputs), node.op_type)
        while name in self._node_names:
            name = f"{name}#{len(self.nodes)}"
        self._node_names.add(name)
        self.nodes.append(Node(**{**vars(node), "name": name}))

    def _define(self, name: str) -> None:
        if name in self.defined:
            raise ConversionError(f"tensor {name!r} is defined twice. Give each its own name.")
        self.defined.add(name)

    def outer_names(self) -> list[str]:
        """What a nested graph reads from the graphs around it."""
        read = [*(name for node in self.nodes for name in node.reads()), *self.outputs]
        return [name for name in read if name not in self.defined]

    def needed(self, outputs: Sequence[str], given: Mapping[str, object]) -> list[Node]:
        """The nodes that compute the outputs from the given tensors, in a running order."""
        producers = {name: node for node in self.nodes for name in node.outputs if name}
        order: list[Node] = []
        state: dict[Node, bool] = {}  # False while the node waits for its operands
        stack: list[tuple[Node | None, Iterator[str]]] = [(None, iter(outputs))]
        while stack:
            reader, names = stack[-1]
            name = next(names, None)
            if name is None:
                stack.pop()
                if reader is not None:
                    state[reader] = True
                    order.append(reader)
            elif name in given or name in self.constants or name in self.inputs:
                continue
            elif (node := producers.get(name)) is None:
                who = f"node {reader.name!r} reads" if reader else "an output is"
                raise ConversionError(
                    f"{who} {name!r}, which nothing in the model defines. "
                    "Check the name, or export the model again."
                )
            elif node not in state:
                state[node] = False
                stack.append((node, node.reads()))
            elif not state[node]:
                raise ConversionError(
                    f"the graph has a cycle through node {node.name!r}. Export the model again."
                )
        return order


def _array(what: str, value: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ConversionError(f"{what} is no array: {error}") from error
