"""Rewrites that keep a transformer's float result, and make its tensors fit 8 bits."""

from collections.abc import Collection

from npubridge.balance import heads, neurons, norms, stream
from npubridge.balance.observe import Observations
from npubridge.ir.program import Program

HEADS = "scales for each attention head"
# In the order in which they are made. Each changes a program in place, and says if it did.
_REWRITES = {
    "two-pass norms": norms.mark_spreads,
    "rotation of the residual stream": stream.rotate_streams,
    "separate outlier neurons": neurons.split_neurons,
    "two-level softmax": heads.mark_knees,
    HEADS: heads.split_heads,
}
STEPS = tuple(_REWRITES)


def balanced(
    program: Program, seen: Observations, names: Collection[str]
) -> tuple[Program, list[str]]:
    """An equal program with the named rewrites, and the names of those that found any work."""
    program, copies = program.copy()
    seen, done = seen.of_copies(copies), []
    for name, function in _REWRITES.items():
        if name in names and function(program, seen):
            done.append(name)
            program.relinked()
    return program, done
