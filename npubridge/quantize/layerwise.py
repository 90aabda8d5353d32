"""Running the float and the integer program side by side, a layer at a time, to fit the weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from npubridge import progress
from npubridge.execute.runner import run_all
from npubridge.execute.samples import Feed, Sample, by_signature
from npubridge.ir.ops.linear import groups
from npubridge.ir.parameters import is_table, uses_by_parameter
from npubridge.ir.program import Program, upstream
from npubridge.ir.tensor import QUANTIZED, Array, Quant, Tensor
from npubridge.quantize.graph import QuantizedGraph
from npubridge.quantize.recipe import Recipe, Weights
from npubridge.quantize.rounding import LayerInputs, fitted_weights
from npubridge.quantize.weights import stored_bias

_HELD_ELEMENTS = 2**25  # of the largest tensor, over all samples


class _LiveValues:
    """Every sample's values of the tensors that are still needed."""

    def __init__(self, inputs: Mapping[str, Tensor], feeds: Sequence[Feed]) -> None:
        self.count = len(feeds)
        self.values = {inputs[name]: [feed[name] for feed in feeds] for name in feeds[0]}

    def advance(self, needed: Sequence[Tensor]) -> list[Array]:
        """Keep just these tensors from now on, and return the first one's values."""
        if missing := [tensor for tensor in dict.fromkeys(needed) if tensor not in self.values]:
            steps = upstream(missing, self.values.__contains__)
            read = dict.fromkeys(t for step in steps for t in step.inputs if t in self.values)
            inputs = {str(index): tensor for index, tensor in enumerate(read)}
            feeds = [{k: self.values[t][n] for k, t in inputs.items()} for n in range(self.count)]
            with progress.paused():
                results = run_all(inputs, missing, feeds)
            self.values |= {t: [values[t] for values in results] for t in missing}
        self.values = {tensor: self.values[tensor] for tensor in needed}
        return self.values[needed[0]]


def compensated_weights(
    program: Program, recipe: Recipe, samples: Sequence[Sample], adapt: bool, thorough: bool
) -> dict[Tensor, Weights]:
    """Weights for every integer op whose weights the source did not fix.

    With `adapt`, each also makes up for the error of the layers before it. The signatures advance
    together, so that a parameter is fitted once, to the inputs of all its uses.
    """
    found: dict[Tensor, Weights] = {}
    floats = QuantizedGraph(program, Recipe()) if adapt else None
    typed = QuantizedGraph(program, replace(recipe, weights=found), ops=(), simulate=True)
    signatures = list(by_signature(samples).values())
    uses = _free_weights(program, recipe, signatures)
    walks = [_walk(typed, floats, feeds, uses) for feeds in signatures]
    waiting = {walk: inputs for walk in walks if (inputs := next(walk, None))}
    while waiting:
        at = [inputs.op for inputs in waiting.values()]
        op = next((op for op in at if all(t in at or is_table(t) for t in uses[op])), at[0])
        ready = [inputs for inputs in waiting.values() if inputs.op in uses[op]]
        ready.sort(key=lambda inputs: inputs.op is not op)
        if any(map(is_table, uses[op])):  # Its lookups have no earlier error to make up for.
            ready = [replace(inputs, exact=None) for inputs in ready]
        layers = [t for t in _siblings(op, recipe) if t in uses and t not in found]
        for layer, own in zip(layers, fitted_weights(layers, recipe, ready, thorough), strict=True):
            shift = own.bias - stored_bias(layer, recipe)
            found |= {
                t: own if is_table(t) else replace(own, bias=stored_bias(t, recipe) + shift)
                for t in uses[layer]
            }
        del ready
        waiting = {
            walk: inputs
            for walk, old in waiting.items()
            if (inputs := next(walk, None) if old.op in found else old)
        }
        progress.advance(len(found.keys() & uses) / len(uses))
    return found


def _walk(
    typed: QuantizedGraph,
    floats: QuantizedGraph | None,
    feeds: Sequence[Sample],
    free: Mapping[Tensor, object],
) -> Iterator[LayerInputs]:
    """Types one signature's ops, and stops at each whose weights are still to be fitted."""
    program, recipe = typed.program, typed.recipe
    ops = program.ops(feeds[0])
    largest = max((x.size for op in ops for x in op.operands), default=1)
    feeds = feeds[: max(4, _HELD_ELEMENTS // largest)]
    rounded, exact = _LiveValues(typed.inputs, feeds), floats and _LiveValues(floats.inputs, feeds)
    last_readers = {operand: op for op in ops for operand in op.operands}
    live = dict.fromkeys(x for x in program.inputs.values() if x in last_readers)
    for op in ops:
        if op in free and op not in recipe.weights:
            source, dtype = op.inputs[0], recipe.types[op]
            x = typed.operand(source, dtype, op) if dtype in QUANTIZED else typed.real(source)
            given, reals = rounded.advance([x, *(typed.typed[t] for t in live)]), None
            if floats and exact:
                reals = exact.advance([floats.real(source), *(floats.typed[t] for t in live)])
            quant = x.quant or _stand_in(given)
            yield LayerInputs(op, quant, 1.0 if x.quant else 1 / quant.scale, given, reals)
        typed.add(op)
        live[op] = None
        for done in (t for t in (*op.operands, op) if last_readers.get(t, op) is op):
            live.pop(done, None)


def _free_weights(
    program: Program, recipe: Recipe, signatures: Sequence[Sequence[Sample]]
) -> dict[Tensor, list[Tensor]]:
    """The ops to fit, each with all the uses of its weights.

    Weights that one signature uses again, as a loop does, keep the nearest step: what suits their
    first use would harm the later ones. A tied table is fitted as the last layer, where it does
    most harm, if its lookups can read the same integers.
    """
    homes = {op: index for index, own in enumerate(signatures) for op in program.ops(own[0])}

    def is_free(op: Tensor) -> bool:
        if is_table(op):
            return op in recipe.formats and recipe.types[op] not in QUANTIZED
        is_rounded = recipe.types[op] in QUANTIZED or op in recipe.formats
        return op.op != "conv_transpose" and is_rounded and op.inputs[1].steps is None

    found: dict[Tensor, list[Tensor]] = {}
    for uses in uses_by_parameter(program.ops()):
        layers = [op for op in uses if not is_table(op)]
        fed = [homes[op] for op in layers if op in homes]
        if all(map(is_free, uses)) and len(set(fed)) == len(fed):
            found |= dict.fromkeys(layers, uses)
    return found


def _siblings(op: Tensor, recipe: Recipe) -> list[Tensor]:
    """The op, and the others that read the same patches, such as the projections of all heads."""

    def kind(layer: Tensor) -> object:
        window = [layer.attrs.get(key) for key in ("strides", "pads", "dilations")]
        limits = recipe.types[layer], recipe.formats.get(layer)
        return layer.op, layer.inputs[1].shape[1:], window, limits

    alike = (t for t in op.inputs[0].readers if t.op == op.op and t is not op and groups(op) == 1)
    return [op, *(t for t in alike if kind(t) == kind(op) and recipe.types[op] != "uint8")]


def _stand_in(samples: list[Array]) -> Quant:
    """For a dynamic op's input: about the step that its kernel gives a row."""
    size = math.sqrt(np.mean([np.vdot(each, each) / each.size for each in samples]))
    return Quant("int16", max(size, 1e-12) / 32)
