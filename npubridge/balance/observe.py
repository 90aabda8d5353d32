"""What samples show of norms, attention and neurons, while these are still whole."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from npubridge.balance.structure import attentions, is_hidden, twins
from npubridge.execute.runner import run
from npubridge.execute.samples import Role, Sample, picked
from npubridge.ir.builder import Builder
from npubridge.ir.interpret import affordable
from npubridge.ir.program import Program
from npubridge.ir.rewrite import Journal
from npubridge.ir.tensor import Array, Tensor
from npubridge.ir.values import VAST
from npubridge.quantize.figure import level
from npubridge.quantize.graph import QuantizedGraph
from npubridge.quantize.recipe import Recipe
from npubridge.quantize.sensitivity import Visit, backward_passes
from npubridge.targets.kernels import FLOAT, Kernels
from npubridge.targets.legalize import legalize
from npubridge.targets.litert.xnnpack import XNNPACK

_MOMENT_ELEMENTS = 2**27  # of all norms' second moments together, which are kept twice in float64
_LARGEST_ROWS = 2  # of each sample
_SCORE_ROWS = 48  # of each head, from each of a few samples
_SCORE_SAMPLES = 4
_GRADIENT_WORK = 5e10
_GRADIENT_SAMPLES = 16

Key = tuple[Tensor, str]


@dataclass
class Moments:
    """Of rows [groups, rows, width], by group."""

    count: int = 0
    total: Array | float = 0.0
    outer: Array | float = 0.0
    largest: list[Array] = field(default_factory=list)  # a few rows of each sample

    def add(self, rows: Array) -> None:
        self.count += rows.shape[1]
        self.total += rows.sum(axis=1, dtype=np.float64)
        self.outer += (rows.swapaxes(1, 2) @ rows).astype(np.float64)
        order = np.argsort(-np.einsum("grw,grw->gr", rows, rows), axis=1)[:, :_LARGEST_ROWS, None]
        self.largest.append(np.take_along_axis(rows, order, 1))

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
        rows = np.concatenate(self.largest, axis=1, dtype=np.float64)
        return np.asarray(self.second + rows.swapaxes(1, 2) @ rows / rows.shape[1])


@dataclass
class Observations:
    """By the op that the values go into, and by their role there.

    Ops that share their weights share their moments and peaks, and so are rewritten alike.
    """

    sizes: dict[Tensor, list[Array]] = field(default_factory=dict)  # of a norm's rows
    moments: dict[tuple[Tensor, str], Moments] = field(default_factory=dict)
    peaks: dict[Tensor, Array] = field(default_factory=dict)  # by activation, for each neuron
    # The second moment of the gradients that reach a tensor: how much an error in it matters.
    gradients: dict[tuple[Tensor, str], Moments] = field(default_factory=dict)
    # Some rows of scores [heads, rows, keys] with their values [heads, keys, width].
    attended: dict[Tensor, list[tuple[Array, Array]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on what was too large to rewrite

    def of_copies(self, copies: Mapping[Tensor, Tensor]) -> "Observations":
        return Observations(
            {copies[op]: each for op, each in self.sizes.items()},
            {(copies[op], role): each for (op, role), each in self.moments.items()},
            {copies[op]: each for op, each in self.peaks.items()},
            {(copies[op], role): each for (op, role), each in self.gradients.items()},
            {copies[op]: each for op, each in self.attended.items()},
            self.notes,
        )


def observe(program: Program, samples: Sequence[Sample], kernels: Kernels) -> Observations:
    """Of the ops that the user has not given a precision of their own."""
    copy, copies = program.copy()
    b, wanted = Builder(), dict[Key, Tensor]()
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
    floats = in_float(tapped)
    outputs, first = tapped.outputs, twins(program, [op for op, _ in wanted])
    _start_moments(seen, wanted, first)
    taps = {names[name]: outputs[name] for name in names}
    order = {tensor: index for index, tensor in enumerate(tapped.tensors())}
    real = {
        key: floats.real(taps[key]) for key in sorted(taps, key=lambda key: order.get(taps[key], 0))
    }
    ends = {name: floats.real(outputs[name]) for name in results}
    levels, halves = dict[str, float](), dict[tuple[Tensor, int], dict[str, Array]]()
    for index, values in run(floats.inputs, [*real.values(), *ends.values()], samples):
        for (op, role), x in ((key, values[t]) for key, t in real.items() if t in values):
            _record(seen, (op, role), x, first[op])
            if role in ("scores", "values") and len(seen.attended.get(op, ())) < _SCORE_SAMPLES:
                if len(pair := halves.pop((op, index), {}) | {role: _by_head(x)[-1]}) == 1:
                    halves[op, index] = pair
                else:
                    both = np.maximum(pair["scores"], 2 * -VAST), pair["values"]
                    seen.attended.setdefault(op, []).append(both)
        levels |= {k: levels.get(k, 0) + level(values[t]) for k, t in ends.items() if t in values}
    seen.peaks |= {op: seen.peaks[first[op]] for op, role in wanted if role == "peaks"}
    keys = {taps[key]: key for key in seen.moments if key[1] in ("input", "result")}
    count = affordable(tapped.ops(), _GRADIENT_WORK, 2, _GRADIENT_SAMPLES)

    def collect(visits: Iterator[Visit]) -> list[tuple[Key, Array]]:
        return [(keys[each.op], each.gradient) for each in visits if each.op in keys]

    for found in backward_passes(tapped, picked(samples, count, *Role), levels, collect, keys):
        for (op, role), gradient in found:
            moments = seen.gradients.setdefault((first[op], role), Moments())
            seen.gradients.setdefault((op, role), moments).add(_rows(gradient, role))
    return seen


def in_float(tapped: Program) -> QuantizedGraph:
    """Lowers the program in place, for the host to run."""
    for op in tapped.ops():
        op.scheme = None
        if op.op == "gelu":  # near enough for what is measured, and far quicker in numpy
            op.attrs = {**op.attrs, "approximate": True}
    legalize(tapped, Kernels(XNNPACK, FLOAT), Journal(), Journal())
    return QuantizedGraph(tapped, Recipe())


def _start_moments(
    seen: Observations, wanted: Mapping[Key, Tensor], first: Mapping[Tensor, Tensor]
) -> None:
    norms = [op for op, role in wanted if role == "input" and op.attrs["axes"] == (op.rank - 1,)]
    if sum(op.shape[-1] ** 2 for op in norms if first[op] is op) > _MOMENT_ELEMENTS:
        seen.notes.append(
            f"The residual stream is not rotated, since the statistics of {len(norms)} norms of "
            f"width {max(op.shape[-1] for op in norms):,} would take too much memory."
        )
        norms = []
    for op, role in wanted:
        if op in norms or role in ("queries", "keys", "values", "result"):
            seen.moments[op, role] = seen.moments.setdefault((first[op], role), Moments())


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


def _record(seen: Observations, key: Key, x: Array, first: Tensor) -> None:
    op, role = key
    if role == "peaks":
        seen.peaks[first] = np.maximum(seen.peaks.get(first, 0), x.ravel())
    elif role == "input":
        axes = op.attrs["axes"]
        sizes = x.std(axes) if op.attrs["centre"] else np.sqrt(np.square(x).mean(axes))
        seen.sizes.setdefault(op, []).append(sizes.ravel())
    if key in seen.moments:
        seen.moments[key].add(_rows(x, role))
