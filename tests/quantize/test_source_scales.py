"""Models that come quantized: their scales and codes carry over."""

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from tests.support import Net, flatbuffer, op_counts, operators, oracle, random_feeds, worst_snr

QUANTIZED = np.random.default_rng(0).integers(-127, 128, (4, 3, 3, 3))
SCALES = np.array([0.002, 0.003, 0.001, 0.004], np.float32)


def pinned(net, x, scale, zero=0, dtype=np.uint8):
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, dtype(zero)), scale, dtype(zero))


def conv_model(codes, scales, zeros, input_zero=128, dtype=np.uint8):
    net = Net()
    x = pinned(net, net.input(1, 3, 4, 4), 0.02, input_zero, dtype)
    weight = net.DequantizeLinear(codes, scales, zeros, axis=0)
    bias = net.DequantizeLinear(
        np.array([900, -70, 0, 4000], np.int32), np.float32(0.02) * scales, axis=0
    )
    return net.model(pinned(net, net.Relu(net.Conv(x, weight, bias)), 0.05, 0, dtype))


def stored(result, tensor, dtype):
    return flatbuffer(result).buffers[tensor.buffer].data.view(dtype).reshape(tensor.shape)


def steps_apart(result, model, step):
    feeds = random_feeds(model, 8)
    pairs = zip(oracle(model, feeds), map(result.run, feeds), strict=True)
    return max(np.abs(a[name] - b[name]).max() for a, b in pairs for name in a) / step


@pytest.mark.parametrize("target", ["apu", "xnnpack", "edgetpu", "ethos-u"])
def test_per_axis_weights_and_scales_carry_over(target):
    model = conv_model(QUANTIZED.astype(np.int8), SCALES, np.zeros(4, np.int8))
    result = convert_subgraph(model, target, io_layout="nhwc", io_dtype="int8")
    ((name, _, (x, weight, bias), (y,)),) = operators(result)
    assert name == "CONV_2D"
    assert (stored(result, weight, np.int8) == QUANTIZED.transpose(0, 2, 3, 1)).all()
    assert stored(result, bias, np.int32).tolist() == [900, -70, 0, 4000]
    assert (weight.quantization.scale == SCALES).all()
    assert (x.quantization.scale[0], x.quantization.zeroPoint[0]) == (np.float32(0.02), 0)
    assert (y.quantization.scale[0], y.quantization.zeroPoint[0]) == (np.float32(0.05), -128)
    assert steps_apart(result, model, 0.05) < 1.01


def test_a_symmetric_scale_gets_zero_point_128_in_uint8():
    model = conv_model(QUANTIZED.astype(np.int8), np.float32(0.003), np.int8(0), 0, np.int8)
    result = convert_subgraph(model, precision="uint8", io_layout="nhwc", io_dtype="uint8")
    ((_, _, (x, weight, _), (y,)),) = operators(result)
    assert [t.quantization.zeroPoint[0] for t in (x, weight, y)] == [128] * 3
    assert [t.quantization.scale[0] for t in (x, weight, y)] == np.float32(
        [0.02, 0.003, 0.05]
    ).tolist()
    assert steps_apart(result, model, 0.05) < 1.01


def test_asymmetric_weights_keep_their_codes_in_a_uint8_file():
    codes = (QUANTIZED + 127).astype(np.uint8)
    codes.flat[:2] = 0, 255
    model = conv_model(codes, np.float32(0.003), np.uint8(90))
    result = convert_subgraph(model)
    (weight,) = [inputs[1] for name, _, inputs, _ in operators(result) if name == "CONV_2D"]
    assert (stored(result, weight, np.uint8) == codes.transpose(0, 2, 3, 1)).all()
    assert result.report.precision == "uint8"
    assert steps_apart(result, model, 0.05) < 1.01


def test_weights_that_must_be_rounded_again_warn():
    model = conv_model(QUANTIZED.astype(np.int8), SCALES, np.zeros(4, np.int8))
    (warning,) = convert_subgraph(model, precision="uint8").report.warnings
    assert "rounded again" in warning


def test_a_pinned_range_clamps():
    net = Net()
    x = pinned(net, net.input(1, 3, 4, 4), 0.02, 128)
    model = net.model(pinned(net, net.Add(x, x), 0.01, 0))
    assert steps_apart(convert_subgraph(model), model, 0.01) < 1.01


def test_pins_that_differ_across_a_concat_get_one_requantize():
    net = Net()
    fine, coarse = (pinned(net, net.input(1, 2, 3, 4), scale, 128) for scale in (0.02, 0.04))
    model = net.model(pinned(net, net.Concat(fine, coarse, axis=1), 0.04, 128))
    result = convert_subgraph(model, io_dtype="int8")
    assert op_counts(result) == {"QUANTIZE": 1, "CONCATENATION": 1}
    assert steps_apart(result, model, 0.04) < 1.01


@pytest.mark.parametrize("target", ["apu", "xnnpack", "edgetpu"])
@pytest.mark.parametrize(
    "op", ["HardSwish", "Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool", "HardSigmoid"]
)
def test_an_op_between_pins_needs_no_samples(target, op):
    net = Net()
    x = pinned(net, net.input(1, 4, 3, 5), 0.03, 128)
    model = net.model(pinned(net, getattr(net, op)(x), 0.02, 40))
    result = convert_subgraph(model, target, io_dtype="int8")
    assert {op.dtype for op in result.report.ops} == {"int8"}
    assert steps_apart(result, model, 0.02) < 1.01


def test_a_norm_between_pins_stays_float_without_samples():
    net = Net()
    x = pinned(net, net.input(1, 4, 16), 0.03, 128)
    model = net.model(pinned(net, net.LayerNormalization(x, np.ones(16, np.float32)), 0.03, 128))
    result = convert_subgraph(model, "xnnpack")
    assert steps_apart(result, model, 0.03) < 1.01
    assert "Pass `calibration`" in result.report.warnings[0]


def test_a_partly_quantized_model_calibrates_only_the_rest():
    net = Net()
    x = pinned(net, net.conv(pinned(net, net.input(1, 3, 4, 4), 0.03, 128), 3, 4), 0.05, 100)
    model = net.model(net.Conv(x, net.normal(2, 4, 1, 1), name="tail"))
    with pytest.raises(ConversionError, match=r"no scales for \['tail'\]"):
        convert_subgraph(model)
    result = convert_subgraph(model, calibration=random_feeds(model, 64))
    read = [
        inputs[0].quantization.scale[0]
        for name, _, inputs, _ in operators(result)
        if name == "CONV_2D"
    ]
    assert read == np.float32([0.03, 0.05]).tolist()
    assert worst_snr(result, model, random_feeds(model, 8, seed=2)) > 30
