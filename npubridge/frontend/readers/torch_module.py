"""Tracing a torch.nn.Module: choosing example inputs, and finding the state that it keeps."""

import copy
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np

from npubridge.errors import ConversionError
from npubridge.frontend.translate import ONLY_INPUT, Cut, is_fixed
from npubridge.ir.tensor import Array, Shape
from npubridge.samples.feeds import Samples
from npubridge.samples.shapes import Glimpse, glimpses

# Given these, a model computes its training loss.
_LABELS = ("label", "labels", "target", "targets")


@dataclass(frozen=True)
class Hints:
    """What the arguments of a conversion say about a module's inputs."""

    cut: Cut = field(default_factory=Cut)
    first_samples: Samples | None = None
    state: Collection[str] = ()


@dataclass(frozen=True)
class Traced:
    program: Any  # a torch.export.ExportedProgram
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    folded: Sequence[str] = ()  # the arguments that were given as constants


def trace(module: Any, hints: Hints) -> Traced:
    """Export a copy of the module in evaluation mode."""
    import torch

    if isinstance(module, torch.jit.ScriptModule):
        raise ConversionError(
            "a TorchScript module cannot be traced again. Pass the module that it was made "
            "from, or write it to ONNX with torch.onnx.export(..., dynamo=False)."
        )
    while isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # inside torch.compile
    parameters, failures = _parameters(module), []
    constants = {name: value for name, value in hints.cut.constants.items() if name in parameters}
    for example in _examples(parameters, hints):
        private = _private_copy(module, constants)
        # By position as far as possible, which is how hooks and *args expect them.
        count = sum(map(str.__eq__, example, parameters))
        args, kwargs = tuple(example.values())[:count], dict(list(example.items())[count:])
        try:
            with torch.no_grad():
                outputs = _expose_state(private, args, kwargs)
        except ConversionError:
            raise
        except Exception as error:  # The module is the user's code.
            given = ", ".join(f"{name} {list(value.shape)}" for name, value in example.items())
            failures.append(f"the module does not run on {given}: {error!r}")
            continue
        private.register_forward_hook(_only_tensors)
        outputs = [f"{name}_out" if name in parameters else name for name in outputs]
        try:
            program = torch.export.export(private, args, kwargs)
        except Exception as error:
            raise ConversionError(
                f"torch.export cannot trace the module: {error}\n"
                "Remove Python branches on tensor values, or fix that input with `constants`."
            ) from error
        return Traced(program, list(example), outputs, list(constants))
    raise ConversionError(
        f"{failures[0]}\nGive each argument of forward its shape with `shapes`, and its type "
        "with the samples."
    )


