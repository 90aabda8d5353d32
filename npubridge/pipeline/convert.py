"""The steps of a conversion, in order."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace

from threadpoolctl import threadpool_limits

from npubridge import fusions, progress
from npubridge.errors import ConversionError
from npubridge.execute.samples import (
    GUIDE_ROLES,
    ROLES_IN_TURN,
    Sample,
    SampleFile,
    assign_roles,
    by_signature,
    stored,
)
from npubridge.interface.module import Entry, Module
from npubridge.interface.padding import padded_samples
from npubridge.interface.sampling import file_feeds
from npubridge.metadata.own import serialize
from npubridge.options.signatures import in_signature
from npubridge.pipeline.prepare import Job, prepare, translated
from npubridge.pipeline.suspects import faulty_rule
from npubridge.quantize.graph import QuantizedGraph
from npubridge.report import Report, joined
from npubridge.report.data import Provenance
from npubridge.result import Result
from npubridge.samples.feeds import is_random
from npubridge.targets.finishing import finished
from npubridge.tflite.model import FileModel
from npubridge.tune.search import Outcome, search
from npubridge.tune.unsampled import from_source_scales, with_stand_ins
from npubridge.verify.findings import Written, enforce_floors, findings, tests_for
from npubridge.verify.placement import placement_report, with_vela_memory

_SAMPLES_IN_MEMORY = 2**22  # bytes


def predict(jobs: Sequence[Job]) -> Report:
    """Where each op would run, without samples and without a file."""
    module = prepare(translated(jobs))
    outcome, parts = with_stand_ins(module), {}
    for entry, file in zip(module.entries, _files(module, outcome)[1], strict=True):
        report = placement_report(entry, outcome.form, file)
        inputs, outputs = (
            tuple(replace(port, scale=None, zero_point=None) for port in side)
            for side in (report.inputs, report.outputs)
        )
        notes = (*report.notes, *module.notes)
        parts[entry.key or ""] = replace(report, inputs=inputs, outputs=outputs, notes=notes)
    return joined(parts)


def convert(jobs: Sequence[Job], origin: Provenance | None = None) -> Result:
    # Work is spread over the cores by sample, which gives the same bytes on any number of them.
    with (
        threadpool_limits(1),
        progress.reporting(jobs[0].options.progress),
        tempfile.SpooledTemporaryFile(_SAMPLES_IN_MEMORY) as file,
    ):
        entries = translated(jobs)
        return _converted(entries, jobs, _read(entries, jobs, SampleFile(file)), origin, [])


def _read(entries: Sequence[Entry], jobs: Sequence[Job], file: SampleFile) -> list[Sample]:
    if lacking := [job.key for job in jobs if job.samples is None]:
        if len(lacking) < len(jobs):
            raise ConversionError(
                f"the signatures {lacking} have no `calibration`, but others have. Give samples "
                "for each, or for none."
            )
        return []
    progress.stage("Reading the samples")
    samples = []
    for entry, job in zip(entries, jobs, strict=True):
        assert job.samples is not None
        with in_signature(job.key):
            own = stored(file_feeds(entry, job.samples), file, entry.prefix)
        assign_roles(own, GUIDE_ROLES if entry.is_guide else ROLES_IN_TURN)
        samples += own
    return samples


def _converted(
    entries: tuple[Entry, ...],
    jobs: Sequence[Job],
    samples: list[Sample],
    origin: Provenance | None,
    notes: list[str],
) -> Result:
    progress.span(0.05, 0.1)
    module, given = prepare(entries), by_signature(samples)
    module.notes.extend(notes)
    extended = [
        sample
        for own in given.values()
        for sample in (
            *own,
            *(
                padded_samples(module.program, own, module.notes)
                if module.kernels.quantized
                else ()
            ),
        )
    ]
    outcome = search(module, extended) if samples else from_source_scales(module)
    progress.span(0.88, 1.0)
    progress.stage("Writing and verifying")
    tests = [tests_for(entry, outcome) for entry in module.written]
    for entry, (own, agrees) in zip(module.written, tests, strict=True):
        if not agrees and (name := faulty_rule(module, entry, *own[0])):
            with fusions.withholding(name):
                note = f"The rewrite {name!r} is left out, since it changed the float result."
                return _converted(entries, jobs, samples, origin, [*notes, note])
    typed, files = _files(module, outcome)
    content = serialize(module, files, origin)
    parts = {
        entry.key or "": findings(
            module,
            entry,
            outcome,
            Written(typed, file, content),
            own,
            given.get(entry.prefix, []),
            is_random(job.samples),
        )
        for entry, job, file, (own, _) in zip(module.written, jobs, files, tests, strict=False)
    }
    report = joined(parts, file_bytes=len(content), provenance=origin)
    enforce_floors(module, outcome.form, list(parts.values()), report)
    for program in (module.program, outcome.form.fused, outcome.form.program):
        program.dismantle()
    return Result(content, with_vela_memory(report, content, module.options))


def _files(module: Module, outcome: Outcome) -> tuple[QuantizedGraph, list[FileModel]]:
    typed = QuantizedGraph(outcome.form.program, outcome.recipe, module.inputs)
    files = (
        typed.model(each.inputs, each.outputs, each.prefix, module.handovers)
        for each in module.written
    )
    return typed, [finished(file, module.options.target) for file in files]
