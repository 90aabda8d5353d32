"""Python code that feeds a file, for its user to copy."""

from collections.abc import Iterator

from npubridge.ir.tensor import QUANTIZED
from npubridge.report.data import Findings, PortEntry

_OPENING = """\
import numpy as np
from ai_edge_litert.interpreter import Interpreter  # or tflite_runtime.interpreter

interpreter = Interpreter("model.tflite")
{}


def run(feeds):"""
_BY_POSITION = """\
interpreter.allocate_tensors()
inputs = [each["index"] for each in interpreter.get_input_details()]
outputs = [each["index"] for each in interpreter.get_output_details()]"""


def feeding_code(report: Findings, signature: str | None = None) -> str:
    """It defines `run`, from arrays by name to real values in the source's axis order."""
    by_key = signature is not None
    body = ["given = {}"] * by_key
    for index, port in enumerate(report.inputs):
        array = f"np.array(x, {port.dtype!r}, order='C')"
        by_position = f"interpreter.set_tensor(inputs[{index}], {array})"
        body += [*_feed(port), f"given[{port.name!r}] = {array}" if by_key else by_position]
    body += ["outputs = runner(**given)" if by_key else "interpreter.invoke()", "results = {}"]
    for index, port in enumerate(report.outputs):
        read = f"outputs[{port.name!r}]" if by_key else f"interpreter.get_tensor(outputs[{index}])"
        body += [f"y = {read}", *_fetch(port)]
    runner = f"runner = interpreter.get_signature_runner({signature!r})"
    zeros = ", ".join(f"{port.name!r}: np.zeros({_given_shape(port)})" for port in report.inputs)
    lines = [f"    {line}" for line in [*body, "return results"]]
    opening = _OPENING.format(runner if by_key else _BY_POSITION)
    return "\n".join([opening, *lines, "", "", f"results = run({{{zeros}}})", ""])


def _given_shape(port: PortEntry) -> list[int]:
    """Pixels come as the file takes them, which is as a camera gives them if it is NHWC."""
    return list(port.shape if port.mean else port.source_shape)


def _feed(port: PortEntry) -> Iterator[str]:
    meaning = "pixels of 0 to 255, " if port.mean else ""
    yield f"x = np.asarray(feeds[{port.name!r}])  # {meaning}{_given_shape(port)}"
    if port.layout == "nhwc" and not port.mean:
        yield "x = x.transpose(0, 2, 3, 1)"
    if port.scale is not None and not port.mean:
        steps = f"np.rint(x / {port.scale:.9g}){_plus(port.zero_point or 0)}"
        limits = QUANTIZED.get(port.dtype)
        yield (f"x = np.clip({steps}, {limits[0]}, {limits[1]})" if limits else f"x = {steps}")


def _fetch(port: PortEntry) -> Iterator[str]:
    if port.scale is not None:
        yield f"y = (y.astype('float32'){_plus(-(port.zero_point or 0))}) * {port.scale:.9g}"
    yield f"results[{port.name!r}] = y{'.transpose(0, 3, 1, 2)' * (port.layout == 'nhwc')}"


def _plus(number: int) -> str:
    return f" {'-' if number < 0 else '+'} {abs(number)}" if number else ""
