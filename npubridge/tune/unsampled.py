"""Recipes without samples: from the source's own scales, or with stand-ins."""

import math

import numpy as np

from npubridge.errors import ConversionError
from npubridge.interface.module import Module
from npubridge.ir.bounds import clamped
from npubridge.ir.ops import is_move
from npubridge.ir.tensor import QUANTIZED, Interval, Tensor
from npubridge.ir.values import Analysis
from npubridge.quantize import ranges
from npubridge.quantize.recipe import Recipe
from npubridge.tune.choices import FormChoices
from npubridge.tune.compression import with_dynamic_ops, with_four_bits
from npubridge.tune.forms import lowered
from npubridge.tune.search import Outcome
from npubridge.tune.types import TypeAssignment

_STAND_IN: Interval = (-4.0, 4.0)


def from_source_scales(module: Module) -> Outcome:
    form = lowered(module, module.program, FormChoices())
    program, typing = form.program, TypeAssignment(module, form)
    types = typing.planner().types
    bounds = ranges.static_ranges(program, ranges.useful_ranges(program, types, None))
    # Bounds are far too loose around these ops, and within a source node no scale is owed.
    loose = {
        name
        for op in program.ops()
        if types[op] in QUANTIZED
        and (_is_steep(op) or (_is_open(bounds.get(op)) and _is_inner(op)))
        for name in op.sources
    }
    in_float = [op for op in program.ops() if op.op != "pin" and loose.intersection(op.sources)]
    typing.in_float.update(in_float)
    missing = [t for t in typing.integer_tensors(typing.planner().types) if _is_open(bounds[t])]
    has_scales = any(op.op == "pin" for op in program.ops())
    if missing or (form.kernels.quantized and not has_scales and typing.integer_tensors(types)):
        where = f" for {list(dict.fromkeys(t.label for t in missing))[:5]}" if has_scales else ""
        other = "precision" if form.kernels.quantized else "`io_dtype`"
        raise ConversionError(
            f"calibration samples are needed, since the model gives no scales{where}. Pass "
            f"about 100 real inputs as `calibration` (--calibration), or use a float {other}."
        )
    if in_float:
        typing.warnings.append(
            f"Nodes {sorted(loose)[:5]} are computed in float, since the source has no scales "
            "for what is inside them. Pass `calibration` to make them integer."
        )
    finite = {t: _STAND_IN if _is_open(each) else each for t, each in bounds.items()}
    found = finite | {t: bounds[t] for t in bounds if t.op == "log_softmax"}
    typing.respect_ranges(found, ranges.useful_ranges(program, types, None), Analysis())
    return _outcome(typing, typing.planner().with_ranges(finite))


def with_stand_ins(module: Module) -> Outcome:
    """Scales that only serve to show where each op would run."""
    typing = TypeAssignment(module, lowered(module, module.program, FormChoices()))
    planner, program = typing.planner(), typing.form.program
    bounds = ranges.static_ranges(program, ranges.useful_ranges(program, planner.types, None))
    finite = {t: clamped(each, _STAND_IN) for t, each in bounds.items()}
    return _outcome(typing, planner.with_ranges(finite))


def _outcome(typing: TypeAssignment, recipe: Recipe) -> Outcome:
    recipe = with_dynamic_ops(typing.form, recipe)
    if typing.module.options.weight_bits < 8:
        recipe = with_four_bits(typing, recipe)
    return Outcome(typing.form, recipe, notes=typing.notes, warnings=typing.warnings)


def _is_steep(op: Tensor) -> bool:
    """Whether an op's values can be vast, and the source gave it no scales."""
    return op.op in ("rsqrt", "exp") and any(t.op != "pin" for t in (*op.inputs, *op.readers))


def _is_open(interval: Interval | None) -> bool:
    return interval is not None and not math.isfinite(float(np.abs(interval).max()))


def _is_inner(op: Tensor) -> bool:
    """Whether only ops of the same source node use the result."""
    users = op.readers
    for user in users:
        if is_move(user):
            users += [reader for reader in user.readers if reader not in users]
        elif not set(op.sources) & set(user.sources):
            return False
    return True
