"""Fusions into convolutions and matrix products."""

import numpy as np
import pytest

from npubridge import convert_subgraph
from tests.support import Net, exact, fired, op_counts, operators, random_feeds, worst_snr


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def x(net):
    return net.input(1, 4, 6, 5)


@pytest.mark.parametrize("first_bias", [False, True])
@pytest.mark.parametrize("second_bias", [False, True])
def test_conv_and_pointwise_become_one(net, x, first_bias, second_bias):
    y = net.conv(x, 4, 8, k=3, s=2, p=[0, 1, 1, 1], bias=first_bias)
    result = exact(net.model(net.Relu(net.conv(y, 8, 6, bias=second_bias))))
    assert (op_counts(result), fired(result)["conv_pointwise"]) == ({"CONV_2D": 1}, 1)
    assert {"Conv_0", "Conv_1"} <= set(result.report.ops[0].sources)


UNFUSABLE = {
    "activation between": lambda n, y: [n.conv(n.Relu(y), 8, 6)],
    "stride": lambda n, y: [n.conv(y, 8, 6, s=2)],
    "padding": lambda n, y: [n.conv(y, 8, 6, p=1)],
    "3x3": lambda n, y: [n.conv(y, 8, 6, k=3)],
    "groups": lambda n, y: [n.conv(y, 8, 6, group=2)],
    "more work": lambda n, y: [n.conv(y, 8, 11)],
    "second reader": lambda n, y: [n.conv(y, 8, 6), n.Tanh(y)],
    "graph output": lambda n, y: [n.conv(y, 8, 6), y],
}


@pytest.mark.parametrize("case", UNFUSABLE)
def test_conv_and_pointwise_stay_apart(net, x, case):
    result = exact(net.model(*UNFUSABLE[case](net, net.conv(x, 4, 8, k=3))))
    assert (op_counts(result)["CONV_2D"], fired(result)["conv_pointwise"]) == (2, 0)


def test_wider_pointwise_is_fused_while_the_work_does_not_rise(net, x):
    # 36 * 10 multiply-accumulates a position, against 36 * 8 + 8 * 10.
    assert fired(exact(net.model(net.conv(net.conv(x, 4, 8, k=3), 8, 10))))["conv_pointwise"] == 1


def test_no_fusion_crosses_a_pinned_scale(net, x):
    codes = net.QuantizeLinear(net.conv(x, 4, 8, k=3), 0.03, np.int8(0))
    model = net.model(net.conv(net.DequantizeLinear(codes, 0.03, np.int8(0)), 8, 6))
    result = convert_subgraph(model, calibration=random_feeds(model, 64), effort="fast")
    assert worst_snr(result, model, random_feeds(model, 8, seed=2)) > 30
    first, _ = (outputs[0] for name, _, _, outputs in operators(result) if name == "CONV_2D")
    assert first.quantization.scale[0] == np.float32(0.03)


@pytest.mark.parametrize("side", [1, -1])
def test_constant_addend_becomes_the_bias(net, side):
    y = net.MatMul(net.input(2, 3, 4), net.normal(4, 5))
    result = exact(net.model(net.Add(*[y, net.normal(5)][::side])))
    assert (op_counts(result), fired(result)["matmul_add"]) == ({"FULLY_CONNECTED": 1}, 1)


@pytest.mark.parametrize("trans_a", [0, 1])
@pytest.mark.parametrize("trans_b", [0, 1])
def test_transposed_operands_and_alpha(net, trans_a, trans_b):
    y = net.Gemm(net.input(4, 4), net.normal(4, 4), transA=trans_a, transB=trans_b, alpha=0.3)
    counts = op_counts(exact(net.model(net.Add(net.normal(4), y))))
    assert (counts["FULLY_CONNECTED"], counts["TRANSPOSE"], counts.total()) == (
        1,
        trans_a,
        1 + trans_a,
    )


@pytest.mark.parametrize("side", [1, -1])
def test_own_input_as_addend_joins_the_weights(net, side):
    x = net.input(2, 3, 4)
    result = exact(net.model(net.Add(*[net.MatMul(x, net.normal(4, 4)), x][::side])))
    assert (op_counts(result), fired(result)["matmul_add"]) == ({"FULLY_CONNECTED": 1}, 1)


