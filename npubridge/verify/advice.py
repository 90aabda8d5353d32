"""Saying when a file is poor, why, and what this target can do about it."""

from collections.abc import Iterator

from npubridge.interface.module import Entry
from npubridge.ir.tensor import QUANTIZED
from npubridge.quantize.precision import keeps_source_weights
from npubridge.report import Report
from npubridge.report.data import PortEntry
from npubridge.report.text import counted
from npubridge.targets.kernels import Kernels
from npubridge.tune.forms import Form
from npubridge.tune.score import POOR_DB

_POOR_DB = {"float32": 60.0, "float16": 30.0}
_WORST_OUTPUTS = 5  # that a message names
_WORST_LAYERS = 3
_CAUSE_DB = 6.0  # a rule that alone leaves no more than this above the result is a cause of it
_ENOUGH_SAMPLES = 100


def poor_outputs(
    entry: Entry, kernels: Kernels, report: Report, floor_db: float | None = None
) -> str | None:
    """A message on the outputs below the floor, with the causes and what to try."""
    if floor_db is None:
        exact = not kernels.quantized and not entry.options.op_precision
        floor_db = _POOR_DB.get(report.precision if exact else "", POOR_DB)
    poor = {
        port: port.snr_db
        for port in report.outputs
        if port.snr_db is not None and port.snr_db < floor_db
    }
    if not poor:
        return None
    named = sorted(poor, key=poor.__getitem__)[:_WORST_OUTPUTS]
    figures = ", ".join(_figure(port) for port in poor if port in named)
    more = len(poor) - len(named)
    text = f"Accuracy is below {floor_db:g} dB: {figures}{f', and {more} more' * bool(more)}."
    rules = [
        f"{rule.name!r} alone leaves {rule.snr_db} dB"
        for rule in (*report.fusions, *report.rewrites)
        if rule.snr_db is not None and rule.snr_db < min(poor.values()) + _CAUSE_DB
    ]
    if rules:
        return (
            f"{text} Rounding is not the cause: in float, the rule {', and '.join(rules)}. "
            "Correct it if it is yours, or else keep its nodes from it with `keep_float`."
        )
    layers = sorted(
        (op for op in report.ops if op.own_snr_db is not None), key=lambda op: op.own_snr_db or 0
    )
    if worst := [f"{op.sources[0]!r} ({op.op}, {op.own_snr_db} dB)" for op in layers if op.sources]:
        text += f" The worst layers are {', '.join(worst[:_WORST_LAYERS])}."
    if fixes := list(_fixes(entry, kernels, report, bool(worst))):
        text += f" Try {', or '.join(fixes)}."
    return text


def _figure(port: PortEntry) -> str:
    whose = "the worst part of " * bool(port.parts_snr_db)
    if port.equal_share is not None:
        return f"{port.name!r}, with {port.equal_share:.0%} of its values equal"
    if port.snr_db == port.varying_snr_db and port.snr_db not in port.parts_snr_db:
        whose = "what varies in "
    top = "" if port.agreement is None else f" (the top class agrees in {port.agreement:.0%})"
    return f"{whose}{port.name!r} at {port.snr_db} dB{top}"


def _fixes(entry: Entry, kernels: Kernels, report: Report, has_layers: bool) -> Iterator[str]:
    options = entry.options
    if any(port.parts_snr_db and port.scale for port in report.outputs):
        yield "split_outputs=True"
    if options.weight_bits < 8:
        yield "weight_bits=8"
    if kernels.quantized or kernels.precision == "dynamic":
        if report.calibration_samples * entry.batch_size < _ENOUGH_SAMPLES:
            yield "more real samples"
        if options.effort == "fast":
            yield 'effort="balanced"'
    if not kernels.quantized:
        return
    if kernels.target.weight_formats.dynamic:
        yield 'precision="dynamic"'
    if kernels.default == "uint8":
        yield 'precision="int8"'
    if kernels.wider and options.mixed_precision_db is None:
        yield "`mixed_precision_db`" if kernels.precision == "mixed" else 'precision="mixed"'
    if has_layers:
        on_cpu = ", which then run on the CPU" * (not kernels.runs("float32"))
        yield f"`keep_float` for these layers{on_cpu}"


def source_warnings(form: Form) -> Iterator[str]:
    """Where the file cannot keep the scales that its source has."""
    precision = form.kernels.default
    given = {op.attrs["quant"].dtype for op in form.program.ops() if op.op == "pin"}
    if precision in ("int8", "uint8") and "int16" in given:
        yield (
            f"The source has int16 activations, but the ops compute in {precision}, with a "
            'requantize on each side. Use precision="int16" to keep its scales.'
        )
    kept = keeps_source_weights(form.program, precision) if precision in QUANTIZED else []
    if lost := kept.count(False):
        yield (
            f"The weights of {counted(lost, 'op')} are on a grid that {precision} cannot hold, so "
            "they are rounded again. int8 keeps symmetric weights, and uint8 those with one scale."
        )
