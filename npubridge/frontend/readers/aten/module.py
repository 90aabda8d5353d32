"""Reading a torch.nn.Module, by recording what it does on a sample."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from npubridge.errors import ConversionError
from npubridge.frontend.readers.aten import callers
from npubridge.frontend.readers.aten.attributes import leaves, private_copy, replace_leaves
from npubridge.frontend.readers.aten.memory import storage
from npubridge.frontend.readers.aten.recorder import Recorder, widened
from npubridge.frontend.readers.aten.recording import (
    Feed,
    Recording,
    States,
    next_name,
    record,
    undisturbed,
)
from npubridge.frontend.readers.torch_module import Arguments, Hints, likely_arguments
from npubridge.ir.tensor import Array

EXPORT_PREFIX = "module."  # of every path in a program that `export` made
_READING = ("item", "__bool__", "__int__", "__float__", "equal", "allclose")
_SHOWN_PATHS = 3
_SHOWN_LETTERS = 300  # of an error of torch's, which may print a whole graph


class ModuleSubject:
    def __init__(self, module: Any, arguments: Arguments, constants: Mapping[str, Array]) -> None:
        self.root = private_copy(module)
        # Some modules' `train` returns nothing.
        self.root.eval()
        # Scales stay as training left them.
        self.root.apply(torch.ao.quantization.disable_observer)
        self._arguments, self._constants = arguments, constants

    def call(self, feed: Feed, recorder: Recorder) -> dict[str, Any]:
        def enter(path: str, *_: object) -> None:
            recorder.modules.append(path)

        def leave(*_: object) -> None:
            recorder.modules.pop()

        with ExitStack() as hooks:
            for path, part in self.root.named_modules():
                if not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_forward_pre_hook(partial(enter, path)))
                    hooks.enter_context(part.register_forward_hook(leave, always_call=True))
            return self.run(feed)

    def run(self, feed: Feed) -> dict[str, Any]:
        fixed = {
            name: torch.tensor(value.astype(np.float32) if value.dtype.kind == "f" else value)
            if value.ndim
            else value.item()
            for name, value in self._constants.items()
        }
        args, kwargs = self._arguments.bound({**feed, **fixed})
        result = callers.call_model(self.root, *args, **kwargs)
        taken = (*feed, *self._arguments.parameters)
        return {f"{k}_out" if k in taken else k: x for k, x in _named_outputs(result, "")}


def _named_outputs(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The tensors in what forward returns, named by their keys and positions."""
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_outputs(item, f"{name}_{key}" if name else str(key))
    elif hasattr(value, "_asdict"):
        yield from _named_outputs(value._asdict(), name)
    elif hasattr(value, "n_fields"):  # such as what torch.topk returns
        yield from _named_outputs(tuple(value), name)
    elif is_dataclass(value):
        yield from _named_outputs({f.name: getattr(value, f.name) for f in fields(value)}, name)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _named_outputs(item, f"{name or 'output'}_{index}")


@dataclass(frozen=True)
class Study:
    """What two calls in a row show of a module."""

    module: Any
    arguments: Arguments
    constants: Mapping[str, Array]
    state: States
    first: Recording
    second: Recording

    def subject(self) -> ModuleSubject:
        return ModuleSubject(self.module, self.arguments, self.constants)


def study(module: Any, hints: Hints) -> Study:
    if isinstance(module, torch.jit.ScriptModule):
        raise ConversionError(
            "a TorchScript module cannot be traced again. Pass the module that it was made "
            "from, or write it to ONNX with torch.onnx.export(..., dynamo=False)."
        )
    while isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # inside torch.compile
    has_doubles = any(x.dtype == torch.float64 for x in module.parameters())
    failures: list[tuple[Arguments, Exception]] = []
    for arguments in likely_arguments(inspect.signature(module.forward), hints):
        constants = {k: v for k, v in hints.cut.constants.items() if k in arguments.constants}
        for real in (torch.float32, torch.float64)[: 1 + has_doubles]:
            feed = {name: torch.tensor(array) for name, array in arguments.feed.items()}
            feed = {name: x.to(real) if x.is_floating_point() else x for name, x in feed.items()}
            try:
                return _studied(module, arguments, constants, feed)
            except ConversionError:
                raise
            except Exception as error:  # The module is the user's code.
                failures.append((arguments, error))
    arguments, cause = failures[0]
    given = ", ".join(f"{name} {list(array.shape)}" for name, array in arguments.feed.items())
    line = callers.line_of_error(cause)
    raise ConversionError(
        f"the module does not run on {given}{line and f', at {line}'}: {cause!r}\n"
        "Give each argument of forward its shape with `shapes`, and its type with the samples."
    ) from cause


