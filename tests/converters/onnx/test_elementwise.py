"""Arithmetic, activations, normalizations and reductions."""

import numpy as np
import pytest

from npubridge.ir.ops import SPECS
from tests.converters.onnx.cases import (
    IMAGES,
    assert_op,
    assert_refused,
    assert_same,
    floats,
    ints,
    one_op,
    op_names,
    parsed,
    run_file,
)
from tests.support import Net, exact, op_counts

WIDE = np.float32([-200, -30, -3, -1e-3, 0, 1e-3, 0.5, 3, 30, 200])


@pytest.mark.parametrize(
    "op_type", ["Mish", "Softplus", "Softsign", "Selu", "Celu", "Elu", "Gelu", "HardSwish", "Erf"]
)
def test_activations_hold_far_from_zero(op_type):
    assert_op(op_type, WIDE)


@pytest.mark.parametrize("op_type", ["Elu", "Celu", "LeakyRelu", "ThresholdedRelu"])
@pytest.mark.parametrize("alpha", [-2.0, 0.3, 2.0])
def test_alpha(op_type, alpha):
    assert_op(op_type, floats(3, 4), alpha=alpha)


@pytest.mark.parametrize(
    ("op_type", "options"),
    [("Mish", {}), ("Softsign", {}), ("Selu", {}), ("Celu", {"alpha": 2.0}), ("LRN", {"size": 3})],
)
def test_decompositions_have_integer_kernels(op_type, options):
    model, _ = one_op(op_type, floats(1, 4, 3, 3), **options)
    assert all("int8" in SPECS[name].kernels for name in op_names(model))


@pytest.mark.parametrize("shape", IMAGES)
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("options", [{}, {"axis": 2}])
def test_softmax_before_and_after_opset_13(shape, opset, op_type, options):
    assert_op(op_type, floats(*shape), opset=opset, **options)


def test_clip_in_all_its_forms():
    x, low, high = floats(3, 4), np.float32(-0.5), np.float32(0.25)
    assert_op("Clip", x, opset=9, min=-0.5)
    assert_op("Clip", x, None, high)
    assert_op("Clip", x, high, low)
    assert_op("Clip", x, low, high, live=3)
    assert_op("Clip", ints(-4, 0, 9), np.int64(-1), np.int64(2))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Div", "Mod", "Fmod", "Less"])
@pytest.mark.parametrize("live", [1, 2])
def test_integer_arithmetic_has_the_signs_and_overflow_of_onnx(dtype, op_type, live):
    x, y = np.array([[7, -7, 7, -7, 6, 0, 120], [2, 2, -2, -2, -3, 5, 100]]).astype(dtype)
    if op_type == "Fmod":
        assert_op("Mod", x, y, live=live, fmod=1)
    else:
        assert_op(op_type, x, y, live=live)


def test_int64_indices_can_be_divided():
    text = """g (float[2,12] x) => (row, column, last) {
        values, places = TopK(x, five)
        row = Div(places, five)
        column = Mod(places, five)
        last = ArgMax <axis = 1> (places)
    }"""
    assert_same(parsed(text, five=ints(5)), {"x": floats(2, 12)})


@pytest.mark.parametrize("op_type", ["Neg", "Abs", "Sign"])
def test_unary_ops_of_integers(op_type):
    assert_op(op_type, np.int32([-9, 0, 4]))


def test_integer_division_by_zero_is_refused():
    assert_refused("divided by zero", "Div", ints(1, 2), ints(1, 0))


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 1, 1), (2, 1, 1, 1, 1)])
@pytest.mark.parametrize("op_type", ["Mul", "Div", "Max", "Less"])
def test_operands_broadcast_from_the_right(op_type, shape):
    assert_op(op_type, floats(4, 4, 4, 4), floats(*shape))


@pytest.mark.parametrize("op_type", ["And", "Or", "Xor"])
def test_logic(op_type):
    assert_op(op_type, floats(3, 4) > 0, floats(4) > 0, live=2)


