"""Dilated convolutions that TensorFlow wrote as a plain one on a larger batch."""

from dataclasses import replace

import numpy as np

from npubridge.ir.tensor import Tensor, integers
from npubridge.tflite.model import FileModel, Operator

_RESHAPES = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE")
_VALID = 1


def with_dilations(model: FileModel) -> list[Operator]:
    """The operators, with each SPACE_TO_BATCH_ND, convolution and BATCH_TO_SPACE_ND made one.

    Left as they are, they would be transposes around a convolution on a batch, which NPUs lack.
    """
    readers, ports = model.readers(), set(model.outputs.values())
    replaced: dict[Operator, Operator] = {}
    for op in model.operators:
        if op.name != "SPACE_TO_BATCH_ND":
            continue
        chain, length = [op], 5 if op.output.rank == 3 else 3
        while len(chain) < length and len(readers[x := chain[-1].output]) == 1 and x not in ports:
            chain += readers[x]
        if len(chain) == length and (dilated := _dilated(chain)):
            replaced.update(zip(chain, dilated, strict=True))
    return [replaced.get(op, op) for op in model.operators]


def _dilated(chain: list[Operator]) -> list[Operator] | None:
    """A 1-D convolution also has a reshape on each side, which adds or drops an axis of 1."""
    first, conv, last = chain[0], chain[len(chain) // 2], chain[-1]
    if conv.name not in ("CONV_2D", "DEPTHWISE_CONV_2D") or last.name != "BATCH_TO_SPACE_ND":
        return None
    steps = ("padding", "strideH", "strideW", "dilationHFactor", "dilationWFactor")
    is_plain = [conv.options.get(key) for key in steps] == [_VALID, 1, 1, 1, 1]
    operands = (*first.inputs[1:], *conv.inputs[1:], *last.inputs[1:])
    if not is_plain or not all(tensor.is_constant for tensor in operands):
        return None
    blocks, pads = first.inputs[1].value.tolist(), first.inputs[2].value - last.inputs[2].value
    if blocks != last.inputs[1].value.tolist() or (pads < 0).any():
        return None
    middle = [conv]
    if len(chain) == 5:
        axis = 1 if conv.inputs[0].shape[1] == 1 == conv.inputs[1].shape[1] else 2
        before, after = chain[1], chain[3]
        if not (
            {before.name, after.name} <= set(_RESHAPES)
            and _adds_axis(first.output, before.output, axis)
            and _adds_axis(after.output, conv.output, axis)
        ):
            return None
        blocks.insert(axis - 1, 1)
        middle = [
            Operator("EXPAND_DIMS", 1, [first.output, integers(axis)], before.outputs),
            conv,
            Operator("SQUEEZE", 1, conv.outputs, after.outputs, {"squeezeDims": [axis]}),
        ]
    options = {**conv.options, "dilationHFactor": blocks[0], "dilationWFactor": blocks[1]}
    padded = [first.inputs[0], integers(np.pad(pads, [(1, 1), (0, 0)]))]
    return [
        Operator("PAD", 1, padded, first.outputs),
        *(replace(op, options=options) if op is conv else op for op in middle),
        Operator("CAST", 1, last.inputs[:1], last.outputs),
    ]


def _adds_axis(flat: Tensor, image: Tensor, axis: int) -> bool:
    return image.shape == (*flat.shape[:axis], 1, *flat.shape[axis:])
