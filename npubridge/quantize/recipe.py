"""All that decides how a float program becomes a typed one."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from npubridge.ir.tensor import Array, Interval, Quant, Tensor

Value = TypeVar("Value")


@dataclass(frozen=True)
class Format:
    """How one op's weights, or one table, are stored."""

    bits: int = 8
    block: int = 0  # how many weights of a row share a scale; 0 for all
    packed: bool = False  # two values in a byte; otherwise 4-bit values lie in int8

    @property
    def limits(self) -> tuple[int, int]:
        return (-127, 127) if self.bits == 8 else (-8, 7)


@dataclass(frozen=True)
class Weights:
    """The quantized constants of a weighted op; the bias is still real."""

    quantized: Array
    scales: Array  # one, one for each output channel, or [channels, blocks]
    zero: int
    bias: Array

    def real(self) -> Array:
        scales = self.scales.reshape(len(self.scales), -1, 1)
        blocks = self.quantized.reshape(len(self.quantized), scales.shape[1], -1)
        return np.asarray((blocks - np.float32(self.zero)) * scales).reshape(len(blocks), -1)


@dataclass(frozen=True)
class Recipe:
    """Every mapping is by tensor of the float program. An empty recipe leaves it in float."""

    # The integer type that each op computes in, or that an input arrives in.
    types: Mapping[Tensor, str] = field(default_factory=dict)
    # Channel c of the stored tensor is factors[c] times the real one.
    factors: Mapping[Tensor, Array] = field(default_factory=dict)
    # Of the stored tensors.
    ranges: Mapping[Tensor, Interval] = field(default_factory=dict)
    quants: Mapping[Tensor, Quant] = field(default_factory=dict)
    # Rounded with care; any others are rounded to the nearest step.
    weights: Mapping[Tensor, Weights] = field(default_factory=dict)
    halved: Collection[Tensor] = ()  # the float ops whose constants are stored as float16
    max_product_ratio: float | None = None
    # Ops that keep their input's scale on this target, though TFLite does not ask for it.
    tied: Collection[Tensor] = ()
    # Where they are not plain 8 bits. A float op that has one is quantized dynamically.
    formats: Mapping[Tensor, Format] = field(default_factory=dict)
    # Of the channels that weights read, by which a bias takes up the mean error of rounding.
    means: Mapping[Tensor, Array] = field(default_factory=dict)
    # Lookups whose table is also the weights of a layer, and so is stored as those are.
    tied_tables: Collection[Tensor] = ()
    # The last rounding of each large constant, with what it depended on. Recipes may share it.
    memo: dict[Tensor, tuple[Hashable, Any]] = field(default_factory=dict)

    def remembered(self, tensor: Tensor, key: Hashable, compute: Callable[[], Value]) -> Value:
        if tensor not in self.memo or self.memo[tensor][0] != key:
            self.memo[tensor] = key, compute()
        value: Value = self.memo[tensor][1]
        return value
