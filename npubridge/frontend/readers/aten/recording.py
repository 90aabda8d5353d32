"""One recorded call of a model, the state that it keeps, and the graph that it becomes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch._export.utils import _compiling_state_context
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from npubridge.frontend.readers.aten.attributes import leaves, replace_leaves
from npubridge.frontend.readers.aten.memory import View, as_array, storage
from npubridge.frontend.readers.aten.recorder import Recorder
from npubridge.frontend.readers.aten.writer import is_alike
from npubridge.frontend.readers.torch_graph import Example, TorchGraph
from npubridge.ir.tensor import Array

Feed = Mapping[str, Any]  # tensors by name
# These hand values to Python without calling an op.
_LEAVING = ("tolist", "numpy", "__array__", "__dlpack__")
# The most, as a share of a layer's result, that rounding its input to 8 bits can explain.
_ROUNDING = 0.05


class Subject(Protocol):
    """A private copy of a module or of an exported program."""

    root: Any  # holds its tensors

    def call(self, feed: Feed, recorder: Recorder) -> dict[str, Any]: ...


@dataclass(frozen=True)
class State:
    """A tensor that the model updates."""

    paths: tuple[str, ...]  # all under which the model holds it
    is_assigned: bool  # as opposed to written in place


States = Mapping[str, State]


def next_name(name: str) -> str:
    return f"{name}_next"


@dataclass
class Recording:
    recorder: Recorder
    feed: dict[str, Any]  # with the state
    outputs: dict[str, str] = field(default_factory=dict)  # the writer's name of each
    results: dict[str, Array] = field(default_factory=dict)
    state: dict[str, State] = field(default_factory=dict)  # what the call updated
    written: list[str] = field(default_factory=list)  # the arguments that it wrote into
    changed: list[str] = field(default_factory=list)  # other attributes

    def add_output(self, name: str, x: Any) -> None:
        self.outputs[name], self.results[name] = self.recorder.read(x), as_array(x).copy()

    def computes_like(self, other: "Recording") -> bool:
        pairs = zip(self.outputs.values(), other.outputs.values(), strict=False)
        writers = self.recorder.writer, other.recorder.writer
        return list(self.outputs) == list(other.outputs) and is_alike(*writers, pairs)

    def example(self) -> Example:
        recorder, writer = self.recorder, self.recorder.writer
        values = {**(recorder.values or {}), **recorder.draws}
        return Example(
            {name: as_array(x) for name, x in self.feed.items()},
            self.results,
            {writer.final_name(name, self.outputs): value for name, value in values.items()},
            {writer.final_name(name, self.outputs): why for name, why in writer.inexact.items()},
        )

    def graph(self, state: Sequence[str] = (), optional: Sequence[str] = ()) -> TorchGraph:
        """State and optional inputs are left out if nothing reads them."""
        graph, writer = TorchGraph(), self.recorder.writer
        read = writer.upstream(self.outputs.values())
        unread = [name for name in (*state, *optional) if name in self.feed.keys() - read]
        for name, x in self.feed.items():
            if name not in unread:
                array = as_array(x)
                graph.input(name, array.shape, array.dtype)
                if name in state:
                    graph.state[name], graph.first_state[name] = next_name(name), array
        dropped = [next_name(name) for name in unread if name in state]
        writer.fill(graph, {k: v for k, v in self.outputs.items() if k not in dropped})
        return graph


class _Watch(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Any such mode also turns off the fused forms of nn.MultiheadAttention and its kin."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _LEAVING and not self._recorder.is_constant(args[0]):
            self._recorder.escape()
        if func is torch.nn.functional.linear and not kwargs and _is_packed(args[1]):
            return self._linear(*args)
        return func(*args, **(kwargs or {}))

    def _linear(self, x: Any, weight: Any, bias: Any = None) -> Any:
        """Some of torchao's weights call integer kernels. Most stand for a plain product."""
        linear = torch.nn.functional.linear
        plain = linear(x, weight.dequantize(), bias)
        with self._recorder.paused():
            own = linear(x, weight, bias)
            is_plain = (plain - own).norm() <= _ROUNDING * own.norm()
        return plain if is_plain else linear(x, weight, bias)


def _is_packed(weight: Any) -> bool:
    return bool(is_traceable_wrapper_subclass(weight)) and "dequantize" in vars(type(weight))


