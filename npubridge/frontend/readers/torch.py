"""PyTorch models. The package `aten` reads them, and is the only one that imports torch."""

import logging
import sys
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnx import ModelProto

from npubridge.errors import ConversionError
from npubridge.frontend.readers.torch_graph import TorchGraph
from npubridge.frontend.readers.torch_module import Hints

# These speak of the exporters' own internals, which users cannot act on.
_LOGGERS = ("torch.onnx._internal.exporter._registration", "torch.fx.experimental.symbolic_shapes")


def is_torch_model(model: object) -> bool:
    if isinstance(model, Path):
        # By its name, never its content: loading such a file can run code.
        return model.suffix.lower() == ".pt2"
    # Whoever holds such a model has imported torch already.
    torch = sys.modules.get("torch")
    return bool(torch) and isinstance(model, _model_types(torch))


def _model_types(torch: Any) -> tuple[type, ...]:
    return torch.nn.Module, torch.export.ExportedProgram, torch.onnx.ONNXProgram


def read_torch(model: Any, hints: Hints) -> TorchGraph:
    with _reading():
        import torch

        from npubridge.frontend.readers.aten import onnx_export, reading

        if isinstance(model, torch.nn.Module):
            return reading.read_module(model, hints)
        if not isinstance(model, torch.onnx.ONNXProgram):
            return reading.read_program(_load(model) if isinstance(model, Path) else model, hints)
        proto = model.model_proto
        if not _has_lost_updates(model):
            return onnx_export.as_graph(proto)
        names = [[value.name for value in side] for side in (proto.graph.input, proto.graph.output)]
        return reading.read_program(model.exported_program, hints, *names)


def read_torch_as_onnx(model: Any, hints: Hints) -> tuple[TorchGraph, ModelProto]:
    with _reading():
        import torch

        from npubridge.frontend.readers.aten import onnx_export

        if isinstance(model, torch.nn.Module):
            return onnx_export.export_module(model, hints)
        if isinstance(model, torch.onnx.ONNXProgram):
            if not _has_lost_updates(model):
                return onnx_export.as_graph(proto := model.model_proto), proto
            model = model.exported_program
        return onnx_export.export_program(_load(model) if isinstance(model, Path) else model, hints)


def _has_lost_updates(onnx_program: Any) -> bool:
    """An ONNX model from torch's exporter has no output for a buffer that the model updates."""
    program = onnx_program.exported_program
    return program is not None and bool(program.graph_signature.buffers_to_mutate)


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


@contextmanager
def _reading() -> Iterator[None]:
    levels = {name: logging.getLogger(name).level for name in _LOGGERS}
    try:
        for name in levels:
            logging.getLogger(name).setLevel(logging.CRITICAL)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            # As by nn.LSTM. The recordings have shown that no state hides in such attributes.
            warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
            yield
    except ImportError as error:
        raise ConversionError(
            f"reading a PyTorch model needs a package: {error}. Install npubridge[torch]."
        ) from error
    finally:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
