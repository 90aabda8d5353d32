"""Running the written file, and measuring it against the source on samples that chose nothing."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from npubridge.execute.runner import run_all
from npubridge.execute.samples import Feed, Sample
from npubridge.interface.module import Entry, Module
from npubridge.ir.interpret import affordable
from npubridge.ir.tensor import Array, Tensor
from npubridge.quantize.figure import Meter, standard_error
from npubridge.quantize.graph import QuantizedGraph
from npubridge.report.data import PortEntry
from npubridge.tflite.model import FileModel
from npubridge.tflite.runtime import Backend, Session
from npubridge.tflite.writer import write
from npubridge.tune.evaluate import metric_of
from npubridge.tune.search import Outcome
from npubridge.verify.reference import Outputs, Tests, worst_agreement_db
from npubridge.verify.tasks import task_figures

Run = Callable[[Feed], Outputs]
_OWN_SAMPLES = 2  # on which the file itself is compared with its copy
_CHANCE = 2.0  # the file's noise can be this many times the copy's by chance
_SLOW_WORK = 4e9  # int16 multiply-accumulates, past which one sample must do
_SEQUENCE_WORK = 2e11  # multiply-accumulates for all frames of a sequence
_SAME_STATE_DB = 60.0
_METER_SAMPLES = 32


@dataclass(frozen=True)
class Measured:
    outputs: tuple[PortEntry, ...]
    metric: float | None
    count: int  # of the samples that were scored
    frames: int = 0  # that ran in a row, on the file's own state


def measured(
    module: Module,
    entry: Entry,
    outcome: Outcome,
    written: tuple[bytes, FileModel],
    ports: Sequence[PortEntry],
    tests: Tests,
    samples: Sequence[Sample],
) -> Measured:
    """Each output's error on the test samples.

    The file's ranges include those samples, which would flatter it. So they run through a copy
    whose ranges leave them out. A few also run through the file, to catch faults of its own.
    """
    content, file = written
    slow = sum(op.macs for op in file.operators if op.output.dtype == "int16") > _SLOW_WORK
    feeds, key = [feed for feed, _ in tests], entry.key if entry.prefix else None

    def own(backend: Backend) -> Run:
        return _runner(entry, Session(content, backend, file, key), file)

    copy = None
    if outcome.test_recipe and outcome.form.kernels.quantized:
        typed = QuantizedGraph(
            outcome.form.program, outcome.test_recipe, module.inputs, simulate=True
        )
        copy = typed.model(entry.inputs, entry.outputs, entry.prefix)
    # XNNPACK runs some invalid files, so the builtin kernels must run this one too.
    of_file = [own("builtin")(feeds[0])]
    frames = _sequence(entry, tests, samples)
    if not slow or not copy:
        of_file = list(
            map(own("xnnpack"), feeds if not copy and not frames else feeds[:_OWN_SAMPLES])
        )
    if frames:
        run = _runner(entry, Session(write(copy), model=copy), copy) if copy else own("xnnpack")
        by_frame = _rolled_out(entry, run, frames, feeds)
        tests = [(feed, wanted) for feed, wanted in tests if id(feed) in by_frame]
        results = [by_frame[id(feed)] for feed, _ in tests]
        of_file = of_file[: len(tests)] if copy else []
    else:
        results = _in_blocks(entry, copy, feeds) if copy else of_file
    expected = [wanted for _, wanted in tests]
    outputs = tuple(
        _with_errors(
            entry,
            port,
            outcome.form.program.outputs[name],
            *([each[name] for each in side] for side in (expected, results, of_file)),
            is_sequence=bool(frames),
        )
        for port in ports
        for name in [entry.prefix + port.name]
    )
    scores = map(partial(metric_of, module), results, expected)
    metric = statistics.fmean(scores) if module.options.metric else None
    return Measured(outputs, metric, len(tests), len(frames))


def _states(entry: Entry) -> dict[str, str]:
    """The output that feeds each state, by their names in the module."""
    return {entry.prefix + n: entry.prefix + p.state for n, p in entry.inputs.items() if p.state}


def _sequence(entry: Entry, tests: Tests, samples: Sequence[Sample]) -> Sequence[Sample]:
    """The samples up to the last affordable test, if each has the state that the last left."""
    if not entry.has_state or not samples:
        return ()
    places = {id(sample): index for index, sample in enumerate(samples)}
    states, (feed, wanted) = _states(entry), tests[0]
    left = {name: wanted[output] for name, output in states.items()}
    following = samples[places[id(feed)] + 1 :][:1]
    # A step that leaves its state as it was, as on a cache that is filled already, shows no order.
    if worst_agreement_db(left, feed) >= _SAME_STATE_DB or any(
        worst_agreement_db(left, after) < _SAME_STATE_DB for after in following
    ):
        return ()
    most = affordable(entry.source.ops(), _SEQUENCE_WORK, 16, len(samples))
    return samples[: max((n + 1 for f, _ in tests if (n := places[id(f)]) < most), default=0)]


def _rolled_out(
    entry: Entry, run: Run, frames: Sequence[Sample], kept: Sequence[Feed]
) -> dict[int, Outputs]:
    state: Feed = {}
    states, found, wanted = _states(entry), {}, set(map(id, kept))
    for frame in frames:
        results = run({**frame, **state})
        state = {name: results[output] for name, output in states.items()}
        if id(frame) in wanted:
            found[id(frame)] = results
    return found


def _stored(entry: Entry, file: FileModel, feed: Feed) -> dict[str, Array]:
    return {
        name: x.quant.encode(value)
        if x.quant and value.dtype.kind == "f"
        else value.astype(x.dtype)
        for name, x in file.inputs.items()
        for value in [feed[entry.prefix + name]]
    }


def _real(entry: Entry, file: FileModel, values: Sequence[Array]) -> Outputs:
    return {
        entry.prefix + name: x.quant.decode(value)
        if x.quant and dtype == "float32"
        else value.astype(dtype)
        for (name, x), value in zip(file.outputs.items(), values, strict=True)
        for dtype in [entry.outputs[name].source_dtype]
    }


def _runner(entry: Entry, session: Session, file: FileModel) -> Run:
    return lambda feed: _real(entry, file, session.run([*_stored(entry, file, feed).values()]))


def _in_blocks(entry: Entry, file: FileModel, feeds: Sequence[Feed]) -> list[Outputs]:
    outputs = list(file.outputs.values())
    results = run_all(file.inputs, outputs, [_stored(entry, file, feed) for feed in feeds])
    return [_real(entry, file, [values[x] for x in outputs]) for values in results]


def _with_errors(
    entry: Entry,
    port: PortEntry,
    tensor: Tensor,
    wanted: Sequence[Array],
    got: Sequence[Array],
    of_file: Sequence[Array],
    *,
    is_sequence: bool,
) -> PortEntry:
    meter = Meter(tensor, wanted[:_METER_SAMPLES])
    energies = np.array(list(map(meter.energies, wanted, got)))
    total = energies.sum(axis=0)
    if of_file:
        in_file = sum(map(meter.energies, wanted, of_file), np.zeros_like(total))
        noise = energies[..., 1]
        # In a sequence the copy had another state than the file, so any frame's noise is usual.
        usual = len(of_file) * noise.max(axis=0) if is_sequence else noise[: len(of_file)].sum(0)
        excess = in_file[:, 1] - _CHANCE * usual
        total[:, 1] += np.maximum(excess, 0) * len(wanted) / len(of_file)
    pairs = (*zip(wanted, got, strict=True), *zip(wanted, of_file, strict=False))
    parts, varying = meter.parts_db(total), meter.varying_db(total)
    error, layout = standard_error(meter.snr_db, energies), entry.outputs[port.name]
    tasks: Mapping[str, float] = task_figures(
        entry.source.outputs[port.name],
        *([layout.from_file(x) for x in side] for side in (wanted, got)),
    )
    return replace(
        port,
        snr_db=round(meter.snr_db(total), 1),
        parts_snr_db=tuple(round(each, 1) for each in parts) if parts[1:] else (),
        varying_snr_db=varying and round(varying, 1),
        uncertainty_db=round(error, 1) if len(wanted) > 1 else None,
        max_error=max(float(np.abs(meter.compared(*pair)[1]).max()) for pair in pairs),
        agreement=tasks.get("agreement"),
        cosine=tasks.get("cosine"),
        equal_share=tasks.get("equal_share"),
    )
