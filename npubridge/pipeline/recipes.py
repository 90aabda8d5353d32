"""Deciding a model's recipe: from samples, from the source's scales, or with stand-ins."""

import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from npubridge.errors import ConversionError
from npubridge.ir.bounds import clamped
from npubridge.ir.ops import is_move
from npubridge.ir.ops.linear import is_depthwise
from npubridge.ir.tensor import QUANTIZED, Interval, Tensor
from npubridge.options import Options
from npubridge.pipeline.candidates import Candidate, Typing
from npubridge.pipeline.compression import with_formats
from npubridge.pipeline.mixing import mixed
from npubridge.pipeline.padding import with_padded_feeds
from npubridge.pipeline.prepare import Prepared
from npubridge.pipeline.trials import (
    can_rebalance,
    rebalanced,
    with_cheap_gelu,
    with_integer_scores,
)
from npubridge.quantize import ranges
from npubridge.quantize.calibrate import Calibration
from npubridge.quantize.precision import keeps_source_weights
from npubridge.quantize.recipe import Recipe, Step
from npubridge.quantize.search import Search
from npubridge.quantize.store import Store
from npubridge.report.text import counted
from npubridge.targets.kernels import FLOAT

_STAND_IN: Interval = (-4.0, 4.0)
_MIN_SAMPLES = 8  # for a search
_FITTING_FEEDS = {"balanced": 33, "best": 100}
_FITTING_BYTES = 2**22  # for each of those
_SENSITIVITY_FEEDS = 24
_RESCUE_BELOW_DB = 10.0  # at which even effort="fast" equalizes


@dataclass
class Decision:
    """All that makes the file, and what was found out on the way."""

    model: Prepared
    recipe: Recipe
    calibration: Calibration | None = None
    # The same but for ranges that the held-out samples had no part in.
    check_recipe: Recipe | None = None
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def from_samples(model: Prepared, options: Options, store: Store) -> Decision:
    options.progress("Calibrating")
    notes: list[str] = []
    steps: list[Step] = []
    effort, integer = options.effort, model.kernels.quantized
    if len(store) * model.batch_size < _MIN_SAMPLES or len(store) < 2:
        effort = "fast"
    store = with_padded_feeds(model.whole, store, notes) if integer else store
    best = Candidate.of(model, options, store, integer and effort != "fast")
    fit = partial(_fitted, options=options, store=store, effort=effort)
    if integer:
        best, steps = _searched(best, options, store, effort)
    elif options.precision == "dynamic" and effort != "fast":
        best, steps = with_integer_scores(best, options, store)
    if integer and (options.precision == "mixed" or options.mixed_precision_db is not None):
        outcome = mixed(best, options, store, fit, notes)
        best, recipe, last_steps = outcome.candidate, outcome.recipe, outcome.steps
    else:
        recipe, last_steps = fit(best)
    steps, check_recipe = [*steps, *last_steps], best.without_held_out(recipe)
    warnings = [*_source_warnings(best.model), *best.typing.warnings]
    notes += best.typing.notes
    return Decision(best.model, recipe, best.calibration, check_recipe, steps, notes, warnings)


def _searched(
    best: Candidate, options: Options, store: Store, effort: str
) -> tuple[Candidate, list[Step]]:
    """The best form and settings. A fast conversion looks for them only if its result is poor."""
    checks = best.calibration.checks
    # Equalization does little for a transformer before it is rebalanced, so it waits.
    is_transformer = can_rebalance(best.model) and not any(
        map(is_depthwise, best.model.whole.ops())
    )
    waits = effort == "fast" or is_transformer
    snr_db, steps = (best.snr_db(checks[:4]), []) if waits else _settle(best, options, effort)
    better, tried = rebalanced(best, snr_db, options, store, effort)
    if effort != "fast":
        better, cheaper = with_cheap_gelu(better, checks, options, store)
        tried += cheaper
        if waits or better is not best:
            snr_db, steps = _settle(better, options, effort)
    elif better is not best:
        snr_db = better.snr_db(checks[:4])
    best = better
    if effort == "fast" and snr_db < _RESCUE_BELOW_DB and store.held_out:
        options.progress("Calibrating each channel")
        best = Candidate.of(best.model, options, store, per_channel=True)
        _, steps = _settle(best, options, effort)
    return best, [*tried, *steps]


