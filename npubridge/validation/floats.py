"""The source model's float outputs, matched to a .tflite file of any converter."""

from collections.abc import Collection, Sequence

import numpy as np

import npubridge.converters  # noqa: F401  (registers the built-in converters)
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Declaration
from npubridge.frontend.readers import read_model
from npubridge.frontend.translate import Cut, translate
from npubridge.ir.interpret import interpret
from npubridge.validation.ports import source_spec
from npubridge.validation.runner.model import Model, Port
from npubridge.validation.runner.samples import arrange


def float_outputs(model: Model, path: str, feeds: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
    """One stack of samples for each output of `model`, in the file's axis order.

    They are computed by numpy, from a graph that no rule has touched. A streaming model runs on
    the float model's own state.
    """
    graph = read_model(path)
    names = _source_names(model.inputs, graph._inputs, "inputs", path)
    outputs = _source_names(model.outputs, graph._outputs, "outputs", path)

    def for_source(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: _as_declared(feed[port.name], graph._inputs[name])
            for port, name in zip(model.inputs, names, strict=True)
            if port.name in feed
        }

    specs = [source_spec(port) for port in model.inputs]
    first = for_source({spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs} | feeds[0])
    program = translate(graph, Cut({name: value.shape for name, value in first.items()}))
    results = [interpret(program, first)]
    for feed in feeds[1:]:
        state = {names[i]: results[-1][outputs[o]] for i, o in model.state.items()}
        results.append(interpret(program, for_source(feed) | state))
    return [
        arrange(port, np.stack([result[name] for result in results]).astype(np.float32))
        for port, name in zip(model.outputs, outputs, strict=True)
    ]


def _source_names(ports: Sequence[Port], names: Collection[str], kind: str, path: str) -> list[str]:
    if len(ports) == len(names) == 1:  # Other converters rename them.
        return list(names)
    wanted = [port.name for port in ports]
    if not set(wanted) <= set(names):
        raise ConversionError(
            f"{path} has the {kind} {list(names)}, but the .tflite file has {wanted}. Give the "
            "model that it was converted from, whole and with the same names, or omit --source."
        )
    return wanted


def _as_declared(feed: np.ndarray, declared: Declaration) -> np.ndarray:
    """Another converter's file may be NHWC without saying so; the source's extents tell."""
    extents = zip(declared.shape or (), feed.shape, strict=False)
    contradicts = any(isinstance(old, int) and old > 0 and old != new for old, new in extents)
    ordered = np.moveaxis(feed, 3, 1) if contradicts and feed.ndim == 4 else feed
    return ordered.astype(declared.dtype)
