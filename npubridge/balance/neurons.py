"""Running a feed-forward layer's few large neurons as a narrow layer, with scales of its own."""

from functools import reduce
from itertools import pairwise

import numpy as np

from npubridge.balance.observe import Observations
from npubridge.ir.builder import Builder
from npubridge.ir.matching import mixes_channels
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array

_LANES = 16  # a group is a multiple of this
_MAX_GROUPS = 3
_MIN_GAIN = 1.7  # each further group must divide the noise by this, since it adds a rounded sum


def split_neurons(program: Program, seen: Observations) -> bool:
    """The selections made here travel up to the first layer's weights, as fusions move them."""
    b, done = Builder(), False
    for x, peaks in seen.peaks.items():
        if not x.has_one_reader or not mixes_channels(op := x.readers[0]):
            continue
        _, weight, bias = op.inputs
        if weight.is_shared:
            continue
        order = np.argsort(-peaks, kind="stable")
        cuts = _cuts(
            peaks[order], np.square(weight.value).reshape(-1, len(peaks)).sum(axis=0)[order]
        )
        if len(cuts) > 2:
            b.sources = op.sources
            parts = [
                b.like(
                    op, b.take(x, own, -1), b.take(weight, own, -1), b.mul(bias, float(not start))
                )
                for start, stop in pairwise(cuts)
                for own in [np.sort(order[start:stop])]
            ]
            program.replace(op, reduce(b.add, parts))
            done = True
    return done


def _cuts(peaks: Array, weights: Array) -> list[int]:
    """Where to cut the neurons, which come largest first. A group's step is set by its first."""
    before = np.concatenate([[0], np.cumsum(weights, dtype=np.float64)])

    def noise(cuts: list[int]) -> float:
        return float(sum(peaks[a] ** 2 * (before[z] - before[a]) for a, z in pairwise(cuts)))

    cuts = [0, len(peaks)]
    while len(cuts) <= _MAX_GROUPS:
        options = [sorted({*cuts, cut}) for cut in range(_LANES, len(peaks), _LANES)]
        best = min(options, key=noise, default=cuts)
        if noise(best) * _MIN_GAIN >= noise(cuts):
            break
        cuts = best
    return cuts
