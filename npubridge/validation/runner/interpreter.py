"""Running a model in the Python interpreter of LiteRT or tflite-runtime."""

from __future__ import annotations

import ctypes
import importlib
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Sequence

import numpy as np

from .errors import SetupError
from .model import FULLY_CONNECTED, Model, release_of
from .session import Placement, Session

_RESOLVERS = {"reference": "BUILTIN_REF", "default": "BUILTIN", "xnnpack": "BUILTIN"}
# Older runtimes load a FULLY_CONNECTED with a scale for each channel, and compute nonsense.
_PER_CHANNEL_DENSE = (2, 10)


def load_runtime() -> tuple[Any, str]:
    """The interpreter module, and its package's name and version."""
    failures = []
    for package in ("ai_edge_litert", "tflite_runtime"):
        try:
            module = importlib.import_module(f"{package}.interpreter")
        except ImportError as error:
            failures.append(str(error))
        else:
            return module, f"{package.replace('_', '-')} {sys.modules[package].__version__}"
    raise SetupError(
        f"no TFLite runtime loads ({'; '.join(failures)}). Install ai-edge-litert, or "
        "tflite-runtime with numpy<2."
    )


def describe_runtime() -> str:
    try:
        return load_runtime()[1]
    except SetupError:
        return "no Python runtime"  # benchmark_model needs none.


def _is_older_than(release: tuple[int, ...]) -> bool:
    runtime = describe_runtime()
    # ai-edge-litert has version numbers of its own, and is newer than every tflite-runtime.
    return runtime.startswith("tflite-runtime") and release_of(runtime) < release


def _has_per_channel_dense(model: Model) -> bool:
    weights = [i for op in model.operators if op.code == FULLY_CONNECTED for i in op.inputs]
    return any(model.tensors[index].per_channel for index in weights)


def outdated_runtime(model: Model, cause: str = "") -> str:
    """A sentence that says so if the runtime is too old for the model, or else nothing."""
    release = max(model.min_runtime, _PER_CHANNEL_DENSE if _has_per_channel_dense(model) else ())
    if not _is_older_than(release) and "Didn't find op for builtin opcode" not in cause:
        return ""
    needed = ".".join(map(str, release))
    return (
        f"The runtime, {describe_runtime()}, is too old for this file"
        + (f", which needs TensorFlow Lite {needed} or newer" if needed else "")
        + ". Install a recent ai-edge-litert, or convert for a target and precision "
        "that this runtime supports."
    )


@dataclass(frozen=True)
class Backend:
    """Which kernels run: reference, none (optimized), default, xnnpack, or external."""

    kind: str
    library: str = ""
    options: dict[str, str] = field(default_factory=dict)
    threads: int = 1

    def load_delegate(self) -> Any:
        try:
            library = ctypes.CDLL(self.library)
        except OSError as error:
            raise SetupError(
                f"cannot load the delegate {self.library} ({error}). Install the vendor's runtime "
                "(libedgetpu for an Edge TPU), or give the library's full path to --delegate. "
                "--delegate none checks the CPU alone."
            ) from error
        if not hasattr(library, "tflite_plugin_create_delegate"):
            raise SetupError(
                f"{self.library} is not an external delegate: it lacks "
                "tflite_plugin_create_delegate. If it is a stable delegate, give its JSON "
                "settings file to --delegate, or use --delegate apu on a MediaTek Genio board."
            )
        try:
            return load_runtime()[0].load_delegate(self.library, self.options)
        except ValueError as error:
            raise SetupError(
                f"the delegate did not start ({' '.join(str(error).split())}). Check that the "
                "device is attached and that you may open it, and check each --delegate-option."
            ) from error


