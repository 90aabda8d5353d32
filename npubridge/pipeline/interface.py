"""The program as the source defines it, and how the file will hold its inputs and outputs."""

from npubridge.frontend.graph import Graph
from npubridge.frontend.translate import translate
from npubridge.ir.program import Program
from npubridge.layout.boundary import Port
from npubridge.pipeline.options import Options


def source_program(
    graph: Graph, options: Options, notes: list[str]
) -> tuple[Program, dict[str, Port], dict[str, Port]]:
    """The program that no rule has touched, with its input and output ports."""
    source = translate(graph, options.cut, options.target._lineage, notes)
    return source, *options.ports(source)
