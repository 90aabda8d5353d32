"""Mixed precision: one backward pass ranks the plans, and a few are confirmed on real files."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from npubridge import progress
from npubridge.errors import ConversionError
from npubridge.ir.ops import is_elementwise, is_move
from npubridge.ir.parameters import uses_by_parameter
from npubridge.ir.tensor import QUANTIZED, Tensor
from npubridge.quantize.widths import Plan, Side, gain_db, plans
from npubridge.report.text import counted
from npubridge.targets.kernels import FLOAT
from npubridge.tune.choices import Choices, Scope
from npubridge.tune.proposal import Position, Proposal
from npubridge.tune.score import USABLE_DB, Objective, Score, cast_cost

_NAME = "mixed precision"
_MAX_CONFIRMED = 5
_SURPRISE_DB = 2.0  # an estimate that is this far off may have ranked the plans wrongly
_LOST_OVER_TIME_DB = 10.0  # where a state carries the error from frame to frame
_LEFT_BY_FITTING = 0.1  # of the weights' noise
_OPS_FOR_AN_ACTIVATION = 5  # where it has no wide kernel
_METRIC_STEP_DB = 4.0  # by which the goal first rises while `min_metric` is missed


def widen(at: Position) -> Iterator[Proposal]:
    if (objective := _objective(at)) is None:
        return
    kernels = at.module.kernels
    wide = FLOAT if kernels.precision == "dynamic" else kernels.wider
    if wide is None and kernels.precision != "mixed":
        raise ConversionError(
            f"{kernels.target.name} runs nothing wider than {kernels.default}, so it cannot mix "
            "precisions. Send the worst layers to the CPU with `keep_float` instead."
        )
    on_cpu = dict.fromkeys(_on_cpu(at), FLOAT)
    if wide is None and not on_cpu:
        at.notes.append(
            f"{kernels.target.name} runs nothing wider than {kernels.default}, and no op is on "
            "the CPU."
        )
    if on_cpu:
        yield Proposal(_NAME, [_with_precisions(at.best, on_cpu)], is_needed=True)
    if wide is None or (objective.is_enough and _is_met(at, objective)):
        return
    progress.stage("Measuring each op's share of the error")
    ranked, narrow, start = _ranked(at, wide), at.best, at.score(Scope.TUNING, objective)
    rounded = narrow if at.effort == "fast" else replace(narrow, rounding=at.usual_rounding)
    known, measured, tried = ranked[0], start, {ranked[0].raised}
    while len(tried) <= _MAX_CONFIRMED:
        if measured.metric is not None and measured.metric < objective.enough_metric < math.inf:
            goal = measured.worst_db + _METRIC_STEP_DB * 2 ** (len(tried) - 1)
            objective = replace(objective, goal_db=goal, is_enough=True)
        # The last measurement corrects the estimates.
        guesses = [_guess(each, known, measured) for each in ranked]
        guess = max(guesses, key=objective.worth)
        known = ranked[guesses.index(guess)]
        if known.raised in tried:
            break
        tried.add(known.raised)
        option = _with_precisions(
            rounded, dict.fromkeys(_with_guided(at, known.raised), wide) | on_cpu
        )
        yield Proposal(_NAME, [option], Scope.TUNING, objective)
        (measured,) = at.evaluator.scores([option], Scope.TUNING, objective)
        if not objective.is_enough and abs(measured.quality - guess.quality) < _SURPRISE_DB:
            break
    _note(at, wide, start, objective)


def _objective(at: Position) -> Objective | None:
    """None unless the precision may be mixed."""
    module, options = at.module, at.module.options
    is_dynamic = module.kernels.precision == "dynamic"
    if options.mixed_precision_db is not None and (module.kernels.quantized or is_dynamic):
        return replace(at.objective, goal_db=options.mixed_precision_db, is_enough=True)
    if is_dynamic and options.weight_bits == 8:
        return replace(at.objective, goal_db=USABLE_DB, is_enough=True)
    if options.precision != "mixed":
        return None
    lost = _LOST_OVER_TIME_DB * any(entry.has_state for entry in module.entries)
    return replace(at.objective, goal_db=USABLE_DB, discount_db=lost)


def _is_met(at: Position, objective: Objective) -> bool:
    score, wanted = at.score(Scope.TUNING, objective), at.module.options.min_metric
    return objective.shortfall_db(score) <= 0 and (wanted is None or (score.metric or 0) >= wanted)


def _with_precisions(choices: Choices, precisions: Mapping[int, str]) -> Choices:
    return replace(choices, form=replace(choices.form, precisions=frozenset(precisions.items())))


def _with_guided(at: Position, raised: Collection[int]) -> set[int]:
    """The ops of a guide stand for those that have the same weights in the written signatures."""
    ops = at.builds.rewritten(at.best.form)[0].ops()
    positions, found = {op: position for position, op in enumerate(ops)}, set(raised)
    for uses in uses_by_parameter(ops) if at.module.written != at.module.entries else ():
        if not found.isdisjoint(own := [positions[op] for op in uses]):
            found.update(own)
    return found


def _free_origins(at: Position) -> set[int]:
    """The ops before lowering whose precision nobody has chosen."""
    # A target may pad or reorder with a convolution, which rounds like any other.
    return {
        position
        for position, op in enumerate(at.builds.rewritten(at.best.form)[0].ops())
        if op.scheme is None and op.op != "pin" and op.dtype == FLOAT
        if op.op in ("concat", "reflect", "take") or not is_move(op)
    }


def _on_cpu(at: Position) -> list[int]:
    """The ops that leave the accelerator anyway, and so may be float. Tables stay small."""
    if not at.module.kernels.quantized:
        return []
    built, free = at.builds.calibrated(at.best.form, Scope.TUNING), _free_origins(at)
    refused: dict[int, bool] = {}
    for op, dtype in built.planner.types.items():
        if op.origin is not None and op.origin in free and not is_move(op):
            is_refused = op.op != "gather" and not built.form.kernels.runs_in(op, dtype)
            refused[op.origin] = refused.get(op.origin, True) and is_refused
    return [origin for origin, is_refused in refused.items() if is_refused]


def _ranked(at: Position, wide: str) -> list[Plan]:
    """From raising nothing to raising everything."""
    module, form = at.module, at.builds.calibrated(at.best.form, Scope.TUNING).form
    recipe, target = at.builds.recipe(at.best, Scope.TUNING), module.options.target
    noise, types = at.builds.noise(at.best.form, recipe), recipe.types
    free = _free_origins(at) - dict(at.best.form.precisions).keys()
    unrounded = sum(noise.weights.values())
    if at.effort != "fast":
        noise.weights |= {op: share * _LEFT_BY_FITTING for op, share in noise.weights.items()}
    stays = {op for op in types if op.op == "pin" or not form.kernels.runs_in(op, wide)}

    def side_of(op: Tensor) -> Side:
        if op.op in ("input", "output"):
            ports = module.inputs if op.op == "input" else module.outputs
            return "narrow" if ports[op.attrs["name"]].dtype in ("int8", "uint8") else "wide"
        if op not in recipe.formats and (types[op] not in QUANTIZED or types[op] == wide):
            return "wide"
        # An activation without a wide kernel has a form of several ops that have one.
        can_rise = op not in stays or (op.op != "pin" and is_elementwise(op))
        return op.origin if op.origin is not None and op.origin in free and can_rise else "narrow"

    def cost_of(op: Tensor, is_raised: bool) -> float:
        if not is_raised:
            return target.cost(op, "int8" if op in recipe.formats else types[op])
        return target.cost(op, wide) * (_OPS_FOR_AN_ACTIVATION if op in stays else 1)

    found = plans(
        form.program, noise, side_of, cost_of, lambda x: cast_cost(x, target), wide == FLOAT
    )
    # What is measured first has weights that are not fitted yet.
    first = replace(found[0], noise=found[0].noise + unrounded - sum(noise.weights.values()))
    # The last resort, for noise that the estimate has missed.
    everything = Plan(frozenset(free), found[-1].noise * 0.9, found[-1].time * 1.05)
    return [first, *found[1:], everything]


def _guess(plan: Plan, known: Plan, measured: Score) -> Score:
    gain = gain_db(plan, known)
    return replace(
        measured,
        quality=measured.quality + gain,
        worst_db=measured.worst_db + gain,
        cost=measured.cost * plan.time / known.time,
    )


def _note(at: Position, wide: str, start: Score, objective: Objective) -> None:
    form, end = at.best.form, at.score(Scope.TUNING, objective)
    raised = {origin for origin, precision in form.precisions if precision == wide}
    ops = at.builds.calibrated(form, Scope.TUNING).form.program.ops()
    count = sum(op.origin in raised for op in ops)
    gain, ratio = end.worst_db - start.worst_db, end.cost / start.cost
    price = f", which gains {gain:.1f} dB and takes about {ratio:.2f} times as long"
    at.notes.append(f"{wide} is used in {count} of {counted(len(ops), 'op')}{price * bool(count)}.")
