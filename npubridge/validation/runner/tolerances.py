"""Errors in steps, and how large an error rounding alone can explain."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .errors import SetupError
from .interpreter import Backend, InterpreterSession
from .model import Model, Port, Tensor
from .samples import with_state

# A float tensor has no step of its own. This share of its peak is what float16 resolves.
_FLOAT_STEP = 2.0**-10
# Some kernels give infinity where others stop at the largest float, as in an attention mask.
AS_GOOD_AS_INFINITE = 1e38
# An NPU's 16-bit kernels are not exact to a step, and it rounds floats to float16 after each op.
# In Qualcomm's emulator, sound int16 ops were up to 320 steps off, and faulty ones over 2,000.
_NPU_INT16_STEPS, _NPU_FLOAT_STEPS = 128, 4
_NUDGED_RUNS = 4
_NUDGED_SHARE = 0.02
_SHARE_OF_SPREAD = 0.7


@dataclass(frozen=True)
class Drift:
    """The size of a difference, in steps."""

    max_steps: float
    rms_steps: float


def real_values(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float64) - tensor.zero_point) * (tensor.scale or 1.0)


def _saturated(values: np.ndarray) -> np.ndarray:
    wide = values.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(wide) >= AS_GOOD_AS_INFINITE, np.copysign(np.inf, wide), wide)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(_saturated(values)), values, 0.0)


def root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).sum() / max(values.size, 1))


def step_size(step: float, expected: np.ndarray) -> float:
    """The real size of one step."""
    return step or float(np.abs(_finite(expected)).max(initial=0)) * _FLOAT_STEP or _FLOAT_STEP


def is_label(tensor: Tensor) -> bool:
    """Indices and masks are right or wrong; how far off they are means nothing."""
    return not tensor.scale and "float" not in tensor.dtype


def errors_in_steps(
    tensor: Tensor, step: float, actual: np.ndarray, expected: np.ndarray
) -> np.ndarray:
    """Each element's error in steps."""
    if actual.shape != expected.shape:
        return np.full(expected.shape, np.inf)
    if is_label(tensor):
        return np.asarray(actual != expected, np.float64)
    actual, expected = _saturated(actual), _saturated(expected)
    with np.errstate(invalid="ignore"):
        distance = np.abs(actual - expected)
    if tensor.scale:
        return np.asarray(distance)
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    # Rounded, or a dequantized error of one step would read 1.0000001.
    steps = np.round(distance / step_size(step, expected), 3)
    return np.where(same, 0.0, np.where(np.isnan(steps), np.inf, steps))


def drift_of(errors: np.ndarray) -> Drift:
    largest = float(errors.max(initial=0))
    return Drift(largest, min(largest, root_mean_square(errors)))


def _drifts(model: Model, actual: list[np.ndarray], expected: list[np.ndarray]) -> list[Drift]:
    return [
        drift_of(errors_in_steps(port.tensor, model.step(port.tensor), ours, theirs))
        for port, ours, theirs in zip(model.outputs, actual, expected)
    ]


def decibels(actual: np.ndarray, expected: np.ndarray) -> float | None:
    """Signal to noise; None where it is not finite, as for equal values."""
    if actual.shape != expected.shape or (np.isfinite(actual) != np.isfinite(expected)).any():
        return None
    signal, noise = (
        root_mean_square(_finite(expected)),
        root_mean_square(_finite(actual) - _finite(expected)),
    )
    return 20 * math.log10(signal / noise) if signal and noise else None


def _nudge(model: Model, port: Port, samples: np.ndarray, seed: int) -> np.ndarray:
    """Move a few values by one step, as another device's rounding does."""
    tensor = port.tensor
    if is_label(tensor):
        return samples
    odds = [_NUDGED_SHARE / 2, 1 - _NUDGED_SHARE, _NUDGED_SHARE / 2]
    moves = np.random.RandomState(seed).choice([-1, 0, 1], samples.shape, p=odds)
    if tensor.scale:
        limits = np.iinfo(tensor.dtype)
        return np.asarray(np.clip(samples + moves, limits.min, limits.max), samples.dtype)
    return np.asarray(samples + moves * step_size(model.step(tensor), samples), samples.dtype)


