"""Converters of TFLite's builtin operators."""
