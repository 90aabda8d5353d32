"""The range that each tensor needs: what samples gave it, up to where its readers saturate."""

import math
from collections.abc import Mapping

import numpy as np

from npubridge.errors import ConversionError
from npubridge.ir.bounds import clamped, hull, implied
from npubridge.ir.ops import SPECS, is_move, is_weighted
from npubridge.ir.program import Program
from npubridge.ir.tensor import UNBOUNDED, Array, Interval, Tensor
from npubridge.ir.values import NO_FILLS, Analysis
from npubridge.quantize.statistics import Statistics
from npubridge.targets.kernels import FLOAT

_CLIP_STEPS = 24
_LEVELS = 255  # above the lowest, in eight bits
_WIDE_HEADROOM = 2.0  # int16 can spare a bit for values that no sample gave
_NEVER_CUT = ("input", "rsqrt", "exp", "max")


def keeps_order(op: Tensor) -> bool:
    """Whether clipping the op's inputs gives the same as clipping its output."""
    picks = op.op in ("max_pool", "max", "min", "maximum", "minimum") or op.attrs.get("nearest")
    return op.op != "pin" and bool(is_move(op) or picks)


def analysis(seen: Statistics | None) -> Analysis:
    if seen is None:
        return Analysis()
    return Analysis(lambda x: (float(seen.lows(x).min()), float(seen.highs(x).max())))


def useful_ranges(
    program: Program, types: Mapping[Tensor, str], seen: Statistics | None
) -> dict[Tensor, Interval]:
    """For each tensor, the interval outside which no reader's result changes any more."""
    found, known = dict[Tensor, Interval](), analysis(seen)

    def of_reader(tensor: Tensor, op: Tensor) -> Interval:
        if op.op == "pin":
            interval: Interval = op.attrs["quant"].interval
            return interval
        if op.op == "output" or op.dtype != FLOAT:
            return UNBOUNDED
        is_coarse = types.get(op) in ("int8", "uint8")
        low, high = found[op]
        if op.op in ("max_pool", "max") and seen:
            return max(low, float(seen.lows(op).min())), high
        if op.op == "minimum" and seen and known[tensor].fills[1]:
            return low, min(high, _highest(op, seen))
        if keeps_order(op) or op.op == "where":
            return low, high
        if op.op == "softmax" or op.op == "log_softmax":
            if not seen:
                return UNBOUNDED
            # Even all the others together, lifted to this floor, stay below half a step.
            margin = math.log(op.shape[-1] * (2**9 if is_coarse else 2**17))
            return seen.lowest_peak(op) + min(-margin, 0 if op.op == "softmax" else low), math.inf
        if (
            op.op == "mul"
            and op.inputs[1].is_constant
            and (known.absorption(op) or known[tensor].fills != NO_FILLS)
        ):
            factors = float(op.inputs[1].value.min()), float(op.inputs[1].value.max())
            if factors[0] * factors[1] > 0:
                ends = [end / factor for end in (low, high) for factor in factors]
                return min(ends), max(ends)
        if op.op == "clip":
            return op.attrs["low"], op.attrs["high"]
        if op.op == "add" and op.inputs[1].is_constant:
            low, high = clamped((low, high), op.attrs.get("clamp", UNBOUNDED))
            addends = op.inputs[1].value
            finite = addends[np.abs(addends) < 50] if math.isinf(high) else addends
            return low - float(addends.max()), high - float(finite.min(initial=0.0))
        if op.op == "add" and seen and math.isinf(high) and op.inputs[0] is not op.inputs[1]:
            # A mask that is computed at run time only has to push the sum below its floor.
            return low - max(_highest(op.inputs[tensor is op.inputs[0]], seen), 0.0), high
        if op.op == "sub" and seen and tensor is not op.inputs[1] and op.inputs[1] in seen:
            floor = low if low > op.attrs.get("clamp", UNBOUNDED)[0] else -math.inf
            return floor + float(seen.lows(op.inputs[1]).min()), math.inf
        if op.op == "sub" and seen and math.isinf(high) and known[op].fills[0] < 0:
            is_subtracted = tensor is op.inputs[1] and not op.inputs[0].is_constant
            return (-math.inf, _highest(op.inputs[0], seen) - low) if is_subtracted else UNBOUNDED
        if op.op == "exp" and seen and 0 < (top := float(seen.highs(op).max())) < math.inf:
            # Below this, the result rounds to zero.
            return math.log(top / (2**10 if is_coarse else 2**18)), math.inf
        first, last = SPECS[op.op].responds
        if tensor is op.inputs[0]:
            first, last = op.attrs.get("responds", (first, last))
        return (first, last) if is_coarse else (2 * first, 2 * last)

    for tensor in reversed(program.tensors()):
        found[tensor] = hull([of_reader(tensor, op) for op in tensor.readers] or [UNBOUNDED])
    return found


