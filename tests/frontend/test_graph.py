"""Graphs built in Python, with and without scales, and the cuts and shapes of any graph."""

import numpy as np
import pytest

from npubridge import ConversionError, Graph, convert_subgraph
from tests.support import operators, snr

RANDOM = np.random.default_rng(0)
QUANTIZED = RANDOM.integers(-127, 128, (4, 3, 1, 1))
STEPS = np.float32([0.004, 0.002, 0.008, 0.001])
SAMPLES = RANDOM.uniform(-2, 2, (16, 3, 2, 5)).astype(np.float32)


def pointwise(shape=(1, 3, 2, 5), steps=STEPS):
    """x, a convolution to `mixed`, and a ReLU to y."""
    graph = Graph()
    graph.node("Relu", ["mixed"], "y")
    graph.node("Conv", ["x", "w"], "mixed", name="mix")
    graph.constant("w", QUANTIZED * np.reshape(steps, (-1, 1, 1, 1)))
    graph.input("x", shape)
    graph.output("y")
    return graph


def mixed(x, steps=STEPS):
    return np.einsum("oi,nihw->nohw", QUANTIZED[..., 0, 0] * np.reshape(steps, (-1, 1)), x)


def scaled(steps=STEPS):
    graph = pointwise(steps=steps)
    graph.set_scale("x", 1 / 64)
    graph.set_scale("w", steps)
    graph.set_scale("y", 0.02, -128)
    return graph


def in_float(graph, **options):
    return convert_subgraph(graph, "xnnpack", precision="float32", **options)


def forms(*tensors):
    return [(t.quantization.scale.tolist(), t.quantization.zeroPoint.tolist()) for t in tensors]


def test_nodes_may_come_in_any_order_and_the_graph_converts_twice():
    graph = pointwise()
    result = in_float(graph)
    assert snr(np.maximum(mixed(SAMPLES[:1]), 0), result.run({"x": SAMPLES[0]})["y"]) > 120
    assert in_float(graph).tflite == result.tflite


def test_given_scales_are_the_files_and_need_no_samples():
    result = convert_subgraph(scaled(), "apu", io_layout="nhwc", io_dtype="int8")
    ((name, _, (x, weight, _), (y,)),) = operators(result)
    assert name == "CONV_2D"
    wanted = [([1 / 64], [0]), (STEPS.tolist(), [0] * 4), ([np.float32(0.02)], [-128])]
    assert forms(x, weight, y) == wanted
    real = np.clip(mixed(np.clip(np.rint(SAMPLES[:1] * 64), -128, 127) / 64), 0, 255 * 0.02)
    assert np.abs(result.run({"x": SAMPLES[0]})["y"] - real).max() < 0.011


def test_in_uint8_a_symmetric_scale_stays_and_gets_zero_point_128():
    options = {"precision": "uint8", "io_layout": "nhwc", "io_dtype": "uint8"}
    ((_, _, (x, weight, _), (y,)),) = operators(convert_subgraph(scaled(1 / 256), **options))
    assert forms(x, weight, y) == [([1 / 64], [128]), ([1 / 256], [128]), ([np.float32(0.02)], [0])]


