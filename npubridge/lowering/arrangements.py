"""Other ways to move data, for targets that refuse the direct one."""

import math

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.ops import SPECS, Layout
from npubridge.ir.ops.spatial import resize_weights
from npubridge.ir.ops.spec import with_axis
from npubridge.ir.resampling import along_axis
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Tensor
from npubridge.layout.ranks import merged_to
from npubridge.layout.views import transposes
from npubridge.lowering.basics import joined_runs

_MAX_RUNS = 64
_MAX_SLICED_EDGE = 16
_MAX_SELECTED = 1024  # channels


@rule("concat")
def concat_as_tree(b: Builder, op: Tensor) -> Tensor | None:
    """A wide concat becomes a tree of narrower ones."""
    width = max(2, math.ceil(len(op.inputs) / 4))
    if len(op.inputs) <= 2:
        return None
    axis, starts = op.attrs["axis"], range(0, len(op.inputs), width)
    return b.concat([b.concat(op.inputs[start : start + width], axis) for start in starts], axis)


@rule("concat")
def constant_as_addend(b: Builder, op: Tensor) -> Tensor | None:
    """Constants at the ends of a concat become a pad and an ADD."""
    places = [index for index, part in enumerate(op.inputs) if not part.is_constant]
    middle, axis = op.inputs[places[0] : places[-1] + 1], op.attrs["axis"]
    if len(middle) == len(op.inputs) or op.dtype != "float32":
        return None
    x = b.concat(middle, axis)
    before = sum(part.shape[axis] for part in op.inputs[: places[0]])
    pads = [(0, 0)] * op.rank
    pads[axis] = before, op.shape[axis] - before - x.shape[axis]
    ends = [*op.inputs[: places[0]], b.constant(np.zeros(x.shape)), *op.inputs[places[-1] + 1 :]]
    return b.add(b.pad(x, pads), b.concat(ends, axis))


@rule("pad")
def pad_with_edges(b: Builder, op: Tensor) -> Tensor | None:
    """The padding of a max pool becomes copies of the edge, which change no maximum."""
    x, pads = op.inputs[0], op.attrs["pads"]
    if op.attrs["value"] != -math.inf or not op.attrs.get("for_pool"):
        return None
    for axis, (before, after) in enumerate(pads):
        first, last = (b.take(x, [index], axis) for index in (0, -1))
        x = b.concat([*[first] * before, x, *[last] * after], axis)
    return x


@rule("pad")
def pad_as_addend(b: Builder, op: Tensor) -> Tensor | None:
    """Padding with a value becomes padding with zeros, and an ADD."""
    x, pads, value = op.inputs[0], op.attrs["pads"], op.attrs["value"]
    if not value or not math.isfinite(value) or op.dtype != "float32":
        return None
    inside = [extent if any(pad) else 1 for extent, pad in zip(x.shape, pads, strict=True)]
    return b.add(b.pad(x, pads), np.pad(np.zeros(inside), pads, constant_values=value))


@rule("reflect")
def reflect_as_takes(b: Builder, op: Tensor) -> Tensor:
    """Mirror padding becomes slices and concats. A signal's long edges are reversed by products."""
    x = op.inputs[0]
    for axis, (before, after) in enumerate(op.attrs["pads"]):
        is_long = _MAX_SLICED_EDGE < max(before, after) <= _MAX_SELECTED
        if is_long and axis == op.rank - 1 and op.dtype == "float32":
            end = x.shape[axis] - 1
            edges = range(1, 1 + before), range(end - after, end)
            left, right = (
                [b.matmul(b.take(x, each, axis), np.eye(len(each))[::-1])] if each else []
                for each in edges
            )
            x = b.concat([*left, x, *right], axis)
        else:
            x = b.take(x, np.pad(np.arange(x.shape[axis]), (before, after), "reflect"), axis)
    return x


@rule("take", "slice", quantized_only=True)
def take_as_dense(b: Builder, op: Tensor) -> Tensor | None:
    """A gather or strided slice of channels becomes a product with a matrix of zeros and ones."""
    x = op.inputs[0]
    if op.op == "slice":
        indices, axis = op.attrs["ranges"][-1], op.rank - 1
    else:
        indices, axis = op.attrs["indices"], op.attrs["axis"]
    if axis != op.rank - 1 or x.shape[:-1] != op.shape[:-1] or op.dtype != "float32":
        return None
    if max(x.shape[-1], len(indices)) > _MAX_SELECTED:
        return None
    return b.matmul(x, np.eye(x.shape[-1])[:, list(indices)])


