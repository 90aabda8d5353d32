"""Indices, counts and positions are no activations, so they are computed in float."""

from npubridge.ir.program import Program
from npubridge.ir.tensor import Scheme, Tensor
from npubridge.ir.values import ROUNDINGS, Analysis, Values, is_local
from npubridge.targets.kernels import FLOAT

EXACT = Scheme(FLOAT)  # no pattern overrides it, since a rounded index can be out of range
_COORDINATE_DEPTH = 16  # ops
_PERIODIC = ("sin", "cos", "floor_mod")


def keep_exact(program: Program) -> None:
    known, exact = Analysis(), _coordinates(program)
    for op in reversed(program.ops()):
        values = known[op]
        if op.op == "pin" or op.scheme:
            continue
        if op.dtype != FLOAT:
            reals = [known[x] for x in op.operands if x.dtype == FLOAT]
            exact |= {op: None} if reals and all(map(_is_number, reals)) else {}
        elif any(_needs_exactly(reader, values, known, exact) for reader in op.readers):
            exact[op] = None
    for op in exact:
        op.scheme = EXACT


def _needs_exactly(op: Tensor, operand: Values, known: Analysis, exact: dict[Tensor, None]) -> bool:
    if op.op in _PERIODIC or (op in exact and op.dtype == FLOAT and known[op].inputs):
        return operand.is_counted or operand.inputs is not None
    is_result = op.op == "output" and operand.is_whole
    return _is_number(operand) and (op in exact or op.op in ROUNDINGS or is_result)


def _is_number(values: Values) -> bool:
    """Eight bits hold a byte as it is, and the two values of a mask."""
    is_mask = values.switch and not values.switch.is_assumed
    return values.is_counted and not (values.is_byte or is_mask)


def _coordinates(program: Program) -> dict[Tensor, None]:
    """Real numbers that become indices."""
    exact: dict[Tensor, None] = {}
    pending = [(op.inputs[1], 0) for op in program.ops() if op.op == "gather"]
    seen = set()
    while pending:
        op, depth = pending.pop()
        is_plain = is_local(op) and op.op != "gather" and op.scheme is None and op.dtype != "bool"
        if op in seen or not is_plain or depth > _COORDINATE_DEPTH:
            continue
        seen.add(op)
        if op.dtype == FLOAT:
            exact[op] = None
        pending += [(operand, depth + (op.dtype == FLOAT)) for operand in op.operands]
    # So is a difference of two, such as the weight of an interpolation.
    for op in [reader for each in exact for reader in each.readers]:
        if op.op == "sub" and all(operand in exact for operand in op.operands):
            exact[op] = None
    return exact
