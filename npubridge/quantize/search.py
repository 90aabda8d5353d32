"""Trying the accuracy steps in turn, and keeping each only if it helps on held-out samples."""

import statistics
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache

from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Interval, Tensor
from npubridge.quantize.calibrate import Calibration
from npubridge.quantize.equalize import (
    Strength,
    channel_classes,
    equalizing_factors,
    worthwhile_gates,
)
from npubridge.quantize.layerwise import compensated_weights
from npubridge.quantize.measure import probe_errors
from npubridge.quantize.ranges import demands, observed_ranges
from npubridge.quantize.realize import Realized, is_gate
from npubridge.quantize.recipe import Recipe, Step
from npubridge.quantize.scales import plan_scales
from npubridge.quantize.statistics import Statistics
from npubridge.targets.target import Target

_STRENGTHS = {
    "balanced": (Strength(1.0, 0.5), Strength(1.0, 1.0)),
    "best": tuple(
        Strength(depthwise, mixing)
        for depthwise, mixing in ((0.5, 0.25), (0.75, 0.5), (1, 0), (1, 0.5), (1, 0.75), (1, 1))
    ),
}
_GATED_STRENGTHS = {
    "balanced": (
        Strength(1, 0, gate_share=0.6),
        Strength(1, 0),
        Strength(1, 0.5, gate_share=0.99),
        Strength(1, 1, gate_share=0.95),
    ),
    "best": tuple(
        replace(each, gate_share=share) for each in _STRENGTHS["best"] for share in (0.6, 1)
    ),
}
_CAUTIONS = {"balanced": (3.0,), "best": (30.0, 10.0, 3.0, 1.0, 0.3)}
_FITS = (("compensated rounding and bias correction", False), ("refitting to earlier error", True))
_MIN_GAIN_DB = 0.1
_GATES_PRICE_DB = 4.0  # equalizing all gates makes a file up to a fifth slower
_MAX_LOSS_DB = 1.0  # on any one output
MIN_SAMPLES = 8


@dataclass(frozen=True)
class Settings:
    strength: Strength | None = None
    caution: float | None = None


@dataclass(frozen=True)
class Planner:
    """Makes recipes for one program with its types."""

    program: Program
    target: Target
    types: Mapping[Tensor, str]

    def recipe(self, seen: Statistics, settings: Settings) -> Recipe:
        demand = demands(self.program, self.types, seen)
        factors = self._factors(seen, demand, settings.strength) if settings.strength else {}
        ranges = observed_ranges(self.program, seen, demand, factors, settings.caution)
        return self.with_ranges(Recipe(factors=factors, ranges=ranges))

    def _factors(
        self, seen: Statistics, demand: Mapping[Tensor, Interval], strength: Strength
    ) -> dict[Tensor, Array]:
        def through(gates: Collection[Tensor]) -> dict[Tensor, Array]:
            classes = channel_classes(self.program, self.types, seen, gates)
            return equalizing_factors(classes, seen, demand, strength)

        # A gate becomes a depthwise op, which the target must take.
        kinds = strength.gates if "DEPTHWISE_CONV_2D" in self.target.ops else ()
        gates = [op for op in self.program.ops() if op.op in kinds and is_gate(op)]
        return through(
            worthwhile_gates(gates, through(set(gates)), strength.gate_share) if gates else ()
        )

    def with_ranges(self, recipe: Recipe) -> Recipe:
        quants = plan_scales(self.program, self.types, recipe.ranges, self.target.symmetric_matmul)
        ratio = self.target.max_product_ratio
        return replace(recipe, types=self.types, quants=quants, max_product_ratio=ratio)


def search(
    planner: Planner, calibration: Calibration, effort: str, progress: Callable[[str], None]
) -> tuple[Recipe, Settings, list[Step]]:
    program, fitted = planner.program, calibration.seen.without_held_out()
    demand = demands(program, planner.types, fitted)
    outputs = len(program.outputs)
    steps: list[Step] = []

    def errors(recipe: Recipe) -> list[float]:
        return probe_errors(Realized(program, recipe), calibration, demand)

    gates = [op for op in program.ops() if is_gate(op)]

    @cache
    def tried(settings: Settings) -> tuple[list[float], float]:
        """The errors, and the price in dB of the time that equalized gates add."""
        recipe = planner.recipe(fitted, settings)
        slowed = sum(gate.size for gate in gates if gate.inputs[0] in recipe.factors)
        return errors(recipe), slowed and _GATES_PRICE_DB * slowed / sum(g.size for g in gates)

    def is_kept(name: str, old: list[float], new: list[float], least: float) -> bool:
        gain = statistics.fmean(new) - statistics.fmean(old)
        kept = gain >= least and min(new[:outputs]) >= min(old[:outputs]) - _MAX_LOSS_DB
        steps.append(Step(name, round(gain, 2), kept))
        return kept

    def improved(name: str, old: Settings, options: list[Settings]) -> Settings:
        progress(f"Trying {name}")
        best = max(options, key=lambda each: statistics.fmean(tried(each)[0]) - tried(each)[1])
        (before, paid), (after, price) = tried(old), tried(best)
        return best if is_kept(name, before, after, _MIN_GAIN_DB + max(0, price - paid)) else old

    chosen = improved("equalization", Settings(), [Settings(s) for s in _STRENGTHS[effort]])
    for kind, name in (("add", "hard-swish"), ("sigmoid", "swish")):
        if any(gate.op == kind for gate in gates):
            known = chosen.strength if chosen.strength and chosen.strength.gates else None
            kinds = (*(known.gates if known else ()), kind)
            bases = [known] if known else _GATED_STRENGTHS[effort]
            options = [Settings(replace(each, gates=kinds)) for each in bases]
            chosen = improved(f"equalization through {name}", chosen, options)
    options = [replace(chosen, caution=caution) for caution in _CAUTIONS[effort]]
    chosen = improved("range clipping", chosen, options)

    recipe = plain = planner.recipe(calibration.seen, chosen)
    feeds, best = [sample.feed for sample in calibration.fitting], errors(plain)
    for name, adapt in _FITS:
        progress(f"Trying {name}")
        careful = replace(plain, weights=compensated_weights(program, plain, feeds, adapt))
        if is_kept(name, best, new := errors(careful), 0.0):
            recipe, best = careful, new
    return recipe, chosen, steps
