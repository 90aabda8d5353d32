"""The shapes and types of the tensors at which `inputs` cuts a graph."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.frontend.sweep import SEQUENCE, Sweep
from npubridge.frontend.translate import Cut, OpenAxisError, start_sweep
from npubridge.ir.tensor import Shape, Tensor
from npubridge.samples.shapes import Glimpse


def with_cut_shapes(
    graph: Graph, cut: Cut, seen: Mapping[str, Glimpse], lineage: Sequence[str], notes: list[str]
) -> Cut:
    """The part before the cut decides if it can without asking anything; else the samples do."""
    inner = [name for name in cut.inputs if name in graph.defined and name not in graph.inputs]
    missing = [name for name in inner if name not in cut.shapes]
    computed = _computed(graph, cut, missing, lineage) if missing else {}
    if computed is None and (unknown := [name for name in missing if name not in seen]):
        raise ConversionError(
            f"the shapes of {unknown} depend on an open axis of the model. Give samples for them "
            "in `calibration`, or their shapes in `shapes`."
        )
    known = {name: x for name, x in (computed or {}).items() if x.op != SEQUENCE}
    shapes = {**cut.shapes, **{name: x.shape for name, x in known.items()}}
    dtypes = {name: x.dtype for name, x in known.items()}
    given = {name: seen[name] for name in inner if name in seen and name not in known}
    sampled = [name for name in given if name not in shapes]
    # Integer samples may be indices, or pixels for a real tensor. What converts decides.
    whole = {name: each.dtype.name for name, each in given.items() if each.dtype.kind != "f"}
    readings = [
        replace(
            cut,
            shapes=shapes | {name: _shape(given[name], has_batch) for name in sampled},
            dtypes=dtypes | kinds,
        )
        for kinds in ([whole, {}] if whole else [{}])
        for has_batch in ([True, False] if sampled else [True])
    ]
    working = (each for each in readings if len(readings) == 1 or _converts(graph, each, lineage))
    cut = next(working, readings[0])
    notes += [
        f"Input {n!r} takes the shape {list(cut.shapes[n])} from the samples." for n in sampled
    ]
    return cut


def _shape(given: Glimpse, has_batch: bool) -> Shape:
    """`has_batch` says that the samples' first axis is the tensor's batch."""
    if has_batch:
        return 1, *given.shape[1:]
    return given.shape[1:] if given.is_stacked else (1, *given.shape)


def _computed(
    graph: Graph, cut: Cut, names: Sequence[str], lineage: Sequence[str]
) -> dict[str, Tensor] | None:
    """Those of the tensors that the part before them gives; None if its inputs have no shapes."""
    before = replace(cut, inputs=[n for n in cut.inputs if n not in names], outputs=names)
    try:
        values = _swept(graph, before, lineage).values
    except OpenAxisError:
        return None
    return {name: values[name] for name in names if name in values}


def _converts(graph: Graph, cut: Cut, lineage: Sequence[str]) -> bool:
    with suppress(ConversionError):  # Translation says it again.
        return not _swept(graph, cut, lineage).causes
    return False


def _swept(graph: Graph, cut: Cut, lineage: Sequence[str]) -> Sweep:
    sweep = start_sweep(graph, cut, lineage, [])
    for node in sweep.nodes:
        sweep.add_node(node)
    return sweep
