"""Which weights are stored in fewer bits than the activations ask for: dynamic and 4-bit files."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from npubridge.ir.ops import is_weighted
from npubridge.ir.parameters import uses_by_parameter, weights_of
from npubridge.ir.tensor import Tensor
from npubridge.quantize import formats
from npubridge.quantize.dynamic import has_hybrid_kernel
from npubridge.quantize.recipe import Format, Recipe
from npubridge.report.text import counted
from npubridge.targets.kernels import FLOAT
from npubridge.tune.forms import Form
from npubridge.tune.types import TypeAssignment

_LARGE_CONSTANT = 2**14  # elements


def with_dynamic_ops(form: Form, recipe: Recipe) -> Recipe:
    hybrid = [
        op
        for op in (form.program.ops() if form.kernels.precision == "dynamic" else ())
        if op.scheme is None and recipe.types[op] == FLOAT and has_hybrid_kernel(op)
    ]
    return replace(recipe, formats=dict.fromkeys(hybrid, Format()))


def with_four_bits(
    typing: TypeAssignment, recipe: Recipe, harm: Callable[[], Mapping[Tensor, float]] = dict
) -> Recipe:
    """`harm` gives what rounding each layer to 8 bits costs, as far as that is known."""
    program, target = typing.form.program, typing.form.kernels.target
    allowed = target.weight_formats

    def offers(op: Tensor) -> list[Format]:
        is_static = is_weighted(op) and op.inputs[1].steps is None
        if op in recipe.formats or (is_static and recipe.types[op] in allowed.four_bits_with):
            dynamic = op in recipe.formats
            return formats.four_bit_options(op, dynamic=dynamic, packed=allowed.packed)
        return []

    uses = {each[0]: each for each in uses_by_parameter(program.ops())}
    common = {
        first: [each for each in offers(first) if all(each in offers(op) for op in others)]
        for first, (_, *others) in uses.items()
    }
    choices = {op: each for op, each in common.items() if each}
    if not choices:
        typing.warnings.append(
            f"{target.name} gains nothing from weight_bits=4 with this model and precision, so "
            "the weights are as without it. It helps dense layers on xnnpack, in int8 or "
            '"dynamic", and all layers on Ethos-U.'
        )
        return recipe
    known = harm()
    harms = {op: sum(known.get(use, 0.0) for use in uses[op]) for op in choices if known}
    # Large addends, such as position embeddings, are halved, and their bytes go to the weights.
    addends = [op for op in program.ops() if recipe.formats and _has_large_addend(op, recipe.types)]
    spare = 2 * sum(op.inputs[1].size for op in addends)
    # Fitting gives a bias to each dynamic layer that had none, and the budget pays for that too.
    layers = (next(filter(is_weighted, uses[op]), None) for op in choices if op in recipe.formats)
    spare -= sum(op.inputs[2].value.nbytes for op in layers if op and _gains_a_bias(op))
    chosen = formats.allocate(choices, harms, spare)
    narrow = [op for op, each in chosen.items() if each.bits == 4]
    saved = sum(weights_of(op).size for op in narrow) // 2
    by_estimate = "of flash once Vela has compressed them, by estimate"
    typing.notes.append(
        f"The file has 4-bit weights in {len(narrow)} of {counted(len(choices), 'layer')}, "
        f"which saves {saved:,} bytes {'of the file' if allowed.packed else by_estimate}."
    )
    stored = {use: each for op, each in chosen.items() for use in uses[op]}
    return replace(recipe, formats={**recipe.formats, **stored}, halved={*recipe.halved, *addends})


def _gains_a_bias(op: Tensor) -> bool:
    """Weights that the source has quantized are not fitted."""
    return op.inputs[1].steps is None and not op.inputs[2].value.any()


def _has_large_addend(op: Tensor, types: Mapping[Tensor, str]) -> bool:
    is_plain = op.op == "add" and types[op] == FLOAT and op.scheme is None
    return is_plain and op.inputs[1].is_constant and op.inputs[1].size >= _LARGE_CONSTANT
