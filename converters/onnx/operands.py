"""Registering ONNX converters, and reading operands that opsets spell in several ways."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from npubridge.converters import geometry
from npubridge.errors import ConversionError
from npubridge.frontend.registry import register_converter
from npubridge.ir.arranger import MAX_INDICES, Ints
from npubridge.ir.builder import Builder, PadList
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

onnx_op = partial(register_converter, framework="onnx", domain="")
# Many lists were attributes in old opsets and are inputs, of the same name, in new ones.
IntList = Tensor | Ints
_MAX_LIST = 2**20


def ints(operand: IntList | None) -> list[int]:
    """A list of integers, from an attribute or a constant input; empty if omitted."""
    if isinstance(operand, Tensor):
        check_size([operand.size], _MAX_LIST)
        operand = operand.value.ravel().tolist()
    return [] if operand is None else list(map(operator.index, operand))


def number(operand: Tensor | float) -> Any:
    """One number, from an attribute or a constant input."""
    if not isinstance(operand, Tensor):
        return operand
    require(operand.size == 1, f"an operand of shape {list(operand.shape)} must be one number")
    return operand.value.item()


def one_of(attribute: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ConversionError(
            f"its {attribute} is {value!r}. Export it with one of {list(choices)}."
        )


def paired(pads: Ints) -> PadList:
    """ONNX lists all the beginnings, then all the ends."""
    require(len(pads) % 2 == 0, f"the pads {list(pads)} do not come in pairs")
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def window_pads(
    x: Tensor,
    kernel: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    auto_pad: str,
    pads: Ints,
) -> PadList | None:
    one_of("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    if auto_pad.startswith("SAME"):
        return geometry.same_pads(x, kernel, strides, dilations, lower=auto_pad == "SAME_LOWER")
    return None if auto_pad == "VALID" else paired(pads)


def positions(b: Builder, count: int, axis: int = 0, rank: int = 1) -> Tensor:
    """0 to count - 1 in int32, along one axis of a tensor of that rank."""
    check_size([count], MAX_INDICES)
    return b.constant(np.arange(count).reshape(count, *[1] * (rank - 1 - axis)), "int32")