def _first_dynamic_inputs(model: Model) -> list[int]:
    """What the first op that quantizes at run time reads, less the model's own ports."""
    first = next(filter(None, map(model.dynamic_inputs, model.live_operators)), [])
    ports = {port.tensor.index for port in model.inputs + model.outputs}
    return [index for index in first if index not in ports]


def measure_rounding(
    model: Model, inputs: list[np.ndarray], reference: list[np.ndarray]
) -> list[Drift]:
    """How far rounding alone moves each output away from the reference kernels' result.

    Kernel sets differ by a step per op, which a deep model can amplify to the whole range of an
    output, so no fixed tolerance suits all models.
    """
    sessions = []
    for kind in ("none", "default"):
        try:
            sessions.append(InterpreterSession(model, Backend(kind)))
        except SetupError:
            if not sessions:  # XNNPACK refuses some scales that are valid on every other backend.
                raise
    trials = [
        _drifts(model, session.run_all(inputs, model.state), reference) for session in sessions
    ]
    session, opened = sessions[-1], model
    inner = _first_dynamic_inputs(model)
    if inner:  # Token ids cannot be nudged, so the first tensors that are rounded become inputs.
        given = [port.tensor.index for port in model.inputs]
        results = [port.tensor.index for port in model.outputs]
        head = model.cut(model.ancestors(inner, given), given, inner)
        fed = with_state(model, inputs, reference)
        inputs = inputs + InterpreterSession(head, session.backend).run_all(fed, {})
        opened = model.cut(model.ancestors(results, given + inner), given + inner, results)
        session = InterpreterSession(opened, session.backend)
    for seed in range(_NUDGED_RUNS):
        nudged = [_nudge(opened, port, stack, seed) for port, stack in zip(opened.inputs, inputs)]
        trials.append(_drifts(model, session.run_all(nudged, model.state), reference))
    # A trial that gave NaN says nothing about rounding, and must not make every result pass.
    usable = [[d for d in drifts if d.max_steps < math.inf] for drifts in zip(*trials)]
    return [
        Drift(max([d.max_steps for d in ds], default=0), max([d.rms_steps for d in ds], default=0))
        for ds in usable
    ]


def spread_of(tensor: Tensor, step: float, expected: np.ndarray) -> float:
    """The rms error, in steps, of the best constant output."""
    if is_label(tensor):
        return math.sqrt(1 - np.unique(expected, return_counts=True)[1].max() / expected.size)
    deviation = float(_finite(expected).std())
    return deviation if tensor.scale else deviation / step_size(step, expected)


def tolerance_for(tensor: Tensor, rounding: Drift, spread: float) -> Drift:
    # The margin shrinks on noisy outputs, where it would let a constant pass.
    rms = min(3 * rounding.rms_steps, max(1.5 * rounding.rms_steps, _SHARE_OF_SPREAD * spread))
    if is_label(tensor):
        return Drift(math.ceil(rounding.max_steps), rms)
    return Drift(max(4 * rounding.max_steps, 4.0), max(rms, 1.0))


def npu_leeway(model: Model, tensor: Tensor) -> int:
    """How many times the CPU's tolerance an NPU gets for a tensor."""
    step = model.step(tensor)
    if not step:
        return 1 if is_label(tensor) else _NPU_FLOAT_STEPS
    is_wide = any(other.dtype == "int16" and other.scale == step for other in model.tensors)
    return _NPU_INT16_STEPS if is_wide else 1


def widened(tolerance: Drift, factor: int, spread: float) -> Drift:
    """A multiple of the tolerance, short of letting a constant pass."""
    rms = max(tolerance.rms_steps, min(factor * tolerance.rms_steps, _SHARE_OF_SPREAD * spread))
    return Drift(factor * tolerance.max_steps, rms)


def is_within(drift: Drift, tolerance: Drift) -> bool:
    return drift.max_steps <= tolerance.max_steps and drift.rms_steps <= tolerance.rms_steps
