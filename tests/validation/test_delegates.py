"""What a delegate takes is reported, and a requested one never falls back in silence."""

import platform
import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnx import helper

PASSED, SETUP_FAILED, MISMATCH = 0, 2, 3
TAKE_CUSTOM_OP = ("--delegate-option", f"op={schema.BuiltinOperator.CUSTOM}")


@pytest.fixture(scope="module")
def reshape(make_case, make_onnx):
    """A model of one op, which the test delegate can run in its compiled form too."""
    nodes = [helper.make_node("Flatten", ["x"], ["y"], "flatten")]
    samples = {"x": np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)}
    return make_case(make_onnx(nodes, {"x": (1, 4, 5)}, {"y": 1}, {}), samples, io_dtype="int8")


@pytest.fixture
def compiled(reshape, edit_model):
    def compile_to_custom_op(model):
        (code,), (op,) = model.operatorCodes, model.subgraphs[0].operators
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
        code.customCode = "edgetpu-custom-op"
        op.inputs, op.builtinOptionsType, op.builtinOptions = op.inputs[:1], 0, None

    return edit_model(reshape.model, compile_to_custom_op)


@pytest.fixture
def compiled_bundle(reshape, compiled, cli, tmp_path):
    path = tmp_path / "compiled.pyz"
    arguments = (reshape.model, "--samples", reshape.samples, "--compiled", compiled, "-o", path)
    assert cli("bundle", *arguments).status == 0
    return path


def test_xnnpack_and_none(case, validate):
    taken = validate(case.bundle, "--delegate", "xnnpack")[1]["delegate"]
    assert taken["delegated_ops"] + sum(taken["cpu_ops"].values()) == taken["ops"]
    assert taken["partitions"] >= 1
    assert "CONV_2D" not in taken["cpu_ops"]
    plain = validate(case.bundle, "--delegate", "none")[1]["delegate"]
    assert (plain["delegated_ops"], plain["partitions"]) == (0, 0)
    assert sum(plain["cpu_ops"].values()) == plain["ops"] > plain["cpu_ops"]["CONV_2D"] >= 3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other builds delegate quantized ops")
def test_an_idle_xnnpack_passes_only_if_not_requested(case, board_python, on_device):
    status, report = on_device(board_python, case.bundle)
    assert (status, report["delegate"]["delegated_ops"]) == (PASSED, 0)
    assert "XNNPACK took no op" in report["notes"][0]
    status, report = on_device(board_python, case.bundle, "--delegate", "xnnpack")
    assert (status, report["status"]) == (SETUP_FAILED, "setup_failed")
    assert "--delegate none" in report["error"]


def test_an_external_delegate_runs_its_share(case, delegate, python, on_device):
    status, report = on_device(python, case.bundle, "--delegate", delegate)
    taken = report["delegate"]
    assert (status, report["ops"]["status"]) == (PASSED, "agree")
    assert (taken["name"], taken["delegated_ops"], taken["partitions"]) == (str(delegate), 1, 1)
    assert taken["cpu_ops"]["CONV_2D"] >= 3


def test_a_fault_in_the_delegate_is_located(case, delegate, python, on_device):
    arguments = ("--delegate", delegate, "--delegate-option", "offset=9")
    status, report = on_device(python, case.bundle, *arguments)
    op = report["ops"]["op"]
    assert (status, op["type"], op["delegated"]) == (MISMATCH, "RESHAPE", True)
    assert {"flatten", "classify"} & set(op["sources"])


def test_a_delegate_in_the_working_directory_is_found(case, delegate, validate, monkeypatch):
    monkeypatch.chdir(delegate.parent)
    assert validate(case.bundle, "--delegate", delegate.name)[0] == PASSED


@pytest.mark.parametrize(
    ("option", "message"), [("op=-1", "took no op"), ("colour=red", "unknown option")]
)
def test_an_idle_or_refusing_delegate_fails(case, delegate, validate, option, message):
    status, report = validate(case.bundle, "--delegate", delegate, "--delegate-option", option)
    assert status == SETUP_FAILED
    assert message in report["error"]


def test_a_missing_delegate_fails(case, validate, tmp_path):
    status, report = validate(case.bundle, "--delegate", tmp_path / "libnpu.so")
    assert status == SETUP_FAILED
    assert "cannot load the delegate" in report["error"]


@pytest.mark.usefixtures("delegate")  # Skips without a compiler.
def test_a_library_that_is_no_delegate_fails(case, validate, tmp_path):
    library = tmp_path / "libplain.so"
    subprocess.run(["cc", "-shared", "-o", library, "-xc", "-"], input=b"int x;", check=True)
    status, report = validate(case.bundle, "--delegate", library)
    assert status == SETUP_FAILED
    assert "tflite_plugin_create_delegate" in report["error"]


def test_options_without_a_delegate_are_refused(case, validate):
    status, report = validate(case.bundle, "--delegate-option", "device=usb")
    assert status == SETUP_FAILED
    assert "needs --delegate" in report["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="the library has its Linux name")
def test_an_edgetpu_file_chooses_its_delegate(compiled_bundle, delegate, python, on_device):
    place = {"LD_LIBRARY_PATH": str(delegate.parent)}
    status, report = on_device(python, compiled_bundle, *TAKE_CUSTOM_OP, **place)
    assert (status, report["model"]) == (PASSED, "the compiled model")
    assert (report["delegate"]["name"], report["delegate"]["cpu_ops"]) == ("libedgetpu.so.1", {})


def test_a_fault_inside_a_custom_op_cannot_be_located(compiled_bundle, delegate, validate):
    faulty = ("--delegate", delegate, *TAKE_CUSTOM_OP, "--delegate-option", "offset=9")
    status, report = validate(compiled_bundle, *faulty)
    assert (status, report["ops"]["status"]) == (MISMATCH, "unavailable")
    assert "compiled into edgetpu-custom-op" in report["ops"]["reason"]


def test_a_compiled_file_is_left_out_only_on_request(compiled_bundle, delegate, validate):
    assert validate(compiled_bundle, "--delegate", delegate)[0] == SETUP_FAILED
    status, report = validate(compiled_bundle, "--delegate", "none")
    assert (status, report["model"]) == (PASSED, "the bundled model")
    assert "was not run" in report["notes"][0]


def test_a_compiled_model_alone_needs_expected_outputs(
    reshape, compiled, delegate, validate, tmp_path
):
    arguments = ("--delegate", delegate, *TAKE_CUSTOM_OP)
    status, report = validate(compiled, reshape.samples, *arguments)
    assert status == SETUP_FAILED
    assert "no expected outputs" in report["error"]
    np.savez(tmp_path / "io.npz", x=reshape.feeds["x"], y=reshape.feeds["x"].reshape(3, 20))
    status, report = validate(compiled, tmp_path / "io.npz", *arguments)
    assert (status, report["outputs"][0]["error"]["max_steps"]) == (PASSED, 0)


def test_a_compiled_model_cannot_be_bundled_alone(reshape, compiled, cli, tmp_path):
    finished = cli("bundle", compiled, "--samples", reshape.samples, "-o", tmp_path / "check.pyz")
    assert finished.status == SETUP_FAILED
    assert "--compiled" in finished.err


def test_the_compiled_file_of_another_model_is_refused(case, compiled, validate):
    status, report = validate(case.bundle, "--compiled", compiled)
    assert status == SETUP_FAILED
    assert "was not compiled from" in report["error"]
