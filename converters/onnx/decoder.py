"""GroupQueryAttention, the attention of ONNX Runtime's language models, with its cache."""

import math

from npubridge.converters.common.operands import number, one_of, positions
from npubridge.converters.onnx.attention import (
    by_head,
    joined_like,
    rotary_embedding,
    shared_product,
)
from npubridge.converters.onnx.operands import onnxruntime_op
from npubridge.errors import ConversionError
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor, is_all

Omittable = Tensor | None


@onnxruntime_op("GroupQueryAttention")
def group_query_attention(
    b: Builder,
    query: Tensor,
    key: Omittable,
    value: Omittable,
    past_key: Omittable,
    past_value: Omittable,
    last_places: Tensor,
    total_length: Tensor,
    cos: Omittable = None,
    sin: Omittable = None,
    position_ids: Omittable = None,
    bias: Omittable = None,
    head_sink: Omittable = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
) -> list[Tensor]:
    """The cache that it gives has `total_length` rows, or those of the past if these are more."""
    one_of("qk_output", qk_output, [0])
    if not total_length.is_constant:
        raise ConversionError(
            "its total_sequence_length sets the size of the cache, and is only known at run time. "
            "Fix it with `constants`; for a cache that does not grow, to the cache's length."
        )
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = b.split(query, [n * query.shape[-1] // sum(counts) for n in counts], -1)
    queries = by_head(b, query, num_heads)
    keys, values = (by_head(b, x, kv_num_heads) for x in (key, value))
    (batch, _, length, depth), total = queries.shape, number(total_length)
    require(keys.shape[2] == length <= total, f"{length} queries do not fit the keys and {total}")
    capacity, is_prompt = max(total, past_key.shape[2] if past_key else 0), length == total
    # Where the new tokens start. A first prompt may be padded, so its end does not say.
    start = b.sub(b.reshape(b.cast(last_places, "int32"), (batch, 1, 1, 1)), length - 1)
    start = b.constant([[[[0]]]], "int32") if is_prompt else start
    own, places = b.add(start, positions(b, length, 0, 2)), positions(b, capacity)

    if do_rotary:
        if cos is None or sin is None:
            raise ConversionError("it has do_rotary, but no tables. Export the model again.")
        at = position_ids or b.reshape(own, (-1, length))
        if position_ids and is_prompt:
            at = b.add(
                b.cast(b.take(b.reshape(at, (-1, 1)), [0], 0), "int32"), positions(b, length)
            )
        turn = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * cos.shape[-1]}
        queries, keys = (rotary_embedding(b, x, cos, sin, at, **turn) for x in (queries, keys))
    keys = _appended(b, past_key, keys, start, capacity)
    values = _appended(b, past_value, values, start, capacity)

    scores = shared_product(b, b.mul(queries, scale or depth**-0.5), b.move_axis(keys, 2, 3))
    scores = b.mul(b.unary("tanh", b.div(scores, softcap)), softcap) if softcap else scores
    if bias is not None:
        scores = b.add(scores, b.pad(bias, [*[(0, 0)] * 3, (0, capacity - bias.shape[-1])]))
    visible = b.binary("less_equal", places, own)
    if local_window_size >= 0:
        recent = b.binary("greater", places, b.sub(own, local_window_size))
        visible = b.binary("logical_and", visible, recent)
    scores = b.add(scores, b.where(visible, 0.0, -math.inf))
    if head_sink or smooth_softmax == 1:
        # One more score takes its share of the softmax, and has no value.
        sink = b.reshape(head_sink or b.constant(0.0), (-1, 1, 1))
        scores = b.concat([scores, b.expand(sink, (*scores.shape[:3], 1))], -1)
    weights = b.slice(b.softmax(scores), {-1: slice(capacity)})
    return [joined_like(b, shared_product(b, weights, values), query), keys, values]


def _appended(b: Builder, past: Omittable, new: Tensor, start: Tensor, capacity: int) -> Tensor:
    """The past's rows before `start`, then the new ones, then zeros."""

    def filled(x: Tensor) -> Tensor:
        return b.pad(x, [(0, 0), (0, 0), (0, capacity - x.shape[2]), (0, 0)])

    if start.is_constant and is_all(start, count := start.value.flat[0]):
        fits = 0 <= count <= min(past.shape[2] if past else 0, capacity - new.shape[2])
        require(fits, "its seqlens_k does not fit the cache")
        return filled(b.concat([b.slice(past, {2: slice(count)}), new], 2) if past else new)
    rows = b.sub(positions(b, capacity, 0, 2), start)
    targets = b.cast(b.binary("equal", rows, positions(b, new.shape[2])), "float32")
    written = b.mul(targets, new) if new.shape[2] == 1 else b.matmul(targets, new)
    kept = b.cast(b.binary("less", rows, 0), "float32")
    return b.add(b.mul(filled(past), kept), written) if past else written
