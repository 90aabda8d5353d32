"""From a source graph to the float program that the file will mirror, op for op."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from npubridge import fusions
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph, Node
from npubridge.ir.program import Program
from npubridge.ir.rewrite import Journal, rewrite
from npubridge.layout.assign import assign_layouts
from npubridge.layout.boundary import Port, apply_layouts
from npubridge.pipeline.interface import source_program
from npubridge.pipeline.options import Options
from npubridge.quantize.precision import keeps_source_weights
from npubridge.targets.kernels import Kernels
from npubridge.targets.legalize import legalize

_LAYOUT_ROUNDS = 2


@dataclass(frozen=True)
class Prepared:
    source: Program  # as translated, which no rule has touched
    program: Program
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    kernels: Kernels
    nodes: dict[str, Node]
    fusions: Journal
    rewrites: Journal
    notes: list[str]
    graph: Graph

    def selects(self, wanted: Collection[str], sources: Sequence[str], operator: str) -> bool:
        """Whether an operator is meant by some node names, source op types or TFLite op names."""
        kinds = (self.nodes[name].op_type for name in sources if name in self.nodes)
        return any(name in wanted for name in (*sources, *kinds, operator))


def prepare(graph: Graph, options: Options) -> Prepared:
    notes: list[str] = []
    source, inputs, outputs = source_program(graph, options, notes)
    nodes = {node.name: node for node in graph._nodes}
    _check_selectors(options, nodes)
    program = apply_layouts(source.copy()[0], inputs, outputs)
    source.dismantle()

    options.progress("Fusing ops and assigning layouts")
    fused, rewritten = Journal(), Journal()
    for rules in (fusions.patterns(), fusions.fusions(), fusions.WINDOWS):
        rewrite(program, rules, fused)
    # Folding a shuffle into weights can open a better layout, and the other way round.
    for _ in range(_LAYOUT_ROUNDS):
        if any(op.op == "view" and op.attrs["shuffle"].moves for op in program.ops()):
            program = assign_layouts(program)
            rewrite(program, fusions.fusions(), fused)

    precision = options.precision
    if precision == "int8" and "uint8" in options.target.precisions:
        is_lost = not all(keeps_source_weights(program, "int8"))
        if is_lost and all(keeps_source_weights(program, "uint8")):
            precision = "uint8"
            notes.append(
                "The file is uint8, since int8 cannot hold the source's asymmetric weights."
            )
    kernels = Kernels(options.target, precision)
    legalize(program, kernels, fused, rewritten)
    return Prepared(
        source, program, inputs, outputs, kernels, nodes, fused, rewritten, notes, graph
    )


def _check_selectors(options: Options, nodes: dict[str, Node]) -> None:
    known = {*nodes, *(node.op_type for node in nodes.values()), *options.target.ops}
    for argument in ("cpu", "keep_float"):
        if unknown := [name for name in getattr(options, argument) if name not in known]:
            raise ConversionError(
                f"`{argument}` names {unknown}, which is no node or op type of the model, and no "
                "TFLite op of the target. `npubridge check` lists the nodes."
            )
