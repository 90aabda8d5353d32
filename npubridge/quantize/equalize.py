"""Cross-layer equalization: narrow channels are stored enlarged, and later weights shrink them.

Channels that ops tie together form a class, which gets one factor.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from npubridge.ir.ops import SPECS, Scales, evaluate, is_weighted
from npubridge.ir.ops.linear import is_depthwise
from npubridge.ir.program import Program
from npubridge.ir.shuffle import Shuffle
from npubridge.ir.tensor import QUANTIZED, UNBOUNDED, Array, Interval, Tensor
from npubridge.quantize.ranges import channel_extremes
from npubridge.quantize.statistics import Statistics
from npubridge.targets.kernels import FLOAT

_FROZEN = 0  # the class of all channels that must keep their real value
_MAX_FACTOR = 512.0
_CHANNELWISE = ("max_pool", "average_pool", "resize", "leaky_relu", "depth_to_space")


@dataclass(frozen=True)
class Strength:
    """Exponents of the full correction: where only depthwise ops read a channel, and elsewhere."""

    depthwise: float
    mixing: float
    gates: tuple[str, ...] = ()  # the kinds of gate that may become a depthwise op
    gate_share: float = 1.0  # of what all of them would gain


class _Classes:
    def __init__(self) -> None:
        self.parents = [_FROZEN]

    def new(self, count: int) -> Array:
        start = len(self.parents)
        self.parents += range(start, start + count)
        return np.arange(start, start + count)

    def find(self, member: int) -> int:
        while self.parents[member] != member:
            self.parents[member] = member = self.parents[self.parents[member]]
        return member

    def join(self, first: Array, second: Array) -> None:
        for pair in zip(first.tolist(), second.tolist(), strict=True):
            low, high = sorted(map(self.find, pair))
            self.parents[high] = low

    def freeze(self, members: Array) -> None:
        self.join(members, np.full_like(members, _FROZEN))

    def roots(self) -> Array:
        roots = np.array(self.parents)
        while (roots != (grand := roots[roots])).any():
            roots = grand
        return roots


def channel_classes(
    program: Program, types: Mapping[Tensor, str], seen: Statistics, gates: Collection[Tensor]
) -> dict[Tensor, Array]:
    """The class of each channel, for the tensors that have any that is not frozen."""
    classes = _Classes()
    members: dict[Tensor, Array] = {}
    for op in program.ops():
        live = [tensor for tensor in op.operands if tensor in members]
        is_integer = op.dtype == FLOAT and types.get(op) in QUANTIZED
        passed = None
        if is_weighted(op) and op.inputs[1].steps is None:
            live = []
            if is_integer and seen.highs(op).shape[1] == op.shape[-1]:
                passed = classes.new(op.shape[-1])
        elif is_integer and op in gates:
            live = []
        elif is_integer and live and (passed := _passed(op, members, classes)) is not None:
            live = [t for t in live if op.op == "mul" and t is not _carrier(op)]
        for tensor in live:
            classes.freeze(members[tensor])
        if passed is not None:
            members[op] = passed
            classes.freeze(passed[_saturating(op, seen)])
    for tensor in program.outputs.values():
        if tensor in members:
            classes.freeze(members[tensor])
    roots = classes.roots()
    return {t: roots[own] for t, own in members.items() if roots[own].any()}


def _saturating(op: Tensor, seen: Statistics) -> Array:
    """The channels that reach a clamp other than zero, which a factor would shift."""
    low, high = (end or sign * math.inf for end, sign in zip(_clamp(op), (-1, 1), strict=True))
    if (low, high) == UNBOUNDED:
        return np.zeros(op.shape[-1], bool)
    reaches = (seen.lows(op).min(axis=0) <= low) | (seen.highs(op).max(axis=0) >= high)
    return np.broadcast_to(reaches, op.shape[-1:])


def _clamp(op: Tensor) -> Interval:
    limits: Interval = op.attrs.get("clamp", UNBOUNDED)
    return (op.attrs["low"], op.attrs["high"]) if op.op == "clip" else limits


def _passed(op: Tensor, members: Mapping[Tensor, Array], classes: _Classes) -> Array | None:
    """The classes of an op's channels, if a factor on its inputs is one on its output."""
    x, last = op.inputs[0], op.rank - 1

    def of(tensor: Tensor) -> Array:
        return members.get(tensor, np.full(tensor.shape[-1], _FROZEN))

    if not op.rank:
        return None
    if op.op in ("add", "sub") or (op.op == "concat" and op.attrs["axis"] != last):
        # A constant addend takes the factors itself.
        terms = op.operands if op.op == "add" else op.inputs
        if any(tensor.shape[-1] != op.shape[-1] for tensor in terms) or x.is_constant:
            return None
        for other in terms[1:]:
            classes.join(of(x), of(other))
        return of(x)
    if op.op == "mul":
        fits = x is not op.inputs[1] and _carrier(op).shape[-1] == op.shape[-1]
        return members.get(_carrier(op)) if fits else None
    if op.op == "concat":
        return np.concatenate([of(part) for part in op.inputs])
    if x not in members or len(op.operands) > 1:
        return None
    if op.op == "take" and op.attrs["axis"] == last:
        return evaluate("take", [of(x)], {**op.attrs, "axis": 0}, "int64")
    if op.op == "slice":
        return of(x)[list(op.attrs["ranges"][-1])]
    if op.op == "transpose":
        shuffle = Shuffle.transposing(x.shape, op.attrs["perm"])
        return of(x) if shuffle.section(op.shape[-1], 1) == [(x.shape[-1], 1)] else None
    if op.op == "reshape":
        return _reshaped(of(x), op.shape[-1], classes)
    keeps_channels = op.shape[-1] == x.shape[-1] and (
        op.op in (*_CHANNELWISE, "clip", "prelu", "take", "reflect")
        or (op.op == "pad" and op.attrs["value"] in (0, -math.inf))
        or (op.op in ("mean", "sum", "max", "min") and last not in op.attrs["axes"])
    )
    return of(x) if keeps_channels and SPECS[op.op].encode else None


