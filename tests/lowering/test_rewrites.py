"""Each rewrite, on a target that needs it: one NPU subgraph, and the right values."""

import numpy as np
import pytest

from npubridge import get_target
from npubridge.lowering.alternatives import ALTERNATIVES
from tests.support import (
    Net,
    assert_rewritten_graph_agrees,
    exact,
    fired,
    on_npu,
    op_counts,
    quantized,
)

IMAGE = (1, 6, 12, 10)
POOL = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
NO_PRELU = get_target("edgetpu").derive("no-prelu", without_ops=["PRELU"])
NO_TANH = get_target("edgetpu").derive("no-tanh", without_ops=["TANH"])
NO_RESIZE = get_target("apu").derive("no-resize", without_ops=["RESIZE_NEAREST_NEIGHBOR"])


def shuffled(count):
    return np.random.default_rng(0).permutation(count)


def resize(n, x, height, width, mode):
    return n.Resize(x, "", np.float32([1, 1, height, width]), mode=mode)


def pool(n, x, size, stride, pad=0):
    return n.AveragePool(x, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[pad] * 4)


# The rule, the targets that need it, the input's shape, and the graph.
CASES = [
    ("hard_swish_as_product", "edgetpu xnnpack", IMAGE, lambda n, x: n.HardSwish(x)),
    ("gelu_as_cubic", "apu-legacy edgetpu", IMAGE, lambda n, x: n.Gelu(x)),
    ("softplus_by_exp", "ethos-u", IMAGE, lambda n, x: n.Softplus(x)),
    ("softplus_by_sigmoid", "edgetpu", IMAGE, lambda n, x: n.Softplus(x)),
    ("tanh_as_sigmoid", NO_TANH, IMAGE, lambda n, x: n.Tanh(x)),
    ("leaky_relu_as_prelu", "edgetpu", IMAGE, lambda n, x: n.LeakyRelu(x, alpha=0.2)),
    ("slopes_as_relu", "apu-legacy edgetpu", IMAGE, lambda n, x: n.Abs(x)),
    ("slopes_as_relu", "edgetpu", IMAGE, lambda n, x: n.PRelu(x, n.normal(6, 12, 1))),
    ("slopes_as_relu", NO_PRELU, IMAGE, lambda n, x: n.LeakyRelu(x, alpha=0.2)),
    ("decompose_hard_sigmoid", "apu edgetpu ethos-u xnnpack", IMAGE, lambda n, x: n.HardSigmoid(x)),
    ("erf_as_tanh", "apu edgetpu ethos-u xnnpack", IMAGE, lambda n, x: n.Erf(x)),
    ("sqrt_as_rsqrt", "ethos-u", IMAGE, lambda n, x: n.Sqrt(n.Add(n.Abs(x), 1))),
    ("div_as_rsqrt", "ethos-u", IMAGE, lambda n, x: n.Div(x, n.Add(n.Abs(x), 1))),
    ("clip_as_add", "xnnpack", IMAGE, lambda n, x: n.Relu(x)),
    ("clip_as_extremes", "apu edgetpu ethos-u", IMAGE, lambda n, x: n.Clip(x, 0.5, 2)),
    ("dense_as_conv", "apu edgetpu", (1, 24), lambda n, x: n.MatMul(x, n.normal(24, 5))),
    ("dense_as_conv", "apu edgetpu", (2, 3, 24), lambda n, x: n.MatMul(x, n.normal(24, 5))),
    ("dense_in_parts", "apu", (1, 9000), lambda n, x: n.MatMul(x, n.normal(9000, 90))),
    ("merge_axes", "ethos-u", IMAGE, lambda n, x: n.ReduceMean(x, [1])),
    ("merge_axes", "edgetpu", (8, 4), lambda n, x: n.ReduceMax(x, [0])),
    ("transpose_in_steps", "edgetpu", IMAGE, lambda n, x: n.SpaceToDepth(x, blocksize=2)),
    ("constant_as_addend", "edgetpu", IMAGE, lambda n, x: n.Concat(n.normal(*IMAGE), x, axis=2)),
    ("concat_as_tree", "xnnpack", IMAGE, lambda n, x: n.Concat(*[x, n.Tanh(x)] * 4, axis=1)),
    ("pad_with_edges", "edgetpu xnnpack", IMAGE, lambda n, x: n.MaxPool(x, **POOL)),
    ("pad_as_addend", "edgetpu", IMAGE, lambda n, x: n.Pad(x, [0, 0, 1, 2, 0, 1, 0, 1], 1.5)),
    (
        "reflect_as_takes",
        "apu edgetpu",
        IMAGE,
        lambda n, x: n.Pad(x, [0, 0, 2, 1] * 2, mode="reflect"),
    ),
    (
        "take_as_dense",
        "edgetpu ethos-u xnnpack",
        (1, 20, 3, 3),
        lambda n, x: n.Gather(x, shuffled(20), axis=1),
    ),
    (
        "take_as_dense",
        "edgetpu ethos-u xnnpack",
        IMAGE,
        lambda n, x: n.Slice(x, [1], [6], [1], [2]),
    ),
    (
        "take_as_many_slices",
        "edgetpu ethos-u",
        IMAGE,
        lambda n, x: n.Slice(x, [-1], [-99], [2], [-1]),
    ),
    (
        "take_as_transposed_dense",
        "edgetpu ethos-u",
        (1, 2, 90, 3),
        lambda n, x: n.Gather(x, shuffled(90), axis=2),
    ),
    (
        "stride_as_reshape",
        "xnnpack",
        IMAGE,
        lambda n, x: n.Slice(x, [1, 0], [12, 10], [2, 3], [2, 3]),
    ),
    ("stride_as_pool", "edgetpu", IMAGE, lambda n, x: n.Slice(x, [1, 0], [12, 10], [2, 3], [2, 3])),
    (
        "transpose_in_tiles",
        "edgetpu",
        (1, 61, 40, 30),
        lambda n, x: n.Transpose(n.Tanh(x), perm=[0, 3, 1, 2]),
    ),
    ("resize_as_repeats", "ethos-u", IMAGE, lambda n, x: resize(n, x, 3, 2, "nearest")),
    ("resize_as_repeats", NO_RESIZE, IMAGE, lambda n, x: resize(n, x, 2, 2, "nearest")),
    ("resize_in_tiles", "edgetpu", (1, 5, 64, 64), lambda n, x: resize(n, x, 6, 6, "linear")),
    ("resize_as_products", "ethos-u", IMAGE, lambda n, x: resize(n, x, 1.5, 0.5, "linear")),
    ("pool_in_stages", "apu", (1, 3, 36, 48), lambda n, x: pool(n, n.Add(x, 1), 24, 12)),
    ("large_average_as_means", "apu ethos-u", (1, 3, 24, 36), lambda n, x: pool(n, x, 12, 12)),
    ("matmul_as_products", "apu-legacy edgetpu", (1, 2, 6, 6), lambda n, x: n.MatMul(x, n.Tanh(x))),
    ("average_as_depthwise", "xnnpack", IMAGE, lambda n, x: pool(n, x, 3, 1, 1)),
    ("large_average_as_means", "ethos-u", IMAGE, lambda n, x: pool(n, x, 9, 1, 4)),
    ("padding_as_op", "ethos-u", IMAGE, lambda n, x: n.conv(x, 6, 4, 5, 4, auto_pad="SAME_UPPER")),
    ("padding_as_op", "apu", IMAGE, lambda n, x: n.conv(x, 6, 4, 5, p=16, dilations=[8, 8])),
    ("ungroup", "apu edgetpu", (1, 96, 4, 4), lambda n, x: n.conv(x, 96, 12, 3, p=1, group=6)),
    ("depthwise_as_conv", "apu", IMAGE, lambda n, x: n.conv(x, 6, 6, 9, p=4, group=6)),
    ("depthwise_as_conv", "apu", IMAGE, lambda n, x: pool(n, x, 9, 1, 4)),
    ("dilation_as_zeros", "apu edgetpu", IMAGE, lambda n, x: n.conv(x, 6, 4, 3, dilations=[3, 2])),
    ("patches_as_channels", "apu", (1, 3, 41, 42), lambda n, x: n.conv(x, 3, 4, 20, 20)),
    ("stride_as_slice", "apu", IMAGE, lambda n, x: n.conv(x, 6, 4, 3, 6, 1)),
    ("stride_as_slice", "apu ethos-u", IMAGE, lambda n, x: n.conv(x, 6, 6, 3, 5, group=6)),
    (
        "conv_transpose_as_conv",
        "ethos-u",
        IMAGE,
        lambda n, x: n.ConvTranspose(x, n.normal(6, 2, 4, 5), strides=[3, 4], pads=[1, 0, 0, 1]),
    ),
    ("mean_in_stages", "edgetpu", (1, 2, 100, 90), lambda n, x: n.GlobalAveragePool(n.Add(x, 1))),
    (
        "mean_in_stages",
        "edgetpu ethos-u",
        (1, 2, 9000),
        lambda n, x: n.ReduceMean(n.Add(x, 1), [2]),
    ),
    ("reduction_as_dense", "apu-legacy", IMAGE, lambda n, x: n.ReduceSum(x, [1])),
    ("sum_as_mean", "apu-legacy", IMAGE, lambda n, x: n.ReduceSum(n.Add(x, 1), [2, 3])),
    ("decompose_tile", "apu edgetpu ethos-u xnnpack", IMAGE, lambda n, x: n.Tile(x, [1, 1, 3, 2])),
]


