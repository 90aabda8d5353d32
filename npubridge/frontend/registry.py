"""The bridge registry: which function converts which framework op."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Converter:
    op_type: str
    function: Callable[..., Any]
    framework: str | None
    domain: str | None
    target: str | None

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @property
    def origin(self) -> str:
        return f"{self.function.__module__}.{getattr(self.function, '__name__', 'a callable')}"

    @property
    def is_built_in(self) -> bool:
        return self.origin.startswith("npubridge.converters.")


_CONVERTERS: dict[str, list[Converter]] = {}


def register_converter(
    *op_types: str,
    framework: str | None = None,
    domain: str | None = None,
    target: str | None = None,
    override: bool = False,
) -> Callable[[Function], Function]:
    """Make a function the converter of one or more op types.

    It is called with a Builder, the node's inputs by position (None where one is omitted) and its
    attributes by keyword, and returns the output tensor or tensors. A node with an attribute that
    the function does not name is refused. A converter for one target wins on that target, and a
    user's converter wins over a built-in one. Replacing another user's needs `override`.
    """
    if not op_types or not all(isinstance(op_type, str) for op_type in op_types):
        raise ConversionError('name the op to convert, as in @register_converter("MyOp").')

    def register(function: Function) -> Function:
        where = framework, domain, target and target.lower()
        added = [Converter(op_type, function, *where) for op_type in op_types]
        for new in added:
            rivals = [old for old in _CONVERTERS.get(new.op_type, ()) if _clash(old, new)]
            if rivals and not override:
                raise ConversionError(
                    f"{new.op_type} already has the converter {rivals[0].origin}. "
                    "Pass override=True to replace it."
                )
        for new in added:
            known = [new, *_CONVERTERS.get(new.op_type, ())]
            _CONVERTERS[new.op_type] = sorted(known, key=lambda each: each.is_built_in)
        return function

    return register


def find_converter(node: Node, framework: str, lineage: Sequence[str]) -> Converter | None:
    """`lineage` names the target and then those that it derives from."""
    for target in (*lineage, None):
        for converter in _CONVERTERS.get(node.op_type, ()):
            if (
                converter.target == target
                and converter.framework in (None, framework)
                and converter.domain in (None, node.domain)
            ):
                return converter
    return None


def converters() -> list[Converter]:
    """Every converter in force, by framework and op type."""
    newest = {
        (c.framework or "", c.op_type.lower(), c.op_type, c.domain or "", c.target or ""): c
        for known in _CONVERTERS.values()
        for c in reversed(known)
    }
    return [newest[key] for key in sorted(newest)]


def _clash(a: Converter, b: Converter) -> bool:
    """Whether two converters of equal standing could both be meant for one node."""
    # Paddle has no domains, so a converter for it never meets one for a named domain.
    domains = ("" if c.framework == "paddle" and c.domain is None else c.domain for c in (a, b))
    pairs = (a.framework, b.framework), tuple(domains)
    overlap = all(x == y or None in (x, y) for x, y in pairs)
    return overlap and (a.target, a.is_built_in) == (b.target, b.is_built_in)
