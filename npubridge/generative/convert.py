"""`convert_generative`, and the checks of its arguments."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from npubridge.api import make_options
from npubridge.errors import ConversionError
from npubridge.generative.codec import Codec, Prompt
from npubridge.generative.loading import load_codec, load_model, needing_the_extra
from npubridge.generative.result import GenerativeResult
from npubridge.options import Options
from npubridge.targets import Target
from npubridge.targets.kernels import Kernels

_PREFILL_LENGTH, _CACHE_LENGTH = 128, 1024  # by default, where the model has so many positions
_CACHE_TYPES = {"dynamic": "int8", "mixed": "int8", "float16": "float32"}  # or else the precision


def convert_generative(
    model: Any,
    target: str | Target = "xnnpack",
    *,
    calibration: Iterable[Prompt],
    prefill_lengths: Sequence[int] | None = None,
    cache_length: int | None = None,
    precision: str | None = None,
    weight_bits: int = 8,
    cache_dtype: str | None = None,
    effort: str = "balanced",
    tokenizer: Any = None,
    op_precision: Mapping[str, str] | None = None,
    strict: bool = False,
    progress: Callable[[str], None] | None = None,
) -> GenerativeResult:
    """Convert a language model, or an encoder-decoder such as Whisper, to a file that generates.

    docs/generative.md explains each argument. Whatever cannot be done raises ConversionError.
    """
    if precision is None:
        precision = "dynamic" if make_options(target).target.is_cpu else "mixed"
    arguments: dict[str, Any] = {"weight_bits": weight_bits, "op_precision": op_precision}
    options = make_options(target, precision=precision, effort=effort, **arguments)
    arguments |= {"precision": _activations(options), "effort": options.effort}
    arguments |= {"strict": strict, "progress": progress}
    cache_dtype = cache_dtype or _CACHE_TYPES.get(options.precision, options.precision)
    if cache_dtype not in (types := ("int8", "uint8", "int16", "float32")):
        raise ConversionError(f"`cache_dtype` is {cache_dtype!r}. Choose from {list(types)}.")
    prompts = _prompts(calibration)
    with needing_the_extra():
        from npubridge.generative.building import Plan, built

    options.progress("Loading the model")
    model = load_model(model)
    codec = load_codec(model.name_or_path, tokenizer, model)
    cache_length = _cache_length(model, cache_length)
    lengths = _prefill_lengths(model, codec, prefill_lengths, cache_length)
    is_guided = options.precision == "dynamic" and not model.config.is_encoder_decoder
    plan = Plan(lengths, cache_length, cache_dtype, is_guided and not op_precision)
    result: GenerativeResult = built(model, codec, options.target, prompts, plan, arguments)
    return result


def _activations(options: Options) -> str:
    """The search for a mix sees one step's error, and not what the cache hands on to later ones.

    So where the target runs int16, only the weights and the cache are narrow.
    """
    is_wide = options.precision == "mixed" and Kernels(options.target, "mixed").runs("int16")
    return "int16" if is_wide and "int16" in options.target.precisions else options.precision


def _prompts(calibration: Iterable[Prompt]) -> list[Prompt]:
    is_single = isinstance(calibration, str | bytes | os.PathLike | Mapping)
    given = list(calibration) if isinstance(calibration, Iterable) and not is_single else []
    prompts = [each for each in given if not isinstance(each, str) or each.strip()]
    if len(prompts) < 2:
        raise ConversionError(
            "`calibration` must be a list of at least two texts or recordings, since one is held "
            "out for the report. Give about 100 paragraphs, or about 30 recordings."
        )
    return prompts


def _is_count(number: object) -> bool:
    return isinstance(number, int | np.integer) and int(number) > 1


def _cache_length(model: Any, given: int | None) -> int:
    config = model.config.get_text_config()
    keys = ("max_target_positions", "max_position_embeddings", "n_positions")
    limit: int | None = next(filter(None, (getattr(config, key, None) for key in keys)), None)
    if given is None:
        return min(limit or _CACHE_LENGTH, _CACHE_LENGTH)
    if not _is_count(given) or (limit and given > limit):
        raise ConversionError(
            f"`cache_length` is {given!r}. Give an integer from 2"
            + (f" to {limit}, the positions that the model has." if limit else " up.")
        )
    return int(given)


def _prefill_lengths(
    model: Any, codec: Codec, given: Sequence[int] | None, cache_length: int
) -> list[int]:
    has_encoder = model.config.is_encoder_decoder
    if model.main_input_name != ("input_features" if codec.extractor else "input_ids"):
        raise ConversionError(
            f"{type(model).__name__} reads {model.main_input_name!r}. Only models of text, or of "
            "spectrograms with their processor as `tokenizer`, can be converted this way."
        )
    if given is None:
        return [_PREFILL_LENGTH if has_encoder else min(_PREFILL_LENGTH, max(2, cache_length // 2))]
    lengths = list(given) if isinstance(given, Iterable) else [given]
    if not lengths or not all(map(_is_count, lengths)):
        raise ConversionError(f"`prefill_lengths` is {given!r}. Give integers from 2 up, as [128].")
    if has_encoder and len(lengths) > 1:
        raise ConversionError("an encoder has one length. Give one number in `prefill_lengths`.")
    if not has_encoder and max(lengths) >= cache_length:
        raise ConversionError(
            f"a prefill of {max(lengths)} tokens fills the cache of {cache_length}. Give shorter "
            "`prefill_lengths`, or a larger `cache_length`."
        )
    return sorted(set(map(int, lengths)))
