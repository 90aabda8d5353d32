"""From a source graph to the float program that the file will mirror, op for op."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from npubridge import fusions
from npubridge.balance.stream import rotate_freely
from npubridge.frontend.graph import Graph, Node
from npubridge.interface.source import source_program
from npubridge.ir.program import Program
from npubridge.ir.rewrite import Journal, rewrite
from npubridge.layout.assign import assign_layouts
from npubridge.layout.boundary import Port, apply_layouts
from npubridge.options import Options
from npubridge.options.selection import Selector, keep_coordinates_exact
from npubridge.quantize.precision import keeps_source_weights
from npubridge.targets.kernels import Kernels
from npubridge.targets.legalize import for_integer_ops, legalize

_LAYOUT_ROUNDS = 2


@dataclass(frozen=True)
class Prepared:
    source: Program  # as translated, which no rule has touched
    whole: Program  # fused and laid out, with norms and attention not yet taken apart
    program: Program  # lowered
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    kernels: Kernels
    nodes: dict[str, Node]
    fusions: Journal
    rewrites: Journal
    notes: list[str]
    graph: Graph
    whole_fusions: Journal  # those that made `whole`
    is_rebalanced: bool = False

    @property
    def batch_size(self) -> int:
        return min((port.source_shape[:1] or (1,))[0] for port in self.inputs.values())

    def selects(self, wanted: Collection[str], sources: Sequence[str], operator: str) -> bool:
        """Whether some patterns mean an operator."""
        return Selector(self.nodes).selects(wanted, sources, operator)


def prepare(graph: Graph, options: Options) -> Prepared:
    notes: list[str] = []
    source, inputs, outputs = source_program(graph, options, notes)
    nodes = {node.name: node for node in graph.nodes}
    selector = Selector(nodes)
    selector.check(options)
    program = apply_layouts(source.copy()[0], inputs, outputs)
    source.dismantle()

    options.progress("Fusing ops and assigning layouts")
    fused = Journal()
    if Kernels(options.target, options.precision, options.op_precision.values()).quantized:
        keep_coordinates_exact(program)
    for rules in (fusions.patterns(), fusions.fusions(), fusions.in_force(fusions.WINDOWS)):
        rewrite(program, rules, fused)
    kernels = Kernels(
        options.target, _precision(program, options, notes), options.op_precision.values()
    )
    selector.apply(program, options)
    if kernels.quantized:
        rules = [for_integer_ops(each, kernels) for each in fusions.in_force(fusions.FOR_INTEGERS)]
        before = fused.counts.total()
        rewrite(program, rules, fused)
        notes += fused.notes.get(fusions.masks.plain_lookup, [])
        if fused.counts.total() > before:
            rewrite(program, fusions.fusions(), fused)
    program = laid_out(program, fused)
    if options.precision == "dynamic" and not kernels.quantized and rotate_freely(program):
        rewrite(program, fusions.fusions(), fused)
        notes.append(
            "The residual stream is rotated, which spreads its outliers over all channels."
        )
    model = Prepared(
        source, program, program, inputs, outputs, kernels, nodes, fused, fused, notes, graph, fused
    )
    return lowered(model, program, options)


def laid_out(program: Program, journal: Journal) -> Program:
    # Folding a shuffle into weights can open a better layout, and the other way round.
    for _ in range(_LAYOUT_ROUNDS):
        if any(op.op == "view" and op.attrs["shuffle"].moves for op in program.ops()):
            program = assign_layouts(program)
            rewrite(program, fusions.fusions(), journal)
    return program


def lowered(model: Prepared, whole: Program, options: Options) -> Prepared:
    """The model with each op of an equal program lowered for its own scheme."""
    program, fused, rewritten = whole.copy()[0], model.whole_fusions.copy(), Journal()
    kernels = model.kernels.afresh()
    legalize(program, kernels, fused, rewritten)
    Selector(model.nodes).apply(program, options, lowered=True)
    return replace(
        model, whole=whole, program=program, kernels=kernels, fusions=fused, rewrites=rewritten
    )


def _precision(program: Program, options: Options, notes: list[str]) -> str:
    given = {op.attrs["quant"].dtype for op in program.ops() if op.op == "pin"}
    if options.precision == "int8" and given == {"int16"} and "int16" in options.target.precisions:
        notes.append("The file is int16, since the source's activations are.")
        return "int16"
    if options.precision == "int8" and "uint8" in options.target.precisions:
        is_lost = not all(keeps_source_weights(program, "int8"))
        if is_lost and all(keeps_source_weights(program, "uint8")):
            notes.append(
                "The file is uint8, since int8 cannot hold the source's asymmetric weights."
            )
            return "uint8"
    return options.precision
