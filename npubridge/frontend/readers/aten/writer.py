"""The nodes and constants of a recording, and the source graph that they become."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npubridge.frontend.graph import Graph, Node
from npubridge.frontend.readers.torch_graph import Inexact
from npubridge.ir.tensor import Array

OPSET = 21


@dataclass(frozen=True)
class Site:
    """Where in the user's model an op is called."""

    stem: str = ""  # the name for its result
    modules: tuple[str, ...] = ()
    line: str = ""


class Writer:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.site = Site()
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}
        self.producers: dict[str, Node] = {}
        # Tensors that may rightly differ from torch's, and why.
        self.inexact: dict[str, Inexact] = {}
        self.infinite: set[str] = set()  # tensors that descend from a constant's minus infinity
        self.public: dict[str, str] = {}  # the names by which users know some tensors
        self._taken = set(reserved)
        self._counts: Counter[str] = Counter()

    def unique(self, stem: str) -> str:
        """The stem, or stem_1, stem_2 and so on, as torch.export counts."""
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def constant(self, array: Array, stem: str = "constant") -> str:
        name = self.unique(stem)
        self.constants[name] = array
        return name

    def node(
        self,
        op_type: str,
        operands: Sequence[Any],
        attributes: Mapping[str, Any] = {},
        *,
        count: int = 1,
        domain: str = "",
        advice: str = "",
    ) -> tuple[str, ...]:
        """An operand is a name, None, an array, or whole numbers."""
        inputs = tuple(map(self._operand, operands))
        outputs = tuple(self.unique(f"{self.site.stem}.{op_type}") for _ in range(count))
        node = Node(
            op_type,
            inputs,
            outputs,
            attributes,
            domain=domain,
            opset=1 if domain else OPSET,
            modules=self.site.modules,
            line=self.site.line,
            advice=advice,
        )
        self.nodes.append(node)
        self.producers |= dict.fromkeys(outputs, node)
        if not self.infinite.isdisjoint(inputs):
            self.infinite.update(outputs)
        return outputs

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        return self.node(op_type, operands, attributes)[0]

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        if 0 in shape:
            return self.op("Reshape", name, shape, allowzero=1)
        return self.op("Reshape", name, shape)

    def transpose(self, name: str, perm: Sequence[int]) -> str:
        return name if list(perm) == sorted(perm) else self.op("Transpose", name, perm=list(perm))

    def _operand(self, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return self.constant(value if isinstance(value, np.ndarray) else np.array(value, np.int64))

    def is_same(self, a: str, b: str) -> bool:
        """Whether two tensors are computed alike from the same inputs."""
        return is_alike(self, self, [(a, b)])

    def upstream(self, names: Iterable[str]) -> set[str]:
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self.producers[name].reads() if name in self.producers else ()
        return found

    def fill(self, graph: Graph, outputs: Mapping[str, str]) -> None:
        """Add what the outputs need to a graph that has its inputs."""
        needed = self.upstream(outputs.values())
        for name, array in self.constants.items():
            if name in needed:
                graph.constant(self.final_name(name, outputs), array)
        for node in self.nodes:
            if not needed.isdisjoint(node.outputs):
                reads, gives = (
                    tuple(self.final_name(str(name), outputs) for name in side)
                    for side in (node.inputs, node.outputs)
                )
                title = f"node_{self.public.get(node.outputs[0], node.outputs[0])}"
                graph.add(replace(node, inputs=reads, outputs=gives, name=title))
        for name, source in outputs.items():
            if name not in graph.defined:
                graph.node("Identity", [self.final_name(source, outputs)], name)
        graph.output(*outputs)

    def final_name(self, name: str, outputs: Mapping[str, str]) -> str:
        """A tensor's name in the graph, where it gives way to an output that has the same."""
        public = self.public.get(name, name)
        is_made = name in self.producers or name in self.constants
        return f"{public}.value" if is_made and outputs.get(public, name) != name else public


def is_alike(first: Writer, second: Writer, pairs: Iterable[tuple[str, str]]) -> bool:
    """Whether, in each pair, the two recordings compute the same."""
    seen, pending = set(), list(pairs)
    while pending:
        a, b = pair = pending.pop()
        if pair in seen or (first is second and a == b):
            continue
        seen.add(pair)
        if a in first.producers and b in second.producers:
            p, q = first.producers[a], second.producers[b]
            forms = [(n.op_type, len(n.inputs), n.outputs.index(x)) for n, x in ((p, a), (q, b))]
            if forms[0] != forms[1] or repr(p.attributes) != repr(q.attributes):
                return False
            pending += zip(map(str, p.inputs), map(str, q.inputs), strict=True)
        elif a in first.constants and b in second.constants:
            x, y = first.constants[a], second.constants[b]
            is_shared = x.__array_interface__ == y.__array_interface__
            if not is_shared and not np.array_equal(x, y, equal_nan=True):
                return False
        elif a != b or a in first.constants or b in second.constants:
            return False
    return True
