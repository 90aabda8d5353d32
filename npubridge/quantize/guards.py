"""Guarded operands: those of a root, a logarithm or a division, which rounding can bring to zero.

An epsilon is smaller than one step, so an integer tensor loses it. Each such op gets a floor.
"""

import math
from collections.abc import Mapping

import numpy as np

from npubridge.ir.bounds import bounds
from npubridge.ir.ops import is_move
from npubridge.ir.program import Program
from npubridge.ir.tensor import QUANTIZED, Quant, Tensor, constant
from npubridge.quantize.statistics import Statistics

_TINY = 1e-30
# How finely RSQRT resolves its input. The int16 kernel interpolates in a table of 512 intervals,
# so a vast value at zero would spoil the whole first interval.
_ROOT_STEPS = {"int8": 255, "uint8": 255, "int16": 512}


def limit_roots(program: Program, types: Mapping[Tensor, str], seen: Statistics) -> bool:
    """Cap each integer RSQRT at the root of its input's smallest step.

    Returns whether any op changed, in which case the caller must calibrate again.
    """
    capped = False
    for op in program.ops():
        if op.op != "rsqrt" or types[op] not in QUANTIZED or "clamp" in op.attrs:
            continue
        # The smallest root is that of the input's largest value, which sets the input's step.
        cap = float(seen.lows(op).min()) * math.sqrt(_ROOT_STEPS[types[op]])
        peaks = seen.highs(op).max(axis=1)
        usual = peaks[peaks <= cap]
        if not 0 < cap < math.inf or usual.size == peaks.size:
            continue
        if 2 * usual.size > peaks.size:  # A few blank samples do not decide for all others.
            cap = min(cap, 2 * float(usual.max()))
        op.attrs = {**op.attrs, "clamp": (-math.inf, cap)}
        capped = True
    return capped


def guarded_index(op: Tensor) -> int | None:
    """Which operand of an op must stay away from zero, or above it."""
    if op.dtype != "float32":
        return None
    if op.op == "pow":
        exponent = op.inputs[1]
        is_whole = (
            exponent.is_constant and (exponent.value % 1 == 0).all() and exponent.value.min() >= 0
        )
        return None if is_whole else 0
    return {"log": 0, "sqrt": 0, "rsqrt": 0, "div": 1, "floor_div": 1, "floor_mod": 1}.get(op.op)


def is_guarded(x: Tensor) -> bool:
    """Whether x, but for moves and an epsilon, is such an operand."""
    return any(
        is_guarded(op)
        if is_move(op) or (op.op in ("add", "clip") and len(op.operands) == 1)
        else (index := guarded_index(op)) is not None and op.inputs[index] is x
        for op in x.readers
    )


def guarded(op: Tensor, x: Tensor, real: Tensor, quant: Quant | None) -> Tensor:
    """Keep `real`, the rounded value of the float op's operand x, where the op is defined.

    `quant` is the scale that it was rounded to, or None if float ops have changed it since.
    """
    lowest = bounds(x)[0]
    exponent = op.inputs[1].data if op.op == "pow" else None
    is_root = op.op == "sqrt" or (exponent is not None and exponent.min() > 0)
    is_fraction = exponent is not None and (exponent % 1).any()
    may_be_negative = op.op not in ("log", "sqrt", "rsqrt") and not is_fraction
    # Rounded values are whole steps, so a fraction of one keeps them all from zero.
    small = quant.scale / 16 if quant else _TINY
    if lowest > 0:
        name, value = "maximum", lowest
    elif may_be_negative:
        name, value = "add", small
    else:
        name, value = "maximum", 0.0 if is_root else small
    bound = constant(np.full((1,) * x.rank, value, np.float32))
    return Tensor(name, x.shape, x.dtype, (real, bound), {}, op.sources)
