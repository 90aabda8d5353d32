"""The parts that an output joins, such as a detector's boxes and scores."""

import numpy as np

from npubridge.ir.ops import evaluate, is_elementwise, is_move
from npubridge.ir.program import upstream
from npubridge.ir.tensor import Array, Tensor


def joined_parts(output: Tensor) -> tuple[list[Tensor], Array] | None:
    """The computed tensors that joins bring into an output, and for each element, which."""

    def is_joining(op: Tensor) -> bool:
        return is_move(op) and op.dtype == output.dtype

    last = output
    while is_joining(last) or (
        is_elementwise(last) and [x.shape for x in last.operands] == [last.shape]
    ):
        if last.op == "concat":
            break
        last = last.operands[0]
    if last.op != "concat" or not is_joining(last) or output.dtype != "float32":
        return None
    steps = upstream([last], lambda t: not is_joining(t))
    pieces = list(dict.fromkeys(x for op in steps for x in op.inputs if not is_joining(x)))
    owners = {x: np.broadcast_to(np.int32(n), x.shape) for n, x in enumerate(pieces)}
    for op in upstream([output], lambda t: t in owners or t.is_constant):
        if is_move(op):
            attrs = {**op.attrs, "value": 0} if op.op == "pad" else op.attrs
            owners[op] = evaluate(op.op, [owners[x] for x in op.inputs], attrs, "int32")
        else:
            owners[op] = owners[op.operands[0]]
    return pieces, owners[output]
