"""Measurements as extra ops, so that activations are reduced where they arise, and not copied."""

from dataclasses import replace
from typing import Any

from npubridge.ir.ops import SPECS
from npubridge.ir.program import upstream
from npubridge.ir.tensor import Tensor


def tap(name: str, *inputs: Tensor, **attrs: Any) -> Tensor:
    spec = SPECS[name]
    shape = spec.shape(*(tensor.shape for tensor in inputs), **attrs)
    return Tensor(name, shape, spec.dtype(inputs, attrs), inputs, attrs, inputs[0].sources)


def as_rows(x: Tensor, width: int) -> Tensor:
    shape = x.size // width, width
    return x if x.shape == shape else tap("reshape", x, shape=shape)


def copy_onto(root: Tensor, copies: dict[Tensor, Tensor]) -> None:
    """Copy the ops between the tensors that have a copy already and the root."""
    for tensor in upstream([root], lambda t: t in copies or t.is_constant):
        copies[tensor] = replace(tensor, inputs=tuple(copies.get(t, t) for t in tensor.inputs))
