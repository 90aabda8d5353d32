"""Calibration: the float form of the graph to be written runs on a stream of samples."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from random import Random

import numpy as np

from npubridge.ir.ops import SPECS, is_weighted
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor
from npubridge.quantize.realize import Realized
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.statistics import HOLD_OUT, Statistics
from npubridge.quantize.taps import Feed, as_rows, run_taps, tap
from npubridge.targets.kernels import FLOAT

_ROWS = 32
_MAX_CHANNELS = 8192
_KEPT_BYTES = 2**22  # for each sample that may be kept


@dataclass(frozen=True)
class Sample:
    feed: Feed
    expected: list[Array]  # of the probes


@dataclass
class _Reservoir:
    """A fair draw of bounded size from a stream of unknown length."""

    capacity: int
    samples: list[Sample] = field(default_factory=list)
    offered: int = 0
    random: Random = field(default_factory=lambda: Random(0))

    def offer(self, sample: Sample) -> None:
        size = sum(array.nbytes for array in (*sample.feed, *sample.expected))
        room = min(self.capacity, max(4, self.capacity * _KEPT_BYTES // size))
        self.offered += 1
        if len(self.samples) < room:
            self.samples.append(sample)
        elif (place := int(self.random.random() * self.offered)) < room:
            self.samples[place] = sample


@dataclass(frozen=True)
class Calibration:
    seen: Statistics
    # The outputs, then both sides of the last weights before them, whose error is steadier.
    probes: list[Tensor]
    fitting: list[Sample]
    held_out: list[Sample]

    @property
    def checks(self) -> list[Sample]:
        return self.held_out or self.fitting


def calibrate(program: Program, feeds: Iterable[Feed], per_channel: bool, keep: int) -> Calibration:
    """`keep` bounds the held-out samples that are kept; a few more are kept for fitting."""
    floats = Realized(program, Recipe())
    columns: dict[Tensor, slice] = {}
    peak_columns: dict[Tensor, int] = {}
    taps: list[Tensor] = []
    width = 0
    for tensor in program.tensors():
        if tensor.dtype != FLOAT or (tensor.op in SPECS and SPECS[tensor.op].moves_only):
            continue
        channels = tensor.shape[-1] if per_channel and tensor.rank else 1
        channels = channels if channels <= _MAX_CHANNELS else 1
        taps += _extremes(floats.real(tensor), channels)
        columns[tensor], width = slice(width, width + channels), width + channels
        if tensor.op == "softmax":
            peaks = tap("max", as_rows(floats.real(tensor.inputs[0]), tensor.shape[-1]), axes=(1,))
            taps += _extremes(peaks, 1)
            peak_columns[tensor], width = width, width + 1
    probes = _probes(program)
    rows = _ROWS if per_channel else 1
    minima, maxima = (np.full((rows, width), end, np.float32) for end in (np.inf, -np.inf))
    fitting, held_out, count = _Reservoir(keep + keep // 3), _Reservoir(keep), 0
    for feed, values in run_taps(floats.inputs, [*taps, *map(floats.real, probes)], feeds):
        row = count % rows
        if taps:
            np.minimum(minima[row], np.concatenate(values[: len(taps) : 2], None), out=minima[row])
            np.maximum(
                maxima[row], np.concatenate(values[1 : len(taps) : 2], None), out=maxima[row]
            )
        count += 1
        (fitting if count % HOLD_OUT else held_out).offer(Sample(feed, values[len(taps) :]))
    seen = Statistics(columns, peak_columns, minima[:count], maxima[:count], count)
    return Calibration(seen, probes, fitting.samples, held_out.samples)


def _extremes(x: Tensor, channels: int) -> list[Tensor]:
    rows = as_rows(x, channels) if channels > 1 else tap("reshape", x, shape=(x.size,))
    return [tap("min", rows, axes=(0,)), tap("max", rows, axes=(0,))]


def _probes(program: Program) -> list[Tensor]:
    probes = list(program.outputs.values())
    for output in program.outputs.values():
        tensor = output
        while not is_weighted(tensor) and len(tensor.operands) == 1:
            tensor = tensor.operands[0]
        if is_weighted(tensor):
            probes += [each for each in (tensor, tensor.inputs[0]) if each not in probes]
    return probes