def _highest(x: Tensor, seen: Statistics) -> float:
    if x in seen:
        return float(seen.highs(x).max())
    parts = (float(t.value.max()) if t.is_constant else _highest(t, seen) for t in x.inputs)
    return max([x.attrs.get("value", -math.inf), *parts])


def headrooms(program: Program, types: Mapping[Tensor, str]) -> dict[Tensor, float]:
    """A move keeps its input's scale, so that input must leave the room.

    `types` may have those of the ports too.
    """
    asked: dict[Tensor, float] = {}
    wide, leaving_narrow = set[Tensor](), set[Tensor]()
    for tensor in reversed(program.tensors()):
        moves = [op for op in tensor.readers if is_move(op)]
        asked[tensor] = max([tensor.headroom, *(asked[op] for op in moves)])
        is_narrow = types.get(tensor) in ("int8", "uint8")
        sinks = (types.get(op) for op in tensor.readers if op.op == "output")
        if leaving_narrow.intersection(moves) or {"int8", "uint8"}.intersection(sinks):
            leaving_narrow.add(tensor)
            continue
        stays_wide = types.get(tensor) == "int16" and all(
            types.get(op, "int16") == "int16" for op in tensor.readers
        )
        # Eight bits have none to spare, whatever they are widened to afterwards.
        if stays_wide or (wide.intersection(moves) and not is_narrow):
            wide.add(tensor)
    return asked | {tensor: max(asked[tensor], _WIDE_HEADROOM) for tensor in wide}


def channel_extremes(tensor: Tensor, seen: Statistics, useful: Interval) -> tuple[Array, Array]:
    """[rows, channels] of the lows and highs that matter."""
    return np.clip(seen.lows(tensor), *useful), np.clip(seen.highs(tensor), *useful)


def observed_ranges(
    program: Program,
    seen: Statistics,
    useful: Mapping[Tensor, Interval],
    cuts: Mapping[Tensor, Interval] = {},
    types: Mapping[Tensor, str] = {},
    equalized: Mapping[Tensor, Interval | None] = {},
) -> dict[Tensor, Interval]:
    """A range ends at its `cuts`, or further out if these samples have many peaks beyond them.

    `equalized` has the tensors that are stored with factors, and the ranges of those not moved.
    """
    ranges: dict[Tensor, Interval] = {}
    rooms, known = headrooms(program, types), analysis(seen)
    for tensor in program.tensors():
        if tensor.dtype != FLOAT:
            continue
        if tensor.op == "pin":
            ranges[tensor] = tensor.attrs["quant"].interval
        elif (switch := known[tensor].switch) and not switch.is_assumed and tensor not in equalized:
            # A mask has both of its values, whichever the samples gave it.
            ranges[tensor] = clamped((min(switch.values), max(switch.values)), useful[tensor])
        elif own := equalized.get(tensor):
            ranges[tensor] = own
        elif tensor in seen:
            lows, highs = channel_extremes(tensor, seen, useful[tensor])
            if (room := rooms[tensor]) > 1:
                limits = clamped(tensor.attrs.get("clamp", UNBOUNDED), useful[tensor])
                lows, highs = (np.clip(each * np.float64(room), *limits) for each in (lows, highs))
            low, high = min(float(lows.min()), 0.0), max(float(highs.max()), 0.0)
            if not math.isfinite(high - low):
                ranges[tensor] = UNBOUNDED
            elif known[tensor].is_whole and known[tensor].fills == NO_FILLS:
                ranges[tensor] = _whole_grid((low, high), types.get(tensor) == "int16")
            elif cut := cuts.get(tensor):
                # Where a reader saturates, gradients do not show what a cut would do.
                first, last = np.where(np.isfinite(useful[tensor]), (low, high), cut)
                count = tensor.size * seen.count(tensor)
                ranges[tensor] = (
                    -_cut(-lows, -first, -low, high, count),
                    _cut(highs, last, high, -low, count),
                )
            else:
                ranges[tensor] = low, high
        else:
            limits = UNBOUNDED if tensor in equalized else useful[tensor]
            ranges[tensor] = clamped(_moved(tensor, ranges), limits)
    return ranges


