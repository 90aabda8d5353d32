"""Readers: every kind of model becomes the same source graph."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from onnx import ModelProto

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.frontend.readers.onnx import read_onnx
from npubridge.frontend.readers.onnx_file import load_onnx
from npubridge.frontend.readers.paddle import is_paddle_model, read_paddle
from npubridge.frontend.readers.torch import export_onnx

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Model: TypeAlias = "str | os.PathLike[str] | ModelProto | Graph | ExportedProgram"


def read_model(model: Model) -> Graph:
    """The model's source graph. The model itself is left as it is."""
    if isinstance(model, Graph):
        return model
    if isinstance(model, str | os.PathLike) and is_paddle_model(Path(model)):
        return read_paddle(Path(model))
    return read_onnx(*as_onnx(model))


def as_onnx(model: Model) -> tuple[ModelProto, Path | None]:
    """The model as ONNX, and the file beside which its external data lies."""
    if isinstance(model, ModelProto):
        return model, None
    if isinstance(model, str | os.PathLike):
        return load_onnx(Path(model)), Path(model)
    # Whoever holds an exported program has imported its module already.
    if (export := sys.modules.get("torch.export")) and isinstance(model, export.ExportedProgram):
        return export_onnx(model), None
    raise ConversionError(
        f"a {type(model).__name__} is not a model. Pass the path of an ONNX or Paddle model, an "
        "onnx.ModelProto, a npubridge.Graph, or the result of torch.export.export."
    )
