"""Rounding passes; a fault fails and is located."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from npubridge.validation.runner import single_ops
from npubridge.validation.runner.interpreter import Backend, InterpreterSession
from npubridge.validation.runner.model import FULLY_CONNECTED, read_model
from npubridge.validation.runner.samples import arrange, encode

PASSED, SETUP_FAILED, MISMATCH = 0, 2, 3


def test_a_bundle_runs_on_its_own(case, python, on_device):
    status, report = on_device(python, case.bundle)
    assert (status, report["status"], report["version"]) == (PASSED, "passed", 1)
    assert [output["name"] for output in report["outputs"]] == ["features", "scores"]
    assert report["samples"] == 4
    latency = report["latency_ms"]
    assert 0 < latency["median"] <= latency["p95"]
    assert latency["warm_up"] > 0
    assert report["device"]["runtime"].startswith(("ai-edge-litert ", "tflite-runtime 2."))


@pytest.mark.parametrize(
    "options",
    [
        {"target": "apu"},
        {"target": "xnnpack"},
        {"target": "apu", "precision": "uint8", "io_dtype": "uint8"},
        {"target": "edgetpu", "io_dtype": "uint8", "io_layout": "nhwc"},
        {"target": "ethos-u", "precision": "int16"},
        {"precision": "float16"},
        {"precision": "float32"},
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_every_precision_passes(make_case, options, python, on_device):
    made = make_case(**options)
    status, report = on_device(python, made.bundle)
    runtime = report["device"]["runtime"]
    # The boards' reference kernels get per-channel FULLY_CONNECTED wrong, and so do the optimized
    # ones of 2.7.
    model = read_model(str(made.model))
    dense = [op for op in model.operators if op.code == FULLY_CONNECTED]
    is_per_channel = any(model.tensors[op.inputs[1]].per_channel for op in dense)
    if is_per_channel and runtime.endswith(" 2.7.0"):
        assert status != PASSED
        assert "is too old for this file" in json.dumps(report)
    else:
        # The optimized kernels can stand in for them, but only to judge a delegate.
        can_judge = not is_per_channel or "litert" in runtime or report["delegate"]["delegated_ops"]
        assert status == PASSED
        assert report["ops"]["status"] == ("agree" if can_judge else "unavailable")


def test_a_runtime_that_computes_nonsense_is_not_its_own_judge(make_case, coral_python, on_device):
    per_channel = make_case(target="xnnpack")
    script = Path(__file__).parents[2] / "tools" / "validate_on_device.py"
    status, report = on_device(coral_python, script, per_channel.model, per_channel.samples)
    assert status == SETUP_FAILED
    assert "needs TensorFlow Lite 2.10 or newer" in report["error"]


def test_an_op_version_from_the_future_is_blamed_on_the_runtime(
    case, edit_model, python, on_device
):
    def raise_version(model):
        model.operatorCodes[0].version = 99

    status, report = on_device(
        python, case.bundle, "--compiled", edit_model(case.model, raise_version)
    )
    assert status == SETUP_FAILED
    assert "is too old for this file" in report["error"]


def test_a_deep_model_passes_though_rounding_adds_up(make_case, validate, corrupt_weight):
    deep = make_case(30)
    status, report = validate(deep.bundle)
    assert (status, report["ops"]["status"]) == (PASSED, "agree")
    assert report["outputs"][0]["error"]["max_steps"] > 1

    status, report = validate(deep.bundle, "--tolerance", "1")
    assert (status, report["ops"]["status"]) == (MISMATCH, "agree")
    assert "small errors add up" in report["ops"]["reason"]

    status, report = validate(deep.bundle, "--compiled", corrupt_weight(deep.model, 17))
    assert status == MISMATCH
    assert "conv17" in report["ops"]["op"]["sources"]


@pytest.mark.parametrize("nth", [0, 1, 2])
def test_a_corrupted_weight_is_located(case, corrupt_weight, python, on_device, nth):
    status, report = on_device(python, case.bundle, "--compiled", corrupt_weight(case.model, nth))
    assert (status, report["status"]) == (MISMATCH, "mismatch")
    assert report["ops"]["op"]["type"] == "CONV_2D"
    assert f"conv{nth}" in report["ops"]["op"]["sources"]
    assert "given the same inputs" in report["ops"]["reason"]


def test_a_weight_changed_inside_the_bundle_is_located(case, corrupt_weight, repack, cli):
    changed = repack(case.bundle, {"model.tflite": corrupt_weight(case.model, 1).read_bytes()})
    finished = cli("validate", changed)
    assert finished.status == MISMATCH
    assert finished.out.startswith("MISMATCH")
    assert "from source node conv1" in finished.out
    assert "its weights are not those" in finished.out


def test_ops_are_judged_a_few_at_a_time(case, corrupt_weight, validate, monkeypatch):
    monkeypatch.setattr(single_ops, "_WINDOW_BYTES", 1)
    assert validate(case.bundle)[1]["ops"]["status"] == "agree"
    ops = validate(case.bundle, "--compiled", corrupt_weight(case.model, 2))[1]["ops"]
    assert "conv2" in ops["op"]["sources"]
    assert "given the same inputs" in ops["reason"]


def test_weights_after_the_flatbuffer_survive_cutting(case, edit_model, validate):
    start, tail = 1 << 16, bytearray()

    def move_out(model):
        for buffer in model.buffers:
            if buffer.data is not None and len(buffer.data):
                buffer.offset, buffer.size = start + len(tail), len(buffer.data)
                tail.extend(bytes(buffer.data) + bytes(-buffer.size % 16))
                buffer.data = None

    compiled = edit_model(case.model, move_out)
    compiled.write_bytes(compiled.read_bytes().ljust(start, b"\0") + tail)
    status, report = validate(case.bundle, "--compiled", compiled)
    assert (status, report["ops"]["status"]) == (PASSED, "agree")


def test_another_converters_file_is_named_by_op_and_tensor(
    case, edit_model, corrupt_weight, validate
):
    def strip(model):
        model.metadata = model.signatureDefs = None

    foreign = edit_model(case.model, strip)
    compiled = corrupt_weight(foreign, 0)
    # The samples are NCHW, and only their shape says so.
    status, report = validate(foreign, "--samples", case.samples, "--compiled", compiled)
    model = read_model(str(foreign))
    op = report["ops"]["op"]
    assert (status, op["type"], op["index"], op["sources"]) == (MISMATCH, "CONV_2D", 0, [])
    assert op["output"] == model.tensors[model.operators[0].outputs[0]].name


def test_explicit_options_narrow_the_check(case, corrupt_weight, validate):
    compiled = corrupt_weight(case.model, 2)
    status, report = validate(case.bundle, "--compiled", compiled, "--tolerance", "255")
    assert (status, report["ops"]) == (PASSED, None)
    assert "is weak" in report["notes"][0]
    status, report = validate(case.bundle, "--compiled", compiled, "--outputs-only")
    assert (status, report["ops"]) == (MISMATCH, None)


def test_errors_are_given_in_steps_and_decibels(case, validate, tmp_path):
    model = read_model(str(case.model))
    image = encode(model.inputs[0], arrange(model.inputs[0], case.feeds["image"]))
    features, scores = InterpreterSession(model, Backend("none")).run_all([image], {})
    wrong = scores.copy()
    wrong[0, 0, 0] += 50 if wrong[0, 0, 0] < 0 else -50
    np.savez(tmp_path / "io.npz", image=image, features=features, scores=wrong)
    status, report = validate(case.model, tmp_path / "io.npz", "--delegate", "none")
    exact, off = report["outputs"]
    assert (status, exact["passed"], off["passed"]) == (MISMATCH, True, False)
    assert exact["error"] == {"max_steps": 0, "rms_steps": 0}
    assert off["error"] == pytest.approx({"max_steps": 50, "rms_steps": 50 / 20**0.5})
    signal = np.linalg.norm(wrong.astype(float) - model.outputs[1].tensor.zero_point)
    assert off["snr_db"] == pytest.approx(20 * np.log10(signal / 50))
    assert "another model or other inputs" in report["ops"]["reason"]


def test_a_float_output_is_measured_in_the_steps_behind_it(make_case, case, validate):
    steps = [
        [output["step"] for output in validate(bundle)[1]["outputs"]]
        for bundle in (make_case(target="apu").bundle, case.bundle)
    ]
    assert steps[0] == pytest.approx(steps[1])


def test_nan_is_a_mismatch_and_the_json_stays_valid(make_case, edit_model, cli):
    floats = make_case(1, precision="float32")

    def poison(model):
        graph = model.subgraphs[0]
        dense = next(t for t in graph.tensors if list(t.shape) == [5, 8])
        model.buffers[dense.buffer].data[:4] = np.float32([np.nan]).view(np.uint8)

    finished = cli(
        "validate", floats.bundle, "--compiled", edit_model(floats.model, poison), "--json"
    )
    report = json.loads(finished.out, parse_constant=pytest.fail)
    assert (finished.status, report["outputs"][1]["passed"]) == (MISMATCH, False)
    assert "classify" in report["ops"]["op"]["sources"]


def test_an_index_that_is_off_by_one_is_wrong(make_case, make_onnx, validate, tmp_path):
    nodes = [
        helper.make_node("Add", ["a", "b"], ["sum"]),
        helper.make_node("ArgMax", ["sum"], ["best"], axis=1, keepdims=0),
    ]
    source = make_onnx(nodes, {"a": (1, 4), "b": (1, 4)}, {"best": TensorProto.INT64}, {})
    feeds = {"a": np.eye(4, dtype=np.float32), "b": np.eye(4, dtype=np.float32) / 2}
    labels = make_case(source, feeds)
    for best, expected in (([0, 1, 2, 3], PASSED), ([0, 1, 2, 2], MISMATCH)):
        np.savez(tmp_path / "io.npz", best=best, **feeds)
        assert validate(labels.model, tmp_path / "io.npz")[0] == expected
