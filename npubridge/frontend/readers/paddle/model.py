"""A Paddle model between its file format and the source graph, while it can still be edited."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from npubridge import limits
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Declaration, Node
from npubridge.ir.tensor import Array


@dataclass
class Model:
    inputs: dict[str, Declaration] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # in running order
    outputs: list[str] = field(default_factory=list)
    # The largest magnitudes that quantization saw in tensors, whether or not it rounds them.
    thresholds: dict[str, float] = field(default_factory=dict)

    def declare_input(self, name: str, dims: Iterable[int], dtype: str) -> None:
        self.inputs[name] = Declaration(tuple(None if n < 0 else n for n in dims), dtype)

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}


def operand(node: Node, index: int) -> str:
    """The name of one tensor that a node reads; "" if it is omitted or a list."""
    reference = node.inputs[index] if index < len(node.inputs) else ""
    return reference if isinstance(reference, str) else ""


def check_op_count(path: Path, count: int) -> None:
    if count > limits.MAX_NODES:
        raise ConversionError(
            f"{path} has {count:,} ops; the limit is {limits.MAX_NODES:,}. Export it in parts."
        )


def control_flow_error(path: Path, op_types: Sequence[str]) -> ConversionError:
    return ConversionError(
        f"{path} has control flow ({', '.join(sorted(set(op_types)))}), which an NPU cannot run. "
        "Export with fixed input shapes, so that Paddle decides the branches and unrolls the "
        "loops, or export only the part without them."
    )
