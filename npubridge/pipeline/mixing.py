"""Mixed precision: one sensitivity pass ranks the plans, and a few are confirmed on real files."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from npubridge.errors import ConversionError
from npubridge.ir.ops import is_elementwise, is_move
from npubridge.ir.tensor import QUANTIZED, Scheme, Tensor
from npubridge.options import Options
from npubridge.pipeline.candidates import Candidate
from npubridge.pipeline.prepare import lowered
from npubridge.quantize.recipe import Recipe, Step
from npubridge.quantize.sensitivity import sensitivity
from npubridge.quantize.store import Store
from npubridge.quantize.widths import Plan, Side, gain_db, plans
from npubridge.report.text import counted
from npubridge.targets.kernels import FLOAT

Fit = Callable[[Candidate], tuple[Recipe, list[Step]]]
_ENOUGH_DB = 35.0  # without a budget, no time is spent to pass this
_DB_FOR_DOUBLE_TIME = 15.0  # what a plan must gain, without a budget
_MARGIN_DB = 0.5
_MAX_CONFIRMED = 5
_FITTING_GAIN_DB = 3.0  # assumed until a plan has been measured
_WORTHWHILE = 0.95
_POOR_DB = 20.0  # below this, each dB counts twice
_LOST_OVER_TIME_DB = 10.0  # where a state carries the error from frame to frame
_LEFT_BY_FITTING = 0.1  # of the weights' noise


@dataclass(frozen=True)
class Outcome:
    candidate: Candidate
    recipe: Recipe
    steps: list[Step]
    snr_db: float


def mixed(plain: Candidate, options: Options, store: Store, fit: Fit, notes: list[str]) -> Outcome:
    model, budget, checks = plain.model, options.mixed_precision_db, plain.calibration.checks
    kernels, wide = model.kernels, model.kernels.wider
    if wide is None and budget is not None and options.precision != "mixed":
        raise ConversionError(
            f"{kernels.target.name} runs nothing wider than {kernels.default}, so it cannot mix "
            "precisions. Send the worst layers to the CPU with `keep_float` instead."
        )
    # Each op gets a scheme of its own, by which the ops that it is lowered to are known.
    tagged = model.whole.copy()[0]
    owners = {Scheme(kernels.default): op for op in tagged.ops() if _is_free(op)}
    for scheme, op in owners.items():
        op.scheme = scheme

    def candidate(precisions: Mapping[Scheme, str]) -> Candidate:
        program, copies = tagged.copy()
        for scheme, op in owners.items() if precisions else ():
            copies[op].scheme = Scheme(precisions[scheme]) if scheme in precisions else None
        per_channel = plain.settings.strength is not None
        made = Candidate.of(lowered(model, program, options), options, store, per_channel)
        made.settings = plain.settings
        return made

    def confirmed(each: Candidate) -> Outcome:
        recipe, steps = fit(each)
        return Outcome(
            each, recipe, steps, each.snr_db(checks, each.without_held_out(recipe), cautious=True)
        )

    narrow = candidate({})
    on_cpu = dict.fromkeys(_on_cpu(narrow, owners), FLOAT)
    if wide is None:
        if not on_cpu:
            notes.append(
                f"{kernels.target.name} runs nothing wider than {kernels.default}, and no op is on "
                "the CPU."
            )
        return confirmed(candidate(on_cpu) if on_cpu else narrow)
    options.progress("Measuring each op's share of the error")
    ranked = _ranked(narrow, owners, on_cpu, wide, options.effort)

    def outcome(raised: frozenset[Scheme]) -> Outcome:
        options.progress(f"Trying {counted(len(raised), 'op')} in {wide}")
        precisions = dict.fromkeys(raised, wide) | on_cpu
        return confirmed(candidate(precisions) if precisions else narrow)

    plain_db = narrow.snr_db(checks, cautious=True)
    if budget is None:
        lost = _LOST_OVER_TIME_DB * any(port.state for port in model.inputs.values())
        plan = max(ranked, key=lambda each: _worth(each, ranked[0], plain_db - lost))
        raised, best = plan.raised, outcome(plan.raised)
        if raised and best.snr_db < plain_db + _MARGIN_DB:
            raised, best = frozenset(), outcome(frozenset())
    else:
        everything = Plan(frozenset(owners), 1e-15, float("inf"))
        # A plan that saves next to no time over raising everything is only less exact.
        ranked = [
            each for each in ranked if not each.raised or each.time < _WORTHWHILE * ranked[-1].time
        ]
        raised, best = _within_budget([*ranked, everything], plain_db, budget, outcome)
    types = best.recipe.types
    count = sum(dtype == wide for op, dtype in types.items() if op.dtype == FLOAT)
    notes.append(f"{wide} is used in {count} of {counted(len(types), 'op')}.")
    step = Step("mixed precision", round(best.snr_db - plain_db, 2), bool(raised or on_cpu))
    return replace(best, steps=[*best.steps, step])


def _is_free(op: Tensor) -> bool:
    # A target may pad or reorder with a convolution, which rounds like any other.
    computes = op.op in ("concat", "reflect", "take") or not is_move(op)
    return op.scheme is None and op.op != "pin" and computes and op.dtype == FLOAT


def _on_cpu(narrow: Candidate, owners: Collection[Scheme]) -> list[Scheme]:
    """The ops that leave the accelerator anyway, and so may be float. Tables stay small."""
    kernels, refused = narrow.model.kernels, dict[Scheme, bool]()
    for op in narrow.model.program.ops():
        if op.scheme in owners and op.scheme and not is_move(op):
            is_refused = op.op != "gather" and not kernels.runs_in(op, narrow.planner.types[op])
            refused[op.scheme] = refused.get(op.scheme, True) and is_refused
    return [scheme for scheme, is_refused in refused.items() if is_refused]


def _ranked(
    narrow: Candidate,
    owners: Collection[Scheme],
    on_cpu: Collection[Scheme],
    wide: str,
    effort: str,
) -> list[Plan]:
    model, types = narrow.model, narrow.planner.types
    program, kernels = model.program, model.kernels
    noise = sensitivity(program, narrow.recipe(), [each.feed for each in narrow.calibration.checks])
    if effort != "fast":
        noise.weights |= {op: share * _LEFT_BY_FITTING for op, share in noise.weights.items()}
    stays = {op for op in program.ops() if op.op == "pin" or not kernels.runs_in(op, wide)}
    # An activation without a wide kernel has a form of several ops that have one.
    costly = {op for op in stays if op.op != "pin" and is_elementwise(op)}

    def side_of(op: Tensor) -> Side:
        if op.op in ("input", "output"):
            ports = model.inputs if op.op == "input" else model.outputs
            return ports[op.attrs["name"]].dtype not in ("int8", "uint8")
        if op.scheme in on_cpu or types[op] not in QUANTIZED or types[op] == wide:
            return True
        return op.scheme in owners and (op not in stays or op in costly) and (op.scheme or False)

    return plans(program, noise, side_of, wide, costly)


def _worth(plan: Plan, narrow: Plan, narrow_db: float) -> float:
    snr_db = narrow_db + gain_db(plan, narrow)
    return min(snr_db, _ENOUGH_DB) + min(snr_db, _POOR_DB) - _DB_FOR_DOUBLE_TIME * plan.time


def _within_budget(
    ranked: Sequence[Plan],
    narrow_db: float,
    budget: float,
    outcome: Callable[[frozenset[Scheme]], Outcome],
) -> tuple[frozenset[Scheme], Outcome]:
    """The cheapest plan that meets the budget, or else the most exact one that was tried."""
    tried: dict[int, Outcome] = {}
    low, high = 0, len(ranked) - 2  # the plans that are still open; the last raises everything
    known, known_db = ranked[0], narrow_db
    while low <= high and len(tried) < _MAX_CONFIRMED:
        # The last measurement corrects the estimates.
        extra = 0.0 if tried else _FITTING_GAIN_DB
        enough = (
            i
            for i in range(low, high + 1)
            if known_db + extra + gain_db(ranked[i], known) >= budget
        )
        index = next(enough, None if any(t.snr_db >= budget for t in tried.values()) else high)
        if index is None:
            break
        tried[index] = outcome(ranked[index].raised)
        known, known_db = ranked[index], tried[index].snr_db
        low, high = (low, index - 1) if known_db >= budget else (index + 1, high)
    if met := [index for index, each in tried.items() if each.snr_db >= budget]:
        return ranked[min(met)].raised, tried[min(met)]
    if (last := len(ranked) - 1) not in tried:
        tried[last] = outcome(ranked[last].raised)
    index = max(tried, key=lambda index: tried[index].snr_db)
    return ranked[index].raised, tried[index]
