"""Saying when a file is poor, why, and what this target can do about it."""

from collections.abc import Iterator

from npubridge.options import Options
from npubridge.pipeline.prepare import Prepared
from npubridge.report import Report
from npubridge.report.data import PortEntry

_POOR_DB = {"float32": 60.0, "float16": 30.0}
_POOR_INTEGER_DB = 15.0
_WORST_LAYERS = 3
_CAUSE_DB = 6.0  # a rule that alone leaves no more than this above the result is a cause of it
_ENOUGH_SAMPLES = 100


def poor_outputs(
    model: Prepared, options: Options, report: Report, floor_db: float | None = None
) -> str | None:
    """A message on the outputs below the floor, with the causes and what to try."""
    if floor_db is None:
        exact = not model.kernels.quantized and not options.op_precision
        floor_db = _POOR_DB.get(report.precision if exact else "", _POOR_INTEGER_DB)
    poor = {
        port: port.snr_db
        for port in report.outputs
        if port.snr_db is not None and port.snr_db < floor_db
    }
    if not poor:
        return None
    text = f"Accuracy is below {floor_db:g} dB: {', '.join(map(_figure, poor))}."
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
    if fixes := list(_fixes(model, options, report, bool(worst))):
        text += f" Try {', or '.join(fixes)}."
    return text


def _figure(port: PortEntry) -> str:
    whose = "the worst part of " * bool(port.parts_snr_db)
    return f"{whose}{port.name!r} at {port.snr_db} dB"


def _fixes(model: Prepared, options: Options, report: Report, has_layers: bool) -> Iterator[str]:
    kernels = model.kernels
    if any(port.parts_snr_db and port.scale for port in report.outputs):
        yield "split_outputs=True"
    if options.weight_bits < 8:
        yield "weight_bits=8"
    if kernels.quantized or kernels.precision == "dynamic":
        if report.calibration_samples * model.batch_size < _ENOUGH_SAMPLES:
            yield "more real samples"
        if options.effort == "fast":
            yield 'effort="balanced"'
    if not kernels.quantized:
        return
    if "xnnpack" in kernels.target.lineage:
        yield 'precision="dynamic"'
    if kernels.default == "uint8":
        yield 'precision="int8"'
    if kernels.wider and options.mixed_precision_db is None:
        yield "`mixed_precision_db`" if kernels.precision == "mixed" else 'precision="mixed"'
    if has_layers:
        on_cpu = ", which then run on the CPU" * (not kernels.runs("float32"))
        yield f"`keep_float` for these layers{on_cpu}"
