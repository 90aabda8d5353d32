"""Scatters and samplers whose indices are inputs."""

import numpy as np
import pytest

from npubridge import convert_subgraph
from tests.converters.onnx.cases import (
    assert_op,
    assert_refused,
    floats,
    ints,
    one_op,
    run_file,
    run_onnxruntime,
)
from tests.support import snr

REDUCTIONS = pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])


@REDUCTIONS
@pytest.mark.parametrize("shape", [(5, 4, 3), (3, 3, 3)])
@pytest.mark.parametrize(
    "indices", [ints([2], [-1], [0], [2]), ints([[1, -2], [0, 0]], [[2, 1]] * 2)]
)
def test_scatter_nd(shape, indices, reduction):
    updates = floats(*indices.shape[:-1], *shape[indices.shape[-1] :]) + 1
    assert_op("ScatterND", floats(*shape), indices, updates, live=3, reduction=reduction)


@REDUCTIONS
@pytest.mark.parametrize(
    ("shape", "written", "axis"),
    [((5, 4, 3), (2, 4, 3), 0), ((3, 3, 3), (3, 3, 3), 1), ((5, 4, 3), (2, 3, 6), -1)],
)
def test_scatter_elements(shape, written, axis, reduction):
    indices = np.random.default_rng(0).integers(-shape[axis], shape[axis], written)
    operands = floats(*shape), indices, floats(*written) + 1
    assert_op("ScatterElements", *operands, live=3, axis=axis, reduction=reduction)


@pytest.mark.parametrize("dtype", ["int64", "int32", "bool"])
def test_integers_and_booleans_are_scattered(dtype):
    assert_op("ScatterND", np.zeros((4, 2), dtype), ints([3], [1]), np.ones((2, 2), dtype), live=3)


def test_a_circular_cache():
    cache, update = floats(2, 3, 5, 4), floats(2, 3, 2, 4)
    model = one_op("TensorScatter", cache, update, ints(1, 9), live=3, opset=24, mode="circular")
    wanted = cache.copy()
    wanted[0][:, [1, 2]], wanted[1][:, [4, 0]] = update
    np.testing.assert_array_equal(run_file(*model)[0], wanted)


def test_a_quantized_cache_is_written_where_no_sample_wrote():
    random = np.random.default_rng(0)

    def feed(row):
        cache, new = (random.uniform(-1, 1, (n, 8)).astype(np.float32) for n in (300, 1))
        return {"x0": cache, "x1": ints([row]), "x2": new}

    model, _ = one_op("ScatterND", *feed(0).values(), live=3)
    result = convert_subgraph(model, "xnnpack", calibration=[feed(0), feed(1)], effort="fast")
    fresh = feed(299)
    got, (wanted,) = result.run(fresh)["y0"], run_onnxruntime(model, fresh)
    assert min(snr(wanted, got), snr(wanted[299], got[299])) > 35


def test_too_many_comparisons_are_refused():
    operands = floats(20_000), np.zeros((20_000, 1), np.int64), floats(20_000)
    assert_refused("whole rows", "ScatterND", *operands, live=3)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_no_grid_makes_a_sampler_abort(mode, padding):
    image, grid = floats(2, 3, 4, 5), floats(2, 2, 6, 2)
    model, feeds = one_op("GridSample", image, grid, live=2, mode=mode, padding_mode=padding)
    (wanted,) = run_onnxruntime(model, feeds)
    grid[:, 0] = np.float32([np.nan, np.inf, -np.inf, 3e38, -1e20, 0])[:, None]
    (got,) = run_file(model, {"x0": image, "x1": grid})
    np.testing.assert_allclose(got[:, :, 1], wanted[:, :, 1], atol=1e-5)
