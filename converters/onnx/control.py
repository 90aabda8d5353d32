"""Branches and loops. They are resolved at conversion, so the file has no control flow."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from npubridge.converters.common.operands import check_steps, number
from npubridge.converters.common.shapes import stack, unstack
from npubridge.converters.onnx.operands import onnx_op
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import Ints, positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

Body = Callable[..., list[Tensor]]
Item = TypeVar("Item")
_FIX_THE_INPUT = "If the input that decides it never changes, give its value with `constants`."


@onnx_op("If")
def branch(b: Builder, condition: Tensor, *, then_branch: Body, else_branch: Body) -> list[Tensor]:
    if not condition.is_constant:
        raise ConversionError(
            "its condition depends on the input's values, and a static graph cannot branch. "
            f"{_FIX_THE_INPUT} Otherwise export one branch, or compute both and choose with Where."
        )
    return then_branch() if number(condition) else else_branch()


@onnx_op("Loop")
def loop(
    b: Builder,
    trip_count: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Tensor,
    body: Body,
    node: Node,
) -> list[Tensor]:
    def known(x: Tensor) -> int:
        if not x.is_constant:
            raise ConversionError(
                "its number of steps depends on the input's values, and a static graph needs a "
                f"fixed one. {_FIX_THE_INPUT} Otherwise export the loop for a fixed length."
            )
        return int(number(x))

    # The body may declare the step's number and the condition as scalars or as lists of one.
    declared = list(node.attributes["body"].inputs.values())
    step_shape, condition_shape = ((1,) if each.shape else () for each in declared[:2])
    most = None if trip_count is None else known(trip_count)
    condition, states = condition or b.constant(True), list(initial)
    steps: list[list[Tensor]] = []
    while (most is None or len(steps) < most) and known(condition):
        check_steps(len(steps) + 1)
        step = b.reshape(b.constant(len(steps), "int64"), step_shape)
        condition, *results = body(step, b.reshape(condition, condition_shape), *states)
        states = results[: len(initial)]
        steps.append(results[len(initial) :])
    require(steps or not any(node.outputs[len(initial) :]), "it stacks the results of no steps")
    return [*states, *(stack(b, parts, 0) for parts in zip(*steps, strict=True))]


@onnx_op("Scan")
def scan(
    b: Builder,
    *operands: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    node: Node,
) -> list[Tensor]:
    if node.opset < 9:
        raise ConversionError("before opset 9 it scans batches. Export it at a newer opset.")
    count = len(operands) - num_scan_inputs
    require(0 <= count < len(operands), f"it cannot scan {num_scan_inputs} of its inputs")
    states, scanned = list(operands[:count]), []
    for x, axis, order in _with_axes(operands[count:], scan_input_axes, scan_input_directions):
        check_steps(x.shape[positive_axis(axis, x.rank)])
        scanned.append(unstack(b, x, axis)[::order])
    lengths = set(map(len, scanned))
    require(len(lengths) == 1 and 0 not in lengths, f"its inputs have {sorted(lengths)} steps")
    steps = []
    for elements in zip(*scanned, strict=True):
        results = body(*states, *elements)
        states = results[:count]
        steps.append(results[count:])
    outputs = _with_axes(list(zip(*steps, strict=True)), scan_output_axes, scan_output_directions)
    return [*states, *(stack(b, parts[::order], axis) for parts, axis, order in outputs)]


def _with_axes(items: Sequence[Item], axes: Ints, backwards: Ints) -> list[tuple[Item, int, int]]:
    """Each item with its axis, and with 1 or -1 for its direction."""
    orders = [-1 if flag else 1 for flag in backwards or [0] * len(items)]
    return list(zip(items, axes or [0] * len(items), orders, strict=True))
