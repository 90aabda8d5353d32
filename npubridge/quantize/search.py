"""Trying the accuracy steps in turn, and keeping each only if it helps on held-out samples."""

import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from npubridge.ir.bounds import hull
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
from npubridge.quantize.realize import QuantizedGraph, is_gate
from npubridge.quantize.recipe import Recipe, Step
from npubridge.quantize.scales import plan_scales
from npubridge.quantize.statistics import Statistics
from npubridge.quantize.taps import Feed
from npubridge.targets.target import Target

_STRENGTHS = {
    "fast": (Strength(1.0, 0.5),),
    "balanced": (Strength(1.0, 0.5), Strength(1.0, 1.0)),
    "best": tuple(
        Strength(depthwise, mixing)
        for depthwise, mixing in ((0.5, 0.25), (0.75, 0.5), (1, 0), (1, 0.5), (1, 0.75), (1, 1))
    ),
}
_GATED_STRENGTHS = {
    "fast": (Strength(1, 0.5),),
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
_CLIP_PENALTIES = {"fast": (), "balanced": (3.0,), "best": (30.0, 10.0, 3.0, 1.0, 0.3)}
_FITS = (("compensated rounding and bias correction", False), ("refitting to earlier error", True))
_MIN_GAIN_DB = 0.1
_GATES_PRICE_DB = 4.0  # equalizing all gates makes a file up to a fifth slower
_MAX_LOSS_DB = 1.0  # on any one output


@dataclass(frozen=True)
class Settings:
    strength: Strength | None = None
    clip_penalty: float | None = None


@dataclass(frozen=True)
class Planner:
    """Makes recipes for one program with its types."""

    program: Program
    target: Target
    types: Mapping[Tensor, str]
    states: Sequence[tuple[Tensor, Tensor]] = ()  # inputs, and the outputs that feed them
    halved: Collection[Tensor] = ()

    def recipe(
        self, seen: Statistics, settings: Settings, factors: Mapping[Tensor, Array] | None = None
    ) -> Recipe:
        demand = demands(self.program, self.types, seen)
        if factors is None:
            factors = self._factors(seen, demand, settings.strength) if settings.strength else {}
        ranges = observed_ranges(
            self.program, seen, demand, factors, settings.clip_penalty, self.types
        )
        return self.with_ranges(ranges, factors)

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

    def with_ranges(
        self, ranges: Mapping[Tensor, Interval], factors: Mapping[Tensor, Array] = {}
    ) -> Recipe:
        ranges = dict(ranges)
        for pair in self.states:
            if all(tensor in ranges for tensor in pair):
                ranges |= dict.fromkeys(pair, hull([ranges[tensor] for tensor in pair]))
        means = self.program.ops() if self.target.mean_keeps_scale else ()
        return Recipe(
            halved=self.halved,
            types=self.types,
            factors=factors,
            ranges=ranges,
            quants=plan_scales(self.program, self.types, ranges, self.target.symmetric_matmul),
            max_product_ratio=self.target.max_product_ratio,
            tied={op for op in means if op.op == "mean"},
        )


class Search:
    """Each step is judged on the held-out samples, and leaves its verdict in `steps`."""

    def __init__(
        self, planner: Planner, calibration: Calibration, progress: Callable[[str], None]
    ) -> None:
        self.planner, self.calibration, self.progress = planner, calibration, progress
        self.fitted = calibration.seen.without_held_out()
        self.demand = demands(planner.program, planner.types, self.fitted)
        self.steps: list[Step] = []

    def errors(self, recipe: Recipe) -> list[float]:
        typed = QuantizedGraph(self.planner.program, recipe, simulate=True)
        return probe_errors(typed, self.calibration, self.demand)

    def _is_kept(self, name: str, old: list[float], new: list[float], least: float) -> bool:
        gain = statistics.fmean(new) - statistics.fmean(old)
        outputs = len(self.planner.program.outputs)
        kept = gain >= least and min(new[:outputs]) >= min(old[:outputs]) - _MAX_LOSS_DB
        self.steps.append(Step(name, round(gain, 2), kept))
        return kept

    def settings(self, effort: str) -> tuple[Settings, float]:
        """The best settings, and the ratio that they give the worst output."""
        program = self.planner.program
        gates = [op for op in program.ops() if is_gate(op)]

        @cache
        def tried(settings: Settings) -> tuple[list[float], float]:
            """The errors, and the price in dB of the time that equalized gates add."""
            recipe = self.planner.recipe(self.fitted, settings)
            if settings.strength and not recipe.factors:
                return tried(replace(settings, strength=None))
            slowed = sum(gate.size for gate in gates if gate.inputs[0] in recipe.factors)
            price = slowed and _GATES_PRICE_DB * slowed / sum(gate.size for gate in gates)
            return self.errors(recipe), price

        def improved(name: str, old: Settings, options: list[Settings]) -> Settings:
            self.progress(f"Trying {name}")
            best = max(options, key=lambda each: statistics.fmean(tried(each)[0]) - tried(each)[1])
            (before, paid), (after, price) = tried(old), tried(best)
            least = _MIN_GAIN_DB + max(0, price - paid)
            return best if self._is_kept(name, before, after, least) else old

        chosen = improved("equalization", Settings(), [Settings(s) for s in _STRENGTHS[effort]])
        for kind, name in (("add", "hard-swish"), ("sigmoid", "swish")):
            if any(gate.op == kind for gate in gates):
                known = chosen.strength if chosen.strength and chosen.strength.gates else None
                kinds = (*(known.gates if known else ()), kind)
                bases = [known] if known else _GATED_STRENGTHS[effort]
                options = [Settings(replace(each, gates=kinds)) for each in bases]
                chosen = improved(f"equalization through {name}", chosen, options)
        if options := [
            replace(chosen, clip_penalty=clip_penalty) for clip_penalty in _CLIP_PENALTIES[effort]
        ]:
            chosen = improved("range clipping", chosen, options)
        return chosen, min(tried(chosen)[0][: len(program.outputs)])

    def with_fitted_weights(self, plain: Recipe, feeds: Sequence[Feed], thorough: bool) -> Recipe:
        recipe, best = plain, self.errors(plain)
        # Refitting to a transformer's rounded activations was never seen to help.
        refits = not thorough or any(each.bits < 8 for each in plain.formats.values())
        for name, adapt in _FITS[: 1 + refits]:
            self.progress(f"Trying {name}")
            weights = compensated_weights(self.planner.program, plain, feeds, adapt, thorough)
            careful = replace(plain, weights=weights)
            if self._is_kept(name, best, new := self.errors(careful), 0.0):
                recipe, best = careful, new
        return recipe
