"""Named rules, and the engine that runs them to a fixed point."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from npubridge.errors import ConversionError
from npubridge.ir.builder import Builder
from npubridge.ir.ops import SPECS
from npubridge.ir.program import Program, is_op, upstream
from npubridge.ir.tensor import Tensor

RuleFunction = Callable[[Builder, Tensor], Tensor | None]
_FIRINGS_PER_OP = 200
_SMALL_CONSTANT = 4096  # elements; larger ones are equal only if they are one tensor


@dataclass(frozen=True)
class Rule:
    """A function that returns a replacement for an op of some kinds, or None to leave it."""

    name: str
    ops: tuple[str, ...]
    function: RuleFunction = field(compare=False)
    approximate: bool = False
    quantized_only: bool = False
    recognises_only: bool = False  # it names a pattern, which is still written as several ops

    @property
    def summary(self) -> str:
        return " ".join((self.function.__doc__ or "").split("\n\n")[0].split())


def rule(
    *ops: str,
    name: str | None = None,
    approximate: bool = False,
    quantized_only: bool = False,
    recognises_only: bool = False,
) -> Callable[[RuleFunction], Rule]:
    """Make a function a rule for ops of these kinds. Its docstring goes into reports."""
    if unknown := [op for op in ops if op not in SPECS]:
        raise ConversionError(
            f"a rule names the unknown ops {unknown}; choose from {sorted(SPECS)}."
        )
    return lambda function: Rule(
        name or function.__name__, ops, function, approximate, quantized_only, recognises_only
    )


@dataclass
class Journal:
    """Which rules fired, how often, and what they noted."""

    counts: Counter[Rule] = field(default_factory=Counter)
    notes: defaultdict[Rule, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, rule: Rule, count: int = 1, notes: Sequence[str] = ()) -> None:
        self.counts[rule] += count
        self.notes[rule] += notes

    def copy(self) -> "Journal":
        copied = Journal()
        for each, count in self.counts.items():
            copied.add(each, count, self.notes[each])
        return copied


def rewrite(program: Program, rules: Sequence[Rule], journal: Journal) -> None:
    """Apply the rules in place, earlier ones first, until none fires."""
    by_op = defaultdict(list)
    for each in rules:
        for kind in each.ops:
            by_op[kind].append(each)
    b = Builder()
    allowance = _FIRINGS_PER_OP * (len(program.ops()) + 100)
    changed = True
    while changed:
        changed = _merge_equal_ops(program, journal)
        pending = program.ops()[::-1]
        while pending:
            op = pending.pop()
            if not program.holds(op):
                continue
            if (simpler := _simplified(b, op)) is not None:
                pending += program.replace(op, simpler)[::-1]
                changed = True
                continue
            for each in by_op[op.op]:
                if (new := _applied(each, b, op)) is not None:
                    pending += program.replace(op, new)[::-1]
                    journal.add(each, notes=b.notes)
                    changed, allowance = True, allowance - 1
                    if allowance < 0:
                        raise ConversionError(
                            f"rule {each.name!r} keeps firing at node {op.label!r}. "
                            "Make it return None for its own result."
                        )
                    break


def _applied(each: Rule, b: Builder, op: Tensor) -> Tensor | None:
    b.notes, b.scheme = [], op.scheme
    try:
        new = each.function(b, op)
    except ConversionError as error:
        raise ConversionError(f"node {op.label!r}, in rule {each.name!r}: {error}") from error
    if new is None or new is op:
        return None
    if not isinstance(new, Tensor):
        raise ConversionError(
            f"rule {each.name!r} returned {new!r} at node {op.label!r}. Return a tensor or None."
        )
    if (new.shape, new.dtype) != (op.shape, op.dtype):
        raise ConversionError(
            f"rule {each.name!r} turns {op} into {new}. It must keep the shape and type."
        )
    if any(op in made.inputs for made in upstream([new], Program.holds)):
        raise ConversionError(
            f"rule {each.name!r} would keep firing at node {op.label!r}, since its result reads "
            "the op that it replaces. Build the result from the op's inputs."
        )
    return new


def _simplified(b: Builder, op: Tensor) -> Tensor | None:
    """What the builder would have made of the op, had it seen today's inputs."""
    if not op.operands:
        return b.like(op, *op.inputs)
    if op.op == "view" and op.inputs[0].op == "view":
        view = b.view(op.inputs[0], op.attrs["shuffle"], op.shape)
        return None if view.inputs == op.inputs else view
    return None


@rule()
def common_subexpression(b: Builder, op: Tensor) -> None:
    """Equal ops on equal inputs are computed once."""


def _merge_equal_ops(program: Program, journal: Journal) -> bool:
    def key(tensor: Tensor) -> Hashable:
        if tensor.data is None or tensor.size > _SMALL_CONSTANT or tensor.steps is not None:
            return tensor
        return tensor.shape, tensor.dtype, tensor.data.tobytes()

    seen: dict[Hashable, Tensor] = {}
    merged = False
    for op in filter(is_op, program.tensors()):
        precision = op.scheme and op.scheme.precision
        identity = op.op, precision, tuple(map(key, op.inputs)), tuple(sorted(op.attrs.items()))
        if (first := seen.setdefault(identity, op)) is not op:
            program.replace(op, first)
            journal.counts[common_subexpression] += op.op not in ("view", "reshape")
            merged = True
    return merged
