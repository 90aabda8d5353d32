"""Calibration: the float form of the graph to be written runs on a stream of samples."""

from dataclasses import dataclass
from itertools import cycle

import numpy as np

from npubridge.fusions.masks import MASKING
from npubridge.ir.ops import is_move, is_weighted
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor, constant
from npubridge.quantize.precision import is_part_of_input
from npubridge.quantize.realize import QuantizedGraph
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.statistics import Statistics
from npubridge.quantize.store import HOLD_OUT, Store, spread
from npubridge.quantize.taps import Feed, as_rows, run_taps, tap
from npubridge.targets.kernels import FLOAT

_ROWS = 32
_MAX_CHANNELS = 8192
_KEPT_BYTES = 2**22  # for each sample that may be kept


@dataclass(frozen=True)
class Sample:
    feed: Feed
    expected: list[Array]  # of the probes


@dataclass(frozen=True)
class Calibration:
    seen: Statistics
    # The outputs, then both sides of the last weights before them, whose error is steadier.
    probes: list[Tensor]
    checks: list[Sample]  # held out, unless there is only one sample


def calibrate(program: Program, store: Store, per_channel: bool, keep: int) -> Calibration:
    """`keep` bounds the samples whose results are kept, to check candidates against."""
    floats = QuantizedGraph(program, Recipe())
    columns: dict[Tensor, slice] = {}
    peak_columns: dict[Tensor, int] = {}
    taps: list[Tensor] = []
    width = 0
    for tensor in program.tensors():
        if tensor.dtype != FLOAT or (is_move(tensor) and not is_part_of_input(tensor)):
            continue
        channels = tensor.shape[-1] if per_channel and tensor.rank else 1
        channels = channels if channels <= _MAX_CHANNELS else 1
        taps += _extremes(floats.real(tensor), channels)
        columns[tensor], width = slice(width, width + channels), width + channels
        if tensor.op == "softmax":
            peaks = tap("max", as_rows(floats.real(tensor.inputs[0]), tensor.shape[-1]), axes=(1,))
            taps += _extremes(_unmasked(peaks), 1)
            peak_columns[tensor], width = width, width + 1
    probes = _probes(program)
    held = store.is_held_out
    size = 4 * sum(tensor.size for tensor in (*program.inputs.values(), *probes))
    room = min(keep, max(4, keep * _KEPT_BYTES // size))
    kept = set(spread([index for index, flag in enumerate(held) if flag] or [0], room))
    is_held_out = np.arange(_ROWS) % HOLD_OUT == HOLD_OUT - 1
    rows = {flag: cycle(np.flatnonzero(is_held_out == flag)) for flag in (False, True)}
    minima, maxima = (np.full((_ROWS, width), end, np.float32) for end in (np.inf, -np.inf))
    counts, checks = np.zeros(_ROWS, int), []
    runs = run_taps(floats.inputs, [*taps, *map(floats.real, probes)], store)
    for index, (feed, values) in enumerate(runs):
        row = next(rows[held[index]])
        counts[row] += 1
        if taps:
            lows, highs = (np.concatenate(values[side : len(taps) : 2], None) for side in (0, 1))
            minima[row], maxima[row] = np.minimum(minima[row], lows), np.maximum(maxima[row], highs)
        if index in kept:
            checks.append(Sample(feed, values[len(taps) :]))
    used = counts > 0
    seen = Statistics(
        columns, peak_columns, minima[used], maxima[used], counts[used], is_held_out[used]
    )
    return Calibration(seen, probes, checks)


def _unmasked(peaks: Tensor) -> Tensor:
    """Mirror the peaks below MASKING, so that a row that is wholly masked is never the lowest."""
    mirrored = tap("sub", constant(np.full((1, 1), 2 * MASKING, np.float32)), peaks)
    return tap("maximum", peaks, mirrored)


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
