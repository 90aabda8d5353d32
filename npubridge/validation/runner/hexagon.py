"""Running a model in Qualcomm's x86 emulator of the Hexagon NPU.

LiteRT's Qualcomm plugin compiles it, and ONNX Runtime's QNN provider loads each partition.
"""

from __future__ import annotations

import inspect
import os
import pickle
import re
import subprocess
import sys
import weakref
from collections import Counter
from typing import Any, Sequence

import numpy as np

from .errors import SetupError
from .hexagon_worker import serve_qualcomm
from .interpreter import Backend, InterpreterSession
from .model import Model, Tensor
from .session import Placement, Session

EMULATOR = "hexagon-emulator"
_DISPATCH_OP = "DISPATCH_OP"


class _Worker:
    """Qualcomm's libraries need an older LiteRT, and print freely, so they get their own Python."""

    def __init__(self) -> None:
        python = os.environ.get("NPUBRIDGE_QUALCOMM_PYTHON") or sys.executable
        program = f"from __future__ import annotations\n{inspect.getsource(serve_qualcomm)}"
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            [python, "-I", "-c", f"{program}\nserve_qualcomm()"],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
        )
        weakref.finalize(self, self._process.communicate)  # The end of its input ends it.
        self.ask(
            "start",
            failure=f"Qualcomm's emulator does not load in {python}",
            advice="It has a licence of its own. In a separate environment on x86-64 Linux, run "
            "`pip install onnxruntime-qnn==2.7.0 ai-edge-litert==2.2.0 onnx`, and set "
            "NPUBRIDGE_QUALCOMM_PYTHON to that Python.",
        )

    def ask(self, *request: object, failure: str, advice: str = "") -> Any:
        process = self._process
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            error, answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            error, answer = "its process ended", None
        if error:
            raise SetupError(f"{failure} ({error}). {advice}".strip())
        return answer


class _Partition:
    def __init__(self, worker: _Worker, model: Model, index: int) -> None:
        def described(tensor: Tensor) -> tuple[str, str, tuple[int, ...]]:
            name = re.sub(r"[^0-9A-Za-z_]", "_", tensor.name)  # as the plugin writes it
            return name, tensor.dtype, tensor.shape or (1,)

        op = model.operators[index]
        self._worker, self._index = worker, index
        self._results = [model.tensors[i] for i in op.outputs]
        ports = ([described(model.tensors[i]) for i in side] for side in (op.inputs, op.outputs))
        failure = "the emulator cannot load the model"
        advice = "It emulates an SM8650, so leave out a file that was compiled for another chip."
        worker.ask("load", index, model.options_of(index), *ports, failure=failure, advice=advice)

    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        stored = [feed.tobytes() for feed in feeds]
        results = self._worker.ask("run", self._index, stored, failure="the emulator failed")
        return [np.frombuffer(b, t.dtype).reshape(t.shape) for b, t in zip(results, self._results)]


class EmulatorSession(Session):
    """The partitions run in the emulator, and the ops between them on LiteRT's kernels."""

    def __init__(self, model: Model) -> None:
        worker, compiled = _Worker(), model
        if _DISPATCH_OP in model.custom_ops:
            worker.ask("keep", model.content, failure="the emulator cannot read the model")
        else:
            # The plugin makes "a:0" and "a_0" one name, and fails if both are outputs.
            model = model.with_plain_names()
            failure, advice = "Qualcomm's compiler failed", "Convert the model for hexagon."
            content = worker.ask("compile", model.content, failure=failure, advice=advice)
            compiled = Model(content, model.label)
        self._model, self._compiled = model, compiled
        self._steps: list[tuple[_Partition | Session, Sequence[int], Sequence[int]]] = []
        for index, op in enumerate(compiled.operators):
            if op.custom_name == _DISPATCH_OP:
                self._steps.append((_Partition(worker, compiled, index), op.inputs, op.outputs))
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
            compiled.tensors[op.outputs[0]].name
            for op in compiled.operators
            if op.custom_name != _DISPATCH_OP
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
