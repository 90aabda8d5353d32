"""The search's surroundings: cores, blocks, the user's metric, and rewrites that go wrong."""

from dataclasses import replace

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph, fusions
from tests.support import Net, random_feeds, worst_snr


def network():
    net = Net()
    x = net.input(1, 4, 9, 7)
    for channels in (4, 12, 12):
        x = net.HardSwish(net.conv(x, channels, 12, k=3, p=1))
    return net.model(net.Flatten(net.GlobalAveragePool(x), name="y"))


def converted(target="apu", **options):
    model = network()
    return convert_subgraph(model, target, calibration=random_feeds(model, 24), **options)


def test_the_number_of_cores_changes_no_byte(monkeypatch):
    files = set()
    for count in (1, 5):
        monkeypatch.setattr("os.sched_getaffinity", lambda _, count=count: range(count))
        files.add(converted(precision="mixed").tflite)
    assert len(files) == 1


def test_small_blocks_give_the_same_file(monkeypatch):
    whole = converted()
    monkeypatch.setattr("npubridge.execute.runner._BLOCK_BYTES", 64)
    monkeypatch.setattr("npubridge.execute.runner._STORED_BYTES", 2**14)
    assert converted().tflite == whole.tflite


def closeness(got, wanted):
    return -float(np.abs(got["y:0"] - wanted["y:0"]).max())


def test_layers_are_widened_until_the_metric_is_reached():
    narrow = converted("xnnpack", metric=closeness).report.metric
    result = converted("xnnpack", metric=closeness, min_metric=narrow / 20, precision="mixed")
    assert narrow / 20 <= result.report.metric <= 0
    assert worst_snr(result, network(), random_feeds(network(), 4, seed=2)) > 50


def test_a_missed_metric_is_an_error_with_the_report():
    with pytest.raises(ConversionError, match="`min_metric` is 1") as caught:
        converted(metric=closeness, min_metric=1)
    assert caught.value.report.metric < 0


@pytest.mark.parametrize("metric", [lambda got, wanted: got["z"], lambda got, wanted: np.nan])
def test_a_broken_metric_is_named(metric):
    with pytest.raises(ConversionError, match=r"`metric` (failed|returned)"):
        converted(metric=metric)


def test_a_built_in_rewrite_that_changes_the_result_is_dropped(monkeypatch):
    good = fusions.activations.swish
    bad = replace(good, function=lambda b, op: (x := good.function(b, op)) and b.add(x, 1.0))
    bad.function.__module__ = good.function.__module__
    monkeypatch.setattr(fusions, "PATTERNS", [bad if r is good else r for r in fusions.PATTERNS])
    net = Net()
    x = net.conv(net.input(1, 4, 6, 5), 4, 4)
    model = net.model(net.Mul(x, net.Sigmoid(x)))
    result = convert_subgraph(model, calibration=random_feeds(model, 16))
    assert any("'swish' is left out" in note for note in result.report.notes)
    assert worst_snr(result, model, random_feeds(model, 4, seed=2)) > 25
