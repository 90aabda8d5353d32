"""Streaming models, folded inputs, and other interfaces that differ from the source's."""

import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import BuiltinOperator
from onnx import helper

from npubridge.validation.runner.model import read_model
from tests.validation.models import frames, integrator

PASSED, SETUP_FAILED, MISMATCH = 0, 2, 3
SCRIPT = Path(__file__).parents[2] / "tools" / "validate_on_device.py"
STREAM = {"state": {"total": "next"}, "constants": {"gain": 0.5}, "target": "apu"}


def stored(bundle, name):
    with zipfile.ZipFile(bundle) as archive:
        return np.load(io.BytesIO(archive.read(name)))


@pytest.fixture(scope="module")
def stream(make_case):
    arguments = ["--source", "SOURCE", "--constant", "gain=0.5"]
    return make_case(integrator(), frames(), arguments=arguments, **STREAM)


def test_a_bundle_holds_the_whole_sequence_on_the_files_own_state(stream):
    model = read_model(str(stream.model))
    ((place, source),) = model.state.items()
    step = model.step(model.outputs[source].tensor)
    totals = stored(stream.bundle, f"expected/{source}.npy")
    np.testing.assert_array_equal(stored(stream.bundle, f"inputs/{place}.npy")[1:], totals[:-1])
    wanted = np.cumsum(frames()["frame"] * 0.5, axis=0)
    np.testing.assert_allclose(totals[:, 0], wanted, atol=8 * step)


def test_a_streaming_bundle_passes(stream, python, on_device):
    status, report = on_device(python, stream.bundle)
    assert (status, report["samples"], report["ops"]["status"]) == (PASSED, 24, "agree")
    assert all(output["float_snr_db"]["device"] > 20 for output in report["outputs"])


def test_a_fault_too_small_for_one_step_adds_up(stream, edit_model, validate):
    def raise_gain(model):
        graph, codes = model.subgraphs[0], [code.builtinCode for code in model.operatorCodes]
        product = next(op for op in graph.operators if codes[op.opcodeIndex] == BuiltinOperator.MUL)
        quantization = graph.tensors[product.inputs[1]].quantization
        quantization.scale = quantization.scale * 1.05

    faulty = ("--compiled", edit_model(stream.model, raise_gain), "--outputs-only")
    assert validate(stream.model, "--samples", stream.samples, "--count", "1", *faulty)[0] == PASSED
    assert validate(stream.bundle, *faulty)[0] == MISMATCH


def test_the_script_needs_only_the_frames(stream, python, on_device, tmp_path):
    status, report = on_device(python, shutil.copy(SCRIPT, tmp_path), stream.model, stream.samples)
    assert (status, report["samples"]) == (PASSED, 24)


def test_samples_may_give_the_first_state_and_hold_a_folded_input(stream, cli, tmp_path):
    np.savez(tmp_path / "all.npz", **frames(), total=np.full((24, 6), 2.0), gain=np.ones(24))
    finished = cli(
        "bundle", stream.model, "--samples", tmp_path / "all.npz", "-o", tmp_path / "c.pyz"
    )
    assert "['gain'] were left out" in finished.err
    model = read_model(str(stream.model))
    (place,) = model.state
    states = stored(tmp_path / "c.pyz", f"inputs/{place}.npy")
    assert (states[0] == 2).all()
    assert states[5].mean() > 3


def test_a_state_whose_bytes_cannot_be_copied_is_refused(stream, edit_model, validate):
    def reshape_state(model):
        graph = model.subgraphs[0]
        next(tensor for tensor in graph.tensors if tensor.name == b"total").shape = [6]

    status, report = validate(edit_model(stream.model, reshape_state), "--samples", stream.samples)
    assert status == SETUP_FAILED
    assert "cannot be copied" in report["error"]


def test_the_source_needs_the_value_of_a_folded_input(stream, validate):
    status, report = validate(stream.model, "--samples", stream.samples, "--source", stream.source)
    assert status == SETUP_FAILED
    assert "--constant gain=VALUE" in report["error"]


def test_split_outputs_are_compared_with_their_part_of_the_source(make_case, make_onnx, validate):
    nodes = [
        helper.make_node("Mul", ["image", "size"], ["boxes"]),
        helper.make_node("Sigmoid", ["image"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores"], ["both"], axis=1),
    ]
    source = make_onnx(nodes, {"image": (1, 3, 8, 10)}, {"both": 1}, {"size": np.float32(300)})
    split = make_case(
        source, arguments=["--source", "SOURCE"], split_outputs=True, io_layout="nhwc"
    )
    snr = [output["float_snr_db"]["device"] for output in validate(split.bundle)[1]["outputs"]]
    assert len(snr) == 2
    assert min(snr) > 30


def test_int32_and_int16_ports(make_case, make_onnx, validate):
    table = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("Tanh", ["rows"], ["y"]),
    ]
    source = make_onnx(nodes, {"ids": (1, 5)}, {"y": 1}, {"table": table})
    source.graph.input[0].type.tensor_type.elem_type = 7
    ids = {"ids": np.random.default_rng(1).integers(0, 9, (8, 5))}
    options = {
        "target": "ethos-u",
        "precision": "int16",
        "io_dtype": {"ids": "int32", "y": "int16"},
    }
    narrow = make_case(source, ids, arguments=["--source", "SOURCE"], **options)
    assert stored(narrow.bundle, "inputs/0.npy").dtype == np.int32
    assert stored(narrow.bundle, "expected/0.npy").dtype == np.int16
    status, report = validate(narrow.bundle)
    assert status == PASSED
    assert report["outputs"][0]["float_snr_db"]["device"] > 35
