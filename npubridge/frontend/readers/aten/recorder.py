"""Running torch ops on real values, and writing those that depend on an input as nodes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from npubridge.errors import ConversionError
from npubridge.frontend.readers.aten import callers, quantized
from npubridge.frontend.readers.aten.control import unrolled
from npubridge.frontend.readers.aten.memory import Memory, View, as_array, storage
from npubridge.frontend.readers.aten.rules import (
    COMPLEX_RULES,
    NEVER_FOLDED,
    RULES,
    Call,
    UnsupportedError,
)
from npubridge.frontend.readers.aten.schemas import (
    HALVES,
    as_node,
    functional_form,
    has_fixed_shapes,
    has_out_argument,
    schema_of,
    tensors_in,
    written_arguments,
)
from npubridge.frontend.readers.aten.writer import Site, Writer
from npubridge.frontend.registry import converters
from npubridge.ir.tensor import Array

# Ops that hand a tensor's values to Python.
_READING = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
# Ops that ask a tensor only for its shape and type.
_SHAPE_ONLY = (
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
)
VARYING_SHAPE = (
    "The shape of its result depends on the input's values, and a .tflite file has fixed shapes. "
    "Keep all elements and mask them with torch.where, or take a fixed number with topk."
)


@dataclass(frozen=True)
class Escape:
    """A place where Python learns something about an input's values, and may act on it."""

    line: str
    what: str


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(
        self, reserved: Sequence[str], paths: dict[tuple[Any, View], str], *, keeps_values: bool
    ) -> None:
        super().__init__()
        self.writer = Writer(reserved)
        self.memory = Memory(self.writer, paths)
        self.modules: list[str] = []  # the paths of the modules that are running
        self.site: Site | None = None  # given by an exported program, which has no frames
        self.escapes: list[Escape] = []
        self.checks: dict[object, Any] = {}  # the value that each assertion read
        self.draws: dict[str, Array] = {}
        self.values: dict[str, Array] | None = {} if keeps_values else None
        self._served = {f"{c.domain}::{c.op_type}" for c in converters() if not c.is_built_in}
        self._running: list[Any] = []  # the op that the model called, and those that stand for it
        self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def is_constant(self, x: Any) -> bool:
        return self.memory.is_constant(x)

    def read(self, x: Any) -> str:
        with self.paused():
            if x.is_quantized and self.is_constant(x):
                return quantized.stored_weight(self.writer, x)
            name = self.memory.read(x)
            if self.values is not None and name in self.writer.producers:
                self.values.setdefault(name, as_array(x).copy())
            return name

    def array(self, x: Any) -> Array:
        with self.paused():
            return as_array(x)

    def escape(self, value: Any = None) -> None:
        """Python has read values that are only known at run time."""
        if self._running:
            raise UnsupportedError("One of its operands must be a constant.")
        if callers.is_checking():
            self.checks[callers.current_place()] = value
        else:
            self.escapes.append(Escape(callers.current_line(), "reads a tensor's values"))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_paused:
            return func(*args, **kwargs)
        if isinstance(func, torch._ops.HigherOrderOperator):
            with self:
                return self.higher_order(func, args, kwargs)
        operands = tensors_in([args, kwargs])
        if any(map(is_traceable_wrapper_subclass, operands)):
            return NotImplemented  # which lets the subclass call ops on its plain tensors
        if func is not torch.ops.aten.view.dtype:
            args, kwargs = [*map(widened, args)], {k: widened(v) for k, v in kwargs.items()}
        if self._running:
            return self._run(func, args, kwargs, operands)
        name = schema_of(func).name.partition("::")[2]
        site = self.site or Site(name, self.module_paths(), callers.current_line())
        self.writer.site = Site(self.writer.unique(site.stem), site.modules, site.line)
        start = len(self.writer.nodes)
        result = self._run(func, args, kwargs, operands)
        if len(self.writer.nodes) > start:
            self._publish(tensors_in(result), start)
        return result

    def module_paths(self) -> tuple[str, ...]:
        return with_containers(self.modules)

    def _publish(self, results: Sequence[Any], start: int) -> None:
        """Name the results of an op that the model called."""
        writer = self.writer
        made = {name for node in writer.nodes[start:] for name in node.outputs}
        for index, x in enumerate(results):
            if not self.is_constant(x) and (name := self.read(x)) in made:
                stem = writer.site.stem
                writer.public.setdefault(name, writer.unique(f"{stem}__{index}") if index else stem)

    def _run(self, func: Any, args: Any, kwargs: Any, operands: Sequence[Any]) -> Any:
        schema = schema_of(func)
        namespace, _, name = schema.name.partition("::")
        is_folded = (all(map(self.is_constant, operands)) or name in _SHAPE_ONLY) and not (
            schema.name in NEVER_FOLDED or torch.Tag.nondeterministic_seeded in func.tags
        )
        if name.startswith(("_assert", "sym_constrain")) and namespace == "aten":
            return None
        # A rule for an op that updates statistics gives its result at inference, or refuses it.
        if schema.is_mutable and (schema.name not in RULES or has_out_argument(func)):
            return self._mutate(func, args, kwargs, is_folded=is_folded)
        result = func(*args, **kwargs)
        results, old = tensors_in(result), [storage(x) for x in operands if name != "lift_fresh"]
        self.memory.fresh.update(storage(x) for x in results if storage(x) not in old)
        if "empty" in name and namespace == "aten" and not result.is_quantized:
            result.zero_()  # so that the same model gives the same file
        if is_folded and (namespace == "aten" or schema.name not in self._served):
            return result
        if not results:
            if name in _READING or (namespace != "aten" and result is not None):
                self.escape(result)
            return result
        return self._record(Call(self, func, result), args, kwargs, old)

    def _record(self, call: Call, args: Any, kwargs: Any, old: Sequence[Any]) -> Any:
        results, draws, start = tensors_in(call.result), len(self.draws), len(self.writer.nodes)
        given: Any
        if schema_of(call.function).name in self._served:
            given = self.unconverted(call.function, args, kwargs, len(results))
        else:
            try:
                given = self._translate(call, args, kwargs)
            except UnsupportedError as error:
                if self._running:
                    raise
                advice = str(error)
                if advice == VARYING_SHAPE or not has_fixed_shapes(call.function, args, kwargs):
                    advice = VARYING_SHAPE
                    self.escapes.append(Escape(self.writer.site.line, "gives a varying shape"))
                given = self.unconverted(call.function, args, kwargs, len(results), advice)
        parts = list(given) if isinstance(given, list | tuple) else [given]
        if len(self.draws) > draws and all(isinstance(part, torch.Tensor) for part in parts):
            return given  # Torch drew other numbers than those that the nodes stand for.
        parts += [None] * (len(results) - len(parts))
        for x, part in zip(results, parts, strict=False):
            is_view_of_constant = storage(x) in old and self.is_constant(x)
            if is_view_of_constant or (isinstance(part, torch.Tensor) and self.is_constant(part)):
                continue
            if part is None:
                advice = "Only its first result can be converted."
                (part,) = self.unconverted(call.function, args, kwargs, 1, advice)
            name = part if isinstance(part, str) else call.cast(part, x.dtype)
            if x.is_quantized and storage(x) not in old:
                name = quantized.rounded_like(call, name, x)
            if x.layout != torch.strided:
                raise ConversionError(
                    f"{self.writer.site.line} makes a sparse tensor from an input. Keep it dense."
                )
            self.memory.bind(x, name)
        inexact, made = self.writer.inexact, self.writer.nodes[start:]
        if causes := [inexact[name] for node in made for name in node.outputs if name in inexact]:
            inexact.setdefault(self.memory.read(results[-1]), causes[0])
        return call.result

    def _translate(self, call: Call, args: Any, kwargs: Any) -> Any:
        func = call.function
        is_complex = any(x.is_complex() for x in tensors_in([args, kwargs, call.result]))
        is_complex = is_complex or any(isinstance(each, complex) for each in args)
        own = (COMPLEX_RULES if is_complex else RULES).get(schema_of(func).name)
        is_repeated = func in self._running
        self._running.append(func)
        try:
            with self:
                given = own(call, *args, **kwargs) if own else NotImplemented
                # Some of torch's decompositions end in the op itself.
                for way in _decompositions(func) if not is_repeated else ():
                    given = way(*args, **kwargs) if given is NotImplemented else given
        except (UnsupportedError, ConversionError):
            raise
        except Exception as error:  # Decompositions are torch's code, and raise anything.
            raise UnsupportedError(f"Its arguments are not handled: {error!r}.") from error
        finally:
            self._running.pop()
        if given is NotImplemented:
            is_varying = torch.Tag.dynamic_output_shape in func.tags
            raise UnsupportedError(VARYING_SHAPE if is_varying else "")
        return given

    def unconverted(
        self, func: Any, args: Any, kwargs: Any, count: int, advice: str = ""
    ) -> tuple[str, ...]:
        """The op as a node in its own namespace, for a user's converter or for a refusal."""
        domain, _, op_type = schema_of(func).name.partition("::")
        operands, attributes = as_node(func, args, kwargs)
        names = [None if x is None else self.read(x) for x in operands]
        return self.writer.node(
            op_type, names, attributes, count=count, domain=domain, advice=advice
        )

    def _mutate(self, func: Any, args: Any, kwargs: Any, *, is_folded: bool) -> Any:
        """An op in place is its plain form, and then a write."""
        name, targets = schema_of(func).name, written_arguments(func, args, kwargs)
        if torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)  # It changes how memory is looked at, and no value.
        if is_folded:
            for target in targets:
                self.memory.prepare_write(target)
            return func(*args, **kwargs)
        if (plain := functional_form(func, args, kwargs)) is None:
            if self._running:
                raise UnsupportedError
            raise ConversionError(
                f"{self.writer.site.line or 'the model'} calls the op {name}, which changes its "
                "arguments in place, and a converter cannot express that. Use or define a form "
                "that returns its results."
            )
        with self._at(self.writer.site), self:
            values = tensors_in(plain())
            for target, value in zip(targets, values, strict=False):
                if not target.numel():  # as `out` may be
                    target.resize_(value.shape)
            pairs = [(t, torch.ops.aten.copy(t, v)) for t, v in zip(targets, values, strict=False)]
        for target, value in pairs:
            is_constant = self.is_constant(target) and self.is_constant(value)
            new = "" if is_constant else self.read(value)
            self.memory.prepare_write(target)
            if new:
                self.memory.write(target, new)
            target.copy_(value)
        return targets[0] if len(targets) == 1 else tuple(targets) if func._schema.returns else None

    @contextmanager
    def _at(self, site: Site) -> Iterator[None]:
        """Ops that stand for one that the model called are recorded as if it had called them."""
        before, self.site = (
            self.site,
            Site(site.stem.rstrip("_0123456789"), site.modules, site.line),
        )
        try:
            yield
        finally:
            self.site = before

    def higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        return unrolled(func, args, kwargs, self.is_constant)


def with_containers(paths: Sequence[str]) -> tuple[str, ...]:
    """Containers such as ModuleList are never called, so only their children are on the stack."""
    parts = [path.split(".") for path in paths if path]
    return tuple(dict.fromkeys(".".join(each[: n + 1]) for each in parts for n in range(len(each))))


def widened(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value


def _decompositions(func: Any) -> Iterator[Callable[..., Any]]:
    """Torch's ways to say an op in other ops. Each may answer NotImplemented."""
    yield func.decompose
    if func in decomposition_table:
        yield decomposition_table[func]
    if func.namespace == "prims" and hasattr(func, "impl_aten"):
        yield func.impl_aten
