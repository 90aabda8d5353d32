"""Which peaks the gradients allow to be clipped."""

import numpy as np
import pytest

from npubridge.quantize.clipping import clipping_costs, cuts
from tests.support import Net, prepared, random_feeds


@pytest.mark.parametrize("is_read", [False, True])
def test_peaks_are_cut_only_where_the_output_ignores_them(is_read):
    """One row is far louder than the others, as some tokens of a transformer are."""
    net, loudness = Net(), np.float32([8] + [1] * 11).reshape(12, 1)
    loud = net.Mul(net.Relu(net.input(1, 12, 10)), loudness)
    read = np.float32((loudness == 1) | is_read).T
    model = net.model(net.MatMul(read, net.MatMul(loud, net.normal(10, 6))))
    feeds, program = random_feeds(model, 8), prepared(model)[1].program
    (x,) = (op for op in program.ops() if op.op == "mul")
    peak = max(float((feed["x"] * loudness).max()) for feed in feeds)
    costs = clipping_costs(program, {x: (0, peak)}, feeds, dict.fromkeys(program.outputs, 1.0))
    high = cuts(costs, 16).get(x, (0, np.inf))[1]
    assert high == np.inf if is_read else 2.5 < high < peak / 2
