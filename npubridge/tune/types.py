"""The type of each op of a form, and what there is to say about it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from npubridge.interface.module import Module
from npubridge.ir.bounds import clamped
from npubridge.ir.program import upstream
from npubridge.ir.tensor import QUANTIZED, Interval, Tensor
from npubridge.ir.values import VAST, Analysis
from npubridge.quantize.planner import Planner
from npubridge.quantize.precision import assign_types, unlike_joins
from npubridge.targets.kernels import FLOAT
from npubridge.tune.forms import Form

_LOG_SOFTMAX_FLOOR = -15.0  # its integer kernel ends at -16


@dataclass
class TypeAssignment:
    module: Module
    form: Form
    in_float: set[Tensor] = field(default_factory=set)  # whatever their precision says
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def planner(self) -> Planner:
        module, program, kernels = self.module, self.form.program, self.form.kernels
        types = assign_types(program, kernels, module.outputs, self.in_float)
        halved = {op for op in program.ops() if kernels.precision_of(op) == "float16"}
        sinks = (op for x in program.outputs.values() for op in x.readers if op.op == "output")
        ports = {op: module.outputs[op.attrs["name"]].dtype for op in sinks}
        ports |= {x: module.inputs[name].dtype for name, x in program.inputs.items()}
        narrow = {x: dtype for x, dtype in ports.items() if dtype in ("int8", "uint8")}
        return Planner(program, kernels.target, types, module.states(program), halved, narrow)

    def integer_tensors(self, types: Mapping[Tensor, str]) -> list[Tensor]:
        program = self.form.program
        integer = [op for op in program.ops() if types[op] in QUANTIZED and op.op != "pin"]
        found = [t for op in integer for t in (*op.operands, op)]
        for tensors, ports in (
            (program.inputs, self.module.inputs),
            (program.outputs, self.module.outputs),
        ):
            found += [t for name, t in tensors.items() if ports[name].dtype in QUANTIZED]
        return [t for t in dict.fromkeys(found) if t.dtype == FLOAT and not t.is_constant]

    def respect_ranges(
        self, found: Mapping[Tensor, Interval], useful: Mapping[Tensor, Interval], known: Analysis
    ) -> None:
        """Move to float what an integer op could not hold."""
        kernels, filled = self.form.kernels, list[Tensor]()
        for x in self.form.program.tensors() if kernels.quantized else ():
            if x.dtype != FLOAT:
                continue
            if x.op == "log_softmax" and found[x][0] < _LOG_SOFTMAX_FLOOR:
                self.in_float.add(x)
            is_endless = kernels.precision == "mixed" and not math.isfinite(sum(found[x]))
            if is_endless or max(map(abs, clamped(known[x].fills, useful[x]))) >= VAST:
                filled.append(x)
                # A rounded mask would be off by a step, times the fill.
                self.in_float.update(upstream([x], partial(_is_no_mask, known, x)))
                self.in_float.update(x.readers)
        self.in_float &= {op for op in self.form.program.ops() if op.op != "pin"}
        if named := [x.label for x in filled if x.op != "input" and kernels.is_integer(x)]:
            self.notes.append(
                f"Node {named[-1]!r} can hold a vast value that no softmax or maximum removes. No "
                "scale holds that beside ordinary values, so the ops around it compute in float."
            )
        self._part_unlike(found)

    def _part_unlike(self, found: Mapping[Tensor, Interval]) -> None:
        """Join unlike parts of float outputs after dequantizing them, and warn of the others."""
        module, form = self.module, self.form
        for join in unlike_joins(form.program, found) if form.kernels.quantized else ():
            ports = [module.outputs[name] for name in join.outputs]
            what = (
                f"Output {', '.join(repr(port.name) for port in ports)} joins values up to "
                f"{join.smallest:.3g} with values up to {join.largest:.3g}"
            )
            if all(port.dtype not in QUANTIZED for port in ports):
                self.in_float.update(join.tail)
                self.notes.append(f"{what}, so they are joined in float, on the CPU.")
                continue
            nodes = [module.nodes[name] for name in join.concat.sources if name in module.nodes]
            parts = max((list(node.reads()) for node in nodes), key=len, default=[])
            self.warnings.append(
                f"{what}; under one scale the small ones are lost. Make the output float with "
                f"`io_dtype`, or get separate outputs with split_outputs=True or outputs={parts}."
            )


def _is_no_mask(known: Analysis, filled: Tensor, x: Tensor) -> bool:
    return x is not filled and not known[x].switch
