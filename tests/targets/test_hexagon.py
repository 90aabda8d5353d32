"""The target hexagon: against recorded verdicts, and against Qualcomm's own compiler and emulator.

The latter need NPUBRIDGE_QUALCOMM_PYTHON. For a long run, name the seeds:
NPUBRIDGE_SEEDS=0:300 pytest tests/targets/test_hexagon.py
"""

import json
import os
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph, get_target
from npubridge.cli import main
from npubridge.report.inspection import inspect
from npubridge.tflite.reader import read
from npubridge.tflite.writer import write
from npubridge.verify.compiler import Compiler
from tests.random_graphs import random_graph
from tests.support import Net, op_counts, random_feeds, worst_snr
from tests.targets.one_ops import one_ops, side_by_side
from tests.validation.models import convolutions

HEXAGON = get_target("hexagon")
RECORDED = json.loads(Path(__file__).with_name("hexagon_verdicts.json").read_text())
SEEDS = range(*map(int, os.environ.get("NPUBRIDGE_SEEDS", "0:4").split(":")))
needs_qualcomm = pytest.mark.skipif(
    not os.environ.get("NPUBRIDGE_QUALCOMM_PYTHON"), reason="Qualcomm's libraries are not installed"
)


def convert(model, precision="int8", **options):
    options = {"effort": "fast", "io_layout": "nhwc", "precision": precision} | options
    return convert_subgraph(model, "hexagon", calibration=random_feeds(model, 24), **options)


def image(net, channels=8):
    return net.input(1, channels, 6, 10)


def refused_in_int16(n):
    yield n.conv(image(n), 8, 8, 3, p=1, group=8)
    yield n.Clip(n.Mul(n.conv(image(n), 8, 4), 4.0), 0.0, 6.0)
    yield n.Clip(n.Add(image(n), image(n)), -1.0, 1.0)
    yield n.Clip(n.Mul(image(n), 4.0), 0.0, 6.0)
    yield n.Min(image(n), image(n))
    yield n.ReduceMin(image(n), axes=[1])
    yield n.Abs(image(n))
    yield n.Exp(n.Tanh(image(n)))
    yield n.AveragePool(image(n), kernel_shape=[2, 3])
    yield n.ConvTranspose(image(n), n.normal(8, 3, 3, 3), strides=[2, 2])
    yield n.Resize(image(n), "", np.float32([1, 1, 2, 2]), mode="nearest")
    # The second filter is all but dead, which makes its bias many steps long.
    yield n.Conv(
        image(n),
        n.normal(2, 8, 1, 1) * np.float32([1, 1e-5]).reshape(2, 1, 1, 1),
        np.float32([0, 1]),
    )


def wrong_if_written_plainly(n):
    pads = [0, 0, 1, 1] * 2
    yield n.MaxPool(n.Pad(image(n), pads), kernel_shape=[2, 2])
    yield n.AveragePool(n.Pad(image(n), pads), kernel_shape=[2, 2], strides=[3, 3])
    yield n.ReduceMean(n.Pad(image(n), pads), axes=[3])
    yield n.Softmax(n.Pad(image(n, 7), [0, 0, 1, 1, 0, 2, 0, 1]), axis=1)
    yield n.conv(image(n, 3), 3, 4, 9, p=4)
    yield n.conv(image(n), 8, 16, 3, s=3, group=8)
    yield n.conv(image(n, 3), 3, 3, 2, s=2, group=3)
    yield n.LeakyRelu(image(n), alpha=-0.5)
    yield n.Max(n.input(3, 8, 6, 10), n.normal(8, 1, 1))
    yield n.Conv(n.input(1, 4, 3), n.normal(3, 4, 3))
    yield n.Tanh(n.Reshape(n.input(2, 3, 2, 5, 4), [6, 40]))
    yield n.MatMul(n.input(2, 5, 8), n.input(2, 8, 3))


def hard_model():
    net = Net()
    return net.model(*refused_in_int16(net), *wrong_if_written_plainly(net))


def emulated(result, folder, capsys, *flags):
    result.save(folder / "net.tflite")
    capsys.readouterr()
    command = ["validate", str(folder / "net.tflite"), "--samples", "random", "--count", "2"]
    main([*command, "--delegate", "hexagon-emulator", "--json", *flags])
    return json.loads(capsys.readouterr().out)


def test_the_rules_give_the_recorded_verdicts():
    cases = {k: op for k, op in one_ops().items() if k not in RECORDED["fail_the_file"]}
    assert len(cases) + len(RECORDED["fail_the_file"]) == RECORDED["cases"]
    assert [label for label, op in cases.items() if not HEXAGON.takes(op)] == RECORDED["refused"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "floor"), [("int8", 17), ("uint8", 17), ("int16", 20), ("float16", 50)]
)
def test_the_other_forms_stay_on_the_npu_and_compute_the_same(precision, floor):
    model = hard_model()
    result = convert(model, precision, strict=True)
    assert result.report.subgraphs == 1
    assert worst_snr(result, model, random_feeds(model, 2, seed=5)) > floor
    if precision == "int16":
        assert {"DEPTHWISE_CONV_2D", "MINIMUM", "ABS", "RELU6"}.isdisjoint(op_counts(result))


