"""PyTorch models, which torch's own exporter turns into ONNX."""

import ast
import copy
import logging
import sys
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import ModelProto, NodeProto, helper

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.frontend.readers.onnx import read_onnx
from npubridge.frontend.readers.torch_module import Hints, Traced, trace
from npubridge.frontend.readers.torch_program import State, rewritten

_SCOPES = "pkg.torch.onnx.name_scopes"


class TorchGraph(Graph):
    """A source graph in which each buffer that the model updates is an input and an output."""

    def __init__(self, graph: Graph, buffers: State) -> None:
        vars(self).update(vars(graph))
        self.state = {name: output for name, (output, _) in buffers.items()}
        self.first_state = {name: value for name, (_, value) in buffers.items()}


def is_torch_model(model: object) -> bool:
    if isinstance(model, Path):
        # By its name, never its content: loading such a file can run code.
        return model.suffix.lower() == ".pt2"
    # Whoever holds such a model has imported torch already.
    torch = sys.modules.get("torch")
    return bool(torch) and isinstance(model, _model_types(torch))


def _model_types(torch: Any) -> tuple[type, ...]:
    return torch.nn.Module, torch.export.ExportedProgram, torch.onnx.ONNXProgram


def read_torch(model: Any, hints: Hints) -> tuple[TorchGraph, ModelProto]:
    proto, buffers = _export_onnx(model, hints)
    return TorchGraph(read_onnx(proto), buffers), proto


def _export_onnx(model: Any, hints: Hints) -> tuple[ModelProto, State]:
    """The model as ONNX, and the buffers that have become inputs and outputs."""
    try:
        import torch

        with _quiet():
            if isinstance(model, torch.onnx.ONNXProgram):
                return _from_onnx_program(model)
            if isinstance(model, torch.nn.Module):
                traced = trace(model, hints)
                proto, buffers = _exported(*rewritten(traced))
                # Tracing has folded these, and `constants` expects to find them as inputs.
                proto.graph.input.extend(map(helper.make_empty_tensor_value_info, traced.folded))
                return proto, buffers
            program = _load(model) if isinstance(model, Path) else copy.deepcopy(model)
            return _exported(*rewritten(Traced(program)))
    except ImportError as error:
        raise ConversionError(
            f"reading a PyTorch model needs a package: {error}. Install npubridge[torch]."
        ) from error


def _from_onnx_program(given: Any) -> tuple[ModelProto, State]:
    model: ModelProto = given.model_proto
    program = given.exported_program
    if program is None or not program.graph_signature.buffers_to_mutate:
        return model, {}
    # Its ONNX model has lost the updates.
    names = [[value.name for value in side] for side in (model.graph.input, model.graph.output)]
    return _exported(*rewritten(Traced(copy.deepcopy(program), *names)))


def _load(path: Path) -> Any:
    import torch

    if not zipfile.is_zipfile(path):
        cause = "is no archive, or is cut short" if path.exists() else "does not exist"
        raise ConversionError(f"{path} {cause}. Pass the file that torch.export.save wrote.")
    try:
        return torch.export.load(path)
    except Exception as error:  # torch's errors have no common base.
        raise ConversionError(
            f"torch {torch.__version__} cannot load {path}: {error}\nSave it with this version's "
            "torch.export.save, and import the code that defines its custom ops (--plugin)."
        ) from error


def _exported(traced: Traced, state: State) -> tuple[ModelProto, State]:
    import torch

    try:
        exported = torch.onnx.export(
            traced.program,
            input_names=traced.inputs,
            output_names=traced.outputs,
            dynamo=True,
            verbose=False,
            optimize=False,  # The optimizer merges nodes, and with them their module paths.
        )
    except torch.onnx.OnnxExporterError as error:
        raise ConversionError(
            f"torch cannot export the program to ONNX: {error.__cause__ or error}\n"
            'Replace that op, or give it a converter: register_converter("op", domain="aten") '
            "serves aten::op."
        ) from error
    return exported.model_proto, state


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide what the exporter says about its own internals, which users cannot act on."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            # As by nn.LSTM. Tracing has checked that no state hides in such attributes.
            warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
            yield
    finally:
        logger.setLevel(level)


def add_module_paths(graph: Graph, model: ModelProto) -> None:
    """Tell each node which PyTorch modules it lies in, where the exporter recorded that."""
    if model.producer_name != "pytorch":
        return
    protos = {tuple(proto.output): proto for proto in model.graph.node}
    for index, node in enumerate(graph.nodes):
        if proto := protos.get(node.outputs):
            # Containers such as ModuleList are never called, so only their children are recorded.
            parts = [path.split(".") for path in _recorded_paths(proto) if path]
            paths = (".".join(each[: n + 1]) for each in parts for n in range(len(each)))
            graph.nodes[index] = replace(node, modules=tuple(dict.fromkeys(paths)))


def _recorded_paths(node: NodeProto) -> list[str]:
    for entry in node.metadata_props:
        if entry.key == _SCOPES:
            with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                return [str(path) for path in ast.literal_eval(entry.value)][:-1]
    # The TorchScript exporter names a node /body/body.3/conv/Conv.
    paths, previous = [""], ""
    for scope in node.name.split("/")[1:-1] if str(node.name).startswith("/") else ():
        own = scope.removeprefix(f"{previous}.")
        paths.append(f"{paths[-1]}.{own}".lstrip("."))
        previous = scope
    return paths
