"""Loading the written file, measuring it against the float graph, and saying when it is poor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from npubridge.ir.interpret import interpret
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Interval, Tensor
from npubridge.pipeline.prepare import Prepared
from npubridge.quantize.calibrate import Sample
from npubridge.quantize.measure import decibels, energy
from npubridge.quantize.taps import Feed
from npubridge.report import Report
from npubridge.report.data import PortEntry
from npubridge.result import run_real
from npubridge.tflite.model import FileModel
from npubridge.tflite.runtime import Session

POOR_DB = {"float32": 60.0, "float16": 30.0}
_POOR_INTEGER_DB = 15.0
_WORST_LAYERS = 3


def by_source(model: Prepared, feeds: Sequence[Feed]) -> list[Sample]:
    """The feeds with what numpy computes from the graph as it was before any rule."""
    samples = []
    for feed in feeds:
        given = {
            port.name: port.from_file(x)
            for port, x in zip(model.inputs.values(), feed, strict=True)
        }
        results = interpret(model.source, given)
        samples.append(
            Sample(feed, [port.to_file(results[port.name]) for port in model.outputs.values()])
        )
    return samples


def made_up_feed(program: Program, ranges: Mapping[Tensor, Interval]) -> Feed:
    """Noise within each input's range, or 0 to 1. Integers are valid as indices or as divisors."""
    generator = np.random.default_rng(0)
    divides = any(
        op.op in ("floor_div", "floor_mod") and not op.inputs[1].is_constant for op in program.ops()
    )
    return [
        np.asarray(generator.uniform(*ranges.get(x, (0, 1)), x.shape), x.dtype)
        if x.dtype == "float32"
        else np.full(x.shape, divides, x.dtype)
        for x in program.inputs.values()
    ]


def measured_outputs(
    content: bytes, model: FileModel, report: Report, samples: Sequence[Sample]
) -> tuple[PortEntry, ...]:
    # XNNPACK runs some invalid files, so the builtin kernels must run this one too.
    run_real(Session(content, "builtin", model), report, samples[0].feed)
    session = Session(content, "xnnpack", model)
    sums, peaks = np.zeros((len(report.outputs), 2)), np.zeros(len(report.outputs))
    for sample in samples:
        for index, got in enumerate(run_real(session, report, sample.feed)):
            signal, error = _compared(sample.expected[index], got)
            sums[index] += energy(signal), energy(error)
            peaks[index] = max(peaks[index], np.abs(error).max(initial=0.0))
    return tuple(
        replace(entry, snr_db=round(decibels(*pair), 1), max_error=float(min(peak, 3e38)))
        for entry, pair, peak in zip(report.outputs, sums, peaks, strict=True)
    )


def _compared(wanted: Array, got: Array) -> tuple[Array, Array]:
    """The finite part of the signal, and the error there. A lost finite value is a vast error."""
    finite = np.isfinite(wanted)
    signal = wanted[finite].astype(np.float64)
    return signal, np.nan_to_num(got[finite] - signal, nan=3e38, posinf=3e38, neginf=3e38)


def poor_outputs(report: Report, floor_db: float | None = None) -> str | None:
    """A message on the outputs below the floor, with the worst layers and what to try."""
    floor_db = POOR_DB.get(report.precision, _POOR_INTEGER_DB) if floor_db is None else floor_db
    poor = [port for port in report.outputs if port.snr_db is not None and port.snr_db < floor_db]
    if not poor:
        return None
    figures = ", ".join(f"{port.name!r} at {port.snr_db} dB" for port in poor)
    text = f"Accuracy is below {floor_db:g} dB: {figures}."
    layers = sorted(
        (op for op in report.ops if op.own_snr_db is not None), key=lambda op: op.own_snr_db or 0
    )
    if worst := [f"{op.sources[0]!r} ({op.op}, {op.own_snr_db} dB)" for op in layers if op.sources]:
        text += (
            f" The worst layers are {', '.join(worst[:_WORST_LAYERS])}. Try more real samples, "
            'effort="best", precision="int16", `mixed_precision_db`, or `keep_float` for these.'
        )
    return text