def test_indices_become_int32_and_masks_stay_on_the_npu():
    net = Net()
    x = net.input(3, 10)
    picked = net.Gather(net.normal(10, 6), net.ArgMax(x, axis=1, keepdims=0))
    is_high = net.Slice(net.Greater(x, 0.0), [2], [8], [1])
    model = net.model(net.Where(is_high, picked, 0.0), net.ArgMin(x, axis=1))
    result = convert(model, "float16", strict=True)
    assert (result.report.subgraphs, result.report.outputs[1].dtype) == (1, "int32")
    assert worst_snr(result, model, random_feeds(model, 2, seed=5)) > 50


def test_a_norm_in_int16_is_right_for_small_rows_too():
    net = Net()
    rows = net.Mul(net.input(1, 2, 64), np.float32([[1], [15]]))
    model = net.model(net.Sqrt(net.ReduceMean(net.Mul(rows, rows), axes=[2])))
    result = convert(model, "int16", strict=True)
    assert {op.dtype for op in result.report.ops if op.op == "RSQRT"} == {"float32"}
    (feed,) = random_feeds(model, 1, seed=5)
    (got,) = result.run(feed).values()
    assert got[0, 0, 0] == pytest.approx(np.sqrt(np.mean(feed["x"][0, 0] ** 2)), rel=0.02)


def test_cpu_ops_stand_before_or_after_the_npus():
    net = Net()
    x = net.Tanh(net.input(4, 16))
    model = net.model(net.Reshape(x, [2] * 6), net.Sigmoid(x))
    devices = [op.device for op in convert(model, "float16").report.ops]
    assert devices == ["npu", "npu", "cpu"]


def test_no_pixel_lies_halfway_between_two_levels():
    pixels = np.random.default_rng(0).integers(0, 256, (8, 3, 8, 10))
    real = np.float32(pixels / 127.5 - 1)
    result = convert_subgraph(
        convolutions(1), "hexagon", calibration=real, effort="fast", io_dtype="int8"
    )
    fractions = real / result.report.inputs[0].scale % 1
    assert np.mean(abs(fractions - 0.5) < 0.05) < 0.15


def test_missing_libraries_are_explained(monkeypatch, tmp_path, capsys):
    for variable in ("NPUBRIDGE_QUALCOMM_PYTHON", "QAIRT_SDK_ROOT"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(ConversionError, match="licence of their own"):
        Compiler(HEXAGON)
    report = emulated(convert(convolutions(1)), tmp_path, capsys)
    assert "NPUBRIDGE_QUALCOMM_PYTHON" in report["error"]


@needs_qualcomm
@pytest.mark.slow
def test_the_compiler_gives_the_recorded_verdicts():
    cases = {k: op for k, op in one_ops().items() if k not in RECORDED["fail_the_file"]}
    content = write(side_by_side(list(cases.values())))
    report = inspect(content, "one op each", HEXAGON)
    compiled, _, _ = Compiler(HEXAGON).run(content, report)
    operators = read(compiled, "").model.operators
    left = {op.output.attrs["name"] for op in operators if "CUSTOM" not in op.name}
    assert [label for i, label in enumerate(cases) if f"y{i}_0" in left] == RECORDED["refused"]


@needs_qualcomm
@pytest.mark.slow
def test_the_verdict_names_each_refused_op_in_every_signature():
    net = Net()
    model = net.model(net.Reshape(net.Tanh(net.input(4, 16)), [2] * 6, name="wide"))
    signatures = {"a": {}, "b": {"graph": convolutions(1), "calibration": "random"}}
    result = convert(model, io_dtype="int8", signatures=signatures)
    verdict = (
        Compiler(HEXAGON, "SM8750").compile(result.tflite, result.report, Path("a"))[1].compiler
    )
    assert (verdict.agrees, verdict.cpu_ops, verdict.accelerator) == (True, 1, "sm8750")
    assert verdict.refusals[0].startswith("RESHAPE at 'wide")
    with pytest.raises(ConversionError, match="sm8650"):
        Compiler(HEXAGON, "sm1")


@needs_qualcomm
@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "uint8", "int16", "float16"])
def test_the_emulator_computes_the_other_forms(precision, tmp_path, capsys):
    io_dtype = precision.replace("float16", "float32")
    report = emulated(convert(hard_model(), precision, io_dtype=io_dtype), tmp_path, capsys)
    assert (report["status"], report["ops"]["status"]) == ("passed", "agree"), report["ops"]
    assert (report["delegate"]["partitions"], report["delegate"]["cpu_ops"]) == (1, {})


@needs_qualcomm
@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_the_emulator_names_the_op_with_a_changed_weight(precision, tmp_path, capsys):
    result = convert(convolutions(3), precision)
    convs = [op for op in read(result.tflite, "").model.operators if op.name == "CONV_2D"]
    changed = bytearray(result.tflite)
    changed[result.tflite.index(convs[1].inputs[1].value.tobytes()) + 36] ^= 0x80
    (tmp_path / "changed.tflite").write_bytes(changed)
    report = emulated(result, tmp_path, capsys, "--compiled", str(tmp_path / "changed.tflite"))
    assert (report["status"], report["ops"]["op"]["sources"][0]) == ("mismatch", "conv1")
    assert "step(s) from" in report["ops"]["reason"]


@needs_qualcomm
@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_is_placed_and_computed_as_predicted(seed, tmp_path, capsys):
    precision = random.Random(f"hexagon {seed}").choice(["int8", "int16", "uint8", "float16"])
    result = convert(random_graph(seed), precision)
    report = emulated(result, tmp_path, capsys, "--outputs-only")
    assert report["status"] == "passed"
    assert report["delegate"]["partitions"] == result.report.subgraphs
    assert report["delegate"]["cpu_ops"] == Counter(
        op.op for op in result.report.ops if op.device != "npu"
    )
