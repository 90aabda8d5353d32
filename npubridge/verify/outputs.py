"""Running the written file, and measuring it against the source on samples that it never saw."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npubridge.ir.interpret import work
from npubridge.ir.tensor import Array
from npubridge.pipeline.prepare import Prepared
from npubridge.pipeline.recipes import Decision
from npubridge.quantize.calibrate import Sample
from npubridge.quantize.measure import decibels, energy
from npubridge.quantize.realize import QuantizedGraph
from npubridge.quantize.store import Store
from npubridge.quantize.taps import Feed
from npubridge.report import Report
from npubridge.report.data import PortEntry
from npubridge.report.entries import port_entry
from npubridge.result import run_real
from npubridge.tflite.model import FileModel
from npubridge.tflite.runtime import Session
from npubridge.tflite.writer import write
from npubridge.verify.reference import by_source, compared, unlike_parts

Run = Callable[[Feed], list[Array]]
_OWN_SAMPLES = 2  # on which the file itself is compared with its copy
_CHANCE = 2.0  # the file's noise can be this many times the copy's by chance
_SLOW_WORK = 4e9  # int16 multiply-accumulates, past which one sample must do
_SEQUENCE_WORK = 2e10  # multiply-accumulates that numpy may spend on a sequence


@dataclass
class _Errors:
    """Of one output: the energies of signal and error in each part, and the largest error."""

    parts: list[Array]  # which elements belong to each; empty if the output is judged whole
    signal: Array
    noise: Array
    peak: float = 0.0

    def add(self, wanted: Array, got: Array) -> None:
        for index, part in enumerate(self.parts or [np.ones(wanted.shape, bool)]):
            signal, error = compared(wanted[part], got[part])
            self.signal[index] += energy(signal)
            self.noise[index] += energy(error)
            self.peak = max(self.peak, float(np.abs(error).max(initial=0.0)))


def measured_outputs(
    decision: Decision, content: bytes, file: FileModel, report: Report, samples: Sequence[Sample]
) -> tuple[PortEntry, ...]:
    """Each output's error on the held-out samples.

    The file's ranges include those samples, which would flatter it. So they run through a copy
    whose ranges leave them out. A few also run through the file, to catch faults of its own.
    """
    slow = sum(op.macs for op in file.operators if op.output.dtype == "int16") > _SLOW_WORK
    # XNNPACK runs some invalid files, so the builtin kernels must run this one too.
    own = _runner(Session(content, "builtin", file), report)
    if not slow:
        own(samples[0].feed)
        own = _runner(Session(content, "xnnpack", file), report)
    parts = list(unlike_parts(decision.model, samples))
    copy = _held_out_runner(decision, report)
    if copy is None:
        return _entries(report, _errors(parts, samples, (own(each.feed) for each in samples)))
    results = [copy(each.feed) for each in samples]
    errors = _errors(parts, samples, results)
    few = samples[: 1 if slow else _OWN_SAMPLES]
    of_file = _errors(parts, few, (own(each.feed) for each in few))
    for total, in_file, in_copy in zip(errors, of_file, _errors(parts, few, results), strict=True):
        excess = np.maximum(in_file.noise - _CHANCE * in_copy.noise, 0)
        total.noise += excess * len(samples) / len(few)
        total.peak = max(total.peak, in_file.peak)
    return _entries(report, errors)


def over_sequence(
    decision: Decision, content: bytes, report: Report, store: Store
) -> tuple[tuple[PortEntry, ...], int]:
    """The errors when the file and the source each run on their own state, and the frames run."""
    model = decision.model
    run = _held_out_runner(decision, report) or _runner(Session(content), report)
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


def _held_out_runner(decision: Decision, report: Report) -> Run | None:
    """Runs a copy of the file whose ranges leave out the held-out samples."""
    model = decision.model
    if decision.check_recipe is None or not model.kernels.quantized:
        return None
    file = QuantizedGraph(model.program, decision.check_recipe, model.inputs, simulate=True).model(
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
    errors = [_Errors(each, *np.zeros((2, len(each) or 1))) for each in parts]
    for sample, values in zip(samples, results, strict=False):
        for each, wanted, got in zip(errors, sample.expected, values, strict=False):
            each.add(wanted, got)
    return errors


def _entries(report: Report, errors: Sequence[_Errors]) -> tuple[PortEntry, ...]:
    entries = []
    for entry, each in zip(report.outputs, errors, strict=True):
        ratios = tuple(
            round(decibels(*pair), 1) for pair in zip(each.signal, each.noise, strict=True)
        )
        parts = ratios if each.parts else ()
        entries.append(
            replace(entry, snr_db=min(ratios), parts_snr_db=parts, max_error=min(each.peak, 3e38))
        )
    return tuple(entries)
