"""Storing each residual stream in a basis without outliers.

The few directions that hold most of a stream's range, or that its readers ignore, are shrunk. A
rotation then spreads all directions over the channels. The weights on both sides absorb this, and
each norm gets the shrunk directions back for its variance.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from npubridge.balance import bases, spaces, tables
from npubridge.balance.observe import Observations
from npubridge.execute.cores import in_parallel
from npubridge.ir.builder import Builder
from npubridge.ir.parameters import keep_one_copy, uses_by_parameter
from npubridge.ir.program import Program
from npubridge.ir.sets import DisjointSets
from npubridge.ir.tensor import Array, Tensor

_MIN_WIDTH = 16
_ROUNDS = 3
_NORMS_FOR_AN_EDGE = 4
_RANGE_DAMPING = 0.002
_WEIGHTS_SHARE = 0.2
_SHRUNK = 31  # directions; with the mean's, a norm has 32 to restore


@dataclass(frozen=True)
class _Stream:
    members: list[Tensor]
    norms: list[Tensor]  # that read it


def rotate_streams(program: Program, seen: Observations) -> bool:
    norms = [op for op, role in seen.moments if role == "input" and op.shape[-1] >= _MIN_WIDTH]
    # A norm that stands alone has no stream, and would only gain two dense layers.
    norms = [op for op in norms if spaces.carriers(op.inputs[0]) or spaces.is_dense(op.inputs[0])]
    if norms:
        tables.rotate_tied_tables(program)
    for norm in norms:
        spaces.close_norm(program, norm)
    streams = _grouped(program, _closed_streams(program, norms))
    found = list(in_parallel(lambda stream: _basis(stream.norms, seen), streams))
    for stream, basis in zip(streams, found, strict=True):
        _rotate(stream, basis)
        program.relinked()
    return bool(norms)


def _closed_streams(program: Program, norms: Sequence[Tensor]) -> Iterator[_Stream]:
    waiting = dict.fromkeys(norms)
    while waiting:
        members = spaces.closed_stream(program, next(iter(waiting)), norms)
        own = list(dict.fromkeys(op for x in members for op in x.readers if op in waiting))
        waiting = {op: None for op in waiting if op not in own}
        yield _Stream(members, own)


def _grouped(program: Program, streams: Iterable[_Stream]) -> list[_Stream]:
    """Streams that the same weights write to, as in several signatures, get one basis."""
    streams = list(streams)
    homes = {op: index for index, stream in enumerate(streams) for op in stream.members}
    sets, joined = DisjointSets(len(streams)), dict[int, _Stream]()
    for uses in uses_by_parameter(program.ops()):
        sets.join(homes[op] for op in uses if op in homes)
    for index, stream in enumerate(streams):
        group = joined.setdefault(sets.find(index), _Stream([], []))
        group.members.extend(stream.members)
        group.norms.extend(stream.norms)
    return list(joined.values())


def rotate_freely(program: Program) -> bool:
    """A plain rotation, which needs no samples, of each stream whose edges are weights already.

    It adds ops only at a tied table. Where only centred norms read the stream, the writers centre
    it too.
    """
    norms = [
        op for op in program.ops() if op.op == "normalize" and op.attrs["axes"] == (op.rank - 1,)
    ]
    waiting = dict.fromkeys(op for op in norms if op.shape[-1] >= _MIN_WIDTH)
    done = bool(waiting) and tables.rotate_tied_tables(program)
    while waiting:
        first = next(iter(waiting))
        members = spaces.stream_of(first)
        own = [op for x in members for op in x.readers if op in waiting]
        waiting = {op: None for op in waiting if op not in own}
        edges = sum(not spaces.is_used_by_weights(op) for op in own) + spaces.open_edges(
            members, own
        )
        readers = [op for x in members for op in x.readers if op not in members]
        centred = [op in own and op.attrs["centre"] for op in readers]
        # Each open edge costs a dense layer, so a post-norm model is left as it is.
        if edges * _NORMS_FOR_AN_EDGE > len(own) or any(centred) != all(centred):
            continue
        for norm in own:
            spaces.close_norm(program, norm)
        stream = _Stream(spaces.closed_stream(program, first, own), own)
        _rotate(stream, bases.flat_rotation(first.shape[-1]), centre=all(centred))
        keep_one_copy(program.relinked())
        done = True
    tables.drop_identities(program)
    return done


def _weights_after(x: Tensor) -> Iterator[Tensor]:
    for op in x.readers:
        yield from [op] if spaces.is_dense(op) else _weights_after(op)


def _centring(norm: Tensor) -> Array:
    width = norm.shape[-1]
    return np.asarray(np.eye(width) - norm.attrs["centre"] / width)


def _basis(norms: Sequence[Tensor], seen: Observations) -> Array:
    """One basis serves the whole stream, so each norm's input counts by the harm that it does."""
    width = norms[0].shape[-1]
    norms = list({id(seen.moments[norm, "input"]): norm for norm in norms}.values())
    moments = [
        bases.damped(seen.moments[norm, "input"].extreme[0], _RANGE_DAMPING) for norm in norms
    ]
    readers = [_importance(norm, seen) for norm in norms]
    basis = np.eye(width)
    for _ in range(_ROUNDS if len(norms) > 1 else 1):
        stored, restored = basis @ basis.T, np.linalg.inv(basis @ basis.T)
        pairs = list(zip(moments, readers, strict=True))
        moment = _unit(np.sum([s * np.vdot(g, restored) for s, g in pairs], axis=0))
        reader = _unit(np.sum([g * np.vdot(s, stored) for s, g in pairs], axis=0))
        values, vectors = np.linalg.eigh(bases.best_metric(moment, reader))
        count = min(_SHRUNK, width // 4)
        factors = np.ones(width)
        factors[:count] = np.sqrt(values[:count] / np.median(values[count:]))
        basis = vectors * factors
    return bases.spreading(basis, moment)


def _importance(norm: Tensor, seen: Observations) -> Array:
    """Of an error in each direction. Few gradients show few, so the weights add theirs."""
    width, centring = norm.shape[-1], _centring(norm)
    layers = (op.inputs[1].value.reshape(-1, width) for op in _weights_after(norm))
    total = sum((_unit(rows.T @ rows) for rows in layers), np.zeros((width, width)))
    by_weights = _unit(centring @ total @ centring)
    if (found := seen.gradients.get((norm, "input"))) is None:
        return bases.damped(by_weights * 1e-20)
    total = found.second[0]
    return bases.damped(total + _WEIGHTS_SHARE * np.trace(total) * by_weights)


def _unit(matrix: Array) -> Array:
    return np.asarray(matrix / max(np.trace(matrix), 1e-30))


def _rotate(stream: _Stream, basis: Array, *, centre: bool = False) -> None:
    b, inverse = Builder(), np.linalg.inv(basis)
    if centre:
        basis = basis - basis.mean(axis=0)

    def read(op: Tensor, restoring: Array) -> None:
        x, weight, bias = op.inputs
        op.inputs = x, b.constant(weight.value @ restoring.T.astype(np.float32)), bias

    def stored(x: Tensor) -> Tensor:
        full = np.broadcast_to(x.value, (*x.shape[:-1], len(basis)))
        return b.constant(full @ basis.astype(np.float32))

    for op in stream.members:
        if spaces.is_dense(op):
            x, weight, bias = op.inputs
            op.inputs = (
                x,
                b.constant(np.tensordot(basis.T.astype(np.float32), weight.value, 1)),
                stored(bias),
            )
        elif op.op != "mul":
            op.inputs = tuple(
                stored(x) if x.is_constant and x.dtype == "float32" else x for x in op.inputs
            )
        for reader in op.readers:
            if spaces.is_dense(reader):
                read(reader, inverse)

    @cache
    def restored(is_centred: bool) -> tuple[Array, tuple[Tensor, ...]]:
        """What undoes the basis after a norm, and the operands by which it finds its variance."""
        restoring = inverse - inverse.mean(axis=1, keepdims=True) * (is_centred and not centre)
        values, vectors = np.linalg.eigh(restoring @ restoring.T - np.eye(len(basis)))
        needed = np.abs(values) > 1e-6
        directions = (vectors[:, needed] * np.sqrt(np.abs(values[needed]))).T
        metric = b.constant(directions), b.constant(np.sign(values[needed]))
        return restoring, metric if needed.any() else ()

    for norm in stream.norms:
        restoring, metric = restored(norm.attrs["centre"])
        for reader in _weights_after(norm):
            read(reader, restoring)
        norm.inputs = norm.inputs[0], *metric
        norm.attrs = {**norm.attrs, "centre": False}
