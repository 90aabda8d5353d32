"""The ops of ONNX Runtime's language models, and masks of other shapes."""

import ml_dtypes
import numpy as np
import pytest

from tests.converters.onnx.cases import (
    assert_op,
    assert_refused,
    assert_same,
    floats,
    ints,
    one_op,
    run_file,
)

TABLES = tuple(
    f(np.arange(12)[:, None] * 0.7 ** np.arange(8)).astype("f") for f in (np.cos, np.sin)
)


def grouped(length, past, last, total, *others, packed=False, live=6, **attributes):
    batch = len(last)
    new = [floats(batch, length, 64), floats(batch, length, 32), floats(batch, length, 33)[..., 1:]]
    new = [np.concatenate(new, -1), None, None] if packed else new
    cache = list(floats(2, batch, 2, past, 16)) if past else [None, None]
    operands = *new, *cache, np.int32(last), np.int32(total), *others
    heads = {"num_heads": 4, "kv_num_heads": 2, "domain": "com.microsoft"}
    return one_op("GroupQueryAttention", *operands, live=live, outputs=3, **heads, **attributes)


@pytest.mark.parametrize("live", [5, 6])
@pytest.mark.parametrize(
    "step",
    [(1, 7, [7], 8), (1, 9, [4, 6], 7), (3, 9, [5], 6), (4, 0, [3, 3], 4), (4, 9, [3], 4)],
    ids=["growing", "fixed cache", "later chunk", "prompt", "prompt into a cache"],
)
def test_group_query_attention(step, live):
    assert_same(*grouped(*step, live=live))
    assert_same(*grouped(*step, *TABLES, live=live, packed=True, do_rotary=1, local_window_size=2))


@pytest.mark.parametrize(
    ("others", "attributes"),
    [
        ((), {"softcap": 2.0, "scale": 0.5}),
        ((), {"smooth_softmax": 1}),
        ((None, None, None, floats(1, 4, 3, 6), floats(4)), {}),
        ((*TABLES, ints([2, 7, 9])), {"do_rotary": 1, "rotary_interleaved": 1}),
    ],
)
def test_the_options_of_group_query_attention(others, attributes):
    assert_same(*grouped(3, 9, [5], 6, *others, **attributes))


def test_a_prompt_at_other_positions():
    assert_same(*grouped(3, 0, [2], 3, *TABLES, ints([2, 7, 9]), do_rotary=1))


def test_a_cache_of_unknown_size_is_refused():
    operands = *floats(3, 1, 1, 16), None, None, np.int32([0]), np.int32(1)
    heads = {"num_heads": 1, "kv_num_heads": 1, "domain": "com.microsoft"}
    assert_refused("`constants`", "GroupQueryAttention", *operands, live=7, **heads)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("kind", "bits"), [("uint8", 4), ("uint8", 8), ("int4", 4), ("uint4", 4)])
def test_block_quantized_gather(kind, bits, has_zeros):
    random, packing = np.random.default_rng(0), 8 // bits if kind == "uint8" else 1
    dtype = getattr(ml_dtypes, kind, kind)
    table, zeros = (random.integers(0, 256, (5, -(-n // packing))).astype(dtype) for n in (48, 3))
    operands = table, ints([4, 0], [-2, 1]), floats(5, 3), zeros if has_zeros else None
    attributes = {"domain": "com.microsoft", "bits": bits, "block_size": 16}
    assert_op("GatherBlockQuantized", *operands, live=0, **attributes)


def test_a_mask_of_one_column_broadcasts_before_opset_24():
    operands = floats(1, 2, 3, 4), *floats(2, 1, 2, 5, 4)
    narrow, none = (
        run_file(*one_op("Attention", *operands, m, opset=23)) for m in (floats(3, 1), None)
    )
    np.testing.assert_allclose(narrow, none, atol=1e-5)


@pytest.mark.parametrize("queries", [1, 2, 5])
def test_unidirectional_attention_with_more_keys_than_queries(queries):
    operands = floats(1, queries, 8), *floats(2, 1, 5, 8)
    attributes = {"domain": "com.microsoft", "num_heads": 2, "unidirectional": 1}
    assert_op("MultiHeadAttention", *operands, live=3, **attributes)
