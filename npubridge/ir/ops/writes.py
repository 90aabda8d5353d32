"""Writing rows of a cache at run-time positions, and the two kernels that this is lowered to."""

import numpy as np

from npubridge.ir.ops.elementwise import broadcast_shape
from npubridge.ir.ops.spec import (
    Builtin,
    Layout,
    OpSpec,
    Scales,
    define,
    require,
    version,
    with_axis,
)
from npubridge.ir.tensor import Array, Shape


def _fitted(old: Shape, new: Shape, places: Shape, axis: int) -> Shape:
    lines = [with_axis((1,) * len(old), axis, count) for count in (1, new[axis])]
    fits = with_axis(new, axis, old[axis]) == old and places in lines
    require(fits, f"rows {list(new)} cannot be written to {list(old)} along axis {axis}")
    return old


def _write(old: Array, new: Array, places: Array, axis: int) -> Array:
    rows = places.ravel() if places.size > 1 else np.arange(new.shape[axis]) + places.item()
    result = old.copy()
    np.moveaxis(result, axis, 0)[rows] = np.moveaxis(new, axis, 0)
    return result


def _update_slice(old: Array, new: Array, starts: Array) -> Array:
    result = old.copy()
    firsts = np.clip(starts, 0, np.subtract(old.shape, new.shape))
    result[tuple(map(slice, firsts, firsts + new.shape))] = new
    return result


# The operands are the cache, the new rows, and their int32 places, which all lie in the cache. One
# place for several rows is the start of a run. Of several rows for one place, the last wins.
define(OpSpec("write", _fitted, _write, Layout.ANY, scales=Scales.SAME))
# Its kernel copies nothing but the new rows, if the caller gives it one buffer for both caches.
define(
    OpSpec(
        "update_slice",
        lambda old, new, starts: old,
        _update_slice,
        Layout.FIXED,
        lambda op: Builtin("DYNAMIC_UPDATE_SLICE", op.inputs, version(op)),
        {"int8": 1, "int16": 4},
        Scales.SAME,
    )
)
# The new value where the third operand is true, and the old one elsewhere. `zeroed` says that the
# new one is zero elsewhere. Finishing makes it arithmetic, once its scale is known.
define(
    OpSpec(
        "blend",
        broadcast_shape,
        lambda old, new, hit, **_: np.where(hit, new, old),
        Layout.ELEMENTWISE,
        lambda op: Builtin("SELECT_V2", op.inputs[::-1]),
        {"uint8": 1, "int8": 1, "int16": 1},
        Scales.SAME,
    )
)
