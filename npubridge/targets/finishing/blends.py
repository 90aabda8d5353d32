"""The blend of a cache with its new rows, as arithmetic that gives the other rows back exactly."""

from dataclasses import replace
from functools import cache

import numpy as np

from npubridge.ir.ops.elementwise import broadcast_shape
from npubridge.ir.program import upstream
from npubridge.ir.tensor import Quant, Tensor, constant
from npubridge.tflite.model import FileModel, operator_of

# Grids that hold 0 and 1 exactly.
_UNIT_GRIDS = {
    "uint8": Quant("uint8", 2.0**-7),
    "int8": Quant("int8", 2.0**-7, -128),
    "int16": Quant("int16", 2.0**-14),
}


def blends_as_arithmetic(file: FileModel) -> FileModel:
    """The masks need nothing from the NPU, so the CPU can make them before it starts."""
    masks = cache(_masks)  # All layers share theirs.
    operators, known = [], set(file.inputs.values())
    for op in file.operators:
        if op.output.op != "blend":
            operators.append(op)
        else:
            hit, new, old = op.inputs
            result = _blended(op.output, old, new, *masks(hit, op.output.dtype))
            made = upstream([result], lambda tensor: tensor.is_constant or tensor in known)
            operators += [replace(operator_of(tensor), sources=op.sources) for tensor in made]
            operators[-1].outputs = op.outputs
            known.update(made)
        known.update(op.outputs)
    return replace(file, operators=operators)


def _masks(hit: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """What lets the old value pass, and what lets the new one."""
    grid, shape = _UNIT_GRIDS.get(dtype), (1,) * hit.rank
    closed, opened = (
        constant(grid.encode(np.full(shape, level)), grid)
        if grid
        else constant(np.full(shape, np.inf if level else -np.inf, np.float32))
        for level in (0, 1)
    )
    return (
        Tensor("where", hit.shape, dtype, (hit, closed, opened), quant=grid),
        Tensor("where", hit.shape, dtype, (hit, opened, closed), quant=grid),
    )


def _blended(blend: Tensor, old: Tensor, new: Tensor, keep: Tensor, take: Tensor) -> Tensor:
    def typed(name: str, *inputs: Tensor) -> Tensor:
        shape = broadcast_shape(*(tensor.shape for tensor in inputs))
        return Tensor(name, shape, blend.dtype, inputs, quant=blend.quant)

    if blend.quant is None:
        # A float cache may hold infinities, which a product with zero would not remove.
        return typed("maximum", typed("minimum", old, keep), typed("minimum", new, take))
    placed = new if blend.attrs["zeroed"] else typed("mul", new, take)
    return typed("add", typed("mul", old, keep), placed)
