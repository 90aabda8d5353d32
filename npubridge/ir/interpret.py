"""Running a float program with numpy."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from npubridge.ir.ops import SPECS, evaluate
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor

_MACS_AN_ELEMENT, _MACS_AN_OP = 50, 10**5


def interpret(program: Program, feed: Mapping[str, Array]) -> dict[str, Array]:
    values = {
        tensor: np.asarray(feed[name], tensor.dtype) for name, tensor in program.inputs.items()
    }

    def value(tensor: Tensor) -> Array:
        return values[tensor] if tensor.data is None else tensor.data

    ops = program.ops()
    uses = Counter([*(t for op in ops for t in op.operands), *program.outputs.values()])
    for op in ops:
        values[op] = evaluate(op.op, [value(t) for t in op.inputs], op.attrs, op.dtype)
        for operand in op.operands:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return {name: value(tensor) for name, tensor in program.outputs.items()}


def work(ops: Iterable[Tensor]) -> int:
    """About how long the host needs to run these ops once, in multiply-accumulates."""
    return sum(SPECS[op.op].macs(op) + _MACS_AN_ELEMENT * op.size + _MACS_AN_OP for op in ops) + 1


def affordable(ops: Iterable[Tensor], budget: float, least: int, most: int) -> int:
    """How many runs of these ops so many multiply-accumulates pay for."""
    return int(min(most, max(least, budget / work(ops))))
