"""Operands that an epsilon keeps from zero, norms, and coordinates."""

import numpy as np
import pytest

from npubridge import convert_subgraph
from tests.special_values import assert_stays_finite
from tests.support import Net, fired, on_npu, oracle, quantized, random_feeds, worst_snr

SETTINGS = [("xnnpack", "int8"), ("apu", "uint8"), ("edgetpu", "int8"), ("ethos-u", "int16")]
# Each gets r = relu(x), half of which is exactly zero.
GUARDED = {
    "sqrt": lambda n, r: n.Sqrt(r),
    "sqrt of an epsilon": lambda n, r: n.Sqrt(n.Add(r, 1e-8)),
    "log": lambda n, r: n.Log(n.Add(r, 1e-6)),
    "log of a clip": lambda n, r: n.Log(n.Clip(r, 1e-5)),
    "log of a maximum": lambda n, r: n.Log(n.Max(r, 1e-5)),
    "log of a filter bank": lambda n, r: n.Log(n.Add(n.MatMul(r, abs(n.normal(32, 8))), 1e-6)),
    "log of a softmax": lambda n, r: n.Log(n.Softmax(n.Mul(r, 0.5))),
    "division by a sum": lambda n, r: n.Div(r, n.Add(n.ReduceSum(r, [2]), 1e-6)),
    "division by a peak": lambda n, r: n.Div(r, n.Clip(n.ReduceMax(r, [2]), 1e-6)),
    "power": lambda n, r: n.Pow(r, 0.3),
    "negative power": lambda n, r: n.Mul(r, n.Pow(n.Add(n.ReduceMean(r, [2]), 1e-6), -0.75)),
    "reciprocal": lambda n, r: n.Mul(r, n.Reciprocal(n.Add(n.ReduceSum(r, [2]), 1e-6))),
}


@pytest.mark.parametrize(("target", "precision"), SETTINGS)
@pytest.mark.parametrize("name", GUARDED)
def test_a_guarded_operand_gives_finite_and_close_results(name, target, precision):
    net = Net(20)
    model = net.model(GUARDED[name](net, net.Relu(net.input(1, 4, 32))))
    feeds = random_feeds(model, 60)
    result = quantized(model, target, 17, feeds, precision=precision, io_dtype="float32")
    assert_stays_finite(result, model, feeds[0])


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_a_root_of_values_near_zero_is_not_overestimated(precision):
    net = Net()
    x = net.input(4, 64)
    model = net.model(net.Sqrt(net.Mul(x, x)))
    quantized(model, "ethos-u", 19, precision=precision, io_dtype="float32")


def test_a_root_of_zero_is_zero():
    net = Net()
    model = net.model(net.Pow(net.Relu(net.input(4, 32)), 0.3))
    result = quantized(model, io_dtype="float32")
    (y,) = result.run({"x": np.full((4, 32), -1, np.float32)}).values()
    assert not y.any()


def gain(net, *shape):
    return 1 + net.normal(*shape, scale=0.2)


def rms_norm(net, x):
    mean = net.ReduceMean(net.Pow(x, 2), [-1])
    return net.Mul(net.Mul(x, net.Reciprocal(net.Sqrt(net.Add(mean, 1e-6)))), gain(net, 16))


NORMS = {
    "layer": lambda n, x: n.LayerNormalization(x, gain(n, 16), n.normal(16, scale=0.1)),
    "RMS": rms_norm,
    "instance": lambda n, x: n.InstanceNormalization(x, gain(n, 8), n.normal(8, scale=0.1)),
    "group": lambda n, x: n.GroupNormalization(x, gain(n, 8), n.normal(8, scale=0.1), num_groups=2),
    "L2": lambda n, x: n.Div(x, n.Expand(n.Clip(n.ReduceL2(x, [1]), 1e-12), [1, 8, 6, 16])),
    "L2 with a sum": lambda n, x: n.Div(x, n.Sqrt(n.Add(n.ReduceSum(n.Mul(x, x), [1]), 1e-10))),
    "L2 as one op": lambda n, x: n.LpNormalization(x, axis=-1),
}


