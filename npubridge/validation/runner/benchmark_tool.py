"""Running a stable delegate, which Python cannot load, through TFLite's benchmark_model.

The flags and messages are those of LiteRT's tflite/tools/benchmark/benchmark_tflite_model.cc.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from .errors import SetupError
from .model import Model
from .session import Placement, Session

# Where MediaTek's Genio images keep the settings of the Neuron stable delegate.
APU_SETTINGS = "/usr/share/label_image/stable_delegate_settings.json"
_COMPLETELY = "will be completely executed by the delegate"
_PARTIALLY = re.compile(r"will be partially executed by the delegate w/ ([0-9]+) delegate kernels")
_NOT_AT_ALL = "will not be executed by the delegate"
_TIMINGS = {
    "load": "Init: ",
    "warm_up": "First inference: ",
    "mean": "Inference (avg): ",
    # Older releases print neither of these.
    "median": " median=",
    "p95": " p95=",
}


class BenchmarkSession(Session):
    """Starts the program once for each sample, and exchanges tensors with it as files."""

    def __init__(self, model: Model, settings: str, program: str | None, threads: int) -> None:
        # Genio images keep it in /usr/sbin, which is not on every user's PATH.
        search = os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])
        found = shutil.which(program or "benchmark_model", path=search)
        if not found:
            raise SetupError(
                f"cannot find the program {program or 'benchmark_model'}, which runs a stable "
                "delegate. Give the path of the board's copy with --benchmark-model."
            )
        if not Path(settings).is_file():
            raise SetupError(
                f"the stable delegate's settings, {settings}, do not exist. Give the path of the "
                "board's JSON settings file to --delegate."
            )
        self._model, self._settings = model, settings
        self._command = [found, f"--stable_delegate_settings_file={settings}"]
        # With XNNPACK off, whatever is delegated is the stable delegate's.
        self._command += ["--use_xnnpack=false", f"--num_threads={threads}"]

    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        log, content = self._execute(feeds, warm_ups=0, runs=1)
        tensors = [port.tensor for port in self._model.outputs]
        ends = np.cumsum([tensor.nbytes for tensor in tensors])
        if len(content) != ends[-1]:
            raise SetupError(
                f"benchmark_model saved {len(content)} bytes of outputs, not {ends[-1]}. It must "
                f"be recent enough to have --output_filepath. It printed: {_last_lines(log)}"
            )
        return [
            np.frombuffer(content[end - tensor.nbytes : end], tensor.dtype).reshape(tensor.shape)
            for tensor, end in zip(tensors, ends)
        ]

    def placement(self, inputs: Sequence[np.ndarray]) -> Placement:
        log = self._execute([stack[0] for stack in inputs], warm_ups=0, runs=1)[0]
        if _COMPLETELY in log:
            return Placement(self._settings, 1, set(self._model.live_operators), {})
        partial = _PARTIALLY.search(log)
        return Placement(self._settings, int(partial.group(1)) if partial else 0, None, None)

    def latency(self, feeds: Sequence[np.ndarray], runs: int) -> dict[str, Any]:
        log = self._execute(feeds, warm_ups=1, runs=runs)[0]
        latency = {}
        for key, label in _TIMINGS.items():
            # The statistics of the warm-up come first.
            microseconds = re.findall(re.escape(label) + r"([0-9][0-9.e+]*)", log)
            latency[key] = float(microseconds[-1]) / 1000 if microseconds else None
        return latency

    def _execute(self, feeds: Sequence[np.ndarray], warm_ups: int, runs: int) -> tuple[str, bytes]:
        """The program's log, and the bytes of all outputs, one after another."""
        # The program matches inputs by position, and its flags cannot hold every tensor name.
        names = [f"input{place}" for place in range(len(feeds))]
        shapes = [",".join(map(str, port.tensor.shape)) for port in self._model.inputs]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            (folder / "model.tflite").write_bytes(self._model.content)
            (folder / "outputs").touch()
            for name, feed in zip(names, feeds):
                (folder / name).write_bytes(feed.tobytes())
            flags = {
                "graph": folder / "model.tflite",
                "input_layer": ",".join(names),
                "input_layer_shape": ":".join(shapes),
                "input_layer_value_files": ",".join(f"{name}:{folder / name}" for name in names),
                "output_filepath": folder / "outputs",
                "warmup_runs": warm_ups,
                "warmup_min_secs": 0,
                "num_runs": runs,
                "min_secs": 0,
            }
            finished = subprocess.run(
                [*self._command, *(f"--{flag}={value}" for flag, value in flags.items())],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            content = (folder / "outputs").read_bytes()
        log = finished.stdout
        if finished.returncode:
            raise SetupError(
                f"benchmark_model failed with status {finished.returncode}: {_last_lines(log)}"
            )
        # It runs on the CPU, and reports success, if it cannot load the delegate.
        if not (_COMPLETELY in log or _NOT_AT_ALL in log or _PARTIALLY.search(log)):
            raise SetupError(
                f"benchmark_model did not apply the delegate. Check delegate_path in "
                f"{self._settings}, and that the program has --stable_delegate_settings_file. It "
                f"printed: {_last_lines(log)}"
            )
        return log, content


def _last_lines(log: str) -> str:
    """The errors and warnings in a log, or else its end."""
    lines = [line for line in log.splitlines() if line.strip()]
    problems = [line for line in lines if line.startswith(("ERROR", "WARN", "FATAL"))]
    return " | ".join((problems or lines)[-5:])
