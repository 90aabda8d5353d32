"""The source model's float outputs, matched to a .tflite file of any converter."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

import npubridge.converters  # noqa: F401  (registers the built-in converters)
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Declaration
from npubridge.frontend.readers import read_model
from npubridge.frontend.translate import Cut, translate
from npubridge.ir.interpret import interpret
from npubridge.options import constant_values
from npubridge.validation.ports import source_spec
from npubridge.validation.runner.model import Model, Port
from npubridge.validation.runner.samples import arrange

# How `split_outputs` names a part: the output, and the part's start and stop along one axis.
_PART = re.compile(r"(.*)_(\d+)_(\d+)_*", re.DOTALL)


def float_outputs(
    model: Model, path: str, feeds: list[dict[str, np.ndarray]], constants: Mapping[str, Any]
) -> list[np.ndarray]:
    """One stack of samples for each output of `model`, in the file's axis order.

    They are computed by numpy, from a graph that no rule has touched. A streaming model runs on
    the float model's own state.
    """
    graph = read_model(path)
    free = [name for name in graph.inputs if name not in constants]
    names = _source_names(model.inputs, free, "inputs", path)
    if folded := [name for name in free if name not in names]:
        raise ConversionError(
            f"{path} has the inputs {folded}, which the .tflite file lacks. Give the value that "
            f"each had in the conversion, as in --constant {folded[0]}=VALUE, or omit --source."
        )
    outputs = _source_names(model.outputs, graph.outputs, "outputs", path)

    def for_source(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {
            name: _as_declared(feed[port.name], graph.inputs[name])
            for port, name in zip(model.inputs, names, strict=True)
            if port.name in feed
        }

    specs = [source_spec(port) for port in model.inputs]
    first = for_source({spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs} | feeds[0])
    shapes = {name: value.shape for name, value in first.items()}
    program = translate(graph, Cut(shapes, constants=constant_values(constants)))
    results = [interpret(program, first)]
    for feed in feeds[1:]:
        state = {names[i]: results[-1][outputs[o]] for i, o in model.state.items()}
        results.append(interpret(program, for_source(feed) | state))
    return [
        arrange(port, np.stack([_own_part(port, name, r[name]) for r in results]).astype("float32"))
        for port, name in zip(model.outputs, outputs, strict=True)
    ]


def _source_names(ports: Sequence[Port], names: Collection[str], kind: str, path: str) -> list[str]:
    if len(ports) == len(names) == 1:  # Other converters rename them.
        return list(names)
    found = []
    for port in ports:
        part = _PART.fullmatch(port.name) if kind == "outputs" else None
        candidates = [port.name, port.tensor.name, *([part[1]] if part else [])]
        found += [name for name in candidates if name in names][:1]
    if len(found) != len(ports):
        raise ConversionError(
            f"{path} has the {kind} {list(names)}, but the .tflite file has "
            f"{[port.name for port in ports]}. Give the model that it was converted from, whole "
            "and with the same names, or omit --source."
        )
    return found


def _own_part(port: Port, name: str, whole: np.ndarray) -> np.ndarray:
    """The source's output, or the slice of it that `split_outputs` made this port."""
    part = _PART.fullmatch(port.name)
    extents = zip(source_spec(port).shape, whole.shape, strict=False)
    axes = [axis for axis, (own, all_parts) in enumerate(extents) if own != all_parts]
    if not part or part[1] != name or not axes:
        return whole
    return whole[(slice(None),) * axes[0] + (slice(int(part[2]), int(part[3])),)]


def _as_declared(feed: np.ndarray, declared: Declaration) -> np.ndarray:
    """Another converter's file may be NHWC without saying so; the source's extents tell."""
    extents = zip(declared.shape or (), feed.shape, strict=False)
    contradicts = any(isinstance(old, int) and old > 0 and old != new for old, new in extents)
    ordered = np.moveaxis(feed, 3, 1) if contradicts and feed.ndim == 4 else feed
    return ordered.astype(declared.dtype)