@pytest.mark.parametrize(
    ("name", "target", "shape", "build"),
    [
        pytest.param(name, target, *rest, id=f"{name}-{get_target(target).name}")
        for name, targets, *rest in CASES
        for target in (targets.split() if isinstance(targets, str) else [targets])
    ],
)
def test_rewrite_keeps_the_graph_on_the_npu(name, target, shape, build):
    net = Net(20)
    model = net.model(build(net, net.input(*shape)))
    assert_rewritten_graph_agrees(model, target=target, io_layout="nhwc")
    assert fired(on_npu(model, target))[name]


def test_every_alternative_has_a_case():
    assert {rule.name for rule in ALTERNATIVES} - {case[0] for case in CASES} == {
        "decompose_gelu",
        "gelu_as_sigmoid",
    }


def test_float_files_get_only_exact_rewrites():
    net = Net(20)
    x = net.input(*IMAGE)
    result = exact(net.model(net.Gelu(x, approximate="tanh"), net.Gelu(x)), "apu-legacy")
    assert (fired(result)["decompose_gelu"], op_counts(result)["GELU"]) == (1, 1)
    assert not any(rule.approximate for rule in result.report.rewrites)


def test_rewrite_that_cures_nothing_is_not_made():
    net = Net()
    target = get_target("edgetpu").derive("no-products", without_ops=["MUL"])
    result = quantized(net.model(net.HardSwish(net.input(1, 3, 4, 5))), target)
    assert op_counts(result) == {"HARD_SWISH": 1}


def test_uint8_keeps_fully_connected():
    net = Net()
    model = net.model(net.MatMul(net.input(1, 24), net.normal(24, 5)))
    result = on_npu(model, "apu", precision="uint8", io_dtype="uint8")
    assert op_counts(result) == {"FULLY_CONNECTED": 1}


def test_int16_clips_to_the_unit_interval_in_an_add():
    net = Net()
    model = net.model(net.Clip(net.input(*IMAGE), -1, 1))
    assert op_counts(on_npu(model, "ethos-u", precision="int16")) == {"QUANTIZE": 2, "ADD": 1}
