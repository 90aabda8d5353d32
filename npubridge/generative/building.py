"""Building the signatures of a generative model, converting them, and measuring the file."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from npubridge.api import convert_subgraph
from npubridge.errors import ConversionError
from npubridge.generative import figures, ports, samples
from npubridge.generative.codec import Codec, Prompt
from npubridge.generative.decoding import file_steps
from npubridge.generative.modules import Decoder, Encoder, Predictor, Survey
from npubridge.generative.result import GenerativeResult
from npubridge.generative.samples import Transcript
from npubridge.options.signatures import GUIDE
from npubridge.targets import Target

_HELD_OUT = 8  # one in so many texts or recordings gives the report's figures, and nothing else
_GUIDE_TOKENS = 128
_FEW_STEPS = 8
_OPENING = 32  # tokens, of a held-out text


@dataclass(frozen=True)
class _Amounts:
    tokens: int  # of text for a causal model
    cached_tokens: int  # of those, which fill caches. The others serve the guide alone.
    sources: int  # texts or recordings for an encoder
    decode_steps: int
    scored_tokens: int


_AMOUNTS = {
    "fast": _Amounts(2048, 2048, 8, 32, 64),
    "balanced": _Amounts(12288, 6144, 16, 64, 256),
    "best": _Amounts(32768, 32768, 48, 256, 1024),
}


@dataclass(frozen=True)
class Plan:
    prefill_lengths: Sequence[int]
    cache_length: int
    cache_dtype: str
    is_guided: bool  # Then the steps' samples only set the caches' ranges, and test the file.


@torch.no_grad()  # type: ignore[untyped-decorator]
def built(
    model: Any,
    codec: Codec,
    target: Target,
    prompts: Sequence[Prompt],
    plan: Plan,
    arguments: Mapping[str, Any],
) -> GenerativeResult:
    progress: Callable[[str], None] = arguments["progress"] or (lambda _: None)
    amounts = _AMOUNTS[arguments["effort"]]
    amounts = replace(amounts, decode_steps=_FEW_STEPS) if plan.is_guided else amounts
    progress("Running the samples through the float model")
    with _refusing(model):
        survey = Survey.of(model, plan.cache_length)
        if not survey.layers:
            raise figures.unsupported(model, "it does not use transformers' attention interface")
        fitting, held_out = _transcripts(survey, codec, prompts, plan, amounts)
        texts = [each.tokens for each in fitting]
        fitting = [each for each in fitting if each.held]
        if "int" in plan.cache_dtype:
            survey = samples.balance_caches(survey, fitting)
        steps = samples.float_steps(survey, plan.cache_length, None)
        figures.require_same_model(model, steps, max(fitting, key=lambda each: len(each.tokens)))
    signatures = _signatures(survey, fitting, plan, amounts)
    signatures |= {"guide": _guide(survey, texts, plan)} if plan.is_guided else {}
    del fitting  # The samples' iterators let go of the caches once they are read.
    types = {name: plan.cache_dtype for layer in survey.layers for name in layer.names}
    decode = signatures[ports.DECODE]["graph"]
    result = convert_subgraph(decode, target, signatures=signatures, io_dtype=types, **arguments)
    progress("Measuring perplexity")
    language = figures.language_figures(model, file_steps(result.tflite), held_out)
    return GenerativeResult(result.tflite, replace(result.report, language=language), codec)


@contextmanager
def _refusing(model: Any) -> Iterator[None]:
    try:
        yield
    except (ConversionError, MemoryError):
        raise
    except Exception as error:  # from the code of whichever family this is
        raise figures.unsupported(model, f"with a fixed cache, it raises {error!r}") from error


def _transcripts(
    survey: Survey, codec: Codec, prompts: Sequence[Prompt], plan: Plan, amounts: _Amounts
) -> tuple[list[Transcript], list[Transcript]]:
    """Those to calibrate on, and those to measure on."""
    spare = prompts[::-_HELD_OUT]
    rest = [each for index, each in enumerate(prompts) if (len(prompts) - 1 - index) % _HELD_OUT]
    if not survey.model.config.is_encoder_decoder:
        steps = samples.float_steps(survey, plan.cache_length, None)
        sequences = samples.packed(codec, rest, plan.cache_length, amounts.tokens)
        scored = _scored_texts(codec, spare, plan, amounts.scored_tokens)
        count = max(samples.MIN_SEQUENCES, amounts.cached_tokens // plan.cache_length)
        cached = [samples.transcript_of(steps, each) for each in sequences[:count]]
        return [*cached, *(Transcript(each, {}, {}) for each in sequences[count:])], list(scored)
    steps = samples.float_steps(survey, plan.cache_length, max(plan.prefill_lengths))
    fitting = [samples.answered(steps, codec, each) for each in rest[: amounts.sources]]
    held_out = (samples.answered(steps, codec, each) for each in spare[: amounts.sources // 2])
    return fitting, [replace(each, held={}) for each in held_out]


def _scored_texts(
    codec: Codec, texts: Sequence[Prompt], plan: Plan, count: int
) -> Iterator[Transcript]:
    """Each opens with what a prefill step reads, so that the figures depend on both steps."""
    waiting = iter(texts)
    while count > 0 and (
        tokens := samples.joined(codec, waiting, min(_OPENING + count, plan.cache_length))
    ):
        opening = max(1, min(_OPENING, len(tokens) // 2))
        yield Transcript(tokens, {}, {}, opening)
        count -= len(tokens) - opening


def _signatures(
    survey: Survey, transcripts: Sequence[Transcript], plan: Plan, amounts: _Amounts
) -> dict[str, dict[str, Any]]:
    state = {name: name for layer in survey.layers if not layer.is_cross for name in layer.names}

    def step(rows: int, most: int, *, scored: int) -> dict[str, Any]:
        feed = transcripts[0].feed(0, rows, plan.cache_length)
        return {
            "shapes": {name: x.shape for name, x in feed.items()},
            "graph": Decoder(survey, scored=scored),
            "calibration": samples.step_feeds(transcripts, rows, most, plan.cache_length),
            "state": state,
        }

    if survey.model.config.is_encoder_decoder:
        sources = [each.source for each in transcripts]
        shapes = {name: x.shape for name, x in sources[0].items()}
        first = {ports.ENCODE: {"graph": Encoder(survey), "shapes": shapes, "calibration": sources}}
    else:
        share = amounts.cached_tokens // len(plan.prefill_lengths)
        first = {
            f"{ports.PREFILL}{rows}": step(
                rows, max(_FEW_STEPS, min(share // rows, amounts.decode_steps // 2)), scored=0
            )
            for rows in plan.prefill_lengths
        }
    return first | {ports.DECODE: step(1, amounts.decode_steps, scored=1)}


def _guide(survey: Survey, texts: Sequence[list[int]], plan: Plan) -> dict[str, Any]:
    """A pass without a cache that predicts every token, where a decode step predicts one."""
    rows = min(_GUIDE_TOKENS, plan.cache_length)
    fixed = ports.step_feed([0] * rows, 0, rows)
    del fixed[ports.TOKENS]
    whole = (np.array(each[: len(each) // rows * rows], np.int32) for each in texts)
    return {
        "graph": Predictor(survey, fixed),
        "shapes": {ports.TOKENS: (1, rows)},
        "calibration": np.concatenate(list(whole)).reshape(-1, rows),
        GUIDE: True,
    }
