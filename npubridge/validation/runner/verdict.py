"""One run of a suite on a device, and its verdict."""

from __future__ import annotations

import argparse
import math
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from .benchmark_tool import APU_SETTINGS, BenchmarkSession
from .errors import SetupError
from .hexagon import EMULATOR, EmulatorSession
from .interpreter import (
    Backend,
    InterpreterSession,
    describe_runtime,
    has_sound_reference,
    outdated_runtime,
    run_reference,
)
from .model import BATCH_MATMUL, Model, Tensor, match_ports, structure
from .samples import with_state
from .session import Placement, Session
from .single_ops import op_errors
from .suite import Suite
from .tolerances import (
    Drift,
    decibels,
    drift_of,
    errors_in_steps,
    is_label,
    is_within,
    measure_rounding,
    npu_leeway,
    real_values,
    root_mean_square,
    spread_of,
    step_size,
    tolerance_for,
    widened,
)

_CPU_DELEGATES = ("none", "xnnpack")
_EDGETPU_OP = "edgetpu-custom-op"
_VX_LIBRARY = "libvx_delegate.so"
_EDGETPU_LIBRARIES = {"Darwin": "libedgetpu.1.dylib", "Windows": "edgetpu.dll"}


class Validation:
    """One run of a suite on one backend."""

    def __init__(self, suite: Suite, arguments: argparse.Namespace) -> None:
        self._suite = suite
        self._model = suite.model
        self._arguments = arguments
        self._notes: list[str] = []
        self._tested = suite.compiled or suite.model
        if suite.compiled and suite.compiled.custom_ops and arguments.delegate in _CPU_DELEGATES:
            self._tested = suite.model
            self._notes.append("The compiled model needs its delegate, and was not run.")
        self._delegate = arguments.delegate
        if self._delegate is None and _EDGETPU_OP in self._tested.custom_ops:
            self._delegate = "edgetpu"
        self._is_vendors = self._delegate not in (None, *_CPU_DELEGATES)

    def _open(self, model: Model) -> Session:
        """Load a model on the delegate that the user chose."""
        arguments, name = self._arguments, self._delegate or "default"
        options = dict(arguments.delegate_option)
        if name == "apu" or name.endswith(".json"):
            if options:
                raise SetupError("a stable delegate reads its options from its settings file.")
            settings = APU_SETTINGS if name == "apu" else name
            return BenchmarkSession(model, settings, arguments.benchmark_model, arguments.threads)
        if arguments.benchmark_model:
            raise SetupError("--benchmark-model needs --delegate apu or --delegate SETTINGS.json.")
        if options and (name == EMULATOR or not self._is_vendors):
            raise SetupError("--delegate-option needs --delegate edgetpu, verisilicon or PATH.")
        if name == EMULATOR:
            return EmulatorSession(model)
        if not self._is_vendors:
            return InterpreterSession(model, Backend(name, threads=arguments.threads))
        if name == "edgetpu":
            name = _EDGETPU_LIBRARIES.get(platform.system(), "libedgetpu.so.1")
        elif name == "verisilicon":
            name = _VX_LIBRARY
        elif Path(name).is_file():
            name = str(Path(name).absolute())  # The loader does not look in the working directory.
        return InterpreterSession(model, Backend("external", name, options, arguments.threads))

    def report(self) -> dict[str, Any]:
        actual, delegation, latency = self._run_device()
        self._settle_expectations()
        outputs = [self._compare(index, stack) for index, stack in enumerate(actual)]
        outputs_pass = all(output["passed"] for output in outputs)
        # Rounding noise or a saturated softmax can hide a faulty op behind outputs that pass.
        outputs_decide = self._arguments.tolerance is not None and outputs_pass
        ops = None
        if not (outputs_decide or self._arguments.outputs_only):
            ops = self._judge_ops(actual, outputs_pass)
            if ops["status"] != "diverged":
                ops = self._find_changed_weights() or ops
        if outputs_pass and (ops is None or ops["status"] == "unavailable"):
            self._note_weak_tolerances()
        passed = outputs_pass and not (ops and ops["status"] == "diverged")
        if not passed:
            self._notes += filter(None, [outdated_runtime(self._tested)])
        if self._model.state:
            self._notes.append(
                "The samples ran in order as one sequence, each on the state that this device "
                "computed from the one before."
            )
        return {
            "status": "passed" if passed else "mismatch",
            "model": self._tested.label,
            "samples": len(self._suite.inputs[0]),
            "device": _describe_device(),
            "delegate": delegation,
            "latency_ms": latency,
            "outputs": outputs,
            "ops": ops,
            "notes": self._notes,
        }

    def _run_device(self) -> tuple[list[np.ndarray], dict[str, Any], dict[str, Any]]:
        input_places, output_places = match_ports(self._model, self._tested)
        inputs = [self._suite.inputs[input_places.index(i)] for i in range(len(input_places))]
        state = {input_places[i]: output_places[o] for i, o in self._model.state.items()}
        session = self._open(self._tested)
        # This comes first, since it tells whether the delegate runs anything at all.
        delegation = self._describe_delegation(session.placement(inputs))
        results = session.run_all(inputs, state)
        latency = session.latency([stack[0] for stack in inputs], self._arguments.runs)
        latency.update(runs=self._arguments.runs, threads=self._arguments.threads)
        return [results[place] for place in output_places], delegation, latency

    def _describe_delegation(self, placement: Placement) -> dict[str, Any]:
        self._delegated, self._op_names = placement.delegated, placement.op_names
        if not placement.partitions and self._is_vendors:
            raise SetupError(
                f"the delegate {placement.name} took no op, so the model would run on the CPU. If "
                "the device needs a compiled model, as an Edge TPU does, give it with --compiled. "
                "Otherwise convert for this device's target; `npubridge inspect` shows what fits."
            )
        if not placement.partitions and self._delegate != "none":
            finding = (
                f"XNNPACK took no op on {describe_runtime()}. It has no int16 kernels, and some "
                "builds, such as tflite-runtime 2.14 on x86, delegate no quantized op."
            )
            if self._delegate == "xnnpack":
                raise SetupError(f"{finding} Install ai-edge-litert, or use --delegate none.")
            self._notes.append(f"{finding} The built-in CPU kernels ran the model.")
        has_products = any(op.code == BATCH_MATMUL for op in self._tested.operators)
        if self._delegate == "apu" and has_products and placement.delegated is None:
            self._notes.append(
                "MediaTek's stable delegate is reported to refuse BATCH_MATMUL, which this model "
                "has. LiteRT's MediaTek plugin takes it."
            )
        live = self._tested.live_operators
        return {
            "name": placement.name,
            "ops": len(live),
            "delegated_ops": None if self._delegated is None else len(self._delegated & {*live}),
            "partitions": placement.partitions,
            "cpu_ops": placement.cpu_ops,
        }

    def _settle_expectations(self) -> None:
        """Work out on this device what no bundle has recorded."""
        suite, model = self._suite, self._model
        expected, rounding = suite.expected, suite.rounding
        if expected is None or rounding is None:
            try:
                reference = run_reference(model, suite.inputs)
                rounding = measure_rounding(model, suite.inputs, reference)
            except SetupError as error:
                if expected is None:
                    raise SetupError(
                        "the samples hold no expected outputs, and the CPU kernels cannot "
                        f"supply them: {error} Or bundle the model as it was before compiling."
                    ) from error
                rounding = [Drift(0, 0)] * len(expected)
                self._notes.append(
                    "The model does not run on the CPU, so its rounding noise is unknown and the "
                    "default tolerance is the tightest. A bundle records that noise."
                )
            if expected is None:
                expected = reference
                self._notes.append("Expected outputs come from this device's own CPU kernels.")
        self._expected = expected
        self._spreads = [
            spread_of(port.tensor, model.step(port.tensor), stack)
            for port, stack in zip(model.outputs, expected)
        ]
        fixed = self._arguments.tolerance
        self._tolerances = [
            widened(tolerance_for(port.tensor, drift, spread), self._leeway(port.tensor), spread)
            if fixed is None or is_label(port.tensor)
            else Drift(fixed, fixed)
            for port, drift, spread in zip(model.outputs, rounding, self._spreads)
        ]

    def _leeway(self, tensor: Tensor) -> int:
        return npu_leeway(self._model, tensor) if self._is_vendors else 1

    def _compare(self, index: int, actual: np.ndarray) -> dict[str, Any]:
        port, expected = self._model.outputs[index], self._expected[index]
        tensor, step = port.tensor, self._model.step(port.tensor)
        drift = drift_of(errors_in_steps(tensor, step, actual, expected))
        ours, theirs = real_values(tensor, actual), real_values(tensor, expected)
        against_float = None
        if self._suite.floats:
            floats = self._suite.floats[index].astype(np.float64)
            against_float = {"device": decibels(ours, floats), "host": decibels(theirs, floats)}
        return {
            "name": port.name,
            "passed": is_within(drift, self._tolerances[index]),
            "step": None if is_label(tensor) else step_size(step, expected),
            "error": asdict(drift),
            "tolerance": asdict(self._tolerances[index]),
            "snr_db": None if is_label(tensor) else decibels(ours, theirs),
            "float_snr_db": against_float,
        }

    def _note_weak_tolerances(self) -> None:
        for port, tolerance, spread in zip(self._model.outputs, self._tolerances, self._spreads):
            if tolerance.rms_steps >= spread:
                self._notes.append(
                    f"The check of {port.name!r} is weak: on these samples it varies by less "
                    "than the tolerance. Bundle more varied samples."
                )

    def _diverged(self, index: int, output: int, reason: str) -> dict[str, Any]:
        names = self._op_names or InterpreterSession(self._model, Backend("none")).op_names()
        op = {
            "index": index,
            "type": names[index],
            "output": self._model.tensors[output].name,
            "sources": self._model.sources[index],
            "delegated": None if self._delegated is None else index in self._delegated,
        }
        return {"status": "diverged", "op": op, "reason": reason}

    def _find_changed_weights(self) -> dict[str, Any] | None:
        """Find a wrong weight that the samples barely touch, or that the judge reads too."""
        model = self._model
        if structure(self._tested) != structure(model):
            return None
        recorded = self._suite.checksums or model.checksums
        for index, (then, now) in enumerate(zip(recorded, self._tested.checksums)):
            if then != now:
                reason = "its weights are not those that gave the expected outputs"
                return self._diverged(index, model.operators[index].outputs[0], reason)
        return None

    def _choose_judge(self, sample: int) -> Backend:
        """The reference kernels, unless the optimized ones are far nearer the expected outputs."""
        feeds = [s[sample] for s in with_state(self._model, self._suite.inputs, self._expected)]
        misses = {"reference": math.inf, "none": math.inf}
        for kind in ("reference", "none") if has_sound_reference(self._model) else ("none",):
            results = InterpreterSession(self._model, Backend(kind)).run(feeds)
            misses[kind] = max(self._miss(i, sample, result) for i, result in enumerate(results))
            if misses[kind] == 0:
                break
        best = "none" if 2 * misses["none"] < misses["reference"] else "reference"
        if misses[best] > math.sqrt(len(self._suite.inputs[0])):
            raise SetupError(
                "this device's CPU kernels miss the expected outputs too, so nothing here can "
                "judge an op. Either the outputs belong to another model or other inputs, or "
                "the runtime is at fault"
            )
        return Backend(best)

    def _miss(self, index: int, sample: int, actual: np.ndarray) -> float:
        """One sample's rms error in one output, as a share of the tolerance."""
        tensor, expected = self._model.outputs[index].tensor, self._expected[index]
        step = step_size(self._model.step(tensor), expected)
        error = root_mean_square(
            errors_in_steps(tensor, step, actual, np.asarray(expected[sample]))
        )
        return error / max(self._tolerances[index].rms_steps, 1e-6 if is_label(tensor) else 1.0)

    def _judge_ops(self, actual: list[np.ndarray], outputs_pass: bool) -> dict[str, Any]:
        def unavailable(reason: str) -> dict[str, Any]:
            return {"status": "unavailable", "op": None, "reason": reason}

        model, tested, limit = self._model, self._tested, self._arguments.op_tolerance
        if tested.custom_ops and (tested is not model or self._is_vendors):
            return unavailable(
                f"the model is compiled into {', '.join(tested.custom_ops)}, whose inner tensors "
                "cannot be read. To narrow a fault down, convert and compile parts of the model"
            )
        if structure(tested) != structure(model):
            return unavailable("the compiled model has other ops or tensors than the original")
        sample = max(
            range(len(actual[0])),
            key=lambda s: max(self._miss(i, s, stack[s]) for i, stack in enumerate(actual)),
        )
        feeds = [stack[sample] for stack in with_state(model, self._suite.inputs, actual)]
        largest, widest = 0.0, limit
        try:
            judge = self._choose_judge(sample)
            kernels = "reference" if judge.kind == "reference" else "optimized CPU"
            standard = f"the {kernels} kernel given the same inputs"
            if judge.kind != "reference" and tested is model and self._delegated == set():
                return unavailable(
                    "this runtime's reference kernels cannot run the model correctly"
                )
            for op, tensor, error in op_errors(model, tested, self._open, judge, feeds):
                allowed = 0 if is_label(tensor) else limit * self._leeway(tensor)
                if error > allowed:
                    reason = f"on sample {sample} it is {error:.4g} step(s) from {standard}"
                    return self._diverged(op, tensor.index, f"{reason} (tolerance {allowed:g})")
                largest, widest = max(largest, error), max(widest, allowed)
        except SetupError as error:
            return unavailable(str(error).rstrip("."))
        reason = f"on sample {sample} each is within {largest:.3g} step(s) of {standard}"
        reason += f" (tolerance {widest:g})"
        if not outputs_pass:
            reason += (
                ". So small errors add up, or the fault lies in a fusion that the delegate "
                "drops when inner tensors are read"
            )
        return {"status": "agree", "op": None, "reason": reason}


def _describe_device() -> dict[str, str]:
    board = Path("/proc/device-tree/model")
    return {
        "board": board.read_text(errors="replace").strip("\0\n") if board.is_file() else "",
        "system": f"{platform.system()} {platform.release()}",
        "machine": platform.machine(),
        "python": platform.python_version(),
        "numpy": np.__version__,
        "runtime": describe_runtime(),
    }
