# From the manual of release 0.1. Never edit this: it stands for the programs that users have.

from npubridge import Graph, convert_subgraph, register_fusion


@register_fusion("log")
def log_softmax(b, op):
    """The logarithm of a softmax becomes one op."""
    (inner,) = op.inputs
    if inner.op != "softmax" or not inner.has_one_reader:
        return None
    return b.softmax(inner.inputs[0], log=True)


graph = Graph()
shares = graph.node("Softmax", [graph.input("x", (1, 10))], "shares")
graph.output(graph.node("Log", [shares], "y"))
report = convert_subgraph(graph, "xnnpack", precision="float32").report
assert [op.op for op in report.ops] == ["LOG_SOFTMAX"]
assert [(entry.name, entry.count) for entry in report.fusions] == [("log_softmax", 1)]
