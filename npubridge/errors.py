"""The error that npubridge raises on purpose. Any other exception is a bug."""


class ConversionError(Exception):
    """Something cannot be done; the message names the node, the cause and a way out."""
