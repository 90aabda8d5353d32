"""Branches and loops. Each subgraph arrives as a function of its inputs."""

from collections.abc import Callable, Sequence
from itertools import count

from npubridge.converters.common.operands import check_steps, number
from npubridge.converters.tflite.options import tflite_op
from npubridge.errors import ConversionError
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

Subgraph = Callable[..., list[Tensor]]


@tflite_op("IF")
def branch(
    b: Builder, condition: Tensor, *values: Tensor, then_subgraph: Subgraph, else_subgraph: Subgraph
) -> list[Tensor]:
    """A condition that is only known at run time chooses between the results of both branches."""
    if condition.is_constant:
        return (then_subgraph if number(condition) else else_subgraph)(*values)
    pairs = list(zip(then_subgraph(*values), else_subgraph(*values), strict=True))
    require(all(x.shape == y.shape for x, y in pairs), "its branches give different shapes")
    return [b.where(b.reshape(condition, ()), *pair) for pair in pairs]


@tflite_op("WHILE")
def loop(
    b: Builder, *initial: Tensor, cond_subgraph: Subgraph, body_subgraph: Subgraph
) -> Sequence[Tensor]:
    values: Sequence[Tensor] = initial
    for step in count():
        check_steps(step)
        (running,) = cond_subgraph(*values)
        if not running.is_constant:
            raise ConversionError(
                "its number of steps depends on the input's values, and a static graph cannot "
                "loop. Export it with a fixed number of steps, or export one step."
            )
        if not number(running):
            break
        values = body_subgraph(*values)
    return values