def _studied(
    module: Any, arguments: Arguments, constants: Mapping[str, Array], feed: Feed
) -> Study:
    with ExitStack() as undo:
        recorded = partial(record, undo=undo.callback, reserved=list(constants))
        first = recorded(subject := ModuleSubject(module, arguments, constants), feed, {})
        if state := first.state:
            if taken := [name for name in state if name in feed]:
                raise ConversionError(
                    f"the module updates {taken[0]!r}, which is also the name of an argument. "
                    "Rename one of them, since both become inputs."
                )
            undo.close()
            first = recorded(subject := ModuleSubject(module, arguments, constants), feed, state)
        second = None
        # Other values show what came into the graph without an op. Branches need the same ones,
        # and so does a module that rejects the others.
        if not first.recorder.escapes:
            with suppress(Exception):
                second = recorded(subject, _varied(feed), state)
        second = second or recorded(subject, first.feed, state)
    if not first.computes_like(second) or (second.recorder.escapes and not first.recorder.escapes):
        paths = [
            path for path in (*first.changed, *second.changed, *second.state) if path not in state
        ]
        raise ConversionError(
            "the module computes something else when it is called again, so it keeps state outside "
            f"its buffers{f', in {listed(paths)},' if paths else ''} or gets numbers without "
            "torch. Give that state a first value of its final shape and type (register_buffer), "
            "or pass it in and out with `state`."
        )
    return Study(module, arguments, constants, state, first, second)


def _varied(feed: Feed) -> Feed:
    """Each real number moves towards the middle of its tensor, so it stays a valid value."""

    def moved(x: Any) -> Any:
        return torch.lerp(x, x.median(), 1 / 8) if x.numel() and x.isfinite().all() else x

    return {name: moved(x) if x.is_floating_point() else x for name, x in feed.items()}


def listed(paths: Sequence[str]) -> str:
    names = list(dict.fromkeys(paths))
    more = f" and {len(names) - _SHOWN_PATHS} more" if len(names) > _SHOWN_PATHS else ""
    return ", ".join(map(repr, names[:_SHOWN_PATHS])) + more


class _AsRecorded(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Under torch.export too, half floats are float32, and assertions hold."""

    def __init__(self, checks: Mapping[object, Any]) -> None:
        super().__init__()
        self._checks = checks

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("half", "bfloat16"):
            return args[0].float()
        if name in _READING and (value := self._checks.get(callers.current_place())) is not None:
            return value
        if name != "view":
            args, kwargs = tuple(map(widened, args)), tree_map(widened, kwargs)
        # Of its own, torch.export keeps only lines in methods that are named forward.
        with torch.fx.traceback.annotate({"line": callers.current_line()}):
            return func(*args, **(kwargs or {}))


class _Pure(torch.nn.Module):  # type: ignore[misc]
    """The module with its state among the inputs and outputs, in the order of a recording's."""

    def __init__(self, found: Study) -> None:
        super().__init__()
        subject, first, state = found.subject(), found.first, found.state
        self.module = subject.root
        held = {p: x for p, x in leaves(subject.root).items() if isinstance(x, torch.Tensor)}
        paths = {path: name for name, each in state.items() for path in each.paths}
        written = [storage(held[name]) for name, each in state.items() if not each.is_assigned]
        if views := [p for p, x in held.items() if p not in paths and storage(x) in written]:
            raise ConversionError(
                f"the module holds {listed(views)} as views of a tensor that it updates, which "
                "torch.export cannot follow. Take those views inside forward."
            )

        def forward(*tensors: Any) -> tuple[Any, ...]:
            feed = {name: x.clone() for name, x in zip(first.feed, tensors, strict=True)}
            before = leaves(subject.root)
            replace_leaves(subject.root, lambda p, x: feed[paths[p]] if p in paths else x)
            with _AsRecorded(first.recorder.checks):
                results = subject.run({k: x for k, x in feed.items() if k not in state})
            after = leaves(subject.root)
            replace_leaves(subject.root, before.get)
            results |= {next_name(name): feed[name] for name in first.written}
            results |= {next_name(name): after[name] for name in state}
            # An input that is returned as it is would take the output's name.
            return tuple(results[name].clone() for name in first.outputs)

        self.forward = forward


def export(found: Study) -> Any:
    """The module as a program, whose inputs and outputs are those of the first recording."""
    pure, first = _Pure(found), found.first
    try:
        with undisturbed(), torch.fx.traceback.preserve_node_meta():
            return torch.export.export(pure.eval(), tuple(x.clone() for x in first.feed.values()))
    except Exception as error:  # torch's errors have no common base.
        escapes, line = first.recorder.escapes, callers.line_of_error(error)
        said = str(error).strip().partition("\n")[0][:_SHOWN_LETTERS]
        cause = f"{escapes[0].line or 'it'} {escapes[0].what}, and " if escapes else ""
        place = f" at {line}" if line and line not in cause else ""
        raise ConversionError(
            f"{cause}torch.export cannot trace the module{place}: {type(error).__name__}: {said}\n"
            "A .tflite file does the same work for every input. Choose with torch.where in place "
            "of `if`, keep values in tensors and shapes fixed, or fix that input with `constants`."
        ) from error
