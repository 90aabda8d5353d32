# From the manual of release 3177184. Never edit this: it stands for the programs that users have.

import numpy as np
from npubridge import convert_subgraph

frames = np.load("frames.npy")
result = convert_subgraph(
    "vad.onnx",
    "apu",
    calibration=frames,
    state={"h": "h_next"},
    constants={"rate": 16000},
    io_dtype="int8",
)
result.save("vad.tflite")

from ai_edge_litert.interpreter import Interpreter

step = Interpreter("vad.tflite").get_signature_runner()
x, h = result.report.inputs
state = np.full(h.shape, h.zero_point, np.int8)
for frame in frames:
    quantized = np.clip(np.round(frame / x.scale) + x.zero_point, -128, 127).astype(np.int8)
    outputs = step(x=quantized, h=state)
    state = outputs["h_next"]
