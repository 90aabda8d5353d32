"""Where each operator of a file will run, as a report."""

from npubridge.errors import ConversionError
from npubridge.ir.tensor import Tensor
from npubridge.pipeline.options import Options
from npubridge.pipeline.prepare import Prepared
from npubridge.report import Report
from npubridge.report.entries import op_entries, port_entry, rule_entries
from npubridge.report.text import fallbacks
from npubridge.targets.partition import partition
from npubridge.tflite.model import FileModel


def adapted(file: FileModel, options: Options) -> FileModel:
    """The file in the form that the target's compiler and runtime need."""
    return file


def placement_report(
    model: Prepared, options: Options, file: FileModel, errors: dict[Tensor, tuple[float, float]]
) -> Report:
    target = options.target
    for op in filter(target._is_too_new, file.operators):
        is_half = "float16" in (op.inputs[0].dtype, op.output.dtype)
        remedy = "Use another `io_dtype`" if is_half else "Cut the graph before it with `outputs`"
        raise ConversionError(
            f"node {'+'.join(op.sources)!r} needs version {op.version} of {op.name}, for which the "
            f"compiler of {target.name} rejects the whole file. {remedy}."
        )
    forced = {
        op
        for op in file.operators
        if options.cpu and model.selects(options.cpu, op.sources, op.name)
    }
    report = Report(
        target.name,
        model.kernels.precision,
        None,
        tuple(map(port_entry, model.inputs.values(), file.inputs.values())),
        tuple(map(port_entry, model.outputs.values(), file.outputs.values())),
        op_entries(file, partition(file, target, forced, options.min_subgraph_size), errors),
        rule_entries(model.fusions),
        rule_entries(model.rewrites),
        notes=tuple(model.notes),
    )
    if options.strict and report.cpu_ops:
        heading = f"strict mode: {len(report.cpu_ops)} ops would leave {target.name}:"
        raise ConversionError("\n".join([heading, *fallbacks(report.cpu_ops, None)]))
    return report
