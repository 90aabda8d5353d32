"""The steps of generation as PyTorch modules, around transformers' own code for the model."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch

from npubridge.generative import ports
from npubridge.generative.attention import IMPLEMENTATION, CacheForm, Call, attending
from npubridge.generative.loading import sharing_weights

_PLAIN = CacheForm()


@dataclass(frozen=True)
class Layer:
    """One attention of the decoder: over its own past, or over the encoder's result."""

    names: tuple[str, str]
    is_cross: bool
    softcap: float | None
    form: CacheForm = _PLAIN


class Decoder(torch.nn.Module):  # type: ignore[misc]
    """Reads tokens at consecutive positions, and writes their keys and values to the caches."""

    def __init__(self, survey: "Survey", *, scored: int) -> None:
        """It gives the logits after so many of the last tokens."""
        super().__init__()
        self.model, self.layers, self.biases = survey.model, survey.layers, survey.biases
        self.scored = scored

    def forward(self, tokens: Any, input_pos: Any, mask: Any, **held: Any) -> dict[str, Any]:
        rows, length = mask.shape[2:]
        # LiteRT-LM leaves zeros after the last real position, so only the first can be used.
        positions = input_pos[:1].clamp(0, length - rows) + torch.arange(rows, dtype=torch.int32)
        layers, results = zip(self.layers, self.biases, strict=True), {}

        def attend(call: Call) -> Any:
            layer, table = next(layers)
            if layer.is_cross:
                keys, values = (held[name] for name in layer.names)
                return layer.form.attend(call, keys, values, held.get(ports.SOURCE_MASK))
            stored = layer.form.stored(call.keys, call.values)
            for name, new, axis in zip(layer.names, stored, (3, 2), strict=True):
                empty = (*new.shape[:axis], length, *new.shape[axis + 1 :])
                old = held[name] if name in held else new.new_zeros(empty)
                results[name] = old.index_copy(axis, positions.long(), new)
            keys, values = (results[name] for name in layer.names)
            bias = None if table is None else table.index_select(2, positions)[..., :length]
            return layer.form.attend(
                call, keys, values, _within(call.window, mask, positions), bias
            )

        # The cross caches stand for the encoder's result, so what comes of this is unused.
        unused = torch.zeros(1, 1, self.model.config.get_text_config().hidden_size)
        logits = _decoded(self.model, attend, tokens, positions, unused, self.scored or 1)
        return {ports.LOGITS: logits, **results} if self.scored else results


class Predictor(torch.nn.Module):  # type: ignore[misc]
    """The logits after each token of a whole sequence. Its caches fold away."""

    def __init__(self, survey: "Survey", fixed: Mapping[str, Any]) -> None:
        super().__init__()
        self.fixed = {name: torch.from_numpy(x) for name, x in fixed.items()}
        self.decoder = Decoder(survey, scored=len(fixed[ports.POSITIONS]))

    def forward(self, tokens: Any) -> dict[str, Any]:
        return {ports.LOGITS: self.decoder(tokens, **self.fixed)[ports.LOGITS]}


class Encoder(torch.nn.Module):  # type: ignore[misc]
    """Runs the encoder, and gives the keys and values that the decoder's layers make of it."""

    def __init__(self, survey: "Survey") -> None:
        super().__init__()
        self.model, self.layers = survey.model, survey.layers

    def forward(self, source: Any, source_mask: Any = None) -> dict[str, Any]:
        layers, results = iter(self.layers), dict[str, Any]()

        def attend(call: Call) -> Any:
            if (layer := next(layers)).is_cross:
                results.update(
                    zip(layer.names, layer.form.stored(call.keys, call.values), strict=True)
                )
            return _skipped(call)

        first = torch.zeros(1, dtype=torch.int32)
        _decoded(self.model, attend, first[None], first, _encoded(self.model, source, source_mask))
        return results


def _within(window: int | None, mask: Any, positions: Any) -> Any:
    """The mask, for a layer that looks back only so far."""
    if not window or window >= mask.shape[3]:
        return mask
    is_old = torch.arange(mask.shape[3], dtype=torch.int32) + window <= positions[:, None]
    return mask.masked_fill(is_old, float(ports.HIDDEN))


