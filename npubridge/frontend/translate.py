"""From the source graph to the IR: which part, at which shapes, and what to say if it fails."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from npubridge import limits
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Declaration, Graph
from npubridge.frontend.sweep import TYPES, Sweep
from npubridge.ir.emitter import check_size
from npubridge.ir.program import Program, upstream
from npubridge.ir.tensor import Array, Shape, Tensor

# Stands for the name of a model's only input, in `shapes`.
ONLY_INPUT = ""


class OpenAxisError(ConversionError):
    """An input's shape is not known."""


@dataclass(frozen=True)
class Cut:
    """Which part of a graph to convert, and at which input shapes."""

    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    constants: Mapping[str, Array] = field(default_factory=dict)  # inputs to fold away
    dtypes: Mapping[str, str] = field(default_factory=dict)  # of cut inputs that have a shape

    @property
    def is_whole(self) -> bool:
        """The whole graph keeps even the inputs that nothing reads."""
        return not self.inputs and not self.outputs

    def for_graph(self, graph: Graph, state: Collection[str]) -> "Cut":
        """The cut, with a shape that was given without a name assigned to the only input."""
        if ONLY_INPUT not in self.shapes:
            return self
        shapes = dict(self.shapes)
        shape = shapes.pop(ONLY_INPUT)
        names = [
            name for name in self.inputs or graph.inputs if name not in (*self.constants, *state)
        ]
        if len(names) != 1:
            raise ConversionError(
                f"the shape {list(shape)} needs a name, since the inputs are {names}. "
                f"Give it as NAME={','.join(map(str, shape))}."
            )
        return replace(self, shapes={names[0]: shape, **shapes})


def is_fixed(extent: object) -> bool:
    return isinstance(extent, int | np.integer) and int(extent) > 0


def translate(
    graph: Graph, cut: Cut, lineage: Sequence[str] = (), notes: list[str] | None = None
) -> Program:
    """Convert every node that the outputs need, or refuse all that fail at once."""
    notes = [] if notes is None else notes
    sweep = start_sweep(graph, cut, lineage, notes)
    for node in sweep.nodes:
        sweep.add_node(node)
    if sweep.causes:
        raise ConversionError(_refusal(sweep))
    results = {name: sweep.values[name] for name in sweep.outputs}
    for name, tensor in results.items():
        if not tensor.size:
            raise ConversionError(f"output {name!r} has no elements. Leave it out with `outputs`.")
    used = dict.fromkeys(upstream(results.values()))
    _check_types(used, results)
    if unused := [name for name in cut.inputs if sweep.inputs.get(name) not in used]:
        raise ConversionError(f"no output depends on {unused}. Leave them out of `inputs`.")
    names, whole = dict.fromkeys([*cut.inputs, *sweep.inputs]), cut.is_whole
    inputs = {name: sweep.inputs[name] for name in names if whole or sweep.inputs[name] in used}
    notes += dict.fromkeys(sweep.builder.notes)
    return Program(inputs | _noise_inputs(used, graph, notes), results)


def _noise_inputs(tensors: Iterable[Tensor], graph: Graph, notes: list[str]) -> dict[str, Tensor]:
    """An input for each draw of random numbers, under a name that the model does not use."""
    drawn = [tensor for tensor in tensors if tensor.op == "input" and "noise" in tensor.attrs]
    order = {node.name: index for index, node in enumerate(graph.nodes)}
    drawn.sort(key=lambda tensor: order[tensor.attrs["node"]])
    names = (f"noise_{number}" if number else "noise" for number in count())
    inputs = dict(zip((name for name in names if name not in graph.defined), drawn, strict=False))
    for name, tensor in inputs.items():
        tensor.attrs["name"] = name
        kind = "standard normal" if tensor.attrs["noise"] == "normal" else "uniform, from 0 to 1"
        notes.append(
            f"Node {tensor.attrs['node']!r} draws random numbers, so they are now the input "
            f"{name!r}. Feed it fresh ones on each run: {kind}."
        )
    return inputs


def start_sweep(graph: Graph, cut: Cut, lineage: Sequence[str], notes: list[str]) -> Sweep:
    """A sweep that has its inputs and constants, and has converted no node yet."""
    if len(graph.nodes) > limits.MAX_NODES:
        raise ConversionError(
            f"the model has {len(graph.nodes):,} nodes; the limit is {limits.MAX_NODES:,}. "
            "Export it in parts."
        )
    outputs = list(dict.fromkeys(cut.outputs or graph.outputs))
    _check_names(graph, cut, outputs)
    # A cut input of known shape hides all before it, which then need not be convertible.
    given = {
        name: Declaration(None, cut.dtypes.get(name, "float32"))
        for name in cut.inputs
        if name in cut.shapes
    }
    sweep = Sweep(graph, graph.needed(outputs, given), outputs, lineage, cut.inputs)
    declared = {
        name: declaration
        for name, declaration in (given | graph.inputs).items()
        if (cut.is_whole or name in sweep.read) and name not in cut.constants
    }
    if graph.framework in ("paddle", "tflite"):
        # Paddle and LiteRT take declared extents for hints, and run a model at others too.
        declared |= {
            name: Declaration((None,) * len(declaration.shape), declaration.dtype)
            for name, declaration in declared.items()
            if name in cut.shapes and declaration.shape is not None
        }
    for name, shape in _input_shapes(declared, cut.shapes, notes).items():
        sweep.add_input(name, shape, declared[name].dtype)
    for name, value in cut.constants.items():
        fitted = _constant_input(name, value, graph.inputs[name], cut.shapes.get(name))
        sweep.define(name, sweep.builder.constant(fitted))
    sweep.add_constants()
    return sweep


