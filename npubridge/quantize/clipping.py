"""How far each range may be cut, judged by what its peaks are worth at the outputs.

A transformer's largest values often lie in tokens that the outputs hardly depend on. Only the
gradients tell those from the peaks that carry the result.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npubridge.execute.samples import Feed
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Interval, Tensor
from npubridge.quantize.sensitivity import Visit, backward_passes

_SHARES = 0.85 ** np.arange(8, dtype=np.float32)  # of a range's end, that are tried
# Of all the rounding's noise: what it must save to cut one end wholly. Any cut is a risk, so
# tensors that add little noise keep their ranges.
_RISK = 0.002


@dataclass(frozen=True)
class ClippingCosts:
    """Noise at the outputs, for one tensor."""

    interval: Interval
    rounding: float  # for a range of 1
    clipping: Array  # [2, shares], for the lower and the upper end


def clipping_costs(
    program: Program,
    ranges: Mapping[Tensor, Interval],
    feeds: Sequence[Feed],
    levels: Mapping[str, float],
) -> dict[Tensor, ClippingCosts]:
    """For those of the tensors in `ranges` that the outputs depend on."""

    def collect(visits: Iterator[Visit]) -> dict[Tensor, Array]:
        return {each.op: _costs(each, ranges[each.op]) for each in visits if each.op in ranges}

    totals: dict[Tensor, Array] = {}
    for found in backward_passes(program, feeds, levels, collect, ranges):
        totals |= {x: totals.get(x, 0) + own for x, own in found.items()}
    return {
        x: ClippingCosts(ranges[x], float(own[0, 0, 0]), own[1:].max(axis=0))
        for x, own in totals.items()
    }


def _costs(visit: Visit, interval: Interval) -> Array:
    """[3, 2, shares]: of rounding, and of clipping if its errors add up and if they do not."""
    values, gradient = (x.ravel() for x in np.broadcast_arrays(visit.result, visit.gradient))
    found = np.full((3, 2, len(_SHARES)), float(gradient @ gradient) / (12 * 255**2))
    for side, (end, is_past) in enumerate(zip(interval, (np.less, np.greater), strict=True)):
        places = np.flatnonzero(is_past(values, end * _SHARES[-1]))
        peaks = np.minimum(np.abs(values[places]), abs(end))
        errors = np.maximum(peaks - abs(end) * _SHARES[:, None], 0) * gradient[places]
        found[1:, side] = np.square(errors.sum(axis=1)), np.square(errors).sum(axis=1)
    return np.asarray(np.nan_to_num(found, posinf=0))


def cuts(costs: Mapping[Tensor, ClippingCosts], penalty: float) -> dict[Tensor, Interval]:
    """The best ends, where clipping counts `penalty` times. One that is not cut is infinite."""
    total = sum(own.rounding * (own.interval[1] - own.interval[0]) ** 2 for own in costs.values())
    found = {}
    for x, own in costs.items():
        ends = np.outer(own.interval, _SHARES)
        below, above = penalty * own.clipping + _RISK * total * (1 - _SHARES)
        noise = own.rounding * (ends[1] - ends[0, :, None]) ** 2 + below[:, None] + above
        ends[:, 0] = -np.inf, np.inf
        low, high = np.unravel_index(noise.argmin(), noise.shape)
        if low or high:
            found[x] = float(ends[0, low]), float(ends[1, high])
    return found
