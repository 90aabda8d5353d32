"""Convert ONNX, PyTorch, Paddle and TFLite models into quantized NHWC .tflite files for NPUs.

The names in __all__ are the whole public API. They load on first use, so `--help` is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from npubridge.errors import ConversionError

if TYPE_CHECKING:
    from npubridge.api import convert_subgraph
    from npubridge.frontend.graph import Graph
    from npubridge.frontend.registry import register_converter
    from npubridge.fusions import register_fusion
    from npubridge.generative import convert_generative
    from npubridge.ir.builder import Builder
    from npubridge.ir.rewrite import rule
    from npubridge.ir.tensor import Tensor
    from npubridge.report import Report
    from npubridge.result import Result
    from npubridge.segments import Segments, convert_segments, load_segments
    from npubridge.targets import (
        CompilerOutcome,
        Constraint,
        Target,
        Toolchain,
        get_target,
        register_target,
    )

__version__ = "0.2.0"
__all__ = [
    "Builder",
    "CompilerOutcome",
    "Constraint",
    "ConversionError",
    "Graph",
    "Report",
    "Result",
    "Segments",
    "Target",
    "Tensor",
    "Toolchain",
    "convert_generative",
    "convert_segments",
    "convert_subgraph",
    "get_target",
    "load_segments",
    "register_converter",
    "register_fusion",
    "register_target",
    "rule",
]
_HOMES = {
    "Builder": "ir.builder",
    "CompilerOutcome": "targets",
    "Constraint": "targets",
    "Graph": "frontend.graph",
    "Report": "report",
    "Result": "result",
    "Segments": "segments",
    "Target": "targets",
    "Tensor": "ir.tensor",
    "Toolchain": "targets",
    "convert_generative": "generative",
    "convert_segments": "segments",
    "convert_subgraph": "api",
    "get_target": "targets",
    "load_segments": "segments",
    "register_converter": "frontend.registry",
    "register_fusion": "fusions",
    "register_target": "targets",
    "rule": "ir.rewrite",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "register_converter":
            # The built-in converters come first, so that a clash is the user's to resolve.
            import_module(f"{__name__}.converters")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
