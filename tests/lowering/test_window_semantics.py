"""Padding, pooling and resizing mean what the source says, also where TFLite's own differ."""

import numpy as np
import pytest

from tests.support import Net, exact, op_counts, quantized


@pytest.mark.parametrize(
    ("window", "pads"),
    [
        ({"k": 7, "p": [3, 3, 3, 1]}, 1),
        ({"k": 3, "s": 2, "p": 1}, 1),
        ({"k": 3, "s": 2, "auto_pad": "SAME_LOWER"}, 1),
        ({"k": 3, "s": 2, "auto_pad": "SAME_UPPER"}, 0),
        ({"k": 3, "p": 1}, 0),
    ],
)
def test_same_padding_is_used_only_where_it_matches(window, pads):
    net = Net()
    counts = op_counts(exact(net.model(net.conv(net.input(1, 2, 8, 8), 2, 3, **window))))
    assert (counts["PAD"], counts.total()) == (pads, 1 + pads)


@pytest.mark.parametrize("target", ["xnnpack", "apu", "edgetpu", "ethos-u"])
def test_padding_never_wins_a_max_pool(target):
    net = Net()
    y = net.MaxPool(net.input(1, 1, 4, 4), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    feed = {"x": np.arange(-16, 0, dtype=np.float32).reshape(1, 1, 4, 4)}
    result = quantized(net.model(y), target, feeds=[feed], fresh=[feed], strict=True)
    np.testing.assert_allclose(result.run(feed)[y].ravel(), [-11, -9, -3, -1], atol=0.04)


@pytest.mark.parametrize(
    ("shape", "pad", "wanted"),
    [((1, 2, 15, 20), 0, (1, 2, 8, 10)), ((1, 1, 5, 5), 1, (1, 1, 3, 3))],
)
def test_ceil_mode_pads_the_end_and_drops_empty_windows(shape, pad, wanted):
    net = Net()
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [pad] * 4, "ceil_mode": 1}
    result = exact(net.model(net.MaxPool(net.input(*shape), **window)))
    assert result.report.outputs[0].source_shape == wanted
    assert op_counts(result)["MAX_POOL_2D"] == 1


def resized(scale, mode, places, rounding="round_prefer_floor"):
    net = Net()
    attributes = {"mode": mode, "coordinate_transformation_mode": places, "nearest_mode": rounding}
    scales = np.float32([1, 1, scale, scale])
    return net.model(net.Resize(net.input(1, 2, 3, 3), "", scales, **attributes))


PLACES = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]


@pytest.mark.parametrize("places", PLACES)
def test_linear_resize_uses_the_builtin_only_if_coordinates_agree(places):
    assert op_counts(exact(resized(2, "linear", places))) == {"RESIZE_BILINEAR": 1}
    # Scale 2.5 gives 7 pixels, but not those of scale 7/3, unless the corners decide.
    builtins = op_counts(exact(resized(2.5, "linear", places)))["RESIZE_BILINEAR"]
    assert builtins == (places == "align_corners")


@pytest.mark.parametrize("scale", [2, 2.5])
@pytest.mark.parametrize("places", PLACES)
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_resize_picks_the_same_pixels(scale, places, rounding):
    counts = op_counts(exact(resized(scale, "nearest", places, rounding)))
    if (scale, places, rounding) == (2, "asymmetric", "floor"):
        assert counts == {"RESIZE_NEAREST_NEIGHBOR": 1}
    assert not counts["RESIZE_BILINEAR"]
