"""Ranges and scales that would ruin a model if they were plain minima and maxima."""

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from npubridge.tflite.runtime import Session
from tests.support import Net, op_counts, operators, oracle, quantized, random_feeds, snr, worst_snr


def scale_of(tensor):
    return float(tensor.quantization.scale[0])


def lowest(tensor):
    return (-128 - int(tensor.quantization.zeroPoint[0])) * scale_of(tensor)


def boxes_and_scores():
    net = Net()
    x = net.input(1, 8, 4, 4)
    boxes = net.Mul(net.Sigmoid(net.conv(x, 8, 4)), 320, name="boxes")
    scores = net.Sigmoid(net.conv(x, 8, 2), name="scores")
    return net.model(net.Reshape(net.Concat(boxes, scores, axis=1), [1, 6, 16], name="y"))


def test_unlike_parts_of_a_float_output_are_joined_after_dequantizing():
    model = boxes_and_scores()
    result = quantized(model, io_dtype="float32")
    (feed,) = random_feeds(model, 1)
    error = result.run(feed)["y:0"][0, 4:] - oracle(model, [feed])[0]["y:0"][0, 4:]
    assert np.abs(error).max() < 5 / 256
    assert any("joined in float" in note for note in result.report.notes)


def test_unlike_parts_of_an_integer_output_are_offered_apart():
    model = boxes_and_scores()
    joined, poor = quantized(model).report.warnings
    assert "outputs=['boxes:0', 'scores:0']" in joined
    assert "worst part of 'y:0'" in poor
    apart = convert_subgraph(
        model, calibration=random_feeds(model, 16), io_dtype="int8", outputs=["boxes:0", "scores:0"]
    )
    assert apart.report.outputs[1].scale == 1 / 256
    assert not apart.report.warnings


