"""Deciding a program's recipe: from samples, from the source's scales, or with stand-ins."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from npubridge.errors import ConversionError
from npubridge.ir.bounds import clamped
from npubridge.ir.ops import SPECS, encode
from npubridge.ir.tensor import QUANTIZED, Interval, Tensor
from npubridge.pipeline.options import Options
from npubridge.pipeline.prepare import Prepared
from npubridge.quantize import ranges
from npubridge.quantize.calibrate import Calibration, calibrate
from npubridge.quantize.measure import probe_errors
from npubridge.quantize.mixed import fewest_to_raise
from npubridge.quantize.precision import assign_types, keeps_source_weights, unlike_joins
from npubridge.quantize.realize import Realized
from npubridge.quantize.recipe import Recipe, Step
from npubridge.quantize.search import MIN_SAMPLES, Planner, Settings, search
from npubridge.quantize.taps import Feed
from npubridge.targets.kernels import FLOAT, Kernels

_KEPT_SAMPLES = {"fast": 4, "balanced": 25, "best": 75}
_STAND_IN: Interval = (-4.0, 4.0)


@dataclass
class Quantizer:
    """Each method returns a recipe, and leaves what it found out in the fields."""

    model: Prepared
    options: Options
    calibration: Calibration | None = None
    steps: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _forced: dict[Tensor, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for op in self.model.program.ops() if self.options.keep_float else ():
            if op.op != "pin" and self.model.selects(
                self.options.keep_float, op.sources, encode(op).name
            ):
                self._forced[op] = FLOAT
        precision = self.model.kernels.precision
        pins = [op for op in self.model.program.ops() if op.op == "pin"]
        if precision in ("int8", "uint8") and any(p.attrs["quant"].dtype == "int16" for p in pins):
            self.warnings.append(
                f"The source has int16 activations, but the ops compute in {precision}, with a "
                'requantize on each side. Use precision="int16" to keep its scales.'
            )
        if precision in QUANTIZED and (
            lost := keeps_source_weights(self.model.program, precision).count(False)
        ):
            self.warnings.append(
                f"{lost} ops have weights on a grid that {precision} cannot hold, so they are "
                "rounded again. int8 keeps symmetric weights, and uint8 those with one scale."
            )

    def from_samples(self, feeds: Iterable[Feed]) -> Recipe:
        program, effort = self.model.program, self.options.effort
        self.options.progress("Calibrating")
        found = self.calibration = calibrate(
            program, feeds, effort != "fast", _KEPT_SAMPLES[effort]
        )
        planner = self._planner()
        plain = ranges.observed_ranges(
            program, found.seen, ranges.demands(program, planner.types, found.seen), {}
        )
        for tensor in self._integer_tensors(planner):
            ranges.require_finite(tensor, plain[tensor])
        planner = self._apart_from_unlike(plain)
        settings = Settings()
        if effort == "fast" or found.seen.count < MIN_SAMPLES or not self.model.kernels.quantized:
            recipe = planner.with_ranges(Recipe(ranges=plain))
        else:
            recipe, settings, self.steps = search(planner, found, effort, self.options.progress)
        if self.options.mixed_precision_db is not None and self.model.kernels.quantized:
            recipe = self._mixed(found, recipe, settings, self.options.mixed_precision_db)
        return self._finished(recipe)

    def from_source_scales(self) -> Recipe:
        program, planner = self.model.program, self._planner()
        bounds = ranges.static_ranges(program, ranges.demands(program, planner.types, None))
        # Bounds are far too loose around these ops, and within a source node no scale is owed.
        loose = {
            name
            for op in program.ops()
            if planner.types[op] in QUANTIZED
            and (op.op in ("rsqrt", "exp") or (_is_open(bounds.get(op)) and _is_inner(op)))
            for name in op.sources
        }
        in_float = [op for op in program.ops() if op.op != "pin" and loose.intersection(op.sources)]
        self._forced |= dict.fromkeys(in_float, FLOAT)
        missing = [t for t in self._integer_tensors(self._planner()) if _is_open(bounds[t])]
        has_pins = any(op.op == "pin" for op in program.ops())
        if missing or (
            self.model.kernels.quantized and not has_pins and self._integer_tensors(planner)
        ):
            where = f" for {list(dict.fromkeys(t.label for t in missing))[:5]}" if has_pins else ""
            other = "precision" if self.model.kernels.quantized else "`io_dtype`"
            raise ConversionError(
                f"calibration samples are needed, since the model gives no scales{where}. Pass "
                f"about 100 real inputs as `calibration` (--calibration), or use a float {other}."
            )
        if in_float:
            self.warnings.append(
                f"Nodes {sorted(loose)[:5]} are computed in float, since the source has no scales "
                "for what is inside them. Pass `calibration` to make them integer."
            )
        finite = {t: _STAND_IN if _is_open(each) else each for t, each in bounds.items()}
        return self._finished(self._apart_from_unlike(finite).with_ranges(Recipe(ranges=finite)))

    def with_stand_ins(self) -> Recipe:
        """Scales that only serve to show where each op would run."""
        program, planner = self.model.program, self._planner()
        bounds = ranges.static_ranges(program, ranges.demands(program, planner.types, None))
        finite = {t: clamped(each, _STAND_IN) for t, each in bounds.items()}
        return self._finished(planner.with_ranges(Recipe(ranges=finite)))

    def _planner(self, raised: dict[Tensor, str] | None = None) -> Planner:
        model, forced = self.model, {**(raised or {}), **self._forced}
        types = assign_types(model.program, model.kernels, model.outputs, forced)
        return Planner(model.program, self.options.target, types)

    def _finished(self, recipe: Recipe) -> Recipe:
        return replace(recipe, half_weights=self.options.precision == "float16")

    def _integer_tensors(self, planner: Planner) -> list[Tensor]:
        program, types = self.model.program, planner.types
        integer = [op for op in program.ops() if types[op] in QUANTIZED and op.op != "pin"]
        found = [t for op in integer for t in (*op.operands, op)]
        for tensors, ports in (
            (program.inputs, self.model.inputs),
            (program.outputs, self.model.outputs),
        ):
            found += [t for name, t in tensors.items() if ports[name].dtype in QUANTIZED]
        return [t for t in dict.fromkeys(found) if t.dtype == FLOAT and not t.is_constant]

    def _apart_from_unlike(self, found: dict[Tensor, Interval]) -> Planner:
        """Join unlike parts of float outputs after dequantizing them, and warn of the others."""
        for join in unlike_joins(self.model.program, found) if self.model.kernels.quantized else ():
            what = (
                f"Output {', '.join(map(repr, join.outputs))} joins values up to "
                f"{join.smallest:.3g} with values up to {join.largest:.3g}"
            )
            if all(self.model.outputs[name].dtype not in QUANTIZED for name in join.outputs):
                self._forced |= dict.fromkeys(join.tail, FLOAT)
                self.notes.append(f"{what}, so they are joined in float, on the CPU.")
                continue
            nodes = [
                self.model.nodes[name] for name in join.concat.sources if name in self.model.nodes
            ]
            parts = max((list(node._reads()) for node in nodes), key=len, default=[])
            self.warnings.append(
                f"{what}; under one scale the small ones are lost. Make the output float with "
                f"`io_dtype`, or get separate outputs with outputs={parts}."
            )
        return self._planner()

    def _mixed(
        self, found: Calibration, recipe: Recipe, settings: Settings, budget: float
    ) -> Recipe:
        program, target = self.model.program, self.options.target
        precision = self.model.kernels.precision
        wider = [
            each for each in ("int16", FLOAT) if each in target.precisions and each != precision
        ]
        kernels = next((k for each in wider if (k := Kernels(target, each))._takes_precision), None)
        if kernels is None:
            raise ConversionError(
                f"{target.name} runs nothing wider than {precision}, so it cannot mix precisions. "
                "Send the worst layers to the CPU with `keep_float` instead."
            )
        self.options.progress(f"Raising layers to {kernels.precision}")
        ops = [op for op in program.ops() if op.op != "pin" and recipe.types[op] == precision]
        ops = [op for op in ops if kernels.fits(op)]

        def with_raised(raised: set[Tensor]) -> Recipe:
            if not raised:
                return recipe
            planner = self._planner({op: kernels.compute_type(op) for op in raised})
            return planner.recipe(found.seen, settings)

        def snr_with(raised: set[Tensor]) -> float:
            errors = probe_errors(Realized(program, with_raised(raised)), found, {})
            return min(errors[: len(program.outputs)])

        raised = fewest_to_raise(ops, snr_with, budget)
        self.notes.append(f"{len(raised)} of {len(ops)} ops are raised to {kernels.precision}.")
        return with_raised(raised)


def _is_open(interval: Interval | None) -> bool:
    return interval is not None and not math.isfinite(float(np.abs(interval).max()))


def _is_inner(op: Tensor) -> bool:
    """Whether only ops of the same source node use the result."""
    users = op.readers
    for user in users:
        if user.op in SPECS and SPECS[user.op].moves_only:
            users += [reader for reader in user.readers if reader not in users]
        elif not set(op.sources) & set(user.sources):
            return False
    return True
