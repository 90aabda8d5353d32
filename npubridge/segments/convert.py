"""Converting the parts of a plan in turn, each calibrated on what those before it give."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from npubridge.api import make_options
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.frontend.readers import Model, as_onnx
from npubridge.frontend.readers.onnx import read_onnx
from npubridge.frontend.readers.paddle import is_paddle_model
from npubridge.frontend.sweep import Sweep
from npubridge.frontend.translate import Cut, start_sweep
from npubridge.pipeline.convert import convert
from npubridge.pipeline.options import Options, names
from npubridge.samples.feeds import InputSpec, Samples, read_samples
from npubridge.segments.chain import Segment, Segments, TfliteSegment, run_segment
from npubridge.segments.host import HostSegment
from npubridge.segments.plan import HostPart, plan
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
    if isinstance(graph, Graph) or (
        isinstance(graph, str | os.PathLike) and is_paddle_model(Path(graph))
    ):
        raise ConversionError(
            "only an ONNX model can be split into segments. Export the model to ONNX, or "
            "convert its parts one by one with `inputs` and `outputs`."
        )
    options.progress("Reading the model")
    model, path = as_onnx(graph)
    sweep = start_sweep(read_onnx(model, path), options.cut, options.target._lineage, [])
    parts = plan(model, sweep, names("host", host))
    inputs = _inputs(sweep, parts, options.cut)
    for argument in ("io_layout", "io_dtype"):
        given, known = getattr(options, argument), [*(x.name for x in inputs), *sweep.outputs]
        if isinstance(given, Mapping) and (unknown := [n for n in given if n not in known]):
            raise ConversionError(f"`{argument}` names {unknown}, but there are only {known}.")

    last_file = max(index for index, part in enumerate(parts) if isinstance(part, Graph))
    feeds: Iterable[dict[str, Any]] | None = None
    if calibration is not None and not (isinstance(calibration, str) and calibration == "random"):
        feeds = read_samples(
            calibration, inputs, mean=options.mean, std=options.std, bgr=options.bgr
        )
        feeds = list(feeds) if last_file else feeds
    segments: list[Segment] = []
    for index, part in enumerate(parts):
        if isinstance(part, HostPart):
            segments.append(HostSegment(part.model, part.causes, session_options))
        else:
            options.progress(f"Converting segment {index}")
            samples = calibration if feeds is None else _picked(feeds, list(part._inputs))
            result = convert(part, _options_for(part, sweep, options), samples)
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
            part._inputs if isinstance(part, Graph) else (x.name for x in part.model.graph.input)
        )
    ]


def _picked(feeds: Iterable[dict[str, Any]], wanted: Sequence[str]) -> Iterable[dict[str, Any]]:
    return ({name: feed[name] for name in wanted if name in feed} for feed in feeds)


def _options_for(part: Graph, sweep: Sweep, options: Options) -> Options:
    """The options that concern one file. Tensors between segments keep the source's form."""
    ends = [name for name in part._inputs if name in sweep.inputs]
    ends += [name for name in part._outputs if name in sweep.outputs]

    def by_name(given: str | Mapping[str, str], candidates: Iterable[str]) -> dict[str, str]:
        if isinstance(given, str):
            return dict.fromkeys(candidates, given)
        return {name: given[name] for name in ends if name in given}

    def applies(pattern: str) -> bool:
        # What matches no node at all names a TFLite op, or is a mistake that the part reports.
        return _matches(pattern, part) or not _matches(pattern, sweep.graph)

    return replace(
        options,
        cut=Cut(),
        io_layout=by_name(options.io_layout, (n for n in ends if sweep.values[n].rank == 4)),
        io_dtype=by_name(options.io_dtype, ends),
        cpu=tuple(filter(applies, options.cpu)),
        keep_float=tuple(filter(applies, options.keep_float)),
        op_precision={key: value for key, value in options.op_precision.items() if applies(key)},
        labels=options.labels if set(part._outputs) & set(sweep.outputs) else (),
    )


def _matches(pattern: str, graph: Graph) -> bool:
    keys = (key for node in graph._nodes for key in (node.name, node.op_type, *node.modules))
    return any(key == pattern or fnmatchcase(key, pattern) for key in keys)
