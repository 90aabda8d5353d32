"""Files that quantize at run time, and files that mix types."""

import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from onnx import helper

from npubridge.validation.runner import tolerances
from npubridge.validation.runner.interpreter import Backend, InterpreterSession
from npubridge.validation.runner.model import Tensor, read_model
from npubridge.validation.runner.tolerances import errors_in_steps
from tests.tflite.test_four_bits import dense, weights

PASSED, SETUP_FAILED, MISMATCH = 0, 2, 3
WIDTH = 64


@pytest.fixture(scope="module")
def floats(make_case, make_onnx):
    """Two dense layers, on inputs with one outlier channel, which makes their 8-bit step coarse."""
    generator = np.random.default_rng(0)
    matrices = {n: generator.normal(0, 0.2, (WIDTH, WIDTH)).astype(np.float32) for n in "ab"}
    matrices["a"][0] = 0
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["wide"], "first"),
        helper.make_node("Tanh", ["wide"], ["bent"]),
        helper.make_node("MatMul", ["bent", "b"], ["y"], "second"),
    ]
    samples = generator.normal(size=(4, 9, WIDTH)).astype(np.float32)
    samples[..., 0] = 20
    source = make_onnx(nodes, {"x": (1, 9, WIDTH)}, {"y": 1}, matrices)
    return make_case(source, {"x": samples}, precision="float32")


def integer_weights(gain=1.0):
    """An edit that stores the dense layers' weights as int8. `gain` falsifies the last one's."""

    def edit(model):
        graph = model.subgraphs[0]
        for op in graph.operators:
            if (
                model.operatorCodes[op.opcodeIndex].builtinCode
                == schema.BuiltinOperator.FULLY_CONNECTED
            ):
                tensor = graph.tensors[op.inputs[1]]
                values = model.buffers[tensor.buffer].data.view(np.float32)
                scale = np.abs(values).max() / 127
                model.buffers[tensor.buffer].data = np.rint(values / scale).astype("i1").view("u1")
                tensor.type = schema.TensorType.INT8
                tensor.quantization = schema.QuantizationParametersT()
                tensor.quantization.scale, tensor.quantization.zeroPoint = [scale], [0]
        tensor.quantization.scale = [scale * gain]

    return edit


def test_a_dynamic_file_passes_though_its_kernels_round_differently(floats, edit_model, validate):
    dynamic = edit_model(floats.model, integer_weights())
    status, report = validate(dynamic, "--samples", floats.samples, "--delegate", "xnnpack")
    assert (status, report["ops"]["status"]) == (PASSED, "agree")
    assert report["outputs"][0]["error"]["max_steps"] > 10

    wrong = edit_model(floats.model, integer_weights(1.2))
    status, report = validate(dynamic, "--samples", floats.samples, "--compiled", wrong)
    assert (status, report["ops"]["op"]["sources"]) == (MISMATCH, ["second"])


@pytest.mark.parametrize("blocks", [None, 3], ids=["per channel", "in blocks"])
def test_4_bit_weights_pass_or_the_runtime_is_told_it_is_too_old(
    blocks, python, cli, on_device, tmp_path
):
    model = tmp_path / "dense.tflite"
    model.write_bytes(dense(weights(8, 96, blocks)[0]))
    assert cli("bundle", model, "--samples", "random", "-o", tmp_path / "check.pyz").status == 0
    status, report = on_device(python, "check.pyz")
    if python == sys.executable:
        assert (status, report["ops"]["status"]) == (PASSED, "agree")
    else:
        assert (status, "is too old for this file" in report["error"]) == (SETUP_FAILED, True)


def test_noise_is_measured_behind_token_ids(make_case, make_onnx, edit_model, monkeypatch):
    generator = np.random.default_rng(0)
    matrices = {n: generator.normal(0, 0.2, (WIDTH, WIDTH)).astype(np.float32) for n in "ta"}
    nodes = [
        helper.make_node("Gather", ["t", "ids"], ["rows"]),
        helper.make_node("Tanh", ["rows"], ["bent"]),
        helper.make_node("MatMul", ["bent", "a"], ["y"]),
    ]
    source = make_onnx(nodes, {"ids": (1, 9)}, {"y": 1}, matrices)
    source.graph.input[0].type.tensor_type.elem_type = 6
    ids = generator.integers(0, WIDTH, (4, 1, 9), np.int32)
    made = make_case(source, {"ids": ids}, precision="float32")
    model = read_model(str(edit_model(made.model, integer_weights())))
    # As for a file that every kernel set on this machine rounds alike.
    monkeypatch.setattr(tolerances, "Backend", lambda _: Backend("none"))
    expected = InterpreterSession(model, Backend("none")).run_all([ids], {})
    assert tolerances.measure_rounding(model, [ids], expected)[0].max_steps > 0.5


def test_a_file_of_int8_int16_and_float_passes(make_case, validate):
    mixed = make_case(target="ethos-u", op_precision={"conv1": "int16"}, keep_float=["classify"])
    model = read_model(str(mixed.model))
    assert {"int8", "int16", "float32"} <= {model.tensors[i].dtype for i in model.activations}
    status, report = validate(mixed.bundle)
    assert (status, report["ops"]["status"]) == (PASSED, "agree")


def test_a_mask_may_be_infinite_or_the_lowest_float():
    tensor = Tensor(0, "scores", (3,), "float32", 0.0, 0, False)
    expected = np.float32([np.finfo(np.float32).min, 1, 1])
    errors = errors_in_steps(tensor, 0, np.float32([-np.inf, 1.25, -np.inf]), expected)
    assert errors.tolist() == [0, 256, np.inf]