@pytest.mark.parametrize("side", [1, -1])
def test_other_residual_is_one_add_with_the_activation(net, x, side):
    y = net.MatMul(net.input(1, 4, 6, 3), net.normal(3, 5))
    y = net.Relu(net.Add(*[y, net.conv(x, 4, 4)][::side]))
    result = exact(net.model(net.conv(y, 4, 2, k=3)))
    ops = result.report.ops
    (add,) = (op for op in ops if op.op == "ADD")
    assert ops[add.reads[0]].op == "FULLY_CONNECTED"
    assert (fired(result)["matmul_add"], op_counts(result)["RELU"]) == (1, 0)


def test_addend_stays_if_the_product_has_another_reader(net):
    y = net.MatMul(net.input(3, 4), net.normal(4, 5))
    result = exact(net.model(net.Add(y, net.normal(5)), y))
    assert (op_counts(result), fired(result)["matmul_add"]) == ({"FULLY_CONNECTED": 1, "ADD": 1}, 0)


def test_addend_that_varies_by_row_is_no_bias(net):
    y = net.Add(net.MatMul(net.input(4, 4), net.normal(4, 4)), net.normal(4, 1))
    assert op_counts(exact(net.model(y))) == {"FULLY_CONNECTED": 1, "ADD": 1}


def test_attention_scale_and_transpose_vanish(net):
    x = net.input(2, 5, 4)
    query, key = (net.MatMul(x, net.normal(4, 3)) for _ in range(2))
    result = exact(net.model(net.Div(net.MatMul(query, net.Transpose(key, perm=[0, 2, 1])), 1.7)))
    assert op_counts(result) == {"FULLY_CONNECTED": 2, "BATCH_MATMUL": 1}
    assert fired(result)["scale_into_matmul"] == fired(result)["transpose_into_matmul"] == 1


def test_batch_norm_and_scalars_join_the_convolution_before(net, x):
    y = net.BatchNormalization(
        net.conv(x, 4, 3, k=3, p=1), *net.normal(3, 3), np.float32([1, 2, 3])
    )
    result = exact(net.model(net.Sub(net.Mul(y, -2), 1.5)))
    assert op_counts(result) == {"CONV_2D": 1}
    assert fired(result)["affine_into_producer"] >= 2


@pytest.mark.parametrize("group", [1, 2, 4])
@pytest.mark.parametrize("shape", [(), (4, 1, 1)])
@pytest.mark.parametrize("pad", [0, 1])
def test_affine_joins_the_convolution_after_but_borders_see_zeros(net, x, group, shape, pad):
    y = net.Add(net.Mul(x, np.asarray(net.normal(*shape))), np.asarray(net.normal(*shape)))
    result = exact(net.model(net.conv(y, 4, 8, k=3, p=pad, group=group)))
    assert (op_counts(result)["ADD"], op_counts(result).total()) == (pad, 1 + pad)
    assert fired(result)["affine_into_reader"]


def test_chain_of_affines_becomes_two_ops(net, x):
    result = exact(net.model(net.Div(net.Add(net.Mul(net.Sub(x, 1), 3), 2), 5)))
    assert op_counts(result) == {"MUL": 1, "ADD": 1}
    assert fired(result)["merge_affines"]


@pytest.mark.parametrize(
    ("pads", "value", "mode", "fused"),
    [
        ([0, 0, 1, 1] * 2, 0, "constant", 1),
        ([0, 0, 1, 1] * 2, 1, "constant", 0),
        ([0, 0, 1, 1] * 2, 0, "reflect", 0),
        ([1, 0, 1, 1, 0, 0, 1, 1], 0, "constant", 0),
    ],
)
def test_only_spatial_zeros_join_a_convolution(net, x, pads, value, mode, fused):
    result = exact(net.model(net.conv(net.Pad(x, pads, value, mode=mode), 4, 3, k=3)))
    assert (fired(result)["pad_into_window"], op_counts(result).total()) == (fused, 2 - fused)


@pytest.mark.parametrize(
    ("before", "pool", "fused"),
    [("Relu", "MaxPool", 1), ("Tanh", "MaxPool", 0), ("Relu", "AveragePool", 0)],
)
def test_zeros_join_a_pool_only_if_they_never_count(net, x, before, pool, fused):
    y = net.Pad(getattr(net, before)(x), [0, 0, 1, 1] * 2)
    result = exact(net.model(getattr(net, pool)(y, kernel_shape=[3, 3])))
    assert (fired(result)["pad_into_window"], op_counts(result)["PAD"]) == (fused, 1 - fused)
