"""Convolutions, pools and resizes."""

import numpy as np
import pytest

from npubridge.converters.common import geometry
from npubridge.ir.builder import Builder
from tests.converters.onnx.cases import (
    IMAGES,
    assert_op,
    assert_refused,
    floats,
    ints,
    one_op,
    op_names,
    translated,
)

PADDINGS = [{"pads": [2, 0, 1, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]


@pytest.mark.parametrize("shape", IMAGES)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("live", [1, 3])
def test_grouped_conv(shape, padding, live):
    operands = floats(*shape), floats(4, shape[1] // 2, 3, 2), floats(4)
    assert_op("Conv", *operands, live=live, group=2, strides=[2, 1], **padding)


@pytest.mark.parametrize("extents", [(7,), (5, 6, 7), (5, 5, 5)])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_dilated_conv_of_other_ranks(op_type, extents):
    rank = len(extents)
    operands = floats(2, 3, *extents), floats(3, 3, *[2] * rank), floats(3)
    assert_op(op_type, *operands, dilations=[2] * rank, strides=[2] * rank, pads=[1, 0] * rank)


@pytest.mark.parametrize("shape", IMAGES)
@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("padding", [*PADDINGS, {"output_padding": [1, 2]}])
def test_conv_transpose(shape, group, padding):
    operands = floats(*shape), floats(shape[1], 2, 3, 2)
    assert_op("ConvTranspose", *operands, group=group, strides=[2, 3], **padding)


@pytest.mark.parametrize("output_shape", [[8, 9], [9, 10], [7, 8]])
def test_conv_transpose_to_a_given_shape(output_shape):
    operands = floats(1, 2, 4, 4), floats(2, 3, 3, 3)
    assert_op("ConvTranspose", *operands, strides=[2, 2], output_shape=output_shape)


def test_weights_that_contradict_the_group_count_are_refused():
    assert_refused("in 1 groups do not fit", "Conv", floats(1, 4, 3, 3), floats(4, 2, 1, 1))


@pytest.mark.parametrize("shape", IMAGES)
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(
    ("op_type", "options"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
def test_pools(shape, padding, ceil_mode, op_type, options):
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": ceil_mode}
    assert_op(op_type, floats(*shape) - 5, **window, **padding, **options)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_dilated_pools_in_three_dimensions(op_type):
    window = {"kernel_shape": [2, 3, 2], "dilations": [2, 2, 1], "pads": [1, 1, 0, 0, 2, 1]}
    assert_op(op_type, floats(1, 2, 4, 6, 5), **window, strides=[1, 2, 2])


def test_ceil_mode_drops_a_window_that_starts_in_the_padding():
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    assert_op("MaxPool", floats(1, 1, 5, 5), opset=22, **window)


def test_a_pool_over_a_long_signal_needs_no_matrix():
    assert_op("MaxPool", floats(1, 1, 160_000), kernel_shape=[4], strides=[2])


def test_max_pool_indices_cost_nothing_unless_read():
    model, _ = one_op("MaxPool", floats(1, 1, 4, 4), outputs=2, kernel_shape=[2, 2])
    del model.graph.output[1]
    assert "max_pool" in op_names(model)
    assert "arg_max" not in op_names(model)


@pytest.mark.parametrize("sizes", [(2, 3), (3, 4), (5, 7)])
@pytest.mark.parametrize(("kind", "function"), [("max", np.max), ("average", np.mean)])
def test_adaptive_pool(kind, function, sizes):
    b, x = Builder(), floats(1, 2, 4, 6)
    got = geometry.adaptive_pool(b, kind, b.constant(x), sizes).value
    for row, column in np.ndindex(sizes):
        rows = slice(row * 4 // sizes[0], -(-(row + 1) * 4 // sizes[0]))
        columns = slice(column * 6 // sizes[1], -(-(column + 1) * 6 // sizes[1]))
        wanted = function(x[:, :, rows, columns], (2, 3))
        np.testing.assert_allclose(got[:, :, row, column], wanted, atol=1e-6)


@pytest.mark.parametrize(
    "transformation",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"],
)
@pytest.mark.parametrize(
    "mode",
    [
        {"mode": "linear"},
        {"mode": "cubic"},
        {"nearest_mode": "floor"},
        {"nearest_mode": "ceil"},
        {"nearest_mode": "round_prefer_floor"},
        {"nearest_mode": "round_prefer_ceil"},
    ],
)
def test_resize(transformation, mode):
    options = {"coordinate_transformation_mode": transformation, **mode}
    assert_op("Resize", floats(1, 2, 3, 10), None, np.float32([1, 1, 2.5, 0.7]), **options)
    assert_op("Resize", floats(3, 3, 3, 3), None, None, ints(3, 3, 6, 6), **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_old_opsets(mode):
    x = floats(1, 2, 4, 5)
    assert_op("Upsample", x, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    assert_op("Upsample", x, np.float32([1, 1, 2, 1.5]), opset=9, mode=mode)
    assert_op("Resize", x, np.float32([1, 1, 0.6, 2.5]), opset=10, mode=mode)


@pytest.mark.parametrize(("scale", "builtin"), [(2, True), (2.5, False)])
def test_the_builtin_resize_is_used_only_where_it_agrees(scale, builtin):
    scales = np.float32([1, 1, scale, scale])
    model, _ = one_op("Resize", floats(1, 2, 3, 3), None, scales, mode="linear")
    assert any(op.op == "resize" for op in translated(model).ops()) == builtin


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample(mode, padding_mode, align_corners):
    options = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    assert_op("GridSample", floats(2, 3, 4, 5), floats(2, 3, 6, 2) * 1.5, live=2, **options)
