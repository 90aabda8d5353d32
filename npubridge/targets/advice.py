"""What a user can do about an op on the CPU, given where it stands in the graph."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from npubridge.ir.shuffle import TO_NCHW, TO_NHWC
from npubridge.ir.tensor import Tensor
from npubridge.targets import facts
from npubridge.targets.target import BATCH_OF_ONE, DEFAULT_ADVICE, Refusal
from npubridge.tflite.model import FileModel, Operator

_NEGLIGIBLE = 0.01  # of the largest op's multiply-accumulates, as in the decoding of boxes
_NHWC = 'Pass io_layout="nhwc", and the file needs no transpose here.'
_AT_START = "It comes before the model's work. Accept it, or start after it with `inputs`."
_AT_END = "It comes after the model's work. Accept it, or end before it with `outputs`."
_IN_PLACE = "It copies only the new rows, if the cache's input and output share a buffer."
_ELSEWHERE = "Replace it in the model with ops that the target supports, or accept the fallback."


def port_transposes(model: FileModel) -> dict[Operator, str]:
    """The transposes between NCHW inputs or outputs and the NHWC inside, with the port's name."""
    inputs = {tensor: name for name, tensor in model.inputs.items()}
    outputs = {tensor: name for name, tensor in model.outputs.items()}
    casts = [op for op in model.operators if op.name in facts.CASTS]
    for op in casts:
        if op.inputs[0] in inputs:
            inputs[op.output] = inputs[op.inputs[0]]
    for op in reversed(casts):
        if op.output in outputs:
            outputs[op.inputs[0]] = outputs[op.output]
    found = {}
    for op in model.operators:
        perm = facts.ints(op, 1) if op.name == "TRANSPOSE" and len(op.inputs) == 2 else ()
        if perm == TO_NHWC and op.inputs[0] in inputs:
            found[op] = inputs[op.inputs[0]]
        elif perm == TO_NCHW and op.output in outputs:
            found[op] = outputs[op.output]
    return found


def with_advice(model: FileModel, refusals: Mapping[Operator, Refusal]) -> dict[Operator, Refusal]:
    """The refusals, with general advice replaced by what would help at each op's place."""
    most = max((op.macs for op in model.operators), default=0)
    work = {op for op in model.operators if op.macs > most * _NEGLIGIBLE}
    after_work = _reached(work, model.operators, forwards=True)
    before_work = _reached(work, reversed(model.operators), forwards=False)
    at_ports = port_transposes(model)
    is_batched = any(x.rank > 1 and x.shape[0] > 1 for x in model.inputs.values())

    def advice(op: Operator, given: str) -> str:
        if given != DEFAULT_ADVICE and (given != BATCH_OF_ONE or is_batched):
            return given
        if op.name == "DYNAMIC_UPDATE_SLICE":
            return _IN_PLACE
        if op in at_ports:
            return _NHWC
        if (op in after_work) == (op in before_work):
            return _ELSEWHERE
        return _AT_END if op in after_work else _AT_START

    return {op: replace(each, remedy=advice(op, each.remedy)) for op, each in refusals.items()}


def _reached(starts: set[Operator], operators: Iterable[Operator], forwards: bool) -> set[Operator]:
    """These ops, and all that follow them in this direction."""
    found: set[Operator] = set()
    tensors: set[Tensor] = set()
    for op in operators:
        near, far = (op.operands, op.outputs) if forwards else (op.outputs, op.operands)
        if op in starts or tensors.intersection(near):
            found.add(op)
            tensors.update(far)
    return found
