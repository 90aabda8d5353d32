"""Rewrites that keep videos, softplus and long means on an NPU."""

import pytest

from tests.support import Net, assert_rewritten_graph_agrees, on_npu, op_counts, quantized


def video_block(net, x):
    x = net.Relu(net.conv(x, 3, 8, k=(1, 3, 3), s=2, p=[0, 1, 1] * 2))
    x = net.conv(x, 8, 8, k=(3, 3, 3), p=1, group=8)
    x = net.MaxPool(x, kernel_shape=[3] * 3, strides=[2] * 3, pads=[1] * 6)
    return net.conv(x, 8, 4, k=(3, 3, 3), p=1)


def residual_block(net, x):
    x = net.Relu(net.conv(x, 3, 8, k=(3, 5, 5), p=[1, 2, 2] * 2))
    x = net.MaxPool(x, kernel_shape=[1, 3, 3], strides=[1, 2, 2], pads=[0, 1, 1] * 2)
    inner = net.conv(x, 8, 8, k=(3, 1, 1), p=[1, 0, 0] * 2)
    gate = net.Sigmoid(net.conv(net.GlobalAveragePool(inner), 8, 8, k=(1, 1, 1)))
    x = net.Relu(net.Add(x, net.Mul(inner, gate)))
    return net.AveragePool(x, kernel_shape=[2] * 3, strides=[2] * 3)


def upsampling_block(net, x):
    skip = net.LeakyRelu(net.conv(x, 3, 4, k=(3, 3, 3), p=2, dilations=[2] * 3))
    small = net.conv(skip, 4, 6, k=(2, 2, 2), s=2)
    large = net.ConvTranspose(small, net.normal(6, 4, 2, 2, 2, scale=0.4), strides=[2] * 3)
    return net.conv(net.Concat(large, skip, axis=1), 8, 2, k=(1, 1, 1))


@pytest.mark.parametrize("block", [video_block, residual_block, upsampling_block])
@pytest.mark.parametrize("extents", [(6, 10, 14), (8, 8, 8)])
def test_3d_convolutions_stay_on_the_edge_tpu(block, extents):
    net = Net()
    model = net.model(block(net, net.input(1, 3, *extents)))
    assert_rewritten_graph_agrees(model, target="edgetpu")
    report = quantized(model, "edgetpu", floor=22).report
    # The input and the output have five axes.
    assert [(op.op, op.reason) for op in report.cpu_ops if op.op != "RESHAPE"] == []
    assert len(report.cpu_ops) <= 2


@pytest.mark.parametrize("target", ["apu", "ethos-u", "edgetpu"])
@pytest.mark.parametrize("form", ["Softplus", "spelled out", "all negative"])
def test_softplus_stays_on_the_npu(target, form):
    net = Net()
    x = net.conv(net.input(1, 3, 6, 6), 3, 4)
    x = net.Add(net.Mul(x, 0.3), -3.0) if form == "all negative" else x
    y = net.Log(net.Add(net.Exp(x), 1.0)) if form == "spelled out" else net.Softplus(x)
    assert "LOG" not in op_counts(on_npu(net.model(y), target, floor=28))


@pytest.mark.parametrize("target", ["ethos-u", "edgetpu"])
@pytest.mark.parametrize("length", [12799, 2 * 10007, 70001])
def test_a_mean_over_any_length_stays_on_the_npu(target, length):
    net = Net()
    x = net.Relu(net.conv(net.input(1, 1, 1, length), 1, 4))
    model = net.model(net.ReduceMean(x, axes=[3]))
    assert_rewritten_graph_agrees(model, target=target)
    assert op_counts(on_npu(model, target))["MEAN"] == 2
