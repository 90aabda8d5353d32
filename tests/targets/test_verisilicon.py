"""The forms that the VX delegate needs."""

import pytest

from npubridge import convert_subgraph, get_target
from npubridge.targets import facts
from npubridge.tflite.reader import read
from tests.support import Net, on_npu, op_counts, random_feeds


def depthwise(strides, pads):
    net = Net()
    weight = net.normal(8, 1, 3, 3)
    return net.model(net.Conv(net.input(1, 8, 13, 10), weight, group=8, strides=strides, pads=pads))


@pytest.mark.parametrize("strides", [(2, 1), (1, 2), (4, 2), (3, 5)])
@pytest.mark.parametrize("pads", [[0] * 4, [1] * 4])
def test_no_depthwise_convolution_has_unequal_strides(strides, pads):
    result = on_npu(depthwise(strides, pads), "verisilicon")
    operators = read(result.tflite, "").model.operators
    assert all(len(set(facts.strides(op))) == 1 for op in operators if "DEPTHWISE" in op.name)


def test_one_scale_or_equal_strides_need_no_other_form():
    for strides, precision in [((2, 1), "uint8"), ((2, 2), "int8")]:
        model = depthwise(strides, [0] * 4)
        result = on_npu(model, "verisilicon", precision=precision, io_dtype=precision)
        assert op_counts(result) == {"DEPTHWISE_CONV_2D": 1}


def test_the_fault_is_named_in_a_file_for_another_target():
    model = depthwise((2, 1), [0] * 4)
    result = convert_subgraph(model, "xnnpack", calibration=random_feeds(model, 2), effort="fast")
    (op,) = (op for op in read(result.tflite, "").model.operators if "DEPTHWISE" in op.name)
    assert "computes wrong values" in get_target("verisilicon").verdict(op).reason
