"""Rewrites that keep a transformer's float result, and make its tensors fit 8 bits."""

from collections.abc import Collection
from functools import cached_property

from npubridge.balance import heads, neurons, norms, stream
from npubridge.balance.observe import Observations
from npubridge.balance.structure import attentions
from npubridge.ir.parameters import keep_one_copy
from npubridge.ir.program import Program

ROTATION = "rotation of the residual stream"
TWO_LEVELS = "two-level softmax"
HEADS = "scales for each attention head"
# Made in this order, after the rotation. Each changes a program in place, and says if it did.
_REWRITES = {
    "two-pass norms": norms.mark_spreads,
    "separate outlier neurons": neurons.split_neurons,
    TWO_LEVELS: heads.mark_knees,
    HEADS: heads.split_heads,
}
STEPS = (ROTATION, *_REWRITES)
COSTLY_STEPS = (TWO_LEVELS, HEADS)  # They add ops for each head; the others, a few for each layer.


def can_balance(program: Program) -> bool:
    """Whether there are norms, attention or GELU, and no scales from the source to keep."""
    ops = program.ops()
    has_work = any(op.op in ("normalize", "gelu") for op in ops) or attentions(program)
    return bool(has_work) and all(op.op != "pin" or op.inputs[0].op == "input" for op in ops)


class Balancer:
    """Makes equal programs with any of the rewrites. The rotation is slow, and is made once."""

    def __init__(self, program: Program, seen: Observations) -> None:
        self.program, self.seen = program, seen

    def balanced(self, names: Collection[str]) -> tuple[Program, list[str]]:
        """The program with the named rewrites, and the names of those that found any work."""
        start, seen, done = self._rotated if ROTATION in names else (self.program, self.seen, [])
        program, copies = start.copy()
        seen, done = seen.of_copies(copies), list(done)
        for name, function in _REWRITES.items():
            if name in names and function(program, seen):
                done.append(name)
                program.relinked()
        return program, done

    @cached_property
    def _rotated(self) -> tuple[Program, Observations, list[str]]:
        program, copies = self.program.copy()
        seen = self.seen.of_copies(copies)
        done = stream.rotate_streams(program, seen)
        keep_one_copy(program.relinked())
        return program, seen, [ROTATION] * done
