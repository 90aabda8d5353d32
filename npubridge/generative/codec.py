"""Between what users have, which is text or sound, and what a model reads and writes."""

import os
import wave
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npubridge.errors import ConversionError
from npubridge.generative.ports import SOURCE, SOURCE_MASK, added_mask
from npubridge.ir.tensor import Array

# A text, a recording's samples, or the path of a WAV file.
Prompt = str | os.PathLike[str] | Array


@dataclass(frozen=True)
class Codec:
    tokenizer: Any
    settings: Mapping[str, Any] = field(default_factory=dict)  # a generation_config.json
    extractor: Any = None  # of a model that hears

    @property
    def stop_tokens(self) -> list[int]:
        given = np.ravel(self.settings.get("eos_token_id", [])).tolist()
        return sorted({*given, self.tokenizer.eos_token_id} - {None})

    @property
    def has_chat(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def tokens(self, text: Prompt, *, chat: bool = False, is_start: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise ConversionError(f"this model reads text, not {type(text).__name__}. Pass a str.")
        if chat and not self.has_chat:
            raise ConversionError("the tokenizer has no chat template. Pass chat=False.")
        if chat:
            text = self.tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
            )
        encoded = self.tokenizer(text, add_special_tokens=is_start and not chat, verbose=False)
        return list(encoded["input_ids"])

    def text(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def encoder_feed(self, prompt: Prompt, length: int, *, cut: bool = False) -> dict[str, Array]:
        """`length` is the encoder's, in tokens. What is longer is refused, or else `cut`."""
        if self.extractor:
            return {SOURCE: self._features(prompt, cut)}
        tokens = self.tokens(prompt)
        if len(tokens) > length and not cut:
            raise ConversionError(
                f"the text has {len(tokens)} tokens, and the encoder reads {length}. Shorten it, "
                "or convert the model with a larger `prefill_lengths`."
            )
        tokens = tokens[:-1][: length - 1] + tokens[-1:]  # The last one marks the end.
        padded = tokens + [self.tokenizer.pad_token_id or 0] * (length - len(tokens))
        shown = np.arange(length) < len(tokens)
        return {SOURCE: np.array([padded], np.int32), SOURCE_MASK: added_mask(shown)}

    def _features(self, prompt: Prompt, cut: bool) -> Array:
        rate, limit = self.extractor.sampling_rate, self.extractor.n_samples
        sound = _read_wav(prompt, rate) if isinstance(prompt, str | os.PathLike) else prompt
        sound = np.asarray(sound)
        if sound.ndim != 1 or sound.dtype.kind != "f" or not np.isfinite(sound).all():
            raise ConversionError(
                f"a recording must be one channel of finite floats from -1 to 1, at {rate} Hz, and "
                f"this is {sound.dtype} of shape {list(sound.shape)}. Or pass a WAV file's path."
            )
        if len(sound) > limit and not cut:
            raise ConversionError(
                f"the recording lasts {len(sound) / rate:.1f} s, and the model hears "
                f"{limit / rate:g} s at a time. Cut it into parts, at pauses."
            )
        return np.asarray(self.extractor(sound, sampling_rate=rate).input_features, np.float32)

    def opening(self, language: str | None) -> list[Sequence[int]]:
        """For each of the tokens that a decoder's output starts with, those that it may be."""
        settings = self.settings
        languages = {key.strip("<|>"): n for key, n in settings.get("lang_to_id", {}).items()}
        if language is not None and language not in languages:
            raise ConversionError(
                f"the model has no language {language!r}. Leave `language` out"
                + (f", or choose from {sorted(languages)}." if languages else ".")
            )
        choices = [
            [settings["decoder_start_token_id"]],
            [languages[language]] if language else list(languages.values()),
            [settings.get("task_to_id", {}).get("transcribe")],
            [settings.get("no_timestamps_token_id")],
            [settings.get("forced_bos_token_id")],
        ]
        return [each for each in choices if each and None not in each]

    def suppressed(self, is_first: bool) -> list[int]:
        keys = ("suppress_tokens", "begin_suppress_tokens")[: 1 + is_first]
        return [token for key in keys for token in self.settings.get(key, ())]


def _read_wav(path: str | os.PathLike[str], rate: int) -> Array:
    advice = "Pass a 16-bit PCM WAV file, or the samples as an array."
    try:
        with wave.open(os.fspath(path)) as file:
            header, content = file.getparams(), file.readframes(file.getnframes())
    except (OSError, EOFError, ValueError, wave.Error) as error:
        raise ConversionError(f"cannot read the recording {path}: {error}. {advice}") from error
    frames = len(content) // (2 * header.nchannels)
    if header.sampwidth != 2 or not frames or not header.framerate:
        raise ConversionError(f"{path} holds no 16-bit samples. {advice}")
    channels = np.frombuffer(content, "<i2", frames * header.nchannels).reshape(frames, -1)
    count = max(1, round(frames * rate / header.framerate))
    spectrum = np.fft.rfft(channels.mean(axis=1) / 2**15)
    return np.asarray(np.fft.irfft(spectrum, count) * count / frames, np.float32)