@pytest.mark.parametrize("target", ["xnnpack", "apu", "edgetpu", "ethos-u"])
@pytest.mark.parametrize("relu", [False, True])
def test_max_pool_padding_does_not_widen_the_range(target, relu):
    net = Net()
    x = net.conv(net.input(1, 3, 8, 8), 3, 4)
    x = net.MaxPool(net.Relu(x) if relu else x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    result = quantized(net.model(net.conv(x, 4, 4)), target, floor=33)
    assert not result.report.cpu_ops
    assert not relu or op_counts(result)["PAD"] == 1


def test_a_huge_pad_value_before_a_max_pool_does_not_widen_the_range():
    net = Net()
    x = net.Pad(net.conv(net.input(1, 3, 8, 8), 3, 4), [0, 0, 1, 1, 0, 0, 1, 1], -1e9)
    quantized(net.model(net.MaxPool(x, kernel_shape=[3, 3])), floor=33)


@pytest.mark.parametrize(("activation", "cut"), [("hard_swish", -3), ("swish", -6.5)])
def test_a_range_ends_where_its_activation_is_flat(activation, cut):
    net = Net()
    bias = np.array([-60, 1, 0, -1, 2, 0, 1, -2], np.float32)
    y = net.Conv(net.input(1, 4, 8, 8), net.normal(8, 4, 1, 1, scale=0.3), bias)
    y = net.HardSwish(y) if activation == "hard_swish" else net.Mul(y, net.Sigmoid(y))
    result = quantized(net.model(net.conv(y, 8, 8, k=3, p=1, group=8)), "apu", floor=30)
    _, _, _, (first,) = operators(result)[0]
    assert lowest(first) == pytest.approx(cut, abs=scale_of(first))


def test_a_concat_input_keeps_its_fine_scale_for_its_other_reader():
    net = Net()
    x = net.input(1, 3, 4, 4)
    small = net.Conv(x, net.normal(2, 3, 1, 1, scale=0.15))
    large = net.Conv(x, net.normal(2, 3, 1, 1, scale=2.0))
    joined = net.Concat(net.Flatten(small), net.Flatten(large), axis=1)
    model = net.model(joined, net.Conv(small, net.normal(2, 2, 1, 1)))
    feeds = [{"x": feed["x"].clip(-1.5, 1.5)} for feed in random_feeds(model, 200)]
    result = quantized(model, "apu", floor=33, feeds=feeds)
    assert op_counts(result)["QUANTIZE"] == 1
    ((_, _, parts, (whole,)),) = [op for op in operators(result) if op[0] == "CONCATENATION"]
    assert {scale_of(part) for part in parts} == {scale_of(whole)}


@pytest.mark.parametrize("precision", ["int8", "uint8"])
def test_a_softmax_sums_to_one(precision):
    net = Net()
    model = net.model(net.Softmax(net.Gemm(net.input(1, 8), net.normal(8, 10)), name="y"))
    result = quantized(model, "apu", io_dtype="uint8", precision=precision)
    (output,) = result.report.outputs
    assert (output.dtype, output.scale, output.zero_point) == ("uint8", 1 / 256, 0)
    assert result.run(random_feeds(model, 1)[0])["y:0"].sum() == pytest.approx(1, abs=0.02)
    assert {op.dtype for op in result.report.ops} <= {"int8", "uint8"}
    with pytest.raises(ConversionError, match="calibration samples are needed"):
        convert_subgraph(model)


@pytest.mark.parametrize("mask", [-1e4, -np.inf])
def test_an_attention_mask_does_not_widen_the_range(mask):
    net = Net()
    scores = net.MatMul(net.input(1, 6, 4), net.normal(4, 6))
    masked = net.Add(scores, np.triu(np.full((6, 6), mask, np.float32), 1))
    quantized(net.model(net.Softmax(masked)), floor=28)


@pytest.mark.parametrize("precision", ["int8", "int16"])
@pytest.mark.parametrize("kernels", ["xnnpack", "builtin", "reference"])
def test_a_layer_norm_survives_a_constant_row(precision, kernels):
    net = Net()
    ones = np.ones(8, np.float32)
    model = net.model(net.LayerNormalization(net.input(1, 4, 8), ones, epsilon=1e-5))
    feeds = [{"x": 10 * feed["x"]} for feed in random_feeds(model, 200)]
    result = quantized(model, feeds=feeds, floor=22, precision=precision, io_dtype="float32")
    assert {op.dtype for op in result.report.ops[:-1]} == {precision}
    (y,) = Session(result.tflite, kernels).run([np.full((1, 4, 8), 3, np.float32)])
    assert np.abs(y).max() < 0.3


def test_a_filter_that_is_an_input_is_quantized():
    net = Net()
    x, k = net.input(1, 4, 6, 6), net.input(4, 1, 3, 3)
    model = net.model(net.Conv(x, net.Relu(k), group=4))
    assert not quantized(model, io_layout="source").report.cpu_ops
    assert not quantized(model, "apu-legacy", io_layout="source").report.cpu_ops


@pytest.mark.parametrize("precision", ["int8", "uint8", "int16"])
def test_a_large_bias_on_tiny_weights_fits(precision):
    net = Net()
    weight = net.normal(4, 3, 1, 1) * np.array([1, 1e-9, 0, 1], np.float32).reshape(4, 1, 1, 1)
    y = net.Conv(net.input(1, 3, 4, 4), weight, np.array([0, 3, -2, 1], np.float32))
    quantized(net.model(y), precision=precision, floor=33)


@pytest.mark.parametrize("precision", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("limits", [(0.0, 1.0), (-0.5, 2.0), (0.5, 1.5), (-2.0, 0.0)])
def test_any_clip_holds_beside_a_wider_tensor(precision, limits):
    net = Net()
    x = net.input(1, 3, 4, 4)
    y = net.Concat(net.Clip(net.conv(x, 3, 4), *limits), net.conv(x, 3, 2), axis=1, name="y")
    result = quantized(net.model(y), precision=precision, io_dtype="float32", floor=30)
    clipped = result.run({"x": 3 * net.normal(1, 3, 4, 4)})["y:0"][:, :4]
    assert (clipped.min(), clipped.max()) == pytest.approx(limits, abs=0.03)


def test_a_rare_event_in_one_sample_survives():
    net = Net()
    features = net.Relu(net.conv(net.input(1, 3, 16, 16), 3, 8, k=3, p=1))
    model = net.model(net.Conv(features, np.full((1, 8, 1, 1), 0.1, np.float32), name="y"))
    feeds = random_feeds(model, 40)
    feeds[5]["x"][..., 8, 8] = 25
    result = convert_subgraph(model, calibration=feeds)
    wanted, got = oracle(model, feeds[5:6])[0]["y:0"], result.run(feeds[5])["y:0"]
    assert got.max() == pytest.approx(wanted.max(), rel=0.15)
    assert snr(wanted, got) > 20


def test_an_overflow_names_its_node():
    net = Net()
    model = net.model(net.Exp(net.Mul(net.input(1, 8), 200), name="grows"))
    with pytest.raises(ConversionError, match="'grows' gives infinity"):
        convert_subgraph(model, "xnnpack", calibration=random_feeds(model, 8))


def test_a_part_that_is_all_zero_hides_no_unlike_join():
    net = Net()
    x = net.input(1, 4, 3, 3)
    never = net.Relu(net.Add(net.conv(x, 4, 1), -100))
    y = net.Concat(net.Mul(net.conv(x, 4, 2), 300), never, net.Sigmoid(net.conv(x, 4, 2)), axis=1)
    result = quantized(net.model(y), io_dtype="float32")
    assert any("joined in float" in note for note in result.report.notes)


def test_a_mask_that_is_an_input_does_not_widen_the_range():
    net = Net()
    scores, kept = net.MatMul(net.input(1, 6, 4), net.normal(4, 6)), net.input(1, 1, 6)
    model = net.model(net.Softmax(net.Add(scores, net.Mul(net.Sub(1, kept), -1e9))))
    feeds = [{**feed, "x1": np.float32([[[1, 1, 1, 1, 0, 0]]])} for feed in random_feeds(model, 16)]
    quantized(model, feeds=feeds, floor=30)


def test_a_mean_in_the_wrong_units_shows_in_the_report():
    net = Net()
    model = net.model(net.conv(net.input(1, 3, 6, 6), 3, 4))
    options = {"mean": 0.45, "std": 0.225, "io_dtype": {"x": "uint8"}, "effort": "fast"}
    report = convert_subgraph(model, calibration=random_feeds(model, 16), **options).report
    assert report.outputs[0].snr_db < 15
    assert any("units of 0 to 255" in warning for warning in report.warnings)


def test_the_8_bit_ports_of_an_int16_file_are_as_fine_as_an_int8_files():
    net = Net()
    model = net.model(net.conv(net.Relu(net.conv(net.input(1, 3, 8, 6), 3, 8)), 8, 4))
    options = {"calibration": random_feeds(model, 32), "io_dtype": "int8", "effort": "fast"}
    narrow, wide = (
        convert_subgraph(model, "ethos-u", precision=each, **options) for each in ("int8", "int16")
    )
    assert wide.report.outputs[0].scale == pytest.approx(narrow.report.outputs[0].scale)
    fresh = random_feeds(model, 16, seed=2)
    assert worst_snr(wide, model, fresh) > worst_snr(narrow, model, fresh)
