"""The figure for an output: its signal-to-noise ratio, in the part that fares worst."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from npubridge.ir.bounds import hull
from npubridge.ir.ops import is_move
from npubridge.ir.parts import joined_parts
from npubridge.ir.tensor import UNBOUNDED, Array, Tensor
from npubridge.ir.values import NO_FILLS, Analysis, fills_of

CEILING_DB = 150.0
SAME_DB = 50.0  # below this, a difference is no longer the rounding of float32
FEW_VALUES = 64  # an output this small gives an unsteady figure
_UNLIKE = 16.0  # parts or channels that differ this much are judged separately
_FEW_CHANNELS = 16  # more are classes, features or frequencies, and so like quantities
_MIN_ROWS = 8  # of a channel, to tell its mean from what varies
_MIN_VARIATION = 1e-6  # of the size; less is the rounding of float32
_HIDDEN_DB = 10.0  # an offset or a large channel that hides this much no longer counts
_FILL = 1e4  # the least that is usual; half of it is no real value in a tensor with fills
_LOST = 3e38  # the error where a number has become NaN or infinite


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return CEILING_DB
    ratio = float(signal) / float(noise)
    return min(CEILING_DB, 10 * math.log10(ratio)) if ratio > 1e-15 else -CEILING_DB


def energy(array: Array) -> float:
    flat = array.ravel().astype(np.float64)
    return float(flat @ flat)


def compared(wanted: Array, got: Array) -> tuple[Array, Array]:
    """The signal and the error, both zero where the signal is not finite."""
    wanted = np.asarray(wanted, np.float64)
    with np.errstate(invalid="ignore"):
        error = np.asarray(got - wanted)
    if np.isfinite(error).all():
        return wanted, error
    is_finite = np.isfinite(wanted)
    error = np.nan_to_num(error, nan=_LOST, posinf=_LOST, neginf=_LOST)
    return np.where(is_finite, wanted, 0), np.where(is_finite, error, 0)


def level(wanted: Array) -> float:
    """The energy that errors in an output are set against."""
    return energy(compared(wanted, wanted)[0])


def agreement_db(wanted: Array, got: Array) -> float:
    return decibels(*map(energy, compared(wanted, got)))


def standard_error(figure: Callable[[Array], float], energies: Array) -> float:
    """Of a figure that is computed from the sum over samples, by leaving each out in turn."""
    if len(energies) < 2:
        return math.inf
    total = energies.sum(axis=0)
    return float(np.std([figure(total - own) for own in energies]) * math.sqrt(len(energies) - 1))


@dataclass(frozen=True)
class _Reading:
    where: Array | None = None
    centre: Array | None = None


class Meter:
    """Measures one tensor. Its float values on some samples show which parts it has."""

    def __init__(self, tensor: Tensor, expected: Sequence[Array]) -> None:
        self._is_real, self._limits = tensor.dtype == "float32", UNBOUNDED
        self._parts, self._varying = [_Reading()], list[_Reading]()
        if not self._is_real or not expected:
            return
        known = Analysis()[tensor]
        # A float input may bring fills with it.
        seen = NO_FILLS if known.is_finite else fills_of(np.nan_to_num(np.stack(expected)))
        low, high = hull([known.fills, seen])
        self._limits = max(low, -_FILL) / 2 or -math.inf, min(high, _FILL) / 2 or math.inf
        values = np.stack([self.compared(each, each)[0] for each in expected])
        if (small := _small_parts(tensor, values)) is not None:
            self._parts = [_Reading(~small), _Reading(small)]
        if not is_probability(tensor):
            self._varying = _about_the_mean(values, self._parts)

    def compared(self, wanted: Array, got: Array) -> tuple[Array, Array]:
        """A fill is no signal, and any other fill is as good."""
        if self._limits == UNBOUNDED:
            return compared(wanted, got)
        signal, error = compared(wanted.clip(*self._limits), got.clip(*self._limits))
        return np.where(wanted == wanted.clip(*self._limits), signal, 0), error

    def energies(self, wanted: Array, got: Array) -> Array:
        """[readings, 2]: of the signal and of the error. They add up over samples."""
        if not self._is_real:
            return np.array([[wanted.size, np.count_nonzero(got != wanted)]], float)
        signal, error = self.compared(wanted, got)
        found = []
        for each in (*self._parts, *self._varying):
            own = signal if each.centre is None else signal - each.centre
            where = ... if each.where is None else np.broadcast_to(each.where, signal.shape)
            found.append((energy(own[where]), energy(error[where])))
        return np.array(found)

    def parts_db(self, energies: Array) -> list[float]:
        return [decibels(*pair) for pair in energies[: len(self._parts)]]

    def varying_db(self, energies: Array) -> float | None:
        return min((decibels(*pair) for pair in energies[len(self._parts) :]), default=None)

    def snr_db(self, energies: Array) -> float:
        plain, varying = min(self.parts_db(energies)), self.varying_db(energies)
        return varying if varying is not None and varying < plain - _HIDDEN_DB else plain


def is_probability(x: Tensor) -> bool:
    """Zero means something there, and most classes are rightly near it."""
    return unmoved(x).op in ("softmax", "sigmoid")


def unmoved(x: Tensor) -> Tensor:
    """The op that computed these values."""
    while (is_move(x) and len(x.inputs) == 1) or x.op == "pin":
        x = x.inputs[0]
    return x


def _small_parts(tensor: Tensor, values: Array) -> Array | None:
    """Where an output has joined parts that are far smaller than its largest."""
    if (found := joined_parts(tensor)) is None:
        return None
    pieces, owners = found
    peaks = np.zeros(len(pieces))
    np.maximum.at(peaks, owners.ravel(), np.abs(values).max(axis=0).ravel())
    is_small = peaks * _UNLIKE <= peaks.max()
    return is_small[owners] if peaks[is_small].any() else None


def _about_the_mean(values: Array, parts: Sequence[_Reading]) -> list[_Reading]:
    """Few channels each have a mean of their own, and those that vary little are read apart."""
    readings, least = [], _MIN_VARIATION * np.abs(values).max()
    # After the samples' axis, the channels follow the batch or come last.
    for axis in {values.ndim - 1, min(2, values.ndim - 1)} - {0}:
        if not 1 < values.shape[axis] <= _FEW_CHANNELS:
            continue
        if values.size < _MIN_ROWS * values.shape[axis]:
            continue
        others = tuple(a for a in range(values.ndim) if a != axis)
        means, spreads = (f(values, others, keepdims=True)[0] for f in (np.mean, np.std))
        is_small = (spreads * _UNLIKE <= spreads.max()) & (spreads > least)
        readings += [_Reading(is_small, means)] if is_small.any() else []
    for part in parts:
        own = values if part.where is None else values[:, part.where]
        if own.size >= _MIN_ROWS and own.std() > least:
            readings.append(_Reading(part.where, own.mean()))
    return readings
