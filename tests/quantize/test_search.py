"""The accuracy steps, mixed precision, and what the report says of error."""

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from tests.support import Net, op_counts, random_feeds, worst_snr

SPREAD = np.geomspace(1, 1 / 60, 8).astype(np.float32)


def uneven(activation="Relu", spread=SPREAD):
    """Channels of very different size, which the layer after them weighs equally."""
    net = Net()
    weight = net.normal(8, 3, 3, 3, scale=0.6) * spread.reshape(8, 1, 1, 1)
    x = net.Conv(net.input(1, 3, 12, 12), weight, pads=[1] * 4, name="uneven")
    x = net.Mul(x, net.Sigmoid(x)) if activation == "Swish" else getattr(net, activation)(x)
    x = net.Conv(x, net.normal(8, 1, 3, 3) / spread.reshape(8, 1, 1, 1), group=8, name="evens")
    return net.model(net.conv(net.Relu(x), 8, 4))


def unseen_snr(model, target="xnnpack", **options):
    result = convert_subgraph(model, target, calibration=random_feeds(model, 32), **options)
    return worst_snr(result, model, random_feeds(model, 16, seed=2)), result


def plain_snr(model, monkeypatch):
    monkeypatch.setattr("npubridge.tune.moves._NOISE_DB", -999)
    return unseen_snr(model, effort="fast")[0]


def test_a_fast_conversion_equalizes_rather_than_give_noise(monkeypatch):
    rescued, result = unseen_snr(uneven("Swish"), effort="fast")
    assert kept(result)
    assert rescued > 25 > 10 > plain_snr(uneven("Swish"), monkeypatch)


def kept(result):
    return {step.name for step in result.report.steps if step.kept}


@pytest.mark.parametrize(
    ("activation", "step"),
    [
        ("Relu", "equalization"),
        ("LeakyRelu", "equalization"),
        ("HardSwish", "equalization through hard-swish"),
        ("Swish", "equalization through swish"),
    ],
)
def test_equalization_recovers_narrow_channels(activation, step, monkeypatch):
    better, result = unseen_snr(uneven(activation))
    assert step in kept(result)
    assert better > plain_snr(uneven(activation), monkeypatch) + 6
    assert not result.report.cpu_ops


@pytest.mark.parametrize("activation", ["HardSwish", "Swish"])
def test_xnnpack_keeps_a_gate_that_it_merges_while_accuracy_is_good(activation):
    snr, result = unseen_snr(uneven(activation, np.geomspace(1, 1 / 6, 8).astype(np.float32)))
    assert op_counts(result)["DEPTHWISE_CONV_2D"] == 1
    assert snr > 25


def test_equalization_rescues_per_tensor_weights():
    plain, _ = unseen_snr(uneven(), "apu", precision="uint8", effort="fast")
    better, result = unseen_snr(uneven(), "apu", precision="uint8")
    assert better > max(plain + 10, 28)
    assert not result.report.cpu_ops


@pytest.mark.parametrize(
    "middle",
    [
        lambda net, x: net.Mul(x, net.Relu(x)),
        lambda net, x: net.Mul(x, x),
        lambda net, x: net.Add(net.Add(x, 0.02), net.Relu(x)),
        lambda net, x: net.Clip(x, 0.0, 0.1),
        lambda net, x: net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1], 0.05),
        lambda net, x: net.Sub(0.03, x),
        lambda net, x: net.Mul(x, net.Sigmoid(net.GlobalAveragePool(x))),
        lambda net, x: net.Concat(x, net.Tanh(x), axis=2),
        lambda net, x: net.Resize(x, "", np.array([1, 1, 2, 2], np.float32), mode="linear"),
    ],
)
def test_factors_pass_only_where_they_are_exact(middle, monkeypatch):
    """Every step is forced on, since the search would hide a wrong factor by dropping it."""
    monkeypatch.setattr("npubridge.tune.score._LEAST_GAIN_DB", -999)
    net = Net()
    spread = np.geomspace(1, 1 / 6, 8).astype(np.float32).reshape(8, 1, 1, 1)
    x = net.Conv(net.input(1, 3, 6, 6), net.normal(8, 3, 1, 1, scale=0.1) * spread)
    model = net.model(net.Conv(middle(net, x), net.normal(8, 1, 3, 3), group=8))
    assert unseen_snr(model, precision="int16")[0] > 33


