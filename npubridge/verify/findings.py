"""The report on one signature of a written file."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from npubridge.errors import ConversionError
from npubridge.execute.samples import Role, Sample, picked
from npubridge.interface.module import Entry, Module
from npubridge.interface.sampling import sample_warnings
from npubridge.ir.interpret import affordable
from npubridge.quantize.graph import QuantizedGraph
from npubridge.quantize.measure import layer_errors
from npubridge.quantize.ranges import useful_ranges
from npubridge.report import Report
from npubridge.report.data import OpEntry, RuleEntry
from npubridge.report.text import counted
from npubridge.tflite.model import FileModel
from npubridge.tune.forms import Form
from npubridge.tune.score import cost
from npubridge.tune.search import Outcome
from npubridge.verify.advice import poor_outputs, source_warnings
from npubridge.verify.outputs import Measured, measured
from npubridge.verify.placement import placement_report
from npubridge.verify.reference import Tests, made_up_feed, references, rule_errors

_LAYER_SAMPLES = {"fast": 1, "balanced": 2, "best": 8}
_LAYER_WORK = 1e10  # multiply-accumulates
_INSPECTED_SAMPLES = 10
_FEW_TESTS = 8
_TOO_GOOD_DB = 100.0  # for rounded weights; only an input that misses them gives this


@dataclass(frozen=True)
class Written:
    typed: QuantizedGraph
    file: FileModel  # of one signature
    content: bytes  # of all


def tests_for(entry: Entry, outcome: Outcome) -> tuple[Tests, bool]:
    """Feeds with the source's results, and whether the float form is known to give those too."""
    if own := [(s, results) for s, results in outcome.tests.items() if s.signature == entry.prefix]:
        return references(entry, list(own))
    feed = made_up_feed(entry, outcome.form.program, outcome.recipe.ranges)
    return [(feed, entry.by_source(feed))], False


def findings(
    module: Module,
    entry: Entry,
    outcome: Outcome,
    written: Written,
    tests: Tests,
    samples: Sequence[Sample],
    is_random: bool,
) -> Report:
    form, options = outcome.form, entry.options
    report = placement_report(entry, form, written.file)
    with ThreadPoolExecutor(1) as aside:
        ops = aside.submit(_with_layer_errors, report.ops, module, entry, outcome, written, tests)
        found = measured(
            module, entry, outcome, (written.content, written.file), report.outputs, tests, samples
        )
    outputs = found.outputs
    if not samples and options.precision in ("float16", "dynamic"):
        outputs = tuple(
            replace(p, snr_db=None, max_error=None) if (p.snr_db or 0) > _TOO_GOOD_DB else p
            for p in outputs
        )
    by_rule = {
        rule.name: round(db, 1)
        for rule, db in rule_errors(module, entry, form, tests[0][0]).items()
    }

    def with_errors(entries: tuple[RuleEntry, ...]) -> tuple[RuleEntry, ...]:
        return tuple(replace(each, snr_db=by_rule.get(each.name)) for each in entries)

    names = [entry.prefix + name for name in entry.inputs]
    report = replace(
        report,
        file_bytes=len(written.content),
        outputs=outputs,
        ops=ops.result(),
        fusions=with_errors(report.fusions),
        rewrites=with_errors(report.rewrites),
        steps=tuple(outcome.steps),
        calibration_samples=len(samples),
        checked_samples=found.count if samples[1:] else 0,
        metric=found.metric,
        estimated_cost=round(cost(form.program, outcome.recipe, form.kernels, names)),
        notes=(*report.notes, *module.notes, *outcome.notes, *_notes(found, len(samples), form)),
    )
    warnings = [*report.warnings, *source_warnings(form), *outcome.warnings]
    if is_random:
        warnings.append("Calibration was random, so the file is for timing only. Do not ship it.")
    elif samples and form.kernels.quantized:
        warnings += sample_warnings(entry, len(samples), picked(samples, _INSPECTED_SAMPLES, *Role))
    poor = poor_outputs(entry, form.kernels, report, options.mixed_precision_db)
    return replace(report, warnings=(*warnings, *filter(None, [poor])))


def _notes(found: Measured, samples: int, form: Form) -> Iterator[str]:
    if not samples:
        yield "With no samples given, the error is measured on one random input."
    elif samples == 1:
        yield "With one sample given, the error is measured on what set the ranges."
    elif found.count < _FEW_TESTS and form.kernels.quantized:
        errors = [port.uncertainty_db for port in found.outputs if port.uncertainty_db]
        yield (
            f"Only {counted(found.count, 'sample')} could be kept apart to measure the error, so "
            f"it is uncertain by {f'at least {max(errors)}' if errors else 'several'} dB, and "
            "inputs beyond the calibrated ranges may fare far worse."
        )
    if found.frames:
        yield f"The error is taken from {found.frames} frames in a row, on the file's own state."


def _with_layer_errors(
    entries: tuple[OpEntry, ...],
    module: Module,
    entry: Entry,
    outcome: Outcome,
    written: Written,
    tests: Tests,
) -> tuple[OpEntry, ...]:
    if not outcome.form.kernels.quantized:
        return entries
    program, recipe = outcome.form.program, outcome.recipe
    ops = entry.ops(program)
    count = affordable(ops, _LAYER_WORK, 1, _LAYER_SAMPLES[module.options.effort])
    typed = QuantizedGraph(program, recipe, module.inputs, ops, simulate=True)
    useful = useful_ranges(program, recipe.types, outcome.seen)
    errors = layer_errors(typed, ops, [feed for feed, _ in tests[:count]], useful)
    ratios = {written.typed.typed[op]: each for op, each in errors.items()}
    return tuple(
        replace(each, snr_db=round(own[0], 1), own_snr_db=round(own[1], 1))
        if (own := ratios.get(op.output))
        else each
        for each, op in zip(entries, written.file.operators, strict=True)
    )


def enforce_floors(module: Module, form: Form, parts: Sequence[Report], whole: Report) -> None:
    """Raise if the file is below `min_snr_db` or `min_metric`. The error carries the report."""
    options = module.options
    for entry, part in zip(module.written, parts, strict=True):
        failure = None
        if options.min_snr_db is not None:
            failure = poor_outputs(entry, form.kernels, part, options.min_snr_db)
        if options.min_metric is not None and (part.metric or 0.0) < options.min_metric:
            failure = (
                f"The metric is {part.metric:.4g}, but `min_metric` is {options.min_metric:g}. "
                'Try more real samples, effort="best" or precision="mixed".'
            )
        if failure:
            where = f"In the signature {entry.key!r}: " * bool(entry.prefix)
            raise ConversionError(where + failure, report=whole)
