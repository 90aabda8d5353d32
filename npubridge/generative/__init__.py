"""Language models and speech to text: from a Hugging Face model to a file that generates."""

from npubridge.generative.convert import convert_generative
from npubridge.generative.result import GenerativeResult

__all__ = ["GenerativeResult", "convert_generative"]
