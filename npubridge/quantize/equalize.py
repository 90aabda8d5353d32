"""Cross-layer equalization: narrow channels are stored enlarged, and later weights shrink them.

A tensor's step is set by its widest channels, and its rounding adds step^2 * sum(g / f^2) to the
outputs' noise, where g is a channel's importance and f its factor. The weights that read it add
noise that grows with the factors. With a smooth maximum the sum is convex in log f, so balancing
what pulls each factor up against what pulls it down finds the best ones.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from npubridge.ir.ops import SPECS, Scales, is_weighted
from npubridge.ir.ops.linear import groups
from npubridge.ir.program import Program
from npubridge.ir.sets import DisjointSets
from npubridge.ir.tensor import QUANTIZED, Array, Interval, Tensor
from npubridge.quantize.channels import FROZEN, clamp_of, is_one_sided
from npubridge.quantize.figure import decibels
from npubridge.quantize.gates import with_factors
from npubridge.quantize.ranges import channel_extremes, headrooms
from npubridge.quantize.sensitivity import Importance
from npubridge.quantize.statistics import Statistics

_MAX_FACTOR = 512.0
_POWER = 16  # of the smooth maximum, which leaves unimportant channels some room to spare
_WEIGHTS_POWER = 4  # rows have their largest weights in different columns
_ROUNDS = 60
_LEFT_BY_FITTING = 0.3  # of the weights' noise
_EULER, _GUMBEL_WIDTH = 0.5772, math.sqrt(6) / math.pi
_MOST_WIDTHS = 3.0  # by which a range may pass the largest value seen
_SPARE_NOISE = 0.2  # that room for unseen peaks may add to the rounding's, which is under 1 dB
_TINY = 1e-30


@dataclass(frozen=True)
class Equalization:
    factors: dict[Tensor, Array]  # of the tensors that have any other than 1
    ranges: dict[Tensor, Interval | None]  # of the same, as stored; None if only moved
    noise: dict[Tensor, Array]  # that each integer tensor's channels are expected to add
    gain_db: float = 0.0  # by which the factors lower the sum of that


def channel_ranges(
    program: Program,
    types: Mapping[Tensor, str],
    seen: Statistics,
    useful: Mapping[Tensor, Interval],
    peak_weight: float,
    crowds: Mapping[Tensor, Array],
) -> dict[Tensor, Array]:
    """[2, channels] for each integer tensor: how far below and above zero it should reach.

    The peaks of samples follow Gumbel's distribution, whose tail says what an unseen sample loses
    to clipping. That is set against the rounding, and counts `peak_weight` times for each element
    that shares the peak.
    """
    rooms, found = headrooms(program, types), {}
    for tensor in program.tensors():
        if tensor not in seen or types.get(tensor, "int8") not in QUANTIZED:
            continue
        lows, highs = channel_extremes(tensor, seen, useful[tensor])
        peaks = np.nan_to_num(np.maximum(np.stack([-lows, highs]), 0).astype(float), posinf=0)
        top, width = peaks.max(axis=1), _GUMBEL_WIDTH * peaks.std(axis=1)
        elements = tensor.size / peaks.shape[2] * seen.count(tensor) / peaks.shape[1]
        rounding = elements * top.sum(axis=0) / (12 * 255**2) + _TINY
        crowd = crowds.get(tensor, np.zeros(0))
        weight = peak_weight * (1 + crowd if crowd.shape == top.shape else 1)
        widths = np.log(np.maximum(weight * width / rounding, 1)) - _EULER
        reach = np.clip(peaks.mean(axis=1) + width * widths, top / 2, top + _MOST_WIDTHS * width)
        low, high = (np.clip(clamp_of(tensor), *useful[tensor]) * [-1, 1]).clip(0)
        found[tensor] = np.minimum(reach * rooms[tensor], [[low], [high]])
    return found


def equalized(
    program: Program,
    types: Mapping[Tensor, str],
    classes: Mapping[Tensor, Array],
    reaches: Mapping[Tensor, Array],
    importance: Importance,
    given: Mapping[Tensor, Array],
) -> Equalization:
    """`given` has factors that some tensors get first, whatever their class."""
    reaches = {t: own * given.get(t, 1) for t, own in reaches.items()}
    importance = with_factors(importance, given)
    count = 1 + max((int(own.max()) for own in classes.values()), default=FROZEN)
    tensors, scale_of = list(reaches), _scale_numbers(program, types)
    if not tensors:
        return Equalization({}, {}, {})
    sizes = [reaches[t].shape[1] for t in tensors]
    owners = np.concatenate(
        [_of_width(classes.get(t), n) for t, n in zip(tensors, sizes, strict=True)]
    )
    scales = np.repeat([scale_of[t] for t in tensors], sizes)
    reach = np.concatenate([reaches[t] for t in tensors], axis=1)
    harm = np.concatenate(
        [_harm(t, n, types, importance) for t, n in zip(tensors, sizes, strict=True)]
    )
    reach = _with_spare_room(reach, harm, np.repeat(np.arange(len(sizes)), sizes), owners)
    cuts = np.cumsum(sizes)[:-1]
    caps = _caps(classes, dict(zip(tensors, np.split(reach, cuts, axis=1), strict=True)), count)
    signs = _signs(classes, count, owners, reach, harm)
    reach = np.where(signs[owners] < 0, reach[::-1], reach)
    readers = _Readers.of(classes, types, importance)
    factors = np.ones(count)
    for _ in range(_ROUNDS if classes else 0):
        own = factors[owners]
        tops, shares = zip(
            *(_smooth_max(side * own, scales, _POWER) for side in reach), strict=True
        )
        widths, noise = tops[0] + tops[1], harm / own**2
        pushing = (tops[0][scales] * shares[0] + tops[1][scales] * shares[1]) * (
            widths * np.bincount(scales, noise)
        )[scales]
        up, down = readers.pulls(factors)
        up += np.bincount(owners, widths[scales] ** 2 * noise, count)
        down += np.bincount(owners, pushing, count)
        ratios = ((up + _TINY) / (down + _TINY)) ** (1 / (_POWER + 2))
        factors = np.clip(factors * np.clip(ratios, 0.5, 2), 1, caps)
    stored, harm_left = reach * factors[owners], harm / factors[owners] ** 2
    before = _widest(reach, scales).sum(axis=0) ** 2 * harm
    noise = _widest(stored, scales).sum(axis=0) ** 2 * harm_left
    factors = (factors * signs).astype(np.float32)
    changed = {t: factors[own] for t, own in classes.items() if (factors[own] != 1).any()}
    changed |= {t: (own * changed.get(t, 1)).astype(np.float32) for t, own in given.items()}
    spans = {
        t: (-float(own[0].max()), float(own[1].max()))
        for t, own in zip(tensors, np.split(stored, cuts, axis=1), strict=True)
    }
    by_tensor = dict(zip(tensors, np.split(noise, cuts), strict=True))
    return Equalization(
        changed, {t: spans.get(t) for t in changed}, by_tensor, decibels(before.sum(), noise.sum())
    )


def _with_spare_room(reach: Array, harm: Array, tensors: Array, owners: Array) -> Array:
    """Every class may add the same little noise, for room up to that of its tensor's widest.

    Late layers and sparse channels get the most. Their rounding hardly matters, and they respond
    to rare features, with peaks far above any that the samples show.
    """
    noise = np.bincount(owners, harm * reach.sum(axis=0) ** 2)
    usual = noise[FROZEN + 1 :].sum() / max(1, len(np.unique(owners)) - 1)
    room = np.sqrt(1 + _SPARE_NOISE * usual / (noise + _TINY))
    return np.asarray(np.minimum(reach * room[owners], _widest(reach, tensors)))


def _widest(reach: Array, sets: Array) -> Array:
    """For each channel, how far any of its set reaches on each side."""
    ends = np.zeros((2, sets.max() + 1))
    for side in (0, 1):
        np.maximum.at(ends[side], sets, reach[side])
    return ends[:, sets]


def _of_width(classes: Array | None, width: int) -> Array:
    return np.full(width, FROZEN) if classes is None or len(classes) != width else classes


def _scale_numbers(program: Program, types: Mapping[Tensor, str]) -> dict[Tensor, int]:
    """Tensors that a kernel ties to one scale have one number."""
    numbers = {tensor: index for index, tensor in enumerate(program.tensors())}
    sets = DisjointSets(len(numbers))
    for op in program.ops():
        if SPECS[op.op].scales is Scales.SAME and types[op] in QUANTIZED:
            sets.join(numbers[t] for t in (op, *op.operands))
    return {tensor: sets.find(index) for tensor, index in numbers.items()}


def _harm(x: Tensor, width: int, types: Mapping[Tensor, str], importance: Importance) -> Array:
    """The noise that each channel's rounding adds, for a range of 1."""
    if x not in importance.channels or x.op in ("max_pool", "max", "min"):
        return np.zeros(width)
    low, high = QUANTIZED[types.get(x, "int8")]
    own = importance.channels[x] / (12 * (high - low) ** 2)
    return own if len(own) == width else np.full(1, own.sum())


