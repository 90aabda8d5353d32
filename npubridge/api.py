"""The public functions."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

import npubridge.converters  # noqa: F401  (registers the built-in converters)
from npubridge import options, plugins
from npubridge.frontend.readers import Model, read_model
from npubridge.frontend.translate import Cut
from npubridge.interface.sampling import normalisation_warnings
from npubridge.metadata.provenance import model_name
from npubridge.pipeline.convert import convert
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
) -> Result:
    """Convert a model, or the part of it between `inputs` and `outputs`, to a .tflite file.

    docs/converting.md explains each argument. Whatever cannot be done raises ConversionError.
    """
    chosen = make_options(
        **{k: v for k, v in locals().items() if k not in ("graph", "calibration")}
    )
    chosen.progress("Reading the model")
    first_samples, calibration = peek(calibration)
    chosen = replace(chosen, first_samples=first_samples)
    result = convert(read_model(graph, chosen.hints), chosen, calibration)
    warn_of_normalisation(result, chosen)
    result.report = replace(result.report, model=model_name(graph))
    return result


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