def _parameters(module: Any) -> dict[str, bool]:
    """The arguments of forward, and whether each is required."""
    named = {
        name: each.default is each.empty
        for name, each in inspect.signature(module.forward).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    return named or {"input": True}


def _examples(parameters: Mapping[str, bool], hints: Hints) -> Iterator[dict[str, Any]]:
    """Inputs that the module may accept, the likeliest first."""
    import torch

    free = [name for name in parameters if name not in hints.cut.constants]
    required = [name for name in free if parameters[name]] or free[:1]
    shapes = {name: shape for name, shape in hints.cut.shapes.items() if name in free}
    if ONLY_INPUT in hints.cut.shapes and required:
        shapes[required[0]] = hints.cut.shapes[ONLY_INPUT]
    named = (*shapes, *hints.state)
    required = [name for name in free if parameters[name] or name in named] or required
    seen = glimpses(hints.first_samples, [name for name in required if name not in hints.state])
    seen = {k: v for k, v in seen.items() if k in required or (k in free and k not in _LABELS)}
    if not any(parameters.values()) and seen:
        required = [name for name in required if name in (*seen, *shapes, *hints.state)]
    if missing := [name for name in required if name not in (*seen, *shapes)]:
        raise ConversionError(
            f"the module cannot be traced without the shape of its arguments {missing}. Pass "
            f"samples that hold them as `calibration`, or shapes={{{missing[0]!r}: (1, ...)}}."
        )
    names = [name for name in free if name in (*seen, *shapes)]
    readings = [_readings(glimpse) for glimpse in seen.values()]
    generator = np.random.default_rng(0)
    for sampled in dict.fromkeys(zip(*readings, strict=True)) if seen else [()]:
        chosen = dict(zip(seen, sampled, strict=True)) | shapes
        for unknown in ("float32",) if set(names) <= set(seen) else ("float32", "int64"):
            types = {
                name: seen[name].dtype if name in seen else np.dtype(unknown) for name in names
            }
            yield {
                name: torch.from_numpy(_made_up(generator, name, chosen[name], types[name]))
                for name in names
            }


def _readings(given: Glimpse) -> tuple[Shape, ...]:
    """An input's shape if the sample is a batch, if it lacks a batch axis, and as it is."""
    one = given.shape[1:] if given.is_stacked else given.shape
    return (1, *given.shape[1:]), one if given.is_stacked else (1, *one), one


def _made_up(
    generator: np.random.Generator, name: str, shape: Sequence[int], dtype: np.dtype[Any]
) -> Any:
    if not all(map(is_fixed, shape)) or dtype.kind not in "biuf":
        raise ConversionError(
            f"{name!r} cannot be {dtype} of shape {list(shape)}. Give numbers, and extents that "
            "are positive integers."
        )
    if dtype.kind == "f":
        return generator.random(tuple(shape), np.float32)
    # Zero is a valid index, and true a valid mask.
    return np.full(tuple(shape), dtype.kind == "b", dtype)


def _private_copy(module: Any, constants: Mapping[str, Array]) -> Any:
    import torch

    # Tensors computed from weights, as by weight_norm, cannot be deep-copied.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in (*vars(part).values(), *part.buffers(recurse=False))
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    try:
        private = copy.deepcopy(module, computed).cpu().float().eval()
    except Exception as error:
        raise ConversionError(
            f"the module cannot be copied: {error!r}. Pass torch.export.export(module, example)."
        ) from error
    fixed = {
        name: torch.tensor(value.astype(np.float32) if value.dtype.kind == "f" else value)
        if value.ndim
        else value.item()
        for name, value in constants.items()
    }
    if fixed:
        private.forward = partial(private.forward, **fixed)
    return private


def _expose_state(module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[str]:
    """Make each assignment to a buffer an update in place, and return the outputs' names.

    torch.export records updates in place, but drops `self.h = ...` without a word.
    """
    import torch

    buffers = [
        (part, name, buffer, buffer.clone())
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False)
    ]
    runs, assigned = [], {}
    for _ in range(2):
        result = module(*copy.deepcopy(args), **copy.deepcopy(kwargs))
        runs.append({name: value.clone() for name, value in _named_outputs(result, "")})
        for part, name, buffer, first in buffers:
            now = getattr(part, name)
            if now is not None and (now.shape, now.dtype) == (buffer.shape, buffer.dtype):
                if now is not buffer:
                    assigned[part, name] = buffer
                setattr(part, name, buffer.copy_(first))
    for name, first in runs[0].items():
        second = runs[1].get(name)
        if (
            second is None
            or first.shape != second.shape
            or not torch.allclose(first, second, equal_nan=True)
        ):
            raise ConversionError(
                f"the module gives another {name!r} when it runs again on the same input, so it "
                "draws random numbers or keeps state outside its buffers. Keep state in a buffer "
                "of fixed shape and type (register_buffer), or pass it in and out with `state`."
            )

    def work_on_copies(*_: object) -> None:
        for part, name in assigned:
            assigned[part, name] = getattr(part, name)
            setattr(part, name, assigned[part, name].clone())

    def write_back(*_: object) -> None:
        for (part, name), buffer in assigned.items():
            setattr(part, name, buffer.copy_(getattr(part, name)))

    if assigned:
        module.register_forward_pre_hook(work_on_copies)
        module.register_forward_hook(write_back)
    return list(runs[0])


def _only_tensors(_module: Any, _args: Any, result: Any) -> tuple[Any, ...]:
    # An input that is returned as it is would take the output's name.
    return tuple(tensor.clone() for _, tensor in _named_outputs(result, ""))


def _named_outputs(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The tensors in what forward returns, named by their keys and positions."""
    import torch

    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_outputs(item, f"{name}_{key}" if name else str(key))
    elif hasattr(value, "_asdict"):
        yield from _named_outputs(value._asdict(), name)
    elif is_dataclass(value):
        yield from _named_outputs({f.name: getattr(value, f.name) for f in fields(value)}, name)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _named_outputs(item, f"{name or 'output'}_{index}")