def _signs(
    classes: Mapping[Tensor, Array], count: int, owners: Array, reach: Array, harm: Array
) -> Array:
    """Channels share a zero point, so each is turned to have its longer side above it."""
    leaning = np.bincount(owners, harm * (reach[1] ** 2 - reach[0] ** 2), count)
    for tensor, own in classes.items():
        if is_one_sided(tensor):
            leaning[own] = 0
    leaning[FROZEN] = 0
    return np.where(leaning < 0, -1.0, 1.0)


def _caps(classes: Mapping[Tensor, Array], reaches: Mapping[Tensor, Array], count: int) -> Array:
    caps = np.full(count, _MAX_FACTOR)
    for tensor, own in classes.items():
        if (reach := reaches.get(tensor)) is None:
            continue
        # A channel that never fired tells nothing of how large it can be.
        limit = np.where(reach.any(axis=0) & (reach.shape[1] == len(own)), _MAX_FACTOR, 1)
        for end, side in zip(np.abs(clamp_of(tensor)), reach, strict=True):
            limit = np.minimum(limit, end / (side + _TINY)) if end else limit
        np.minimum.at(caps, own, np.broadcast_to(limit, own.shape))
    caps[FROZEN] = 1
    return np.asarray(np.maximum(caps, 1))


def _smooth_max(values: Array, sets: Array, power: int) -> tuple[Array, Array]:
    """For each set of values, and the share that each value has in it."""
    peaks = np.full(sets.max() + 1, _TINY)
    np.maximum.at(peaks, sets, values)
    powers = values / peaks[sets]
    for _ in range(power.bit_length() - 1):
        powers *= powers
    totals = np.bincount(sets, powers) + _TINY
    return peaks * totals ** (1 / power), powers / totals[sets]


