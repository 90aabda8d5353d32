"""Ops that combine or rank the elements along axes."""

import math
from typing import Any

import torch

from npubridge.frontend.readers.aten.rules import OWN_DOMAIN, Call, Ints, axes_of, rule

Dims = int | Ints | None
_PLAIN = {
    "sum": "ReduceSum", "mean": "ReduceMean", "prod": "ReduceProd", "amax": "ReduceMax",
    "amin": "ReduceMin", "any": "ReduceMax", "all": "ReduceMin", "logsumexp": "ReduceLogSumExp",
}  # fmt: skip


def _reduced(c: Call, op_type: str, x: Any, axes: Ints, keepdim: bool) -> str:
    return c.op(op_type, x, axes, keepdims=int(keepdim)) if axes else str(c.named(x))


@rule(*_PLAIN)
def reduce(c: Call, x: Any, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not x.numel():
        return c.result.clone()
    if c.name in ("any", "all"):
        axes = [] if dim == [] else axes_of(x, dim)
        return c.cast(_reduced(c, _PLAIN[c.name], c.cast(x, torch.bool), axes, keepdim))
    return _reduced(c, _PLAIN[c.name], c.cast(x), axes_of(x, dim), keepdim)


@rule("max", "min")
def extreme(c: Call, x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, torch.Tensor):
        return (torch.maximum if c.name == "max" else torch.minimum)(x, dim)
    values = getattr(x, f"a{c.name}")(() if dim is None else dim, keepdim)
    return values if dim is None else (values, getattr(x, f"arg{c.name}")(dim, keepdim))


@rule("argmax", "argmin")
def arg_extreme(c: Call, x: Any, dim: int | None = None, keepdim: bool = False) -> str:
    op_type, x = (
        "ArgMax" if c.name == "argmax" else "ArgMin",
        x.int() if x.dtype == torch.bool else x,
    )
    if dim is None or not x.ndim:
        return c.reshape(c.op(op_type, x.reshape(-1), axis=0))
    return c.op(op_type, x, axis=dim, keepdims=int(keepdim))


@rule("var", "std", "var_mean", "std_mean")
def variance(
    c: Call,
    x: Any,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    axes = axes_of(x, dim)
    count, mean = math.prod(x.shape[axis] for axis in axes), x.mean(axes, keepdim=True)
    freedom = count - (unbiased if correction is None else correction)
    spread = (x - mean).pow(2).mean(axes, keepdim) * (count / freedom if freedom > 0 else math.inf)
    spread = spread.sqrt() if c.name.startswith("std") else spread
    return (spread, mean.reshape(spread.shape)) if c.name.endswith("mean") else spread


@rule("linalg_vector_norm", "norm")
def norm(
    c: Call,
    x: Any,
    p: float | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Any:
    p, axes = 2 if p is None else p, axes_of(x, dim)
    if not x.numel():
        return c.result.clone()
    if p in (1, 2) and axes:
        return _reduced(c, f"ReduceL{int(p)}", x, axes, keepdim)
    if math.isinf(p):
        return (x.abs().amax if p > 0 else x.abs().amin)(axes, keepdim)
    return x.abs().pow(p).sum(axes, keepdim).pow(1 / p) if p else (x != 0).sum(axes, keepdim)


@rule("_cdist_forward", "cdist")
def distances(c: Call, x: Any, y: Any, p: float = 2, mode: int | None = None) -> str:
    return c.op("TorchDistances", x, y, p=float(p), domain=OWN_DOMAIN)


@rule("_pdist_forward")
def distances_within(c: Call, x: Any, p: float = 2) -> str:
    return c.op("TorchDistances", x, p=float(p), domain=OWN_DOMAIN)


@rule("cumsum", "cumprod")
def running(c: Call, x: Any, dim: int, *, dtype: Any = None) -> str:
    op_type = "CumSum" if c.name == "cumsum" else "CumProd"
    return c.op(op_type, c.cast(x), dim) if x.ndim else c.cast(x)


@rule("cummax", "cummin", "logcumsumexp")
def running_by_doubling(c: Call, x: Any, dim: int) -> Any:
    """Each round combines an element with the one twice as far back as in the round before."""
    values, reach = torch.atleast_1d(x).movedim(dim, -1), 1
    places = torch.arange(values.shape[-1]).expand(values.shape)
    while reach < values.shape[-1]:
        early, late = values[..., :-reach], values[..., reach:]
        if c.name == "logcumsumexp":
            both = torch.logaddexp(early, late)
        else:
            wins = late >= early if c.name == "cummax" else late <= early
            both = (torch.maximum if c.name == "cummax" else torch.minimum)(early, late)
            chosen = torch.where(wins, places[..., reach:], places[..., :-reach])
            places = torch.cat([places[..., :reach], chosen], -1)
        values, reach = torch.cat([values[..., :reach], both], -1), 2 * reach
    return [each.movedim(-1, dim).reshape(x.shape) for each in (values, places)]


@rule("topk")
def top_k(
    c: Call, x: Any, k: int, dim: int = -1, largest: bool = True, ordered: bool = True
) -> Any:
    if not x.ndim:
        return x, torch.zeros_like(c.result[1])
    values, indices = c.ops(2, "TopK", x, [k], axis=dim, largest=int(largest), sorted=1)
    # Torch leaves the order among equal values open.
    c.writer.inexact.update(dict.fromkeys([indices] if ordered else [values, indices], "order"))
    return values, indices


@rule("sort")
def sort(
    c: Call, x: Any, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> Any:
    return top_k(c, x, x.shape[dim] if x.ndim else 1, dim, descending)


@rule("kthvalue", "median")
def ranked(c: Call, x: Any, *settings: Any) -> Any:
    k, settings = (settings[0], settings[1:]) if c.name == "kthvalue" else (None, settings)
    x = torch.atleast_1d(x) if settings or k else x.flatten()
    dim = settings[0] if settings else -1
    k = k or (x.shape[dim] + 1) // 2
    return [part.select(dim, -1).reshape(c.first.shape) for part in x.topk(k, dim, largest=False)]


@rule("softmax", "_softmax", "log_softmax", "_log_softmax")
def softmax(c: Call, x: Any, dim: int, _: Any = None) -> str:
    op_type = "LogSoftmax" if "log" in c.name else "Softmax"
    if not x.ndim:
        return c.reshape(c.op(op_type, c.cast(x.reshape(1)), axis=0))
    return c.op(op_type, c.cast(x), axis=dim)


@rule("linalg_det")
def determinant(c: Call, x: Any) -> str:
    return c.op("Det", x)
