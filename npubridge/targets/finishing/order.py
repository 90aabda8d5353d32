"""The order in which a file lists its operators."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from npubridge.ir.tensor import Tensor
from npubridge.targets.memory import peak, size_in_bytes
from npubridge.targets.target import Target
from npubridge.tflite.model import FileModel, Operator


def cpu_first(file: FileModel, target: Target) -> FileModel:
    """The CPU ops that need nothing from the NPU go first, so that its one subgraph can follow."""
    file = _transposing_before_requantizing(file, target)
    ready, first, rest = set(file.inputs.values()), [], []
    for op in file.operators:
        refusal = target.refusal(op)
        if refusal and not refusal.uncertain and ready.issuperset(op.operands):
            ready.update(op.outputs)
            first.append(op)
        else:
            rest.append(op)
    return replace(file, operators=[*first, *rest])


def in_turns(file: FileModel, target: Target) -> FileModel:
    """The CPU and the NPU each do all they can in turn, for a compiler that keeps the order."""
    ready: dict[Tensor, int] = {}  # the CPU has the even turns
    turns: dict[Operator, int] = {}
    for op in file.operators:
        turn = max((ready.get(tensor, 0) for tensor in op.operands), default=0)
        turns[op] = turn + (turn % 2 != target.takes(op))
        ready |= dict.fromkeys(op.outputs, turns[op])
    return replace(file, operators=sorted(file.operators, key=turns.__getitem__))


def _transposing_before_requantizing(file: FileModel, target: Target) -> FileModel:
    """Or the QUANTIZE of a uint8 input would be all of the one subgraph."""
    readers, operators = file.readers(), list(file.operators)
    for cast in (op for x in file.inputs.values() if x.quant for op in readers[x]):
        after = readers[cast.output]
        if cast.name != "QUANTIZE" or len(after) != 1 or cast.output in file.outputs.values():
            continue
        (move,) = after
        if move.name == "TRANSPOSE" and target.refusal(move):
            x = cast.inputs[0]
            moved = replace(move.output, dtype=x.dtype, quant=x.quant)
            inputs = [x, *move.inputs[1:]]
            operators[operators.index(cast)] = replace(move, inputs=inputs, outputs=[moved])
            operators[operators.index(move)] = replace(cast, inputs=[moved], outputs=move.outputs)
    return replace(file, operators=operators)


def for_least_memory(file: FileModel) -> FileModel:
    """The file with its hungriest branches first, if that keeps fewer bytes alive at the peak.

    TFLite Micro follows the file's order. Vela walks back from the outputs instead, and starts
    with each op's last operand, so the operands of ADD and MUL are swapped to steer it.
    """
    excess = _excess(file)

    def hungriest_first(tensors: Sequence[Tensor]) -> list[Tensor]:
        return sorted(tensors, key=lambda tensor: -excess.get(tensor, 0))

    def steered(op: Operator) -> Operator:
        commutes = op.name in ("ADD", "MUL") and len(op.operands) == 2
        is_even = len({tensor.shape for tensor in op.inputs}) == 1
        return (
            replace(op, inputs=hungriest_first(op.inputs[::-1])[::-1])
            if commutes and is_even
            else op
        )

    swapped = replace(file, operators=[steered(op) for op in file.operators])
    file = min(file, swapped, key=lambda each: peak(_depth_first(each, reversed)).bytes)
    return min(file, _depth_first(file, hungriest_first), key=lambda each: peak(each).bytes)


def _excess(file: FileModel) -> dict[Tensor, int]:
    """For each result, how many more bytes it takes to compute than to keep."""
    needs: dict[Tensor, int] = {}
    for op in file.operators:
        own = sum(map(size_in_bytes, {*op.operands, *op.outputs}))
        needs |= dict.fromkeys(op.outputs, max([own, *(needs.get(t, 0) for t in op.operands)]))
    return {tensor: need - size_in_bytes(tensor) for tensor, need in needs.items()}


def _depth_first(file: FileModel, ordered: Callable[[list[Tensor]], Iterable[Tensor]]) -> FileModel:
    """The file with each operand computed whole before the next, in the order given."""
    makers = {tensor: op for op in file.operators for tensor in op.outputs}
    done: dict[Operator, None] = {}
    pending = [makers[tensor] for tensor in ordered(list(file.outputs.values()))][::-1]
    while pending:
        branches = (makers[t] for t in ordered(pending[-1].operands) if t in makers)
        if missing := next((op for op in branches if op not in done), None):
            pending.append(missing)
        else:
            done[pending.pop()] = None
    return replace(file, operators=list(done))