@dataclass(frozen=True)
class _Readers:
    """The columns of the weights that mix equalized channels."""

    owners: Array
    layers: Array
    sizes: Array  # of the weights in each column, as they count at the outputs
    variances: Array  # of what they multiply

    @staticmethod
    def of(
        classes: Mapping[Tensor, Array], types: Mapping[Tensor, str], importance: Importance
    ) -> "_Readers":
        columns: list[Sequence[Array]] = [[np.zeros(1, int)] * 4]
        for x, own in classes.items():
            for op in filter(is_weighted, x.readers):
                if types[op] not in QUANTIZED or groups(op) > 1 or op not in importance.columns:
                    continue
                layer = np.full(len(own), len(columns))
                columns.append((own, layer, importance.columns[op], importance.variances[op]))
        return _Readers(*map(np.concatenate, zip(*columns, strict=True)))

    def pulls(self, factors: Array) -> tuple[Array, Array]:
        """By class: how their noise falls as a factor grows, and how it rises."""
        own = factors[self.owners]
        steps, shares = _smooth_max(self.sizes / own, self.layers, _WEIGHTS_POWER)
        noise = _LEFT_BY_FITTING * steps[self.layers] ** 2 * self.variances * own**2
        falling = np.bincount(self.layers, noise)[self.layers] * shares
        up, down = (np.bincount(self.owners, each, len(factors)) for each in (falling, noise))
        return up, down
