"""Distances between the rows of matrices."""

import math

import numpy as np

from npubridge.ir.arranger import MAX_INDICES
from npubridge.ir.builder import Builder
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

# With more rows, PyTorch too takes a matrix product, which cancels digits but needs less memory.
_FEW_ROWS = 25


def cdist(b: Builder, x: Tensor, y: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm between each row of x [..., P, M] and each of y [..., R, M], as [..., P, R]."""
    if p == 2:
        return b.unary("sqrt", squared_distances(b, x, y))
    return _norm(b, _differences(b, x, y), p)


def pdist(b: Builder, x: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm between each row of a matrix and each later one."""
    require(x.rank == 2, f"the input {list(x.shape)} is no matrix")
    count = x.shape[0]
    check_size((count, count), MAX_INDICES)
    rows, columns = np.triu_indices(count, 1)
    return b.take(b.reshape(cdist(b, x, x, p), [-1]), rows * count + columns, 0)


def squared_distances(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    if max(x.shape[-2], y.shape[-2]) <= _FEW_ROWS:
        return b.reduce("sum", b.pow(_differences(b, x, y), 2), [-1], keepdims=False)
    own, others = (b.reduce("sum", b.mul(t, t), [-1]) for t in (x, y))
    products = b.mul(b.matmul(x, b.move_axis(y, -1, -2)), -2)
    return b.relu(b.add(b.add(products, b.move_axis(others, -1, -2)), own))


def _differences(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    require(x.shape[-1] == y.shape[-1], f"the rows of {list(x.shape)} and {list(y.shape)} differ")
    return b.sub(b.unsqueeze(x, [-2]), b.unsqueeze(y, [-3]))


def _norm(b: Builder, x: Tensor, p: float) -> Tensor:
    require(p >= 0, f"{p} is no order of a norm")
    size = b.unary("abs", x)
    if p == math.inf:
        return b.reduce("max", size, [-1], keepdims=False)
    terms = b.pow(size, p) if p else b.unary("sign", size)
    return b.pow(b.reduce("sum", terms, [-1], keepdims=False), 1 / p if p else 1)
