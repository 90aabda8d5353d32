"""Fixing the input axes that the model leaves open, from the samples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from npubridge.frontend.graph import Extent, Graph
from npubridge.frontend.translate import Cut, is_fixed
from npubridge.interface.cut_shapes import with_cut_shapes
from npubridge.interface.sampling import input_aliases
from npubridge.options import Options
from npubridge.samples.shapes import Glimpse, filled, glimpses, is_image_folder


def with_open_axes_fixed(graph: Graph, options: Options, notes: list[str]) -> Cut:
    """The cut, with a shape for each input whose open axes `shapes` does not fix."""
    cut = options.cut.for_graph(graph, options.state)
    fed = fed_inputs(graph, cut)
    unfixed = {
        name: declaration.shape
        for name, declaration in graph.inputs.items()
        if name in fed
        and name not in cut.shapes
        and declaration.shape
        and not all(map(is_fixed, declaration.shape))
    }
    if not unfixed and not cut.inputs:
        return cut
    names = [name for name in fed if name not in options.state]
    seen, shapes = glimpses(options.first_samples, names, input_aliases(graph)), dict(cut.shapes)
    for name, declared in unfixed.items():
        shape = _sampled(declared, seen[name], options) if name in seen else None
        if shape and shape != _with_batch_of_one(declared):
            shapes[name] = shape
            notes.append(f"Input {name!r} takes the shape {list(shape)} from the samples.")
    for name, declared in unfixed.items():
        if name in options.state and name not in shapes:
            shapes[name] = _like_other_inputs(declared, graph, shapes)
            notes.append(f"The state {name!r} is given the shape {list(shapes[name])}.")
    return with_cut_shapes(graph, replace(cut, shapes=shapes), seen, options.target.lineage, notes)


def fed_inputs(graph: Graph, cut: Cut) -> list[str]:
    """The cut tensors, and those of the model's inputs that are still read."""
    names, outputs = list(graph.inputs), cut.outputs or graph.outputs
    if not cut.is_whole and set(outputs) <= graph.defined:
        needed = graph.needed(outputs, dict.fromkeys(cut.inputs))
        read = {*outputs, *(name for node in needed for name in node.reads())}
        names = [name for name in names if name in read]
    return [name for name in dict.fromkeys([*cut.inputs, *names]) if name not in cut.constants]


def _sampled(
    declared: Sequence[Extent], given: Glimpse, options: Options
) -> tuple[int, ...] | None:
    extents = [int(n or 0) if is_fixed(n) else None for n in declared]
    if is_image_folder(options.first_samples) and len(extents) == 4:
        # Images are brought to the input's channels.
        channels = 1 if 1 in (extents[1], extents[3]) else 3
        given = Glimpse((1, channels, *given.shape[2:]), np.dtype("float32"), True)
    return filled(extents, given)


def _with_batch_of_one(declared: Sequence[Extent]) -> tuple[Extent, ...]:
    return declared[0] if is_fixed(declared[0]) else 1, *declared[1:]


def _like_other_inputs(
    declared: Sequence[Extent], graph: Graph, shapes: Mapping[str, Sequence[int]]
) -> tuple[int, ...]:
    """A state's open axis is one that another input names too, or else its batch."""
    named = {
        axis: extent
        for name, declaration in graph.inputs.items()
        for axis, extent in zip(declaration.shape or (), shapes.get(name, ()), strict=False)
        if isinstance(axis, str)
    }
    return tuple(int(n or 0) if is_fixed(n) else named.get(str(n), 1) for n in declared)
