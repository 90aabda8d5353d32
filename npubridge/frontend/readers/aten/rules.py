"""What a rule for an ATen op gets, and how it is registered.

A rule takes a `Call` and the op's own arguments, all with real values. It gives each result as the
name of a node's output, or as a tensor that it computed with other torch ops, which are recorded in
turn. None is a result that it cannot give, and NotImplemented leaves the op to torch's own
decomposition.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from onnx import helper

from npubridge.frontend.readers.aten.writer import Writer
from npubridge.ir.tensor import Array

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = Sequence[int]

RULES: dict[str, Callable[..., Any]] = {}
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}
# Ops that are recorded even if all their operands are constants.
NEVER_FOLDED: set[str] = set()
# The domain of the few nodes that ONNX has no op for. converters/torch.py converts them.
OWN_DOMAIN = "npubridge"
TRAINING = "It is in training mode. Call model.eval() before exporting, and pass `training` on."


class UnsupportedError(Exception):
    """An op cannot be written as nodes. The message is the advice, if there is any."""


class Recording(Protocol):
    writer: Writer
    draws: dict[str, Array]

    def read(self, x: Any) -> str: ...

    def is_constant(self, x: Any) -> bool: ...

    def array(self, x: Any) -> Array: ...


def rule(
    *names: str, table: dict[str, Callable[..., Any]] = RULES, folds: bool = True
) -> Callable[[Function], Function]:
    """Serve all overloads of these ops. A name without a namespace is in aten."""

    def register(function: Function) -> Function:
        for name in names:
            table[full := name if "::" in name else f"aten::{name}"] = function
            NEVER_FOLDED.update(() if folds else [full])
        return function

    return register


def graph_type(dtype: Any) -> np.dtype[Any]:
    """Floats of every width are float32, and so are the real values of a quantized tensor."""
    name = str(dtype).removeprefix("torch.")
    is_real = dtype.is_floating_point or dtype.is_complex or name.startswith("q")
    return np.dtype("float32" if is_real else name)


def axes_of(x: Any, dim: int | Ints | None) -> list[int]:
    """None and no axes at all mean every axis. A scalar accepts axis 0, but has none."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [axis % x.ndim for axis in dims] if x.ndim else []


@dataclass(frozen=True)
class Call:
    recording: Recording
    function: Any  # the overload that was called
    result: Any  # what torch computed

    @property
    def name(self) -> str:
        return str(self.function.name().partition("::")[2].partition(".")[0])

    @property
    def overload(self) -> str:
        return str(self.function.name().partition(".")[2])

    @property
    def first(self) -> Any:
        return self.result if isinstance(self.result, torch.Tensor) else self.result[0]

    @property
    def writer(self) -> Writer:
        return self.recording.writer

    def is_constant(self, x: Any) -> bool:
        return not isinstance(x, torch.Tensor) or self.recording.is_constant(x)

    def named(self, x: Any) -> Any:
        return self.recording.read(x) if isinstance(x, torch.Tensor) else x

    def op(self, op_type: str, *operands: Any, **attributes: Any) -> str:
        """An ONNX node. An operand is a tensor, a name, None, an array, or whole numbers."""
        return self.ops(1, op_type, *operands, **attributes)[0]

    def ops(
        self, count: int, op_type: str, *operands: Any, domain: str = "", **attributes: Any
    ) -> tuple[str, ...]:
        names = [self.named(x) for x in operands]
        return self.writer.node(op_type, names, attributes, count=count, domain=domain)

    def reshape(self, x: Any, shape: Ints | None = None) -> str:
        """By default, to the result's shape."""
        return self.writer.reshape(
            self.named(x), tuple(self.first.shape if shape is None else shape)
        )

    def transpose(self, x: Any, perm: Ints) -> str:
        return self.writer.transpose(self.named(x), perm)

    def cast(self, x: Any, dtype: Any = None) -> str:
        """A tensor, a name or a number in this type; by default, in the result's."""
        wanted = graph_type(dtype or self.first.dtype)
        if not isinstance(x, torch.Tensor | str):
            with np.errstate(over="ignore"):
                name = self.writer.constant(np.array(x).astype(wanted))
            self.writer.infinite.update([name] if x == -np.inf else ())
            return name
        if not isinstance(x, str) and graph_type(x.dtype) == wanted:
            return self.recording.read(x)
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(wanted))