class InterpreterSession(Session):
    def __init__(self, model: Model, backend: Backend) -> None:
        self._model, self.backend = model, backend
        runtime = load_runtime()[0]
        start = time.perf_counter()
        # XNNPACK stays off beside an external delegate, so whatever is delegated is the latter's.
        resolver = _RESOLVERS.get(backend.kind, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
        delegates = [backend.load_delegate()] if backend.library else []
        try:
            self._interpreter = runtime.Interpreter(
                model_content=model.content,
                experimental_delegates=delegates,
                num_threads=backend.threads,
                experimental_op_resolver_type=runtime.OpResolverType[resolver],
            )
            self._interpreter.allocate_tensors()
            self._inputs = self._interpreter.get_input_details()
            self._outputs = self._interpreter.get_output_details()
        except (ValueError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            advice = outdated_runtime(model, cause) or (
                "A custom op needs its vendor's delegate: give it with --delegate."
                if "custom op" in cause
                else "Try --delegate none; if that fails too, the file is invalid or the runtime "
                "is too old for it."
            )
            raise SetupError(f"the runtime cannot load the model ({cause}). {advice}") from error
        self._load_milliseconds = (time.perf_counter() - start) * 1000
        self._milliseconds: list[float] = []

    def run(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        interpreter = self._interpreter
        try:
            for details, feed in zip(self._inputs, feeds):
                interpreter.set_tensor(details["index"], np.asarray(feed))
            interpreter.reset_all_variables()
            start = time.perf_counter()
            interpreter.invoke()
            self._milliseconds.append((time.perf_counter() - start) * 1000)
            return [interpreter.get_tensor(details["index"]) for details in self._outputs]
        except (ValueError, RuntimeError) as error:
            failure = f"the model fails to run ({' '.join(str(error).split())})."
            raise SetupError(f"{failure} {outdated_runtime(self._model)}".strip()) from error

    def latency(self, feeds: Sequence[np.ndarray], runs: int) -> dict[str, Any]:
        for _ in range(runs):
            self.run(feeds)
        timed = self._milliseconds[-runs:]
        return {
            "load": self._load_milliseconds,
            "warm_up": self._milliseconds[0],
            "mean": float(np.mean(timed)),
            "median": float(np.median(timed)),
            "p95": float(np.percentile(timed, 95)),
        }

    def op_names(self) -> list[str]:
        return [str(node["op_name"]) for node in self._interpreter._get_ops_details()]

    def placement(self, inputs: Sequence[np.ndarray]) -> Placement:
        model, backend, names = self._model, self.backend, self.op_names()
        # The model's ops are followed by one node for each delegated partition.
        partitions = self._interpreter._get_ops_details()[len(model.operators) :]
        delegated = {
            op for node in partitions for op in model.ancestors(node["outputs"], node["inputs"])
        }
        on_cpu = Counter(names[op] for op in model.live_operators if op not in delegated)
        return Placement(
            backend.library or ("none" if backend.kind == "none" else "xnnpack"),
            len(partitions) if delegated.intersection(model.live_operators) else 0,
            delegated,
            dict(sorted(on_cpu.items())),
            names,
        )


def has_sound_reference(model: Model) -> bool:
    """Whether the reference kernels can run the model. They lag behind the optimized ones."""
    if _has_per_channel_dense(model) and describe_runtime().startswith("tflite-runtime"):
        return False  # They compute nonsense for it, in 2.14 too.
    try:
        InterpreterSession(model, Backend("reference"))
    except SetupError:
        return False  # They know fewer op versions.
    return True


def run_reference(model: Model, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs of the reference kernels, or of the optimized ones where those are unsound."""
    if _has_per_channel_dense(model) and _is_older_than(_PER_CHANNEL_DENSE):
        raise SetupError(outdated_runtime(model))
    backend = Backend("reference" if has_sound_reference(model) else "none")
    outputs = InterpreterSession(model, backend).run_all(inputs, model.state)
    for port, stack in zip(model.outputs, outputs):
        if stack.shape[1:] != port.tensor.shape:
            raise SetupError(
                f"{port.name!r} comes out with shape {list(stack.shape[1:])}, but the file "
                f"declares {list(port.tensor.shape)}. Convert the model with static shapes."
            )
    return outputs
