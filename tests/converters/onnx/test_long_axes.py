"""Resizes and pools along an axis as long as a second of sound."""

import pytest

from tests.converters.onnx.cases import assert_op, floats
from tests.support import Net, exact, on_npu, op_counts


def resized(shape, length, **options):
    net = Net(19)
    return net.model(net.Resize(net.input(*shape), "", "", [*shape[:-1], length], **options))


@pytest.mark.parametrize("length", [32000, 48000, 44100, 4000, 11025])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 2, 16000), {"mode": "nearest"}),
        ((1, 2, 16000), {"mode": "linear"}),
        ((1, 2, 16000), {"mode": "linear", "coordinate_transformation_mode": "align_corners"}),
        ((1, 2, 1, 16000), {"mode": "cubic"}),
    ],
)
def test_a_long_resize_needs_no_matrix(shape, length, options):
    result = exact(resized(shape, length, **options))
    assert not op_counts(result)["FULLY_CONNECTED"]
    assert len(result.tflite) < 40 * length


@pytest.mark.parametrize("target", ["apu", "ethos-u"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("length", [32000, 8000])
def test_a_whole_ratio_stays_on_an_npu(target, mode, length):
    result = on_npu(resized((1, 2, 16000), length, mode=mode), target)
    assert not op_counts(result)["GATHER"]


def test_a_long_dilated_average():
    options = {"kernel_shape": [3], "dilations": [2], "pads": [2, 1]}
    assert_op("AveragePool", floats(1, 2, 16000), **options)
