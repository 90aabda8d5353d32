"""Choosing the arguments that a PyTorch model is called with, from the samples and the shapes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.frontend.translate import ONLY_INPUT, Cut, is_fixed, start_sweep
from npubridge.ir.tensor import Array, Shape
from npubridge.samples.feeds import InputSpec, Samples, is_random, read_samples
from npubridge.samples.shapes import Glimpse, filled, glimpses

# Given these, a model computes its training loss.
_LABELS = ("label", "labels", "target", "targets")


@dataclass(frozen=True)
class Hints:
    """What the arguments of a conversion say about a module's inputs."""

    cut: Cut = field(default_factory=Cut)
    first_samples: Samples | None = None
    state: Collection[str] = ()


@dataclass(frozen=True)
class Arguments:
    """One way to call forward."""

    feed: Mapping[str, Array]
    parameters: Mapping[str, Parameter]  # of forward, but for *args and **kwargs
    constants: Sequence[str]  # the names in `constants` that it is given
    optional: Sequence[str]  # the inputs that are left out unless forward uses them
    bundle: str  # the parameter, if any, that takes as a dict all that has no parameter of its own

    def bound(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """By position as far as possible, which is how hooks and *args expect them."""
        kwargs = {k: v for k, v in values.items() if k in self.parameters or not self.bundle}
        if self.bundle:
            kwargs[self.bundle] = {k: v for k, v in values.items() if k not in kwargs}
        args = []
        for name, parameter in self.parameters.items():
            if name not in kwargs or parameter.kind is Parameter.KEYWORD_ONLY:
                break
            args.append(kwargs.pop(name))
        return args, kwargs


def likely_arguments(signature: Signature, hints: Hints) -> Iterator[Arguments]:
    """Inputs that the module may accept, the likeliest first."""
    cut, kinds = hints.cut, {each.kind for each in signature.parameters.values()}
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    parameters = {k: p for k, p in signature.parameters.items() if p.kind not in variadic}
    is_nameless = not parameters
    parameters = parameters or {"input": Parameter("input", Parameter.POSITIONAL_ONLY)}
    free = [name for name in parameters if name not in cut.constants]
    required = [name for name in free if parameters[name].default is Parameter.empty]
    shapes = {k: v for k, v in cut.shapes.items() if k not in (*cut.constants, *cut.inputs)}
    shapes |= {name: cut.shapes[name] for name in free if name in cut.shapes}
    if ONLY_INPUT in shapes and free:
        shapes[(required or free)[0]] = shapes.pop(ONLY_INPUT)
    wanted = [n for n in free if n in (*required, *shapes, *hints.state)] or free[:1]
    seen = glimpses(hints.first_samples, [name for name in wanted if name not in hints.state])
    left_out = (*_LABELS, *cut.constants, *cut.inputs)
    seen = {name: each for name, each in seen.items() if name in wanted or name not in left_out}
    if not required and seen:
        wanted = [name for name in wanted if name in (*seen, *shapes, *hints.state)]
    given = dict.fromkeys([*seen, *shapes])
    own, others = [n for n in free if n in given], [n for n in given if n not in parameters]
    missing = [name for name in wanted if name not in given]
    if not required and not own and free:
        missing = missing or free[:1]
    if missing and not (others and len(missing) == 1):
        raise ConversionError(
            f"the module cannot be traced without the shape of its arguments {missing}. Pass "
            f"samples that hold them as `calibration`, or shapes={{{missing[0]!r}: (1, ...)}}."
        )
    # What has no parameter of its own goes to **kwargs, or as a dict to the one that is left.
    takes_any = Parameter.VAR_KEYWORD in kinds
    ways = [([*own, *others], "")] if takes_any and others and (is_nameless or not missing) else []
    ways.append(([*own, *others], missing[0]) if missing else (own, ""))
    optional = [name for name in others if name not in (*shapes, *hints.state)]
    for names, bundle in ways:
        constants = [k for k in cut.constants if k in parameters or bundle or takes_any]
        for specs in _likely_specs(names, seen, shapes):
            feed = sample_feed(specs, hints)
            yield Arguments(feed, parameters, constants, optional, bundle)


def _likely_specs(
    names: Sequence[str], seen: Mapping[str, Glimpse], shapes: Mapping[str, Sequence[int]]
) -> Iterator[list[InputSpec]]:
    seen = {name: seen[name] for name in names if name in seen}
    readings = [_readings(glimpse) for glimpse in seen.values()]
    choices = (
        dict(zip(seen, sampled, strict=True)) | dict(shapes)
        for sampled in (zip(*readings, strict=True) if seen else [()])
    )
    for chosen in dict.fromkeys(tuple(tuple(each[name]) for name in names) for each in choices):
        for unknown in ("float32",) if len(names) == len(seen) else ("float32", "int64"):
            types = [seen[name].dtype if name in seen else np.dtype(unknown) for name in names]
            yield list(map(_spec, names, chosen, types))


def _readings(given: Glimpse) -> tuple[Shape, ...]:
    """An input's shape if the sample is a batch, if it lacks a batch axis, and as it is."""
    one = given.shape[1:] if given.is_stacked else given.shape
    return (1, *given.shape[1:]), one if given.is_stacked else (1, *one), one


def _spec(name: str, shape: Shape, dtype: np.dtype[Any]) -> InputSpec:
    if not all(map(is_fixed, shape)) or dtype.kind not in "biuf":
        raise ConversionError(
            f"{name!r} cannot be {dtype} of shape {list(shape)}. Give real numbers, and extents "
            "that are positive integers."
        )
    return InputSpec(name, shape, np.dtype("float32") if dtype.kind == "f" else dtype)


def sample_feed(
    specs: Sequence[InputSpec], hints: Hints, usual: Mapping[str, Array] = {}
) -> dict[str, Array]:
    """The first sample. An input that it does not fit gets its usual value, or a made-up one."""
    generator, samples = np.random.default_rng(0), hints.first_samples
    feed = {spec.name: usual.get(spec.name, _made_up(generator, spec)) for spec in specs}
    if samples is not None and not is_random(samples):
        # Calibration reads the samples too, and is the one to say what is wrong with them.
        with suppress(ConversionError, StopIteration):
            fed = [name for name in feed if name not in (*hints.state, *hints.cut.constants)]
            seen = glimpses(samples, fed)
            if sampled := [spec for spec in specs if spec.name in seen]:
                ignored = [name for name in seen if name not in feed]
                feed |= next(read_samples(samples, sampled, ignored=ignored))
    return feed


def _made_up(generator: np.random.Generator, spec: InputSpec) -> Array:
    if spec.dtype.kind == "f":
        return np.asarray(generator.random(spec.shape, np.float32))
    # Zero is a valid index, and true a valid mask.
    return np.full(spec.shape, spec.dtype.kind == "b", spec.dtype)


def fixed_shapes(declared: Graph, hints: Hints, notes: list[str]) -> dict[str, Shape]:
    """The shapes of a program's inputs, with open axes from `shapes` or from the samples."""
    cut = hints.cut if hints.cut.inputs else hints.cut.for_graph(declared, hints.state)
    shapes = {name: shape for name, shape in cut.shapes.items() if name in declared.inputs}
    fed = [name for name in declared.inputs if name not in (*cut.constants, *hints.state)]
    seen = {} if cut.inputs else glimpses(hints.first_samples, fed)
    for name, declaration in declared.inputs.items():
        extents = [int(n or 0) if is_fixed(n) else None for n in declaration.shape or ()]
        if name in shapes or None not in extents:
            continue
        if name in seen and (shape := filled(extents, seen[name])):
            shapes[name] = shape
            notes.append(f"Input {name!r} takes the shape {list(shape)} from the samples.")
        elif name in cut.constants and cut.constants[name].ndim == len(extents):
            shapes[name] = cut.constants[name].shape
        elif name in hints.state:
            shapes[name] = [n or 1 for n in extents]
    declared.output(*declared.inputs)
    sweep = start_sweep(declared, Cut(shapes), (), notes)
    return {name: x.shape for name, x in sweep.inputs.items()}
