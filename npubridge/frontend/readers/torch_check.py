"""Comparing the translated float program with what PyTorch itself computed."""

from collections.abc import Mapping, Sequence

import numpy as np

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph, Node
from npubridge.frontend.readers.torch_graph import Example, TorchGraph
from npubridge.frontend.registry import find_converter
from npubridge.frontend.translate import Cut, start_sweep
from npubridge.ir.interpret import interpret
from npubridge.ir.ops import evaluate
from npubridge.ir.program import Program, upstream
from npubridge.ir.tensor import Array, Tensor

# Far above what float32 loses in one op, and far below what 8 bits do.
_TOLERANCE = 1e-3
# Of its operands' size, an op may lose this much where they cancel.
_CANCELLATION = 1e-5
# A value that lies on a step, as of `floor`, may fall to either side.
_SHARE_ON_A_STEP = 1e-3
# Of a result's size, what quantizing the op's input at run time may change.
_ROUNDING = 0.1
# Larger values are fills, such as a mask's, and say nothing of a tensor's size.
_FILL = 1e4


def check_against_torch(graph: TorchGraph, source: Program, lineage: Sequence[str]) -> list[str]:
    """Refuse a node that computes something else than its op. Return notes for the report."""
    if (example := graph.example) is None or graph.replay is None:
        return []
    known = {**example.feed, **example.outputs}
    draws = {n.name: example.values.get(n.outputs[0]) for n in graph.nodes}
    feed = {k: draws.get(x.attrs.get("node", ""), known.get(k)) for k, x in source.inputs.items()}
    given = {name: value for name, value in feed.items() if value is not None}
    if len(given) == len(feed) and set(source.outputs) <= set(example.outputs):
        with np.errstate(all="ignore"):
            results = interpret(source, given)
        if all(is_close(got, example.outputs[name]) for name, got in results.items()):
            return []
    # Rounding can also grow through a model, so only a single op's difference is a fault.
    wanted = {node.name for node in graph.needed(list(source.outputs), source.inputs)}
    return _compare_each_op(*graph.replay(), wanted, lineage)


def is_close(got: Array, wanted: Array, slack: float = 0.0) -> bool:
    return _share_that_differs(got, wanted, slack) <= _SHARE_ON_A_STEP


def _share_that_differs(got: Array, wanted: Array, slack: float) -> float:
    if got.shape != wanted.shape or not wanted.size:
        return float(got.shape != wanted.shape)
    if wanted.dtype.kind != "f":
        return float(np.mean(got != wanted))
    close = np.isclose(got, wanted, _TOLERANCE, _TOLERANCE * _size(wanted) + slack)
    # Where PyTorch has no number, the sample was outside the op's domain.
    return float(np.mean(~close & ~np.isnan(wanted)))


def _size(x: Array) -> float:
    plain = x[np.abs(x) < _FILL] if (np.abs(x) < _FILL).any() else x[np.isfinite(x)]
    return float(np.sqrt(np.mean(np.square(plain, dtype=np.float64)))) if plain.size else 0.0


def _compare_each_op(
    graph: Graph, example: Example, wanted: set[str], lineage: Sequence[str]
) -> list[str]:
    """Each op gets PyTorch's values for its operands."""
    sweep, notes = start_sweep(graph, Cut(), lineage, []), []
    values = {x: example.feed[name] for name, x in sweep.inputs.items()}
    nodes = {node.name: node for node in graph.nodes}
    for node in sweep.nodes:
        sweep.add_node(node)
        for name in (name for name in node.outputs if name in example.values):
            expected, tensor = example.values[name], sweep.values.get(name)
            why = example.inexact.get(name)
            is_compared = node.name in wanted and why != "order"
            if tensor and is_compared and (fault := _fault(tensor, values, expected, bool(why))):
                ops = upstream([tensor], values.__contains__)
                own = [node, *(nodes[source] for op in ops for source in op.sources)]
                notes.append(_explained(node, own, fault, lineage, is_rounded=bool(why)))
            if tensor is None or not tensor.is_constant:
                sweep.values[name] = Tensor("input", expected.shape, expected.dtype.name)
                values[sweep.values[name]] = expected
    return notes[:1]


def _fault(tensor: Tensor, given: Mapping[Tensor, Array], expected: Array, is_rounded: bool) -> str:
    if tensor.shape != expected.shape:
        return f"the shape {list(tensor.shape)} where PyTorch gives {list(expected.shape)}"
    values: dict[Tensor, Array] = {}
    operands = [given[tensor]] if tensor in given else []
    for op in upstream([tensor], given.__contains__):
        if op.op == "input":  # random numbers
            return ""
        operands += [given[x] for x in op.inputs if x in given]
        with np.errstate(all="ignore"):
            inputs = [given[x] if x in given else values[x] for x in op.inputs]
            values[op] = op.value if op.is_constant else evaluate(op.op, inputs, op.attrs, op.dtype)
    got, reals = given.get(tensor, values.get(tensor)), [x for x in operands if x.dtype.kind == "f"]
    assert got is not None
    slack = _CANCELLATION * max(map(_size, reals), default=0.0)
    if is_rounded:
        got, expected = got.astype(np.float32), expected.astype(np.float32)
        steps = np.diff(np.union1d(got, expected))
        step = min(steps[steps > _CANCELLATION * _size(expected)], default=0.0)
        slack += 1.5 * step + _ROUNDING * _size(expected)
    if any(np.isnan(x).any() for x in reals) or is_close(got, expected, slack):
        return ""
    with np.errstate(all="ignore"):
        gaps = np.where((got == expected) | np.isnan(expected), 0, np.abs(got * 1.0 - expected))
    worst = np.unravel_index(np.argmax(gaps), gaps.shape)
    return f"{got[worst]:.6g} where PyTorch gives {expected[worst]:.6g}"


def _explained(
    node: Node, own: Sequence[Node], fault: str, lineage: Sequence[str], *, is_rounded: bool
) -> str:
    """A user's converter may differ on purpose, and torch's integer kernels can overflow."""
    place = f"node {node.name!r} ({node.op_type}{node.line and f', at {node.line}'})"
    if is_rounded:
        return f"The quantized {place} gives {fault}, which rounding does not explain."
    for each in own:
        if (found := find_converter(each, "onnx", lineage)) and not found.is_built_in:
            return f"With the converter {found.origin}, {place} gives {fault}."
    raise ConversionError(
        f"{place} would give {fault}, so the file would be wrong. Write that step with other "
        'ops, or give the op a converter of your own, with domain="aten".'
    )
