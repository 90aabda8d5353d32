"""The names of a generative file's signatures and ports. LiteRT-LM looks for these."""

import numpy as np

from npubridge.ir.tensor import Array

ENCODE, PREFILL, DECODE = "encode", "prefill_", "decode"
TOKENS, POSITIONS, MASK, LOGITS = "tokens", "input_pos", "mask", "logits"
# What an encoder reads, and which of its positions hold anything.
SOURCE, SOURCE_MASK = "source", "source_mask"
OWN_CACHE, CROSS_CACHE = "kv_cache", "cross"
# What LiteRT-LM adds to the scores that a mask hides.
HIDDEN = np.float32(-0.7) * np.finfo(np.float32).max


def cache_names(kind: str, layer: int) -> tuple[str, str]:
    """Of the keys [1, groups, depth, length] and the values [1, groups, length, depth]."""
    return f"{kind}_k_{layer}", f"{kind}_v_{layer}"


def added_mask(is_shown: Array) -> Array:
    """[1, 1, queries, keys]."""
    return np.where(np.atleast_2d(is_shown), np.float32(0), HIDDEN)[None, None]


def step_feed(tokens: list[int], start: int, cache_length: int) -> dict[str, Array]:
    """All that a step reads but for its caches."""
    positions = np.arange(start, start + len(tokens), dtype=np.int32)
    return {
        TOKENS: np.array([tokens], np.int32),
        POSITIONS: positions,
        MASK: added_mask(np.arange(cache_length) <= positions[:, None]),
    }
