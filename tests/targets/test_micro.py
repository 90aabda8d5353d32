"""Ethos-U files with CPU ops, integers and truth values: Vela and TFLite Micro must take them."""

import numpy as np
import pytest
from onnx import TensorProto

from npubridge import convert_subgraph
from npubridge.targets.arm.micro import TFLITE_MICRO
from tests.support import Net, fired, op_counts, oracle, random_feeds, snr, worst_snr
from tests.targets.judges import assert_micro_agrees, assert_vela_agrees
from tests.targets.one_ops import one_ops

GENERATIONS = ["ethos-u55", "ethos-u85"]


def normal(*shape):
    return lambda random: random.normal(size=shape).astype(np.float32)


def whole(dtype, low, high, *shape):
    return lambda random: random.integers(low, high, shape).astype(dtype)


def converted(build, target, precision="int8", options=None, **samplers):
    """The result, and fresh feeds with ONNX Runtime's outputs. Inputs are named by `samplers`."""
    net, random = Net(20), np.random.default_rng(0)
    feeds = [{name: sample(random) for name, sample in samplers.items()} for _ in range(40)]
    inputs = [net.input(*value.shape, name=name) for name, value in feeds[0].items()]
    model = net.model(build(net, *inputs))
    for port in model.graph.input:
        kind = feeds[0][port.name].dtype.name.replace("float32", "float")
        port.type.tensor_type.elem_type = getattr(TensorProto, kind.upper())
    options = {"precision": precision, "effort": "fast", **(options or {})}
    result = convert_subgraph(model, target, calibration=feeds[:32], **options)
    fresh = feeds[32:]
    wanted = np.stack([next(iter(each.values())) for each in oracle(model, fresh)])
    got = np.stack([next(iter(result.run(feed).values())) for feed in fresh])
    return result, list(fresh[0].values()), wanted, got


def assert_runs_on_the_device(result, inputs, tolerance=0.0):
    assert not [warning for warning in result.report.warnings if "TFLite Micro" in warning]
    assert_vela_agrees(result)
    assert_micro_agrees(result, inputs, tolerance)


@pytest.mark.parametrize("target", GENERATIONS)
@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_token_ids_pass_as_int32(target, precision):
    def build(n, ids):
        shifted = n.Add(ids, np.int64(2))
        return n.MatMul(n.Gather(n.normal(40, 16), shifted), n.normal(16, 8))

    result, inputs, wanted, got = converted(
        build, target, precision, ids=whole("int64", 0, 38, 1, 6)
    )
    (port,) = result.report.inputs
    assert (port.dtype, port.source_dtype) == ("int32", "int64")
    assert any("int32 in the file" in note for note in result.report.notes)
    assert snr(wanted, got) > 25
    if target == "ethos-u85":  # It gathers on the NPU, in types that the CPU need not have.
        assert {op.op for op in result.report.cpu_ops} <= {"CAST"}
        assert_vela_agrees(result)
    else:
        assert_runs_on_the_device(result, inputs, 0.1)


@pytest.mark.parametrize("target", GENERATIONS)
def test_truth_values_pass_as_int8(target):
    def build(n, x, keep):
        return n.Greater(n.Where(keep, x, -3), 0.5)

    samplers = {"x": whole("float32", -2, 3, 2, 8), "keep": whole("bool", 0, 2, 2, 8)}
    result, inputs, wanted, got = converted(build, target, **samplers)
    assert [port.dtype for port in (result.report.inputs[1], *result.report.outputs)] == [
        "int8"
    ] * 2
    np.testing.assert_array_equal(got, wanted)
    assert_runs_on_the_device(result, inputs)


@pytest.mark.parametrize("target", GENERATIONS)
@pytest.mark.parametrize(
    "options",
    [{}, {"keep_float": ["ArgMax"]}, {"precision": "int16"}],
    ids=["int8", "float", "int16"],
)
def test_arg_max_with_a_reshape_after_it(target, options):
    def build(n, x):
        return n.ArgMax(x, axis=2, keepdims=1)

    result, inputs, wanted, got = converted(
        build, target, options=options, x=whole("float32", -9, 9, 1, 6, 5)
    )
    np.testing.assert_array_equal(got, wanted)
    assert_runs_on_the_device(result, inputs)


def test_the_u85_hands_its_truth_values_to_the_cpu_as_integers():
    result, inputs, wanted, got = converted(
        lambda n, a: n.Less(a, np.int32(3)), "ethos-u85", a=whole("int32", 0, 6, 4, 8)
    )
    placed = [(op.dtype, op.device) for op in result.report.ops]
    assert placed == [("bool", "npu"), ("int32", "npu"), ("int8", "cpu")]
    np.testing.assert_array_equal(got, wanted)
    assert_runs_on_the_device(result, inputs)


FLOAT_OPS = {
    "SIGN": lambda n, x: n.Sign(x),
    "POW": lambda n, x: n.Concat(n.Pow(n.Abs(x), 1.7), n.Pow(x, -5), n.Pow(2, x), axis=0),
    "REDUCE_PROD": lambda n, x: n.ReduceProd(x, [0, 1]),
    "HARD_SWISH": lambda n, x: n.HardSwish(x),
}


