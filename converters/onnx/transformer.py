"""The transformer layers of ONNX Runtime's optimizer, in float and with quantized weights."""

import math
from typing import Any

from npubridge.converters.common import norms, shapes
from npubridge.converters.common.operands import one_of, positions
from npubridge.converters.onnx import attention as standard
from npubridge.converters.onnx.dynamic import dequantized
from npubridge.converters.onnx.indexing import gather
from npubridge.converters.onnx.operands import onnxruntime_op
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

Omittable = Tensor | None


@onnxruntime_op("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_layer_normalization(
    b: Builder,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    *offsets: Omittable,
    epsilon: float = 1e-12,
    node: Node,
) -> list[Tensor]:
    """The offsets are the norm's own, which the simplified (RMS) form lacks, and that of x."""
    centre = node.op_type == "SkipLayerNormalization"
    require(len(offsets) <= 1 + centre, "it has too many inputs")
    offset, bias, *_ = (*offsets, None, None) if centre else (None, *offsets, None)
    total = b.add(b.add(x, bias or 0), skip)
    result = norms.layer_norm(b, total, scale, offset, -1, epsilon, centre=centre)
    return [result, *norms.statistics(b, total, -1, epsilon, centre=centre), total]


# `mask_index_type` only says whether the model reads the second output.
@onnxruntime_op("EmbedLayerNormalization")
def embed_layer_normalization(
    b: Builder,
    ids: Tensor,
    segment_ids: Omittable,
    words: Tensor,
    places: Tensor,
    segments: Omittable,
    scale: Tensor,
    offset: Tensor,
    mask: Omittable = None,
    position_ids: Omittable = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """Gives the normalized embeddings, each row's count of unmasked tokens, and the plain sum."""
    require(ids.rank == 2, f"the ids {list(ids.shape)} are no batch of sequences")
    position_ids = position_ids or positions(b, ids.shape[1])
    total = b.add(gather(b, words, ids), gather(b, places, position_ids))
    if segment_ids and segments:
        total = b.add(total, gather(b, segments, segment_ids))
    kept = b.binary("equal", mask or b.expand(b.constant(0), ids.shape), 1)
    counts = b.reduce("sum", b.cast(kept, "int32"), [1], keepdims=False)
    return [norms.layer_norm(b, total, scale, offset, -1, epsilon), counts, total]


@onnxruntime_op("QEmbedLayerNormalization")
def quantized_embedding(
    b: Builder, ids: Tensor, segment_ids: Omittable, *operands: Any, **attributes: Any
) -> list[Tensor]:
    """The operands are five quantized tables, the mask, five scales and five zero points."""
    triples = zip(operands[:5], operands[6:11], operands[11:], strict=True)
    real: list[Any] = [table and dequantized(b, table, *rest) for table, *rest in triples]
    real.append(operands[5])
    return embed_layer_normalization(b, ids, segment_ids, *real, **attributes)[:2]


@onnxruntime_op("Attention")
def attention(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Omittable = None,
    mask: Omittable = None,
    past: Omittable = None,
    attention_bias: Omittable = None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    """Self-attention with its three projections. `past` stacks the earlier keys and values."""
    one_of("do_rotary", do_rotary, [0])
    one_of("past_present_share_buffer", past_present_share_buffer, [0])
    sizes = qkv_hidden_sizes or [weight.shape[-1] // 3] * 3
    query, key, value = (b.matmul(x, part) for part in b.split(weight, sizes, -1))
    past_key, past_value = shapes.unstack(b, past, 0) if past else (None, None)
    result, keys, values = multi_head_attention(
        b, query, key, value, bias, mask, attention_bias, past_key, past_value, **attributes
    )
    return [result, shapes.stack(b, [keys, values], 0)] if keys.shape == values.shape else [result]


@onnxruntime_op("QAttention")
def quantized_attention(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Omittable = None,
    x_zero: Omittable = None,
    weight_zero: Omittable = None,
    past: Omittable = None,
    **attributes: Any,
) -> list[Tensor]:
    x, weight = (
        dequantized(b, x, x_scale, x_zero),
        dequantized(b, weight, weight_scale, weight_zero),
    )
    return attention(b, x, weight, bias, mask, past, **attributes)


@onnxruntime_op("MultiHeadAttention")
def multi_head_attention(
    b: Builder,
    query: Tensor,
    key: Omittable = None,
    value: Omittable = None,
    bias: Omittable = None,
    mask: Omittable = None,
    attention_bias: Omittable = None,
    past_key: Omittable = None,
    past_value: Omittable = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    if key is None or value is None or query.rank != 3:
        raise ConversionError(
            "its query, key and value are packed for a GPU. Optimize the model for the CPU."
        )
    if bias is not None and key.rank == 4:  # keys and values that are already by head have theirs
        query = b.add(query, b.slice(bias, {0: slice(query.shape[-1])}))
    elif bias is not None:
        parts = query, key, value
        query, key, value = map(b.add, parts, b.split(bias, [t.shape[-1] for t in parts], 0))
    queries = standard.by_head(b, query, num_heads)
    keys, values = (
        b.concat([*filter(None, [past]), standard.by_head(b, new, num_heads)], 2)
        for past, new in ((past_key, key), (past_value, value))
    )
    (batch, _, length, depth), total = queries.shape, keys.shape[2]
    scores = b.matmul(b.mul(queries, scale or depth**-0.5), b.move_axis(keys, 2, 3))
    scores = b.add(scores, attention_bias or 0)
    if mask is not None:
        scores = b.add(scores, b.where(_visible(b, mask, batch, total), 0.0, mask_filter_value))
    if unidirectional:
        own = b.add(positions(b, length, 0, 2), past_key.shape[2] if past_key else 0)
        # ONNX Runtime lets the last query see every key, even where there are more keys.
        own = b.concat([b.slice(own, {0: slice(-1)}), b.constant([[total]], "int32")], 0)
        earlier = b.binary("less_equal", positions(b, total), own)
        scores = b.add(scores, b.where(earlier, 0.0, -math.inf))
    return [standard.joined_like(b, b.matmul(b.softmax(scores), values), query), keys, values]


@onnxruntime_op("RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    scale: float = 1.0,
    **attributes: Any,
) -> Tensor:
    """A single position is that of the first token."""
    one_of("is_packed_batching", is_packed_batching, [0])
    one_of("scale", scale, [1])
    if position_ids.rank < 2:
        position_ids = b.add(b.cast(position_ids, "int32"), positions(b, x.shape[-2], 1, 2))
        position_ids = b.reshape(position_ids, (1, -1))
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    return standard.rotary_embedding(b, x, cos, sin, position_ids, num_heads=heads, **attributes)


def _visible(b: Builder, mask: Tensor, batch: int, total: int) -> Tensor:
    """Which keys each query may see, as [batch, 1, queries or 1, keys]."""
    if mask.rank in (2, 3):
        return b.binary("greater", b.reshape(mask, (mask.shape[0], 1, -1, mask.shape[-1])), 0)
    if mask.shape not in ((batch,), (2 * batch,)):
        raise ConversionError(
            f"its mask of shape {list(mask.shape)} is in a form for GPUs. "
            "Optimize the model for the CPU."
        )
    # Where each row's keys end, and optionally where they start.
    bounds = shapes.unstack(b, b.reshape(mask, (-1, batch, 1, 1, 1)), 0)
    visible = b.binary("less", positions(b, total), b.cast(bounds[0], "int32"))
    if len(bounds) == 1:
        return visible
    started = b.binary("greater_equal", positions(b, total), b.cast(bounds[1], "int32"))
    return b.binary("logical_and", visible, started)
