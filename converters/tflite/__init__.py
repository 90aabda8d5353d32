"""Converters for TFLite's builtin operators, one module for each family.

Attributes are the operator's options in snake case, and their defaults are the schema's.
"""

from npubridge.converters.tflite import (
    activations,
    arithmetic,
    control_flow,
    indexing,
    linear,
    movement,
    pooling,
    recurrent,
    reductions,
    spectral,
    tensor_lists,
)

__all__ = [
    "activations",
    "arithmetic",
    "control_flow",
    "indexing",
    "linear",
    "movement",
    "pooling",
    "recurrent",
    "reductions",
    "spectral",
    "tensor_lists",
]
