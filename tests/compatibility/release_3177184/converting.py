# From the manual of release 3177184. Never edit this: it stands for the programs that users have.

import struct
from pathlib import Path

import numpy as np
from npubridge import ConversionError, Report, convert_subgraph, register_converter

samples = np.load("samples.npy")
result = convert_subgraph("model.onnx", "ethos-u", calibration=samples, precision="mixed")
result.save("model.tflite")
print(result.report.memory.sram_bytes, result.report.uncertain_ops, result.report.min_runtime)
print([(step.name, step.gain_db, step.kept) for step in result.report.steps])
assert Report.from_json(result.report.to_json()) == result.report

result = convert_subgraph(
    "model.onnx", "ethos-u", calibration=samples, op_precision={"Conv*": "int16"}
)
assert {op.dtype for op in result.report.ops if op.macs} == {"int16"}

small = convert_subgraph(
    "model.onnx", "xnnpack", calibration=samples, precision="dynamic", weight_bits=4
)

result = convert_subgraph("model.onnx", precision="float16", shapes={"x": (1, 3, 6, 8)})

Path("labels.txt").write_text("cat\ndog\n")
result = convert_subgraph(
    "model.onnx",
    "xnnpack",
    calibration=samples,
    io_layout="nhwc",
    io_dtype={"x": "uint8"},
    mean=(123.675, 116.28, 103.53),
    std=(58.395, 57.12, 57.375),
    labels="labels.txt",
)

convert_subgraph("model.onnx", "xnnpack", precision="float32").save("float.tflite")
result = convert_subgraph("float.tflite", "edgetpu", calibration=np.load("samples.npy"))

lines = []
try:
    convert_subgraph("model.onnx", calibration=samples, min_snr_db=90, progress=lines.append)
except ConversionError as error:
    assert "dB" in str(error)
else:
    raise AssertionError("int8 does not reach 90 dB")
assert "\n".join(lines)


@register_converter("Convolution2DTransposeBias", framework="tflite")
def transposed_conv(b, x, weight, bias, *, custom_options):
    _, stride_w, stride_h = struct.unpack("<3i", custom_options)
    assert weight.shape[1:3] == (stride_h, stride_w), "other kernels need padding"
    weight = b.transpose(weight, (3, 0, 1, 2))
    y = b.conv_transpose(b.move_axis(x, -1, 1), weight, bias, strides=(stride_h, stride_w))
    return b.move_axis(y, 1, -1)
