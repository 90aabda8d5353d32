"""Trying the rewrites that keep the float result. Each stays only if held-out samples gain."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from npubridge import fusions
from npubridge.balance import HEADS, STEPS, balanced
from npubridge.balance.blocks import split_queries
from npubridge.balance.observe import observe
from npubridge.balance.structure import Attention, attentions
from npubridge.ir.ops import SPECS
from npubridge.ir.program import Program
from npubridge.ir.rewrite import Journal, rewrite
from npubridge.ir.tensor import Scheme
from npubridge.lowering.activations import gelu_as_cubic
from npubridge.options import Options
from npubridge.pipeline.candidates import Candidate, Typing
from npubridge.pipeline.compression import with_formats
from npubridge.pipeline.prepare import Prepared, laid_out, lowered
from npubridge.quantize.calibrate import Sample
from npubridge.quantize.recipe import Step
from npubridge.quantize.store import Store
from npubridge.targets.kernels import Kernels

# Above this, no rewrite is worth the time that it adds.
_GOOD_DB = {"int8": 25.0, "uint8": 25.0, "int16": 35.0}
_MIN_GAIN_DB = 0.3
_PRICE_OF_SPEED_DB = 1.0
_LONG_ATTENTION = 128  # tokens
_TRIAL_WORK = 2e11  # multiply-accumulates, for the samples of one trial


def can_rebalance(model: Prepared) -> bool:
    """Whether there are norms, attention or GELU, and no scales from the source to keep."""
    ops = model.whole.ops()
    has_work = any(op.op in ("normalize", "gelu") for op in ops) or attentions(model.whole)
    return bool(has_work) and all(op.op != "pin" or op.inputs[0].op == "input" for op in ops)


def rebalanced(
    plain: Candidate, snr_db: float, options: Options, store: Store, effort: str
) -> tuple[Candidate, list[Step]]:
    """All rewrites are made, and then each is left out in turn, since few help on their own."""
    model, checks = plain.model, plain.calibration.checks
    enough = max(_GOOD_DB.get(model.kernels.default, 0.0), options.mixed_precision_db or 0.0)
    if snr_db >= enough or not can_rebalance(model):
        return plain, []
    options.progress("Observing norms and attention")
    few = _trial_count(model.whole)
    seen = observe(model.whole, store.some(2 * few), model.kernels)
    per_channel = plain.settings.strength is not None

    def made(names: Collection[str]) -> tuple[Prepared, list[str]]:
        program, done = balanced(model.whole, seen, names)
        rewrite(program, fusions.fusions(), Journal())
        rewritten = lowered(model, laid_out(program, Journal()), options)
        return replace(rewritten, is_rebalanced=True), done

    def score(trial: Prepared) -> float:
        # Ranges from a few other samples would clip, and hide what the rewrites change.
        candidate = Candidate.of(trial, options, store.some(0, few), per_channel)
        candidate.settings = replace(plain.settings, clip_penalty=None)
        return candidate.snr_db(candidate.calibration.checks, candidate.recipe())

    best, names = made(STEPS)
    if not names:
        return plain, []
    steps = []
    if effort != "fast":
        best_db = score(best)
        for name in list(names):
            options.progress(f"Trying {name}")
            without = made([other for other in names if other != name])[0]
            gain = best_db - score(without)
            steps.append(Step(name, round(gain, 2), gain >= _MIN_GAIN_DB))
            if gain < _MIN_GAIN_DB:
                best, best_db = without, best_db - gain
                names.remove(name)
    if not names:
        return plain, steps
    options.progress("Calibrating the rewritten model")
    better = Candidate.of(best, options, store, effort != "fast")
    if effort != "fast":
        return better, steps
    gain = better.snr_db(checks) - plain.snr_db(checks)
    kept = gain >= _MIN_GAIN_DB
    return better if kept else plain, [Step(", ".join(names), round(gain, 2), kept)]


def with_cheap_gelu(
    close: Candidate, checks: Sequence[Sample], options: Options, store: Store
) -> tuple[Candidate, list[Step]]:
    """Where the target lacks GELU, the form with fewer ops is used if it costs nothing."""
    if gelu_as_cubic not in close.model.rewrites.counts:
        return close, []
    options.progress("Trying a cheaper GELU")
    program = close.model.whole.copy()[0]
    for op in program.ops():
        if op.op == "gelu":
            op.attrs = {**op.attrs, "rough": True}
    cheap = Candidate.of(lowered(close.model, program, options), options, store, per_channel=True)
    cheap.settings = close.settings
    gain = close.snr_db(checks) - cheap.snr_db(checks)
    step = Step("GELU with a cubic", round(gain, 2), gain >= _MIN_GAIN_DB)
    return close if step.kept else cheap, [step]


def with_integer_scores(
    plain: Candidate, options: Options, store: Store
) -> tuple[Candidate, list[Step]]:
    """In a dynamic file, long attention multiplies queries and keys in int8, if that costs little.

    XNNPACK cannot quantize that product at run time, and it is the slowest op left in float.
    """
    model, checks = plain.model, plain.calibration.checks
    if not any(_is_long(each) for each in attentions(model.whole)):
        return plain, []
    options.progress("Trying attention scores in int8")
    seen = observe(model.whole, store.some(2 * _trial_count(model.whole)), model.kernels)
    program, _ = balanced(model.whole, seen, [HEADS])
    for each in filter(_is_long, attentions(program)):
        assert each.scores is not None
        each.scores.scheme = Scheme("int8")
    rewrite(program, fusions.fusions(), Journal())
    split_queries(program)
    kernels = Kernels(options.target, options.precision, ["int8"])
    model = lowered(replace(model, kernels=kernels), laid_out(program, Journal()), options)
    faster = Candidate.of(model, options, store, per_channel=False)

    def score(each: Candidate) -> float:
        recipe = with_formats(
            Typing(each.model, replace(options, weight_bits=8)), each.recipe(), ()
        )
        return each.snr_db(checks, each.without_held_out(recipe))

    gain = score(faster) - score(plain)
    step = Step("attention scores in int8, for speed", round(gain, 2), gain > -_PRICE_OF_SPEED_DB)
    return faster if step.kept else plain, [step]


def _is_long(attention: Attention) -> bool:
    scores = attention.scores
    return (
        scores is not None and scores.scheme is None and min(scores.shape[-2:]) >= _LONG_ATTENTION
    )


def _trial_count(program: Program) -> int:
    work = sum(SPECS[op.op].macs(op) + 32 * op.size for op in program.ops())
    return int(min(32, max(6, _TRIAL_WORK / work)))
