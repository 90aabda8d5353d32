"""Replacing the operators and tensors of a file."""

from collections.abc import Mapping
from dataclasses import replace

from npubridge.ir.program import upstream
from npubridge.ir.tensor import Quant, Tensor
from npubridge.tflite.model import FileModel, Operator, operator_of


def with_tensors(file: FileModel, new: Mapping[Tensor, Tensor]) -> FileModel:
    """The file with some tensors exchanged wherever they occur."""
    operators = [
        replace(
            op,
            inputs=[new.get(tensor, tensor) for tensor in op.inputs],
            outputs=[new.get(tensor, tensor) for tensor in op.outputs],
        )
        for op in file.operators
    ]
    inputs, outputs = (
        {name: new.get(tensor, tensor) for name, tensor in side.items()}
        for side in (file.inputs, file.outputs)
    )
    return replace(file, inputs=inputs, outputs=outputs, operators=operators)


def operators_for(result: Tensor, old: Operator, output: Tensor | None = None) -> list[Operator]:
    """The operators that compute `result` from the inputs of `old`, and write it to its output."""
    made = upstream([result], lambda tensor: tensor.is_constant or tensor in old.inputs)
    operators = [replace(operator_of(tensor), sources=old.sources) for tensor in made]
    operators[-1].outputs = [output or old.output]
    return operators


def requantized(x: Tensor, quant: Quant | None) -> Tensor:
    """x at another scale, or in float."""
    return Tensor("requantize", x.shape, quant.dtype if quant else "float32", (x,), quant=quant)
