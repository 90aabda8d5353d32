"""Storing each residual stream in a basis without outliers.

The few directions that hold most of a stream's range, or that its readers ignore, are shrunk. A
rotation then spreads all directions over the channels. The weights on both sides absorb this, and
each norm gets the shrunk directions back for its variance.
"""

import os
from collections.abc import Iterator, Sequence

import numpy as np

from npubridge.balance import bases, spaces
from npubridge.balance.observe import Observations
from npubridge.ir.builder import Builder
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor

_MIN_WIDTH = 16
_SHRUNK = int(os.environ.get("K", 31))  # directions; with the mean's, a norm has 32 to restore


def rotate_streams(program: Program, seen: Observations) -> bool:
    norms = [op for op, role in seen.moments if role == "input" and op.shape[-1] >= _MIN_WIDTH]
    # A norm that stands alone has no stream, and would only gain two dense layers.
    norms = [op for op in norms if spaces.carriers(op.inputs[0]) or spaces.is_dense(op.inputs[0])]
    for norm in norms:
        spaces.close_norm(program, norm)
    waiting = dict.fromkeys(norms)
    while waiting:
        members = spaces.closed_stream(program, next(iter(waiting)), norms)
        own = [op for x in members for op in x.readers if op in waiting]
        _rotate(members, own, _basis(own, seen))
        program.relinked()
        for norm in own:
            del waiting[norm]
    return bool(norms)


def _weights_after(x: Tensor) -> Iterator[Tensor]:
    for op in x.readers:
        yield from [op] if spaces.is_dense(op) else _weights_after(op)


def _centring(norm: Tensor) -> Array:
    width = norm.shape[-1]
    return np.asarray(np.eye(width) - norm.attrs["centre"] / width)


def _basis(norms: Sequence[Tensor], seen: Observations) -> Array:
    width = norms[0].shape[-1]
    moment, readers = np.zeros((2, width, width))
    for norm in norms:
        moments, centring = seen.moments[norm, "input"], _centring(norm)
        moment += _unit(moments.extreme[0])
        # An error along a row changes its variance, and so all of the row.
        readers += (
            float(os.environ.get("RAD", 1)) * _unit(centring @ moments.second[0] @ centring) / width
        )
        layers = list(_weights_after(norm))
        for op in layers:
            rows = op.inputs[1].value.reshape(-1, width).astype(np.float64) @ centring
            readers += _unit(rows.T @ rows) / len(layers)
    moment = bases.damped(moment, float(os.environ.get("DS", 0.002)))
    values, vectors = np.linalg.eigh(
        bases.best_metric(moment, bases.damped(readers, float(os.environ.get("DG", 0.02))))
    )
    count = min(_SHRUNK, width // 4) if _SHRUNK < 200 else width
    factors = np.ones(width)
    factors[:count] = np.sqrt(
        values[:count] / (np.median(values[count:]) if count < width else values[-1])
    )
    return bases.spreading(vectors * factors, moment)


def _unit(matrix: Array) -> Array:
    return np.asarray(matrix / max(np.trace(matrix), 1e-30))


def _rotate(members: Sequence[Tensor], norms: Sequence[Tensor], basis: Array) -> None:
    b, inverse = Builder(), np.linalg.inv(basis)

    def read(op: Tensor, restoring: Array) -> None:
        x, weight, bias = op.inputs
        op.inputs = x, b.constant(weight.value @ restoring.T.astype(np.float32)), bias

    def stored(x: Tensor) -> Tensor:
        full = np.broadcast_to(x.value, (*x.shape[:-1], len(basis)))
        return b.constant(full @ basis.astype(np.float32))

    for op in members:
        if spaces.is_dense(op):
            x, weight, bias = op.inputs
            op.inputs = x, b.constant(np.tensordot(basis.T, weight.value, 1)), stored(bias)
        elif op.op != "mul":
            op.inputs = tuple(
                stored(x) if x.is_constant and x.dtype == "float32" else x for x in op.inputs
            )
        for reader in op.readers:
            if spaces.is_dense(reader):
                read(reader, inverse)
    for norm in norms:
        restoring = inverse @ _centring(norm)
        for reader in _weights_after(norm):
            read(reader, restoring)
        values, vectors = np.linalg.eigh(restoring @ restoring.T - np.eye(len(basis)))
        needed = np.abs(values) > 1e-6
        directions = (vectors[:, needed] * np.sqrt(np.abs(values[needed]))).T
        metric = (
            (b.constant(directions), b.constant(np.sign(values[needed]))) if needed.any() else ()
        )
        norm.inputs = norm.inputs[0], *metric
        norm.attrs = {**norm.attrs, "centre": False}