def normalized(name):
    net = Net(21)
    x = net.conv(net.input(1, 8, 6, 16), 8, 8, bias=False)
    return net.model(net.conv(NORMS[name](net, x), 8, 4))


@pytest.mark.parametrize("target", ["apu", "edgetpu", "ethos-u", "ethos-u85"])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_stays_on_the_npu(name, target):
    model = normalized(name)
    feeds = random_feeds(model, 30)
    assert_stays_finite(on_npu(model, target, feeds=feeds, floor=22), model, feeds[0])


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("name", NORMS)
def test_one_blank_sample_does_not_spoil_a_norm(name, precision):
    model = normalized(name)
    feeds, fresh = random_feeds(model, 24), random_feeds(model, 8, seed=2)
    options = {"precision": precision, "effort": "fast"}
    clean = worst_snr(convert_subgraph(model, calibration=feeds, **options), model, fresh)
    feeds[5]["x"][:] = 0
    result = convert_subgraph(model, calibration=feeds, **options)
    assert worst_snr(result, model, fresh) > max(clean - 3, 20)
    if name != "L2 as one op":
        (wanted,), (got,) = oracle(model, feeds[5:6])[0].values(), result.run(feeds[5]).values()
        np.testing.assert_allclose(got, wanted, atol=0.1)


def test_a_blank_row_does_not_stop_a_norm_in_two_passes():
    net = Net()
    x = net.LayerNormalization(net.input(1, 8, 16), gain(net, 16), epsilon=1e-12)
    model = net.model(x)
    sizes = np.float32([0, *np.geomspace(1, 30, 7)])[:, None]
    feeds = [{"x": feed["x"] * sizes} for feed in random_feeds(model, 40)]
    result = quantized(model, "apu", 15, feeds, io_dtype="float32")
    assert fired(result)["two_pass_norm"]


def warped(padding):
    """The flow is under a pixel, which eight bits across the whole image could not hold."""
    net = Net(20)
    image, flow = net.input(1, 2, 6, 96), net.input(1, 6, 96, 2)
    places = np.stack(np.meshgrid(np.linspace(-1, 1, 96), np.linspace(-1, 1, 6)), -1)
    grid = net.Add(net.Mul(flow, 0.005), places[None].astype(np.float32))
    return net.model(net.GridSample(image, grid, padding_mode=padding, align_corners=1))


@pytest.mark.parametrize("precision", ["int8", "float32"])
@pytest.mark.parametrize("pattern", ["*", "MUL"])
def test_a_broad_pattern_does_not_round_coordinates(pattern, precision):
    model = warped("zeros")
    options = {"io_dtype": "float32", "io_layout": "source", "op_precision": {pattern: "int8"}}
    quantized(model, feeds=random_feeds(model, 12), precision=precision, **options)


@pytest.mark.parametrize(("target", "precision"), SETTINGS)
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_coordinates_are_not_rounded_like_activations(padding, target, precision):
    model = warped(padding)
    feeds = random_feeds(model, 12)
    options = {"precision": precision, "io_dtype": "float32", "io_layout": "source"}
    assert_stays_finite(quantized(model, target, 25, feeds, **options), model, feeds[0])


@pytest.mark.parametrize("target", ["xnnpack", "apu", "ethos-u"])
def test_a_large_average_gets_a_scale_of_its_own(target):
    """At its input's scale, the mean of 256 values would have 26 dB."""
    net = Net()
    y = net.AveragePool(net.input(1, 4, 32, 48), kernel_shape=[16, 16], strides=[16, 16])
    on_npu(net.model(y), target, floor=31)


@pytest.mark.parametrize(("factor", "dtype"), [(1, "int8"), (12, "float32")])
def test_log_softmax_does_not_end_at_minus_16(factor, dtype):
    net = Net()
    model = net.model(net.LogSoftmax(net.Mul(net.input(4, 20), factor)))
    result = quantized(model, floor=30, io_dtype="float32")
    assert [op.dtype for op in result.report.ops if op.op == "LOG_SOFTMAX"] == [dtype]
