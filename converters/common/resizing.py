"""Resizes as sparse [new, old] weight matrices, one for each axis, for `resample`."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from npubridge import limits
from npubridge.ir.arranger import MAX_INDICES
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.resampling import Taps
from npubridge.ir.tensor import Array

Alignment = Literal["half_pixel", "asymmetric", "align_corners"]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


def output_positions(old: int, new: int) -> Array:
    """0 to new - 1 in float32, in which runtimes compute coordinates and so break their ties."""
    require(min(old, new) > 0, f"an axis of {old} cannot be resized to {new}")
    check_size([new], MAX_INDICES // 2)
    return np.arange(new, dtype=np.float32)


def source_coordinates(
    alignment: Alignment, old: int, new: int, scale: float | None = None
) -> Array:
    """Where in the input each output element lies. `scale` is new / old unless given."""
    positions = output_positions(old, new)
    if alignment == "align_corners":
        return np.asarray(positions * (old - 1) / max(1, new - 1))
    ratio = np.float32(new / old if scale is None else scale)
    return (positions + 0.5) / ratio - 0.5 if alignment == "half_pixel" else positions / ratio


def nearest_weights(coordinates: Array, old: int, rounding: Rounding = "floor") -> Taps:
    require(rounding in _ROUNDINGS, f"the rounding {rounding!r} is not one of {list(_ROUNDINGS)}")
    chosen = np.clip(_ROUNDINGS[rounding](coordinates.astype(np.float64)), 0, old - 1)
    return Taps(chosen.astype(int)[:, None], np.ones((len(chosen), 1)), old)


def linear_weights(
    coordinates: Array, old: int, *, stretch: float = 1.0, exclude_outside: bool = False
) -> Taps:
    """A `stretch` above 1 widens the filter, against aliasing.

    Taps past an edge read the edge element, unless `exclude_outside` drops them.
    """
    return _filtered(coordinates, old, lambda d: 1 - d, 1, stretch, exclude_outside)


def cubic_weights(
    coordinates: Array,
    old: int,
    a: float = -0.75,
    *,
    stretch: float = 1.0,
    exclude_outside: bool = False,
) -> Taps:
    """Keys' cubic convolution, whose slope at distance 1 is `a`. Otherwise as the linear form."""

    def keys(d: Array) -> Array:
        return np.where(d < 1, np.polyval([a + 2, -a - 3, 0, 1], d), a * (d - 1) * (d - 2) ** 2)

    return _filtered(coordinates, old, keys, 2, stretch, exclude_outside)


def _filtered(
    coordinates: Array,
    old: int,
    kernel: Callable[[Array], Array],
    radius: int,
    stretch: float,
    exclude_outside: bool,
) -> Taps:
    reach = math.ceil(radius * stretch)
    check_size((len(coordinates), 2 * reach), limits.MAX_FOLDED_ELEMENTS // 16)
    centres = coordinates.astype(np.float64)[:, None]
    taps = np.floor(centres) + np.arange(1 - reach, reach + 1)
    distances = np.abs(taps - centres) / stretch
    shares = np.where(distances < radius, kernel(distances), 0)
    if exclude_outside:
        shares *= (taps >= 0) & (taps < old)
    totals = shares.sum(axis=1, keepdims=True)
    return Taps(np.clip(taps, 0, old - 1).astype(int), shares / np.where(totals, totals, 1), old)
