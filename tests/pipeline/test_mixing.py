"""What mixed precision widens, and what its search and its file cost."""

import numpy as np
import pytest

from npubridge import convert_subgraph, get_target
from npubridge.tflite.runtime import Session
from npubridge.verify.compiler import Compiler
from tests.quantize.test_search import SPREAD, unseen_snr
from tests.support import Net, op_counts, operators, random_feeds, worst_snr


def residual(depth):
    net = Net()
    x = net.input(1, 8, 6, 6)
    for _ in range(depth):
        x = net.Add(x, net.conv(net.Tanh(x), 8, 8))
    return net.model(x)


def test_the_search_runs_the_model_a_few_times_however_deep_it_is(monkeypatch):
    runs, run = [], Session.run

    def counting(*arguments, **keywords):
        runs.append(None)
        return run(*arguments, **keywords)

    monkeypatch.setattr(Session, "run", counting)
    model, options = residual(24), {"effort": "fast", "mixed_precision_db": 33}
    result = convert_subgraph(model, "ethos-u", calibration=random_feeds(model, 16), **options)
    assert len(runs) < 12 * 16
    assert worst_snr(result, model, random_feeds(model, 8, seed=2)) > 30


def test_a_mixed_file_is_more_exact_than_int8_and_faster_than_int16():
    pytest.importorskip("ethosu.vela")
    net = Net()
    x = net.input(1, 32, 12, 12)
    for _ in range(3):
        x = net.Relu(net.conv(x, 32, 32, k=3, p=1))
    x = net.Relu(net.Conv(x, net.normal(8, 32, 1, 1) * SPREAD.reshape(8, 1, 1, 1)))
    model = net.model(net.Conv(x, net.normal(8, 1, 3, 3) / SPREAD.reshape(8, 1, 1, 1), group=8))

    def converted(**options):
        return unseen_snr(model, "ethos-u", effort="fast", io_layout="nhwc", **options)

    def cycles(result):
        compiler = Compiler(get_target("ethos-u"))
        return compiler.compile(result.tflite, result.report, "out.tflite")[1].compiler.cycles

    narrow_db, narrow = converted()
    mixed_db, mixed = converted(mixed_precision_db=narrow.report.outputs[0].snr_db + 3)
    assert mixed_db > narrow_db + 3
    assert cycles(mixed) < 0.85 * cycles(converted(precision="int16")[1])


def convolution_scale(result):
    (outputs,) = (outputs for name, *_, outputs in operators(result) if name == "CONV_2D")
    return outputs[0].quantization.scale[0]


def test_an_int8_tensor_keeps_its_range_when_a_wide_op_pads_it():
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 10, 14), 3, 8))
    model = net.model(net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    narrow_db, narrow = unseen_snr(model, "ethos-u", effort="fast")
    wide_db, wide = unseen_snr(model, "ethos-u", effort="fast", op_precision={"MaxPool": "int16"})
    assert op_counts(wide)["PAD"] == 1
    assert wide_db > narrow_db - 0.5
    assert convolution_scale(wide) == convolution_scale(narrow)


def sounds(count, seed):
    """Noise whose loudness varies by 40 dB."""
    random = np.random.default_rng(seed)
    loudness = 10 ** random.uniform(-2, 0, (count, 1, 1, 1))
    return [{"x": x} for x in np.float32(random.normal(size=(count, 1, 800, 1)) * loudness)]


@pytest.mark.parametrize(
    ("target", "wide", "floor"), [("apu", "float32", 27), ("ethos-u", "int16", 14)]
)
def test_a_spectral_front_end_stays_wide_and_the_network_behind_it_is_int8(target, wide, floor):
    net, size = Net(), np.int64
    spectrum = net.STFT(net.input(1, 800, 1), size(32), net.HannWindow(size(64)))
    power = net.ReduceSum(net.Mul(spectrum, spectrum), [3], keepdims=0)
    mel = net.MatMul(power, net.MelWeightMatrix(size(12), size(64), size(16000), 500, 7000))
    x = net.Unsqueeze(net.Log(net.Add(mel, 1e-6)), [1])
    for channels in (1, 32, 32):
        x = net.Relu(net.conv(x, channels, 32, k=3, p=1))
    model = net.model(x)
    options = {"precision": "mixed", "effort": "fast"}
    result = convert_subgraph(model, target, calibration=sounds(32, 1), **options)
    assert worst_snr(result, model, sounds(8, 2)) > floor
    types = [op.dtype for op in result.report.ops if op.macs]
    assert (types[:2], types[-2:]) == ([wide] * 2, ["int8"] * 2)


def test_a_mirrored_signal_can_be_wide_and_stays_on_the_npu():
    net = Net()
    x = net.Reshape(net.input(1, 800, 1), [1, 1, 800])
    x = net.Pad(x, [0, 0, 40, 0, 0, 70], mode="reflect")
    bands = net.Conv(x, net.normal(8, 1, 10), strides=[10])
    model = net.model(net.Log(net.Add(net.Mul(bands, bands), 1e-5)))
    options = {"precision": "mixed", "effort": "fast", "mixed_precision_db": 40}
    result = convert_subgraph(model, "apu", calibration=sounds(32, 1), **options)
    assert worst_snr(result, model, sounds(8, 2)) > 40
    assert [op.op for op in result.report.cpu_ops] == ["LOG"]
    assert op_counts(result)["CONCATENATION"] == 1


def test_each_part_of_a_packed_input_gets_its_own_scale():
    net = Net()
    large, small = net.Split(net.input(1, 128), axis=1, outputs=2)
    parts = (net.MatMul(x, net.normal(64, 256, scale=0.1)) for x in (large, small))
    model = net.model(*parts)

    def feeds(seed):
        sizes = np.repeat(np.float32([300, 1]), 64)
        return [{"x": feed["x"] * sizes} for feed in random_feeds(model, 32, seed=seed)]

    result = convert_subgraph(model, "apu", calibration=feeds(1), precision="mixed", effort="fast")
    assert worst_snr(result, model, feeds(2)) > 30
    assert {op.dtype for op in result.report.ops if op.macs} == {"int8"}


def test_a_move_between_a_float_op_and_an_int16_op_is_not_int8():
    net = Net()
    x = net.Reshape(net.Sin(net.input(1, 48), name="wave"), [1, 3, 4, 4])
    model = net.model(net.conv(x, 3, 8))
    options = {"op_precision": {"wave": "float32", "Conv": "int16"}, "effort": "fast"}
    result = convert_subgraph(model, "ethos-u", calibration=random_feeds(model, 16), **options)
    assert "int8" not in {op.dtype for op in result.report.ops}
