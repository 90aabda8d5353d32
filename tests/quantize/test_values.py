"""Fills, whole numbers and positions keep their meaning in an integer file."""

import math

import numpy as np
import pytest

from npubridge import convert_subgraph
from tests.special_values import TypedNet
from tests.support import fired, op_counts, oracle, snr


def results(net, model, target="apu", samples=None, **options):
    result = convert_subgraph(model, target, calibration=samples or net.feeds(48), **options)
    fresh, name = net.feeds(24, seed=2), model.graph.output[-1].name
    wanted = np.stack([each[name] for each in oracle(model, fresh)])
    return result, wanted, np.stack([result.run(feed)[name] for feed in fresh])


def logits(net):
    return net.MatMul(net.input(1, 16), net.normal(16, 20, scale=0.3))


@pytest.mark.parametrize("fill", [-1e4, -1e9, -math.inf])
def test_masked_logits_keep_their_values_and_an_honest_figure(fill):
    net = TypedNet()
    model = net.model(net.Where(net.padding(1, 20), logits(net), fill))
    result, wanted, got = results(net, model)
    legal = wanted > -100
    assert (got[~legal] < -1000).all()
    assert snr(wanted[legal], got[legal]) > 28
    assert 25 < result.report.outputs[0].snr_db < 50


def test_a_hidden_class_never_wins():
    net = TypedNet()
    hidden = net.Where(net.padding(1, 20, name="legal"), net.Sub(logits(net), 50), -math.inf)
    _, _, got = results(net, net.model(net.ArgMax(hidden, axis=1)))
    assert all(
        feed["legal"][0, best.item()] for feed, best in zip(net.feeds(24, 2), got, strict=True)
    )


@pytest.mark.parametrize("width", [24, 41, 55])
def test_a_flat_index_gives_exact_coordinates(width):
    net = TypedNet()
    index = net.Cast(net.drawn(lambda r: r.integers(0, 40, (1, 8)) * width + [0, 3] * 4), to=1)
    row = net.Floor(net.Div(index, width))
    _, wanted, got = results(net, net.model(logits(net), net.Sub(index, net.Mul(row, width))))
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("from_table", [False, True])
@pytest.mark.parametrize("count", [1, 8])
def test_far_positions_give_the_right_angles(from_table, count):
    net = TypedNet()
    ids = net.drawn(lambda r: r.integers(0, 2000, (1, count, 1)))
    position = net.Gather(np.arange(2000, dtype="f4"), ids) if from_table else net.Cast(ids, to=1)
    half = net.MatMul(position, np.geomspace(1, 1e-3, 4, dtype="f4")[None])
    model = net.model(net.Mul(net.input(1, count, 8), net.Cos(net.Concat(half, half, axis=2))))
    result, wanted, got = results(net, model)
    assert snr(wanted, got) > 28
    assert bool(fired(result)["sine_as_lookup"]) == from_table == (not op_counts(result)["COS"])


def test_a_mean_over_the_unpadded_tokens_works_though_no_sample_was_padded():
    net = TypedNet()
    keep = net.Cast(net.padding(1, 1, 12, values=(0, 1), name="mask"), to=1)
    total = net.ReduceSum(net.Mul(net.input(1, 16, 12), keep), [-1])
    model = net.model(net.Div(total, net.Max(net.ReduceSum(keep, [-1]), 1e-9)))
    samples = [feed | {"mask": np.ones((1, 1, 12), np.int64)} for feed in net.feeds(48)]
    _, wanted, got = results(net, model, samples=samples)
    assert snr(wanted, got) > 20


@pytest.mark.parametrize("change", ["offset", "one large channel"])
def test_what_is_rounded_away_is_not_called_good(change):
    net = TypedNet()
    sizes = np.float32([1000 if change != "offset" else 1, 1, 1, 1])
    y = net.MatMul(net.input(1, 16), net.normal(16, 4, scale=0.25) * sizes)
    result, wanted, got = results(net, net.model(net.Add(y, 1013 * (change == "offset"))))
    assert snr(wanted, got) > 25
    assert result.report.outputs[0].snr_db < 10
    assert result.report.warnings


def test_a_modest_fill_hides_values_that_spread_wider_than_it():
    net = TypedNet()
    prices = net.drawn(lambda random: random.uniform(0, 29000, (4, 6)).astype(np.float32))
    model = net.model(net.ReduceMax(net.Where(net.padding(4, 6), prices, -1e4), [1]))
    _, wanted, got = results(net, model)
    assert snr(wanted, got) > 30
