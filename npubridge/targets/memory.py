"""How much memory a file needs, from the sizes and lifetimes of its tensors."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from npubridge.ir.parameters import Arrays
from npubridge.ir.tensor import Tensor
from npubridge.tflite.model import FileModel


@dataclass(frozen=True)
class Peak:
    bytes: int
    tensors: list[Tensor]  # the largest first


def size_in_bytes(tensor: Tensor) -> int:
    if tensor.dtype == "int4":
        return (tensor.size + 1) // 2
    return tensor.size * (np.dtype(tensor.dtype).itemsize if tensor.dtype in np.sctypeDict else 0)


def constant_bytes(file: FileModel) -> int:
    constants = {tensor for op in file.operators for tensor in op.inputs if tensor.is_constant}
    arrays = Arrays()
    return sum({arrays.number(t.value): size_in_bytes(t) for t in constants}.values())


def peak(file: FileModel) -> Peak:
    """The activations that are alive together where the file's order needs most memory."""
    born = dict.fromkeys(file.inputs.values(), 0)
    last_used = dict(born)
    owners: dict[Tensor, Tensor] = {}  # an NPU reshapes without a copy
    for step, op in enumerate(file.operators):
        if op.name == "RESHAPE" and op.operands:
            owners[op.output] = owners.get(op.operands[0], op.operands[0])
        for tensor in (owners.get(each, each) for each in (*op.operands, *op.outputs)):
            born.setdefault(tensor, step)
            last_used[tensor] = step
    steps = max(len(file.operators), 1)
    last_used |= {owners.get(tensor, tensor): steps - 1 for tensor in file.outputs.values()}
    changes = [0] * (steps + 1)
    for tensor, step in born.items():
        changes[step] += size_in_bytes(tensor)
        changes[last_used[tensor] + 1] -= size_in_bytes(tensor)
    totals = list(accumulate(changes))
    worst = totals.index(max(totals))
    alive = [tensor for tensor, step in born.items() if step <= worst <= last_used[tensor]]
    return Peak(totals[worst], sorted(alive, key=size_in_bytes, reverse=True))