def _settle(candidate: Candidate, options: Options, effort: str) -> tuple[float, list[Step]]:
    search = Search(candidate.planner, candidate.calibration, options.progress)
    candidate.settings, snr_db = search.settings(effort)
    return snr_db, search.steps


def _fitted(
    candidate: Candidate, options: Options, store: Store, effort: str
) -> tuple[Recipe, list[Step]]:
    few = list(store.some(_SENSITIVITY_FEEDS)) if options.weight_bits < 8 else []
    recipe = with_formats(candidate.typing, candidate.recipe(), few)
    if effort == "fast" or not (recipe.formats or candidate.model.kernels.quantized):
        return recipe, []
    size = 4 * sum(tensor.size for tensor in candidate.model.program.inputs.values())
    most = _FITTING_FEEDS[effort] * (3 if size < _FITTING_BYTES // 256 else 1)
    count = min(most, max(4, most * _FITTING_BYTES // size))
    search = Search(candidate.planner, candidate.calibration, options.progress)
    thorough = bool(recipe.formats) or candidate.model.is_rebalanced
    return search.with_fitted_weights(recipe, list(store.some(count)), thorough), search.steps


def from_source_scales(model: Prepared, options: Options) -> Decision:
    program, typing = model.program, Typing(model, options)
    types = typing.planner().types
    bounds = ranges.static_ranges(program, ranges.demands(program, types, None))
    # Bounds are far too loose around these ops, and within a source node no scale is owed.
    loose = {
        name
        for op in program.ops()
        if types[op] in QUANTIZED
        and (_is_steep(op) or (_is_open(bounds.get(op)) and _is_inner(op)))
        for name in op.sources
    }
    in_float = [op for op in program.ops() if op.op != "pin" and loose.intersection(op.sources)]
    typing.forced |= dict.fromkeys(in_float, FLOAT)
    missing = [t for t in typing.integer_tensors(typing.planner().types) if _is_open(bounds[t])]
    has_scales = any(op.op == "pin" for op in program.ops())
    if missing or (model.kernels.quantized and not has_scales and typing.integer_tensors(types)):
        where = f" for {list(dict.fromkeys(t.label for t in missing))[:5]}" if has_scales else ""
        other = "precision" if model.kernels.quantized else "`io_dtype`"
        raise ConversionError(
            f"calibration samples are needed, since the model gives no scales{where}. Pass "
            f"about 100 real inputs as `calibration` (--calibration), or use a float {other}."
        )
    warnings = _source_warnings(model)
    if in_float:
        warnings.append(
            f"Nodes {sorted(loose)[:5]} are computed in float, since the source has no scales "
            "for what is inside them. Pass `calibration` to make them integer."
        )
    finite = {t: _STAND_IN if _is_open(each) else each for t, each in bounds.items()}
    typing.respect_ranges(finite | {t: bounds[t] for t in bounds if t.op == "log_softmax"})
    recipe = with_formats(typing, typing.planner().with_ranges(finite), ())
    return Decision(model, recipe, notes=typing.notes, warnings=warnings + typing.warnings)


def with_stand_ins(model: Prepared, options: Options) -> Recipe:
    """Scales that only serve to show where each op would run."""
    program, typing = model.program, Typing(model, options)
    planner = typing.planner()
    bounds = ranges.static_ranges(program, ranges.demands(program, planner.types, None))
    finite = {t: clamped(each, _STAND_IN) for t, each in bounds.items()}
    return with_formats(typing, planner.with_ranges(finite), ())


def _source_warnings(model: Prepared) -> list[str]:
    precision, warnings = model.kernels.default, []
    given = {op.attrs["quant"].dtype for op in model.program.ops() if op.op == "pin"}
    if precision in ("int8", "uint8") and "int16" in given:
        warnings.append(
            f"The source has int16 activations, but the ops compute in {precision}, with a "
            'requantize on each side. Use precision="int16" to keep its scales.'
        )
    if precision in QUANTIZED and (
        lost := keeps_source_weights(model.program, precision).count(False)
    ):
        warnings.append(
            f"The weights of {counted(lost, 'op')} are on a grid that {precision} cannot hold, so "
            "they are rounded again. int8 keeps symmetric weights, and uint8 those with one "
            "scale."
        )
    return warnings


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
