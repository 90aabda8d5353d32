"""One scale for each tensor. Tensors that a kernel ties together share theirs."""

from collections.abc import Mapping
from dataclasses import dataclass

from npubridge.ir.bounds import clamped, hull
from npubridge.ir.ops import SPECS, Scales
from npubridge.ir.program import Program
from npubridge.ir.sets import DisjointSets
from npubridge.ir.tensor import QUANTIZED, UNBOUNDED, Interval, Quant, Tensor
from npubridge.quantize.ranges import keeps_order
from npubridge.quantize.weights import covering
from npubridge.targets.kernels import FLOAT, written_clamp

# A concat's input with other readers keeps its own scale if the shared one is this much coarser.
_WORTH_A_REQUANTIZE = 3.0


@dataclass(eq=False)
class _Group:
    dtype: str
    interval: Interval
    fixed: Quant | None = None
    # What the range must stay within, because it stands in for a clamp.
    ceiling: Interval = UNBOUNDED
    has_other_readers: bool = False
    symmetric: bool = False
    number: int = 0


class _Groups:
    """The group of each tensor."""

    def __init__(self) -> None:
        self._sets, self._by_root = DisjointSets(), dict[int, _Group]()
        self._numbers: dict[Tensor, int] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._numbers

    def __getitem__(self, tensor: Tensor) -> _Group:
        return self._by_root[self._sets.find(self._numbers[tensor])]

    def add(self, tensor: Tensor, group: _Group) -> _Group:
        (group.number,) = self._sets.new()
        self._numbers[tensor], self._by_root[group.number] = group.number, group
        return group

    def absorb(self, group: _Group, other: _Group) -> None:
        if other is group:
            return
        self._sets.join((group.number, other.number))
        self._by_root[self._sets.find(group.number)] = group
        group.interval = hull([group.interval, other.interval])
        group.ceiling = clamped(group.ceiling, other.ceiling)
        group.has_other_readers |= other.has_other_readers


def is_negligible_addend(op: Tensor, ranges: Mapping[Tensor, Interval], dtype: str) -> bool:
    """Whether an op adds a number that rounding would lose, such as a norm's epsilon."""
    if op.op != "add" or op.attrs or op.inputs[1].size > 1 or not op.inputs[1].is_constant:
        return False
    return bool(abs(op.inputs[1].value.item()) < covering(ranges[op], dtype).scale / 8)


def plan_scales(
    program: Program,
    types: Mapping[Tensor, str],
    ranges: Mapping[Tensor, Interval],
    symmetric_matmul: bool,
) -> dict[Tensor, Quant]:
    """The scale that each tensor should get; for a float one, where an integer op reads it."""
    tensors = [tensor for tensor in program.tensors() if tensor.dtype == FLOAT]
    given = _source_scales(tensors, types)
    groups = _Groups()
    for tensor in tensors:
        readers = [types[reader] for reader in tensor.readers if types.get(reader) in QUANTIZED]
        dtype = types[tensor] if types.get(tensor) in QUANTIZED else next(iter(readers), "int8")
        if tensor not in ranges:
            continue
        group = groups.add(tensor, _Group(dtype, ranges[tensor], given.get(tensor)))
        # Pixels that span [-a, a] would all lie halfway between two of 256 levels, where each
        # device rounds its own way.
        group.symmetric = tensor.op == "input" and ranges[tensor][0] == -ranges[tensor][1]
        if group.fixed and (group.fixed.dtype == "int16") == (dtype == "int16"):
            group.fixed = group.fixed.as_type(dtype)
        elif tensor.op != "pin":
            group.fixed = None
        if tensor.op not in ("input", "pin") and types.get(tensor) in QUANTIZED:
            _apply_kernel_rule(tensor, group, groups, ranges)
        groups[tensor].has_other_readers |= not tensor.has_one_reader
    for op in tensors:
        if symmetric_matmul and op.op == "matmul" and op.inputs[1] in groups:
            groups[op.inputs[1]].symmetric = True
    roots = {tensor: groups[tensor] for tensor in tensors if tensor in groups}
    return {t: g.fixed or covering(g.interval, g.dtype, g.symmetric) for t, g in roots.items()}


