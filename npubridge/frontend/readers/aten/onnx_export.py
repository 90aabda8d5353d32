"""A model as ONNX, from torch's own exporter. Segments need it for what ONNX Runtime is to run."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from onnx import ModelProto
from torch.utils._pytree import tree_leaves, tree_unflatten

from npubridge.errors import ConversionError
from npubridge.frontend.readers.aten import module as modules
from npubridge.frontend.readers.aten import program as programs
from npubridge.frontend.readers.aten.reading import add_findings, program_feed
from npubridge.frontend.readers.aten.schemas import as_node, schema_of
from npubridge.frontend.readers.onnx import read_onnx
from npubridge.frontend.readers.torch_check import is_close
from npubridge.frontend.readers.torch_graph import Example, TorchGraph, add_module_paths
from npubridge.frontend.readers.torch_module import Hints
from npubridge.frontend.registry import converters

_ONLY_FATAL = 4
# torch's exporter translates the ops of these namespaces itself.
_TRANSLATED = (
    *("aten", "prims", "onnx", "onnx_symbolic"),
    *("quantized", "quantized_decomposed", "torchvision"),
)


def export_module(module: Any, hints: Hints) -> tuple[TorchGraph, ModelProto]:
    found = modules.study(module, hints)
    first = found.first
    program = modules.export(found)
    if any(_is_custom(node.target) for node in programs.all_nodes(program.graph_module)):
        program = _with_custom_nodes(program)
    proto = _exported(program, [*first.feed, *first.outputs])
    recorded = first.graph(list(found.state), found.arguments.optional)
    for side, kept in (
        (proto.graph.input, recorded.inputs),
        (proto.graph.output, recorded.outputs),
    ):
        # An input that the recording does not read may still be asked for its shape.
        read = {
            name for node in proto.graph.node for name in node.input if side is proto.graph.input
        }
        for value in [value for value in side if value.name not in (*kept, *read)]:
            side.remove(value)
    graph = as_graph(proto)
    for index, node in enumerate(graph.nodes):
        paths = [f"{path}.".removeprefix(modules.EXPORT_PREFIX)[:-1] for path in node.modules]
        graph.nodes[index] = replace(node, modules=tuple(filter(None, paths)))
    graph.state, graph.first_state = recorded.state, recorded.first_state
    if not (first.recorder.draws or first.recorder.writer.inexact):
        _check(proto, first.example())
    add_findings(graph, found)
    return graph, proto


def _check(proto: ModelProto, example: Example) -> None:
    """The exporter changes the meaning of a few ops."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        results = session.run(None, {x.name: example.feed[x.name] for x in proto.graph.input})
    except Exception:  # It lacks some op, such as a custom one. Its errors have no common base.
        return
    for value, got in zip(proto.graph.output, results, strict=True):
        if not is_close(got, example.outputs[value.name]):
            raise ConversionError(
                f"segments need ONNX, and torch's export to it changes the output {value.name!r}. "
                "Convert the module's parts one by one with convert_subgraph, which does not "
                "go through that export."
            )


def export_program(program: Any, hints: Hints) -> tuple[TorchGraph, ModelProto]:
    signature = program.graph_signature
    if not (
        any(_is_custom(node.target) for node in programs.all_nodes(program.graph_module))
        or any(spec.kind.name.endswith("MUTATION") for spec in signature.output_specs)
        or programs.is_mutating(program)
    ):
        proto = _exported(program)
        return as_graph(proto), proto
    names = [node.name for node in programs.input_nodes(program)]
    shapes = {name: x.shape for name, x in program_feed(program, names, hints, []).items()}
    return export_module(
        _as_module(program, names), replace(hints, cut=replace(hints.cut, shapes=shapes))
    )


def as_graph(proto: ModelProto) -> TorchGraph:
    plain, graph = read_onnx(proto), TorchGraph()
    add_module_paths(plain, proto)
    vars(graph).update(vars(plain))
    return graph


def _as_module(program: Any, names: list[str]) -> Any:
    """A module whose arguments are the program's tensors, and which has its buffers' paths."""
    inner, outputs = program.module(check_guards=False), programs.output_names(program)
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    specs = [spec for spec in program.graph_signature.input_specs if not spec.target]
    fixed = {
        s.arg.name: placeholders[s.arg.name].meta.get("val")
        for s in specs
        if s.arg.name not in names
    }
    order, layout, code = (
        [spec.arg.name for spec in specs],
        program.call_spec.in_spec,
        type(inner).forward,
    )

    def forward(self: Any, **feed: Any) -> dict[str, Any]:
        args, kwargs = tree_unflatten([(fixed | feed)[name] for name in order], layout)
        results = [
            x for x in tree_leaves(code(self, *args, **kwargs)) if isinstance(x, torch.Tensor)
        ]
        return dict(zip(outputs, results, strict=True))

    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = inspect.Signature([own, *parameters])
    module = type("Program", (torch.nn.Module,), {"forward": forward})()
    shared = ("_parameters", "_buffers", "_modules", "_in_spec", "_out_spec")
    vars(module).update({k: v for k, v in vars(inner).items() if k in shared or torch.is_tensor(v)})
    return module


def _exported(program: Any, names: Sequence[str] = ()) -> ModelProto:
    try:
        # The optimizer would merge nodes, and with them their module paths.
        exported = torch.onnx.export(program, dynamo=True, verbose=False, optimize=False)
    except torch.onnx.OnnxExporterError as error:
        raise ConversionError(
            f"segments need ONNX, which torch cannot export: {error.__cause__ or error}\n"
            'Replace that op, or give it a converter: register_converter("op", domain="aten") '
            "serves aten::op."
        ) from error
    # The exporter's own `output_names` may give a name that an inner tensor has too.
    graph = exported.model.graph
    for value in (value for node in graph for value in node.outputs if value.name in names):
        value.name += ".value"
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=False):
        value.name = name
    proto: ModelProto = exported.model_proto
    return proto


def _is_custom(target: Any) -> bool:
    """Whether the op is for a converter: one is registered, or torch could not export it."""
    if not hasattr(target, "_schema"):
        return False
    domain, _, name = schema_of(target).name.partition("::")
    is_served = any((each.domain, each.op_type) == (domain, name) for each in converters())
    return is_served or not (domain in _TRANSLATED or target._can_decompose())


def _with_custom_nodes(program: Any) -> Any:
    """Each custom op becomes an ONNX node in the domain of its namespace."""
    module = program.module()
    for node in programs.all_nodes(module):
        if _is_custom(node.target):
            node.target = _as_onnx_node(node.target)
            node.graph.owning_module.recompile()
    return torch.export.export(module, *program.example_inputs)


def _as_onnx_node(op: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)  # only for its shapes and types
        parts = result if isinstance(result, list | tuple) else [result]
        made = torch.onnx.ops.symbolic_multi_out(
            schema_of(op).name,
            *as_node(op, args, kwargs),
            dtypes=[part.dtype for part in parts],
            shapes=[part.shape for part in parts],
            version=1,
        )
        return made if parts is result else made[0]

    return call
