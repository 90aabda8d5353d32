"""A form of the module: its program after some rewrites, lowered for the target."""

from collections.abc import Callable
from dataclasses import dataclass

from npubridge import fusions
from npubridge.balance import HEADS, Balancer
from npubridge.balance.blocks import split_queries
from npubridge.balance.structure import Attention, attentions
from npubridge.interface.module import Module
from npubridge.ir.parameters import keep_one_copy
from npubridge.ir.program import Program
from npubridge.ir.rewrite import Journal, rewrite
from npubridge.ir.tensor import Scheme
from npubridge.layout.assign import assign_layouts
from npubridge.targets.kernels import Kernels
from npubridge.targets.legalize import legalize
from npubridge.tune.choices import FormChoices

_LAYOUT_ROUNDS = 2
_LONG_ATTENTION = 128  # tokens


@dataclass(frozen=True)
class Form:
    fused: Program  # before lowering
    program: Program  # each op is one operator of the file
    kernels: Kernels
    fusions: Journal
    rewrites: Journal


def laid_out(program: Program, journal: Journal) -> Program:
    # Folding a shuffle into weights can open a better layout, and the other way round.
    for _ in range(_LAYOUT_ROUNDS):
        if any(op.op == "view" and op.attrs["shuffle"].moves for op in program.ops()):
            program = assign_layouts(program)
            rewrite(program, fusions.fusions(), journal)
    return program


def rewritten(
    module: Module, choices: FormChoices, balancer: Callable[[], Balancer]
) -> tuple[Program, list[str]]:
    """The program before lowering, and those of the chosen rewrites that found any work."""
    names = choices.rewrites | ({HEADS} if choices.integer_scores else set())
    if not names:
        return module.program, []
    program, done = balancer().balanced(names)
    for each in attentions(program) if choices.integer_scores else ():
        if is_long(each) and each.scores:
            each.scores.scheme = Scheme("int8")
    rewrite(program, fusions.fusions(), Journal())
    if choices.integer_scores:
        split_queries(program)
    return laid_out(program, Journal()), done


def is_long(attention: Attention) -> bool:
    scores = attention.scores
    return (
        scores is not None and scores.scheme is None and min(scores.shape[-2:]) >= _LONG_ATTENTION
    )


def lowered(module: Module, fused: Program, choices: FormChoices) -> Form:
    options, program = module.options, fused.copy()[0]
    precisions = dict(choices.precisions)
    for position, op in enumerate(program.ops()):
        op.origin = position
        if position in precisions:
            op.scheme = Scheme(precisions[position])
        if choices.rough_gelu and op.op == "gelu":
            op.attrs = {**op.attrs, "rough": True}
    others = [*options.op_precision.values(), *["int8"] * choices.integer_scores]
    kernels = Kernels(options.target, module.kernels.precision, others)
    joined, replaced = module.fusions.copy(), Journal()
    legalize(program, kernels, joined, replaced)
    for entry in module.entries:
        entry.selector.apply(entry.ops(program), options, lowered=True)
    keep_one_copy(program)
    return Form(fused, program, kernels, joined, replaced)
