"""The steps of a conversion, in order."""

import json
from dataclasses import replace

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.ir.tensor import Tensor
from npubridge.layout.boundary import Port
from npubridge.pipeline.options import Options
from npubridge.pipeline.prepare import Prepared, prepare
from npubridge.pipeline.recipes import Quantizer
from npubridge.pipeline.verify import (
    by_source,
    made_up_feed,
    measured_outputs,
    poor_outputs,
    sample_warnings,
)
from npubridge.quantize.measure import layer_errors
from npubridge.quantize.ranges import demands
from npubridge.quantize.realize import Realized
from npubridge.report import Report
from npubridge.report.entries import op_entries, port_entry, rule_entries
from npubridge.report.text import fallbacks
from npubridge.result import Result, input_spec
from npubridge.samples.feeds import Samples, read_samples
from npubridge.targets.partition import partition
from npubridge.tflite.model import FileModel
from npubridge.tflite.writer import write

METADATA_VERSION = 1
_LAYER_SAMPLES = {"fast": 1, "balanced": 2, "best": 8}
_SOURCE_SAMPLES = 2  # numpy is slow


def predict(graph: Graph, options: Options) -> Report:
    """Where each op would run, without samples and without a file."""
    model = prepare(graph, options)
    quantizer = Quantizer(model, options)
    file = Realized(model.program, quantizer.with_stand_ins(), model.inputs).model(model.outputs)
    report = _report(model, options, file, {})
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
        ports = model.inputs.values()
        specs = [input_spec(port) for port in ports]
        feeds = read_samples(samples, specs, mean=options.mean, std=options.std, bgr=options.bgr)
        recipe = quantizer.from_samples(
            [port.to_file(feed[port.name]) for port in ports] for feed in feeds
        )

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
    report = _report(model, options, file, errors)
    file.metadata["npubridge"] = _metadata(model, file)
    content = write(file)
    report = replace(report, outputs=measured_outputs(content, file, report, checks))
    if options.min_snr_db is not None and (failure := poor_outputs(report, options.min_snr_db)):
        raise ConversionError(failure)

    notes, warnings = [*report.notes, *quantizer.notes], quantizer.warnings
    if isinstance(samples, str) and samples == "random":
        warnings.append("Calibration was random, so the file is for timing only. Do not ship it.")
    elif found is None:
        notes.append("With no samples given, the error is measured on one random input.")
    elif model.kernels.quantized:
        warnings += sample_warnings(model, found)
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


def _report(
    model: Prepared, options: Options, file: FileModel, errors: dict[Tensor, tuple[float, float]]
) -> Report:
    target = options.target
    for op in filter(target._is_too_new, file.operators):
        is_half = "float16" in (op.inputs[0].dtype, op.output.dtype)
        remedy = "Use another `io_dtype`" if is_half else "Cut the graph before it with `outputs`"
        raise ConversionError(
            f"node {'+'.join(op.sources)!r} needs version {op.version} of {op.name}, for which the "
            f"compiler of {target.name} rejects the whole file. {remedy}."
        )
    forced = {
        op
        for op in file.operators
        if options.cpu and model.selects(options.cpu, op.sources, op.name)
    }
    report = Report(
        target.name,
        model.kernels.precision,
        None,
        tuple(map(port_entry, model.inputs.values(), file.inputs.values())),
        tuple(map(port_entry, model.outputs.values(), file.outputs.values())),
        op_entries(file, partition(file, target, forced, options.min_subgraph_size), errors),
        rule_entries(model.fusions),
        rule_entries(model.rewrites),
        notes=tuple(model.notes),
    )
    if options.strict and report.cpu_ops:
        heading = f"strict mode: {len(report.cpu_ops)} ops would leave {target.name}:"
        raise ConversionError("\n".join([heading, *fallbacks(report.cpu_ops, None)]))
    return report


def _metadata(model: Prepared, file: FileModel) -> bytes:
    """What the file says of itself, for validation on a device and for `inspect`."""

    def described(port: Port) -> dict[str, object]:
        return {
            "name": port.name,
            "layout": "nhwc" if port.nhwc else "source",
            "source_shape": port.source_shape,
            "mean": port.mean,
            "std": port.std,
            "pixel_offset": port.pixel_offset,
        }

    fields = {
        "version": METADATA_VERSION,
        "target": model.kernels.target.name,
        "precision": model.kernels.precision,
        "sources": [op.sources for op in file.operators],
        "inputs": [*map(described, model.inputs.values())],
        "outputs": [*map(described, model.outputs.values())],
    }
    return json.dumps(fields, separators=(",", ":")).encode()