def _constant_input(
    name: str, value: Array, declaration: Declaration, shape: Sequence[int] | None
) -> Array:
    """The value in the input's type and shape. A single number fills the input."""
    declared = declaration.shape if shape is None else shape
    with np.errstate(invalid="ignore", over="ignore"):
        typed = value.astype(declaration.dtype)
    if typed.dtype.kind in "biu" and (typed != value).any():
        raise ConversionError(
            f"`constants` gives {name!r} a value that its type, {declaration.dtype}, cannot hold."
        )
    if declared is None:
        return typed
    if typed.size == 1 and all(map(is_fixed, declared[1:])):
        extents = [int(n or 0) if is_fixed(n) else 1 for n in declared]
        check_size(extents)
        return np.full(extents, typed.item(), typed.dtype)
    typed = typed[None] if typed.ndim == len(declared) - 1 else typed
    if typed.ndim != len(declared) or any(
        is_fixed(old) and old != new for old, new in zip(declared, typed.shape, strict=True)
    ):
        raise ConversionError(
            f"`constants` gives {name!r} the shape {list(value.shape)}, but the input has "
            f"{list(declared)}. Give an array of that shape."
        )
    return typed


def _check_types(tensors: Iterable[Tensor], outputs: Mapping[str, Tensor]) -> None:
    """Other types may occur in what is folded, but not in what runs."""
    places = [(f"output {name!r} is", tensor) for name, tensor in outputs.items()]
    places += [(f"node {op.label!r} reads", t) for op in tensors for t in op.inputs]
    for place, tensor in places:
        if tensor.dtype not in TYPES:
            raise ConversionError(
                f"{place} a tensor of {tensor.dtype}, in which TFLite cannot compute. "
                f"Cast it to one of {list(TYPES)}."
            )


def _check_names(graph: Graph, cut: Cut, outputs: Sequence[str]) -> None:
    if not outputs:
        raise ConversionError("the model declares no outputs. Name some with `outputs`.")
    for argument, names in (
        ("inputs", cut.inputs),
        ("outputs", cut.outputs),
        ("set_scale", graph.scales),
    ):
        if unknown := [name for name in names if name not in graph.defined]:
            raise ConversionError(f"`{argument}` names {unknown}; the model has no such tensor.")
    if unknown := [n for n in cut.constants if n not in graph.inputs or n in cut.inputs]:
        free = [name for name in graph.inputs if name not in cut.inputs]
        raise ConversionError(f"`constants` names {unknown}, but it can fix only {free}.")
    if unknown := [name for name in cut.shapes if name not in (*graph.inputs, *cut.inputs)]:
        raise ConversionError(
            f"`shapes` names {unknown}, but the inputs are {[*cut.inputs, *graph.inputs]}."
        )


def _input_shapes(
    inputs: Mapping[str, Declaration], shapes: Mapping[str, Sequence[int]], notes: list[str]
) -> dict[str, Shape]:
    found, problems = {}, []
    for name, declaration in inputs.items():
        declared, shape = declaration.shape, shapes.get(name)
        if shape is not None:
            if not all(map(is_fixed, shape)):
                problems.append(f"the shape {list(shape)} for {name!r} needs positive integers.")
            elif declared is not None and len(declared) != len(shape):
                problems.append(f"the shape {list(shape)} for {name!r} needs {len(declared)} axes.")
            elif any(
                is_fixed(old) and old != new
                for old, new in zip(declared or (), shape, strict=False)
            ):
                problems.append(
                    f"the shape {list(shape)} for {name!r} contradicts the model's "
                    f"{list(declared or ())}. Only open axes can be set."
                )
            else:
                found[name] = tuple(map(int, shape))
        elif declared is None:
            problems.append(f"input {name!r} declares no shape. Give one with `shapes` (--shape).")
        elif unset := [axis for axis, n in enumerate(declared) if axis and not is_fixed(n)]:
            axes = ", ".join(
                f"{axis} ({declared[axis]})" if isinstance(declared[axis], str) else str(axis)
                for axis in unset
            )
            example = ",".join(
                str(n) if is_fixed(n) else "?" if axis else "1" for axis, n in enumerate(declared)
            )
            problems.append(
                f"input {name!r} leaves axis {axes} open. Fix it with "
                f"shapes={{{name!r}: ({example})}}, or --shape {name}={example}."
            )
        else:
            found[name] = tuple(int(n or 1) if is_fixed(n) else 1 for n in declared)
            if declared and not is_fixed(declared[0]):
                notes.append(f"The open batch axis of input {name!r} is fixed at 1.")
    if problems:
        is_open = all(name in found for name in inputs if name in shapes)
        raise (OpenAxisError if is_open else ConversionError)("\n".join(problems))
    return found


def _refusal(sweep: Sweep) -> str:
    nodes, values, outputs = sweep.nodes, sweep.values, sweep.outputs
    failed = [node for node in nodes if node.name in sweep.causes]
    lines = [f"{len(failed)} of the model's nodes cannot be converted:"]
    for node in failed:
        kind = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        lines.append(f"  node {node.name!r} ({kind}): {sweep.causes[node.name]}")
        lines += [f"    at {node.line}"] if node.line else []
    lines.append("An op can be added with @register_converter.")
    stuck = [node for node in nodes if not any(name in values for name in node.outputs)]
    edge = dict.fromkeys([*(name for node in stuck for name in node.reads()), *outputs])
    cut = [name for name in edge if name in values and values[name].operands]
    if cut:
        flags = " ".join(f"--output-tensor {name}" for name in cut)
        lines.append(f"The part before them converts with outputs={cut} ({flags}).")
    if sweep.graph.framework == "onnx":
        lines.append("For an ONNX model, convert_segments (--segments) runs them on the host.")
    return "\n".join(lines)
