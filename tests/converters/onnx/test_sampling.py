"""Ops that read an image at computed positions, or put patches back into one."""

import numpy as np
import pytest

from npubridge import convert_subgraph
from tests.converters.onnx.cases import (
    assert_op,
    assert_refused,
    assert_same,
    floats,
    ints,
    op_names,
    parsed,
)
from tests.support import Net, worst_snr


@pytest.mark.parametrize("shape", [(2, 3, 9, 12), (1, 4, 4, 4)])
@pytest.mark.parametrize("transformation", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 2), ("avg", 0), ("max", 3)])
def test_roi_align(shape, transformation, mode, ratio):
    """The boxes are tiny, usual, and far larger than the image."""
    random = np.random.default_rng(0)
    corners = random.uniform(-8, 20, (24, 2))
    sizes = random.uniform(0.2, 1, (24, 2)) * np.repeat([1, 8, 20, 90], 6)[:, None]
    boxes = np.hstack([corners, corners + sizes]).astype(np.float32)
    assert_op(
        "RoiAlign",
        floats(*shape),
        boxes,
        random.integers(0, shape[0], 24),
        live=3,
        coordinate_transformation_mode=transformation,
        mode=mode,
        output_height=2,
        output_width=3,
        sampling_ratio=ratio,
        spatial_scale=0.5,
    )


def test_a_maximum_over_a_changing_number_of_points_is_refused():
    operands = floats(1, 2, 4, 4), floats(1, 4), ints(0)
    assert_refused("sampling_ratio", "RoiAlign", *operands, live=2, mode="max")


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3), (3, 1)])
@pytest.mark.parametrize("masked", [False, True])
def test_deformable_convolution(groups, offset_groups, masked):
    offsets = 3 * floats(2, offset_groups * 12, 3, 6)
    mask = floats(2, offset_groups * 6, 3, 6) if masked else None
    operands = floats(2, 6, 5, 7), floats(6, 6 // groups, 3, 2), offsets, floats(6), mask
    geometry = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    attributes = {"group": groups, "offset_group": offset_groups, **geometry}
    assert_op("DeformConv", *operands, live=5, opset=22, **attributes)


def test_a_wide_deformable_convolution_keeps_its_positions_in_int8():
    net = Net(opset=22)
    x = net.input(1, 2, 3, 300)
    offsets = net.Mul(net.conv(x, 2, 18), 0.5)
    model = net.model(net.DeformConv(x, net.normal(4, 2, 3, 3), offsets, pads=[1] * 4))
    model.ir_version = 10
    feeds = [{"x": net.normal(1, 2, 3, 300)} for _ in range(10)]
    result = convert_subgraph(model, "apu", calibration=feeds[2:], effort="fast")
    assert worst_snr(result, model, feeds[:2]) > 22


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (3, 3, 3, 3), (2, 1, 3, 4, 5)])
def test_affine_grid(size, corners):
    theta = floats(size[0], len(size) - 2, len(size) - 1)
    assert_op("AffineGrid", theta, ints(*size), align_corners=corners)


@pytest.mark.parametrize(
    ("image", "block", "windows", "attributes"),
    [
        ((7, 9), (3, 2), 4 * 3, {"strides": [2, 3], "pads": [1, 0, 2, 1], "dilations": [1, 2]}),
        ((4, 4), (2, 2), 9, {}),
        ((11,), (4,), 3, {"strides": [3]}),
        ((3, 4, 5), (2, 1, 3), 2 * 4 * 3, {}),
    ],
)
def test_col2im(image, block, windows, attributes):
    columns = floats(2, 3 * np.prod(block), windows)
    assert_op("Col2Im", columns, ints(*image), ints(*block), **attributes)


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 7, 8), {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}),
        ((4, 4, 4, 4), {"kernel_shape": [2, 2], "dilations": [2, 1], "storage_order": 1}),
        ((1, 2, 9), {"kernel_shape": [2], "strides": [2], "ceil_mode": 1}),
        ((1, 2, 3, 4, 5), {"kernel_shape": [2, 2, 3]}),
    ],
)
def test_max_pool_gives_the_first_of_equal_maxima(shape, attributes):
    assert_op("MaxPool", floats(*shape).round(), outputs=2, **attributes)


@pytest.mark.parametrize(
    ("window", "gathers"),
    [
        ("kernel_shape=[2,2], strides=[2,2]", 1),
        ("kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]", 2),
    ],
)
@pytest.mark.parametrize("shape", [(2, 3, 7, 10), (4, 4, 4, 4)])
def test_unpooling_other_values_at_a_pools_indices(window, gathers, shape):
    text = f"""g (float{list(shape)} x) => (float[] y) {{
        p, at = MaxPool<{window}>(x)
        q = Add(p, ramp)
        y = MaxUnpool<{window}>(q, at, size) }}"""
    model = parsed(text, ramp=floats(shape[3] // 2), size=ints(*shape))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert_same(model, {"x": floats(*shape)})
    assert op_names(model).count("gather") == gathers
    assert "max" not in op_names(model)


@pytest.mark.parametrize("live", [1, 2])
def test_unpooling_at_any_indices(live):
    indices = np.random.default_rng(0).integers(0, 48, (1, 2, 2, 3))
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    assert_op("MaxUnpool", floats(1, 2, 2, 3), indices, live=live, **window)
    operands = floats(1, 2, 2, 3), indices, ints(1, 2, 5, 7)
    assert_refused("disagree", "MaxUnpool", *operands, live=live, **window)
