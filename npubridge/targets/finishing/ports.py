"""Inputs and outputs in types that an NPU, its compiler and its CPU runtime can work with."""

from dataclasses import replace

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.tensor import Quant, Tensor
from npubridge.targets.finishing.editing import (
    operators_for,
    requantized,
    with_tensors,
)
from npubridge.tflite.model import FileModel, Operator, operator_of

_MOVES = ("RESHAPE", "SLICE", "STRIDED_SLICE", "TRANSPOSE")
_INT32_OUTPUT = 2  # in the options of ARG_MAX and ARG_MIN


def bytes_as_quantized(file: FileModel) -> FileModel:
    """An 8-bit input that the model casts to float gets the scale 1, and needs no CAST."""
    readers = file.readers()
    for x in file.inputs.values():
        if x.quant or x.dtype not in ("int8", "uint8"):
            continue
        moved, casts = [x], []
        for tensor in moved:
            moved += [op.output for op in readers[tensor] if op.name in _MOVES]
            casts += [op for op in readers[tensor] if op.name not in _MOVES]
        is_real = all((op.name, op.output.dtype) == ("CAST", "float32") for op in casts)
        if casts and is_real and not set(moved) & set(file.outputs.values()):
            quantized = {tensor: replace(tensor, quant=Quant(x.dtype, 1.0)) for tensor in moved}
            origins = {op.output: quantized[op.inputs[0]] for op in casts}
            return bytes_as_quantized(_without_casts(with_tensors(file, quantized), origins))
    return file


def _without_casts(file: FileModel, origins: dict[Tensor, Tensor]) -> FileModel:
    """`origins` has the quantized tensor behind the result of each CAST."""
    operators = []
    for op in file.operators:
        if op.name == "QUANTIZE" and op.inputs[0] in origins:
            op = replace(op, inputs=[origins[op.inputs[0]]])
        elif op.output in origins:
            (op,) = operators_for(requantized(op.inputs[0], None), op)
        operators.append(op)
    needed = {*file.outputs.values(), *(tensor for op in operators for tensor in op.inputs)}
    kept = [op for op in operators if op.output in needed or op.output not in origins]
    return replace(file, operators=kept)


def int64_as_int32(file: FileModel) -> FileModel:
    """TFLite Micro has almost no int64 kernels, and Vela aborts on some ops of that type."""
    tensors = [*file.inputs.values(), *file.outputs.values()]
    tensors += [tensor for op in file.operators for tensor in (*op.inputs, *op.outputs)]
    wide = [tensor for tensor in tensors if tensor.dtype == "int64" and not tensor.quant]
    narrow = {
        tensor: replace(
            tensor,
            dtype="int32",
            data=None if tensor.data is None else tensor.data.astype(np.int32),
        )
        for tensor in wide
    }
    constants = (tensor for tensor in wide if tensor.is_constant)
    if not wide or any((narrow[tensor].value != tensor.value).any() for tensor in constants):
        return file
    file = with_tensors(file, narrow)
    narrowed = set(narrow.values())
    operators = [_in_int32(op) if op.output in narrowed else op for op in file.operators]
    return _without_idle_casts(replace(file, operators=operators))


def _in_int32(op: Operator) -> Operator:
    if op.name in ("ARG_MAX", "ARG_MIN"):
        return replace(op, options={"outputType": _INT32_OUTPUT})
    return replace(op, version=1) if op.name in ("ADD", "SUB", "MUL") else op


def _without_idle_casts(file: FileModel) -> FileModel:
    same: dict[Tensor, Tensor] = {}
    operators = []
    for op in file.operators:
        if op.name != "CAST" or op.inputs[0].dtype != op.output.dtype:
            operators.append(op)
        elif op.output in file.outputs.values():
            operators += operators_for(
                Builder().op("reshape", op.inputs[0], shape=op.output.shape), op
            )
        else:
            same[op.output] = same.get(op.inputs[0], op.inputs[0])
    return with_tensors(replace(file, operators=operators), same)


def bools_as_int8(file: FileModel) -> FileModel:
    """Vela converts a bool input or output on the NPU, and aborts where the NPU cannot.

    The same bytes, 0 and 1, pass as int8.
    """
    b = Builder()
    inputs, outputs, first, last = dict(file.inputs), dict(file.outputs), [], []
    for name, x in file.inputs.items():
        if x.dtype == "bool":
            inputs[name] = replace(x, dtype="int8")
            cast = operator_of(b.cast(inputs[name], "bool"))
            first.append(replace(cast, outputs=[x], sources=(name,)))
    for name, y in file.outputs.items():
        if y.dtype == "bool":
            outputs[name] = b.cast(y, "int8")
            last.append(replace(operator_of(outputs[name]), sources=(name,)))
    operators = [*file.operators, *last]
    read = {tensor for op in operators for tensor in op.inputs}
    operators = [*(op for op in first if op.output in read), *operators]
    return replace(file, inputs=inputs, outputs=outputs, operators=operators)
