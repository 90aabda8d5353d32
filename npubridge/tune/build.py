"""What some choices give: a form, its statistics and a recipe. Each is made once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from npubridge import progress
from npubridge.balance import Balancer
from npubridge.balance.neurons import even_neurons
from npubridge.balance.observe import Moments, Observations, observe
from npubridge.execute.cache import Cache
from npubridge.execute.samples import Role, Sample, picked
from npubridge.interface.module import Module
from npubridge.ir.interpret import affordable
from npubridge.ir.program import Program
from npubridge.ir.tensor import QUANTIZED, Tensor
from npubridge.quantize import ranges
from npubridge.quantize.calibrate import Calibration, calibrate
from npubridge.quantize.channels import channel_classes
from npubridge.quantize.clipping import ClippingCosts, clipping_costs, cuts
from npubridge.quantize.equalize import Equalization, channel_ranges, equalized
from npubridge.quantize.figure import level
from npubridge.quantize.gates import gate_factors
from npubridge.quantize.graph import is_gate
from npubridge.quantize.guards import limit_roots
from npubridge.quantize.layerwise import compensated_weights
from npubridge.quantize.planner import UNEQUALIZED, Planner
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.sensitivity import Importance, Noise, importance, sensitivity
from npubridge.quantize.statistics import Extremes, Statistics
from npubridge.tune.choices import Choices, FormChoices, Scope
from npubridge.tune.compression import with_dynamic_ops, with_four_bits
from npubridge.tune.forms import Form, lowered, rewritten
from npubridge.tune.types import TypeAssignment

Made = TypeVar("Made")
_LAST_ROLES = {Scope.FIT: Role.FIT, Scope.TUNING: Role.VALIDATION}
# Budgets, in multiply-accumulates, for the samples of one trial and of the backward passes.
_TRIAL_WORK, _IMPORTANCE_WORK, _SENSITIVITY_WORK = 5e10, 6e9, 6e10
_CLIPPING_WORK = 4e10
_EVENING_SAMPLES = 12
_AMPLE_SAMPLES = 64  # of which the ranges can spare the test samples, to save a second fit
# A third more samples widens a range this much only if they hold something of another kind.
_OUTGROWN = 1.5
_FITTING_WORK = 1.5e9  # for each sample that an effort asks for
_FITTING_BYTES = 2**22  # of the inputs of each sample that weights are fitted to


@dataclass(frozen=True)
class Calibrated:
    typing: TypeAssignment
    planner: Planner
    calibration: Calibration

    @property
    def form(self) -> Form:
        return self.typing.form

    @property
    def levels(self) -> dict[str, float]:
        """The usual energy of each output."""
        kept, found = self.calibration.expected.items(), {}
        for name, x in self.form.program.outputs.items():
            own = [
                level(values[x]) for s, values in kept if x in values and s.role is not Role.TEST
            ]
            found[name] = sum(own) / len(own) if own else 1.0
        return found


class Builds:
    """Each product is cached on the fields of the choices that it reads."""

    def __init__(
        self, module: Module, samples: Sequence[Sample], kept: Sequence[Sample], fitting: int
    ) -> None:
        """Results are kept for the `kept` samples, and weights are fitted to `fitting` others."""
        self.module, self.samples, self._kept, self._fitting = module, samples, kept, fitting
        count = affordable(module.program.ops(), _TRIAL_WORK, 4, 12)
        self.few = picked([s for s in kept if s.role is not Role.TEST], count, Role.VALIDATION)
        self._cache = Cache(module.options.cache_dir, samples)
        self._made: dict[tuple[str, Any, Hashable], Any] = {}

    def _once(self, kind: str, choices: object, rest: Hashable, make: Callable[[], Made]) -> Made:
        if (kind, choices, rest) not in self._made:
            self._made[kind, choices, rest] = make()
        made: Made = self._made[kind, choices, rest]
        return made

    def keep_only(self, choices: Choices) -> None:
        """Forms hold copies of the weights, so those that have lost must go."""
        wanted = choices, choices.form, _before_lowering(choices.form)
        for key in [key for key in self._made if key[1] not in wanted]:
            made = self._made.pop(key)
            if key[0] == "calibrated":
                made.form.program.dismantle()
            elif key[0] == "rewritten" and made[0] is not self.module.program:
                made[0].dismantle()

    @cached_property
    def balancer(self) -> Balancer:
        progress.stage("Observing norms and attention")
        some = picked(self.samples, 2 * len(self.few) // len(self.module.entries), Role.FIT)
        program, kernels = self.module.program, self.module.kernels
        key, make = (some, kernels.default in QUANTIZED), partial(observe, program, some, kernels)
        return Balancer(program, self._cache.get(program, key, (Observations, Moments), make))

    def rewritten(self, choices: FormChoices) -> tuple[Program, list[str]]:
        """The program before lowering, and those of the chosen rewrites that found any work."""
        choices = _before_lowering(choices)

        def make() -> tuple[Program, list[str]]:
            program, done = rewritten(self.module, choices, lambda: self.balancer)
            if choices.even_neurons:
                program = program.copy()[0]
                some = picked(self.module.guiding(self.samples), _EVENING_SAMPLES, Role.FIT)
                even_neurons(program, some)
            return program, done

        made = self._once("rewritten", choices, None, make)
        self._made["rewritten", replace(choices, rewrites=choices.rewrites & {*made[1]}), None] = (
            made
        )
        return made

    def calibrated(self, choices: FormChoices, scope: Scope) -> Calibrated:
        samples, kept = (self.few, self.few) if scope is Scope.FEW else (self.samples, self._kept)

        # A guide's ranges are never used, so it runs once, and where its results are needed.
        samples = self.module.without_guide(samples, but=[*kept, *picked(samples, 1, Role.FIT)])

        def make() -> Calibrated:
            form = lowered(self.module, self.rewritten(choices)[0], choices)
            return _calibrated(TypeAssignment(self.module, form), samples, kept, self._cache)

        return self._once("calibrated", choices, scope is Scope.FEW, make)

    def importance(self, choices: FormChoices, scope: Scope) -> Importance:
        built = self.calibrated(choices, scope)
        program = built.form.program
        feeds = picked(self.samples, affordable(program.ops(), _IMPORTANCE_WORK, 2, 20), Role.FIT)

        def make() -> Importance:
            measure = partial(importance, program, feeds, built.levels)
            return self._cache.get(program, (feeds, built.levels), (Importance,), measure)

        return self._once("importance", choices, scope is Scope.FEW, make)

    def _clipping_costs(self, choices: FormChoices) -> dict[Tensor, ClippingCosts]:
        built = self.calibrated(choices, Scope.FIT)
        program, seen = built.form.program, built.calibration.seen.up_to(Role.FIT)
        feeds = picked(self.samples, affordable(program.ops(), _CLIPPING_WORK, 2, 16), Role.FIT)

        def measure() -> dict[Tensor, ClippingCosts]:
            plain = self.recipe(Choices(choices), Scope.FIT)
            tensors = ranges.cuttable(program, seen, plain.types)
            ends = {x: plain.ranges[x] for x in tensors if x in plain.quants}
            return clipping_costs(program, ends, feeds, built.levels)

        key = feeds, built.levels, list(built.planner.types.values())
        make = partial(self._cache.get, program, key, (ClippingCosts,), measure)
        return self._once("clipping", choices, None, make)

    def noise(self, choices: FormChoices, recipe: Recipe) -> Noise:
        """Each rounding's share of the error."""
        built = self.calibrated(choices, Scope.TUNING)
        count = affordable(built.form.program.ops(), _SENSITIVITY_WORK, 2, 24)
        feeds = picked(self.module.guiding(self.samples), count, Role.FIT, Role.VALIDATION)
        return sensitivity(built.form.program, recipe, feeds, built.levels)

    def gates(self, choices: FormChoices, scope: Scope) -> list[Tensor]:
        """The activations that factors could pass. Each would become a depthwise op."""
        program = self.calibrated(choices, scope).form.program
        is_possible = "DEPTHWISE_CONV_2D" in self.module.options.target.ops
        return [op for op in program.ops() if is_possible and is_gate(op)]

    def equalization(self, choices: Choices, scope: Scope) -> Equalization:
        scope = Scope.TUNING if scope is Scope.ALL else scope
        built = self.calibrated(choices.form, scope)
        planner, seen = (
            built.planner,
            built.calibration.seen.up_to(_LAST_ROLES.get(scope, Role.TEST)),
        )
        program, types = planner.program, planner.types

        def make() -> Equalization:
            gates = {op for op in self.gates(choices.form, scope) if op.label in choices.gates}
            classes = channel_classes(program, types, seen, gates, planner.shared)
            if not classes and not self.gates(choices.form, scope):
                return UNEQUALIZED
            useful = ranges.useful_ranges(program, types, seen)
            found, weight = self.importance(choices.form, scope), choices.peak_weight or 1.0
            reaches = channel_ranges(program, types, seen, useful, weight, found.crowds)
            given = gate_factors(
                program, types, reaches, {op for uses in planner.shared for op in uses}
            )
            return equalized(program, types, classes, reaches, found, given)

        rest = scope, choices.peak_weight, choices.gates
        return self._once("equalization", choices.form, rest, make)

    def recipe(self, choices: Choices, scope: Scope) -> Recipe:
        def make() -> Recipe:
            built = self.calibrated(choices.form, scope)
            seen = built.calibration.seen.up_to(_LAST_ROLES.get(scope, Role.TEST))
            factors = self.equalization(choices, scope) if choices.peak_weight else UNEQUALIZED
            penalty = choices.clip_penalty
            ends = cuts(self._clipping_costs(choices.form), penalty) if penalty else {}
            recipe = built.planner.recipe(seen, factors, ends)
            if scope is Scope.ALL:
                return self._with_ranges_of(recipe, choices, built)
            recipe = with_dynamic_ops(built.form, recipe)
            if scope is Scope.TUNING and self.module.options.weight_bits < 8:
                recipe = self._with_four_bits(choices.form, recipe)
            return recipe if choices.rounding == "nearest" else self._fitted(choices, built, recipe)

        return self._once("recipe", choices, scope, make)

    def _with_ranges_of(self, wider: Recipe, choices: Choices, built: Calibrated) -> Recipe:
        """Refitted weights make up for the rounding on their grids, and do harm on any others."""
        tuned = self.recipe(choices, Scope.TUNING)
        joined = replace(tuned, ranges=wider.ranges, quants=wider.quants)
        if choices.rounding != "refitted" or not self.module.kernels.quantized:
            return joined
        growths = (wider.quants[x].scale / own.scale for x, own in tuned.quants.items())
        if len(self.samples) >= _AMPLE_SAMPLES and max(growths, default=1) < _OUTGROWN:
            return tuned
        return self._fitted(choices, built, replace(joined, weights={}))

    def _with_four_bits(self, choices: FormChoices, recipe: Recipe) -> Recipe:
        typing = self.calibrated(choices, Scope.TUNING).typing

        def make() -> Recipe:
            return with_four_bits(typing, recipe, lambda: self.noise(choices, recipe).weights)

        first = self._once("four bits", choices, None, make)
        return replace(recipe, formats=first.formats, halved=first.halved)

    def _fitted(self, choices: Choices, built: Calibrated, recipe: Recipe) -> Recipe:
        program = built.form.program
        samples = self.module.guiding(self.samples)
        names = {name for sample in samples for name in sample}
        size = 4 * sum(program.inputs[name].size for name in names)
        most = self._fitting * (3 if size < _FITTING_BYTES // 256 else 1)
        count = min(most, max(4, most * _FITTING_BYTES // size))
        if not recipe.formats:  # Otherwise the weights cause all of the error, and deserve more.
            count = affordable(program.ops(), most * _FITTING_WORK, min(count, 8), count)
        feeds = picked(samples, count, Role.FIT)
        thorough = bool(recipe.formats or (choices.form.rewrites and count == most))
        adapt = choices.rounding == "refitted"
        return replace(recipe, weights=compensated_weights(program, recipe, feeds, adapt, thorough))


def _before_lowering(choices: FormChoices) -> FormChoices:
    return replace(choices, rough_gelu=False, precisions=frozenset())


def _calibrated(
    typing: TypeAssignment, samples: Sequence[Sample], kept: Sequence[Sample], cache: Cache
) -> Calibrated:
    program, planner = typing.form.program, typing.planner()
    classes, make = (Calibration, Statistics, Extremes), partial(calibrate, program, samples, kept)
    found = cache.get(program, (samples, kept), classes, make)
    if limit_roots(program, planner.types, found.seen.up_to(Role.VALIDATION)):
        # The expected results stay those of the model without the limits.
        found = replace(found, seen=calibrate(program, samples, ()).seen)
    useful = ranges.useful_ranges(program, planner.types, found.seen)
    plain = ranges.observed_ranges(program, found.seen, useful)
    typing.respect_ranges(plain, useful, ranges.analysis(found.seen))
    planner = typing.planner() if typing.in_float else planner
    for tensor in typing.integer_tensors(planner.types):
        ranges.require_finite(tensor, plain[tensor])
    return Calibrated(typing, planner, found)
