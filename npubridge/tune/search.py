"""The one loop: each move proposes, the score decides, and the report gets a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from npubridge import progress
from npubridge.execute.samples import Role, Sample, by_signature, picked
from npubridge.interface.module import Module
from npubridge.ir.tensor import Array
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.statistics import Statistics
from npubridge.report.data import Step
from npubridge.tune.build import Builds
from npubridge.tune.choices import Scope
from npubridge.tune.evaluate import Evaluator
from npubridge.tune.forms import Form
from npubridge.tune.moves import EFFORTS
from npubridge.tune.proposal import Position, Proposal
from npubridge.tune.score import Objective, Score

_MIN_SAMPLES = 8  # for more than a fast search
# By effort: the samples that score and that test, and those that weights are fitted to.
_COUNTS = {"fast": (12, 0), "balanced": (25, 33), "best": (75, 100)}
_KEPT_BYTES = 2**22  # of the outputs of each sample that is kept
_FRAMES_FOR_A_SAMPLE = 16  # neighbouring frames of a stream say little that is new
_START, _END = 0.1, 0.88  # of the search, as shares of a conversion's time


@dataclass
class Outcome:
    """All that makes the file, and what was found out on the way."""

    form: Form
    recipe: Recipe
    # The same but for ranges that the test samples had no part in.
    test_recipe: Recipe | None = None
    seen: Statistics | None = None
    # The float form's outputs for the samples that test the file.
    tests: Mapping[Sample, Mapping[str, Array]] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def search(module: Module, samples: Sequence[Sample]) -> Outcome:
    at, tests = _start(module, samples)
    steps: dict[str, Step] = {}
    moves, done = EFFORTS[at.effort], 0.0
    unit = (_END - _START) / sum(share for _, share in moves)
    progress.stage("Calibrating")
    for move, share in moves:
        progress.span(_START + done * unit, _START + (done := done + share) * unit)
        for proposal in move(at):
            if proposal.is_needed:
                at.best = proposal.options[0]
                if proposal.name in steps:
                    steps[proposal.name] = replace(steps[proposal.name], kept=True)
                continue
            progress.stage(f"Trying {proposal.name}")
            candidates, objective = [at.best, *proposal.options], proposal.objective or at.objective
            scores = at.evaluator.scores(
                candidates, proposal.scope, objective, favours_last=proposal.is_favoured
            )
            ranks = [objective.rank(score) for score in scores]
            best = ranks.index(max(ranks[1:]), 1)
            # Chance must not overrule what theory favours, nor bring in what it does not.
            error = at.evaluator.error_db(at.best, candidates[best], proposal.scope)
            if proposal.is_favoured:
                is_taken = ranks[best] > objective.rank(scores[0], error * (not proposal.undoes))
            else:
                is_taken = objective.rank(scores[best], error * (not proposal.objective)) > ranks[0]
            step = _step(proposal, scores[0], scores[best], is_taken)
            steps[step.name] = _joined(steps.get(step.name), step)
            at.best = candidates[best] if is_taken else at.best
            at.builds.keep_only(at.best)
    return _outcome(at, tests, list(steps.values()))


def _start(module: Module, samples: Sequence[Sample]) -> tuple[Position, list[Sample]]:
    """The position before any move, and the samples that will test the file."""
    options, groups = module.options, by_signature(samples).values()
    counts = [(len(own), e.batch_size) for own, e in zip(groups, module.entries, strict=True)]
    is_scant = any(count < 2 or count * batch < _MIN_SAMPLES for count, batch in counts)
    effort = "fast" if is_scant else options.effort
    most, fitting = _COUNTS[effort]
    size = 4 * sum(x.size for x in module.program.outputs.values())
    count = min(most, max(4, most * _KEPT_BYTES // size))
    is_stream = any(entry.has_state for entry in module.entries)
    tests = picked(
        module.without_guide(samples),
        count
        * (_FRAMES_FOR_A_SAMPLE if is_stream and size < _KEPT_BYTES // _FRAMES_FOR_A_SAMPLE else 1),
        Role.TEST,
    )
    kept = list(dict.fromkeys([*picked(module.guiding(samples), count, Role.VALIDATION), *tests]))
    builds, objective = Builds(module, samples, kept, fitting), Objective()
    if options.min_metric is not None:
        objective = replace(objective, enough_metric=options.min_metric)
    return Position(module, builds, Evaluator(builds, kept), objective, effort), tests


def _step(proposal: Proposal, old: Score, new: Score, is_taken: bool) -> Step:
    without, having = (new, old) if proposal.undoes else (old, new)
    gain, ratio = having.quality - without.quality, having.cost / without.cost
    return Step(proposal.name, round(gain, 2), is_taken != proposal.undoes, round(ratio, 3))


def _joined(old: Step | None, new: Step) -> Step:
    """A move may propose the same step again, starting from what was kept of it."""
    if not old or not old.kept:
        return new
    if not new.kept:
        return old
    ratio = (old.time_ratio or 1) * (new.time_ratio or 1)
    return Step(old.name, round(old.gain_db + new.gain_db, 2), True, round(ratio, 3))


def _outcome(at: Position, tests: Sequence[Sample], steps: list[Step]) -> Outcome:
    built = at.builds.calibrated(at.best.form, Scope.ALL)
    test_recipe, recipe = (at.builds.recipe(at.best, scope) for scope in (Scope.TUNING, Scope.ALL))
    outputs, expected = built.form.program.outputs.items(), built.calibration.expected
    results = {s: {name: expected[s][x] for name, x in outputs if x in expected[s]} for s in tests}
    notes, seen = [*at.notes, *built.typing.notes], built.calibration.seen
    return Outcome(
        built.form, recipe, test_recipe, seen, results, steps, notes, built.typing.warnings
    )
