"""Bundles, validation and firmware of a file with several entry points."""

import json
import os
import re
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from npubridge import convert_subgraph
from npubridge.validation.runner.model import Model, read_model
from npubridge.validation.runner.suite import read_bundle
from tests.validation.models import convolutions, frames, integrator

PASSED, SETUP_FAILED, MISMATCH = 0, 2, 3
IMAGES = np.random.default_rng(1).uniform(-1, 1, (4, 3, 8, 10)).astype(np.float32)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A classifier, and a streaming model, in one file."""
    folder = tmp_path_factory.mktemp("signatures")
    np.save(folder / "images.npy", IMAGES)
    np.savez(folder / "frames.npz", **frames())
    step = {"graph": integrator(), "state": {"total": "next"}, "constants": {"gain": 0.5}}
    signatures = {"see": {"calibration": IMAGES}, "step": step | {"calibration": frames()}}
    options = {"signatures": signatures, "effort": "fast", "io_dtype": "int8"}
    convert_subgraph(convolutions(2), "ethos-u", **options).save(folder / "net.tflite")
    samples = ["--samples", folder / "images.npy", "--samples", f"step={folder}/frames.npz"]
    return SimpleNamespace(model=folder / "net.tflite", samples=samples, folder=folder)


@pytest.fixture
def bundle(both, cli, tmp_path):
    assert cli("bundle", both.model, *both.samples, "-o", tmp_path / "check.pyz").status == 0
    return tmp_path / "check.pyz"


def test_each_signature_expects_what_litert_gives_through_it(both, bundle):
    interpreter = Interpreter(str(both.model))
    suites = read_bundle(str(bundle))
    assert [(s.model.signature, len(s.inputs[0])) for s in suites] == [("see", 4), ("step", 24)]
    for suite in suites:
        feeds = {p.name: x[-1] for p, x in zip(suite.model.inputs, suite.inputs, strict=True)}
        got = interpreter.get_signature_runner(suite.model.signature)(**feeds)
        for port, expected in zip(suite.model.outputs, suite.expected, strict=True):
            np.testing.assert_allclose(got[port.name].astype(int), expected[-1], atol=2)
    with zipfile.ZipFile(bundle) as archive:
        assert archive.read("model.tflite") == both.model.read_bytes()
        assert json.loads(archive.read("manifest.json"))["version"] == 2


@pytest.mark.slow
def test_the_bundle_is_judged_on_every_board(bundle, python, on_device):
    status, report = on_device(python, bundle)
    assert (report["version"], list(report["signatures"])) == (2, ["see", "step"])
    # Coral's runtime reads only one of the dense layer's scales, and the check must say so.
    is_too_old = str(python) == os.environ.get("NPUBRIDGE_CORAL_PYTHON")
    assert status == (MISMATCH if is_too_old else PASSED)
    assert ("too old for this file" in json.dumps(report)) == is_too_old


def test_a_fault_is_named_in_its_own_signature(both, bundle, validate, cli, corrupt_weight):
    changed = corrupt_weight(both.model, 1)
    status, report = validate(bundle, "--compiled", changed)
    see, step = report["signatures"].values()
    assert (status, step["status"]) == (MISMATCH, "passed")
    assert "conv1" in see["ops"]["op"]["sources"]
    status, report = validate(bundle, "--compiled", changed, "--signature", "step")
    assert (status, report["version"], report["samples"]) == (PASSED, 1, 24)
    assert "Signature 'step'" in cli("validate", bundle, "--runs", "1").out


def test_signatures_that_are_unknown_or_lack_samples_are_refused(both, bundle, validate, cli):
    assert "It has ['see', 'step']" in validate(bundle, "--signature", "hear")[1]["error"]
    assert "--signature" in validate(both.model, both.folder / "frames.npz")[1]["error"]
    assert validate(both.model, both.folder / "frames.npz", "--signature", "step")[0] == PASSED
    for samples, message in [
        (both.samples[2:], "no samples for ['see']"),
        (["--samples", "hear=a.npy"], "names the signature 'hear'"),
        (both.samples[:2], "signature 'step': "),
    ]:
        assert message in cli("bundle", both.model, *samples, "-o", bundle).err


def test_a_state_may_have_one_name_on_both_sides(both, validate, edit_model, tmp_path):
    def rename(model):
        (result,) = (each for each in model.signatureDefs[1].outputs if each.name == b"next")
        result.name = "total"
        (entry,) = (each for each in model.metadata if each.name == b"npubridge")
        buffer = model.buffers[entry.buffer]
        buffer.data = np.frombuffer(bytes(buffer.data).replace(b'"next"', b'"total"'), np.uint8)

    renamed = edit_model(both.model, rename)
    status, report = validate(renamed, *both.samples)
    names = [output["name"] for output in report["signatures"]["step"]["outputs"]]
    assert (status, names) == (PASSED, ["level", "total"])
    totals = np.cumsum(frames()["frame"] * 0.5, axis=0)
    np.savez(tmp_path / "a.npz", **frames(), total_out=totals, level=np.tanh(totals / 10))
    loose = (renamed, tmp_path / "a.npz", "--signature", "step", "--tolerance", "12")
    assert validate(*loose)[0] == PASSED


def embedded(folder):
    text = "".join(re.findall(r"0x(..),", (folder / "model_data.c").read_text()))
    return Model(bytes.fromhex(text), "the firmware's model")


@pytest.mark.slow
def test_firmware_runs_the_chosen_signature(both, cli, tmp_path):
    command = ["firmware", both.model, *both.samples, "-o", tmp_path / "out"]
    assert "Choose it with --signature" in cli(*command).err
    assert cli(*command, "--signature", "step").status == 0
    model = embedded(tmp_path / "out")
    assert (model.signatures, [p.name for p in model.outputs]) == (["step"], ["level", "next"])
    assert "MODEL_STATE_COUNT 1" in (tmp_path / "out/model.h").read_text()


@pytest.mark.slow
def test_firmware_keeps_velas_plan_for_the_signature_and_states_its_fast_memory(
    both, cli, tmp_path
):
    pytest.importorskip("ethosu.vela")
    vela = [sys.executable, "-m", "ethosu.vela", both.model, "--output-dir", tmp_path]
    subprocess.run([*vela, "--accelerator-config=ethos-u65-256"], check=True, capture_output=True)
    compiled = tmp_path / "net_vela.tflite"

    def plan(model):
        root = schema.ModelT.InitFromPackedBuf(model.content, 0)
        (entry,) = (each for each in root.metadata if each.name == b"OfflineMemoryAllocation")
        return root.buffers[entry.buffer].data.view("<i4").tolist()

    offsets = []
    for key in ("see", "step"):
        flags = ["--compiled", compiled, "--signature", key, "-o", tmp_path / key]
        finished = cli("firmware", both.model, *both.samples, *flags)
        assert finished.status == 0, finished.err
        model = embedded(tmp_path / key)
        assert plan(model)[1:3] == [1, len(model.tensors)]
        offsets += plan(model)[3:]
        fast = sum(t.nbytes for t in model.tensors if t.name.endswith("scratch_fast"))
        assert f"FAST_MEMORY_SIZE {fast}\n" in (tmp_path / key / "model.h").read_text()
        assert ("fast memory" in finished.out) == bool(fast)
    assert offsets == plan(read_model(str(compiled)))[3:]
