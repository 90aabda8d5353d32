"""Which channels can be stored with a factor. Those that ops tie together form a class."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from npubridge.ir.ops import SPECS, evaluate, is_weighted
from npubridge.ir.program import Program
from npubridge.ir.sets import DisjointSets
from npubridge.ir.shuffle import Shuffle
from npubridge.ir.tensor import QUANTIZED, UNBOUNDED, Array, Interval, Tensor
from npubridge.quantize.statistics import Statistics
from npubridge.targets.kernels import FLOAT

FROZEN = 0  # the class of all channels that must keep their real value
_CHANNELWISE = ("max_pool", "average_pool", "resize", "leaky_relu", "depth_to_space")
# A negative factor would change what these do.
_ONE_SIDED = ("max_pool", "max", "min", "leaky_relu", "prelu", "clip")


class _Classes(DisjointSets):
    def pair(self, first: Array, second: Array) -> None:
        for pair in zip(first.tolist(), second.tolist(), strict=True):
            self.join(pair)

    def freeze(self, members: Array) -> None:
        self.join([FROZEN, *members.tolist()])


def channel_classes(
    program: Program,
    types: Mapping[Tensor, str],
    seen: Statistics,
    gates: Collection[Tensor],
    shared: Iterable[Sequence[Tensor]],
) -> dict[Tensor, Array]:
    """The class of each channel, for the tensors that have any that is not frozen.

    Factors pass the `gates`. Each list in `shared` holds the uses of one parameter.
    """
    classes = _Classes(1)
    members: dict[Tensor, Array] = {}
    for op in program.ops():
        live = [tensor for tensor in op.operands if tensor in members]
        is_integer = op.dtype == FLOAT and types.get(op) in QUANTIZED
        passed = None
        if is_weighted(op) and op.inputs[1].steps is None:
            live = []
            if is_integer and seen.highs(op).shape[1] == op.shape[-1]:
                passed = np.array(classes.new(op.shape[-1]))
        elif is_integer and op in gates:
            live, passed = [], members.get(op.inputs[0]) if op.op == "hard_swish" else None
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
    for uses in shared:
        for side in (uses, [op.inputs[0] for op in uses]):
            known = [members[tensor] for tensor in side if tensor in members]
            for own in known:
                is_alike = len(known) == len(side) and len(own) == len(known[0])
                classes.pair(own, known[0] if is_alike else np.full_like(own, FROZEN))
    roots = classes.roots()
    return {t: roots[own] for t, own in members.items() if roots[own].any()}


def is_one_sided(op: Tensor) -> bool:
    is_padded_low = op.op == "pad" and op.attrs["value"]
    return bool(op.op in _ONE_SIDED or is_padded_low or clamp_of(op) != UNBOUNDED)


def _saturating(op: Tensor, seen: Statistics) -> Array:
    """The channels that reach a clamp other than zero, which a factor would shift."""
    low, high = (end or sign * math.inf for end, sign in zip(clamp_of(op), (-1, 1), strict=True))
    if (low, high) == UNBOUNDED:
        return np.zeros(op.shape[-1], bool)
    reaches = (seen.lows(op).min(axis=0) <= low) | (seen.highs(op).max(axis=0) >= high)
    return np.broadcast_to(reaches, op.shape[-1:])


def clamp_of(op: Tensor) -> Interval:
    limits: Interval = op.attrs.get("clamp", UNBOUNDED)
    return (op.attrs["low"], op.attrs["high"]) if op.op == "clip" else limits


def _passed(op: Tensor, members: Mapping[Tensor, Array], classes: _Classes) -> Array | None:
    """The classes of an op's channels, if a factor on its inputs is one on its output."""
    x, last = op.inputs[0], op.rank - 1

    def of(tensor: Tensor) -> Array:
        return members.get(tensor, np.full(tensor.shape[-1], FROZEN))

    if not op.rank:
        return None
    if op.op in ("add", "sub") or (op.op == "concat" and op.attrs["axis"] != last):
        # A constant addend takes the factors itself.
        terms = op.operands if op.op == "add" else op.inputs
        if any(tensor.shape[-1] != op.shape[-1] for tensor in terms) or x.is_constant:
            return None
        for other in terms[1:]:
            classes.pair(of(x), of(other))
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
    classes.pair(old, np.tile(old[:depth], len(old) // depth))
    return old[:depth]
