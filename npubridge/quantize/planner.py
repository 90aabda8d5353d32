"""Making recipes for one lowered program with its types."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from npubridge.ir.bounds import hull
from npubridge.ir.parameters import is_table, uses_by_parameter
from npubridge.ir.program import Program
from npubridge.ir.tensor import Interval, Tensor
from npubridge.quantize.equalize import Equalization
from npubridge.quantize.guards import is_guarded
from npubridge.quantize.ranges import observed_ranges, useful_ranges
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.scales import plan_scales
from npubridge.quantize.statistics import Statistics
from npubridge.targets.target import Target

UNEQUALIZED = Equalization({}, {}, {})


@dataclass(frozen=True)
class Planner:
    program: Program
    target: Target
    types: Mapping[Tensor, str]
    states: Sequence[Sequence[Tensor]] = ()  # the sides of each, in all signatures
    halved: Collection[Tensor] = ()
    narrow_ports: Mapping[Tensor, str] = field(default_factory=dict)  # inputs and output ops
    memo: dict[Tensor, Any] = field(default_factory=dict)

    @cached_property
    def shared(self) -> list[list[Tensor]]:
        """The uses of each parameter that has several."""
        return [uses for uses in uses_by_parameter(self.program.ops()) if len(uses) > 1]

    def recipe(
        self,
        seen: Statistics,
        equalization: Equalization = UNEQUALIZED,
        cuts: Mapping[Tensor, Interval] = {},
    ) -> Recipe:
        useful = useful_ranges(self.program, self.types, seen)
        types = {**self.types, **self.narrow_ports}
        ranges = observed_ranges(self.program, seen, useful, cuts, types, equalization.ranges)
        # A shifted bias would drown the smallest values, which a logarithm or a division magnifies.
        means = {x: mean for x, mean in seen.means.items() if not any(map(is_guarded, x.readers))}
        return self.with_ranges(ranges, factors=equalization.factors, means=means)

    def with_ranges(self, ranges: Mapping[Tensor, Interval], **fields: Any) -> Recipe:
        ranges = dict(ranges)
        states = [sides for sides in self.states if all(side in ranges for side in sides)]
        for sides in states:
            ranges |= dict.fromkeys(sides, hull([ranges[side] for side in sides]))
        quants = plan_scales(self.program, self.types, ranges, self.target.symmetric_matmul)
        for sides in states:
            inputs = [side for side in sides if side.op == "input"]
            planned = (quants[side] for side in inputs)
            widest = max(planned, key=lambda quant: (quant.dtype == "int16", quant.scale))
            writes = [side for side in sides if side.op in ("update_slice", "blend")]
            alike = [side for side in writes if self.types[side] == widest.dtype]
            quants |= dict.fromkeys([*inputs, *alike], widest)
        tied = [uses for uses in self.shared if not all(map(is_table, uses))]
        means = self.program.ops() if self.target.mean_keeps_scale else ()
        return Recipe(
            halved=self.halved,
            types=self.types,
            ranges=ranges,
            quants=quants,
            max_product_ratio=self.target.max_product_ratio,
            tied={op for op in means if op.op == "mean"},
            tied_tables={op for uses in tied for op in uses if is_table(op)},
            memo=self.memo,
            **fields,
        )
