"""From the source graphs to one fused float program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from npubridge import fusions, progress
from npubridge.balance.stream import rotate_freely
from npubridge.frontend.graph import Graph
from npubridge.interface.module import Entry, Module, check_shared_states
from npubridge.interface.source import source_program
from npubridge.ir.parameters import keep_one_copy, mark_unlike_uses
from npubridge.ir.program import Program
from npubridge.ir.rewrite import Journal, rewrite
from npubridge.ir.tensor import Tensor
from npubridge.layout.boundary import apply_layouts
from npubridge.metadata.standard import check_labels
from npubridge.options import Options
from npubridge.options.selection import Selector
from npubridge.options.signatures import in_signature
from npubridge.quantize.exactness import keep_exact
from npubridge.quantize.precision import keeps_source_weights
from npubridge.samples.feeds import Samples
from npubridge.targets.kernels import Kernels
from npubridge.targets.legalize import for_integer_ops
from npubridge.tune.forms import laid_out

FREE_ROTATION = "rotation of the residual stream"


@dataclass(frozen=True)
class Job:
    """What was asked for one signature."""

    graph: Graph
    options: Options
    samples: Samples | None = None
    key: str | None = None
    is_guide: bool = False


def translated(jobs: Sequence[Job]) -> tuple[Entry, ...]:
    entries = []
    for job in _with_own_ports(jobs):
        notes, prefix = list[str](), f"{job.key}/" if jobs[1:] else ""
        with in_signature(job.key):
            source, inputs, outputs = source_program(job.graph, job.options, notes)
            check_labels(job.options, inputs, outputs)
        entries.append(
            Entry(
                job.key,
                prefix,
                job.graph,
                job.options,
                source,
                inputs,
                outputs,
                notes,
                job.is_guide,
            )
        )
    check_shared_states(entries)
    nodes = {name: node for entry in entries for name, node in entry.nodes.items()}
    Selector(nodes).check(jobs[0].options)
    return tuple(entries)


def _with_own_ports(jobs: Sequence[Job]) -> Iterator[Job]:
    """`io_dtype` and `io_layout` hold for the whole file, so they may name the ports of others."""
    known = {name for job in jobs for name in (*job.graph.inputs, *job.graph.outputs)}
    for job in jobs:
        cut = job.options.cut
        others = known.difference(job.graph.inputs, job.graph.outputs, cut.inputs, cut.outputs)
        given: dict[str, Any] = {
            argument: {name: value for name, value in by_name.items() if name not in others}
            for argument in ("io_dtype", "io_layout")
            if isinstance(by_name := getattr(job.options, argument), Mapping)
        }
        yield replace(job, options=replace(job.options, **given))


def prepare(entries: tuple[Entry, ...]) -> Module:
    progress.stage("Fusing ops and assigning layouts")
    options, program = entries[0].options, _side_by_side(entries)
    fused, notes, others = Journal(), list[str](), options.op_precision.values()
    mark_unlike_uses(program)
    if Kernels(options.target, options.precision, others).quantized:
        rewrite(program, fusions.in_force([fusions.lookups.sine_as_lookup]), fused)
        keep_exact(program)
    for rules in (fusions.patterns(), fusions.fusions(), fusions.in_force(fusions.WINDOWS)):
        rewrite(program, rules, fused)
    kernels = Kernels(options.target, _precision(program, options, notes), others)
    for entry in entries:
        entry.selector.apply(entry.ops(program), options)
    if kernels.quantized:
        rules = [for_integer_ops(each, kernels) for each in fusions.in_force(fusions.FOR_INTEGERS)]
        before = fused.counts.total()
        rewrite(program, rules, fused)
        notes += fused.notes.get(fusions.lookups.plain_lookup, [])
        if fused.counts.total() > before:
            rewrite(program, fusions.fusions(), fused)
    program = laid_out(program, fused)
    keep_one_copy(program)
    if may_rotate_freely(kernels) and rotate_freely(program):
        rewrite(program, fusions.fusions(), fused)
        notes.append(
            "The residual stream is rotated, which spreads its outliers over all channels."
        )
    return Module(entries, options, program, kernels, fused, notes)


def may_rotate_freely(kernels: Kernels) -> bool:
    is_dynamic = kernels.precision == "dynamic" and not kernels.quantized
    return is_dynamic and not fusions.is_withheld(FREE_ROTATION)


def _side_by_side(entries: Sequence[Entry]) -> Program:
    inputs, outputs = dict[str, Tensor](), dict[str, Tensor]()
    for entry in entries:
        own = apply_layouts(entry.source.copy()[0], entry.inputs, entry.outputs)
        entry.source.dismantle()
        for name, x in own.inputs.items():
            x.attrs = {**x.attrs, "name": entry.prefix + name}
            inputs[entry.prefix + name] = x
        outputs |= {entry.prefix + name: x for name, x in own.outputs.items()}
    return Program(inputs, outputs)


def _precision(program: Program, options: Options, notes: list[str]) -> str:
    given = {op.attrs["quant"].dtype for op in program.ops() if op.op == "pin"}
    if options.precision == "int8" and given == {"int16"} and "int16" in options.target.precisions:
        notes.append("The file is int16, since the source's activations are.")
        return "int16"
    if options.precision == "int8" and "uint8" in options.target.precisions:
        is_lost = not all(keeps_source_weights(program, "int8"))
        if is_lost and all(keeps_source_weights(program, "uint8")):
            notes.append(
                "The file is uint8, since int8 cannot hold the source's asymmetric weights."
            )
            return "uint8"
    return options.precision
