"""Random numbers. A .tflite file cannot draw them on an NPU, so each draw becomes an input."""

from typing import Literal

from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.emitter import check_size
from npubridge.ir.tensor import Tensor


def noise(b: Builder, kind: Literal["normal", "uniform"], shape: Ints) -> Tensor:
    """Standard normal numbers, or uniform ones from 0 to 1. Translation names the input."""
    check_size(shape)
    if 0 in shape:
        return b.expand(b.constant(0.0), shape)
    return Tensor("input", tuple(map(int, shape)), attrs={"noise": kind, "node": b.sources[0]})


def bernoulli(b: Builder, chance: Tensor) -> Tensor:
    """True with that chance."""
    return b.binary("less", noise(b, "uniform", chance.shape), chance)
