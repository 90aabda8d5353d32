"""All that decides how a float program becomes a typed one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from npubridge.ir.tensor import Array, Interval, Quant, Tensor


@dataclass(frozen=True)
class Weights:
    """The quantized constants of a weighted op; the bias is still real."""

    quantized: Array
    scales: Array  # one, or one for each output channel
    zero: int
    bias: Array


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
    half_weights: bool = False  # of the ops that have no scheme of their own
    max_product_ratio: float | None = None
    # Ops that keep their input's scale on this target, though TFLite does not ask for it.
    tied: Collection[Tensor] = ()
    weight_bits: int = 8

    def has_half_weights(self, op: Tensor) -> bool:
        return (
            op.scheme.precision == "float16" and bool(self.types)
            if op.scheme
            else self.half_weights
        )


@dataclass(frozen=True)
class Step:
    """An accuracy step that was tried, and its gain on held-out samples."""

    name: str
    gain_db: float
    kept: bool
