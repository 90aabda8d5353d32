"""A stand-in for TFLite's benchmark_model, with the real program's flags, files and messages.

The settings file says how the imagined delegate behaves: "kernels" (how many partitions it runs,
or "all"), "loads", "percentiles", and "offset", which it adds to the last output.
"""

import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

KNOWN = """graph input_layer input_layer_shape input_layer_value_files output_filepath warmup_runs
warmup_min_secs num_runs min_secs num_threads use_xnnpack stable_delegate_settings_file"""

flags = dict(argument.removeprefix("--").split("=", 1) for argument in sys.argv[1:])
assert set(flags) <= set(KNOWN.split())
assert flags["use_xnnpack"] == "false"
settings = json.loads(Path(flags["stable_delegate_settings_file"]).read_text())

interpreter = Interpreter(flags["graph"])
interpreter.allocate_tensors()
files = dict(pair.split(":") for pair in flags["input_layer_value_files"].split(","))
names, shapes = flags["input_layer"].split(","), flags["input_layer_shape"].split(":")
for details, name, shape in zip(interpreter.get_input_details(), names, shapes, strict=True):
    values = np.fromfile(files[name], details["dtype"])
    interpreter.set_tensor(details["index"], values.reshape([*map(int, shape.split(","))]))
interpreter.invoke()
outputs = [interpreter.get_tensor(d["index"]) for d in interpreter.get_output_details()]
outputs[-1] += settings.get("offset", 0)
Path(flags["output_filepath"]).write_bytes(b"".join(output.tobytes() for output in outputs))

if "fatal" in settings:
    print("WARNING: The delegate is slow.")
    raise SystemExit(f"FATAL: {settings['fatal']}")
applied = "INFO: Explicitly applied STABLE_DELEGATE delegate, and the model graph will be"
kernels = settings.get("kernels", "all")
if not settings.get("loads", True):
    print("ERROR: Failed to load stable ABI delegate from stable ABI delegate binary (libnpu.so).")
elif kernels == "all":
    print(applied, "completely executed by the delegate.")
elif kernels:
    print(applied, f"partially executed by the delegate w/ {kernels} delegate kernels.")
else:
    print(
        "INFO: Though STABLE_DELEGATE delegate is explicitly applied, the model graph will not be "
        "executed by the delegate."
    )
for median in (9000, 2500):
    percentiles = f" p5=2400 median={median} p95=3100" if settings.get("percentiles", True) else ""
    print(f"INFO: count=2 first=2400 curr=3100 min=2400 max=3100 avg=2750 std=350{percentiles}")
print(
    "INFO: Inference timings in us: Init: 1.4e+06, First inference: 9000, Warmup (avg): 9000, "
    "Inference (avg): 2750.5"
)
