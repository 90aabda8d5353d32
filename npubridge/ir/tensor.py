"""Tensors. Each is also the op that computes it, so a graph is a web of tensors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from npubridge.errors import ConversionError

Array = NDArray[Any]
Shape = tuple[int, ...]
Interval = tuple[float, float]

MAX_RANK = 4  # of the ops that NPUs run
UNBOUNDED: Interval = (-math.inf, math.inf)
QUANTIZED = {"int8": (-128, 127), "uint8": (0, 255), "int16": (-32768, 32767)}


@dataclass(frozen=True)
class Quant:
    """real = (quantized - zero) * scale, for one integer type."""

    dtype: str
    scale: float
    zero: int = 0

    @property
    def interval(self) -> Interval:
        """The real values that the type spans."""
        low, high = QUANTIZED[self.dtype]
        return (low - self.zero) * self.scale, (high - self.zero) * self.scale

    def encode(self, real: Array) -> Array:
        with np.errstate(over="ignore"):  # A fill is clipped below.
            steps = np.asarray(np.asarray(real) / np.float32(self.scale))
        np.rint(steps, out=steps)
        steps += self.zero
        return steps.clip(*QUANTIZED[self.dtype], out=steps).astype(self.dtype)

    def decode(self, quantized: Array) -> Array:
        return np.asarray((quantized.astype(np.float32) - self.zero) * np.float32(self.scale))

    def as_type(self, dtype: str) -> "Quant":
        """The same real interval in another type; between 8-bit types, the same grid too."""
        if dtype == self.dtype:
            return self
        low, high = self.interval
        if dtype == "int16":
            return Quant(dtype, max(-low, high) / 32768)
        if self.dtype == "int16":
            return Quant("int8", self.scale * 256).as_type(dtype)
        return Quant(dtype, self.scale, self.zero + (128 if dtype == "uint8" else -128))


@dataclass(frozen=True, eq=False)
class Scheme:
    """The precision planned for an op, and for the ops that it is lowered to."""

    precision: str


@dataclass(eq=False, repr=False, slots=True)
class Tensor:
    """A value with a fixed shape: an input, a constant, or the result of `op` on `inputs`."""

    op: str
    shape: Shape
    dtype: str = "float32"
    inputs: tuple["Tensor", ...] = ()
    attrs: dict[str, Any] = field(default_factory=dict)
    sources: tuple[str, ...] = ()  # the source nodes that it stands for
    data: Array | None = None
    # Of a constant that the source had quantized: every element is a whole multiple of its step.
    steps: Array | None = None
    quant: Quant | None = None
    channel_scales: Array | None = None  # of quantized weights and biases, along axis 0
    # Kept by the Program that holds the tensor; None while there is none.
    _readers: dict["Tensor", None] | None = None
    scheme: Scheme | None = None  # None: the conversion's default
    # A multiple of the calibrated range, for a value that rounding before it can enlarge.
    headroom: float = 1.0
    origin: int | None = None  # of a lowered op: the position of the op that it was made from

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def is_shared(self) -> bool:
        """Whether these are weights with unlike uses, which folding anything into would part."""
        return "shared" in self.attrs

    @property
    def value(self) -> Array:
        """The elements of a constant. Asking any other tensor refuses the node at hand."""
        if self.data is None:
            raise ConversionError(
                "an operand that must be constant is only known at run time. "
                "Make it a constant when exporting, or cut the graph before this node."
            )
        return self.data

    @property
    def readers(self) -> list["Tensor"]:
        """The distinct ops that read this tensor. A graph output counts as one."""
        return list(self._readers or ())

    @property
    def has_one_reader(self) -> bool:
        return len(self._readers or ()) == 1

    @property
    def operands(self) -> list["Tensor"]:
        """The inputs that are computed at run time."""
        return [tensor for tensor in self.inputs if tensor.data is None]

    @property
    def label(self) -> str:
        """How messages name this tensor."""
        return self.sources[0] if self.sources else str(self.attrs.get("name", self.op))

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)} {self.label}>"


def link(tensors: Iterable[Tensor]) -> None:
    """Record who reads these tensors. Each must come after its inputs, unless they are linked."""
    for tensor in tensors:
        tensor._readers = {}
        for operand in tensor.inputs:
            _readers_of(operand)[tensor] = None


def unlink(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor._readers = None


def is_linked(tensor: Tensor) -> bool:
    return tensor._readers is not None


def redirect(reader: Tensor, old: Tensor, new: Tensor) -> None:
    reader.inputs = tuple(new if tensor is old else tensor for tensor in reader.inputs)
    del _readers_of(old)[reader]
    _readers_of(new)[reader] = None


def release(tensor: Tensor) -> list[Tensor]:
    """Unlink the tensor if nothing reads it, and all that only it read. Returns those."""
    dead, pending = [], [tensor]
    while pending:
        tensor = pending.pop()
        if tensor._readers == {} and tensor.op != "input":
            tensor._readers = None
            dead.append(tensor)
            for operand in dict.fromkeys(tensor.inputs):
                del _readers_of(operand)[tensor]
                pending.append(operand)
    return dead


def _readers_of(tensor: Tensor) -> dict[Tensor, None]:
    assert tensor._readers is not None
    return tensor._readers


def constant(data: Array, quant: Quant | None = None) -> Tensor:
    """A constant that holds the array as it is."""
    return Tensor("constant", data.shape, data.dtype.name, data=data, quant=quant)


def integers(values: object) -> Tensor:
    """An int32 constant, as TFLite takes shapes, axes and paddings."""
    return constant(np.asarray(values, np.int32))


def is_all(tensor: Tensor, number: float) -> bool:
    """Whether a tensor is a constant that holds this number throughout."""
    return tensor.data is not None and bool((tensor.data == number).all())
