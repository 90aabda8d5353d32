"""What `convert_generative` returns."""

import os
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

from npubridge.files import write_atomically
from npubridge.generative import bundle, decoding
from npubridge.generative.codec import Codec, Prompt
from npubridge.report import Report
from npubridge.result import Result


class GenerativeResult(Result):
    """A converted model, with the tokenizer that lets it generate."""

    def __init__(self, tflite: bytes, report: Report, codec: Codec) -> None:
        super().__init__(tflite, report)
        self._codec = codec
        self._generating = threading.Lock()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bundle that LiteRT-LM loads if the name ends in .litertlm, or else the file."""
        if isinstance(path, str | os.PathLike) and Path(path).suffix.lower() == bundle.SUFFIX:
            write_atomically(path, bundle.packed(self.tflite, self._codec, self._steps))
        else:
            super().save(path)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 128,
        chat: bool | None = None,
        language: str | None = None,
    ) -> str:
        """The likeliest tokens after a text, or for a recording, by the written file on the host.

        `chat` puts the text in the model's chat template, which is the default if there is one.
        """
        with self._generating:
            return decoding.generate(self._steps, self._codec, prompt, max_tokens, chat, language)

    @cached_property
    def _steps(self) -> decoding.Steps:
        return decoding.file_steps(self.tflite)

    def __reduce__(self) -> Any:
        return GenerativeResult, (self.tflite, self.report, self._codec)
