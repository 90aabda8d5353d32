"""The Edge TPU's size limits: what the report says of them, and how a conversion avoids them."""

from dataclasses import replace

import numpy as np
import pytest

from npubridge import Report, get_target
from tests.support import Net, fired, op_counts, quantized, random_feeds

NO_REWRITES = replace(get_target("edgetpu"), rewrites=())


def convert(model, target="edgetpu", floor=15, **options):
    return quantized(model, target, floor, random_feeds(model, 2), **options)


def transposed(side):
    net = Net()
    y = net.conv(net.input(1, 2, side, side), 2, 144)
    return net.model(net.Reshape(y, [1, 144, side * side]))


@pytest.mark.parametrize(
    ("side", "device", "uncertain"), [(20, "npu", False), (24, "npu", True), (32, "cpu", False)]
)
def test_a_transpose_is_mapped_uncertain_or_refused_by_its_size(side, device, uncertain):
    report = convert(transposed(side), NO_REWRITES).report
    (op,) = (op for op in report.ops if op.op == "TRANSPOSE")
    assert (op.device, op.uncertain) == (device, uncertain)
    assert ("uncertain" in str(report).splitlines()[0]) == uncertain
    assert ("Where the evidence ends" in report.to_html()) == uncertain
    assert Report.from_json(report.to_json()) == report


def test_a_large_transpose_goes_in_tiles_that_are_known_to_map():
    result = convert(transposed(32))
    assert op_counts(result)["TRANSPOSE"] == 3
    assert not result.report.cpu_ops
    assert not result.report.uncertain_ops


def test_a_detection_head_stays_channels_last_until_its_output():
    net = Net()
    x, levels = net.input(1, 2, 80, 80), []
    for stride in (1, 2, 4):
        levels.append(net.Reshape(net.conv(x, 2, 144, k=stride, s=stride), [1, 144, -1]))
    bins, classes = net.Split(net.Concat(*levels, axis=2), [64, 80], axis=1, outputs=2)
    bins = net.Transpose(net.Reshape(bins, [1, 4, 16, -1]), perm=[0, 2, 1, 3])
    boxes = net.Conv(net.Softmax(bins, axis=1), np.arange(16, dtype="f").reshape(1, 16, 1, 1))
    y = net.Concat(net.Reshape(boxes, [1, 4, -1]), net.Sigmoid(classes), axis=1)
    report = convert(net.model(y), io_dtype="float32").report
    assert report.npu_mac_share == 1
    assert {op.op for op in report.cpu_ops} <= {
        "TRANSPOSE",
        "CONCATENATION",
        "QUANTIZE",
        "DEQUANTIZE",
    }
    assert all("`outputs`" in op.remedy for op in report.cpu_ops if "follows" not in op.reason)


@pytest.mark.parametrize("io_dtype", ["float32", "int8", "uint8"])
def test_the_cpu_transposes_a_large_nchw_input_and_the_report_says_what_to_pass(io_dtype):
    net = Net()
    model = net.model(net.GlobalMaxPool(net.conv(net.input(1, 3, 224, 224), 3, 4, k=4, s=4)))
    report = convert(model, io_layout="source", io_dtype=io_dtype).report
    (op,) = report.cpu_ops
    assert (op.op, report.npu_mac_share) == ("TRANSPOSE", 1)
    assert 'io_layout="nhwc"' in op.remedy
    assert any("150,528 elements on the CPU" in note for note in report.notes)
    assert not convert(model, io_dtype=io_dtype).report.cpu_ops


def test_the_subgraph_starts_behind_the_cpu_ops_of_all_inputs():
    net = Net()
    first = net.conv(net.input(1, 4, 6, 6), 4, 4)
    second = net.conv(net.Sin(net.input(1, 4, 6, 6), name="wave"), 4, 4)
    report = convert(net.model(net.conv(net.Add(first, second), 4, 4))).report
    assert report.npu_mac_share == 1
    (wave,) = (op for op in report.cpu_ops if op.op == "SIN")
    assert "`inputs`" in wave.remedy
    assert "`outputs`" not in wave.remedy


def test_an_op_amid_the_work_is_not_advised_to_be_cut_off():
    net = Net()
    y = net.conv(net.Sin(net.conv(net.input(1, 4, 6, 6), 4, 4)), 4, 4)
    (wave,) = (op for op in convert(net.model(y)).report.cpu_ops if op.op == "SIN")
    assert wave.remedy.startswith("Replace it")


def test_a_small_product_after_an_op_does_not_count_as_the_models_work():
    net = Net()
    y = net.conv(net.Sin(net.conv(net.input(1, 32, 6, 6), 32, 4, k=3)), 4, 1)
    (wave,) = (op for op in convert(net.model(y)).report.cpu_ops if op.op == "SIN")
    assert "`outputs`" in wave.remedy


def test_log_softmax_is_written_in_float():
    net = Net()
    result = convert(net.model(net.LogSoftmax(net.MatMul(net.input(1, 8), net.normal(8, 5)))))
    assert [op.dtype for op in result.report.ops if op.op == "LOG_SOFTMAX"] == ["float32"]


def test_a_steep_resize_with_aligned_corners_is_written_otherwise():
    net = Net()
    corners = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    result = convert(
        net.model(net.Resize(net.input(1, 4, 3, 3), "", "", [1, 4, 33, 33], **corners))
    )
    assert fired(result)["resize_as_products"]
    assert not result.report.cpu_ops
