"""Attention over a cache of fixed length, which stands in for that of transformers' own models."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from npubridge.ir.tensor import Array

IMPLEMENTATION = "npubridge"
_MIN_SPREAD = 1 / 64  # of the widest channel's; the samples may have missed what a quiet one can do


@dataclass(frozen=True)
class Call:
    """What a layer hands to its attention. Queries, keys and values are [1, heads, rows, depth]."""

    queries: Any
    keys: Any
    values: Any
    scaling: float
    softcap: float | None
    window: int | None
    bias: Any  # by head, query and key, if the model knows positions that way


_attending: ContextVar[Callable[[Call], Any]] = ContextVar("attending")


@contextmanager
def attending(function: Callable[[Call], Any]) -> Iterator[None]:
    """Within this, models compute each attention by the function, as [1, rows, heads, depth]."""
    token = _attending.set(function)
    try:
        yield
    finally:
        _attending.reset(token)


def _interface(_module: Any, queries: Any, keys: Any, values: Any, *_: Any, **given: Any) -> Any:
    scaling = given.get("scaling") or queries.shape[-1] ** -0.5
    others = (given.get(key) for key in ("softcap", "sliding_window", "position_bias"))
    return _attending.get()(Call(queries, keys, values, scaling, *others)), None


transformers.AttentionInterface.register(IMPLEMENTATION, _interface)


@dataclass(frozen=True)
class Channels:
    """A cache holds (x - centre) / spread, so that one integer scale suits all its channels."""

    centre: Array  # [groups, depth]
    spread: Array

    @staticmethod
    def spanning(lows: Array, highs: Array, power: float) -> "Channels":
        """`power` is the share of the channels' differences that is taken out of the cache."""
        widths = highs - lows
        relative = np.maximum(widths / (widths.max() or 1), _MIN_SPREAD)
        return Channels((lows + highs) / 2, relative**power)


@dataclass(frozen=True)
class CacheForm:
    """How one layer's keys and values are stored. Without channels, they are as they come."""

    keys: Channels | None = None
    values: Channels | None = None

    def stored(self, keys: Any, values: Any) -> tuple[Any, Any]:
        """Keys have their length last, in which order XNNPACK multiplies by them the fastest."""
        if self.keys and self.values:
            keys, values = (
                _affine(x.transpose(1, 2), 1 / own.spread, -own.centre / own.spread).transpose(1, 2)
                for x, own in ((keys, self.keys), (values, self.values))
            )
        return keys.transpose(2, 3), values

    def attend(self, call: Call, keys: Any, values: Any, mask: Any = None, bias: Any = None) -> Any:
        """The heads of a group are stacked as rows, so that their keys need not be repeated."""
        (_, heads, rows, depth), groups = call.queries.shape, keys.shape[1]
        # The centre of the keys adds the same to a whole row of scores, which softmax ignores.
        spread = self.keys.spread if self.keys else np.ones((1, 1), np.float32)
        queries = _affine(call.queries.transpose(1, 2), spread * call.scaling).transpose(1, 2)
        scores = queries.reshape(1, groups, -1, depth) @ keys
        if call.softcap:
            scores = torch.tanh(scores / call.softcap) * call.softcap
        if bias is not None:
            scores = scores + bias.reshape(scores.shape)
        if mask is not None:
            scores = scores + (mask.repeat(1, 1, heads // groups, 1) if mask.shape[2] > 1 else mask)
        result = (scores.softmax(-1) @ values).reshape(1, heads, rows, -1).transpose(1, 2)
        return _affine(result, self.values.spread, self.values.centre) if self.values else result


def _affine(x: Any, factors: Array, addends: Array | None = None) -> Any:
    """Of [1, rows, heads, depth], on joined heads, where a projection's weights can absorb it."""

    def by_channel(values: Array) -> Any:
        by_head = np.repeat(values, x.shape[2] // len(values), axis=0)
        return torch.tensor(np.broadcast_to(by_head, x.shape[2:]).ravel(), dtype=x.dtype)

    joined = x.flatten(2) * by_channel(factors)
    return (joined if addends is None else joined + by_channel(addends)).reshape(x.shape)
