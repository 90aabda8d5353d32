# From the manual of release 0.1. Never edit this: it stands for the programs that users have.

from npubridge import Builder, Tensor, register_converter


@register_converter("Gate", domain="example")
def gate(b: Builder, x: Tensor, *, sharpness: float = 1.0) -> Tensor:
    """Half of the channels gate the other half."""
    values, gates = b.split(x, [x.shape[1] // 2] * 2, axis=1)
    return b.mul(values, b.unary("sigmoid", b.mul(gates, sharpness)))

import numpy as np
from npubridge import Graph, convert_subgraph

random = np.random.default_rng(0)
graph = Graph()
graph.input("x", [1, 3, 8, 8])
graph.constant("wide", random.normal(0, 0.2, (8, 3, 3, 3)))
graph.constant("narrow", random.normal(0, 0.5, (2, 4, 1, 1)))
graph.node("Conv", ["x", "wide"], "features", pads=[1, 1, 1, 1])
graph.node("Gate", ["features"], "gated", domain="example", sharpness=2.0)
graph.node("Conv", ["gated", "narrow"], "y")
graph.output("y")

samples = random.normal(size=(32, 3, 8, 8))
result = convert_subgraph(graph, "apu", calibration=samples, io_layout="nhwc", io_dtype="int8")
assert {op.dtype for op in result.report.ops} == {"int8"}
assert "TRANSPOSE" not in {op.op for op in result.report.ops}

graph = Graph()
graph.input("x", [1, 4])
graph.constant("w", [[0.5, -1.0], [0.25, 0.0], [1.0, 0.5], [-0.5, 0.25]])
graph.output(graph.node("MatMul", ["x", "w"], "y"))
graph.set_scale("x", 1 / 64)
graph.set_scale("w", [1 / 64, 1 / 32], axis=1)
graph.set_scale("y", 1 / 32, zero_point=-10)

result = convert_subgraph(graph, "xnnpack", io_dtype="int8")
assert result.run({"x": [[1, 1, 0.5, -1]]})["y"].tolist() == [[1.75, -1.0]]