def test_where_broadcasts_all_three():
    assert_op("Where", floats(3, 1) > 0, floats(4), floats(2, 1, 1), live=3)


def test_a_cast_to_a_type_that_tflite_lacks_is_refused():
    assert_refused("cannot compute in uint32", "Cast", floats(3), to=12)


def test_an_unknown_attribute_is_refused():
    assert_refused("'broadcast'", "Add", floats(3), floats(3), broadcast=1)


@pytest.mark.parametrize("shape", IMAGES)
def test_normalizations(shape):
    x, channels = floats(*shape), shape[1]
    scale, bias, mean, variance = floats(4, channels)
    assert_op("BatchNormalization", x, scale, bias, mean, variance**2, epsilon=0.1)
    assert_op("InstanceNormalization", x, scale, bias)
    assert_op("GroupNormalization", x, scale, bias, num_groups=2)
    assert_op("LayerNormalization", x, *floats(2, *shape[2:]), axis=2, outputs=3)
    assert_op("RMSNormalization", x, floats(shape[3]), opset=23)
    assert_op("LpNormalization", x, axis=1, p=1)
    assert_op("LRN", x * 9, size=3, beta=0.6, alpha=0.1)


def test_batch_norm_with_statistics_for_each_position():
    scale, bias, mean, variance = floats(4, 3, 5)
    operands = floats(2, 3, 5), scale, bias, mean, variance**2
    assert_op("BatchNormalization", *operands, opset=7, spatial=0)


def test_group_norm_with_a_scale_for_each_group():
    x, (scale, bias) = floats(2, 6, 5), floats(2, 3)
    (old,) = run_file(*one_op("GroupNormalization", x, scale, bias, num_groups=3, opset=18))
    (new,) = run_file(
        *one_op("GroupNormalization", x, scale.repeat(2), bias.repeat(2), num_groups=3)
    )
    np.testing.assert_allclose(old, new, atol=1e-6)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_norm_as_exporters_spell_it_needs_no_transpose(groups):
    def model(scale, bias):
        net = Net()
        grouped = net.Reshape(net.conv(net.input(2, 3, 4, 5), 3, 6), [0, groups, -1])
        normalized = net.Reshape(net.InstanceNormalization(grouped, scale, bias), [2, 6, 4, 5])
        return net.model(net.conv(normalized, 6, 3, k=3))

    assert not op_counts(exact(model(*np.float32([[1] * groups, [0] * groups]))))["TRANSPOSE"]
    exact(model(*floats(2, groups)))


def test_training_mode_is_refused():
    operands = floats(2, 3, 5), *np.abs(floats(4, 3))
    assert_refused("for inference", "BatchNormalization", *operands, training_mode=1)
    assert_refused("for inference", "Dropout", floats(3), np.float32(0.5), True)


@pytest.mark.parametrize("shape", IMAGES)
@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "Prod", "L1", "L2", "LogSumExp"])
def test_reductions_with_axes_as_attribute_and_as_input(shape, kind):
    assert_op(f"Reduce{kind}", floats(*shape), opset=11, axes=[1, -1], keepdims=0)
    assert_op(f"Reduce{kind}", floats(*shape), ints(2))


def test_log_sum_exp_does_not_overflow():
    assert_op("ReduceLogSumExp", WIDE)


def test_reductions_of_integers_and_booleans():
    assert_op("ReduceMean", np.int32([[-7, 0], [7, 0]]), ints(1))
    assert_op("ReduceMax", floats(4, 3) > 1, ints(1))


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_ties_between_extremes(op_type, last):
    assert_op(op_type, floats(3, 9, 2).round().clip(-1, 1), axis=1, select_last_index=last)


def test_top_k_in_old_and_new_form():
    assert_op("TopK", floats(3, 5, 4), opset=9, outputs=2, axis=1, k=2)
    assert_op("TopK", floats(3, 5, 4), ints(3), outputs=2, axis=1, largest=0)
