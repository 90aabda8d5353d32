"""Running the written file, and measuring it against the source on samples that it never saw."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npubridge.ir.tensor import Array
from npubridge.pipeline.prepare import Prepared
from npubridge.pipeline.recipes import Decision
from npubridge.pipeline.reference import by_source, compared, unlike_parts, work
from npubridge.quantize.calibrate import Sample
from npubridge.quantize.measure import decibels, energy
from npubridge.quantize.realize import Realized
from npubridge.quantize.store import Store
from npubridge.quantize.taps import Feed
from npubridge.report import Report
from npubridge.report.data import PortEntry
from npubridge.report.entries import port_entry
from npubridge.result import run_real
from npubridge.tflite.model import FileModel
from npubridge.tflite.runtime import Session
from npubridge.tflite.writer import write

Run = Callable[[Feed], list[Array]]
_OWN_SAMPLES = 2  # on which the file itself is compared with its unseeing copy
_SLOW_WORK = 4e9  # int16 multiply-accumulates, past which one sample must do
_SEQUENCE_WORK = 2e10


@dataclass
class _Errors:
    """Of one output: the energies of signal and error in each part, and the largest error."""

    parts: list[Array]
    sums: Array
    peak: float = 0.0

    def add(self, wanted: Array, got: Array) -> None:
        for index, part in enumerate(self.parts or [np.ones(wanted.shape, bool)]):
            signal, error = compared(wanted[part], got[part])
            self.sums[index] += energy(signal), energy(error)
            self.peak = max(self.peak, float(np.abs(error).max(initial=0.0)))


def measured_outputs(
    decision: Decision, content: bytes, file: FileModel, report: Report, samples: Sequence[Sample]
) -> tuple[PortEntry, ...]:
    """The ranges of the file hold all samples, so a copy whose ranges do not is what is measured.

    Where the file itself does worse on the same samples, its figure counts.
    """
    slow = sum(op.macs for op in file.operators if op.output.dtype == "int16") > _SLOW_WORK
    # XNNPACK runs some invalid files, so the builtin kernels must run this one too.
    own = _runner(Session(content, "builtin", file), report)
    if not slow:
        own(samples[0].feed)
        own = _runner(Session(content, "xnnpack", file), report)
    parts = list(unlike_parts(decision.model, samples))
    copy = _unseeing(decision, report)
    if copy is None:
        return _entries(report, _errors(parts, samples, (own(each.feed) for each in samples)))
    few = samples[: 1 if slow else _OWN_SAMPLES]
    results = [copy(each.feed) for each in samples]
    errors, theirs = _errors(parts, samples, results), _errors(parts, few, results)
    for total, other, mine in zip(
        errors, theirs, _errors(parts, few, (own(each.feed) for each in few)), strict=True
    ):
        total.sums[:, 1] += (
            np.maximum(mine.sums[:, 1] - 2 * other.sums[:, 1], 0) * len(samples) / len(few)
        )
        total.peak = max(total.peak, mine.peak)
    return _entries(report, errors)


def over_sequence(
    decision: Decision, content: bytes, report: Report, store: Store
) -> tuple[tuple[PortEntry, ...], int]:
    """The errors when the file and the source each run on their own state, and the frames run."""
    model = decision.model
    run = _unseeing(decision, report) or _runner(Session(content), report)
    count = min(len(store), max(16, int(_SEQUENCE_WORK / work(model.source))))
    frames = replace(store, offsets=store.offsets[:count])
    wanted = [
        Sample([], each)
        for each in _rolled_out(model, frames, lambda feed: by_source(model, feed).expected)
    ]
    parts = list(unlike_parts(model, wanted))
    return _entries(report, _errors(parts, wanted, _rolled_out(model, frames, run))), count


def _rolled_out(model: Prepared, frames: Store, run: Run) -> Iterator[list[Array]]:
    results: dict[str, Array] = {}
    for frame in frames:
        pairs = zip(model.inputs.values(), frame, strict=True)
        values = run([results.get(port.state, x) if port.state else x for port, x in pairs])
        results = dict(zip(model.outputs, values, strict=True))
        yield values


def _runner(session: Session, report: Report) -> Run:
    return lambda feed: run_real(session, report, feed)


def _unseeing(decision: Decision, report: Report) -> Run | None:
    model = decision.model
    if decision.unseeing is None or not model.kernels.quantized:
        return None
    file = Realized(model.program, decision.unseeing, model.inputs, simulate=True).model(
        model.outputs
    )
    inputs, outputs = (
        tuple(map(port_entry, ports.values(), tensors.values()))
        for ports, tensors in ((model.inputs, file.inputs), (model.outputs, file.outputs))
    )
    return _runner(
        Session(write(file), "xnnpack", file), replace(report, inputs=inputs, outputs=outputs)
    )


def _errors(
    parts: Sequence[list[Array]], samples: Sequence[Sample], results: Iterable[list[Array]]
) -> list[_Errors]:
    errors = [_Errors(each, np.zeros((len(each) or 1, 2))) for each in parts]
    for sample, values in zip(samples, results, strict=False):
        for each, wanted, got in zip(errors, sample.expected, values, strict=False):
            each.add(wanted, got)
    return errors


def _entries(report: Report, errors: Sequence[_Errors]) -> tuple[PortEntry, ...]:
    entries = []
    for entry, each in zip(report.outputs, errors, strict=True):
        ratios = tuple(round(decibels(*pair), 1) for pair in each.sums)
        parts = ratios if each.parts else ()
        entries.append(
            replace(entry, snr_db=min(ratios), parts_snr_db=parts, max_error=min(each.peak, 3e38))
        )
    return tuple(entries)
