"""Vela and TFLite Micro's own interpreter, as judges of a converted file."""

from collections import Counter

import numpy as np
import pytest

from npubridge import get_target
from npubridge.targets.arm.micro import TFLITE_MICRO
from npubridge.tflite.reader import read
from npubridge.tflite.runtime import Session
from npubridge.verify.compiler import Compiler


def assert_vela_agrees(result):
    """Vela leaves the predicted ops on the CPU, in forms that TFLite Micro can load."""
    pytest.importorskip("ethosu.vela")
    report = result.report
    compiled, outcome, _ = Compiler(get_target(report.target)).run(result.tflite, report)
    predicted = Counter(op.op for op in report.ops if op.device != "npu")
    assert +outcome.on_cpu == predicted, (outcome.refusals, [op.reason for op in report.cpu_ops])
    for op in read(compiled, "Vela's output").model.operators:
        assert op.name != "RESHAPE" or op.inputs[0].dtype == op.output.dtype
        assert TFLITE_MICRO.has_kernel(op) or any(op.name in each for each in report.warnings)


def assert_micro_agrees(result, inputs, tolerance=0.0):
    """TFLite Micro runs the uncompiled file, and gives what LiteRT gives."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    stored = [
        np.asarray(x, port.dtype) for x, port in zip(inputs, result.report.inputs, strict=True)
    ]
    interpreter = runtime.Interpreter.from_bytes(result.tflite, arena_size=2**22)
    for index, value in enumerate(stored):
        interpreter.set_input(value, index)
    interpreter.invoke()
    for index, wanted in enumerate(Session(result.tflite, "builtin").run(stored)):
        np.testing.assert_allclose(interpreter.get_output(index), wanted, 1e-5, tolerance)
