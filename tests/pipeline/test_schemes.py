"""A precision for each op: op_precision, keep_float and mixed precision."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from npubridge.frontend.readers import read_model
from tests.quantize.test_search import kept, long_model, unseen_snr
from tests.support import (
    Net,
    fired,
    op_counts,
    operators,
    oracle,
    random_feeds,
    snr,
    worst_snr,
)
from tests.validation.conftest import named_python

LAYERS = ("stem", "block.0/conv", "block.1/conv", "head")


def chain():
    net = Net()
    x = net.input(1, 8, 6, 6)
    for name in LAYERS:
        x = net.Tanh(net.conv(x, 8, 8, k=3, p=1, name=name), name=f"{name}.act")
    return net.model(x)


def types_of(result, operator):
    return [op.dtype for op in result.report.ops if op.op == operator]


def convert(model, target="xnnpack", floor=22, **options):
    score, result = unseen_snr(model, target, **{"effort": "fast", **options})
    assert score > floor
    return result


@pytest.mark.parametrize(
    ("patterns", "wanted"),
    [
        ({"head": "int16"}, "int8 int8 int8 int16"),
        ({"block.*": "float32"}, "int8 float32 float32 int8"),
        ({"block.[1]/conv": "int16"}, "int8 int8 int16 int8"),
        ({"Conv": "int16"}, "int16 int16 int16 int16"),
        ({"CONV_2D": "float32"}, "float32 float32 float32 float32"),
        ({"*": "int16", "stem": "int8"}, "int8 int16 int16 int16"),
        ({"CONV_2D": "float32", "stem": "int16"}, "int16 float32 float32 float32"),
    ],
)
def test_patterns_choose_the_ops_and_the_last_one_wins(patterns, wanted):
    assert types_of(convert(chain(), op_precision=patterns), "CONV_2D") == wanted.split()


def test_keep_float_wins_over_op_precision():
    result = convert(chain(), op_precision={"CONV_2D": "int16"}, keep_float=["*.0/*"])
    assert types_of(result, "CONV_2D") == ["int16", "float32", "int16", "int16"]


def test_a_module_path_chooses_all_that_lies_in_it():
    model = chain()
    graph = read_model(model)
    for index in (2, 3):
        graph.nodes[index] = replace(graph.nodes[index], modules=("body", "body.first"))
    feeds = random_feeds(model, 16)
    for pattern in ("body", "body.f*"):
        result = convert_subgraph(graph, calibration=feeds, op_precision={pattern: "float32"})
        for operator in ("CONV_2D", "TANH"):
            assert types_of(result, operator) == ["int8", "float32", "int8", "int8"]
        assert worst_snr(result, model, random_feeds(model, 4, seed=2)) > 22


def test_a_glob_sends_ops_to_the_cpu():
    result = convert(chain(), "ethos-u", cpu=["block.?/conv"], io_layout="nhwc")
    assert [op.sources for op in result.report.cpu_ops] == [(name,) for name in LAYERS[1:3]]


@pytest.mark.parametrize("pattern", ["block.*/conv", "CONV_2D"])
def test_int8_ops_in_a_float_file(pattern):
    result = convert(chain(), precision="float32", op_precision={pattern: "int8"})
    ends = "int8" if pattern == "CONV_2D" else "float32"
    assert types_of(result, "CONV_2D") == [ends, "int8", "int8", ends]
    assert set(types_of(result, "TANH")) == {"float32"}
    with pytest.raises(ConversionError, match="calibration samples are needed"):
        convert_subgraph(chain(), precision="float32", op_precision={pattern: "int8"})


def test_a_float16_op_in_an_int8_file_has_half_weights():
    result = convert(chain(), op_precision={"head": "float16"})
    assert types_of(result, "CONV_2D") == ["int8"] * 3 + ["float32"]
    halves = [ins[0] for name, _, ins, _ in operators(result) if ins[0].type == 1]
    assert sorted(tuple(tensor.shape) for tensor in halves) == [(8,), (8, 3, 3, 8)]


@pytest.mark.parametrize(
    ("target", "patterns", "message"),
    [
        ("apu", {"neck*": "int8"}, "no node, op type or module"),
        ("edgetpu", {"*": "int16"}, "int16"),
    ],
)
def test_a_pattern_or_precision_that_cannot_apply_is_refused(target, patterns, message):
    with pytest.raises(ConversionError, match=message):
        convert(chain(), target, op_precision=patterns)


def erf_gelu(net, x):
    gate = net.Add(net.Erf(net.Div(x, 2**0.5)), 1)
    return net.Mul(net.Mul(x, gate), 0.5)


@pytest.mark.parametrize("target", ["apu", "edgetpu", "ethos-u"])
@pytest.mark.parametrize("pattern", ["Gelu", "GELU", "Erf"])
def test_a_gelu_in_float_is_exact_and_leaves_its_neighbours_on_the_npu(pattern, target):
    net = Net(20)
    x = net.MatMul(net.input(1, 6, 8), net.normal(8, 16, scale=0.4))
    x = erf_gelu(net, x) if pattern == "Erf" else net.Gelu(x)
    model = net.model(net.MatMul(x, net.normal(16, 8)))
    result = convert(model, target, 28, keep_float=[pattern])
    assert not any(rule.approximate for rule in result.report.rewrites)
    products = [op for op in result.report.ops if op.op in ("CONV_2D", "FULLY_CONNECTED")]
    # The Edge TPU's compiler maps nothing behind an op that is on the CPU.
    devices = ["npu", "cpu" if target == "edgetpu" else "npu"]
    assert [(op.device, op.dtype) for op in products] == [(each, "int8") for each in devices]


def test_mixed_precision_keeps_the_fitted_weights():
    _, result = unseen_snr(long_model(), "ethos-u", mixed_precision_db=45)
    assert kept(result) >= {"mixed precision"}
    assert kept(result) & {"compensated rounding and bias correction", "refitting to earlier error"}


@pytest.mark.parametrize("target", ["edgetpu", "ethos-u"])
def test_mixed_precision_leaves_nothing_rounded_between_ops_on_the_cpu(target):
    net = Net(20)
    x = net.conv(net.input(1, 4, 6, 6), 4, 4)
    x = net.Sin(net.LogSoftmax(net.Sin(x), axis=1))
    model = net.model(net.conv(x, 4, 4))
    result = convert(model, target, precision="mixed", io_layout="nhwc")
    names = [op.op for op in result.report.ops]
    assert names[names.index("SIN") :][:3] == ["SIN", "LOG_SOFTMAX", "SIN"]
    assert next(op.device for op in result.report.ops if op.op == "CONV_2D") == "npu"


@pytest.mark.parametrize("budget", [None, 10, 35, 90])
@pytest.mark.parametrize("build", [chain, long_model])
def test_a_mixed_file_is_no_worse_than_int8_and_as_good_as_int16_where_it_must_be(build, budget):
    narrow, wide = (
        unseen_snr(build(), "ethos-u", effort="fast", precision=each)[0]
        for each in ("int8", "int16")
    )
    floor = max(narrow, min(budget or 0, wide)) - 1.5
    options = {"precision": "mixed", "mixed_precision_db": budget, "io_layout": "nhwc"}
    result = convert(build(), "ethos-u", floor, **options)
    assert not result.report.cpu_ops
    assert any("below 90 dB" in each for each in result.report.warnings) == (budget == 90)


def test_mixed_precision_on_the_edge_tpu_is_int8_where_all_is_mapped():
    plain, mixed = (
        convert(chain(), "edgetpu", precision=each, io_layout="nhwc") for each in ("int8", "mixed")
    )
    assert op_counts(mixed) == op_counts(plain)
    assert mixed.report.outputs == plain.report.outputs
    assert any("nothing wider" in note for note in mixed.report.notes)


def test_mixed_precision_keeps_the_scales_of_the_source():
    net = Net()
    x = net.conv(net.input(1, 4, 6, 6), 4, 4)
    x = net.DequantizeLinear(net.QuantizeLinear(x, 0.04, np.int8(0)), 0.04, np.int8(0))
    result = convert(net.model(net.conv(x, 4, 4)), "ethos-u", precision="mixed")
    scales = [t.quantization for *_, made in operators(result) for t in made if t.quantization]
    assert (np.float32(0.04), 0) in [(each.scale[0], each.zeroPoint[0]) for each in scales]


def test_an_int16_dense_layer_is_right_on_an_old_runtime(tmp_path):
    """There, FULLY_CONNECTED uses the first channel's weight scale for all channels."""
    net = Net()
    weight = net.normal(16, 6) * np.geomspace(1, 8, 6).astype(np.float32)
    model = net.model(net.MatMul(net.input(3, 16), weight))
    result = convert(model, "ethos-u", 40, precision="int16")
    assert fired(result)["wide_dense_as_conv"]
    (feed,) = random_feeds(model, 1, seed=2)
    result.save(tmp_path / "model.tflite")
    np.save(tmp_path / "x.npy", feed["x"])
    program = """
import numpy as np
from tflite_runtime.interpreter import Interpreter
model = Interpreter("model.tflite")
model.allocate_tensors()
model.set_tensor(model.get_input_details()[0]["index"], np.load("x.npy"))
model.invoke()
np.save("y.npy", model.get_tensor(model.get_output_details()[0]["index"]))
"""
    python = named_python("NPUBRIDGE_BOARD_PYTHON")
    subprocess.run([python, "-c", program], cwd=tmp_path, check=True)
    (wanted,) = oracle(model, [feed])[0].values()
    assert snr(wanted, np.load(tmp_path / "y.npy")) > 40
