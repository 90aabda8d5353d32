"""The fusions, which work on the IR, fire on Paddle's spellings too."""

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from tests.frontend.readers.paddle.models import DATA, expected, in_float, only_output, op, written
from tests.support import fired, flatbuffer, op_counts, snr

FORMATS = ("legacy", "pir")
WINDOWS = {"window_number": 9, "window_size": 2, "window_len": 4, "input_resolution": 6}


def highest_rank(result):
    return max(len(t.shape) for t in flatbuffer(result).subgraphs[0].tensors if t.shape is not None)


@pytest.mark.parametrize("form", FORMATS)
def test_norms_biases_and_activations_fold_into_convolutions(form):
    x, _ = expected(f"{form}/classifier")
    result = in_float(DATA / form / "classifier", x, io_layout="nhwc")
    assert fired(result)["fuse_activation"] == 2
    assert op_counts(result)["ADD"] == 1  # the residual
    assert not {"MUL", "RELU", "RELU6", "TRANSPOSE"} & set(op_counts(result))


@pytest.mark.parametrize("form", FORMATS)
def test_a_swin_block_runs_whole_on_an_npu(form):
    x, wanted = expected(f"{form}/swin")
    result = convert_subgraph(DATA / form / "swin", "ethos-u", calibration=x, effort="fast")
    assert fired(result)["reverse_roll"] == fired(result)["window_partition"] == 1
    assert not result.report.cpu_ops
    assert highest_rank(result) == 4
    assert snr(wanted["y"], only_output(result, x)) > 20


@pytest.mark.parametrize("shift", [0, 1])
def test_the_fused_reverse_roll_op(tmp_path, shift):
    x = np.random.default_rng(0).normal(size=(18, 4, 5)).astype(np.float32)
    wanted = np.empty((2, 6, 6, 5), np.float32)
    for index, position in np.ndindex(18, 4):
        image, down, across = np.unravel_index(index, (2, 3, 3))
        row, column = 2 * down + position // 2, 2 * across + position % 2
        wanted[image, (row + shift) % 6, (column + shift) % 6] = x[index, position]
    result = in_float(
        written(tmp_path, x.shape, op("reverse_roll", shift_size=shift, **WINDOWS)), x
    )
    np.testing.assert_array_equal(only_output(result, x), wanted.reshape(2, 36, 5))
    assert fired(result)["reverse_roll"] == 1
    assert highest_rank(result) <= 4


def test_reverse_roll_with_windows_that_do_not_tile_the_image(tmp_path):
    model = written(tmp_path, (8, 4, 5), op("reverse_roll", shift_size=1, **WINDOWS))
    with pytest.raises(ConversionError, match=r"\[8, 4, 5\] is not 9 windows"):
        convert_subgraph(model, "xnnpack", precision="float32")


def test_hard_swish_spelled_out_becomes_one_op(tmp_path):
    x = np.linspace(-5, 5, 40, dtype=np.float32)[None]
    gate = op("hard_sigmoid", outputs={"Out": "gate"}, slope=1 / 6, offset=0.5)
    product = op("elementwise_mul", {"X": "x", "Y": "gate"}, axis=-1)
    result = in_float(written(tmp_path, x.shape, gate, product), x)
    assert op_counts(result) == {"HARD_SWISH": 1}
    assert snr(x * (x + 3).clip(0, 6) / 6, only_output(result, x)) > 100
