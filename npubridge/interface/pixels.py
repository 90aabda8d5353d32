"""Image inputs of a .tflite source, whose metadata says how pixels become their values."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.frontend.readers.tflite import TFLiteGraph
from npubridge.ir.builder import Builder
from npubridge.ir.program import Program
from npubridge.ir.tensor import Tensor
from npubridge.layout.boundary import Port


def with_pixel_inputs(
    graph: TFLiteGraph, source: Program, ports: Mapping[str, Port], notes: list[str]
) -> tuple[Program, dict[str, Port]]:
    """MediaPipe copies raw pixels into a uint8 input, so one that becomes uint8 must take them."""
    inputs, ports = dict(source.inputs), dict(ports)
    for name, port in ports.items():
        _refuse_normalising_twice(graph, port)
        is_new = port.dtype == "uint8" != graph.stored_types.get(name)
        if name not in graph.normalisations or not is_new or port.mean or port.state:
            continue
        if port.source_dtype != "float32" or len(port.source_shape) not in (3, 4):
            continue
        mean, std = graph.normalisations[name]
        if len({*zip(mean, std, strict=True)}) == 1 and 0 <= mean[0] <= 255:
            b, old = Builder(), inputs[name]
            b.sources, inputs[name] = (name,), Tensor("input", old.shape, attrs=old.attrs)
            source.replace(old, b.pin(inputs[name], 1 / std[0], round(mean[0]), "uint8"))
        else:
            ports[name] = replace(port, mean=mean, std=std)
        notes.append(
            f"Input {name!r} takes raw pixels, by the mean {list(mean)} and std {list(std)} in the "
            "source's metadata."
        )
    return Program(inputs, source.outputs), ports


def with_inner_normalisation(graph: Graph, port: Port) -> Port:
    """The port as the file's users see it, if the source already normalised pixels inside."""
    known = graph.inner_normalisations if isinstance(graph, TFLiteGraph) else {}
    if port.mean or port.name not in known:
        return port
    return replace(port, mean=known[port.name][0], std=known[port.name][1])


def _refuse_normalising_twice(graph: TFLiteGraph, port: Port) -> None:
    if port.mean and port.name in graph.inner_normalisations:
        (offset,), _ = graph.normalisations[port.name]
        if not (np.allclose(port.mean, offset) and np.allclose(port.std or 1, 1)):
            raise ConversionError(
                f"the source already normalises the pixels of {port.name!r}, so `mean` and `std` "
                "would do it twice. Leave them out."
            )
