"""Functions that TFLite has no kernel for, slices at run-time positions, and random numbers."""

import math

import numpy as np
import pytest
from onnx import helper

from npubridge import Builder, ConversionError, convert_subgraph
from npubridge.converters.common import angles, distances
from tests.converters.onnx.cases import (
    assert_op,
    assert_same,
    converted,
    floats,
    ints,
    one_op,
    parsed,
    run_file,
)
from tests.support import Net, on_npu, snr

WIDE = np.float32([0, 1e-6, 0.3, 1, 2.5, 40, 1e4, 1e12, 1e30])


@pytest.mark.parametrize(
    ("op_type", "values"),
    [
        ("Atan", np.float32([*WIDE, *-WIDE, np.inf, *np.linspace(-3, 3, 50)])),
        ("Asinh", np.float32([*WIDE, *-WIDE])),
        ("Acosh", 1 + WIDE),
        *((name, np.linspace(-1, 1, 41, dtype="float32")) for name in ("Asin", "Acos", "Atanh")),
    ],
)
def test_inverse_functions(op_type, values):
    assert_same(*one_op(op_type, values), atol=1e-6)


@pytest.mark.parametrize("target", ["apu", "ethos-u", "edgetpu"])
def test_the_arc_tangent_stays_on_the_npu(target):
    net = Net()
    on_npu(net.model(net.Atan(net.conv(net.input(1, 3, 6, 6), 3, 4))), target, floor=30)


def test_atan2_in_every_quadrant_and_on_the_axes():
    y, x = np.meshgrid(*[np.float32([-1e9, -2, -1, -1e-9, 0, 1e-9, 1, 2, 1e9])] * 2)
    b = Builder()
    np.testing.assert_allclose(angles.atan2(b, y, b.constant(x)).value, np.arctan2(y, x), 1e-6)


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf])
@pytest.mark.parametrize("rows", [3, 30])
def test_distances(p, rows):
    b, x, y = Builder(), floats(2, rows, 5).round(1), floats(4, 5).round(1)
    wanted = np.linalg.norm(x[:, :, None] - y, p, -1)
    np.testing.assert_allclose(
        distances.cdist(b, b.constant(x), b.constant(y), p).value, wanted, 1e-4
    )
    pairs = [np.linalg.norm(y[i] - y[j], p) for i in range(4) for j in range(i + 1, 4)]
    np.testing.assert_allclose(distances.pdist(b, b.constant(y), p).value, pairs, 1e-4)


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_cdist(metric):
    assert_op("CDist", floats(3, 5), floats(40, 5), domain="com.microsoft", metric=metric)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
@pytest.mark.parametrize("shape", [(2, 7, 3), (4, 4, 4)])
def test_cumulative_products(shape, exclusive, reverse):
    attributes = {"exclusive": exclusive, "reverse": reverse}
    assert_op("CumProd", floats(*shape).round(1), np.int64(-2), opset=26, **attributes)


@pytest.mark.parametrize("live", [1, 2])
def test_int64_division_is_exact_at_any_size(live):
    random = np.random.default_rng(0)
    x, y = (random.integers(-(2**62), 2**62, 2000) >> random.integers(0, 62, 2000) for _ in "xy")
    y[y == 0] = 3
    (got,) = run_file(*one_op("Div", x, y, live=live))
    np.testing.assert_array_equal(got, np.sign(x) * np.sign(y) * (abs(x) // abs(y)))


def window_model(stop):
    text = f"""g (float[3,9] x, int64 at, int64 other) => (float[2,2] y) {{
        doubled = Mul(at, two)
        stop = {stop}
        a = Unsqueeze(doubled, zero)
        z = Unsqueeze(stop, zero)
        starts = Concat<axis=0>(one, a)
        ends = Concat<axis=0>(end, z)
        y = Slice(x, starts, ends, axes, steps) }}"""
    numbers = {"two": np.int64(2), "three": np.int64(3), "zero": ints(0), "one": ints(1)}
    return parsed(text, **numbers, end=ints(99), axes=ints(0, 1), steps=ints(1, 2))


def test_a_slice_of_fixed_length_at_a_run_time_start():
    model = window_model("Add(three, doubled)")
    for at in (0, 3, -3):
        assert_same(model, {"x": floats(3, 9), "at": np.array(at), "other": np.array(0)})
    result = converted(model)
    past_the_end = result.run({"x": floats(3, 9), "at": 50, "other": 0})["y"]
    np.testing.assert_array_equal(past_the_end, floats(3, 9)[1:, 6::2])
    assert any("moved back" in note for note in result.report.notes)


@pytest.mark.parametrize("stop", ["Add(other, three)", "Add(at, three)", "Mul(doubled, at)"])
def test_a_slice_whose_length_varies_is_refused(stop):
    with pytest.raises(ConversionError, match="length of its slice is only known at run time"):
        converted(window_model(stop))


def test_random_ops_become_inputs_that_calibration_fills():
    net = Net()
    x = net.input(1, 16)
    normal = net.RandomNormalLike(x, mean=1.0, scale=2.0, name="first")
    model = net.model(net.Add(net.Add(x, normal), net.RandomUniform(shape=[16], low=-3.0)))
    result = convert_subgraph(model, "apu", calibration=net.normal(60, 16), effort="fast")
    assert [port.name for port in result.report.inputs] == ["x", "noise", "noise_1"]
    assert any("'first'" in n and "'noise'" in n and "normal" in n for n in result.report.notes)
    feed = {"x": net.normal(1, 16), "noise": net.normal(1, 16), "noise_1": net.random.random(16)}
    (got,) = result.run(feed).values()
    assert snr(feed["x"] + 2 * feed["noise"] + 4 * feed["noise_1"] - 2, got) > 30


def test_draws_have_the_right_chances():
    chances, draws = np.float32([[0.2, 0.5, 0.3]]), (np.arange(100)[None] + 0.5) / 100
    model, feeds = one_op("Multinomial", np.log(chances), sample_size=100)
    assert np.bincount(converted(model).run(feeds | {"noise": draws})["y0"][0]).tolist() == [
        20,
        50,
        30,
    ]
    model, feeds = one_op("Bernoulli", np.full((1, 100), 0.3, "f"), dtype=helper.TensorProto.INT32)
    assert converted(model).run(feeds | {"noise": draws})["y0"].sum() == 30
