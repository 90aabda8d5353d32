"""Rewriting an exported PyTorch program for what torch's ONNX exporter would drop or refuse.

A buffer that is updated becomes an input and an output. A custom op becomes an ONNX node in the
domain of its namespace.
"""

from collections.abc import Callable, Sequence
from typing import Any

from npubridge.errors import ConversionError
from npubridge.frontend.readers.torch_module import Traced
from npubridge.frontend.registry import converters
from npubridge.ir.tensor import Array

State = dict[str, tuple[str, Array]]

# torch's exporter translates the ops of these namespaces itself.
_TRANSLATED = (
    *("aten", "prims", "onnx", "onnx_symbolic"),
    *("quantized", "quantized_decomposed", "torchvision"),
)


def rewritten(traced: Traced) -> tuple[Traced, State]:
    """The program to export, which is the same one if nothing needs rewriting, and its state."""
    import torch

    program = traced.program
    targets = [node.target for node in _all_nodes(program.graph_module)]
    schemas = [target._schema for target in targets if hasattr(target, "_schema")]
    if changing := [t._schema.name for t in targets if _is_custom(t) and t._schema.is_mutable]:
        raise ConversionError(
            f"the op {changing[0]} changes its arguments in place, which a converter cannot "
            "express. Define it to return its results."
        )
    if any(schema.is_mutable for schema in schemas):
        program = program.run_decompositions({})  # which makes each update an output
    signature = program.graph_signature
    stored = {**program.constants, **program.state_dict}
    placeholders = program.graph.find_nodes(op="placeholder")
    results = list(zip(signature.output_specs, program.graph.output_node().args[0], strict=True))
    updates = {
        spec.target: node
        for spec, node in results
        if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION")
    }
    if not updates and not any(map(_is_custom, targets)):
        return traced, {}

    read = _needed([node for _, node in results if isinstance(node, torch.fx.Node)])
    graph, attributes, copies = torch.fx.Graph(), dict(program.graph_module.named_children()), {}
    examples, inputs, state = [], [], {}
    dynamic: list[dict[int, Any] | None] = []
    pairs = list(zip(signature.input_specs, placeholders, strict=True))
    for spec, node in sorted(pairs, key=lambda pair: pair[0].target is not None):
        value = node.meta.get("val")
        if spec.target in updates and node in read:
            first = stored[spec.target].detach().clone()
            state[spec.target] = f"{spec.target}_next", first.numpy()
            examples.append(first)
            dynamic.append(None)
            copies[node] = graph.placeholder(node.name)
        elif spec.target is not None:
            attributes[node.name] = stored[spec.target].detach()
            copies[node] = graph.get_attr(node.name)
        elif isinstance(value, torch.Tensor):
            extents = [n if isinstance(n, int) else n.node.hint or 2 for n in value.shape]
            examples.append(torch.zeros(extents, dtype=value.dtype))
            free = [axis for axis, n in enumerate(value.shape) if not isinstance(n, int)]
            dynamic.append(dict.fromkeys(free, torch.export.Dim.AUTO))
            inputs.append(node.name)
            copies[node] = graph.placeholder(node.name)
        else:
            copies[node] = value
    for node in program.graph.nodes:
        if node.op not in ("placeholder", "output"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    outputs = [
        node
        for spec, node in results
        if spec.kind.name == "USER_OUTPUT" and isinstance(node, torch.fx.Node)
    ]
    # An update may be an output or an input too, and a tensor can have only one name.
    returned = [*outputs, *(updates[name] for name in state)]
    graph.output(tuple(graph.call_function(torch.clone, (copies[node],)) for node in returned))
    module = torch.fx.GraphModule(attributes, graph)
    for node in _all_nodes(module):
        if _is_custom(node.target):
            node.target = _as_onnx_node(node.target)
            node.graph.owning_module.recompile()
    program = torch.export.export(module, tuple(examples), dynamic_shapes=tuple(dynamic))
    return Traced(
        program,
        [*(traced.inputs or inputs), *state],
        [*(traced.outputs or [node.name for node in outputs]), *(n for n, _ in state.values())],
    ), state


def _all_nodes(module: Any) -> list[Any]:
    """With those in the branches of torch.cond."""
    return [
        node for part in module.modules() if hasattr(part, "graph") for node in part.graph.nodes
    ]


def _needed(results: Sequence[Any]) -> set[Any]:
    """The nodes whose values reach these. A buffer that is only overwritten is not among them."""
    found, pending = set(), list(results)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            is_overwrite = str(node.target) == "aten.copy.default"
            pending += node.all_input_nodes[-1:] if is_overwrite else node.all_input_nodes
    return found


def _is_custom(target: Any) -> bool:
    """Whether the op is for a converter: one is registered, or torch could not export it."""
    if not hasattr(target, "_schema"):
        return False
    domain, _, name = target._schema.name.partition("::")
    is_served = any((each.domain, each.op_type) == (domain, name) for each in converters())
    return is_served or not (domain in _TRANSLATED or target._can_decompose())


def _as_onnx_node(op: Any) -> Callable[..., Any]:
    import torch

    def call(*args: Any, **kwargs: Any) -> Any:
        schema = op._schema
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        inputs, attributes = [], {}
        for argument in schema.arguments:
            value = given.get(argument.name, argument.default_value)
            if "Tensor" in str(argument.type):
                items = value if isinstance(value, list | tuple) else [value]
                inputs += [torch.tensor(v) if isinstance(v, int | float) else v for v in items]
            elif value is not None:
                attributes[argument.name] = _attribute(value)
        result = op(*args, **kwargs)  # only for its shapes and types
        parts = result if isinstance(result, list | tuple) else [result]
        made = torch.onnx.ops.symbolic_multi_out(
            schema.name,
            inputs,
            attributes,
            dtypes=[part.dtype for part in parts],
            shapes=[part.shape for part in parts],
            version=1,
        )
        return made if parts is result else made[0]

    return call


def _attribute(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_attribute(item) for item in value]
    if isinstance(value, int | float | str):
        return int(value) if isinstance(value, bool) else value
    return str(value).removeprefix("torch.")
