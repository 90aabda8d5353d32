"""The steps of a conversion, in order."""

import tempfile
from dataclasses import replace

from threadpoolctl import threadpool_limits

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.interface.sampling import file_feeds, sample_warnings
from npubridge.ir.tensor import Tensor
from npubridge.metadata.own import serialize
from npubridge.options import Options
from npubridge.pipeline import recipes
from npubridge.pipeline.prepare import prepare
from npubridge.pipeline.recipes import Decision
from npubridge.quantize.calibrate import Sample
from npubridge.quantize.measure import layer_errors
from npubridge.quantize.ranges import demands
from npubridge.quantize.realize import QuantizedGraph
from npubridge.quantize.store import Store
from npubridge.report import Report
from npubridge.report.data import RuleEntry, Step
from npubridge.result import Result
from npubridge.samples.feeds import Samples
from npubridge.targets.finishing import finished
from npubridge.verify.advice import poor_outputs
from npubridge.verify.outputs import measured_outputs, over_sequence
from npubridge.verify.placement import placement_report, with_vela_memory
from npubridge.verify.reference import by_source, made_up_feed, references, rule_errors

_LAYER_SAMPLES = {"fast": 1, "balanced": 2, "best": 8}
_INSPECTED_FEEDS = 8
_SAMPLES_IN_MEMORY = 2**22  # bytes
_TOO_GOOD_DB = 100.0  # for rounded weights; only an input that misses them gives this


def predict(graph: Graph, options: Options) -> Report:
    """Where each op would run, without samples and without a file."""
    model = prepare(graph, options)
    typed = QuantizedGraph(model.program, recipes.with_stand_ins(model, options), model.inputs)
    file = finished(typed.model(model.outputs), options.target)
    report = placement_report(model, options, file, {})
    inputs, outputs = (
        tuple(replace(port, scale=None, zero_point=None) for port in side)
        for side in (report.inputs, report.outputs)
    )
    return replace(report, inputs=inputs, outputs=outputs)


def convert(graph: Graph, options: Options, samples: Samples | None) -> Result:
    # The matrices are small: more threads only wait for each other, for long on a busy machine.
    with threadpool_limits(1):
        return _converted(graph, options, samples)


def _converted(graph: Graph, options: Options, samples: Samples | None) -> Result:
    model = prepare(graph, options)
    if samples is None:
        return _written(recipes.from_source_scales(model, options), options, None)
    with tempfile.SpooledTemporaryFile(_SAMPLES_IN_MEMORY) as file:
        store = Store.of(file_feeds(model, options, samples), file, len(model.inputs))
        decision = recipes.from_samples(model, options, store)
        if isinstance(samples, str) and samples == "random":
            decision.warnings.append(
                "Calibration was random, so the file is for timing only. Do not ship it."
            )
        elif model.kernels.quantized:
            few = list(store.some(_INSPECTED_FEEDS, _INSPECTED_FEEDS // 4))
            decision.warnings += sample_warnings(model, len(store), few)
        del model
        return _written(decision, options, store)


def _written(decision: Decision, options: Options, store: Store | None) -> Result:
    options.progress("Writing and verifying")
    model, found = decision.model, decision.calibration
    checks = references(model, found.checks) if found else [_made_up_sample(decision)]
    typed = QuantizedGraph(model.program, decision.recipe, model.inputs)
    file = finished(typed.model(model.outputs), options.target)
    report = placement_report(model, options, file, _layer_errors(decision, typed, checks, options))
    content = serialize(model, options, file)
    outputs = measured_outputs(decision, content, file, report, checks)
    checked, notes = (
        len(checks) if store and store.held_out else 0,
        [*report.notes, *decision.notes],
    )
    if store and any(port.state for port in model.inputs.values()):
        outputs, checked = over_sequence(decision, content, report, store)
        notes.append(f"The error is that of {checked} frames in a row, on the file's own state.")
    elif not store:
        notes.append("With no samples given, the error is measured on one random input.")
        if options.precision in ("float16", "dynamic"):
            outputs = tuple(
                replace(p, snr_db=None, max_error=None) if (p.snr_db or 0) > _TOO_GOOD_DB else p
                for p in outputs
            )
    elif not checked:
        notes.append("With one sample given, the error is measured on what set the ranges.")
    by_rule = {rule.name: round(db, 1) for rule, db in rule_errors(model, checks[0]).items()}

    def measured(entries: tuple[RuleEntry, ...]) -> tuple[RuleEntry, ...]:
        return tuple(replace(each, snr_db=by_rule.get(each.name)) for each in entries)

    report = replace(
        report,
        file_bytes=len(content),
        outputs=outputs,
        fusions=measured(report.fusions),
        rewrites=measured(report.rewrites),
        steps=tuple(Step(each.name, each.gain_db, each.kept) for each in decision.steps),
        calibration_samples=len(store or ()),
        checked_samples=checked,
        notes=tuple(notes),
    )
    if options.min_snr_db is not None and (
        failure := poor_outputs(model, options, report, options.min_snr_db)
    ):
        raise ConversionError(failure)
    poor = poor_outputs(model, options, report, options.mixed_precision_db)
    report = replace(report, warnings=(*report.warnings, *decision.warnings, *filter(None, [poor])))
    for program in (model.program, model.whole):
        program.dismantle()
    return Result(content, with_vela_memory(report, content, options))


def _layer_errors(
    decision: Decision, typed: QuantizedGraph, checks: list[Sample], options: Options
) -> dict[Tensor, tuple[float, float]]:
    if not decision.model.kernels.quantized:
        return {}
    program, recipe, found = decision.model.program, decision.recipe, decision.calibration
    demand = demands(program, recipe.types, found.seen if found else None)
    feeds = [sample.feed for sample in checks[: _LAYER_SAMPLES[options.effort]]]
    errors = layer_errors(
        QuantizedGraph(program, recipe, decision.model.inputs, simulate=True), feeds, demand
    )
    return {typed.typed[op]: each for op, each in errors.items()}


def _made_up_sample(decision: Decision) -> Sample:
    model, known = decision.model, decision.recipe.ranges
    inputs = model.program.inputs.values()
    given = {t: known[t] for t in inputs if t in known and _has_source_scale(t)}
    noise = zip(model.inputs.values(), made_up_feed(model.program, given), strict=True)
    return by_source(model, [x.round() if port.mean else x for port, x in noise])


def _has_source_scale(tensor: Tensor) -> bool:
    return any(
        reader.op == "pin" or (reader.op == "transpose" and _has_source_scale(reader))
        for reader in tensor.readers
    )
