"""The source graph of a module or an exported program, with what the report should say of it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.frontend.readers.aten import module as modules
from npubridge.frontend.readers.aten import program as programs
from npubridge.frontend.readers.aten.recording import (
    Feed,
    Recording,
    States,
    Subject,
    next_name,
    record,
)
from npubridge.frontend.readers.aten.rules import graph_type
from npubridge.frontend.readers.aten.schemas import HALVES
from npubridge.frontend.readers.torch_check import is_close
from npubridge.frontend.readers.torch_graph import Example, TorchGraph
from npubridge.frontend.readers.torch_module import Hints, fixed_shapes, sample_feed
from npubridge.samples.feeds import InputSpec


def read_module(module: Any, hints: Hints) -> TorchGraph:
    found = modules.study(module, hints)
    first, second, state = found.first, found.second, found.state
    subject: Callable[[], Subject] = found.subject
    if first.recorder.escapes:
        # A recording holds only what happened for one input. torch.export follows all of them.
        program = programs.without_moving_views(modules.export(found))
        names = list(first.feed), list(first.outputs), modules.EXPORT_PREFIX
        subject, state = partial(programs.ProgramSubject, program, *names), {}
        first = second = _recorded(subject(), first.feed, {}, reserved=list(found.constants))
        _check_export(found.first, first)
    graph = first.graph(list(found.state), found.arguments.optional)
    graph.example = second.example()
    graph.replay = partial(_replayed, subject, second.feed, state)
    add_findings(graph, found)
    return graph


def add_findings(graph: TorchGraph, found: modules.Study) -> None:
    for name in found.constants:
        # The module has folded it, and `constants` expects to find an input.
        graph.input(name, None)
    graph.notes += _argument_notes(found.first)
    second = found.second
    kept = [*second.changed, *(path for path in second.state if path not in graph.state)]
    if kept:
        graph.notes.append(
            f"Each call changes {modules.listed(kept)} in the module, which made no difference to "
            "the next call. The file keeps no such state."
        )


def _argument_notes(recording: Recording) -> list[str]:
    return [
        f"The model writes into its argument {name!r}. The file leaves that input as it is, and "
        f"gives the new value as the output {next_name(name)!r}."
        for name in recording.written
    ]


def _check_export(direct: Recording, exported: Recording) -> None:
    for name, wanted in direct.results.items() if not direct.recorder.draws else ():
        if not is_close(exported.results[name], wanted):
            raise ConversionError(
                f"torch.export changes the module's output {name!r}. It is needed because "
                f"{direct.recorder.escapes[0].line} {direct.recorder.escapes[0].what}. Keep values "
                "in tensors and shapes fixed there."
            )


def _recorded(subject: Subject, feed: Feed, state: States, **settings: Any) -> Recording:
    with ExitStack() as undo:
        return record(subject, feed, state, undo.callback, **settings)


def _replayed(subject: Callable[[], Subject], feed: Feed, state: States) -> tuple[Graph, Example]:
    recording = _recorded(subject(), feed, state, keeps_values=True)
    return recording.graph(), recording.example()


def read_program(
    program: Any, hints: Hints, inputs: Sequence[str] = (), outputs: Sequence[str] = ()
) -> TorchGraph:
    inputs = inputs or [node.name for node in programs.input_nodes(program)]
    outputs, notes = outputs or programs.output_names(program), list[str]()
    feed = program_feed(program, inputs, hints, notes)
    subject = partial(
        programs.ProgramSubject, programs.without_moving_views(program), inputs, outputs
    )
    recording = _recorded(subject(), feed, {})
    if state := recording.state:
        recording = _recorded(subject(), feed, state)
    graph = recording.graph(list(state))
    graph.example, graph.replay = recording.example(), partial(_replayed, subject, feed, state)
    graph.notes += [*notes, *_argument_notes(recording)]
    return graph


def program_feed(program: Any, names: Sequence[str], hints: Hints, notes: list[str]) -> Feed:
    """A sample for each input, with the axes that the program leaves open fixed."""
    declared = Graph()
    fakes = {k: n.meta["val"] for k, n in zip(names, programs.input_nodes(program), strict=True)}
    for name, fake in fakes.items():
        extents = [n if isinstance(n, int) else str(n) for n in fake.shape]
        declared.input(name, extents + [2] * fake.is_complex(), graph_type(fake.dtype))
    shapes = fixed_shapes(declared, hints, notes)
    specs = [InputSpec(k, shapes[k], graph_type(fake.dtype)) for k, fake in fakes.items()]
    examples = [x for x in tree_leaves(program.example_inputs) if isinstance(x, torch.Tensor)]
    usual = {
        name: x.detach().cpu().numpy()
        for name, x in zip(names, examples, strict=False)
        if not x.is_floating_point() and tuple(x.shape) == shapes[name] and not x.is_meta
    }
    feed = {}
    for name, array in sample_feed(specs, hints, usual).items():
        if (fixed := hints.cut.constants.get(name)) is not None and fixed.size in (1, array.size):
            array = np.resize(fixed, array.shape).astype(array.dtype)
        x, dtype = torch.tensor(array), fakes[name].dtype
        x = torch.view_as_complex(x) if dtype.is_complex else x
        feed[name] = x if dtype in HALVES else x.to(dtype)
    return feed