@contextmanager
def undisturbed() -> Iterator[None]:
    """Compilers stay out of the way, and the user's random numbers go on as they would have."""
    with (
        torch.compiler.set_stance("force_eager"),
        torch.jit.optimized_execution(False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield


def record(
    subject: Subject,
    feed: Feed,
    state: States,
    undo: Callable[[Callable[[], None]], object],
    *,
    reserved: Sequence[str] = (),
    keeps_values: bool = False,
) -> Recording:
    """Call the model. A state that the feed leaves out has the value that the model holds.

    `undo` gets a function that takes back the call's writes, since parameters are shared.
    """
    # In inference mode, ops such as `linear` arrive whole. Many models also take a simpler path
    # when torch says that they are being exported.
    with torch.inference_mode(), undisturbed(), _compiling_state_context():
        inputs = {name: x.clone() for name, x in feed.items() if name not in state}
        held = _with_own_memory(subject.root, state, feed)
        before = {path: _Leaf.of(leaf) for path, leaf in leaves(subject.root).items()}
        paths = {leaf.place: path for path, leaf in reversed(before.items()) if leaf.place}
        recorder = Recorder([*inputs, *state, *reserved], paths, keeps_values=keeps_values)
        undo(torch.inference_mode()(recorder.memory.restore))
        recording = Recording(recorder, {n: x.clone() for n, x in (inputs | held).items()})
        for name, x in (inputs | held).items():
            recorder.memory.write(x, name)
        views = {name: x.detach() for name, x in inputs.items()}  # as before any `unsqueeze_`
        with _Watch(recorder), recorder:
            outputs = subject.call(inputs, recorder)
        for name, x in outputs.items():
            recording.add_output(name, x)
        for name, x in views.items():
            is_updated = storage(x) in recorder.memory.before and recorder.read(x) != name
            if is_updated and recorder.read(x) not in recording.outputs.values():
                recording.written.append(name)
                recording.add_output(next_name(name), x)
        after = leaves(subject.root)
        _find_changes(recording, before, after)
        for name, each in state.items():
            if isinstance(now := after.get(each.paths[0]), torch.Tensor):
                recording.add_output(next_name(name), now)
        recorder.memory.detach_written()
    return recording


def _with_own_memory(root: Any, state: States, feed: Feed) -> dict[str, Any]:
    """Each state's tensor. One that is assigned may be shared with anything, so it is copied."""
    found = leaves(root) if state else {}
    held = {name: found[each.paths[0]] for name, each in state.items()}
    copies: dict[str, Any] = {}
    for name, each in state.items():
        if each.is_assigned or isinstance(held[name], torch.nn.Parameter):
            held[name] = held[name].clone()
            copies |= dict.fromkeys(each.paths, held[name])
        if name in feed:
            held[name].copy_(feed[name])
    if copies:
        replace_leaves(root, copies.get)
    return held


@dataclass(frozen=True)
class _Leaf:
    """An attribute before the call."""

    value: Any
    place: tuple[Any, View] | None = None
    is_parameter: bool = False

    @staticmethod
    def of(value: Any) -> "_Leaf":
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return _Leaf(value)
        place = storage(value), View.of(value)
        return _Leaf(value.detach(), place, isinstance(value, torch.nn.Parameter))


def _find_changes(recording: Recording, before: dict[str, _Leaf], after: dict[str, Any]) -> None:
    memory = recording.recorder.memory
    written: dict[tuple[Any, View], list[str]] = {}
    for path, now in after.items():
        old, place = before.get(path, _Leaf(None)), _Leaf.of(now).place
        if place is None:
            if not isinstance(now, torch.Tensor) and repr(now) != repr(old.value):
                recording.changed.append(path)
            continue
        is_constant = memory.is_constant(now)
        if old.place is None or (now.shape, now.dtype) != (old.value.shape, old.value.dtype):
            recording.changed += [] if is_constant else [path]
            continue
        is_written = old.place[0] in memory.before
        if place == old.place and not is_written:
            continue
        # A weight that is masked or normalised anew on each call is no state.
        first = memory.first_value(old.value) if is_written else old.value
        if is_constant and (old.is_parameter or torch.equal(now, first)):
            continue
        if place == old.place:
            written.setdefault(place, []).append(path)
        else:
            recording.state[path] = State((path,), is_assigned=True)
    for (kept, view), paths in written.items():
        size = kept.nbytes() // view.dtype.itemsize
        # Views of a tensor that is itself a state follow it.
        if view.covers(size) or not any(k is kept and v.covers(size) for k, v in written):
            recording.state[paths[0]] = State(tuple(paths), is_assigned=False)
    order = {path: index for index, path in enumerate(before)}
    recording.state = dict(sorted(recording.state.items(), key=lambda item: order[item[0]]))
