"""Attention. A query that may see no key gives zeros, where a plain softmax would give NaN."""

import math
from typing import Any

import numpy as np
import torch

from npubridge.frontend.readers.aten.rules import TRAINING, Call, UnsupportedError, rule

# In place of minus infinity. It hides any score, and a sum of several is still a number.
_HIDDEN = -1e30
_MOVES = ("Reshape", "Expand", "Transpose", "Slice", "Gather", "Tile")
_LOOK_BACK = 12  # nodes


@rule("scaled_dot_product_attention")
def attention(
    c: Call,
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout:
        raise UnsupportedError(TRAINING)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    root = math.sqrt(abs(scale))
    scores = (query * math.copysign(root, scale)) @ (key.mT * root)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        hidden = False if mask is None or mask.dtype == torch.bool else -math.inf
        mask = ~later if mask is None else mask.masked_fill(later, hidden)
    if mask is None:
        return scores.softmax(-1) @ value
    bias, sees = _bias_and_sight(c, mask)
    result = c.op("MatMul", c.op("Softmax", c.op("Add", scores, bias), axis=-1), value)
    return result if sees is None else c.op("Mul", result, sees)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def exported_attention(
    c: Call, query: Any, key: Any, value: Any, *settings: Any, attn_mask: Any = None, **more: Any
) -> Any:
    is_grouped = query.shape[-3] != key.shape[-3]
    return attention(c, query, key, value, attn_mask, *settings, enable_gqa=is_grouped, **more)


@rule("_safe_softmax")
def safe_softmax(c: Call, x: Any, dim: int, dtype: Any = None) -> Any:
    scores, sees = _bias_and_sight(c, x.movedim(dim, -1))
    result = c.op("Softmax", scores, axis=-1)
    result = result if sees is None else c.op("Mul", result, sees)
    perm = list(range(x.ndim - 1))
    perm.insert(dim % max(1, x.ndim), x.ndim - 1)
    return c.transpose(result, perm)


def _bias_and_sight(c: Call, mask: Any) -> tuple[Any, Any]:
    """What a mask adds to the scores, and 1 or 0 for whether each query sees a key, if in doubt.

    Where it can be, the second is plain arithmetic on zeros and ones, which NPUs run.
    """
    if mask.dtype == torch.bool:
        bias, visible = torch.where(mask, 0.0, _HIDDEN), mask.float()
    elif c.named(mask) not in c.writer.infinite and c.recording.array(mask).min() > -math.inf:
        return mask, None
    elif not c.is_constant(mask) and (parts := _separated(c, c.named(mask), _LOOK_BACK)):
        return parts[0], c.op("ReduceMax", parts[1], [-1])
    else:
        bias, visible = torch.where(mask > -math.inf, mask, _HIDDEN), (mask > -math.inf).float()
    sees = visible.amax(-1, keepdim=True)
    return bias, None if c.is_constant(sees) and sees.all() else sees


def _separated(c: Call, name: str, depth: int) -> tuple[str, str] | None:
    """A mask that is built from constants and booleans, as finite numbers and as zeros and ones."""
    writer = c.writer
    if (array := writer.constants.get(name)) is not None:
        shown = np.asarray(array > -math.inf)
        finite = np.where(shown, array, np.float32(_HIDDEN))
        return writer.constant(finite), writer.constant(shown.astype(np.float32))
    if (node := writer.producers.get(name)) is None or not depth:
        return None
    first, *others = map(str, node.inputs or [""])
    operands = {"Add": node.inputs, "Where": others}.get(node.op_type, [first])
    found = [_separated(c, str(operand), depth - 1) for operand in operands]
    if not (parts := [each for each in found if each]) or len(parts) < len(found):
        return None
    biases, visible = zip(*parts, strict=True)
    if node.op_type == "Add":
        return c.op("Add", *biases), c.op("Mul", *visible)
    if node.op_type == "Where":
        change = c.op("Mul", c.cast(first, torch.float32), c.op("Sub", *visible))
        return c.op("Where", first, *biases), c.op("Add", change, visible[1])
    if node.op_type in _MOVES:
        bias, sight = (c.op(node.op_type, x, *others, **node.attributes) for x in parts[0])
        return bias, sight
    return None
