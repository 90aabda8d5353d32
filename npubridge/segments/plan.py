"""Which nodes the host must run, and the order of segments that follows from it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnx import ModelProto

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph, Node
from npubridge.frontend.sweep import Sweep
from npubridge.ir.program import upstream
from npubridge.segments.protos import Protos

_WORTH_A_SEGMENT = ("conv", "conv_transpose", "dense", "matmul")


@dataclass(frozen=True)
class HostPart:
    model: ModelProto
    causes: dict[str, str]


def plan(model: ModelProto, sweep: Sweep, forced: Collection[str]) -> list[Graph | HostPart]:
    """The parts in running order. `forced` has the names or op types of more nodes for the host."""
    protos = Protos(model, sweep)
    causes = _host_nodes(sweep, protos, forced)
    constants = {name: tensor for name, tensor in sweep.values.items() if tensor.is_constant}
    nodes = sweep.graph.needed(sweep.outputs, sweep.inputs | constants)
    for node in nodes:
        if cut := [name for name in node.outputs if name in sweep.inputs]:
            raise ConversionError(
                f"`inputs` names {cut}, but not all that is read of node {node.name!r}. "
                "Name its other outputs too."
            )
    for stage in _stages(nodes, causes)[2::2]:
        if not any(_is_worth_a_segment(node, sweep) for node in stage):
            cause = "its segment would hold no convolution or matrix product."
            causes |= {node.name: cause for node in stage}
    stages = [stage for stage in _stages(nodes, causes) if stage] or [[]]
    if nodes and all(node.name in causes for node in nodes):
        listed = "".join(f"\n  node {node.name!r}: {causes[node.name]}" for node in nodes)
        raise ConversionError(
            f"every node would run on the host:{listed}\n"
            "Declare the outputs of custom ops in the model's value_info, or register converters."
        )

    parts: list[Graph | HostPart] = []
    wanted = set(sweep.outputs)
    for stage in reversed(stages):
        made = [name for node in stage for name in node.outputs]
        outputs = [name for name in made if name in wanted]
        if not parts:
            outputs += [name for name in sweep.outputs if name in constants and name not in made]
        if stage and stage[0].name in causes:
            reasons = {node.name: causes[node.name] for node in stage}
            parts.append(HostPart(protos.model(stage, outputs), reasons))
        else:
            parts.append(_subgraph(sweep, stage, outputs or sweep.outputs))
        wanted.update(name for node in stage for name in node.reads() if name not in constants)
    return parts[::-1]


def _host_nodes(sweep: Sweep, protos: Protos, forced: Collection[str]) -> dict[str, str]:
    """Go through the nodes, with stand-ins for what the host gives, and say why it has each."""
    known = {key for node in sweep.graph.nodes for key in (node.name, node.op_type)}
    if unknown := [name for name in forced if name not in known]:
        raise ConversionError(f"`host` names {unknown}, which is no node or op type of the model.")
    causes = {}
    for node in sweep.nodes:
        if node.name in forced or node.op_type in forced:
            cause = "`host` names it."
        elif unfixed := [name for name in node.reads() if name not in sweep.values]:
            cause = f"{unfixed[0]!r} has no fixed shape and type that a .tflite file could take."
        else:
            sweep.add_node(node)
            if node.name not in sweep.causes:
                continue
            cause = sweep.causes[node.name]
        causes[node.name] = cause
        for name, stand_in in protos.fixed_results(node, cause).items():
            sweep.define(name, stand_in)
    return causes


def _stages(nodes: Sequence[Node], on_host: Collection[str]) -> list[list[Node]]:
    """Each node in the earliest stage that it can have. The odd stages are the host's."""
    stages: list[list[Node]] = []
    ready: dict[str, int] = {}
    for node in nodes:
        stage = max((ready.get(name, 0) for name in node.reads()), default=0)
        stage += (stage + (node.name in on_host)) % 2
        ready |= dict.fromkeys(node.outputs, stage)
        stages += [[] for _ in range(stage + 1 - len(stages))]
        stages[stage].append(node)
    return stages


def _is_worth_a_segment(node: Node, sweep: Sweep) -> bool:
    """Whether the node has real work, or may be an op that only its converter knows."""
    results = [sweep.values[name] for name in node.outputs if name in sweep.values]
    ops = upstream(results, lambda tensor: node.name not in tensor.sources)
    return bool(node.domain) or any(op.op in _WORTH_A_SEGMENT for op in ops)


def _subgraph(sweep: Sweep, stage: Sequence[Node], outputs: Sequence[str]) -> Graph:
    """The stage as a graph of its own. Dequantized weights bring their nodes, for the scales."""
    made = {name for node in stage for name in node.outputs}
    given = {
        name: tensor
        for name, tensor in sweep.values.items()
        if name not in made and tensor.steps is None
    }
    nodes = sweep.graph.needed(outputs, given)
    graph = Graph(sweep.graph.framework, sweep.graph.opset)
    for node in nodes:
        graph.add(node)
    read = {*outputs, *(name for node in nodes for name in node.reads())}
    for name, tensor in given.items():
        if name not in read or name in graph.defined:
            continue
        if tensor.is_constant:
            graph.constant(name, tensor.value)
            continue
        graph.input(name, tensor.shape, tensor.dtype)
        if tensor.op == "pin":
            quant = tensor.attrs["quant"]
            graph.set_scale(name, quant.scale, quant.zero, dtype=quant.dtype)
    graph.output(*outputs)
    return graph