def _whole_grid(seen: Interval, is_wide: bool) -> Interval:
    """The narrowest range in which each whole number is a level, if there is one."""
    low, high = math.floor(seen[0]), math.ceil(seen[1])
    if is_wide or high == low or high - low > _LEVELS:
        return seen
    return low, low + _LEVELS / (_LEVELS // (high - low))


def _moved(op: Tensor, ranges: Mapping[Tensor, Interval]) -> Interval:
    parts = [implied(t, ranges.__getitem__) if t.is_constant else ranges[t] for t in op.inputs]
    fill = 0.0 if op.attrs.get("for_pool") else op.attrs.get("value", 0.0)
    return hull([*parts, (fill, fill)])


def cuttable(program: Program, seen: Statistics, types: Mapping[Tensor, str]) -> list[Tensor]:
    """The 8-bit tensors whose ranges may be cut. After the last weights, peaks are the results."""
    heads, pending = set(), list(program.outputs.values())
    while pending:
        if (tensor := pending.pop()) not in heads:
            heads.add(tensor)
            pending += [] if is_weighted(tensor) else tensor.operands
    rooms, known = headrooms(program, types), analysis(seen)
    return [
        x
        for x in program.ops()
        if x in seen and x not in heads and x.op not in _NEVER_CUT and rooms[x] == 1
        if not known[x].is_whole and not is_move(x)
    ]


def _cut(peaks: Array, least: float, top: float, other_side: float, count: int) -> float:
    """The end from `least` to `top` with the least squared error over `count` values."""
    if least >= top:
        return top
    ends = np.linspace(top, least, _CLIP_STEPS)
    counts, edges = np.histogram(peaks[peaks > least].astype(float), 4 * len(ends), (least, top))
    clipping = np.square(np.maximum((edges[1:] + edges[:-1]) / 2 - ends[:, None], 0)) @ counts
    return float(ends[np.argmin(((ends + other_side) / _LEVELS) ** 2 / 12 + clipping / count)])


def static_ranges(program: Program, useful: Mapping[Tensor, Interval]) -> dict[Tensor, Interval]:
    """The ranges that follow from the source's own scales. Others are unbounded."""
    ranges: dict[Tensor, Interval] = {}
    for tensor in program.tensors():
        if tensor.dtype == FLOAT:
            bounds = implied(tensor, lambda operand: ranges.get(operand, UNBOUNDED))
            ranges[tensor] = bounds if tensor.op == "pin" else clamped(bounds, useful[tensor])
    return ranges


def require_finite(tensor: Tensor, interval: Interval) -> None:
    if not math.isfinite(interval[1] - interval[0]):
        raise ConversionError(
            f"node {tensor.label!r} gives infinity or NaN on the calibration samples. Check that "
            "they are normalised as in training, or keep the node in float with `keep_float`."
        )
