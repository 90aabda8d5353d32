"""Running the float and the integer program side by side, a layer at a time, to fit the weights."""

import math
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npubridge.ir.program import Program, upstream
from npubridge.ir.tensor import QUANTIZED, Array, Quant, Tensor
from npubridge.quantize.realize import QuantizedGraph
from npubridge.quantize.recipe import Recipe, Weights
from npubridge.quantize.rounding import fitted_weights
from npubridge.quantize.taps import Feed, copy_onto, run_taps

_HELD_ELEMENTS = 2**25  # of the largest tensor, over all samples
_MAX_COPIES = 4


class _LiveValues:
    """Every sample's values of the tensors that are still needed."""

    def __init__(self, inputs: Sequence[Tensor], feeds: Sequence[Feed]) -> None:
        self.count = len(feeds)
        self.values = {x: [feed[index] for feed in feeds] for index, x in enumerate(inputs)}

    def advance(self, needed: Sequence[Tensor]) -> list[Array]:
        """Keep just these tensors from now on, and return the first one's values."""
        missing = [tensor for tensor in dict.fromkeys(needed) if tensor not in self.values]
        if missing:
            steps = upstream(missing, lambda t: t in self.values or t.is_constant)
            read = dict.fromkeys(t for step in steps for t in step.inputs if t in self.values)
            copies = {t: replace(t, op="input", inputs=()) for t in read}
            inputs = {str(index): copy for index, copy in enumerate(copies.values())}
            for tensor in missing:
                copy_onto(tensor, copies)
            feeds = ([self.values[t][index] for t in read] for index in range(self.count))
            results = [
                values for _, values in run_taps(inputs, [copies[t] for t in missing], feeds)
            ]
            self.values |= {t: [row[index] for row in results] for index, t in enumerate(missing)}
        self.values = {tensor: self.values[tensor] for tensor in needed}
        return self.values[needed[0]]


def compensated_weights(
    program: Program, recipe: Recipe, feeds: Sequence[Feed], adapt: bool, thorough: bool
) -> dict[Tensor, Weights]:
    """Weights for every integer op whose weights the source did not fix.

    With `adapt`, each also makes up for the error of the layers before it.
    """
    tensors = program.tensors()
    feeds = feeds[: max(4, _HELD_ELEMENTS // max(tensor.size for tensor in tensors))]
    found: dict[Tensor, Weights] = {}
    floats = QuantizedGraph(program, Recipe())
    typed = QuantizedGraph(program, replace(recipe, weights=found), ops=(), simulate=True)
    exact, rounded = (_LiveValues(list(side.inputs.values()), feeds) for side in (floats, typed))
    last_readers = {operand: op for op in tensors for operand in op.operands}
    live = dict.fromkeys(tensor for tensor in program.inputs.values() if tensor in last_readers)
    free = _free_weights(program, recipe)
    for op in program.ops():
        if op in free:
            is_static = recipe.types[op] in QUANTIZED
            x = (
                typed.operand(op.inputs[0], recipe.types[op], op)
                if is_static
                else typed.real(op.inputs[0])
            )
            given = rounded.advance([x, *(typed.typed[t] for t in live)])
            needed = [floats.real(op.inputs[0]), *(floats.typed[t] for t in live)]
            reals = exact.advance(needed) if adapt else None
            quant = x.quant or _stand_in(given)
            given = given if x.quant else [each / np.float32(quant.scale) for each in given]
            found[op] = fitted_weights(op, recipe, quant, given, reals, thorough)
        typed.add(op)
        live = {t: None for t in (*live, op) if last_readers.get(t, op) is not op}
    return found


def _free_weights(program: Program, recipe: Recipe) -> set[Tensor]:
    """Weights that an unrolled loop repeats are left alone, so that the file holds them once."""
    ops = [op for op in program.ops() if op.op in ("conv", "dense") and op.inputs[1].steps is None]
    keys = {op: (op.inputs[1].shape, zlib.crc32(op.inputs[1].value.tobytes())) for op in ops}
    copies = Counter(keys.values())
    rounded = (op for op in ops if recipe.types[op] in QUANTIZED or op in recipe.formats)
    return {op for op in rounded if copies[keys[op]] < _MAX_COPIES}


def _stand_in(samples: list[Array]) -> Quant:
    """For a dynamic op's input: about the step that its kernel gives a row."""
    size = math.sqrt(np.mean([np.square(each).mean() for each in samples]))
    return Quant("int16", max(size, 1e-12) / 32)