def test_compensated_rounding_gains_on_smooth_inputs():
    net = Net()
    model = net.model(net.conv(net.input(1, 8, 12, 12), 8, 16, k=5))
    feeds = [{"x": feed["x"].cumsum(2).cumsum(3)} for feed in random_feeds(model, 48)]
    # Clipping would hide the gain, so the fresh feeds stay within the calibrated range.
    fresh = [{"x": 0.7 * feed["x"]} for feed in feeds[32:]]
    plain, careful = (
        convert_subgraph(model, calibration=feeds[:32], precision="uint8", effort=effort)
        for effort in ("fast", "balanced")
    )
    assert "refitting to earlier error" in kept(careful)
    assert worst_snr(careful, model, fresh) > worst_snr(plain, model, fresh) + 0.2


@pytest.mark.parametrize("effort", ["balanced", "best"])
def test_a_search_is_no_worse_than_plain_ranges_and_repeats(effort):
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 8, 8), 3, 8, k=3, p=1))
    model = net.model(net.conv(net.Add(x, net.conv(x, 8, 8, k=3, p=1)), 8, 4))
    plain, _ = unseen_snr(model, effort="fast")
    searched, result = unseen_snr(model, effort=effort)
    assert searched > plain - 0.3
    assert result.tflite == unseen_snr(model, effort=effort)[1].tflite


def test_int16_is_far_finer_than_int8(monkeypatch):
    monkeypatch.setattr("npubridge.tune.moves._NOISE_DB", -999)
    narrow, _ = unseen_snr(uneven("HardSwish"), "ethos-u", effort="fast")
    wide, result = unseen_snr(uneven("HardSwish"), "ethos-u", effort="fast", precision="int16")
    assert wide > narrow + 10
    assert {op.dtype for op in result.report.ops if op.device == "npu"} == {"int16"}
    assert not result.report.cpu_ops


def long_model():
    net = Net()
    x = net.input(1, 8, 8, 8)
    for _ in range(3):
        x = net.Add(x, net.conv(net.Relu(x), 8, 8))
    x = net.Conv(x, net.normal(8, 8, 1, 1) * SPREAD.reshape(8, 1, 1, 1), name="uneven")
    x = net.Conv(
        net.Relu(x), net.normal(8, 1, 3, 3) / SPREAD.reshape(8, 1, 1, 1), group=8, name="evens"
    )
    return net.model(x)


@pytest.mark.parametrize(("target", "wide"), [("ethos-u", "int16"), ("xnnpack", "float32")])
def test_mixed_precision_raises_only_the_layers_that_need_it(target, wide):
    options = {"effort": "fast", "io_layout": "nhwc", "io_dtype": "int8"}
    plain = unseen_snr(long_model(), target, **options)[1].report.outputs[0].snr_db
    _, result = unseen_snr(long_model(), target, mixed_precision_db=plain + 5, **options)
    assert result.report.outputs[0].snr_db >= plain + 5
    convs = [op for op in result.report.ops if "CONV" in op.op]
    assert [op.dtype for op in convs] == ["int8"] * 3 + [wide] * 2
    assert not result.report.cpu_ops


def test_mixed_precision_needs_a_wider_type():
    with pytest.raises(ConversionError, match="nothing wider than int8"):
        unseen_snr(uneven(), "edgetpu", effort="fast", mixed_precision_db=60)


def test_the_report_finds_the_layer_that_loses_most():
    measured, result = unseen_snr(long_model(), effort="fast")
    layers = [op for op in result.report.ops if op.own_snr_db is not None]
    assert min(layers, key=lambda op: op.own_snr_db).sources == ("evens",)
    assert layers[0].snr_db > layers[-1].snr_db == pytest.approx(measured, abs=2)
    assert result.report.outputs[0].snr_db == pytest.approx(measured, abs=2)


def test_a_poor_result_warns_and_can_fail():
    _, result = unseen_snr(uneven(spread=SPREAD**3), "apu", effort="fast", precision="uint8")
    (warning,) = result.report.warnings
    assert "The worst layers are 'evens'" in warning
    with pytest.raises(ConversionError, match=r"below 40 dB.*'evens'.*keep_float"):
        unseen_snr(uneven(), effort="fast", min_snr_db=40)


def test_doubtful_samples_warn():
    model = uneven()
    pixels = np.random.default_rng(0).integers(0, 256, (20, 3, 12, 12))
    for calibration, cause in [
        (pixels, "unnormalised"),
        (random_feeds(model, 2), "too few"),
        ("random", "timing only"),
    ]:
        result = convert_subgraph(model, calibration=calibration, effort="fast")
        assert any(cause in warning for warning in result.report.warnings)


