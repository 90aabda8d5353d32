"""TensorFlow's tensor lists, in which a Keras 3 recurrent layer keeps the steps of its WHILE loop.

The loop is unrolled, so every index is known, and the lists never reach the file. They are
Select TF ops or custom ops. Their options hold types and lengths, which the elements bring along.
"""

from collections.abc import Callable, Sequence

import numpy as np

from npubridge.converters.common import shapes
from npubridge.converters.common.operands import check_steps, ints, number
from npubridge.converters.tflite.options import tflite_op
from npubridge.frontend.registry import Function
from npubridge.frontend.sweep import SEQUENCE
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor, constant

_UNSET = constant(np.zeros(0, np.float32))


def _list_op(name: str) -> Callable[[Function], Function]:
    return tflite_op(f"TensorList{name}", f"FlexTensorList{name}")


@_list_op("Reserve")
def reserve(b: Builder, shape: Tensor, count: Tensor, *, custom_options: bytes = b"") -> Tensor:
    check_steps(number(count))
    return _list([_UNSET] * number(count))


@_list_op("FromTensor")
def from_tensor(b: Builder, x: Tensor, shape: Tensor, *, custom_options: bytes = b"") -> Tensor:
    check_steps(x.shape[0])
    return _list(shapes.unstack(b, x, 0))


@_list_op("Length")
def length(b: Builder, items: Tensor, *, custom_options: bytes = b"") -> Tensor:
    return b.constant(len(_elements(items)), "int32")


@_list_op("GetItem")
def get_item(
    b: Builder, items: Tensor, index: Tensor, shape: Tensor, *, custom_options: bytes = b""
) -> Tensor:
    elements, at = _elements(items), number(index)
    require(0 <= at < len(elements), f"index {at} is outside a list of {len(elements)}")
    return _zeros(b, elements, shape) if elements[at] is _UNSET else elements[at]


@_list_op("SetItem")
def set_item(
    b: Builder, items: Tensor, index: Tensor, x: Tensor, *, custom_options: bytes = b""
) -> Tensor:
    """A list that may grow does so; for any other, the source itself fails past the end."""
    elements, at = _elements(items), number(index)
    require(at >= 0, f"index {at} is outside the list")
    check_steps(at)
    return _list([*elements[:at], *[_UNSET] * (at - len(elements)), x, *elements[at + 1 :]])


@_list_op("Stack")
def stack(b: Builder, items: Tensor, shape: Tensor, *, custom_options: bytes = b"") -> Tensor:
    elements = _elements(items)
    return shapes.stack(b, [_zeros(b, elements, shape) if x is _UNSET else x for x in elements])


def _list(elements: Sequence[Tensor]) -> Tensor:
    return Tensor(SEQUENCE, (), SEQUENCE, tuple(elements))


def _elements(items: Tensor) -> Sequence[Tensor]:
    require(items.op == SEQUENCE, "an operand that must be a tensor list is a tensor")
    return items.inputs


def _zeros(b: Builder, elements: Sequence[Tensor], shape: Tensor) -> Tensor:
    """The value of an element that was never set."""
    like = next((x for x in elements if x is not _UNSET), None)
    extents = like.shape if like else ints(shape)
    require(min(extents, default=0) >= 0, "an element that was never set has no known shape")
    return b.expand(b.constant(0, like.dtype if like else "float32"), extents)
