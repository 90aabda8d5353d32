"""Converters for ONNX ops, one module for each family."""

from npubridge.converters.onnx import (
    activations,
    arithmetic,
    attention,
    constants,
    indexing,
    linear,
    movement,
    normalization,
    pooling,
    quantized,
    recurrent,
    reductions,
    resize,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "constants",
    "indexing",
    "linear",
    "movement",
    "normalization",
    "pooling",
    "quantized",
    "recurrent",
    "reductions",
    "resize",
]
