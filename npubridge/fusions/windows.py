"""Shifted windows, as Swin uses them."""

import math

import numpy as np

from npubridge.fusions.selections import selection
from npubridge.ir.builder import Builder
from npubridge.ir.matching import private
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Tensor


@rule("concat", "take", "roll")
def roll(b: Builder, op: Tensor) -> Tensor | None:
    """A roll written as two slices and a concat, or as a gather, becomes one op; rolls merge."""
    if op.op == "roll":
        inner = op.inputs[0]
        if not private(inner, "roll"):
            return None
        shifts = np.add(op.attrs["shifts"], inner.attrs["shifts"])
        return b.roll(inner.inputs[0], dict(enumerate(shifts)))
    parts = op.inputs if op.op == "concat" else (op,)
    found = [selection(part) for part in parts]
    if len(parts) > 2 or not all(found) or len({part.inputs[0] for part in parts}) != 1:
        return None
    x, axis = parts[0].inputs[0], op.attrs["axis"]
    if x.shape != op.shape or any(each and each[0] != axis for each in found):
        return None
    if op.op == "take" and axis == op.rank - 1:
        return None  # a channel order, which weights may absorb
    indices = np.concatenate([each[1] for each in found if each])
    shift = -int(indices[0])
    rolls = np.array_equal(indices, np.roll(np.arange(len(indices)), shift))
    return b.roll(x, {axis: shift}) if rolls else None


def _recognised(b: Builder, view: Tensor, reverse: bool) -> Tensor | None:
    """Mark a view between an image and its windows. It lowers to one transpose of rank 4."""
    x, shuffle = view.inputs[0], view.attrs["shuffle"]
    image, windows = (view.shape, x.shape) if reverse else (x.shape, view.shape)
    factors, perm = (shuffle if reverse else shuffle.inverted()).as_transpose()
    if perm == (1, 0, 2):  # one row of windows
        factors, perm = (1, *factors), (0, 2, 1, 3)
    if "window" in view.attrs or perm != (0, 2, 1, 3) or min(len(image), len(windows)) < 3:
        return None
    bands, across, height, row = factors
    width, rest = divmod(row, image[-1])
    tokens = height * width
    if rest or width < 2 or windows[-1] != image[-1] or bands % image[0]:
        return None
    if tokens not in (windows[-2], math.prod(windows[-3:-1])):
        return None
    down = bands // image[0]
    if len(image) == 4 and image[1:3] != (down * height, across * width):
        return None
    rolls = [op for op in (view.readers if reverse else [x]) if op.op == "roll" and op.rank == 4]
    shifts = rolls[0].attrs["shifts"][1:3] if rolls else (0, 0)
    if not reverse:
        shifts = tuple(-s % n for s, n in zip(shifts, (down * height, across * width), strict=True))
    b.note(
        f"{down * across} windows of {height}x{width}, shift {shifts[0]}x{shifts[1]}, "
        f"resolution {down * height}x{across * width}"
    )
    return b.like(view, x, window=(height, width))


@rule("view", recognises_only=True)
def reverse_roll(b: Builder, view: Tensor) -> Tensor | None:
    """Windows that return to their image, and the roll after that, need one 4-D transpose."""
    return _recognised(b, view, reverse=True)


@rule("view", recognises_only=True)
def window_partition(b: Builder, view: Tensor) -> Tensor | None:
    """An image that is rolled and cut into windows needs one 4-D transpose."""
    return _recognised(b, view, reverse=False)
