"""What is known of an op: its shape, value, layout class, scale rule and TFLite form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from npubridge.errors import ConversionError
from npubridge.ir.tensor import UNBOUNDED, Array, Interval, Quant, Shape, Tensor


class Layout(Enum):
    """Which orders of its axes an op can work in."""

    ELEMENTWISE = auto()  # any; operands have equal rank and broadcast
    ANY = auto()  # any, once `axis`, `axes` and the per-axis attributes follow
    LAST = auto()  # any that keeps the last axis last
    FIXED = auto()


class Scales(Enum):
    """How an op's integer kernel ties its output's scale to its inputs'."""

    FREE = auto()
    SAME = auto()
    WEIGHTED = auto()  # free; inputs are data, weights [out, ..., in] and bias


@dataclass(frozen=True)
class Builtin:
    """One TFLite operator."""

    name: str
    inputs: Sequence[Tensor]
    version: int = 1
    options_table: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    # Of an operator with several results: the others' types, and None in the op's own place.
    results: Sequence[str | None] = (None,)


@dataclass(frozen=True)
class OpSpec:
    name: str
    shape: Callable[..., Shape]  # (*input shapes, **attrs)
    evaluate: Callable[..., Array]  # (*input arrays, **attrs)
    layout: Layout
    encode: Callable[[Tensor], Builtin] | None = None  # None: always lowered to other ops
    # The quantized types that have a kernel in every supported runtime, with the op version.
    kernels: Mapping[str, int] = field(default_factory=dict)
    scales: Scales = Scales.FREE
    fixed_output: Quant | None = None  # in int8
    per_axis: tuple[str, ...] = ()  # attributes with one entry for each axis
    dtype: Callable[[Sequence[Tensor], Mapping[str, Any]], str] = lambda inputs, _: inputs[0].dtype
    moves_only: bool = False  # every output element is a copy of an input element
    takes_clamp: bool = False  # has a fused activation
    saturates: bool = False  # has none, but its integer range can stand in for a clamp
    responds: Interval = UNBOUNDED  # outside it, the output no longer changes with the input
    macs: Callable[[Tensor], int] = lambda _: 0


SPECS: dict[str, OpSpec] = {}
# The op versions of most quantized kernels.
USUAL = {"uint8": 1, "int8": 2, "int16": 3}
EIGHT_BIT = {"uint8": 1, "int8": 2}
ACTIVATIONS: dict[Interval, str] = {
    (0.0, float("inf")): "RELU",
    (-1.0, 1.0): "RELU_N1_TO_1",
    (0.0, 6.0): "RELU6",
}


def define(spec: OpSpec) -> None:
    SPECS[spec.name] = spec


def version(op: Tensor, **others: int) -> int:
    """The op version for the type that the op reads; `others` adds types such as bool."""
    return {**SPECS[op.op].kernels, **others}.get(op.inputs[0].dtype, 1)


def activation(op: Tensor) -> dict[str, int]:
    """The fused activation option. Any other clamp is left to the output's integer range."""
    name = ACTIVATIONS.get(op.attrs.get("clamp", UNBOUNDED), "NONE")
    return {"fusedActivationFunction": ("NONE", "RELU", "RELU_N1_TO_1", "RELU6").index(name)}


def same_shape(shape: Shape, *_: Shape, **__: object) -> Shape:
    return shape


def with_axis(shape: Sequence[int], axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def require(condition: object, problem: str) -> None:
    """Refuse operands that do not fit together."""
    if not condition:
        raise ConversionError(f"{problem}. Check the model and the input shapes given for it.")