@pytest.mark.parametrize("name", FLOAT_OPS)
def test_float_ops_that_the_device_lacks_are_decomposed_exactly(name):
    net = Net(20)
    used = {node.op_type for node in net.model(FLOAT_OPS[name](net, net.input(2, 7))).graph.node}
    options = {"keep_float": sorted(used)}
    result, inputs, wanted, got = converted(
        FLOAT_OPS[name], "ethos-u", options=options, x=normal(2, 7)
    )
    assert name not in op_counts(result)
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)
    assert_runs_on_the_device(result, inputs, 1e-6)


def test_a_power_of_one_for_each_channel_is_the_value_itself():
    def build(n, x):
        return n.Pow(x, np.ones(7, np.float32))

    result, inputs, wanted, got = converted(build, "ethos-u", x=normal(2, 7))
    assert snr(wanted, got) > 30
    assert_runs_on_the_device(result, inputs, 1e-6)


@pytest.mark.parametrize("target", GENERATIONS)
def test_integer_ops_that_the_device_lacks_are_decomposed_exactly(target):
    def build(n, a, b):
        divisor = n.Sub(n.Mul(b, np.int32(12)), np.int32(7))
        return n.Where(n.Less(a, b), n.Mod(a, divisor), n.Div(a, divisor))

    samplers = {"a": whole("int32", -99, 99, 4, 8), "b": whole("int32", 0, 2, 4, 8)}
    result, inputs, wanted, got = converted(build, target, **samplers)
    np.testing.assert_array_equal(got, wanted)
    assert_runs_on_the_device(result, inputs)


@pytest.mark.parametrize("precision", ["int8", "uint8", "int16"])
def test_a_minimum_is_the_negated_maximum_of_the_negated_values(precision):
    def build(n, x):
        return n.Reshape(n.ReduceMin(x, [0]), [1, 1, 2, 2, 2])

    result, _, wanted, got = converted(build, "ethos-u", precision, x=normal(5, 8))
    assert "REDUCE_MIN" not in op_counts(result)
    assert snr(wanted, got) > 30


def test_a_uint8_file_quantizes_its_float_input_by_way_of_int8():
    def bounded(random):
        return random.uniform(-1, 1, (1, 8)).astype(np.float32)

    result, _, wanted, got = converted(
        lambda n, x: n.MatMul(x, n.normal(8, 4)), "ethos-u", "uint8", x=bounded
    )
    assert [op.dtype for op in result.report.ops if op.op == "QUANTIZE"] == ["int8", "uint8"]
    assert snr(wanted, got) > 25
    assert not result.report.warnings
    assert_vela_agrees(result)


def test_an_op_with_no_form_is_named_in_a_warning():
    def build(n, x):
        return n.TopK(n.MatMul(x, n.normal(8, 8)), [3], outputs=2, name="best")[0]

    result, *_ = converted(build, "ethos-u", x=normal(1, 8))
    (warning,) = (each for each in result.report.warnings if "TFLite Micro" in each)
    assert "TOPK_V2" in warning
    assert "'best'" in warning


@pytest.mark.parametrize("target", ["apu", "edgetpu", "ethos-u"])
@pytest.mark.parametrize("precision", ["int8", "uint8"])
@pytest.mark.parametrize("classes", [3, 128])
def test_a_class_map_from_bytes_to_bytes_stays_on_the_npu(target, precision, classes):
    """The scores are whole numbers with many ties, so the first maximum must win exactly."""

    def build(n, x):
        best = n.ArgMax(n.Cast(x, to=TensorProto.FLOAT), axis=3, keepdims=0)
        return n.Cast(best, to=TensorProto.UINT8)

    def scores(random):
        return random.choice(
            np.uint8([0, 1, 254, 255]), (1, 4, 5, classes), p=[0.9, 0.06, 0.02, 0.02]
        )

    result, _, wanted, got = converted(build, target, precision, {"strict": True}, x=scores)
    np.testing.assert_array_equal(got, wanted, strict=True)
    if target == "ethos-u":
        assert_vela_agrees(result)


def test_no_int16_bilinear_resize_is_left_to_the_device():
    net = Net()
    scales = np.float32([1, 1, 3, 3])
    model = net.model(net.Resize(net.input(1, 4, 6, 5), "", scales, mode="linear"))
    feeds = random_feeds(model, 4)
    options = {"precision": "int16", "effort": "fast", "cpu": ["Resize"], "io_layout": "nhwc"}
    result = convert_subgraph(model, "ethos-u55", calibration=feeds, **options)
    assert_micro_agrees(result, [np.moveaxis(feeds[0]["x"], 1, 3)], tolerance=0.01)
    assert not TFLITE_MICRO.has_kernel(one_ops()["int16: resize False 0 1"])


@pytest.mark.parametrize(("length", "pads"), [(16000, [0, 0]), (4003, [0, 0]), (4001, [3, 4])])
def test_vela_finishes_a_large_stride_over_a_long_signal(length, pads):
    net = Net()
    y = net.Conv(net.input(1, 1, length), net.normal(8, 1, 10), strides=[5], pads=pads)
    model = net.model(y)
    result = convert_subgraph(model, "ethos-u", calibration=random_feeds(model, 8), effort="fast")
    assert fired(result)["samples_as_channels"]
    assert worst_snr(result, model, random_feeds(model, 2, seed=2)) > 25
    assert not [warning for warning in result.report.warnings if "Vela" in warning]