def test_tensors_without_a_scale_are_calibrated_and_never_guessed():
    graph = pointwise()
    graph.set_scale("x", 0.03, 5)
    with pytest.raises(ConversionError, match="calibration samples are needed"):
        convert_subgraph(graph)
    result = convert_subgraph(graph, calibration=SAMPLES, io_dtype="int8", effort="fast")
    (x,) = result.report.inputs
    assert (x.scale, x.zero_point) == (pytest.approx(0.03), 5)
    assert snr(np.maximum(mixed(SAMPLES[:1]), 0), result.run({"x": SAMPLES[0]})["y"]) > 30


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda g: g.set_scale("ghost", 1), "`set_scale` names"),
        (lambda g: g.set_scale("x", 0), "'x'.*positive"),
        (lambda g: g.set_scale("x", np.nan), "'x'.*positive"),
        (lambda g: g.set_scale("x", "small"), "'x' needs a number"),
        (lambda g: g.set_scale("x", 1, 0.5), "'x'.*whole zero point"),
        (lambda g: g.set_scale("x", 1, 128), "'x'.*outside int8"),
        (lambda g: g.set_scale("x", 1, dtype="int4"), "'x'.*int4"),
        (lambda g: g.set_scale("x", [1, 2, 3], axis=1), "'x'.*per tensor"),
        (lambda g: g.set_scale("w", STEPS, axis=1), "'w'.*4 values do not fit axis 1"),
        (lambda g: g.set_scale("w", STEPS, axis=4), "'w'.*axis 4"),
        (lambda g: g.input("w", [1]), "'w' is defined twice"),
        (lambda g: g.input("other", 3), "'other' needs a list of extents"),
        (lambda g: g.input("other", [3], "real"), "'other'.*numpy type"),
        (lambda g: g.input("other", [3], "complex64"), "'other'.*complex64"),
        (lambda g: g.constant("ragged", [[1], [2, 3]]), "'ragged' is no array"),
        (lambda g: g.node("Add", ["x", STEPS], "z"), "refers to tensors by name"),
        (lambda g: g.node("Neg", ["x"], []), "needs an output"),
        (lambda g: g.output("ghost"), "'ghost', which nothing"),
    ],
)
def test_mistakes_are_named(change, cause):
    def build_and_convert():
        change(graph := pointwise())
        in_float(graph)

    with pytest.raises(ConversionError, match=cause):
        build_and_convert()


def test_an_open_batch_becomes_one_and_other_open_axes_are_asked_for():
    assert "fixed at 1" in in_float(pointwise(("n", 3, 2, 5))).report.notes[0]
    graph = pointwise((None, 3, 2, "width"))
    with pytest.raises(ConversionError, match=r"axis 3 \(width\).*--shape x=1,3,2,\?"):
        in_float(graph)
    for shape in ([2, 3, 2, 7], "2x3x2x7", "2,3,2,7"):
        assert in_float(graph, shapes={"x": shape}).report.outputs[0].shape == (2, 4, 2, 7)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shapes": {"x": [1, 3, 2, 6]}}, "contradicts"),
        ({"shapes": {"x": [3, 2, 5]}}, "needs 4 axes"),
        ({"shapes": {"x": [0, 3, 2, 5]}}, "positive integers"),
        ({"shapes": {"y": [1]}}, "`shapes` names"),
        ({"inputs": ["ghost"]}, "`inputs` names"),
        ({"inputs": ["y"], "outputs": ["mixed"]}, "no output depends"),
    ],
)
def test_shapes_and_cuts_that_do_not_fit(options, cause):
    with pytest.raises(ConversionError, match=cause):
        in_float(pointwise(), **options)


def test_the_extents_of_a_paddle_model_are_only_hints():
    graph = Graph("paddle")
    graph.output(graph.input("x", [1, 3]))
    assert in_float(graph, shapes={"x": [2, 5]}).report.outputs[0].shape == (2, 5)


def test_a_graph_can_be_cut_on_either_side():
    head = in_float(pointwise(), outputs=["mixed"]).run({"x": SAMPLES[0]})
    assert snr(mixed(SAMPLES[:1]), head["mixed"]) > 120
    tail = in_float(pointwise(), inputs=["mixed"]).run(head)
    np.testing.assert_array_equal(tail["y"], np.maximum(head["mixed"], 0))


def test_a_cut_input_with_a_shape_hides_what_does_not_convert():
    graph = Graph()
    graph.output(graph.node("Neg", [graph.node("Odd", [graph.input("x", [3])], "odd")], "y"))
    result = in_float(graph, inputs=["odd"], shapes={"odd": [2]})
    assert result.run({"odd": [1, -2]})["y"].tolist() == [-1, 2]
