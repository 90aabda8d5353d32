"""Running a PyTorch model, and writing each ATen op that it calls as ONNX nodes.

Importing this package imports torch, and registers the rules.
"""

from npubridge.frontend.readers.aten import (
    attention,
    complex_numbers,
    elementwise,
    indexing,
    layers,
    movement,
    quantized,
    random_numbers,
    reductions,
    windows,
)

__all__ = [
    "attention",
    "complex_numbers",
    "elementwise",
    "indexing",
    "layers",
    "movement",
    "quantized",
    "random_numbers",
    "reductions",
    "windows",
]
