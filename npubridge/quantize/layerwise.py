"""Running the float and the integer program side by side, a layer at a time, to fit the weights."""

from collections.abc import Sequence
from dataclasses import replace

from npubridge.ir.ops import is_weighted
from npubridge.ir.program import Program, upstream
from npubridge.ir.tensor import QUANTIZED, Array, Tensor
from npubridge.quantize.realize import Realized
from npubridge.quantize.recipe import Recipe, Weights
from npubridge.quantize.rounding import fitted_weights
from npubridge.quantize.taps import Feed, copy_onto, run_taps

_HELD_ELEMENTS = 2**25  # of the largest tensor, over all samples


class _Front:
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
    program: Program, recipe: Recipe, feeds: Sequence[Feed], adapt: bool
) -> dict[Tensor, Weights]:
    """Weights for every integer op whose weights the source did not fix.

    With `adapt`, each also makes up for the error of the layers before it.
    """
    tensors = program.tensors()
    feeds = feeds[: max(4, _HELD_ELEMENTS // max(tensor.size for tensor in tensors))]
    found: dict[Tensor, Weights] = {}
    floats = Realized(program, Recipe())
    typed = Realized(program, replace(recipe, weights=found), ops=(), simulate=True)
    exact, rounded = (_Front(list(side.inputs.values()), feeds) for side in (floats, typed))
    last_readers = {operand: op for op in tensors for operand in op.operands}
    live = dict.fromkeys(tensor for tensor in program.inputs.values() if tensor in last_readers)
    for op in program.ops():
        is_free = is_weighted(op) and op.op != "conv_transpose" and op.inputs[1].steps is None
        if is_free and recipe.types[op] in QUANTIZED:
            x = typed.operand(op.inputs[0], recipe.types[op], op)
            assert x.quant is not None
            quantized = rounded.advance([x, *(typed.typed[t] for t in live)])
            needed = [floats.real(op.inputs[0]), *(floats.typed[t] for t in live)]
            reals = exact.advance(needed) if adapt else None
            found[op] = fitted_weights(op, recipe, x.quant, quantized, reals)
        typed.add(op)
        live = {t: None for t in (*live, op) if last_readers.get(t, op) is not op}
    return found
