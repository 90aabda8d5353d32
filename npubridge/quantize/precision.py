"""Which type each op computes in."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from npubridge.ir.ops import SPECS, is_move, is_weighted
from npubridge.ir.program import Program
from npubridge.ir.tensor import QUANTIZED, Interval, Tensor
from npubridge.layout.boundary import Port
from npubridge.quantize.weights import source_grid
from npubridge.targets.kernels import FLOAT, Kernels

# Parts of an output that differ this much leave the smaller one 8 steps or fewer.
_UNLIKE = 32.0


def is_part_of_input(op: Tensor) -> bool:
    """Such parts can differ much in size, as the two halves of an LSTM's state do."""
    x = op
    while is_move(x) and len(x.inputs) == 1:
        x = x.inputs[0]
    return op.op == "slice" and x.op == "input"


def assign_types(
    program: Program,
    kernels: Kernels,
    outputs: Mapping[str, Port],
    in_float: Collection[Tensor],
) -> dict[Tensor, str]:
    """Ops that only move data take the narrower type of their two sides.

    A mixed file slices an input in float where it can, so that each part gets a scale of its own.
    """
    ops = program.ops()
    types = {op: FLOAT if op in in_float else _natural(op, kernels) for op in ops}

    for op in filter(is_part_of_input, ops if kernels.precision == "mixed" else ()):
        if op.dtype == FLOAT and kernels.runs_in(op, FLOAT):
            types[op] = FLOAT

    # A cache is written in the type that the file holds it in, so that its other rows stay put.
    for name, op in program.outputs.items():
        is_write = op.op in ("update_slice", "blend") and op.dtype == FLOAT
        if is_write and outputs[name].dtype in SPECS[op.op].kernels:
            types[op] = outputs[name].dtype

    def is_wide(reader: Tensor, wide: Collection[str]) -> bool:
        if reader.op == "output":
            stored = outputs[reader.attrs["name"]].dtype
            return stored not in QUANTIZED or stored in wide
        return types[reader] in wide if reader not in candidates else reader in stays

    for dtype in (FLOAT, "int16") if "int16" in types.values() else (FLOAT,):
        wide, candidates = {dtype, FLOAT}, set[Tensor]()
        for op in ops:
            made = [types[t] in wide or t in candidates for t in op.operands if t in types]
            is_needed = made or any(types.get(reader) == dtype for reader in op.readers)
            is_open = types[op] != FLOAT or dtype == FLOAT
            if is_move(op) and is_open and all(made) and is_needed:
                candidates.add(op)
        stays: set[Tensor] = set()
        for op in reversed(ops):
            if op in candidates and all(is_wide(reader, wide) for reader in op.readers):
                stays.add(op)
        types |= dict.fromkeys((op for op in stays if op.op != "depth_to_space"), dtype)
    return types


def _natural(op: Tensor, kernels: Kernels) -> str:
    if op.op != "pin":
        return kernels.compute_type(op)
    given: str = op.attrs["quant"].dtype
    return kernels.default if given != "int16" and kernels.default in ("int8", "uint8") else given


def keeps_source_weights(program: Program, dtype: str) -> list[bool]:
    """For each op whose weights the source quantized, whether this type holds the same values."""
    given = [
        op.inputs[1] for op in program.ops() if is_weighted(op) and op.inputs[1].steps is not None
    ]
    return [source_grid(weight, dtype) is not None for weight in given]


@dataclass(frozen=True)
class UnlikeJoin:
    """A concat on the way to an output, whose parts cannot share a scale."""

    concat: Tensor
    tail: list[Tensor]  # the concat and the moves after it
    outputs: list[str]
    smallest: float
    largest: float


def unlike_joins(program: Program, ranges: Mapping[Tensor, Interval]) -> list[UnlikeJoin]:
    reaches: dict[Tensor, list[Tensor]] = {}
    joins = []
    for op in reversed(program.ops()):
        if op.dtype != FLOAT or not is_move(op):
            continue
        if all(reader.op == "output" or reader in reaches for reader in op.readers):
            after = [t for reader in op.readers for t in reaches.get(reader, [reader])]
            reaches[op] = [op, *dict.fromkeys(after)][:64]
            if op.op != "concat":
                continue
            spans = (part.value if part.is_constant else ranges[part] for part in op.inputs)
            peaks = [peak for span in spans if (peak := float(np.abs(span).max()))]
            if peaks and _UNLIKE * min(peaks) <= max(peaks):
                tail: Collection[Tensor] = reaches[op]
                names = [t.attrs["name"] for t in tail if t.op == "output"]
                moves = [t for t in tail if t.op != "output"]
                joins.append(UnlikeJoin(op, moves, names, min(peaks), max(peaks)))
    return joins
