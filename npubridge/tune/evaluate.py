"""Scoring choices on real kernels, on few samples first and on more only for close calls."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from npubridge.errors import ConversionError
from npubridge.execute.runner import Values, run
from npubridge.execute.samples import Role, Sample, picked
from npubridge.interface.module import Module
from npubridge.ir.interpret import affordable
from npubridge.ir.tensor import UNBOUNDED, Array, Tensor
from npubridge.quantize.calibrate import probes
from npubridge.quantize.figure import Meter, agreement_db, standard_error
from npubridge.quantize.graph import QuantizedGraph
from npubridge.quantize.ranges import useful_ranges
from npubridge.tune.build import Builds
from npubridge.tune.choices import Choices, FormChoices, Scope
from npubridge.tune.score import Objective, Score, cost

_FIRST_WORK = 2e10  # multiply-accumulates, for the samples that every candidate runs
_FIRST_SAMPLES = 6  # at least; fewer say nothing of their own spread
_CLEAR = 2.0  # standard errors between two candidates
_METER_SAMPLES = 8


@dataclass
class _Results:
    """Of one candidate, for each sample that it has run."""

    meters: list[Meter]  # the outputs', and then the other probes'
    outputs: int
    cost: float
    energies: dict[Sample, list[Array | None]] = field(default_factory=dict)
    metrics: dict[Sample, float] = field(default_factory=dict)

    def score(self, samples: Sequence[Sample]) -> Score:
        ratios = self.ratios(samples)
        worst = min(ratios[: self.outputs])
        own = [self.energies[sample][ratios.index(worst)] for sample in samples]
        stacked = np.array([each for each in own if each is not None])
        error = standard_error(self.meters[ratios.index(worst)].snr_db, stacked)
        metric = statistics.fmean(self.metrics[s] for s in samples) if self.metrics else None
        return Score(self.quality(samples), worst, self.cost, metric, error)

    def ratios(self, samples: Sequence[Sample]) -> list[float]:
        columns = zip(self.meters, *(self.energies[sample] for sample in samples), strict=True)
        known = ((meter, [each for each in own if each is not None]) for meter, *own in columns)
        return [meter.snr_db(np.sum(own, axis=0)) if own else math.inf for meter, own in known]

    def quality(self, samples: Sequence[Sample]) -> float:
        ratios = self.ratios(samples)
        # Sure answers look exact however noisy their logits are, until an unsure one comes.
        return (min(ratios) + statistics.fmean(filter(math.isfinite, ratios))) / 2


class Evaluator:
    def __init__(self, builds: Builds, kept: Sequence[Sample]) -> None:
        self._builds = builds
        self._samples = picked(kept, len(kept), Role.VALIDATION)
        self._results: dict[tuple[Choices, Scope], _Results] = {}
        # The float outputs of the first form that ran each sample. Later forms may approximate.
        self._wanted: dict[Sample, dict[str, Array]] = {}

    def scores(
        self,
        candidates: Sequence[Choices],
        scope: Scope,
        objective: Objective,
        *,
        favours_last: bool = False,
    ) -> list[Score]:
        """All on the same samples, and on enough of them to tell the best from the second.

        A favoured candidate wins a tie, so any lead is enough for it.
        """
        module = self._builds.module
        samples = self._builds.few if scope is Scope.FEW else self._samples
        count = affordable(module.program.ops(), _FIRST_WORK, _FIRST_SAMPLES, len(samples))
        first = picked(samples, count, *Role)
        if scope is Scope.FEW or module.options.metric or objective.goal_db is not None:
            first = samples
        results = [self._measured(each, scope, first) for each in candidates]
        if len(first) < len(samples) and _is_close(results, first, objective, favours_last):
            first, results = samples, [self._measured(each, scope, samples) for each in candidates]
        return [each.score(first) for each in results]

    def error_db(self, first: Choices, second: Choices, scope: Scope) -> float:
        """The standard error of the difference in quality, once both have been scored."""
        one, other = (self._results[each, scope] for each in (first, second))
        return _error_between(one, other, [s for s in one.energies if s in other.energies])

    def float_agreement_db(self, form: FormChoices) -> float:
        """Between a form and the model before any rewrite."""
        plain, other = (self._float_outputs(each, Scope.FEW) for each in (FormChoices(), form))
        ratios = (
            min(
                (agreement_db(plain[s][k], x) for k, x in own.items() if x.dtype.kind == "f"),
                default=math.inf,
            )
            for s, own in other.items()
        )
        # In one sample, a tie may fall the other way.
        return statistics.median(ratios)

    def _float_outputs(self, form: FormChoices, scope: Scope) -> dict[Sample, dict[str, Array]]:
        if (
            form == FormChoices()
            and scope is Scope.FEW
            and set(self._builds.few) <= set(self._wanted)
        ):
            return self._wanted
        built = self._builds.calibrated(form, scope)
        outputs = built.form.program.outputs.items()
        return {
            sample: {name: values[x] for name, x in outputs if x in values}
            for sample, values in built.calibration.expected.items()
        }

    def _measured(self, choices: Choices, scope: Scope, samples: Sequence[Sample]) -> _Results:
        known = self._results.get((choices, scope))
        missing = [sample for sample in samples if not known or sample not in known.energies]
        if known and not missing:
            return known
        built, recipe = (
            self._builds.calibrated(choices.form, scope),
            self._builds.recipe(choices, scope),
        )
        module, program = self._builds.module, built.form.program
        self._wanted = self._float_outputs(choices.form, scope) | self._wanted
        tensors, outputs = probes(program), program.outputs

        def wanted(sample: Sample) -> Values:
            first = {outputs[name]: value for name, value in self._wanted[sample].items()}
            return built.calibration.expected[sample] | first

        if not known:
            some = [wanted(sample) for sample in picked(samples, _METER_SAMPLES, *Role)]
            meters = [Meter(x, [each[x] for each in some if x in each]) for x in tensors]
            price = cost(program, recipe, built.form.kernels)
            known = self._results[choices, scope] = _Results(
                meters, len({*outputs.values()}), price
            )
        inner = tensors[known.outputs :]
        useful = useful_ranges(program, recipe.types, built.calibration.seen) if inner else {}
        typed = QuantizedGraph(program, recipe, simulate=True)
        reals, pending = [typed.real(x) for x in tensors], dict[int, Values]()
        for index, values in run(typed.inputs, reals, missing):
            sample, own = missing[index], pending.pop(index, {})
            own |= {
                x: values[real] for x, real in zip(tensors, reals, strict=True) if real in values
            }
            if len(own) < len(floats := wanted(sample)):
                pending[index] = own
                continue
            known.energies[sample] = [
                meter.energies(*_restored(x, floats[x], own[x], recipe.factors, useful))
                if x in own
                else None
                for meter, x in zip(known.meters, tensors, strict=True)
            ]
            if module.options.metric:
                got = {name: own[x] for name, x in outputs.items() if x in own}
                known.metrics[sample] = metric_of(module, got, self._wanted[sample])
        return known


def _restored(
    x: Tensor,
    wanted: Array,
    got: Array,
    factors: Mapping[Tensor, Array],
    useful: Mapping[Tensor, tuple[float, float]],
) -> tuple[Array, Array]:
    """A probe's real values, as far as its readers can tell them apart."""
    got, limits = got / factors[x] if x in factors else got, useful.get(x, UNBOUNDED)
    return (wanted, got) if limits == UNBOUNDED else (wanted.clip(*limits), got.clip(*limits))


