"""Grouping the operators that a target takes into subgraphs, with a reason for every other."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from npubridge.ir.tensor import Tensor
from npubridge.targets.advice import with_advice
from npubridge.targets.facts import CASTS
from npubridge.targets.target import Refusal, Target
from npubridge.tflite.model import FileModel, Operator

_FIXED_CROSSING = 4096  # what a call to the accelerator costs, in elements moved
_FORCED = Refusal("it was sent to the CPU on request", "Leave it out of `cpu`.")
_STRANDED = Refusal(
    "it only passes integers between CPU ops", "Accept it; it costs next to nothing."
)

_NOTABLE_SHARE = 0.05  # of all work; users expect so much to stay, whatever a crossing costs


@dataclass(frozen=True)
class Place:
    """A subgraph of the accelerator's, or a reason to be on the CPU; both if it is uncertain."""

    subgraph: int | None = None
    refusal: Refusal | None = None
    # A cast from or to a float input or output: on the CPU, but no part of the model.
    at_boundary: bool = False


def partition(
    model: FileModel, target: Target, forced: Collection[Operator] = (), min_size: int = 1
) -> list[Place]:
    """One place for each operator. No path leaves a subgraph and comes back to it."""
    read = {tensor for op in model.operators for tensor in op.inputs}
    made_by = {op.output: op for op in model.operators if not op.operands and op.output in read}
    working = replace(model, operators=[op for op in model.operators if op.output not in made_by])
    places = dict(zip(working.operators, _placed(working, target, forced, min_size), strict=True))
    # What only prepares a constant, such as float16 weights, goes where that is first read.
    for op in working.operators:
        for tensor in op.inputs:
            if (maker := made_by.get(tensor)) and maker not in places:
                doubt = (
                    verdict if (verdict := target.verdict(maker)) and verdict.uncertain else None
                )
                places[maker] = replace(places[op], refusal=places[op].refusal or doubt)
    return [places[op] for op in model.operators]


def _placed(
    model: FileModel, target: Target, forced: Collection[Operator], min_size: int
) -> list[Place]:
    verdicts = {op: _FORCED if op in forced else target.verdict(op) for op in model.operators}
    doubts = {op: each for op, each in verdicts.items() if each and each.uncertain}
    refusals = {op: each for op, each in verdicts.items() if each and not each.uncertain}
    readers = model.readers()
    if target.crossing_cost:
        refusals |= dict.fromkeys(_stranded(model, refusals, readers), _STRANDED)
    edges = _boundary_casts(model) & set(refusals) - set(forced)
    # In TFLite's partitioner, the file's first op decides. That matters if there is one subgraph.
    cpu_begins = not target.first_subgraph_only or any(op in refusals for op in model.operators[:1])
    subgraphs = _grouped(model, refusals, cpu_begins)
    if target.first_subgraph_only:
        reason = f"it follows a CPU op, and {target.name} runs only one subgraph"
        after = Refusal(reason, "It moves back once the CPU ops before it are gone.")
        refusals |= {op: after for turn, ops in subgraphs.items() if turn for op in ops}
        subgraphs = {turn: ops for turn, ops in subgraphs.items() if not turn}
    size = len if target.ranks_by_op_count else _work
    ranked = sorted(subgraphs, key=lambda turn: -size(subgraphs[turn]))
    notable = _NOTABLE_SHARE * _work(model.operators)
    for rank, turn in enumerate(ranked):
        ops, refusal = subgraphs[turn], None
        if len(ops) < min_size:
            reason = f"its subgraph has only {len(ops)} of the {min_size} ops asked for"
            refusal = Refusal(reason, "Lower `min_subgraph_size`.")
        elif target.max_subgraphs is not None and rank >= target.max_subgraphs:
            reason = f"{target.name} runs only the {target.max_subgraphs} largest subgraphs"
            reason += ", by their number of ops" * target.ranks_by_op_count
            refusal = Refusal(reason, "Remove the CPU ops that split the graph.")
        elif rank and _work(ops) < min(target.crossing_cost * _crossings(ops, readers), notable):
            reason = "its subgraph does too little work to pay for entering and leaving it"
            refusal = Refusal(reason, "It moves back once the CPU ops around it are gone.")
        if refusal:
            refusals |= dict.fromkeys(subgraphs.pop(turn), refusal)
    numbers = {op: n for n, turn in enumerate(sorted(subgraphs)) for op in subgraphs[turn]}
    reasons = with_advice(model, doubts | refusals)
    return [Place(numbers.get(op), reasons.get(op), op in edges) for op in model.operators]


def _boundary_casts(model: FileModel) -> set[Operator]:
    casts = [op for op in model.operators if op.name in CASTS]
    found = set()
    outer = {*model.inputs.values(), *model.outputs.values()}
    # Twice, since float16 reaches an integer type by two casts.
    for op in [*casts, *reversed(casts)]:
        ends = (op.inputs[0], op.output)
        if any(tensor in outer and "float" in tensor.dtype for tensor in ends):
            found.add(op)
            outer |= set(ends) if "float16" in (t.dtype for t in ends) else set()
    return found


def _stranded(
    model: FileModel, refused: Collection[Operator], readers: dict[Tensor, list[Operator]]
) -> set[Operator]:
    """Ops on plain integers or bools that have only CPU ops and inputs around them."""
    on_npu: set[Tensor] = set()
    found = set()
    for op in model.operators:
        if op in refused:
            continue
        is_plain = not op.output.quant and "float" not in op.output.dtype
        if is_plain and on_npu.isdisjoint(op.operands):
            found.add(op)
        else:
            on_npu.update(op.outputs)
    for op in reversed(model.operators):
        after = (reader for tensor in op.outputs for reader in readers[tensor])
        if not all(reader in refused or reader in found for reader in after):
            found.discard(op)
    return found


def _grouped(
    model: FileModel, refused: Collection[Operator], cpu_begins: bool
) -> dict[int, list[Operator]]:
    """The accelerator and the CPU take turns, and each runs all that it can in its turn."""
    ready: dict[Tensor, int] = {}  # the accelerator's first turn that can read the tensor
    subgraphs = defaultdict(list)
    for op in model.operators:
        turn = max((ready.get(tensor, 0) for tensor in op.operands), default=0)
        if op not in refused:
            subgraphs[turn // 2].append(op)
            turn |= 1
        elif turn % 2 or not (turn or cpu_begins):
            turn = (turn | 1) + 1
        ready |= dict.fromkeys(op.outputs, turn)
    return dict(subgraphs)


def _work(ops: Sequence[Operator]) -> int:
    return sum(op.macs + op.output.size for op in ops if op.name != "RESHAPE")


def _crossings(ops: list[Operator], readers: dict[Tensor, list[Operator]]) -> int:
    inside, made = set(ops), {tensor for op in ops for tensor in op.outputs}
    entering = {tensor for op in ops for tensor in op.operands} - made
    leaving = {tensor for tensor in made if not inside.issuperset(readers[tensor] or [None])}
    return _FIXED_CROSSING + sum(tensor.size for tensor in entering | leaving)
