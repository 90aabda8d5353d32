"""What is known of run-time indices, and the writes of whole rows that this reveals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NoReturn

import numpy as np

from npubridge.errors import ConversionError
from npubridge.ir.bounds import is_nonnegative
from npubridge.ir.builder import Builder
from npubridge.ir.ops import evaluate, is_move
from npubridge.ir.ops.spec import with_axis
from npubridge.ir.tensor import Array, Tensor

_LOOK_BACK = 24  # ops
_INDEX_TYPES = ("int32", "int64")
MAX_COMPARISONS = 2**27  # of run-time indices with the places that they may name
CONSTANT = -1  # the number of no unknown


@dataclass(frozen=True)
class Terms:
    """Whole numbers, each as a constant plus at most one element of a run-time tensor."""

    unknowns: Array  # numbered through the tensors in turn
    offsets: Array
    firsts: dict[Tensor, int]  # the number of each tensor's first element

    @staticmethod
    def of(x: Tensor) -> "Terms":
        firsts: dict[Tensor, int] = {}

        @cache
        def traced(t: Tensor, depth: int) -> tuple[Array, Array]:
            if t.is_constant:
                return np.full(t.shape, CONSTANT), t.value.astype(np.int64)
            if depth and _keeps_terms(t):
                parts = (traced(each, depth - 1) for each in t.inputs)
                unknowns, offsets = zip(*parts, strict=True)
                if t.op in ("cast", "gather"):
                    return unknowns[-1], offsets[-1]
                if t.op != "add":
                    return (
                        evaluate(t.op, unknowns, t.attrs, "int64"),
                        evaluate(t.op, offsets, t.attrs, "int64"),
                    )
                if (np.minimum(*unknowns) == CONSTANT).all():
                    return np.maximum(*unknowns), np.add(*offsets)
            first = firsts.setdefault(t, sum(each.size for each in firsts))
            return first + np.arange(t.size).reshape(t.shape), np.zeros(t.shape, np.int64)

        unknowns, offsets = traced(x, _LOOK_BACK)
        return Terms(np.asarray(unknowns), np.asarray(offsets), firsts)

    def picked(self, places: Array) -> "Terms":
        """Those at some positions of the flat tensor."""
        return Terms(self.unknowns.ravel()[places], self.offsets.ravel()[places], self.firsts)

    @property
    def has_equal_lines(self) -> bool:
        return all((each == each[0]).all() for each in (self.unknowns, self.offsets))

    @property
    def is_run(self) -> bool:
        """Whether a vector counts up by one."""
        return bool(not np.diff(self.unknowns).any() and (np.diff(self.offsets) == 1).all())

    @property
    def origin(self) -> Tensor | None:
        """The tensor that holds an unknown of each number, if there is one."""
        low, high = self.unknowns.min(), self.unknowns.max()
        return next((t for t, n in self.firsts.items() if n <= low and high < n + t.size), None)


def _keeps_terms(op: Tensor) -> bool:
    if any(t.dtype not in _INDEX_TYPES for t in op.inputs):
        return False
    if op.op == "gather":
        table = op.inputs[0]
        return table.is_constant and np.array_equal(table.value, np.arange(table.size))
    return op.op in ("cast", "add") or (is_move(op) and op.op != "pad")


def check_comparisons(count: int, writes: int) -> None:
    if count > MAX_COMPARISONS:
        raise ConversionError(
            f"its indices are only known at run time, and placing {writes:,} updates would need "
            f"{count:,} comparisons; the limit is {MAX_COMPARISONS:,}. "
            "Index whole rows rather than single elements, or cut the graph before this node."
        )


def write_rows(b: Builder, x: Tensor, new: Tensor, places: Tensor, axis: int) -> Tensor:
    """x with new rows along an axis, at places that lie in it. A single place starts a run."""
    check_comparisons(x.shape[axis] * new.shape[axis], new.shape[axis])
    along = b.reshape(b.cast(places, "int32"), with_axis((1,) * x.rank, axis, places.size))
    return b.op("write", x, new, along, axis=axis)


def write_lines(
    b: Builder, x: Tensor, new: Tensor, indices: Tensor, lines: Array, axis: int
) -> Tensor | None:
    """A write of whole rows, if all lines along the axis are known to have the same indices.

    `lines` [lines, rows] says where the flat `indices` hold those, which may count from the end.
    """
    terms = Terms.of(indices).picked(lines)
    if not terms.has_equal_lines:
        return None
    terms = Terms(terms.unknowns[0], terms.offsets[0], terms.firsts)
    if (origin := terms.origin) is None:
        places = b.cast(b.take(b.reshape(indices, [-1]), lines[0], 0), "int32")
        return write_rows(b, x, new, b.binary("floor_mod", places, x.shape[axis]), axis)
    # A run that starts below zero can go on from the last row to the first.
    is_inside = terms.offsets.min() >= 0 and _is_never_negative(origin)
    used = slice(1 if is_inside and terms.is_run else None)
    flat = b.cast(b.reshape(origin, [-1]), "int32")
    places = b.take(flat, terms.unknowns[used] - terms.firsts[origin], 0)
    places = b.add(places, terms.offsets[used])
    places = places if is_inside else b.binary("floor_mod", places, x.shape[axis])
    return write_rows(b, x, new, places, axis)


def _is_never_negative(x: Tensor) -> bool:
    if x.op == "floor_mod":
        return is_nonnegative(x.inputs[1])
    return x.op in ("arg_max", "arg_min", "top_indices") or is_nonnegative(x)


class OpenSlice(Tensor):
    """A slice whose length depends on the input. Only a concat can use it, with its counterpart."""

    def __init__(self, x: Tensor, bounds: Tensor, axis: int, sources: tuple[str, ...]) -> None:
        self.op, self.dtype, self.inputs, self.data = "open_slice", x.dtype, (x, bounds), None
        self.attrs, self.sources = {"axis": axis}, sources

    def __getattr__(self, name: str) -> NoReturn:
        """Called for what was not set, which is the shape above all."""
        raise ConversionError(
            f"it reads node {self.label!r}, and the length of its slice is only known at run time. "
            "Compute the end as the start plus a constant, or cut the graph before that node."
        )


def spliced(b: Builder, parts: Sequence[Tensor], axis: int) -> Tensor | None:
    """The concat of x[:p], n new rows and x[p + n:], as a write."""
    head, tail = parts[0], parts[-1]
    if len(parts) < 3 or not head.op == tail.op == "open_slice":
        return None
    x = head.inputs[0]
    axis, new = axis % x.rank, b.concat(parts[1:-1], axis)
    terms = Terms.of(b.concat([head.inputs[1], tail.inputs[1]], 0))
    unknowns, (first, stop, resumed, last) = terms.unknowns.tolist(), terms.offsets
    is_same = tail.inputs[0] is x and head.attrs["axis"] == tail.attrs["axis"] == axis
    is_whole = unknowns[::3] == [CONSTANT] * 2 and first == 0 and last >= x.shape[axis]
    if is_same and is_whole and unknowns[1] == unknowns[2] and resumed - stop == new.shape[axis]:
        start = b.cast(b.take(head.inputs[1], [1], 0), "int32")
        return write_rows(b, x, new, b.binary("floor_mod", start, x.shape[axis]), axis)
    return None
