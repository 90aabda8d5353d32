"""Loading a Hugging Face model and its tokenizer, without any code that comes with them."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npubridge.errors import ConversionError
from npubridge.generative.codec import Codec

_SAFELY = {"trust_remote_code": False}
_MODEL_ADVICE = (
    "Give the name or folder of a causal language model or an encoder-decoder that transformers "
    "itself implements. Code that comes with a model is never run."
)


@contextmanager
def needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConversionError(
            f"generative models need a package: {error}. Install npubridge[generative]."
        ) from error


@contextmanager
def _loading(what: str, name: object, advice: str) -> Iterator[Any]:
    with needing_the_extra():
        import transformers

        try:
            yield transformers
        except ImportError:
            raise
        except Exception as error:  # The errors of the hub and the parsers have no common base.
            said = str(error).strip().partition("\n")[0]
            raise ConversionError(f"cannot load {what} of {name!r}: {said} {advice}") from error


def load_config(name: str) -> Any:
    with _loading("the model", name, _MODEL_ADVICE) as transformers:
        return transformers.AutoConfig.from_pretrained(name, **_SAFELY)


def load_model(model: Any) -> Any:
    """A float32 model for inference, which can be changed without changing the caller's."""
    if isinstance(model, str | os.PathLike):
        config = load_config(name := os.fspath(model))
        with _loading("the model", name, _MODEL_ADVICE) as transformers:
            kind = transformers.AutoModelForCausalLM
            if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
                kind = transformers.AutoModelForSpeechSeq2Seq
            elif config.is_encoder_decoder:
                kind = transformers.AutoModelForSeq2SeqLM
            model = kind.from_pretrained(name, dtype="float32", **_SAFELY)
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise ConversionError(
            f"a {type(model).__name__} cannot generate. Pass a Hugging Face name, a folder, or a "
            "model with its language head, as AutoModelForCausalLM loads it."
        )
    return sharing_weights(model).eval()


def sharing_weights(model: Any) -> Any:
    import torch

    tensors = {id(x): x for x in (*model.parameters(), *model.buffers())}
    shared = {}
    for key, x in tensors.items():
        value = x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype)
        is_parameter = isinstance(x, torch.nn.Parameter)
        shared[key] = torch.nn.Parameter(value, requires_grad=False) if is_parameter else value
    return copy.deepcopy(model, shared)


def load_codec(name: str | os.PathLike[str], tokenizer: Any = None, model: Any = None) -> Codec:
    """`tokenizer` may be a tokenizer, a processor, or another name to load one from."""
    if isinstance(tokenizer, str | os.PathLike):
        name, tokenizer = tokenizer, None
    name = os.fspath(name)
    if tokenizer is None and not name:
        raise ConversionError("the model does not say where it came from. Pass its `tokenizer`.")
    with _loading("the tokenizer", name, "Check the name, or pass `tokenizer`.") as transformers:
        if tokenizer is None:
            tokenizer = transformers.AutoProcessor.from_pretrained(name, **_SAFELY)
        settings = model.generation_config if model else _settings(transformers, name)
    extractor = getattr(tokenizer, "feature_extractor", None)
    given = {key: value for key, value in settings.to_dict().items() if value is not None}
    return Codec(getattr(tokenizer, "tokenizer", tokenizer), given, extractor)


def _settings(transformers: Any, name: str) -> Any:
    try:
        return transformers.GenerationConfig.from_pretrained(name)
    except OSError:  # Older models keep them in their one config file.
        return transformers.GenerationConfig.from_model_config(load_config(name))
