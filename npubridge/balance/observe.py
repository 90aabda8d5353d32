"""What samples show of norms, attention and neurons, while these are still whole."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from npubridge.balance.structure import attentions, is_hidden
from npubridge.fusions.masks import MASKING
from npubridge.ir.builder import Builder
from npubridge.ir.interpret import work
from npubridge.ir.program import Program
from npubridge.ir.rewrite import Journal
from npubridge.ir.tensor import Array, Tensor
from npubridge.quantize.realize import QuantizedGraph
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.sensitivity import backward_passes
from npubridge.quantize.store import Store
from npubridge.quantize.taps import run_taps
from npubridge.targets.kernels import FLOAT, Kernels
from npubridge.targets.legalize import legalize
from npubridge.targets.litert.xnnpack import XNNPACK

MAX_WIDTH = 2048  # of a tensor whose covariance is kept
_LARGEST_ROWS = 2  # of each sample
_SCORE_ROWS = 48  # of each head, from each of a few samples
_SCORE_SAMPLES = 4
_GRADIENT_WORK = 1e11


@dataclass
class Moments:
    """Of rows [groups, rows, width], by group."""

    count: int = 0
    samples: int = 0
    total: Array | float = 0.0
    outer: Array | float = 0.0
    outer_of_largest: Array | float = 0.0

    def add(self, rows: Array) -> None:
        self.count += rows.shape[1]
        self.samples += 1
        self.total = self.total + rows.sum(axis=1, dtype=np.float64)
        self.outer = self.outer + (rows.swapaxes(1, 2) @ rows).astype(np.float64)
        order = np.argsort(-np.square(rows).sum(axis=2), axis=1)[:, :_LARGEST_ROWS, None]
        largest = np.take_along_axis(rows, order, 1)
        self.outer_of_largest = (
            self.outer_of_largest + largest.swapaxes(1, 2) @ largest / order.shape[1]
        )

    @property
    def mean(self) -> Array:
        return np.asarray(self.total / self.count)

    @property
    def second(self) -> Array:
        return np.asarray(self.outer / self.count)

    @property
    def covariance(self) -> Array:
        return np.asarray(self.second - self.mean[:, :, None] * self.mean[:, None, :])

    @property
    def extreme(self) -> Array:
        """The second moment, with as much weight on the largest rows, which set the range."""
        return np.asarray(self.second + self.outer_of_largest / self.samples)


@dataclass
class Observations:
    """By the op that the values go into, and by their role there."""

    sizes: dict[Tensor, list[Array]] = field(default_factory=dict)  # of a norm's rows
    moments: dict[tuple[Tensor, str], Moments] = field(default_factory=dict)
    peaks: dict[Tensor, Array] = field(default_factory=dict)  # by activation, for each neuron
    # The second moment of the gradients that reach a tensor: how much an error in it matters.
    gradients: dict[tuple[Tensor, str], Moments] = field(default_factory=dict)
    # Some rows of scores [heads, rows, keys] with their values [heads, keys, width].
    attended: dict[Tensor, list[tuple[Array, Array]]] = field(default_factory=dict)

    def of_copies(self, copies: Mapping[Tensor, Tensor]) -> "Observations":
        return Observations(
            {copies[op]: each for op, each in self.sizes.items()},
            {(copies[op], role): each for (op, role), each in self.moments.items()},
            {copies[op]: each for op, each in self.peaks.items()},
            {(copies[op], role): each for (op, role), each in self.gradients.items()},
            {copies[op]: each for op, each in self.attended.items()},
        )


def observe(program: Program, store: Store, kernels: Kernels) -> Observations:
    """Of the ops that the user has not given a precision of their own."""
    copy, copies = program.copy()
    b, wanted = Builder(), dict[tuple[Tensor, str], Tensor]()
    for op in program.ops():
        if op.op == "normalize" and kernels.is_integer(op):
            wanted[op, "input"] = copies[op.inputs[0]]
        if op.scheme is None and is_hidden(op):
            rows = b.reshape(copies[op], (-1, op.shape[-1]))
            wanted[op, "peaks"] = b.reduce("max", b.unary("abs", rows), [0])
    for each in attentions(program):
        op = each.product
        if any(part.scheme for part in (op, each.softmax, *each.between, each.scores or op)):
            continue
        step = math.ceil(op.shape[-2] / _SCORE_ROWS)
        wanted[op, "scores"] = b.slice(copies[each.softmax.inputs[0]], {-2: slice(0, None, step)})
        wanted[op, "values"] = _right_rows(b, copies[op], transposed=False)
        wanted[op, "result"] = copies[op]
        if each.scores:
            wanted[op, "queries"] = copies[each.scores.inputs[0]]
            wanted[op, "keys"] = _right_rows(b, copies[each.scores], transposed=True)
    seen = Observations()
    if not wanted:
        return seen
    names = {f"{index} {role}": (op, role) for index, (op, role) in enumerate(wanted)}
    results = {f"result {name}": x for name, x in copy.outputs.items()}
    tapped = Program(copy.inputs, {name: wanted[key] for name, key in names.items()} | results)
    for op in tapped.ops():
        op.scheme = None
    legalize(tapped, Kernels(XNNPACK, FLOAT), Journal(), Journal())
    floats, outputs = QuantizedGraph(tapped, Recipe()), tapped.outputs
    for _, values in run_taps(floats.inputs, [floats.real(outputs[name]) for name in names], store):
        _record(seen, dict(zip(wanted, values, strict=True)))
    keys = {
        outputs[name]: key
        for name, key in names.items()
        if key[1] in ("input", "result") and key in seen.moments
    }
    feeds = list(store.some(max(1, int(_GRADIENT_WORK / work(tapped)))))
    for visit in backward_passes(tapped, feeds, results, until=keys):
        if key := keys.get(visit.op):
            seen.gradients.setdefault(key, Moments()).add(_rows(visit.gradient, key[1]))
    return seen


def _rows(x: Array, role: str) -> Array:
    """[groups, rows, width], with a group for each head."""
    heads = x[None] if role == "input" else _by_head(x).swapaxes(0, 1)
    return heads.reshape(len(heads), -1, x.shape[-1])


def _right_rows(b: Builder, product: Tensor, *, transposed: bool) -> Tensor:
    """A product's right operand, with one row for each key."""
    right = product.inputs[1]
    return right if product.attrs["transposed"] == transposed else b.move_axis(right, -1, -2)


def _by_head(x: Array) -> Array:
    """[batch, heads, rows, width]."""
    return x.reshape(-1, *(1, *x.shape)[-3:])


def _record(seen: Observations, values: Mapping[tuple[Tensor, str], Array]) -> None:
    for (op, role), x in values.items():
        rows = None
        if role == "peaks":
            seen.peaks[op] = np.maximum(seen.peaks.get(op, 0), x.ravel())
        elif role == "scores":
            if len(kept := seen.attended.setdefault(op, [])) < _SCORE_SAMPLES:
                kept.append(
                    (np.maximum(_by_head(x)[-1], 2 * MASKING), _by_head(values[op, "values"])[-1])
                )
        elif role == "input":
            axes = op.attrs["axes"]
            sizes = x.std(axes) if op.attrs["centre"] else np.sqrt(np.square(x).mean(axes))
            seen.sizes.setdefault(op, []).append(sizes.ravel())
            if axes == (op.rank - 1,) and op.shape[-1] <= MAX_WIDTH:
                rows = _rows(x, role)
        elif x.shape[-1] <= MAX_WIDTH:
            rows = _rows(x, role)
        if rows is not None:
            seen.moments.setdefault((op, role), Moments()).add(rows)