def test_a_long_stream_is_read_once_and_its_last_sample_counts():
    model = uneven()
    feeds = random_feeds(model, 300)
    feeds[-1]["x"][0, 0, 0, 0] = 50
    result = convert_subgraph(model, calibration=iter(feeds), io_dtype="int8")
    assert result.report.calibration_samples == 300
    assert result.report.inputs[0].scale > 50 / 255
    assert op_counts(result)["QUANTIZE"] == 0


def test_a_gate_that_barely_opens_keeps_its_channel():
    """The weights after it make up for a gate of 0.01, which is under three steps of 1/255."""
    net = Net()
    opening = np.geomspace(0.01, 0.5, 8, dtype=np.float32)
    x = net.Relu(net.conv(net.input(1, 8, 6, 5), 8, 8))
    weights = net.normal(8, 8, 1, 1, scale=0.05) * opening[:, None, None, None]
    gate = net.Clip(net.Conv(net.GlobalAveragePool(x), weights, opening), 0, 1)
    model = net.model(net.Conv(net.Mul(x, gate), net.normal(8, 8, 1, 1) / opening[:, None, None]))
    assert unseen_snr(model, "apu")[0] > 27


def test_a_channel_that_seldom_fires_keeps_room_for_its_event():
    """The last channel is a detector: the samples barely set it off, and later inputs do."""
    net = Net()
    x = net.input(1, 8, 6, 5)
    sizes = np.float32([*SPREAD[:-1], 1])
    weight = np.diag(sizes).reshape(8, 8, 1, 1)
    x = net.Relu(net.Conv(x, weight, np.float32([0] * 7 + [-0.8])))
    model = net.model(net.Conv(x, net.normal(8, 8, 1, 1) / sizes[:, None, None]))
    samples, events = random_feeds(model, 32), random_feeds(model, 8, seed=3)
    for (value,) in (feed.values() for feed in samples):
        value[0, 7] *= 0.3
    for (value,) in (feed.values() for feed in events):
        value[0, 7] = 3
    result = convert_subgraph(model, "xnnpack", calibration=samples)
    assert "equalization" in kept(result)
    assert worst_snr(result, model, events) > 25


def test_a_flat_background_is_not_clipped():
    """Each page has one shade of paper, which is the peak of most of its pixels."""
    net = Net()
    x = net.Conv(net.input(1, 1, 40, 48), SPREAD.reshape(8, 1, 1, 1))
    x = net.Conv(x, np.ones((8, 1, 3, 3), np.float32) / SPREAD.reshape(8, 1, 1, 1), group=8)
    model, random = net.model(net.conv(net.Relu(x), 8, 4)), np.random.default_rng(0)
    (name,) = net.shapes

    def page():
        paper = random.uniform(0.7, 1)
        ink = random.uniform(0, 1, (1, 1, 40, 48)) * (random.random((1, 1, 40, 48)) < 0.1)
        return {name: np.float32(paper * (1 - ink))}

    result = convert_subgraph(model, "xnnpack", calibration=[page() for _ in range(40)])
    assert "equalization" in kept(result)
    assert worst_snr(result, model, [page() for _ in range(16)]) > 38


@pytest.mark.parametrize(("count", "loudness"), [(32, 1.15), (64, 1.15), (64, 3)])
def test_refitted_weights_stay_on_the_grids_that_they_were_fitted_to(count, loudness):
    """Most of each sample is flat, so its rounding is a bias. One test sample widens the ranges."""
    net = Net()
    x = net.Tanh(net.conv(net.input(1, 6, 16, 20), 6, 8))
    model = net.model(net.conv(net.Relu(net.conv(x, 8, 8)), 8, 4))
    feeds, paper = random_feeds(model, count + 16), net.normal(1, 6, 1, 1, scale=0.1)
    for feed in feeds:
        feed["x"] = np.where(net.random.random((16, 20)) < 0.01, np.sign(feed["x"]), paper)
    feeds[3]["x"] = np.where(feeds[3]["x"] == paper, paper, feeds[3]["x"] * np.float32(loudness))
    result = convert_subgraph(model, "xnnpack", calibration=feeds[:count])
    assert "refitting to earlier error" in kept(result)
    assert worst_snr(result, model, feeds[count:]) > 39
    assert worst_snr(result, model, feeds[3:4]) > 30
