"""Generating with a model's steps, whether these are the float modules or a written file's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from npubridge.errors import ConversionError
from npubridge.generative import ports
from npubridge.generative.codec import Codec, Prompt
from npubridge.ir.tensor import Array, Quant

# Runs a signature. A cache that the feed lacks is empty.
Run = Callable[[str, Mapping[str, Array]], Mapping[str, Array]]


@dataclass(frozen=True)
class Steps:
    run: Run
    cache_length: int
    prefill_lengths: Sequence[int] = ()
    encoder_length: int | None = None  # None without an encoder


@dataclass
class Context:
    """The tokens that a model has read so far, and its caches."""

    steps: Steps
    held: dict[str, Array] = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)

    def encode(self, feed: Mapping[str, Array]) -> None:
        self.held |= {name: x for name, x in feed.items() if name != ports.SOURCE}
        self.held |= self.steps.run(ports.ENCODE, feed)

    def read(self, tokens: Sequence[int]) -> Array:
        """The logits of the token after these. Only `decode` gives any, so it reads the last."""
        waiting = list(tokens[:-1])
        while waiting:
            room = self.steps.cache_length - len(self.tokens)
            lengths = sorted(n for n in self.steps.prefill_lengths if n <= room)
            length = next((n for n in lengths if n >= len(waiting)), max(lengths, default=1))
            self._step(f"{ports.PREFILL}{length}" if lengths else ports.DECODE, waiting, length)
            del waiting[:length]
        self._step(ports.DECODE, list(tokens[-1:]), 1)
        return self.held.pop(ports.LOGITS).ravel()

    def _step(self, signature: str, tokens: list[int], length: int) -> None:
        # What the padding writes is hidden by the mask, until real tokens take its place.
        padded = (tokens + tokens[-1:] * length)[:length]
        feed = ports.step_feed(padded, len(self.tokens), self.steps.cache_length)
        self.held.pop(ports.LOGITS, None)
        self.held |= self.steps.run(signature, self.held | feed)
        self.tokens += tokens[:length]


def generate(
    steps: Steps,
    codec: Codec,
    prompt: Prompt,
    max_tokens: int,
    chat: bool | None = None,
    language: str | None = None,
) -> str:
    if not isinstance(max_tokens, int | np.integer) or max_tokens < 1:
        raise ConversionError(f"`max_tokens` is {max_tokens!r}. Give a positive integer.")
    context = Context(steps)
    if steps.encoder_length is not None:
        if chat:
            raise ConversionError("an encoder-decoder has no chat template. Leave `chat` out.")
        opening = codec.opening(language)
        context.encode(codec.encoder_feed(prompt, steps.encoder_length))
        return codec.text(list(greedy(context, codec, opened(context, opening), max_tokens)))
    if language is not None:
        raise ConversionError("`language` is for speech to text. Leave it out.")
    tokens = codec.tokens(prompt, chat=codec.has_chat if chat is None else chat)
    if not 0 < len(tokens) <= steps.cache_length:
        raise ConversionError(
            f"the prompt has {len(tokens)} tokens. Give 1 to {steps.cache_length}, or convert the "
            "model with a larger `cache_length`."
        )
    said = list(greedy(context, codec, context.read(tokens), max_tokens))
    # Some tokenizers drop the space before the first word, unless they see what it follows.
    before, whole = codec.text(tokens), codec.text(tokens + said)
    return whole[len(before) :] if whole.startswith(before) else codec.text(said)


def opened(context: Context, opening: Sequence[Sequence[int]]) -> Array:
    """The logits after a decoder's first tokens. Where there is a choice, the model makes it."""
    logits = context.read(opening[0])
    for choices in opening[1:]:
        logits = context.read([choices[int(logits[list(choices)].argmax())]])
    return logits


def greedy(context: Context, codec: Codec, logits: Array, max_tokens: int) -> Iterator[int]:
    """The likeliest tokens, until one says to stop or the cache is full."""
    for count in range(1, max_tokens + 1):
        logits[codec.suppressed(is_first=count == 1)] = -np.inf
        if (token := int(logits.argmax())) in codec.stop_tokens:
            return
        yield token
        if count == max_tokens or len(context.tokens) == context.steps.cache_length:
            return
        logits = context.read([token])


def file_steps(content: bytes) -> Steps:
    """The steps of a written file, with real values on both sides but for its own caches."""
    try:
        interpreter = Interpreter(model_content=content, num_threads=1)
    except ValueError as error:
        raise ConversionError(f"LiteRT cannot load the file: {error}") from error
    runners = {
        key: interpreter.get_signature_runner(key) for key in interpreter.get_signature_list()
    }
    inputs = {key: runner.get_input_details() for key, runner in runners.items()}
    outputs = {key: runner.get_output_details() for key, runner in runners.items()}
    if ports.MASK not in inputs.get(ports.DECODE, ()):
        raise ConversionError(
            f"the file has no step {ports.DECODE!r} with a mask. Make it with convert_generative."
        )

    def run(signature: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        stored = {}
        for name, port in inputs[signature].items():
            value = feed[name] if name in feed else np.zeros(port["shape"], np.float32)
            grid = _grid(port) if value.dtype.kind == "f" else None
            stored[name] = grid.encode(value) if grid else value.astype(port["dtype"], copy=False)
        results: dict[str, Array] = runners[signature](**stored)
        for name, port in outputs[signature].items():
            # What the next step reads on the same grid is passed on as it is.
            read = inputs[ports.DECODE].get(name)
            if (grid := _grid(port)) and not (read and _grid(read) == grid):
                results[name] = grid.decode(results[name])
        return results

    prefills = [key.removeprefix(ports.PREFILL) for key in runners if key.startswith(ports.PREFILL)]
    source = inputs.get(ports.ENCODE, {}).get(ports.SOURCE)
    return Steps(
        run,
        int(inputs[ports.DECODE][ports.MASK]["shape"][-1]),
        [int(length) for length in prefills],
        int(source["shape"][-1]) if source else None,
    )


def _grid(port: Mapping[str, Any]) -> Quant | None:
    scale, zero = port["quantization"]
    return Quant(np.dtype(port["dtype"]).name, scale, zero) if scale else None
