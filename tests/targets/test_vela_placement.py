"""The ethos-u target's predictions, against what Vela really leaves on the CPU.

Vela is slow to start, so each model holds many unconnected branches.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from npubridge import convert_subgraph, get_target
from npubridge.tflite.reader import read
from npubridge.verify.compiler import Compiler
from tests.support import Net, random_feeds

pytest.importorskip("ethosu.vela")
ETHOS_U = get_target("ethos-u")


def image(net, size=8):
    return net.input(1, 4, size, size)


def resize(net, factor, mode, coordinates="half_pixel"):
    scales = np.float32([1, 1, factor, factor])
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    return net.Resize(image(net), "", scales, mode=mode, **options)


def accepted(n):
    for op in ("Abs", "Exp", "Relu", "Sigmoid", "Tanh", "HardSwish", "LeakyRelu", "Gelu"):
        yield getattr(n, op)(image(n))
    for op in ("Add", "Sub", "Mul", "Max"):
        yield getattr(n, op)(image(n), image(n))
    yield n.conv(image(n), 4, 8, 3, p=1)
    yield n.conv(image(n), 4, 8, 3, group=2)
    yield n.conv(image(n), 4, 8, 3, group=4)
    yield n.conv(image(n), 4, 8, 4, s=4)
    yield n.conv(image(n), 4, 8, 3, dilations=[3, 3])
    yield n.ConvTranspose(image(n), n.normal(4, 3, 3, 3), strides=[2, 2])
    yield n.MatMul(n.input(3, 16), n.normal(16, 5))
    yield n.MatMul(n.input(1, 2, 3, 16), n.input(1, 2, 16, 5))
    yield n.PRelu(image(n), n.normal(4, 1, 1))
    yield n.MaxPool(image(n), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    yield n.GlobalAveragePool(image(n))
    yield n.ReduceSum(image(n), [1])
    yield n.LayerNormalization(n.input(1, 5, 16), n.normal(16), n.normal(16))
    yield n.Softmax(n.input(3, 10))
    yield n.Concat(image(n), image(n), axis=1)
    yield n.Pad(image(n), [0, 0, 1, 1] * 2, mode="reflect")
    yield n.Slice(image(n), [0, 0], [8, 8], [2, 3], [2, 2])
    yield n.Transpose(n.input(2, 3, 4, 5), perm=[2, 1, 3, 0])
    yield resize(n, 2, "linear")
    yield resize(n, 4, "nearest", "asymmetric")


def rewritten(n):
    yield n.ReduceMean(n.input(2, 5, 8), [2])
    yield n.conv(image(n), 4, 4, 4, s=4, group=4)
    yield n.ConvTranspose(image(n), n.normal(4, 3, 4, 4), strides=[3, 3])
    yield n.AveragePool(image(n, 16), kernel_shape=[9, 9], pads=[4] * 4)
    yield n.MaxPool(image(n, 16), kernel_shape=[5, 5], strides=[4, 4], auto_pad="SAME_UPPER")
    yield n.ReduceMean(image(n), [1])
    yield n.ReduceMean(n.input(2, 4, 8, 8), [2, 3])
    yield n.ReduceMean(n.input(1, 5000), [1])
    yield n.Slice(image(n), [0], [4], [1], [2])
    yield resize(n, 4, "linear")
    yield resize(n, 3, "nearest", "asymmetric")


def fatal_unless_rewritten(n):
    yield n.conv(image(n, 16), 4, 8, 7, s=4, p=3)
    yield n.conv(image(n, 16), 4, 8, 2, s=4, group=2)
    for mode in ("linear", "nearest"):
        yield n.Resize(n.input(3, 4, 5, 5), "", "", [3, 4, 10, 10], mode=mode)
    x = n.input(16, 2)
    yield n.Reshape(x, [2] * 5)
    yield n.ReduceMin(x, [0])
    x = n.input(2, 2, 1, 2)
    yield n.Reshape(x, [1, 2, 2, 1, 2])
    yield n.Sub(n.Reshape(x, [1, 4, 2]), n.input(2, 1, 2))


def refused(n):
    yield n.Sin(image(n))
    yield n.Floor(image(n))
    yield n.CumSum(n.input(2, 12), np.int64(1))
    yield n.MaxPool(n.input(1, 2, 300, 2), kernel_shape=[280, 1])
    yield n.Transpose(n.input(2, 70000), perm=[1, 0])


def leaving(families, target, precision):
    """The ops that leave the NPU, after checking that Vela leaves the very same."""
    net = Net(opset=20)
    model = net.model(*(output for family in families for output in family(net)))
    options = {"precision": precision, "effort": "fast", "io_layout": "nhwc"}
    result = convert_subgraph(model, target, calibration=random_feeds(model, 2), **options)
    compiled, report = Compiler(target).compile(result.tflite, result.report, Path("unsaved"))
    before, after = (read(each, "the model").model.operators for each in (result.tflite, compiled))
    placed = zip(before, report.ops, strict=True)
    predicted = {(op.name, *op.sources) for op, entry in placed if entry.device != "npu"}
    assert {(op.name, *op.sources) for op in after if "CUSTOM" not in op.name} == predicted
    assert report.compiler.agrees
    return {op.op for op in report.cpu_ops}


@pytest.mark.parametrize("precision", ["int8", "uint8", "int16"])
def test_accepted_and_rewritten_ops_stay_on_the_npu(precision):
    assert leaving([accepted, rewritten, fatal_unless_rewritten], ETHOS_U, precision) == set()


@pytest.mark.parametrize("precision", ["int8", "uint8", "int16"])
def test_refused_ops_leave_it(precision):
    kinds = {"SIN", "FLOOR", "CUMSUM", "MAX_POOL_2D", "TRANSPOSE"}
    assert leaving([refused], ETHOS_U, precision) >= kinds


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_the_u85_needs_fewer_rewrites(precision):
    u85 = get_target("ethos-u85")
    assert leaving([accepted, rewritten, fatal_unless_rewritten], u85, precision) == set()
    assert not leaving([rewritten], replace(u85, rewrites=()), precision) & {
        "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"
    }  # fmt: skip


def test_vela_refuses_what_the_rewrites_replace():
    kinds = {"DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "MEAN", "RESIZE_BILINEAR"}
    assert leaving([rewritten], replace(ETHOS_U, rewrites=()), "int8") >= kinds
