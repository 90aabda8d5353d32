"""The order in which a file lists its operators."""

from collections.abc import Sequence
from dataclasses import replace

from npubridge.ir.tensor import Tensor
from npubridge.targets.finishing.editing import readers_of
from npubridge.targets.memory import peak, size_in_bytes
from npubridge.targets.target import Target
from npubridge.tflite.model import FileModel, Operator


def cpu_first(file: FileModel, target: Target) -> FileModel:
    """The CPU ops that need nothing from the NPU go first, so that its one subgraph can follow."""
    file = _transposing_before_requantizing(file, target)
    ready, first, rest = set(file.inputs.values()), [], []
    for op in file.operators:
        refusal = target._refusal(op)
        if refusal and not refusal.uncertain and ready.issuperset(op.operands):
            ready.update(op.outputs)
            first.append(op)
        else:
            rest.append(op)
    return replace(file, operators=[*first, *rest])


def _transposing_before_requantizing(file: FileModel, target: Target) -> FileModel:
    """Or the QUANTIZE of a uint8 input would be all of the one subgraph."""
    readers, operators = readers_of(file), list(file.operators)
    for cast in (op for x in file.inputs.values() if x.quant for op in readers[x]):
        after = readers[cast.output]
        if cast.name != "QUANTIZE" or len(after) != 1 or cast.output in file.outputs.values():
            continue
        (move,) = after
        if move.name == "TRANSPOSE" and target._refusal(move):
            x = cast.inputs[0]
            moved = replace(move.output, dtype=x.dtype, quant=x.quant)
            inputs = [x, *move.inputs[1:]]
            operators[operators.index(cast)] = replace(move, inputs=inputs, outputs=[moved])
            operators[operators.index(move)] = replace(cast, inputs=[moved], outputs=move.outputs)
    return replace(file, operators=operators)


def for_least_memory(file: FileModel) -> FileModel:
    """The file in another order, if one is found that keeps fewer bytes alive at its peak."""
    orders = (file.operators, _hungriest_branch_first(file), _greedily(file))
    return min((replace(file, operators=order) for order in orders), key=lambda f: peak(f).bytes)


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(map(size_in_bytes, set(tensors)))


def _hungriest_branch_first(file: FileModel) -> list[Operator]:
    """Depth first from the outputs. The operand that needs most beyond its own size goes first."""
    makers = {tensor: op for op in file.operators for tensor in op.outputs}
    needs: dict[Operator, int] = {}

    def branches(tensors: Sequence[Tensor]) -> list[Operator]:
        ops = dict.fromkeys(makers[tensor] for tensor in tensors if tensor in makers)
        return sorted(ops, key=lambda op: _bytes(op.outputs) - needs[op])

    for op in file.operators:
        before = (needs[branch] for branch in branches(op.operands))
        needs[op] = max([_bytes([*op.operands, *op.outputs]), *before])
    order: dict[Operator, None] = {}
    pending = branches(list(file.outputs.values()))[::-1]
    while pending:
        if missing := [op for op in branches(pending[-1].operands) if op not in order]:
            pending.append(missing[0])
        else:
            order[pending.pop()] = None
    return list(order)


def _greedily(file: FileModel) -> list[Operator]:
    """Of the ops that can run, always the one that leaves the fewest bytes alive."""
    unread = {tensor: set(ops) for tensor, ops in readers_of(file).items()}
    kept, places = set(file.outputs.values()), {op: n for n, op in enumerate(file.operators)}
    waiting = {op: set(op.operands) - set(file.inputs.values()) for op in file.operators}

    def growth(op: Operator) -> tuple[int, int]:
        freed = [tensor for tensor in op.operands if unread[tensor] == {op} and tensor not in kept]
        return _bytes(op.outputs) - _bytes(freed), places[op]

    ready, order = {op for op in file.operators if not waiting[op]}, []
    while ready:
        order.append(op := min(ready, key=growth))
        ready.remove(op)
        for tensor in op.operands:
            unread[tensor].discard(op)
        for reader in {each for tensor in op.outputs for each in unread.get(tensor, ())}:
            waiting[reader] -= set(op.outputs)
            ready |= set() if waiting[reader] else {reader}
    return order