@rule("take")
def take_as_many_slices(b: Builder, op: Tensor) -> Tensor | None:
    """A gather of up to 64 runs of neighbours becomes slices and concats."""
    return joined_runs(b, op.inputs[0], op.attrs["indices"], op.attrs["axis"], _MAX_RUNS)


@rule("take", quantized_only=True)
def take_as_transposed_dense(b: Builder, op: Tensor) -> Tensor | None:
    """Any other gather becomes a product with zeros and ones, between two transposes."""
    moved = b.move_axis(op.inputs[0], op.attrs["axis"], -1)
    taken = take_as_dense.function(b, b.like(op, moved, axis=op.rank - 1))
    return taken and b.move_axis(taken, -1, op.attrs["axis"])


@rule("slice")
def stride_as_reshape(b: Builder, op: Tensor) -> Tensor | None:
    """A strided slice becomes a reshape that sets the stride apart, and a plain slice."""
    x = op.inputs[0]
    if all(indices.step == 1 for indices in op.attrs["ranges"]):
        return None
    for axis, indices in enumerate(op.attrs["ranges"]):
        span = len(indices) * indices.step
        start = max(0, min(indices.start, x.shape[axis] - span))
        pads = [(0, 0)] * x.rank
        pads[axis] = -start, start + span - x.shape[axis]
        x = b.pad(x, pads)
        if indices.step > 1:
            cells = b.reshape(x, (1, -1, indices.step, math.prod(x.shape[axis + 1 :])))
            chosen = b.slice(cells, {2: slice(indices.start - start, indices.start - start + 1)})
            x = b.reshape(chosen, with_axis(x.shape, axis, len(indices)))
    return x


@rule("resize")
def resize_as_repeats(b: Builder, op: Tensor) -> Tensor | None:
    """A nearest resize by whole factors becomes concats and reshapes."""
    x = op.inputs[0]
    if not op.attrs["nearest"] or op.attrs["corners"]:
        return None
    for axis in (2, 1):
        factor, rest = divmod(op.shape[axis], x.shape[axis])
        if rest:
            return None
        rows = b.reshape(
            x, (1, *((x.shape[0] * x.shape[1], x.shape[2]) if axis == 2 else x.shape[:2]), -1)
        )
        x = b.reshape(b.concat([rows] * factor, 3), with_axis(x.shape, axis, op.shape[axis]))
    return x


@rule("resize")
def resize_as_products(b: Builder, op: Tensor) -> Tensor:
    """Any other resize becomes a matrix product or a gather along each axis."""
    x, mode = op.inputs[0], {key: op.attrs[key] for key in ("nearest", "corners", "half_pixel")}
    for axis in (1, 2):
        x = along_axis(b, x, axis, resize_weights(x.shape[axis], op.shape[axis], **mode))
    return x


@rule("view")
def transpose_in_steps(b: Builder, view: Tensor) -> Tensor | None:
    """A shuffle between pixels and channels becomes transposes of three axes, with a batch of 1."""
    x = view.inputs[0]
    if not view.attrs["shuffle"].moves or (x.rank, view.rank) != (4, 4):
        return None
    if x.shape[3] == view.shape[3]:
        return None
    return in_three_axes(b, view)


def in_three_axes(b: Builder, view: Tensor) -> Tensor:
    x = view.inputs[0]
    for shuffle in transposes(view.attrs["shuffle"], 3):
        shape, perm = shuffle.as_transpose()
        extra = 4 - len(shape)
        perm = (*range(extra), *(axis + extra for axis in perm))
        x = b.op("transpose", b.reshape(x, (1,) * extra + shape), perm=perm)
    return b.reshape(x, view.shape)


@rule(
    *(name for name, spec in SPECS.items() if spec.encode and spec.layout is not Layout.FIXED),
    "matmul",
)
def merge_axes(b: Builder, op: Tensor) -> Tensor | None:
    """An op works on fewer axes, merged, and with a batch of 1."""
    merged = merged_to(b, op, 3, leading=1)
    inner = merged.inputs[0] if merged and merged.op == "view" else merged
    return None if inner is None or inner.shape == op.shape else merged