def _skipped(call: Call) -> Any:
    _, heads, rows, _ = call.queries.shape
    return call.queries.new_zeros(1, rows, heads, call.values.shape[3])


def _encoded(model: Any, source: Any, mask: Any) -> Any:
    def attend(call: Call) -> Any:
        return _PLAIN.attend(call, *_PLAIN.stored(call.keys, call.values), mask, call.bias)

    with attending(attend):
        return model.get_encoder()(source)[0]


def _decoded(
    model: Any,
    attend: Callable[[Call], Any],
    tokens: Any,
    positions: Any,
    encoded: Any,
    count: int = 1,
) -> Any:
    """The logits after the last tokens."""
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    optional = {f"{prefix}position_ids": positions[None], "logits_to_keep": count}
    known = inspect.signature(model.forward).parameters
    arguments = {name: value for name, value in optional.items() if name in known}
    arguments |= {"encoder_outputs": (encoded,)} if prefix else {}
    # With a mask of four axes, transformers makes none of its own.
    arguments[f"{prefix}attention_mask"] = torch.zeros(1, 1, 1, 1)
    with attending(attend):
        return model(**{f"{prefix}input_ids": tokens}, **arguments, use_cache=False).logits[
            :, -count:
        ]


class _Rotations(torch.nn.Module):  # type: ignore[misc]
    """A rotary embedding as tables by position, since no NPU computes a sine of a large angle."""

    def __init__(self, original: Any, tables: Mapping[str | None, Any]) -> None:
        super().__init__()
        self.signature, self.tables = inspect.signature(original.forward), tables

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        given = self.signature.bind(*args, **kwargs).arguments
        positions = given["position_ids"][0]
        return tuple(x.index_select(1, positions) for x in self.tables[given.get("layer_type")])


@dataclass(frozen=True)
class Survey:
    """A model that attends through this package, and what one pass over all positions showed."""

    model: Any
    layers: tuple[Layer, ...]
    biases: tuple[Any, ...]  # of each layer's scores, [1, heads, queries, keys], or None

    @staticmethod
    def of(original: Any, length: int) -> "Survey":
        model, layers, biases = sharing_weights(original), [], []
        for part in model.modules():
            if hasattr(part, "set_attn_implementation"):
                part.set_attn_implementation(IMPLEMENTATION)
        kinds = _kinds_in_turn(model.config.is_encoder_decoder)

        def attend(call: Call) -> Any:
            kind, number = next(kinds)
            is_cross = kind == ports.CROSS_CACHE
            layers.append(Layer(ports.cache_names(kind, number), is_cross, call.softcap))
            biases.append(None if is_cross else call.bias)
            return _skipped(call)

        rotary = {
            path: dict[str | None, Any]()
            for path, part in model.named_modules()
            if any(name.endswith("inv_freq") for name, _ in part.named_buffers(recurse=False))
        }
        with ExitStack() as hooks:
            for path, tables in rotary.items():
                hook = partial(_keep_rotations, tables)
                hooks.enter_context(
                    model.get_submodule(path).register_forward_hook(hook, with_kwargs=True)
                )
            positions = torch.arange(length, dtype=torch.int32)
            encoded = torch.zeros(1, 1, model.config.get_text_config().hidden_size)
            _decoded(model, attend, positions[None] * 0, positions, encoded)
        for path, tables in rotary.items():
            model.set_submodule(path, _Rotations(model.get_submodule(path), tables))
        return Survey(model, tuple(layers), tuple(biases))

    def with_forms(self, forms: Mapping[tuple[str, str], CacheForm]) -> "Survey":
        layers = (replace(layer, form=forms[layer.names]) for layer in self.layers)
        return replace(self, layers=tuple(layers))


def _kinds_in_turn(has_encoder: bool) -> Iterator[tuple[str, int]]:
    for number in count():
        yield ports.OWN_CACHE, number
        if has_encoder:
            yield ports.CROSS_CACHE, number


def _keep_rotations(
    tables: dict[str | None, Any], module: Any, args: Any, kwargs: Any, result: Any
) -> None:
    given = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    tables[given.get("layer_type")] = result
