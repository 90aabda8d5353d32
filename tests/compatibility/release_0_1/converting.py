# From the manual of release 0.1. Never edit this: it stands for the programs that users have.

from pathlib import Path

from npubridge import Report

import numpy as np
from npubridge import convert_subgraph

samples = np.load("samples.npy")  # about 100 real inputs, [N, C, H, W]
result = convert_subgraph("model.onnx", target="apu", calibration=samples)
result.save("model.tflite")
print(result.report)  # placement, fusions, rewrites, error per output

from npubridge import register_converter


@register_converter("ScaledTanh", domain="my.ops")
def scaled_tanh(b, x, *, alpha=1.0, beta=1.0):
    return b.mul(b.unary("tanh", b.mul(x, beta)), alpha)

import numpy as np
from npubridge import convert_subgraph

samples = np.load("samples.npy")
result = convert_subgraph(
    "model.onnx", "edgetpu", calibration=samples, io_layout="nhwc", io_dtype="int8"
)
result.save("model.tflite")
(name,) = (port.name for port in result.report.inputs)
outputs = result.run({name: samples[:1]})

print(result.report)
result.report.save("report.html")  # or .json; to_html() and to_json() give the text
result.report.save("report.json")
report = Report.from_json(Path("report.json").read_text())

from npubridge import convert_segments, load_segments

segments = convert_segments("detector.onnx", "apu", calibration=samples)
print(segments)  # each file's report, and why the host has each of its nodes
segments.save("detector.zip")
segments[0].result.save("body.tflite")

outputs = load_segments("detector.zip").run({"x": samples[:1]})
