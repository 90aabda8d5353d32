"""Bridges from framework ops to builder calls. Importing this package registers them all."""

from npubridge.converters import onnx, paddle, tflite

__all__ = ["onnx", "paddle", "tflite"]
