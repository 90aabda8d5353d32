"""Attention and its position encoding."""

import math

import numpy as np

from npubridge.converters.common.operands import one_of, positions
from npubridge.converters.onnx.indexing import gather
from npubridge.converters.onnx.operands import onnx_op
from npubridge.frontend.graph import Node
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


# `softmax_precision` chooses among float types, all of which are computed as float32.
@onnx_op("Attention")
def attention(
    b: Builder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    node: Node,
) -> list[Tensor]:
    one_of("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    queries = by_head(b, query, q_num_heads)
    keys, values = (
        b.concat([*filter(None, [past]), by_head(b, new, kv_num_heads)], 2)
        for past, new in ((past_key, key), (past_value, value))
    )
    batch, _, length, depth = queries.shape
    total = keys.shape[2]

    scaled = b.mul(queries, 1 / math.sqrt(depth) if scale is None else scale)
    scores = shared_product(b, scaled, b.move_axis(keys, 2, 3))
    capped = b.mul(b.unary("tanh", b.div(scores, softcap)), softcap) if softcap else scores

    places = positions(b, total)
    offset = b.constant(past_key.shape[2] if past_key else 0, "int32")
    masks = []
    if key_counts is not None:
        counts = b.reshape(b.cast(key_counts, "int32"), (batch, 1, 1, 1))
        masks.append(b.binary("less", places, counts))
        offset = b.sub(counts, length)
    own = b.add(offset, positions(b, length, 0, 2))
    if is_causal or right_window_size >= 0:
        masks.append(
            b.binary("less_equal", places, b.add(own, 0 if is_causal else right_window_size))
        )
    if left_window_size >= 0:
        masks.append(b.binary("greater_equal", places, b.sub(own, left_window_size)))
    bias = b.constant([0.0]) if mask is None else _mask_bias(b, mask, total, node.opset)
    for visible in masks:
        bias = b.where(visible, bias, -math.inf)

    # A query that may see no key gives zeros, where a plain softmax would give NaN.
    sees = b.binary("greater", b.reduce("max", bias, [-1]), -math.inf)
    weights = b.mul(b.softmax(b.add(capped, b.where(sees, bias, 0))), b.cast(sees, "float32"))
    stages = (scores, capped, b.add(capped, bias), weights)
    result = joined_like(b, shared_product(b, weights, values), query)
    return [result, keys, values, stages[qk_matmul_output_mode]]


@onnx_op("RotaryEmbedding")
def rotary_embedding(
    b: Builder,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = by_head(b, x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    turned, rest = b.split(heads, [width, heads.shape[-1] - width], -1)
    # For each element: which angle turns it, and the other element of its pair.
    places, half = positions(b, width).value, width // 2
    angles = places // 2 if interleaved else places % half
    partners = places ^ 1 if interleaved else (places + half) % width
    cos, sin = (
        b.take(
            b.unsqueeze(gather(b, table, position_ids) if position_ids else table, [1]), angles, -1
        )
        for table in (cos, sin)
    )
    crossed = b.mul(b.take(turned, partners, -1), b.mul(sin, np.sign(places - partners)))
    return joined_like(b, b.concat([b.add(b.mul(turned, cos), crossed), rest], -1), x)


def shared_product(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Query heads that share a key head are stacked, so that no key is copied."""
    batch, heads, length, depth = x.shape
    require(heads % y.shape[1] == 0, f"{heads} heads cannot share {y.shape[1]} key heads")
    stacked = b.reshape(x, (batch, y.shape[1], -1, depth))
    return b.reshape(b.matmul(stacked, y), (batch, heads, length, -1))


def by_head(b: Builder, x: Tensor, heads: int) -> Tensor:
    """[batch, heads, length, depth], from that or from [batch, length, heads * depth]."""
    if x.rank == 4:
        return x
    require(x.rank == 3 and heads > 0, f"{list(x.shape)} cannot be split into {heads} heads")
    return b.move_axis(b.reshape(x, (*x.shape[:2], heads, -1)), 2, 1)


def joined_like(b: Builder, heads: Tensor, source: Tensor) -> Tensor:
    """Join the heads again if the source had them joined."""
    if source.rank == 4:
        return heads
    return b.reshape(b.move_axis(heads, 1, 2), (*source.shape[:2], -1))


def _mask_bias(b: Builder, mask: Tensor, total: int, opset: int) -> Tensor:
    """What a mask adds to the scores. From opset 24, one that is too short hides the last keys."""
    bias = b.where(mask, 0.0, -math.inf) if mask.dtype == "bool" else b.cast(mask, "float32")
    if not mask.rank or (opset < 24 and mask.shape[-1] == 1):
        return b.expand(bias, [total])
    return b.pad(bias, [*[(0, 0)] * (mask.rank - 1), (0, total - mask.shape[-1])], -math.inf)
