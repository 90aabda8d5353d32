"""Which weights are stored in fewer bits than the activations ask for: dynamic and 4-bit files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from npubridge.ir.ops import is_weighted
from npubridge.ir.tensor import Tensor
from npubridge.pipeline.candidates import Typing
from npubridge.quantize import formats
from npubridge.quantize.dynamic import has_hybrid_kernel
from npubridge.quantize.recipe import Format, Recipe
from npubridge.quantize.sensitivity import sensitivity
from npubridge.quantize.taps import Feed
from npubridge.report.text import counted
from npubridge.targets.kernels import FLOAT

_LARGE_CONSTANT = 2**14  # elements
# The activations with which 4-bit weights save anything, by the target that others derive from.
_STATIC_TYPES = {"xnnpack": ("int8",), "ethos-u": ("int8", "int16")}


def with_formats(typing: Typing, recipe: Recipe, feeds: Sequence[Feed]) -> Recipe:
    model, options = typing.model, typing.options
    program, lineage = model.program, options.target.lineage
    hybrid = [
        op
        for op in (program.ops() if options.precision == "dynamic" else ())
        if op.scheme is None and recipe.types[op] == FLOAT and has_hybrid_kernel(op)
    ]
    recipe = replace(recipe, formats=dict.fromkeys(hybrid, Format()))
    if options.weight_bits == 8:
        return recipe
    static = [
        op
        for op in program.ops()
        if is_weighted(op)
        and op.inputs[1].steps is None
        and recipe.types[op] in _STATIC_TYPES.get(lineage[-1], ())
    ]
    packed = "xnnpack" in lineage
    choices = {
        op: formats.four_bit_options(op, dynamic=op in recipe.formats, packed=packed)
        for op in (*hybrid, *static)
    }
    if not any(choices.values()):
        typing.warnings.append(
            f"{options.target.name} gains nothing from weight_bits=4 with this model and "
            "precision, so the weights are as without it. It helps dense layers on xnnpack, in "
            'int8 or "dynamic", and all layers on Ethos-U.'
        )
        return recipe
    harm = sensitivity(program, recipe, feeds).weights if feeds else {}
    # Large addends, such as position embeddings, are halved, and their bytes go to the weights.
    addends = [op for op in program.ops() if hybrid and _has_large_addend(op, recipe.types)]
    spare = 2 * sum(op.inputs[1].size for op in addends)
    chosen = formats.allocate({op: each for op, each in choices.items() if each}, harm, spare)
    narrow = [op for op, each in chosen.items() if each.bits == 4]
    saved = sum(formats.weights_of(op).size for op in narrow) // 2
    where = "of the file" if packed else "of flash once Vela has compressed them, by estimate"
    typing.notes.append(
        f"The file has 4-bit weights in {len(narrow)} of {counted(len(choices), 'layer')}, "
        f"which saves {saved:,} bytes {where}."
    )
    halved = {*recipe.halved, *addends}
    return replace(recipe, formats={**recipe.formats, **chosen}, halved=halved)


def _has_large_addend(op: Tensor, types: Mapping[Tensor, str]) -> bool:
    is_plain = op.op == "add" and types[op] == FLOAT and op.scheme is None
    return is_plain and op.inputs[1].is_constant and op.inputs[1].size >= _LARGE_CONSTANT
