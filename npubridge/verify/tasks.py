"""Figures that say more than dB does, where an output's kind allows them."""

from collections.abc import Sequence

import numpy as np

from npubridge.ir.ops import is_move, is_weighted
from npubridge.ir.tensor import Array, Tensor

_MIN_EMBEDDING = 32  # values
_DIGITS = 4


def task_figures(output: Tensor, wanted: Sequence[Array], got: Sequence[Array]) -> dict[str, float]:
    """For an output of the source, in the source's layout, by the names of the report's fields."""
    if output.dtype != "float32":
        return {"equal_share": _mean(np.stack(wanted) == np.stack(got))}
    axis = 1 if output.rank == 4 else -1
    if not output.rank or output.shape[axis] < 2:
        return {}
    a, b = (
        np.nan_to_num(np.moveaxis(np.stack(x), axis % output.rank + 1, -1)) for x in (wanted, got)
    )
    last, figures = _last_work(output), {}
    is_scores = last.op in ("softmax", "log_softmax")
    # A layer's plain result may be logits or an embedding. With few values, it could be anything.
    if is_scores or (is_weighted(last) and (last.op == "dense" or a.shape[-1] >= _MIN_EMBEDDING)):
        figures["agreement"] = _mean(a.argmax(-1) == b.argmax(-1))
    if not is_scores and last.op != "sigmoid" and a.shape[-1] >= _MIN_EMBEDDING and output.rank < 4:
        lengths = np.linalg.norm(a.astype(float), axis=-1) * np.linalg.norm(
            b.astype(float), axis=-1
        )
        if lengths.any():
            products = np.einsum("...c,...c->...", a, b, dtype=float)
            figures["cosine"] = _mean(products[lengths > 0] / lengths[lengths > 0])
    return figures


def _last_work(x: Tensor) -> Tensor:
    """The op behind an output's moves, constants, masks and pooling."""
    while x.operands:
        is_affine = x.op in ("add", "mul") and len(x.operands) == 1
        if not (is_affine or x.op in ("mean", "pin", "where") or (is_move(x) and x.op != "concat")):
            break
        x = x.operands[-1]
    return x


def _mean(values: Array) -> float:
    return round(float(values.mean()), _DIGITS)
