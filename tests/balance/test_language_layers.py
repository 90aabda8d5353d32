"""Tied embedding tables and gated neurons in dynamic files."""

import io

import numpy as np
from onnx import TensorProto

from npubridge import convert_subgraph
from npubridge.execute.samples import SampleFile, stored
from tests.support import Net, random_feeds, worst_snr


def test_a_tied_table_with_large_columns_is_rotated_and_stored_once():
    net = Net(23)
    table = net.normal(1024, 64) * np.float32([40] * 2 + [1] * 62)
    rows = net.Gather(table, net.input(1, 16))
    # The gain hides the large columns, so the result depends on those that they would round away.
    normed = net.RMSNormalization(rows, np.float32([0] * 2 + [1] * 62))
    model = net.model(net.MatMul(normed, table.T.copy()))
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    feeds = [{"x": ids} for ids in np.random.default_rng(0).integers(0, 1024, (20, 1, 16))]
    result = convert_subgraph(model, "xnnpack", precision="dynamic", calibration=feeds[:16])
    assert len(result.tflite) < 1.7 * table.size
    assert worst_snr(result, model, feeds[16:]) > 22


def test_large_gated_neurons_share_their_size_with_the_weights():
    net, sizes = Net(), np.float32([100] * 4 + [1] * 124)
    x = net.input(1, 32, 64)
    gate = net.Sigmoid(net.MatMul(x, net.normal(64, 128, scale=0.1)))
    hidden = net.Mul(gate, net.MatMul(x, net.normal(64, 128) * sizes))
    model = net.model(net.MatMul(hidden, net.normal(128, 64) / sizes[:, None]))
    feeds = random_feeds(model, 20)
    result = convert_subgraph(model, "xnnpack", precision="dynamic", calibration=feeds[:16])
    steps = {step.name: step for step in result.report.steps}
    assert steps["scales for each neuron"].gain_db > 15
    assert "mixed precision" not in steps
    assert len(result.report.ops) == 5
    assert worst_snr(result, model, feeds[16:]) > 30


def test_a_large_array_that_samples_repeat_is_stored_once():
    cache, content = np.arange(2**15, dtype=np.float32), io.BytesIO()
    feeds = [{"cache": cache + (n == 3), "position": np.array(n)} for n in range(8)]
    samples = stored(feeds, SampleFile(content))
    assert len(content.getvalue()) < 2.1 * cache.nbytes
    for sample, feed in zip(samples, feeds, strict=True):
        assert all(np.array_equal(sample[name], feed[name]) for name in feed)
