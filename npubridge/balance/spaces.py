"""Finding residual streams: sets of tensors that can all be stored in another basis.

A stream is what sums and moves connect to the input of a norm. Weights write to it and read from
it, and so absorb the change. Where any other op does, a dense layer is put between.
"""

from collections.abc import Collection

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.matching import constant_operand, keeps_last_axis, mixes_channels, per_channel
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor


def carriers(op: Tensor) -> list[Tensor] | None:
    """The operands whose basis is also the op's; None if the op depends on the basis."""
    last, depth = op.rank - 1, op.shape[-1:]
    wide = [x for x in op.operands if x.shape[-1:] == depth]
    if op.dtype != "float32" or not wide:
        return None
    match op.op:
        case "add" | "sub":
            passes = len(wide) == len(op.operands)
        case "mul":
            passes = sorted(x.shape[-1] for x in op.inputs) == [1, *depth]
        case "view":
            passes = keeps_last_axis(op)
        case "take" | "concat":
            passes = op.attrs["axis"] != last
        case "gather":
            passes = op.attrs["axis"] != op.inputs[0].rank - 1 and wide == [op.inputs[0]]
        case "mean" | "sum":
            passes = last not in op.attrs["axes"]
        case "roll":
            passes = not op.attrs["shifts"][-1]
        case "pad":
            passes = not op.attrs["value"]
        case _:
            passes = op.op in ("slice", "tile")
    return wide if passes else None


def is_lookup(op: Tensor) -> bool:
    """Whether an op looks rows up in a constant."""
    table = op.inputs[0] if op.op == "gather" else None
    return bool(
        table and table.is_constant and not table.is_shared and op.attrs["axis"] != table.rank - 1
    )


def is_dense(op: Tensor) -> bool:
    """Whether an op has weights that can absorb a basis."""
    return mixes_channels(op) and op.inputs[1].steps is None and not op.inputs[1].is_shared


def is_used_by_weights(x: Tensor) -> bool:
    """Whether x reaches nothing but weights, and meets no rows in another basis on the way."""
    return all(
        is_dense(op)
        or (
            op.op != "output"
            and carriers(op) == [x]
            and op.op not in ("add", "sub")
            and not any(t.is_constant and t.shape[-1] > 1 for t in op.inputs)
            and is_used_by_weights(op)
        )
        for op in x.readers
    )


def _dense_after(b: Builder, x: Tensor, factors: Array, bias: Array) -> Tensor:
    b.sources = x.sources
    weight = np.diag(np.broadcast_to(factors, x.shape[-1:]))
    return b.op("dense", x, b.constant(weight), b.constant(np.broadcast_to(bias, x.shape[-1:])))


def _rewire(program: Program, readers: Collection[Tensor], old: Tensor, new: Tensor) -> Program:
    """Make some readers of a tensor read another, which may be computed from the first."""
    for reader in readers:
        reader.inputs = tuple(new if x is old else x for x in reader.inputs)
    return program.relinked()


def close_norm(program: Program, norm: Tensor) -> None:
    """Let only weights read a norm. Its gain and offset become a dense layer where others do."""
    if is_used_by_weights(norm):
        return
    b, x, factors, bias = Builder(), norm, np.ones(1), np.zeros(1)
    while x.has_one_reader and (op := x.readers[0]).op in ("mul", "add"):
        if (values := per_channel(constant_operand(op, op.op))) is None:
            break
        x, bias = op, bias * values if op.op == "mul" else bias + values
        factors = factors * values if op.op == "mul" else factors
    others = []
    for op in x.readers:
        if op.op == "dense" and is_dense(op):
            _, weight, own = op.inputs
            shifted = own.value + weight.value @ np.broadcast_to(bias, x.shape[-1:])
            op.inputs = norm, b.constant(weight.value * factors), b.constant(shifted)
        else:
            others.append(op)
    _rewire(program, others, x, _dense_after(b, norm, factors, bias))


def stream_of(norm: Tensor) -> dict[Tensor, None]:
    members, pending = dict[Tensor, None](), [norm.inputs[0]]
    while pending:
        if (x := pending.pop()) not in members:
            members[x] = None
            pending += carriers(x) or []
            pending += [op for op in x.readers if _carries(op, x)]
    return members


def _carries(op: Tensor, x: Tensor) -> bool:
    return op.op != "output" and x in (carriers(op) or ())


def _is_foreign(x: Tensor) -> bool:
    """Whether a tensor enters the stream from an op that cannot absorb a basis."""
    return carriers(x) is None and not is_dense(x) and not is_lookup(x)


def _foreign_readers(x: Tensor, norms: Collection[Tensor]) -> list[Tensor]:
    return [op for op in x.readers if not (op in norms or is_dense(op) or _carries(op, x))]


def open_edges(members: Collection[Tensor], norms: Collection[Tensor]) -> int:
    return sum(_is_foreign(x) or bool(_foreign_readers(x, norms)) for x in members)


def closed_stream(program: Program, norm: Tensor, norms: Collection[Tensor]) -> list[Tensor]:
    """The stream that a norm reads. After this, only weights and norms stand at its edges."""
    b, members = Builder(), stream_of(norm)
    for x in list(members):
        if _is_foreign(x):
            del members[x]
            entry = _dense_after(b, x, np.ones(1), np.zeros(1))
            members[entry] = None
            _rewire(program, [op for op in x.readers if op in norms or _carries(op, x)], x, entry)
        elif outside := _foreign_readers(x, norms):
            _rewire(program, outside, x, _dense_after(b, x, np.ones(1), np.zeros(1)))
    return list(members)
