"""Bridges from framework ops to builder calls. Importing this package registers them all."""

from npubridge.converters import onnx, paddle, tflite, torch

__all__ = ["onnx", "paddle", "tflite", "torch"]
