# From the manual of release 0.1. Never edit this: it stands for the programs that users have.

import numpy as np
from npubridge import Graph, convert_subgraph

random = np.random.default_rng(0)
graph = Graph()
x = graph.input("x", (1, 3, 16, 16))
w = graph.constant("w", random.normal(size=(8, 3, 3, 3)))
features = graph.node("Conv", [x, w], "features")
graph.output(graph.node("MaxPool", [features], "y", kernel_shape=[5, 5], name="pool"))
samples = random.normal(size=(16, 3, 16, 16))

report = convert_subgraph(graph, "edgetpu", calibration=samples, keep_float=["pool"]).report
assert "MAX_POOL_2D" in [op.op for op in report.cpu_ops]

from npubridge import Constraint, get_target, rule

small_pools = Constraint(
    "MAX_POOL_2D",
    "the window must be at most 3",
    lambda op: max(op.options["filterHeight"], op.options["filterWidth"]) <= 3,
)


@rule("max_pool")
def pool_twice(b, op):
    """A 5x5 max pool becomes two of 3x3."""
    if (op.attrs["kernel"], op.attrs["strides"]) != ((5, 5), (1, 1)):
        return None
    if op.attrs["pads"] != ((0, 0), (0, 0)):
        return None
    return b.like(op, b.like(op, kernel=(3, 3)), kernel=(3, 3))


my_npu = get_target("apu").derive(
    "my-npu", without_ops=["HARD_SWISH"], constraints=[small_pools], rewrites=[pool_twice]
)
report = convert_subgraph(graph, my_npu, calibration=samples, strict=True).report
assert [entry.name for entry in report.rewrites] == ["pool_twice"]
