"""Exported PyTorch programs, which torch's own exporter turns into ONNX."""

import copy
from typing import TYPE_CHECKING

from onnx import ModelProto

from npubridge.errors import ConversionError

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def export_onnx(program: "ExportedProgram") -> ModelProto:
    import torch

    try:
        exported = torch.onnx.export(copy.deepcopy(program), dynamo=True, verbose=False)
    except ImportError as error:
        raise ConversionError(
            f"torch's ONNX exporter lacks a package: {error}. Install npubridge[torch]."
        ) from error
    except torch.onnx.OnnxExporterError as error:
        raise ConversionError(
            f"torch cannot export the program to ONNX: {error.__cause__ or error}\n"
            "Replace that op, or call torch.onnx.export with a translation for it."
        ) from error
    model: ModelProto = exported.model_proto
    return model
