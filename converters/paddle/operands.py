"""Registering Paddle converters, and reading operands that its formats store in several ways."""

from collections.abc import Callable, Sequence
from functools import partial

from npubridge.converters.common import geometry, operands
from npubridge.converters.common.operands import one_of
from npubridge.errors import ConversionError
from npubridge.frontend.registry import register_converter
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder, PadList
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

paddle_op = partial(register_converter, framework="paddle")
# An attribute, one tensor, or a tensor for each element.
IntList = int | Tensor | Sequence[int | Tensor]
Number = Tensor | float

_CHANNELS_FIRST = ("NCL", "NCW", "NCHW", "NCDHW", "NC", "AnyLayout")
_CHANNELS_LAST = ("NLC", "NWC", "NHWC", "NDHWC")


def ints(operand: IntList | None) -> list[int]:
    parts = operand if isinstance(operand, Sequence) else [] if operand is None else [operand]
    return [
        value
        for part in parts
        for value in operands.ints(part if isinstance(part, Tensor) else [part])
    ]


def integer(operand: IntList) -> int:
    values = ints(operand)
    require(len(values) == 1, f"{values} must be one integer")
    return values[0]


def channel_axis(data_format: str) -> int:
    one_of("data_format", data_format, (*_CHANNELS_FIRST, *_CHANNELS_LAST))
    return -1 if data_format in _CHANNELS_LAST else 1


def channels_first(
    b: Builder, x: Tensor, data_format: str, function: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply a function of [N, C, ...] tensors to one in any of Paddle's data formats."""
    axis = channel_axis(data_format)
    return b.move_axis(function(b.move_axis(x, axis, 1)), 1, axis)


def window_pads(x: Tensor, kernel: Ints, strides: Ints, paddings: Ints, algorithm: str) -> PadList:
    """`paddings` has one number for each axis, or its (before, after) side by side."""
    one_of("padding_algorithm", algorithm, ("EXPLICIT", "SAME", "VALID"))
    if algorithm == "SAME":
        return geometry.same_pads(x, kernel, strides)
    if algorithm == "VALID" or not paddings:
        return [(0, 0)] * len(kernel)
    return [(pad, pad) for pad in paddings] if len(paddings) == len(kernel) else paired(paddings)


def paired(paddings: Ints) -> PadList:
    require(len(paddings) % 2 == 0, f"the paddings {list(paddings)} do not come in pairs")
    return list(zip(paddings[::2], paddings[1::2], strict=True))


def require_inference(is_inference: bool) -> None:
    if not is_inference:
        raise ConversionError(
            "it was exported in training mode. Call eval() on the model, and export it again."
        )
