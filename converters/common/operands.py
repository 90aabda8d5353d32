"""Reading operands that a model may give as attributes or as constant inputs."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from npubridge import limits
from npubridge.errors import ConversionError
from npubridge.ir.arranger import MAX_INDICES, Ints
from npubridge.ir.builder import Builder
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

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


def positions(b: Builder, count: int, axis: int = 0, rank: int = 1) -> Tensor:
    """0 to count - 1 in int32, along one axis of a tensor of that rank."""
    check_size([count], MAX_INDICES)
    return b.constant(np.arange(count).reshape(count, *[1] * (rank - 1 - axis)), "int32")


def check_steps(count: int) -> None:
    """Of a recurrent layer, a loop or a sequence."""
    if count > limits.MAX_STEPS:
        raise ConversionError(
            f"it has more than {limits.MAX_STEPS:,} steps, the most that are unrolled. "
            "Export it for a shorter sequence, with its states as inputs and outputs."
        )