def _source_scales(tensors: list[Tensor], types: Mapping[Tensor, str]) -> dict[Tensor, Quant]:
    """The tensors that have a scale from the source, or are only ever seen through one."""
    given: dict[Tensor, Quant] = {}
    for tensor in reversed(tensors):
        wishes = {
            given.get(reader) if reader.op == "pin" or keeps_order(reader) else None
            for reader in tensor.readers
        }
        if tensor.op == "pin":
            quant, dtype = tensor.attrs["quant"], types.get(tensor, "int16")
            given[tensor] = quant if "int16" in (dtype, quant.dtype) else quant.as_type(dtype)
        elif len(wishes) == 1 and (wish := wishes.pop()):
            given[tensor] = wish
    return given


def _apply_kernel_rule(
    op: Tensor, group: _Group, groups: _Groups, ranges: Mapping[Tensor, Interval]
) -> None:
    spec = SPECS[op.op]
    if spec.fixed_output:
        group.fixed = spec.fixed_output.as_type(group.dtype)
        if group.dtype == "int16":
            group.fixed = Quant("int16", 2.0**-15)
    elif spec.scales is Scales.SAME or is_negligible_addend(op, ranges, group.dtype):
        parts = [groups[t] for t in op.operands if t in groups]
        _tie(
            op, groups, group, [part for part in dict.fromkeys(parts) if part.dtype == group.dtype]
        )
    elif op.op == "add" and (scores := _masked_scores(op, ranges)) and scores in groups:
        # At one scale, adding a mask's zeros rounds nothing.
        if (part := groups[scores]).dtype == group.dtype and not part.fixed:
            groups.absorb(part, group)
    elif (clamp := op.attrs.get("clamp", UNBOUNDED)) != written_clamp(op, group.dtype):
        group.ceiling = clamp


def _masked_scores(op: Tensor, ranges: Mapping[Tensor, Interval]) -> Tensor | None:
    """The operand of a sum whose other operand is a looked-up mask."""
    for scores, mask in (op.inputs, op.inputs[::-1]):
        while mask.op in ("reshape", "transpose"):
            mask = mask.inputs[0]
        if mask.op == "gather" and mask.inputs[0].size == 2 and "clamp" not in op.attrs:
            return scores if ranges[mask][1] == 0 and scores.has_one_reader else None
    return None


def _tie(op: Tensor, groups: _Groups, group: _Group, parts: list[_Group]) -> None:
    if len(op.inputs) == 1 and not op.attrs.get("value") and parts:
        # Such a kernel passes on its input's scale, whatever was planned.
        groups.absorb(parts[0], group)
        return
    if group.fixed is None:
        # Parts with a scale of their own give it to the rest, if it spans them all.
        fixed = [part.fixed for part in parts if part.fixed]
        widest = max(fixed, key=lambda quant: quant.scale, default=None)
        if widest and _within(group.interval, widest.interval, widest.scale):
            group.fixed = widest
    for part in parts:
        joint = hull([group.fixed.interval if group.fixed else group.interval, part.interval])
        step = _width(joint) / 255
        if part.fixed or group.fixed:
            fits = group.fixed and not part.fixed and _within(joint, group.fixed.interval, step)
            if part.fixed != group.fixed and not fits:
                continue
        too_coarse = _width(joint) > _WORTH_A_REQUANTIZE * _width(part.interval)
        keeps_clamps = _within(joint, part.ceiling, step / 2) and _within(
            joint, group.ceiling, step / 2
        )
        if part.fixed or (keeps_clamps and not (too_coarse and part.has_other_readers)):
            groups.absorb(group, part)


def _width(interval: Interval) -> float:
    return max(interval[1], 0.0) - min(interval[0], 0.0)


def _within(inner: Interval, outer: Interval, slack: float) -> bool:
    return outer[0] - slack <= inner[0] and inner[1] <= outer[1] + slack