def _error_between(first: _Results, second: _Results, samples: Sequence[Sample]) -> float:
    without = [[other for other in samples if other is not sample] for sample in samples]
    gains = [first.quality(rest) - second.quality(rest) for rest in without if rest]
    return float(np.std(gains or [0])) * math.sqrt(len(samples) - 1)


def _is_close(
    results: Sequence[_Results], samples: Sequence[Sample], objective: Objective, favours_last: bool
) -> bool:
    ranked = sorted(results, key=lambda each: objective.worth(each.score(samples)))[-2:]
    if len(ranked) < 2 or (favours_last and ranked[1] is results[-1]):
        return False
    second, best = (each.score(samples) for each in ranked)
    error = _error_between(ranked[0], ranked[1], samples)
    return objective.worth(best, _CLEAR * error) < objective.worth(second)


def metric_of(module: Module, got: Mapping[str, Array], wanted: Mapping[str, Array]) -> float:
    """The user's score for one sample. It gets the outputs as `Result.run` gives them."""
    assert module.options.metric is not None
    ports = module.outputs
    sides = [
        {ports[name].name: np.array(ports[name].from_file(value)) for name, value in side.items()}
        for side in (got, wanted)
    ]
    try:
        score = float(module.options.metric(*sides))
    except Exception as error:  # It is the user's code.
        raise ConversionError(
            f"`metric` failed with {error!r}. It gets two dicts with the keys {[*sides[0]]}: the "
            "file's outputs for one sample, and the float model's. It must return one number."
        ) from error
    if not math.isfinite(score):
        raise ConversionError(f"`metric` returned {score}. It must return a finite number.")
    return score
