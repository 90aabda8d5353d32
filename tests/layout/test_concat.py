"""The concat bridge: axes follow the layout, and all parts share one scale."""

import pytest

from tests.support import (
    Net,
    exact,
    flatbuffer,
    highest_rank,
    on_npu,
    op_counts,
    operators,
    quantized,
)


def assert_scales_are_shared(result):
    joins = [op for op in operators(result) if op[0] == "CONCATENATION"]
    assert joins
    for _, _, inputs, outputs in joins:
        params = [tensor.quantization for tensor in inputs + outputs]
        assert len({(each.scale[0], each.zeroPoint[0]) for each in params}) == 1


@pytest.mark.parametrize("negative", [False, True])
@pytest.mark.parametrize(("axis", "written"), [(0, 0), (1, 3), (2, 1), (3, 2)])
def test_axis_is_remapped_for_nhwc(axis, written, negative):
    net = Net()
    x = net.input(1, 4, 4, 4)
    model = net.model(net.Concat(net.conv(x, 4, 4), net.conv(x, 4, 4), axis=axis - 4 * negative))
    for result in (exact(model), quantized(model)):
        assert op_counts(result) == {"CONV_2D": 2, "CONCATENATION": 1}
        assert flatbuffer(result).subgraphs[0].operators[-1].builtinOptions.axis == written


@pytest.mark.parametrize(("rank", "axis"), [(r, a) for r in (1, 2, 3, 5, 6) for a in range(r)])
def test_any_rank_and_axis(rank, axis):
    net = Net()
    shape = [2, 3, 4, 5, 3, 2][:rank]
    parts = [net.input(*shape[:axis], extent, *shape[axis + 1 :]) for extent in (1, 3)]
    result = exact(net.model(net.Concat(*parts, axis=axis)))
    assert op_counts(result)["CONCATENATION"] == 1
    assert set(op_counts(result)) <= {"CONCATENATION", "RESHAPE"}
    assert highest_rank(result) <= 4


@pytest.mark.parametrize("target", ["xnnpack", "apu", "edgetpu", "ethos-u"])
@pytest.mark.parametrize("precision", ["int8", "uint8"])
def test_parts_may_be_inputs_constants_and_repeats(target, precision):
    net = Net()
    x, constant = net.input(1, 3, 4, 5), net.normal(1, 2, 4, 5)
    y = net.conv(x, 3, 4)
    model = net.model(net.Concat(constant, y, x, 2 * constant, y, net.input(1, 1, 4, 5), axis=1))
    result = on_npu(model, target, precision=precision, io_dtype=precision)
    assert_scales_are_shared(result)
    assert not op_counts(result)["TRANSPOSE"]


@pytest.mark.parametrize(("count", "joins"), [(1, 0), (5, 1), (6, 4), (40, 17)])
def test_any_number_of_parts(count, joins):
    net = Net()
    model = net.model(net.Concat(*(net.input(1, 2, 3, 4) for _ in range(count)), axis=1))
    assert op_counts(on_npu(model, "xnnpack"))["CONCATENATION"] == joins


def test_private_parts_need_no_requantize():
    net = Net()
    x = net.input(1, 3, 4, 4)
    result = quantized(
        net.model(net.Concat(net.conv(x, 3, 2), net.Mul(net.conv(x, 3, 2), 9), axis=1))
    )
    assert_scales_are_shared(result)
    assert op_counts(result) == {"CONV_2D": 2, "CONCATENATION": 1}


def test_only_the_part_with_a_fixed_scale_is_requantized():
    net = Net()
    x = net.input(1, 3, 4, 4)
    parts = net.conv(x, 3, 2), net.Sigmoid(net.conv(x, 3, 2)), net.conv(x, 3, 2)
    result = quantized(net.model(net.Concat(*parts, axis=1)))
    assert_scales_are_shared(result)
    ops = result.report.ops
    assert [ops[op.reads[0]].op for op in ops if op.op == "QUANTIZE"] == ["LOGISTIC"]
