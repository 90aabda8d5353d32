"""Ops that copy elements without computing."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from npubridge.ir.ops.spec import (
    EIGHT_BIT,
    USUAL,
    Builtin,
    Layout,
    OpSpec,
    Scales,
    define,
    require,
    same_shape,
    version,
    with_axis,
)
from npubridge.ir.shuffle import permuted
from npubridge.ir.tensor import Array, Shape, Tensor, constant, integers

Pads = tuple[tuple[int, int], ...]


def _define(
    name: str,
    shape: Callable[..., Shape],
    evaluate: Callable[..., Array],
    layout: Layout,
    encode: Callable[[Tensor], Builtin] | None = None,
    kernels: Mapping[str, int] = USUAL,
    **facts: Any,
) -> None:
    facts = {"scales": Scales.SAME, "moves_only": True, **facts}
    define(OpSpec(name, shape, evaluate, layout, encode, kernels, **facts))


def _reshaped(old: Shape, shape: Shape, **_: object) -> Shape:
    fits = min(shape, default=0) >= 0 and math.prod(old) == math.prod(shape)
    require(fits, f"shape {list(old)} cannot be reshaped to {list(shape)}")
    return shape


# Any chain of reshapes and transposes. It is lowered to the next three ops.
_define(
    "view",
    _reshaped,
    # Flattening would copy a weight that is held transposed.
    lambda x, shuffle, shape, **_: (shuffle.apply(x) if shuffle.moves else x).reshape(shape),
    Layout.FIXED,
)
_define(
    "reshape",
    _reshaped,
    lambda x, shape: x.reshape(shape),
    Layout.FIXED,
    lambda op: Builtin("RESHAPE", [op.inputs[0], integers(op.shape)]),
)
_define(
    "transpose",
    lambda shape, perm: permuted(shape, perm),
    lambda x, perm: x.transpose(perm),
    Layout.FIXED,
    lambda op: Builtin(
        "TRANSPOSE", [op.inputs[0], integers(op.attrs["perm"])], version(op, bool=3)
    ),
    {**USUAL, "int16": 5},
)


def _depth_to_space(x: Array, block: int) -> Array:
    batch, height, width, _ = x.shape
    blocks = x.reshape(batch * height, width, block, -1).swapaxes(1, 2)
    return blocks.reshape(batch, height * block, width * block, -1)


_define(
    "depth_to_space",
    lambda s, block: (s[0], s[1] * block, s[2] * block, s[3] // block**2),
    _depth_to_space,
    Layout.FIXED,
    lambda op: Builtin(
        "DEPTH_TO_SPACE",
        op.inputs,
        version(op),
        "DepthToSpaceOptions",
        {"blockSize": op.attrs["block"]},
    ),
    EIGHT_BIT,
)


def _slice(op: Tensor) -> Builtin:
    ranges: tuple[range, ...] = op.attrs["ranges"]
    begin = integers([r.start for r in ranges])
    if all(r.step == 1 for r in ranges):
        return Builtin("SLICE", [op.inputs[0], begin, integers(op.shape)], version(op))
    end, step = integers([r[-1] + 1 for r in ranges]), integers([r.step for r in ranges])
    number = version(op, int16=1, bool=3)
    return Builtin("STRIDED_SLICE", [op.inputs[0], begin, end, step], number, "StridedSliceOptions")


# `ranges` ascend; any other selection is a take.
_define(
    "slice",
    lambda _, ranges: tuple(map(len, ranges)),
    lambda x, ranges: x[tuple(slice(r.start, r.stop, r.step) for r in ranges)],
    Layout.ANY,
    _slice,
    {**USUAL, "int16": 4},
    per_axis=("ranges",),
)


def _gather(op: Tensor) -> Builtin:
    indices = op.inputs[1] if op.op == "gather" else integers(op.attrs["indices"])
    options = {"axis": op.attrs["axis"]}
    return Builtin("GATHER", [op.inputs[0], indices], version(op, bool=3), "GatherOptions", options)


# Constant indices, as a tuple, along one axis.
_define(
    "take",
    lambda shape, indices, axis: with_axis(shape, axis, len(indices)),
    lambda x, indices, axis: np.take(x, indices, axis),
    Layout.ANY,
    _gather,
    {**USUAL, "int16": 4},
)
_define(
    "gather",
    lambda shape, indices, axis: (*shape[:axis], *indices, *shape[axis + 1 :]),
    lambda x, indices, axis: np.take(x, indices, axis),
    Layout.FIXED,
    _gather,
    {**USUAL, "int16": 4},
    moves_only=False,  # its indices are an operand too
)


# The rows of a quantized table, as real values.
_define(
    "lookup",
    lambda table, ids: (*ids, table[1]),
    lambda table, ids: table[ids],
    Layout.FIXED,
    lambda op: Builtin("EMBEDDING_LOOKUP", op.inputs[::-1], 4),
    {},
    moves_only=False,
)


def _joined(*shapes: Shape, axis: int) -> Shape:
    fits = len({with_axis(shape, axis, 0) for shape in shapes}) == 1
    require(fits, f"shapes {[list(s) for s in shapes]} cannot be joined on axis {axis}")
    return with_axis(shapes[0], axis, sum(shape[axis] for shape in shapes))


_define(
    "concat",
    _joined,
    lambda *parts, axis: np.concatenate(parts, axis),
    Layout.ANY,
    lambda op: Builtin("CONCATENATION", op.inputs, version(op), "ConcatenationOptions", op.attrs),
)


def _padded(shape: Shape, pads: Pads, **_: object) -> Shape:
    return tuple(extent + sum(pad) for extent, pad in zip(shape, pads, strict=True))


def _pad(op: Tensor) -> Builtin:
    inputs = [op.inputs[0], integers(op.attrs["pads"])]
    if op.attrs["value"] == 0:
        return Builtin("PAD", inputs, version(op))
    value = np.array([op.attrs["value"]])
    stored = op.quant.encode(value) if op.quant else value.astype(op.dtype)
    return Builtin("PADV2", [*inputs, constant(stored, op.quant)], version(op))


_define(
    "pad",
    _padded,
    lambda x, pads, value, **_: np.pad(x, pads, constant_values=value),
    Layout.ANY,
    _pad,
    per_axis=("pads",),
)
_define(
    "reflect",
    _padded,
    lambda x, pads: np.pad(x, pads, "reflect"),
    Layout.ANY,
    lambda op: Builtin(
        "MIRROR_PAD", [op.inputs[0], integers(op.attrs["pads"])], version(op), "MirrorPadOptions"
    ),
    per_axis=("pads",),
)
_define(
    "tile",
    lambda shape, repeats: tuple(n * r for n, r in zip(shape, repeats, strict=True)),
    lambda x, repeats: np.tile(x, repeats),
    Layout.ANY,
    per_axis=("repeats",),
)
_define(
    "roll",
    same_shape,
    lambda x, shifts, **_: np.roll(x, shifts, tuple(range(x.ndim))),
    Layout.ANY,
    per_axis=("shifts",),
)
