"""Calibration samples for each step, from real texts or recordings that ran through the model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import torch

from npubridge.errors import ConversionError
from npubridge.generative import ports
from npubridge.generative.attention import CacheForm, Channels
from npubridge.generative.codec import Codec, Prompt
from npubridge.generative.decoding import Context, Steps, greedy, opened
from npubridge.generative.modules import Decoder, Encoder, Layer, Survey
from npubridge.ir.tensor import Array

MIN_SEQUENCES = 2
_CHUNK = 256  # tokens that are read at a time, so that their scores stay small
_LONGEST_ANSWER = 96  # tokens; a model that repeats itself would otherwise fill its cache
# The projection after attention undoes the values' factors, so it and the cache share them evenly.
_VALUES_POWER = 0.5


@dataclass
class Transcript:
    """Tokens, and the caches after the last. The mask makes these serve every step on the way."""

    tokens: list[int]
    held: dict[str, Array]
    source: Mapping[str, Array]  # what the encoder read
    opening: int = 1  # the first tokens, which the model does not predict

    def feed(self, start: int, count: int, cache_length: int) -> dict[str, Array]:
        return ports.step_feed(self.tokens[start : start + count], start, cache_length) | self.held


def float_steps(survey: Survey, cache_length: int, encoder_length: int | None) -> Steps:
    """`decode` takes any number of tokens here."""
    modules: dict[str, Any] = {
        ports.ENCODE: Encoder(survey),
        ports.DECODE: Decoder(survey, scored=1),
    }

    def run(signature: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        results = modules[signature](**{name: torch.from_numpy(x) for name, x in feed.items()})
        return {name: x.numpy() for name, x in results.items()}

    return Steps(run, cache_length, (), encoder_length)


def packed(codec: Codec, texts: Sequence[Prompt], length: int, most: int) -> list[list[int]]:
    """Sequences of one length that hold about `most` tokens, of as many texts as that takes.

    The first token acts unlike any other, so each starts as a prompt does: plain, or as a chat.
    """
    total = sum(len(codec.tokens(text, is_start=False)) for text in islice(texts, most))
    if not total:
        raise ConversionError("the tokenizer finds no tokens in `calibration`. Give other texts.")
    waiting, count = cycle(texts), max(MIN_SEQUENCES, math.ceil(min(total, most) / length))
    return [joined(codec, waiting, length, codec.has_chat and n % 3 == 2) for n in range(count)]


def joined(codec: Codec, texts: Iterator[Prompt], length: int, chat: bool = False) -> list[int]:
    """So many tokens of the next texts, or all that are left."""
    tokens: list[int] = []
    for text in texts:
        if tokens:
            tokens += codec.tokens("\n\n", is_start=False) + codec.tokens(text, is_start=False)
        else:
            tokens = codec.tokens(text, chat=chat)
        if len(tokens) >= length:
            break
    return tokens[:length]


def transcript_of(steps: Steps, tokens: list[int]) -> Transcript:
    held: dict[str, Array] = {}
    for start in range(0, len(tokens), _CHUNK):
        feed = ports.step_feed(tokens[start : start + _CHUNK], start, steps.cache_length)
        held = dict(steps.run(ports.DECODE, held | feed))
        del held[ports.LOGITS]
    return Transcript(tokens, held, {})


def answered(steps: Steps, codec: Codec, prompt: Prompt) -> Transcript:
    """What an encoder-decoder makes of a text or a recording."""
    assert steps.encoder_length is not None
    context, opening = Context(steps), codec.opening(None)
    context.encode(source := codec.encoder_feed(prompt, steps.encoder_length, cut=True))
    list(greedy(context, codec, opened(context, opening), _LONGEST_ANSWER))
    return Transcript(context.tokens, context.held, source, len(opening))


def balance_caches(survey: Survey, transcripts: Sequence[Transcript]) -> Survey:
    """The model with caches whose channels are alike. The transcripts' are changed to fit."""
    forms = {}
    for layer in survey.layers:
        keys, values = (
            np.concatenate([_rows(each, layer, side) for each in transcripts], 1) for side in (0, 1)
        )
        by_key = Channels.spanning(keys.min(1), keys.max(1), 1.0)
        if layer.softcap:  # which, unlike a softmax, would notice a centre
            peaks = np.abs(keys).max(1)
            by_key = Channels.spanning(-peaks, peaks, 1.0)
        by_value = Channels.spanning(values.min(1), values.max(1), _VALUES_POWER)
        forms[layer.names] = CacheForm(by_key, by_value)
        for each in transcripts:
            for side, own in enumerate((by_key, by_value)):
                rows = _rows(each, layer, side)
                rows[...] = (rows - own.centre[:, None]) / own.spread[:, None]
    return survey.with_forms(forms)


def _rows(transcript: Transcript, layer: Layer, side: int) -> Array:
    """A view [groups, rows, depth] of the keys (0) or the values (1) that were written."""
    cache: Array = transcript.held[layer.names[side]][0]
    rows = cache if side else cache.swapaxes(1, 2)
    return rows if layer.is_cross else rows[:, : len(transcript.tokens)]


def step_feeds(
    transcripts: Sequence[Transcript], rows: int, most: int, cache_length: int
) -> Iterator[dict[str, Array]]:
    """For a step that reads so many tokens: starts of sequences, and other places at random."""
    firsts = [(each, 0) for each in transcripts]
    later = [
        (each, n) for each in transcripts for n in range(rows, len(each.tokens) - rows + 1, rows)
    ]
    generator = np.random.default_rng(0)
    # Prompts are mostly short, so each doubling of the position is as likely as any other.
    order = np.argsort(generator.exponential(size=len(later)) * [start for _, start in later])
    chosen = list(islice(chain(firsts[: max(2, most // 4)], (later[i] for i in order)), most))
    # Two starts stay in front, so that one always sets the ranges and one always judges them.
    for index in [0, 1, *2 + generator.permutation(len(chosen[2:]))][: len(chosen)]:
        transcript, start = chosen[index]
        yield transcript.feed(start, rows, cache_length)
