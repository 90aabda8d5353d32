"""Calibration: the float form of the graph to be written runs on the samples."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from npubridge.execute.runner import Values, run
from npubridge.execute.samples import Role, Sample, by_signature
from npubridge.execute.taps import as_rows, tap
from npubridge.ir.ops import is_move, is_weighted
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor, constant
from npubridge.ir.values import VAST
from npubridge.quantize.figure import FEW_VALUES
from npubridge.quantize.graph import QuantizedGraph
from npubridge.quantize.precision import is_part_of_input
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.statistics import Extremes, Statistics
from npubridge.targets.kernels import FLOAT

_MAX_ROWS = 64  # of extremes, for one role
_EXTREMES_BYTES = 2**24  # likewise
_MAX_CHANNELS = 8192


@dataclass(frozen=True)
class Calibration:
    seen: Statistics
    expected: Mapping[Sample, Values]  # of the probes, for the samples that were kept


def probes(program: Program) -> list[Tensor]:
    """The outputs, and tensors shortly before them whose error is steadier."""
    found = list(program.outputs.values())
    for output in program.outputs.values():
        x = output
        while not is_weighted(x) and len(x.operands) == 1:
            x = x.operands[0]
        if is_weighted(x) and output.size < FEW_VALUES:
            found += [x, x.inputs[0]]
    return list(dict.fromkeys(found))


def calibrate(program: Program, samples: Sequence[Sample], kept: Collection[Sample]) -> Calibration:
    floats, wanted = QuantizedGraph(program, Recipe()), list[Tensor]()
    watched, peaks, means = dict[Tensor, Tensor](), dict[Tensor, Tensor](), dict[Tensor, Tensor]()
    highs_of: dict[Tensor, Tensor] = {}

    def watch(rows: Tensor) -> Tensor:
        lows, highs = (tap(name, rows, axes=(0,)) for name in ("min", "max"))
        wanted.extend((lows, highs))
        highs_of[lows] = highs
        return lows

    for tensor in program.tensors():
        if tensor.dtype != FLOAT:
            continue
        rows = as_rows(floats.real(tensor), _channels(tensor))
        if not is_move(tensor) or is_part_of_input(tensor):
            watched[tensor] = watch(rows)
        if tensor.op in ("softmax", "log_softmax"):
            peaks[tensor] = watch(_row_peaks(floats.real(tensor.inputs[0])))
        if rows.shape[1:] == tensor.shape[-1:] and any(map(is_weighted, tensor.readers)):
            wanted.append(means.setdefault(tensor, tap("mean", rows, axes=(0,))))
    results = {floats.real(tensor): tensor for tensor in probes(program)}
    most = _EXTREMES_BYTES // (8 * sum(lows.size for lows in highs_of) + 1)
    expected: dict[Sample, Values] = {sample: {} for sample in kept}
    found: dict[Tensor, Extremes] = {}
    averages: dict[Tensor, Array] = {}
    for own in by_signature(samples).values():
        table = _Table(own, min(_MAX_ROWS, max(4, most)))
        for index, values in run(floats.inputs, [*wanted, *results], own):
            table.add(index, values, highs_of)
            if own[index].role is not Role.TEST:
                for mean in filter(values.__contains__, means.values()):
                    averages[mean] = averages.get(mean, 0) + values[mean][0] / table.samples[1]
            if own[index] in expected:
                expected[own[index]] |= {results[t]: values[t] for t in results if t in values}
        found |= table.extremes()
    extremes, row_peaks = ({t: found[x] for t, x in each.items()} for each in (watched, peaks))
    seen = Statistics(extremes, row_peaks, {t: averages[mean] for t, mean in means.items()})
    return Calibration(seen, expected)


class _Table:
    """The extremes for one signature. Each block's are held side by side, to be updated at once."""

    def __init__(self, samples: Sequence[Sample], most_rows: int) -> None:
        counts = Counter(sample.role for sample in samples)
        self.samples = tuple(accumulate(counts[role] for role in Role))
        self._ends = tuple(accumulate(min(most_rows, counts[role]) for role in Role))
        starts, turns = (0, *self._ends), Counter[Role]()
        self._rows = []
        for sample in samples:
            self._rows.append(starts[sample.role] + turns[sample.role] % most_rows)
            turns[sample.role] += 1
        self._blocks: dict[Tensor, tuple[list[Tensor], Array, Array]] = {}

    def add(self, index: int, values: Values, highs_of: Mapping[Tensor, Tensor]) -> None:
        taps = [lows for lows in values if lows in highs_of]
        if not taps:
            return
        lows = np.concatenate([values[each] for each in taps], None)
        highs = np.concatenate([values[highs_of[each]] for each in taps], None)
        if taps[0] not in self._blocks:
            empty = np.full((self._ends[-1], lows.size), np.inf, np.float32)
            self._blocks[taps[0]] = taps, empty, -empty
        _, minima, maxima = self._blocks[taps[0]]
        row = self._rows[index]
        minima[row], maxima[row] = np.minimum(minima[row], lows), np.maximum(maxima[row], highs)

    def extremes(self) -> dict[Tensor, Extremes]:
        found = {}
        for taps, minima, maxima in self._blocks.values():
            for each, end in zip(taps, accumulate(t.size for t in taps), strict=True):
                own = np.s_[:, end - each.size : end]
                found[each] = Extremes(minima[own], maxima[own], self._ends, self.samples)
        return found


def _channels(x: Tensor) -> int:
    return x.shape[-1] if x.rank and x.shape[-1] <= _MAX_CHANNELS else 1


def _row_peaks(x: Tensor) -> Tensor:
    """Those below -VAST are mirrored, so that a row that is wholly masked is never the lowest."""
    peaks = tap("max", as_rows(x, x.shape[-1]), axes=(1,))
    mirrored = tap("sub", constant(np.full((1, 1), 2 * -VAST, np.float32)), peaks)
    return tap("maximum", peaks, mirrored)
