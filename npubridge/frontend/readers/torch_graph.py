"""What the source graph of a PyTorch model holds besides its nodes."""

import ast
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from onnx import ModelProto, NodeProto

from npubridge.frontend.graph import Graph
from npubridge.ir.tensor import Array

# Why a tensor may differ from PyTorch's: the order of equal values is open, or it is quantized.
Inexact = Literal["order", "rounding"]
_SCOPES = "pkg.torch.onnx.name_scopes"


@dataclass(frozen=True)
class Example:
    """What PyTorch itself computed for one sample, by the graph's names."""

    feed: Mapping[str, Array]
    outputs: Mapping[str, Array]
    values: Mapping[str, Array]  # the random numbers; in a replay, every op's results
    inexact: Mapping[str, Inexact]


class TorchGraph(Graph):
    """A source graph in which each tensor that the model updates is an input and an output."""

    def __init__(self) -> None:
        super().__init__()
        self.notes: list[str] = []
        self.example: Example | None = None
        # Runs the model on the example again, and keeps all values.
        self.replay: Callable[[], tuple[Graph, Example]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy does not take the user's model along."""
        return vars(self) | {"replay": None}


def add_module_paths(graph: Graph, model: ModelProto) -> None:
    """Tell each node which PyTorch modules it lies in, where the exporter recorded that."""
    if model.producer_name != "pytorch":
        return
    protos = {tuple(proto.output): proto for proto in model.graph.node}
    for index, node in enumerate(graph.nodes):
        if proto := protos.get(node.outputs):
            # Containers such as ModuleList are never called, so only their children are recorded.
            parts = [path.split(".") for path in _recorded_paths(proto) if path]
            paths = (".".join(each[: n + 1]) for each in parts for n in range(len(each)))
            graph.nodes[index] = replace(node, modules=tuple(dict.fromkeys(paths)))


def _recorded_paths(node: NodeProto) -> list[str]:
    for entry in node.metadata_props:
        if entry.key == _SCOPES:
            with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                return [str(path) for path in ast.literal_eval(entry.value)][:-1]
    # The TorchScript exporter names a node /body/body.3/conv/Conv.
    paths, previous = [""], ""
    for scope in node.name.split("/")[1:-1] if str(node.name).startswith("/") else ():
        own = scope.removeprefix(f"{previous}.")
        paths.append(f"{paths[-1]}.{own}".lstrip("."))
        previous = scope
    return paths
