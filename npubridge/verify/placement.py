"""Where each operator of a file will run, as a report."""

from dataclasses import replace

from npubridge import progress
from npubridge.errors import ConversionError
from npubridge.interface.module import Entry
from npubridge.options import Options
from npubridge.report import Report, fit
from npubridge.report.entries import op_entries, port_entry, rule_entries
from npubridge.report.text import counted, fallbacks
from npubridge.targets.partition import partition
from npubridge.tflite.model import FileModel
from npubridge.tune.forms import Form
from npubridge.verify.compiler import can_measure_memory, measure_memory

_QUICK_FOR_VELA = 2**21  # bytes; it needs a second or two for each megabyte of weights
_RETYPED = {
    "int64": "this target computes in 32 bits. Its values, and those made from it, must fit",
    "bool": "Vela cannot compile every bool input or output. It holds 0 or 1",
}


def with_vela_memory(report: Report, content: bytes, options: Options) -> Report:
    """The report with Vela's figures for SRAM and flash, if it is installed and worth the wait."""
    is_hurried = options.effort == "fast" and len(content) > _QUICK_FOR_VELA
    if not report.memory or not can_measure_memory(options.target):
        return report
    if is_hurried and not options.sram_budget:
        return report
    progress.stage("Measuring memory with Vela")
    try:
        return measure_memory(options.target, content, report)
    except ConversionError as error:
        return replace(report, warnings=(*report.warnings, str(error)))


def placement_report(entry: Entry, form: Form, file: FileModel) -> Report:
    options, target = entry.options, entry.options.target
    for op in filter(target.is_too_new, file.operators):
        is_half = "float16" in (op.inputs[0].dtype, op.output.dtype)
        fix = (
            "Use another `io_dtype`"
            if is_half
            else "Replace it, or cut it off with `inputs` or `outputs`"
        )
        raise ConversionError(
            f"node {'+'.join(op.sources)!r} needs version {op.version} of {op.name}, for which the "
            f"compiler of {target.name} rejects the whole file. {fix}."
        )
    forced = {
        op
        for op in file.operators
        if options.cpu and entry.selector.selects(options.cpu, op.sources, op.name)
    }
    places = partition(file, target, forced, options.min_subgraph_size)
    modules = {name: node.modules for name, node in entry.nodes.items()}
    ops = op_entries(file, places, modules)
    inputs = tuple(map(port_entry, entry.inputs.values(), file.inputs.values()))
    outputs = tuple(map(port_entry, entry.outputs.values(), file.outputs.values()))
    retyped = (
        f"{port.name!r} is {port.source_dtype} in the source and {port.dtype} in the file, since "
        f"{_RETYPED[port.source_dtype]}."
        for port in (*inputs, *outputs)
        if port.source_dtype in _RETYPED
    )
    memory = fit.estimated_memory(file, target, ops, options.sram_budget)
    report = Report(
        target.name,
        form.kernels.precision,
        None,
        inputs,
        outputs,
        ops,
        rule_entries(form.fusions),
        rule_entries(form.rewrites),
        notes=(*entry.notes, *retyped, *fit.transpose_notes(file, ops)),
        warnings=(*fit.missing_kernels(file, target, ops), *fit.budget_warnings(memory)),
        min_runtime=fit.min_runtime(file),
        placement_for=fit.placement_basis(target),
        memory=memory,
    )
    if options.strict and report.cpu_ops:
        heading = f"strict mode: {counted(len(report.cpu_ops), 'op')} would leave {target.name}:"
        raise ConversionError("\n".join([heading, *fallbacks(report.cpu_ops, None)]))
    return report
