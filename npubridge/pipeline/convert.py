"""The steps of a conversion, in order."""

from dataclasses import replace

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.ir.tensor import Tensor
from npubridge.pipeline.metadata import serialize
from npubridge.pipeline.options import Options
from npubridge.pipeline.placement import placement_report
from npubridge.pipeline.prepare import prepare
from npubridge.pipeline.recipes import Quantizer
from npubridge.pipeline.sampling import file_feeds, sample_warnings
from npubridge.pipeline.verify import (
    by_source,
    made_up_feed,
    measured_outputs,
    poor_outputs,
)
from npubridge.quantize.measure import layer_errors
from npubridge.quantize.ranges import demands
from npubridge.quantize.realize import Realized
from npubridge.report import Report
from npubridge.result import Result
from npubridge.samples.feeds import Samples

_LAYER_SAMPLES = {"fast": 1, "balanced": 2, "best": 8}
_SOURCE_SAMPLES = 2  # numpy is slow


def predict(graph: Graph, options: Options) -> Report:
    """Where each op would run, without samples and without a file."""
    model = prepare(graph, options)
    quantizer = Quantizer(model, options)
    file = Realized(model.program, quantizer.with_stand_ins(), model.inputs).model(model.outputs)
    report = placement_report(model, options, file, {})
    inputs, outputs = (
        tuple(replace(port, scale=None, zero_point=None) for port in side)
        for side in (report.inputs, report.outputs)
    )
    return replace(report, inputs=inputs, outputs=outputs)


def convert(graph: Graph, options: Options, samples: Samples | None) -> Result:
    model = prepare(graph, options)
    program, quantizer = model.program, Quantizer(model, options)
    if samples is None:
        recipe = quantizer.from_source_scales()
    else:
        recipe = quantizer.from_samples(file_feeds(model, options, samples))

    options.progress("Writing and verifying")
    typed, found = Realized(program, recipe, model.inputs), quantizer.calibration
    if found is None:
        given = {
            t: recipe.ranges[t]
            for t in program.inputs.values()
            if t in recipe.ranges and _has_source_scale(t)
        }
        noise = zip(model.inputs.values(), made_up_feed(program, given), strict=True)
        checks = by_source(model, [[x.round() if port.mean else x for port, x in noise]])
    elif (
        model.kernels.quantized
        and not any(rule.approximate for rule in model.rewrites.counts)
        # The float program rounds and clamps raw pixels too, which would hide a wrong mean or std.
        and not any(port.mean for port in model.inputs.values())
    ):
        checks = found.checks
    else:
        checks = by_source(model, [sample.feed for sample in found.checks[:_SOURCE_SAMPLES]])
    errors = {}
    if model.kernels.quantized:
        demand = demands(program, recipe.types, found.seen if found else None)
        layer_feeds = [sample.feed for sample in checks[: _LAYER_SAMPLES[options.effort]]]
        errors = layer_errors(typed, layer_feeds, demand)
    file = typed.model(model.outputs)
    report = placement_report(model, options, file, errors)
    content = serialize(model, options, file)
    report = replace(report, outputs=measured_outputs(content, file, report, checks))
    if options.min_snr_db is not None and (failure := poor_outputs(report, options.min_snr_db)):
        raise ConversionError(failure)

    notes, warnings = [*report.notes, *quantizer.notes], quantizer.warnings
    if isinstance(samples, str) and samples == "random":
        warnings.append("Calibration was random, so the file is for timing only. Do not ship it.")
    elif found is None:
        notes.append("With no samples given, the error is measured on one random input.")
    elif model.kernels.quantized:
        warnings += sample_warnings(
            model, options, found.seen.count, [s.feed for s in found.fitting]
        )
    warnings += filter(None, [poor_outputs(report, options.mixed_precision_db)])
    program.dismantle()
    return Result(
        content,
        replace(
            report,
            file_bytes=len(content),
            steps=tuple(quantizer.steps),
            calibration_samples=found.seen.count if found else 0,
            notes=tuple(notes),
            warnings=tuple(warnings),
        ),
    )


def _has_source_scale(tensor: Tensor) -> bool:
    return any(
        reader.op == "pin" or (reader.op == "transpose" and _has_source_scale(reader))
        for reader in tensor.readers
    )
