"""The part of the builder that rearranges elements."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from npubridge.ir.emitter import Emitter, Operand, check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.shuffle import Shuffle, permuted
from npubridge.ir.tensor import Tensor

Ints = Sequence[int]
# Of one selection by constant indices, which the op holds as Python numbers.
MAX_INDICES = 2**24


def positive_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of rank {rank}")
    return int(axis) % rank


class Arranger(Emitter):
    def reshape(self, x: Tensor, shape: Ints) -> Tensor:
        """One extent may be -1."""
        shape = [int(extent) for extent in shape]
        if shape.count(-1) == 1 and (rest := -math.prod(shape)) and x.size % rest == 0:
            shape[shape.index(-1)] = x.size // rest
        return self.view(x, Shuffle.keeping(x.size), shape)

    def transpose(self, x: Tensor, perm: Ints) -> Tensor:
        axes = [positive_axis(axis, x.rank) for axis in perm]
        fits = sorted(axes) == list(range(x.rank))
        require(fits, f"{list(perm)} is no permutation of {x.rank} axes")
        return self.view(x, Shuffle.transposing(x.shape, axes), permuted(x.shape, axes))

    def move_axis(self, x: Tensor, old: int, new: int) -> Tensor:
        perm = list(range(x.rank))
        perm.insert(positive_axis(new, x.rank), perm.pop(positive_axis(old, x.rank)))
        return self.transpose(x, perm)

    def squeeze(self, x: Tensor, axes: Ints) -> Tensor:
        dropped = {positive_axis(axis, x.rank) for axis in axes}
        fits = all(x.shape[axis] == 1 for axis in dropped)
        require(fits, f"axes {list(axes)} of {list(x.shape)} do not all have extent 1")
        return self.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in dropped])

    def unsqueeze(self, x: Tensor, axes: Ints) -> Tensor:
        shape = list(x.shape)
        for axis in sorted(positive_axis(axis, x.rank + len(axes)) for axis in axes):
            shape.insert(axis, 1)
        return self.reshape(x, shape)

    def slice(self, x: Tensor, slices: Mapping[int, "slice"]) -> Tensor:
        """Python slices, by axis."""
        ranges = [range(extent) for extent in x.shape]
        for axis, chosen in slices.items():
            require(chosen.step != 0, "a slice has step 0")
            ranges[positive_axis(axis, x.rank)] = range(x.shape[axis])[chosen]
        for axis, indices in enumerate(ranges):
            if len(indices) <= 1:
                ranges[axis] = range(indices[0], indices[0] + 1) if indices else range(0)
            elif indices.step < 0:
                check_size([len(indices)], MAX_INDICES)
                x, ranges[axis] = self.take(x, indices, axis), range(len(indices))
        if tuple(map(len, ranges)) == x.shape:
            return x
        return self.op("slice", x, ranges=tuple(ranges))

    def split(self, x: Tensor, sizes: Ints, axis: int) -> list[Tensor]:
        extent = x.shape[positive_axis(axis, x.rank)]
        fits = sum(sizes) == extent and min(sizes) >= 0
        require(fits, f"an axis of {extent} cannot be split into {list(sizes)}")
        bounds = pairwise(accumulate(sizes, initial=0))
        return [self.slice(x, {axis: slice(start, stop)}) for start, stop in bounds]

    def take(self, x: Tensor, indices: Tensor | ArrayLike, axis: int) -> Tensor:
        """numpy's take. Indices that are only known at run time must not be negative."""
        axis = positive_axis(axis, x.rank)
        if isinstance(indices, Tensor) and not indices.is_constant:
            return self.op("gather", x, indices, axis=axis)
        array = np.asarray(indices.value if isinstance(indices, Tensor) else indices)
        check_size(array.shape, MAX_INDICES)
        array = array.astype(np.int64)
        extent = x.shape[axis]
        inside = ((-extent <= array) & (array < extent)).all()
        require(inside, f"an index is outside an axis of {extent} elements")
        flat = np.where(array < 0, array + extent, array).ravel()
        steps = np.unique(np.diff(flat)) if flat.size > 1 else np.ones(flat.size, int)
        if len(steps) == 1 and steps[0] > 0:
            taken = self.slice(x, {axis: slice(int(flat[0]), int(flat[-1]) + 1, int(steps[0]))})
        else:
            taken = self.op("take", x, indices=tuple(flat.tolist()), axis=axis)
        return self.reshape(taken, (*x.shape[:axis], *array.shape, *x.shape[axis + 1 :]))

    def concat(self, parts: Sequence[Operand], axis: int) -> Tensor:
        tensors = [self.constant(part) for part in parts]
        require(tensors, "there is nothing to join")
        tensors = [tensor for tensor in tensors if tensor.size] or tensors
        kinds = {(tensor.rank, tensor.dtype) for tensor in tensors}
        require(len(kinds) == 1, "the parts to join differ in rank or type")
        axis = positive_axis(axis, tensors[0].rank)
        return tensors[0] if len(tensors) == 1 else self.op("concat", *tensors, axis=axis)

    def pad(
        self,
        x: Tensor,
        pads: Sequence[tuple[int, int]],
        value: float = 0,
        mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    ) -> Tensor:
        """(before, after) for every axis; a negative pad crops."""
        require(len(pads) == x.rank, f"{len(pads)} pairs of pads do not fit rank {x.rank}")
        sides = list(zip(x.shape, pads, strict=True))
        require(all(n + sum(pad) >= 0 for n, pad in sides), f"{pads} crop more than there is")
        crops = {
            axis: slice(max(0, -before), max(0, n + min(0, after)))
            for axis, (n, (before, after)) in enumerate(sides)
        }
        # A crop that passes the whole axis goes on into the other side's padding.
        added = tuple(
            (max(0, int(p + min(0, n + q))), max(0, int(q + min(0, n + p)))) for n, (p, q) in sides
        )
        x = self.slice(x, crops)
        if not any(map(any, added)):
            return x
        if mode == "constant":
            return self.op("pad", x, pads=added, value=value)
        if mode == "reflect" and all(max(p) < n for p, n in zip(added, x.shape, strict=True)):
            return self.op("reflect", x, pads=added)
        for axis, pad in enumerate(added):
            check_size([x.shape[axis] + sum(pad)], MAX_INDICES)
            x = self.take(x, np.pad(np.arange(x.shape[axis]), pad, mode), axis)
        return x

    def tile(self, x: Tensor, repeats: Ints) -> Tensor:
        fits = len(repeats) == x.rank and min(repeats, default=0) >= 0
        require(fits, f"repeats {list(repeats)} do not fit rank {x.rank}")
        if all(count == 1 for count in repeats):
            return x
        return self.op("tile", x, repeats=tuple(map(int, repeats)))

    def expand(self, x: Tensor, shape: Ints) -> Tensor:
        """Broadcast x against a shape."""
        x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        pairs = list(zip(x.shape, (1,) * (x.rank - len(shape)) + tuple(shape), strict=True))
        fits = all(old == new or 1 in (old, new) for old, new in pairs)
        require(fits, f"shapes {list(x.shape)} and {list(shape)} do not broadcast")
        return self.tile(x, [new if old == 1 else 1 for old, new in pairs])

    def roll(self, x: Tensor, shifts: Mapping[int, int]) -> Tensor:
        """Shifts by axis; a positive one moves elements to higher indices."""
        totals = [0] * x.rank
        for axis, shift in shifts.items():
            totals[positive_axis(axis, x.rank)] += int(shift)
        wrapped = tuple(shift % max(1, n) for shift, n in zip(totals, x.shape, strict=True))
        return self.op("roll", x, shifts=wrapped) if any(wrapped) else x
