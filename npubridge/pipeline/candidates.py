"""A candidate: one lowered form of the model, with its types and its calibration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from npubridge.ir.tensor import QUANTIZED, Interval, Tensor
from npubridge.options import Options
from npubridge.pipeline.prepare import Prepared
from npubridge.quantize import ranges
from npubridge.quantize.calibrate import Calibration, Sample, calibrate
from npubridge.quantize.guards import limit_roots
from npubridge.quantize.measure import probe_errors
from npubridge.quantize.precision import assign_types, unlike_joins
from npubridge.quantize.realize import QuantizedGraph
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.search import Planner, Settings
from npubridge.quantize.store import Store
from npubridge.targets.kernels import FLOAT

_KEPT_SAMPLES = {"fast": 12, "balanced": 25, "best": 75}
_LOG_SOFTMAX_FLOOR = -15.0  # its integer kernel ends at -16


@dataclass
class Typing:
    """The type of each op of a lowered model, and what there is to say about it."""

    model: Prepared
    options: Options
    forced: dict[Tensor, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def planner(self) -> Planner:
        model, program = self.model, self.model.program
        types = assign_types(program, model.kernels, model.outputs, self.forced)
        states = [
            (program.inputs[name], program.outputs[port.state])
            for name, port in model.inputs.items()
            if port.state
        ]
        halved = {op for op in program.ops() if model.kernels.precision_of(op) == "float16"}
        return Planner(program, self.options.target, types, states, halved)

    def integer_tensors(self, types: Mapping[Tensor, str]) -> list[Tensor]:
        program = self.model.program
        integer = [op for op in program.ops() if types[op] in QUANTIZED and op.op != "pin"]
        found = [t for op in integer for t in (*op.operands, op)]
        for tensors, ports in (
            (program.inputs, self.model.inputs),
            (program.outputs, self.model.outputs),
        ):
            found += [t for name, t in tensors.items() if ports[name].dtype in QUANTIZED]
        return [t for t in dict.fromkeys(found) if t.dtype == FLOAT and not t.is_constant]

    def respect_ranges(self, found: Mapping[Tensor, Interval]) -> None:
        """Move to float what an integer op could not hold."""
        for op in self.model.program.ops():
            if op.op == "log_softmax" and found[op][0] < _LOG_SOFTMAX_FLOOR:
                self.forced[op] = FLOAT
        self._part_unlike(found)

    def _part_unlike(self, found: Mapping[Tensor, Interval]) -> None:
        """Join unlike parts of float outputs after dequantizing them, and warn of the others."""
        model = self.model
        for join in unlike_joins(model.program, found) if model.kernels.quantized else ():
            what = (
                f"Output {', '.join(map(repr, join.outputs))} joins values up to "
                f"{join.smallest:.3g} with values up to {join.largest:.3g}"
            )
            if all(model.outputs[name].dtype not in QUANTIZED for name in join.outputs):
                self.forced |= dict.fromkeys(join.tail, FLOAT)
                self.notes.append(f"{what}, so they are joined in float, on the CPU.")
                continue
            nodes = [model.nodes[name] for name in join.concat.sources if name in model.nodes]
            parts = max((list(node.reads()) for node in nodes), key=len, default=[])
            self.warnings.append(
                f"{what}; under one scale the small ones are lost. Make the output float with "
                f"`io_dtype`, or get separate outputs with split_outputs=True or outputs={parts}."
            )


@dataclass
class Candidate:
    typing: Typing
    planner: Planner
    calibration: Calibration
    settings: Settings = field(default_factory=Settings)

    @staticmethod
    def of(model: Prepared, options: Options, store: Store, per_channel: bool) -> "Candidate":
        program, typing, keep = model.program, Typing(model, options), _KEPT_SAMPLES[options.effort]
        types = typing.planner().types
        found = calibrate(program, store, per_channel, keep)
        if limit_roots(program, types, found.seen):
            # The expected results stay those of the model without the limits.
            found = replace(found, seen=calibrate(program, store, per_channel, keep).seen)
        plain = ranges.observed_ranges(
            program, found.seen, ranges.demands(program, types, found.seen), {}
        )
        for tensor in typing.integer_tensors(types):
            ranges.require_finite(tensor, plain[tensor])
        typing.respect_ranges(plain)
        return Candidate(typing, typing.planner(), found)

    @property
    def model(self) -> Prepared:
        return self.typing.model

    def recipe(self) -> Recipe:
        """With the ranges of all samples."""
        return self.planner.recipe(self.calibration.seen, self.settings)

    def without_held_out(self, recipe: Recipe) -> Recipe:
        """The recipe with ranges that the held-out samples had no part in."""
        seen = self.calibration.seen.without_held_out()
        other = self.planner.recipe(seen, self.settings, recipe.factors)
        return replace(recipe, ranges=other.ranges, quants=other.quants)

    def snr_db(
        self, checks: Sequence[Sample], recipe: Recipe | None = None, *, cautious: bool = False
    ) -> float:
        """Of the worst output. Unless a recipe is given, the ranges leave held-out samples out."""
        program, seen = self.model.program, self.calibration.seen.without_held_out()
        typed = QuantizedGraph(
            program, recipe or self.planner.recipe(seen, self.settings), simulate=True
        )
        outputs = list(program.outputs.values())
        samples = [Sample(each.feed, each.expected[: len(outputs)]) for each in checks]
        return float(np.min(probe_errors(typed, Calibration(seen, outputs, samples), {}, cautious)))
