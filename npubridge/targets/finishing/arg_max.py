"""ARG_MAX as exact arithmetic on quantized values, for class maps on NPUs that lack the op."""

from dataclasses import replace

import numpy as np

from npubridge.ir.ops.spec import with_axis
from npubridge.ir.tensor import Quant, Tensor, constant
from npubridge.targets import facts
from npubridge.targets.finishing.editing import (
    operators_for,
    requantized,
    with_tensors,
)
from npubridge.targets.target import Target
from npubridge.tflite.model import FileModel, Operator

_MAX_CLASSES = 128  # the indices must fit between two neighbouring values of an 8-bit score


def arg_max_as_arithmetic(file: FileModel, target: Target) -> FileModel:
    for name in [op.output for op in file.operators if op.name == "ARG_MAX"]:
        file = _rewritten(file, next(op for op in file.operators if op.output is name), target)
    return file


def _rewritten(file: FileModel, op: Operator, target: Target) -> FileModel:
    x, (axis,) = op.inputs[0], facts.reduced_axes(op)
    # The CPU finds one index in no time.
    if not x.quant or x.dtype == "int16" or x.shape[axis] > _MAX_CLASSES or op.output.size == 1:
        return file
    chain = _with_reshapes_and_casts(file, op)
    old = chain[-1].output
    is_byte_output = old.dtype == "uint8" and old in file.outputs.values()
    if not (target.refusal(op) or is_byte_output):
        return file
    result = _index_of_maximum(x, axis)
    if result.shape != old.shape:
        result = _typed("reshape", old.shape, result.quant, result)
    if is_byte_output and not file.readers()[old]:
        result = result if result.dtype == "uint8" else requantized(result, Quant("uint8", 1.0))
        new = replace(old, quant=result.quant)
    else:
        result, new = requantized(result, None), old
        if old.dtype != "float32":
            result = Tensor("cast", old.shape, old.dtype, (result,))
    operators = operators_for(result, op, new)
    if any(target.refusal(each) for each in operators if each.output.quant):
        return file
    place = file.operators.index(op)
    rest = [each for each in file.operators[place:] if each not in chain]
    edited = replace(file, operators=[*file.operators[:place], *operators, *rest])
    return with_tensors(edited, {old: new})


def _with_reshapes_and_casts(file: FileModel, op: Operator) -> list[Operator]:
    """The op, and those after it that only give its indices another shape or type."""
    readers, chain = file.readers(), [op]
    while chain[-1].output not in file.outputs.values() and len(readers[chain[-1].output]) == 1:
        (reader,) = readers[chain[-1].output]
        if reader.name not in ("RESHAPE", "CAST") or reader.output.dtype in ("bool", "float16"):
            break
        chain.append(reader)
    return chain


def _typed(name: str, shape: tuple[int, ...], quant: Quant | None, *inputs: Tensor) -> Tensor:
    assert quant is not None
    return Tensor(name, shape, quant.dtype, inputs, quant=quant)


def _index_of_maximum(x: Tensor, axis: int) -> Tensor:
    """The first index of the maximum, at the scale 1.

    In 128ths of a step, x - max(x) is 0 at a maximum and -128 or less elsewhere. Less the index,
    it is therefore largest at the first maximum, where it is minus that index.
    """
    assert x.quant is not None
    reduced = with_axis(x.shape, axis, 1)

    def largest(values: Tensor) -> Tensor:
        return replace(_typed("max", reduced, values.quant, values), attrs={"axes": (axis,)})

    fine = Quant("int8", x.quant.scale / _MAX_CLASSES, 127).as_type(x.dtype)
    along = with_axis((1,) * x.rank, axis, x.shape[axis])
    indices = constant((fine.zero - np.arange(x.shape[axis])).astype(x.dtype).reshape(along), fine)
    gaps = _typed("sub", x.shape, fine, x, largest(x))
    best = largest(_typed("add", x.shape, fine, gaps, indices))
    per_step = Quant("int8", 1 / x.quant.scale).as_type(x.dtype)
    factor = constant(np.full((1,) * x.rank, per_step.zero - _MAX_CLASSES, x.dtype), per_step)
    return _typed("mul", reduced, Quant(x.dtype, 1.0), best, factor)
