"""The public functions."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

import npubridge.converters  # noqa: F401  (registers the built-in converters)
from npubridge import options, plugins, progress
from npubridge.frontend.graph import Graph
from npubridge.frontend.readers import Model, read_model, signature_keys
from npubridge.frontend.readers.torch_graph import TorchGraph
from npubridge.frontend.translate import Cut
from npubridge.interface.sampling import normalisation_warnings
from npubridge.metadata.provenance import model_name, provenance
from npubridge.options.signatures import GUIDE, arguments_by_signature, in_signature
from npubridge.pipeline.convert import convert
from npubridge.pipeline.prepare import Job
from npubridge.result import Result
from npubridge.samples.batches import peek
from npubridge.samples.feeds import Samples
from npubridge.targets import Target, get_target

Shapes = Mapping[str, Sequence[int] | str] | Sequence[int] | str


def convert_subgraph(
    graph: Model,
    target: str | Target = "apu",
    *,
    calibration: Samples | None = None,
    shapes: Shapes | None = None,
    precision: str = "int8",
    io_layout: str | Mapping[str, str] = "source",
    io_dtype: str | Mapping[str, str] | None = None,
    mean: Sequence[float] | float | None = None,
    std: Sequence[float] | float | None = None,
    bgr: bool = False,
    inputs: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
    effort: str = "balanced",
    cpu: Iterable[str] | None = None,
    keep_float: Iterable[str] | None = None,
    min_subgraph_size: int = 1,
    strict: bool = False,
    mixed_precision_db: float | None = None,
    min_snr_db: float | None = None,
    progress: Callable[[str], None] | None = None,
    op_precision: Mapping[str, str] | None = None,
    weight_bits: int = 8,
    labels: Iterable[str] | str | os.PathLike[str] | None = None,
    sram_budget: int | str | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    state: Mapping[str, str] | None = None,
    split_outputs: bool = False,
    signatures: Mapping[str, Mapping[str, Any]] | None = None,
    metric: options.Metric | None = None,
    min_metric: float | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Result:
    """Convert a model, or the part of it between `inputs` and `outputs`, to a .tflite file.

    docs/converting.md explains each argument. Whatever cannot be done raises ConversionError.
    """
    arguments = dict(locals())
    jobs = make_jobs(**arguments)
    result = convert(jobs, provenance([job.graph for job in jobs], arguments))
    result.report = replace(result.report, model=model_name(graph))
    warn_of_normalisation(result, jobs[0].options)
    return result


def make_jobs(signatures: Any = None, **common: Any) -> list[Job]:
    """Read each signature's model, from arguments as `convert_subgraph` takes them."""
    stored = signature_keys(common["graph"])
    if signatures is None and stored:
        signatures = {key: {} for key in stored}
    by_key: Mapping[Any, dict[str, Any]] = (
        {None: common} if signatures is None else arguments_by_signature(signatures, common)
    )
    takers = [own for own in by_key.values() if own.get("calibration") is common.get("calibration")]
    if takers[1:] and isinstance(common.get("calibration"), Iterator):
        shared = list(common["calibration"])  # It can be read only once.
        for own in takers:
            own["calibration"] = shared
    jobs, graphs = [], dict[tuple[int, str | None], Graph]()
    for key, own in by_key.items():
        model, samples = own.pop("graph"), own.pop("calibration", None)
        is_guide = own.pop(GUIDE, False)
        with in_signature(key):
            chosen = make_options(**own)
            with progress.reporting(chosen.progress):
                progress.stage("Reading the model")
            first_samples, samples = peek(samples)
            chosen = replace(chosen, first_samples=first_samples)
            entry_point = key if signature_keys(model) else None
            graph = graphs.get((id(model), entry_point)) or read_model(
                model, chosen.hints, entry_point
            )
        if not isinstance(graph, TorchGraph):  # which is traced for one signature's shapes
            graphs[id(model), entry_point] = graph
        jobs.append(Job(graph, chosen, samples, key, is_guide))
    return jobs


def warn_of_normalisation(result: Result, chosen: options.Options) -> None:
    report = result.report
    added = normalisation_warnings(chosen, any(port.mean for port in report.inputs))
    result.report = replace(report, warnings=(*report.warnings, *added))


def make_options(
    target: str | Target,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, ArrayLike] | None = None,
    inputs: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
    progress: Callable[[str], None] | None = None,
    **others: Any,
) -> options.Options:
    """Options from arguments as `convert_subgraph` takes them."""
    plugins.load_installed()
    cut = Cut(
        options.shapes_by_name(shapes),
        options.names("inputs", inputs),
        options.names("outputs", outputs),
        options.constant_values(constants),
    )
    others |= {key: options.numbers(key, others.get(key)) for key in ("mean", "std")}
    others |= {key: options.names(key, others.get(key)) for key in ("cpu", "keep_float")}
    others |= {
        key: options.lowercase(others[key])
        for key in ("precision", "effort", "io_layout", "io_dtype")
        if key in others
    }
    others["op_precision"] = options.lowercase(
        options.by_name("op_precision", others.get("op_precision"), '{"Softmax": "float32"}')
    )
    if others.get("io_dtype") is None:
        others["io_dtype"] = {}  # float32, or what a .tflite source has
    others["state"] = options.by_name("state", others.get("state"), '{"h": "h_next"}')
    others["labels"] = options.class_names(others.get("labels"))
    others["sram_budget"] = options.byte_count("sram_budget", others.get("sram_budget"))
    return options.Options(get_target(target), cut, progress=progress or (lambda _: None), **others)
