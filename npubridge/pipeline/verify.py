"""Loading the written file, measuring it against the float graph, and saying when it is poor."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from npubridge.ir.interpret import interpret
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Interval, Tensor
from npubridge.pipeline.prepare import Prepared
from npubridge.quantize.calibrate import Calibration, Sample
from npubridge.quantize.measure import decibels, energy
from npubridge.quantize.taps import Feed
from npubridge.report import Report
from npubridge.report.data import PortEntry
from npubridge.result import run_real
from npubridge.tflite.model import FileModel
from npubridge.tflite.runtime import Session

POOR_DB = {"float32": 60.0, "float16": 30.0}
_POOR_INTEGER_DB = 15.0
_ENOUGH_SAMPLES = 16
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


def sample_warnings(model: Prepared, calibration: Calibration) -> Iterator[str]:
    batch = min((port.source_shape[:1] or (1,))[0] for port in model.inputs.values())
    count = calibration.seen.count * batch
    if count < _ENOUGH_SAMPLES:
        yield f"Only {count} calibration samples are too few for sound ranges. Use about 100."
    for index, port in enumerate(model.inputs.values()):
        if port.source_dtype != "float32" or len(port.source_shape) != 4:
            continue
        given = calibration.fitting[0].feed[index]
        if port.mean:
            pixels = given + port.pixel_offset
            if pixels.min() < -1 or pixels.max() > 256 or 0 < pixels.max() < 2:
                yield (
                    f"With this `mean` and `std`, the first sample for {port.name!r} has pixels of "
                    f"{pixels.min():.3g} to {pixels.max():.3g}. Give both in units of 0 to 255, "
                    "and `io_dtype` by name if this input is not an image."
                )
        values = port.from_file(given)
        if values.min() >= 0 and 64 < values.max() <= 255:
            yield (
                f"The samples for {port.name!r} look like unnormalised pixels, 0 to 255. If the "
                "model was trained on normalised images, normalise them alike."
            )
