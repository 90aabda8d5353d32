"""Running a model in Qualcomm's x86 emulator of the Hexagon NPU.

LiteRT's Qualcomm plugin compiles it, and ONNX Runtime's QNN provider loads each partition.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from .errors import SetupError
from .interpreter import Backend, InterpreterSession
from .model import CUSTOM, Model, Tensor
from .session import Placement, Session

EMULATOR = "hexagon-emulator"
QUALCOMM_PACKAGES = "onnxruntime-qnn==2.7.0 ai-edge-litert==2.2.0 onnx sympy"
# A Snapdragon 8 Gen 3, by LiteRT's name and by QNN's number.
_CHIP, _CHIP_NUMBER = "SM8650", "57"


@functools.lru_cache(maxsize=None)
def _qualcomm_modules() -> tuple[Any, Any, Any]:
    try:
        qnn, runtime, onnx = map(
            importlib.import_module, ("onnxruntime_qnn", "onnxruntime", "onnx")
        )
    except ImportError as error:
        raise SetupError(
            f"Qualcomm's emulator is not installed ({error}). It has a licence of its own. In a "
            f"separate environment on x86-64 Linux, run `pip install {QUALCOMM_PACKAGES}`. Run the "
            "bundle with that Python, or name it in NPUBRIDGE_QUALCOMM_PYTHON."
        ) from error
    runtime.set_default_logger_severity(4)
    runtime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    return qnn, runtime, onnx


def _compile_for_hexagon(model: Model) -> Model:
    libraries = _qualcomm_modules()[0].LIB_DIR_FULL_PATH
    litert = Path(str(importlib.import_module("ai_edge_litert").__file__)).parent
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "model.tflite"), Path(folder, "compiled.tflite")
        source.write_bytes(model.content)
        flags = {"cmd": "apply", "model": source, "o": result, "soc_manufacturer": "Qualcomm"}
        flags.update(soc_model=_CHIP, libs=litert / "vendors/qualcomm/compiler")
        finished = subprocess.run(
            [str(litert / "tools/apply_plugin_main"), *(f"--{k}={v}" for k, v in flags.items())],
            env={**os.environ, "LD_LIBRARY_PATH": f"{libraries}:{litert}"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if finished.returncode:
            errors = [line.strip() for line in finished.stdout.splitlines() if "ERROR" in line]
            raise SetupError(
                f"Qualcomm's compiler failed with status {finished.returncode} "
                f"({' | '.join(errors[-3:])}). Convert the model for the target hexagon."
            )
        return Model(result.read_bytes(), model.label)


class _Partition:
    """One compiled op. Its options say where in the file its QNN context lies."""

    def __init__(self, model: Model, index: int) -> None:
        qnn, runtime, onnx = _qualcomm_modules()
        op, helper = model.operators[index], onnx.helper
        place = importlib.import_module("flatbuffers.flexbuffers").Loads(model.options_of(index))

        def port(tensor: Tensor) -> Any:
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
            name = re.sub(r"[^0-9A-Za-z_]", "_", tensor.name)  # as the plugin writes it
            return helper.make_tensor_value_info(name, kind, tensor.shape or (1,))

        self._results = [model.tensors[i] for i in op.outputs]
        inputs = [port(model.tensors[i]) for i in op.inputs]
        outputs = [port(tensor) for tensor in self._results]
        self._names = [each.name for each in inputs]
        start = place["bytecode_offset"]
        node = helper.make_node(
            "EPContext",
            self._names,
            [each.name for each in outputs],
            name=place["name"],
            domain="com.microsoft",
            embed_mode=1,
            ep_cache_context=model.content[start : start + place["bytecode_size"]],
            source=qnn.EP_NAME,
            main_context=1,
            partition_name=place["name"],
        )
        wrapper = helper.make_model(
            helper.make_graph([node], "partition", inputs, outputs),
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
            ir_version=10,
        )
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        devices = [each for each in runtime.get_ep_devices() if each.ep_name == qnn.EP_NAME]
        settings = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": _CHIP_NUMBER}
        try:
            options.add_provider_for_devices(devices[:1], settings)
            self._session = runtime.InferenceSession(wrapper.SerializeToString(), options)
        except Exception as error:  # ONNX Runtime's errors share no narrower one.
            raise SetupError(f"the emulator cannot load the model ({error}).") from error

    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            results = self._session.run(None, dict(zip(self._names, map(np.atleast_1d, feeds))))
        except Exception as error:
            raise SetupError(f"the emulator fails to run the model ({error}).") from error
        return [value.reshape(tensor.shape) for value, tensor in zip(results, self._results)]


class EmulatorSession(Session):
    """The partitions run in the emulator, and the ops between them on LiteRT's kernels."""

    def __init__(self, model: Model) -> None:
        compiled = model
        if not model.custom_ops:
            # The plugin makes "a:0" and "a_0" one name, and fails if both are outputs.
            model = model.with_plain_names()
            compiled = _compile_for_hexagon(model)
        self._model, self._compiled = model, compiled
        self._steps: list[tuple[_Partition | Session, Sequence[int], Sequence[int]]] = []
        for index, op in enumerate(compiled.operators):
            if op.code == CUSTOM:
                self._steps.append((_Partition(compiled, index), op.inputs, op.outputs))
                continue
            known = {port.tensor.index for port in compiled.inputs}
            known.update(i for _, _, outputs in self._steps for i in outputs)
            read = sorted(known.intersection(op.inputs))
            alone = compiled.cut([index], read or [compiled.inputs[0].tensor.index], op.outputs)
            read = [port.tensor.index for port in alone.inputs]
            self._steps.append((InterpreterSession(alone, Backend("none")), read, op.outputs))

    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = {port.tensor.index: feed for port, feed in zip(self._compiled.inputs, feeds)}
        for step, inputs, outputs in self._steps:
            values.update(zip(outputs, step.run([values[i] for i in inputs])))
        return [values[port.tensor.index] for port in self._compiled.outputs]

    def placement(self, inputs: Sequence[np.ndarray]) -> Placement:
        model, compiled = self._model, self._compiled
        left = [step for step, _, _ in self._steps if isinstance(step, InterpreterSession)]
        kept = {
            compiled.tensors[op.outputs[0]].name for op in compiled.operators if op.code != CUSTOM
        }
        delegated = {
            index
            for index, op in enumerate(model.operators)
            if model.tensors[op.outputs[0]].name not in kept
        }
        on_cpu = Counter(session.op_names()[0] for session in left)
        return Placement(EMULATOR, len(self._steps) - len(left), delegated, dict(on_cpu))

    def latency(self, feeds: Sequence[np.ndarray], runs: int) -> dict[str, Any]:
        """An emulator's time says nothing of a chip's."""
        return dict.fromkeys(("load", "warm_up", "mean", "median", "p95"))
