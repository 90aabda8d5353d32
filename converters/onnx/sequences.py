"""Sequences of tensors. Their length is known at conversion, so they never reach the file."""

from collections.abc import Sequence

from npubridge.converters.common import shapes
from npubridge.converters.common.operands import check_steps, ints, number
from npubridge.converters.onnx.control import Body
from npubridge.converters.onnx.operands import onnx_op
from npubridge.frontend.sweep import SEQUENCE
from npubridge.ir.arranger import positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


@onnx_op("SequenceConstruct")
def construct(b: Builder, *elements: Tensor) -> Tensor:
    check_steps(len(elements))
    return Tensor(SEQUENCE, (), SEQUENCE, elements)


# The first element to be inserted brings its type.
@onnx_op("SequenceEmpty")
def empty(b: Builder, *, dtype: int = 1) -> Tensor:
    return construct(b)


@onnx_op("SequenceLength")
def length(b: Builder, sequence: Tensor) -> Tensor:
    return b.constant(len(_elements(sequence)), "int64")


@onnx_op("SequenceAt")
def element_at(b: Builder, sequence: Tensor, position: Tensor) -> Tensor:
    elements = _elements(sequence)
    if position.is_constant:
        return elements[_index(position, elements)]
    alike = len({element.shape for element in elements}) == 1
    require(alike, "a position that is only known at run time needs elements of one shape")
    index = b.binary("floor_mod", b.cast(b.reshape(position, ()), "int32"), len(elements))
    return b.take(shapes.stack(b, elements, 0), index, 0)


@onnx_op("SequenceInsert")
def insert(b: Builder, sequence: Tensor, x: Tensor, position: Tensor | None = None) -> Tensor:
    elements = _elements(sequence)
    at_end = position is None or number(position) == len(elements)
    elements.insert(len(elements) if position is None or at_end else _index(position, elements), x)
    return construct(b, *elements)


@onnx_op("SequenceErase")
def erase(b: Builder, sequence: Tensor, position: Tensor | int = -1) -> Tensor:
    elements = _elements(sequence)
    del elements[_index(position, elements)]
    return construct(b, *elements)


@onnx_op("SequenceMap")
def map_elements(b: Builder, sequence: Tensor, *others: Tensor, body: Body) -> list[Tensor]:
    count = len(_elements(sequence))
    require(count, "the sequence is empty")
    columns = (_elements(x) if x.op == SEQUENCE else [x] * count for x in (sequence, *others))
    results = [body(*row) for row in zip(*columns, strict=True)]
    return [construct(b, *elements) for elements in zip(*results, strict=True)]


@onnx_op("SplitToSequence")
def split_to_sequence(
    b: Builder, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensor:
    """`split` lists the parts' sizes, or is the one size that all but the last part have."""
    extent = x.shape[positive_axis(axis, x.rank)]
    if split is not None and split.rank:
        check_steps(split.size)
        return construct(b, *b.split(x, ints(split), axis))
    size = 1 if split is None else number(split)
    require(size > 0, f"a part cannot have the size {size}")
    check_steps(extent // size)
    if split is None and not keepdims:
        return construct(b, *shapes.unstack(b, x, axis))
    starts = range(0, extent, size)
    return construct(b, *(b.slice(x, {axis: slice(start, start + size)}) for start in starts))


@onnx_op("ConcatFromSequence")
def concat(b: Builder, sequence: Tensor, *, axis: int, new_axis: int = 0) -> Tensor:
    elements = _elements(sequence)
    return shapes.stack(b, elements, axis) if new_axis else b.concat(elements, axis)


def _elements(sequence: Tensor) -> list[Tensor]:
    require(sequence.op == SEQUENCE, "an operand that must be a sequence is a tensor")
    return list(sequence.inputs)


def _index(position: Tensor | int, elements: Sequence[Tensor]) -> int:
    index, count = int(number(position)), len(elements)
    require(-count <= index < count, f"position {index} is outside a sequence of {count}")
    return index
