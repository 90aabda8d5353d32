"""Linear maps along one axis, as resizes and irregular pools need them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from npubridge.ir.arranger import Arranger
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spatial import resize_weights
from npubridge.ir.ops.spec import require, with_axis
from npubridge.ir.tensor import Array, Tensor

# A map of up to so many weights is one matrix product, however many of them are zero.
_SMALL_MATRIX = 2**20
# A larger one still is, unless it has more than so many weights for each that it uses.
_SPARSE = 64
# The builtin resize is evaluated as a matrix, and its integer kernel drifts along a long axis.
_LARGEST_BUILTIN = 2**26


@dataclass(frozen=True)
class Taps:
    """A sparse [new, old] matrix: result i is the sum of x[indices[i]] * weights[i]."""

    indices: Array
    weights: Array
    old: int

    @staticmethod
    def of(matrix: "Taps | ArrayLike") -> "Taps":
        if isinstance(matrix, Taps):
            return matrix
        dense = np.asarray(matrix, np.float32)
        require(dense.ndim == 2 and dense.size, f"weights {list(dense.shape)} are no matrix")
        count = max(1, np.count_nonzero(dense, axis=1).max())
        indices = np.argsort(dense == 0, axis=1, kind="stable")[:, :count]
        return Taps(indices, np.take_along_axis(dense, indices, 1), dense.shape[1])

    @property
    def new(self) -> int:
        return len(self.indices)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        check_size((self.new, self.old))
        dense = np.zeros((self.new, self.old), dtype or np.float32)
        np.add.at(dense, (np.arange(self.new)[:, None], self.indices), self.weights)
        return dense

    def selection(self) -> Array | None:
        """The element that each result copies, if the map does nothing else."""
        chosen = np.take_along_axis(self.indices, self.weights.argmax(1)[:, None], 1)
        alone = ((self.indices == chosen) | (self.weights == 0)).all()
        return chosen[:, 0] if alone and (np.float32(self.weights.sum(1)) == 1).all() else None


def resample(b: Arranger, x: Tensor, maps: Mapping[int, Taps | ArrayLike]) -> Tensor:
    changes = {}
    for axis in sorted(maps):
        taps = Taps.of(maps[axis])
        fits = taps.old == x.shape[axis]
        require(fits, f"weights {[taps.new, taps.old]} do not fit axis {axis} of {list(x.shape)}")
        chosen = taps.selection() if taps.new == taps.old else None
        if chosen is None or (chosen != np.arange(taps.old)).any():
            changes[axis] = taps
    # The builtin works on two axes; the usual spatial ones keep the batch and channels whole.
    for pair in ((2, 3), (1, 2)) if x.rank == 4 and x.dtype == "float32" and changes else ():
        if set(changes) <= set(pair) and (mode := _builtin_resize(list(changes.values()))):
            channels = 6 - sum(pair)
            size = tuple(changes[a].new if a in changes else x.shape[a] for a in pair)
            resized = b.op("resize", b.move_axis(x, channels, 3), size=size, **mode)
            return b.move_axis(resized, 3, channels)
    for axis, taps in changes.items():
        x = along_axis(b, x, axis, taps)
    return x


def _builtin_resize(maps: Sequence[Taps]) -> dict[str, bool] | None:
    if any(taps.new * taps.old > _LARGEST_BUILTIN for taps in maps):
        return None
    matrices = [np.asarray(taps) for taps in maps]
    modes = product((True, False), ((False, False), (False, True), (True, False)))
    for nearest, (corners, half_pixel) in modes:
        mode = {"nearest": nearest, "corners": corners, "half_pixel": half_pixel}
        # The tolerance is the rounding of the builtin's float32 coordinates.
        if all(
            np.abs(resize_weights(m.shape[1], m.shape[0], **mode) - m).max() < 3e-7 * max(m.shape)
            for m in matrices
        ):
            return mode
    return None


def along_axis(b: Arranger, x: Tensor, axis: int, matrix: Taps | ArrayLike) -> Tensor:
    """A [new, old] matrix applied to one axis, without a resize op."""
    taps = Taps.of(matrix)
    is_long = taps.new * taps.old > max(_SMALL_MATRIX, _SPARSE * taps.indices.size)
    if (chosen := taps.selection()) is not None:
        repeats = taps.new // taps.old
        if is_long and np.array_equal(chosen, np.arange(taps.old).repeat(repeats)):
            return _repeated(b, x, axis, repeats)
        return b.take(x, chosen, axis)
    require(x.dtype == "float32", f"interpolation needs floats, not {x.dtype}")
    if not is_long:
        weights = b.constant(np.asarray(taps)), b.constant(np.zeros(taps.new))
        return b.move_axis(b.op("dense", b.move_axis(x, axis, -1), *weights), -1, axis)
    reads = _shifted_copies(b, x, axis, taps) or [
        (b.take(x, indices, axis), weights)
        for indices, weights in zip(taps.indices.T, taps.weights.T, strict=True)
        if weights.any()
    ]
    shape = with_axis((1,) * x.rank, axis, taps.new)
    terms = [b.op("mul", read, b.constant(weights.reshape(shape))) for read, weights in reads]
    return reduce(lambda total, term: b.op("add", total, term), terms)


def _shifted_copies(b: Arranger, x: Tensor, axis: int, taps: Taps) -> list[tuple[Tensor, Array]]:
    """For a whole ratio of sizes: slices and their weights, since few NPUs can gather."""
    repeats, stride = max(1, taps.new // taps.old), max(1, taps.old // taps.new)
    offsets = taps.indices - (np.arange(taps.new) * stride // repeats)[:, None]
    used = np.unique(offsets[taps.weights != 0]).tolist()
    if taps.new * stride != taps.old * repeats or len(used) > taps.indices.shape[1] + 2:
        return []
    before, after = max(0, -used[0]), max(0, used[-1] + 1 - stride)
    padded = b.pad(x, [(before, after) if a == axis else (0, 0) for a in range(x.rank)])
    spread = _repeated(b, padded, axis, repeats)
    return [
        (
            b.take(spread, (before + offset) * repeats + np.arange(taps.new) * stride, axis),
            (taps.weights * (offsets == offset)).sum(1),
        )
        for offset in used
    ]


def _repeated(b: Arranger, x: Tensor, axis: int, count: int) -> Tensor:
    """Each element along the axis, `count` times in a row."""
    copies = b.tile(b.unsqueeze(x, [axis + 1]), with_axis((1,) * (x.rank + 1), axis + 1, count))
    return b.reshape(copies, with_axis(x.shape, axis, -1))
