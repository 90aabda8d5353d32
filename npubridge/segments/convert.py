"""Converting the parts of a plan in turn, each calibrated on what those before it give."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from npubridge.api import convert_subgraph, make_options, warn_of_normalisation
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.frontend.readers import Model, read_with_onnx
from npubridge.frontend.sweep import Sweep
from npubridge.frontend.translate import Cut, start_sweep
from npubridge.interface.open_axes import with_open_axes_fixed
from npubridge.interface.sampling import read_frames, with_own_state
from npubridge.metadata.provenance import provenance
from npubridge.options import Options, names
from npubridge.options.selection import Selector
from npubridge.pipeline.convert import convert
from npubridge.pipeline.prepare import Job
from npubridge.report.text import counted
from npubridge.samples.batches import peek
from npubridge.samples.feeds import InputSpec, Samples, is_random
from npubridge.segments.chain import Segment, Segments, TfliteSegment, run_segment
from npubridge.segments.host import HostSegment
from npubridge.segments.plan import HostPart, plan
from npubridge.segments.protos import Protos
from npubridge.targets import Target


def convert_segments(
    graph: Model,
    target: str | Target = "apu",
    *,
    calibration: Samples | None = None,
    host: Iterable[str] | None = None,
    session_options: Any = None,
    **arguments: Any,
) -> Segments:
    """Convert what can be converted of an ONNX model, and leave the rest to ONNX Runtime.

    `host` names more nodes or op types to leave to it, and `session_options` are its own. The
    other arguments are those of `convert_subgraph`. docs/segments.md has the rules.
    """
    options = make_options(target, **arguments)
    options.progress("Reading the model")
    first_samples, calibration = peek(calibration)
    options = replace(options, first_samples=first_samples)
    source, model = read_with_onnx(graph, options.hints)
    if model is None:
        raise ConversionError(
            "only an ONNX model or a PyTorch one can be split into segments. Export it to ONNX, "
            "or convert its parts one by one with `inputs` and `outputs`."
        )
    if options.split_outputs:
        raise ConversionError(
            "`split_outputs` does not apply to segments. Name the parts with `outputs`, or leave "
            "the join to the host with `host`."
        )
    options = replace(options, state=source.state | dict(options.state))
    options = replace(options, cut=with_open_axes_fixed(source, options, []))
    sweep = start_sweep(source, options.cut, options.target.lineage, [])
    sweep.stays_whole = False  # a segment can pass on only tensors
    parts = plan(model, sweep, names("host", host))
    inputs = _inputs(sweep, parts, options.cut)
    options.check_port_names([x.name for x in inputs], [*sweep.outputs])
    files = [part for part in parts if isinstance(part, Graph)]
    if options.labels and not any(_has_classes(part, sweep, options) for part in files):
        raise ConversionError(
            f"`labels` has {counted(len(options.labels), 'name')}, but no .tflite segment gives "
            "an output of the model with that many classes. Leave `labels` out, or check their "
            "number."
        )
    last_file = max(index for index, part in enumerate(parts) if isinstance(part, Graph))
    feeds: Iterable[Mapping[str, Any]] | None = None
    if calibration is not None and not is_random(calibration):
        feeds, first = read_frames(inputs, source, options, options.state, calibration)
        if first:
            whole = HostSegment(
                Protos(model, sweep).model(sweep.nodes, sweep.outputs), {}, session_options
            )
            feeds = with_own_state(partial(run_segment, whole), options.state, first, feeds)
        feeds = list(feeds) if last_file else feeds
    given = {"target": target, "calibration": calibration, "host": host, **arguments}
    origin = provenance(source, {**(convert_subgraph.__kwdefaults__ or {}), **given})
    segments: list[Segment] = []
    for index, part in enumerate(parts):
        if isinstance(part, HostPart):
            segments.append(HostSegment(part.model, part.causes, session_options))
        else:
            options.progress(f"Converting segment {index}")
            samples = calibration if feeds is None else _picked(feeds, list(part.inputs))
            result = convert([Job(part, _options_for(part, sweep, options), samples)], origin)
            if not any(isinstance(earlier, TfliteSegment) for earlier in segments):
                warn_of_normalisation(result, options)
            segments.append(TfliteSegment(result))
        if feeds is not None and index < last_file:
            needed = _read_by(parts[index + 1 : last_file + 1])
            feeds = list(_picked((run_segment(segments[-1], feed) for feed in feeds), needed))
    return Segments(inputs, sweep.outputs, segments)


def _inputs(sweep: Sweep, parts: Sequence[Graph | HostPart], cut: Cut) -> list[InputSpec]:
    used = {*_read_by(parts), *sweep.outputs}
    if unused := [name for name in cut.inputs if name not in used]:
        raise ConversionError(f"no output depends on {unused}. Leave them out of `inputs`.")
    return [
        InputSpec(name, sweep.inputs[name].shape, np.dtype(sweep.inputs[name].dtype))
        for name in dict.fromkeys([*cut.inputs, *sweep.inputs])
        if cut.is_whole or name in used
    ]


def _read_by(parts: Sequence[Graph | HostPart]) -> list[str]:
    return [
        name
        for part in parts
        for name in (
            part.inputs if isinstance(part, Graph) else (x.name for x in part.model.graph.input)
        )
    ]


def _picked(feeds: Iterable[Mapping[str, Any]], wanted: Sequence[str]) -> Iterable[dict[str, Any]]:
    return ({name: feed[name] for name in wanted if name in feed} for feed in feeds)


def _options_for(part: Graph, sweep: Sweep, options: Options) -> Options:
    """The options that concern one file. Tensors between segments keep the source's form."""
    ends = [name for name in part.inputs if name in sweep.inputs]
    ends += [name for name in part.outputs if name in sweep.outputs]

    def by_name(given: str | Mapping[str, str], candidates: Iterable[str]) -> dict[str, str]:
        if isinstance(given, str):
            return dict.fromkeys(candidates, given)
        return {name: given[name] for name in ends if name in given}

    # int32 for all means those that are int64, while by name it must suit each.
    typed = [n for n in ends if options.io_dtype != "int32" or sweep.values[n].dtype == "int64"]

    def applies(pattern: str) -> bool:
        # What matches no node at all names a TFLite op, or is a mistake that the part reports.
        return _matches(pattern, part) or not _matches(pattern, sweep.graph)

    return replace(
        options,
        cut=Cut(),
        first_samples=None,
        # Where two segments hold the ends of a state, it passes between them as real values.
        state={name: out for name, out in options.state.items() if {name, out} <= set(ends)},
        io_layout=by_name(options.io_layout, (n for n in ends if sweep.values[n].rank == 4)),
        io_dtype=by_name(options.io_dtype, typed),
        cpu=tuple(filter(applies, options.cpu)),
        keep_float=tuple(filter(applies, options.keep_float)),
        op_precision={key: value for key, value in options.op_precision.items() if applies(key)},
        labels=options.labels if _has_classes(part, sweep, options) else (),
    )


def _has_classes(part: Graph, sweep: Sweep, options: Options) -> bool:
    outputs = [sweep.values[name] for name in part.outputs if name in sweep.outputs]
    return any(len(options.labels) in output.shape for output in outputs)


def _matches(pattern: str, graph: Graph) -> bool:
    nodes = {node.name: node for node in graph.nodes}
    return Selector(nodes).selects([pattern], [*nodes], "")
