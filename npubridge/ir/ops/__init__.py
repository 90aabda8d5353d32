"""The op set. Importing this package fills the table of specs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from npubridge.ir.ops import elementwise, linear, movement, reductions, spatial, writes
from npubridge.ir.ops.spec import SPECS, Builtin, Layout, Scales
from npubridge.ir.tensor import Array, Tensor

__all__ = [
    "SPECS",
    "Builtin",
    "Layout",
    "Scales",
    "encode",
    "evaluate",
    "is_elementwise",
    "is_move",
    "is_weighted",
]
_FAMILIES = (elementwise, linear, movement, reductions, spatial, writes)


def evaluate(op: str, arrays: Sequence[Array], attrs: Mapping[str, Any], dtype: str) -> Array:
    """An op's real value, by numpy."""
    with np.errstate(all="ignore"):
        result = SPECS[op].evaluate(*arrays, **attrs)
        if "clamp" in attrs:
            result = np.clip(result, *attrs["clamp"])
        return np.asarray(result, dtype)


def encode(op: Tensor) -> Builtin:
    encoder = SPECS[op.op].encode
    assert encoder is not None, f"{op} was not lowered"
    return encoder(op)


def is_weighted(tensor: Tensor) -> bool:
    return tensor.op in SPECS and SPECS[tensor.op].scales is Scales.WEIGHTED


def is_move(tensor: Tensor) -> bool:
    return tensor.op in SPECS and SPECS[tensor.op].moves_only


def is_elementwise(tensor: Tensor) -> bool:
    return tensor.op in SPECS and SPECS[tensor.op].layout is Layout.ELEMENTWISE
