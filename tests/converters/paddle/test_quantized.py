"""PaddleSlim's styles, against Paddle's results and the thresholds in the files."""

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from npubridge.frontend.readers import read_model
from npubridge.frontend.readers.paddle.schema import ProgramDesc
from tests.frontend.readers.paddle.models import DATA, copied, expected, in_float, only_output
from tests.support import flatbuffer, operators, snr

STYLES = [f"quantized/{n}" for n in ("aware", "frozen", "frozen_per_tensor", "linear_pairs")]
PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def snr_against_paddle(result, style):
    x, wanted = expected(style)
    return snr(wanted["y"], np.concatenate([only_output(result, each[None]) for each in x]))


def product_inputs(result):
    return [inputs for name, _, inputs, _ in operators(result) if name in PRODUCTS]


def scales(result):
    return [float(x.quantization.scale[0]) for x, *_ in product_inputs(result)]


def stored_thresholds(style):
    """Of the activations that Paddle rounds, in running order."""
    graph = read_model(DATA / style)
    nodes = graph.needed(graph.outputs, {})
    return [graph.constants[n.inputs[1]].item() for n in nodes if "moving_average" in n.op_type]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("precision", "zero_point"), [("int8", 0), ("uint8", 128)])
def test_thresholds_become_scales_without_calibration(style, precision, zero_point):
    result = convert_subgraph(DATA / style, "apu", precision=precision)
    assert scales(result) == pytest.approx(np.divide(stored_thresholds(style), 127), rel=1e-6)
    assert {x.quantization.zeroPoint[0] for x, *_ in product_inputs(result)} == {zero_point}
    assert not result.report.cpu_ops
    assert snr_against_paddle(result, style) > 30


@pytest.mark.parametrize("style", STYLES)
def test_calibration_moves_no_given_scale(style):
    result = convert_subgraph(DATA / style, "apu", calibration=expected(style)[0] / 10)
    assert scales(result) == pytest.approx(np.divide(stored_thresholds(style), 127), rel=1e-6)
    assert snr_against_paddle(result, style) > 30


@pytest.mark.parametrize("style", ["quantized/frozen", "quantized/linear_pairs"])
def test_weights_keep_their_codes(style):
    graph = read_model(DATA / style)
    (codes,) = (array for array in graph.constants.values() if array.shape == (6, 6, 1, 1))
    root = flatbuffer(result := convert_subgraph(DATA / style, "apu"))
    weight = product_inputs(result)[2][1]
    np.testing.assert_array_equal(root.buffers[weight.buffer].data.view(np.int8), codes.ravel())


def test_only_missing_ranges_are_calibrated(tmp_path):
    style = "quantized/frozen"
    path = copied(style, tmp_path) / "model.pdmodel"
    program = ProgramDesc.FromString(path.read_bytes())
    for op in program.blocks[0].ops:
        for attribute in [a for a in op.attributes if a.name.endswith(b"_threshold")]:
            op.attributes.remove(attribute)
    path.write_bytes(program.SerializeToString())
    with pytest.raises(ConversionError, match="calibration samples are needed"):
        convert_subgraph(path, "apu")
    result = convert_subgraph(path, "apu", calibration=expected(style)[0])
    given = np.divide(stored_thresholds(style), 127)
    assert scales(result) == pytest.approx(given, rel=1e-6)
    assert snr_against_paddle(result, style) > 30


def test_weight_only_models_are_exact_in_float_and_need_samples_in_int8():
    style = "quantized/weight_only"
    x, wanted = expected(style)
    assert snr(wanted["y"], only_output(in_float(DATA / style, x), x)) > 100
    with pytest.raises(ConversionError, match="calibration samples are needed"):
        convert_subgraph(DATA / style, "apu")
    assert snr_against_paddle(convert_subgraph(DATA / style, "apu", calibration=x), style) > 30


@pytest.mark.parametrize("form", ["legacy", "pir"])
def test_float_models_are_calibrated(form):
    name = f"{form}/classifier"
    result = convert_subgraph(DATA / name, "apu", calibration=expected(name)[0])
    assert not result.report.cpu_ops
    assert snr_against_paddle(result, name) > 30