def _carrier(product: Tensor) -> Tensor:
    """The one operand of a product that may be scaled."""
    return max(product.operands, key=lambda tensor: tensor.size)


def _reshaped(old: Array, depth: int, classes: _Classes) -> Array | None:
    if depth % len(old) == 0:
        return np.tile(old, depth // len(old)) if depth <= 2**16 else None
    if len(old) % depth:
        return None
    classes.join(old, np.tile(old[:depth], len(old) // depth))
    return old[:depth]


def equalizing_factors(
    classes: Mapping[Tensor, Array],
    seen: Statistics,
    demand: Mapping[Tensor, Interval],
    strength: Strength,
) -> dict[Tensor, Array]:
    count = 1 + max((int(own.max()) for own in classes.values()), default=0)
    fullness, exponents = np.zeros(count), np.full(count, strength.depthwise, float)
    peaks = {}
    for tensor, own in classes.items():
        if any(is_weighted(op) and not is_depthwise(op) for op in tensor.readers):
            exponents[own] = strength.mixing
        if tensor in seen:
            lows, highs = channel_extremes(tensor, seen, demand[tensor])
            peaks[tensor] = np.maximum(-lows, highs)
    tops = _shared_tops(list(classes), peaks)
    for tensor, rows in peaks.items():
        # A channel whose peak varies between samples gets room for a higher one.
        share = (2 * rows.max(axis=0) - rows.mean(axis=0)) / max(tops[tensor], 1e-30)
        np.maximum.at(fullness, classes[tensor], np.broadcast_to(share, classes[tensor].shape))
    # A channel that never fired tells nothing of how large it can be.
    fullness[(fullness == 0) | ~np.isfinite(fullness)] = 1
    factors = np.clip(fullness**-exponents, 1, _MAX_FACTOR).astype(np.float32)
    factors[_FROZEN] = 1
    return {tensor: factors[own] for tensor, own in classes.items() if (factors[own] != 1).any()}


def worthwhile_gates(
    gates: list[Tensor], factors: Mapping[Tensor, Array], share: float
) -> set[Tensor]:
    """The gates that bring a share of the gain in the least time. `factors` passes them all."""
    # Later layers weigh channels about alike, so one stored f times too small adds f^2 the noise.
    gains = {gate: float(np.square(factors.get(gate.inputs[0], 1)).mean()) - 1 for gate in gates}
    wanted, chosen = share * sum(gains.values()), set()
    for gate in sorted(gates, key=lambda gate: -gains[gate] / gate.size):
        if wanted > 0:
            chosen.add(gate)
            wanted -= gains[gate]
    return chosen


def _shared_tops(tensors: list[Tensor], peaks: Mapping[Tensor, Array]) -> dict[Tensor, float]:
    """The largest value under each tensor's scale, which the parts of a concat share."""
    moves = [tensor for tensor in tensors if SPECS[tensor.op].scales is Scales.SAME]
    tops = {tensor: float(peaks[tensor].max()) if tensor in peaks else 0.0 for tensor in tensors}
    for op in moves:
        tops[op] = max(tops[op], *(tops.get(part, 0.0) for part in op.inputs))
    for op in reversed(moves):
        tops |= {part: max(tops[part], tops[op]) for part in op.inputs if part in tops}
    return tops
