"""Readers: every kind of model becomes the same source graph."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from google.protobuf.message import Message
from onnx import ModelProto, TensorProto

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.frontend.readers.onnx import read_onnx
from npubridge.frontend.readers.onnx_file import load_onnx
from npubridge.frontend.readers.paddle import is_paddle_model, read_paddle
from npubridge.frontend.readers.paddle.files import find_files
from npubridge.frontend.readers.tflite import is_tflite, read_tflite, tflite_signatures
from npubridge.frontend.readers.torch import is_torch_model, read_torch, read_torch_as_onnx
from npubridge.frontend.readers.torch_graph import add_module_paths
from npubridge.frontend.readers.torch_module import Hints

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module
    from torch.onnx import ONNXProgram

Model: TypeAlias = (
    "str | os.PathLike[str] | ModelProto | Graph | Module | ExportedProgram | ONNXProgram"
)


def read_model(model: Model, hints: Hints | None = None, signature: str | None = None) -> Graph:
    """The model's source graph. The model itself is left as it is.

    `signature` picks an entry point of a .tflite file; other models have only one.
    """
    source = Path(model) if isinstance(model, str | os.PathLike) else model
    if is_torch_model(source):
        return read_torch(source, hints or Hints())
    if isinstance(source, Path) and _is_tflite(source):
        return read_tflite(source, signature)
    return read_with_onnx(model, hints)[0]


def signature_keys(model: Model) -> list[str]:
    """The entry points of a .tflite file that has several; for any other model, none."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    keys = tflite_signatures(path) if path and _is_tflite(path) else []
    return keys if len(keys) > 1 else []


def read_with_onnx(model: Model, hints: Hints | None = None) -> tuple[Graph, ModelProto | None]:
    """The source graph, and the ONNX model that it was read from, if any."""
    if isinstance(model, Graph):
        return model, None
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if is_torch_model(path or model):
        return read_torch_as_onnx(path or model, hints or Hints())
    if path and _is_tflite(path):
        return read_tflite(path), None
    if path and is_paddle_model(path):
        return read_paddle(path), None
    if path:
        proto = load_onnx(path)
        graph = read_onnx(proto, path)
    elif isinstance(model, ModelProto):
        graph, proto = read_onnx(model), model
    else:
        raise ConversionError(
            f"a {type(model).__name__} is not a model. Pass the path of an ONNX, Paddle, .pt2 or "
            ".tflite model, a torch.nn.Module, an onnx.ModelProto or a npubridge.Graph."
        )
    add_module_paths(graph, proto)
    return graph, proto


def _is_tflite(path: Path) -> bool:
    with suppress(OSError, ValueError):  # The reader that the name suggests explains these.
        if path.is_file():
            with path.open("rb") as file:
                if file.read(8)[4:] == b"TFL3":
                    return True
    return is_tflite(path)


def model_files(path: Path) -> list[Path]:
    """The files that hold the model at this path, its weights included."""
    if not is_paddle_model(path):
        tensors = external_tensors(load_onnx(path))
        entries = (entry for tensor in tensors for entry in tensor.external_data)
        names = {str(entry.value) for entry in entries if entry.key == "location"}
        return [path, *(path.parent / name for name in names if "\0" not in name)]
    files = find_files(path)
    if files.weights:
        return [files.program, files.weights, Path(f"{files.weights}.info")]
    # Each variable has a file of its own, under a name that the program holds.
    program = files.program.read_bytes()
    beside = files.program.parent.rglob("*")
    return [files.program, *(file for file in beside if os.fsencode(file.name) in program)]


def external_tensors(message: Message) -> Iterator[TensorProto]:
    """The tensors of an ONNX model, at any depth, whose data is in another file."""
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from external_tensors(child)
