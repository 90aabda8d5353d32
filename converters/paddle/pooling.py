"""Pools."""

import numpy as np

from npubridge.converters.common import geometry
from npubridge.converters.common.operands import one_of
from npubridge.converters.paddle.operands import (
    IntList,
    channels_first,
    ints,
    paddle_op,
    window_pads,
)
from npubridge.errors import ConversionError
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder, PadList
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


# The op with an index has no `pooling_type`, and a model that reads the index is refused.
@paddle_op("pool2d", "pool3d", "max_pool2d_with_index")
def pool(
    b: Builder,
    x: Tensor,
    kernel_size: IntList = (),
    *,
    pooling_type: str = "max",
    strides: Ints = (),
    paddings: Ints = (),
    padding_algorithm: str = "EXPLICIT",
    ceil_mode: bool = False,
    exclusive: bool = True,
    adaptive: bool = False,
    global_pooling: bool = False,
    data_format: str = "NCHW",
) -> Tensor:
    one_of("pooling_type", pooling_type, ("max", "avg"))
    require(not (adaptive and global_pooling), "it is both adaptive and global")
    kind: geometry.PoolKind = "max" if pooling_type == "max" else "average"
    kernel = ints(kernel_size)

    def pooled(x: Tensor) -> Tensor:
        if adaptive or global_pooling:
            return geometry.adaptive_pool(b, kind, x, kernel if adaptive else [1] * (x.rank - 2))
        steps = strides or [1] * len(kernel)
        pads = window_pads(x, kernel, steps, paddings, padding_algorithm)
        result = geometry.pool(
            b, kind, x, kernel, strides=steps, pads=pads, ceil_mode=ceil_mode,
            count_pads=not exclusive,
        )  # fmt: skip
        axes = zip(result.shape[2:], x.shape[2:], kernel, steps, pads, strict=True)
        # Paddle keeps a last window that other frameworks drop.
        if ceil_mode and any((n - 1) * s + k < extent + sum(p) for n, extent, k, s, p in axes):
            raise ConversionError(
                "with ceil_mode, its last window lies wholly in the padding, where it has no "
                "value. Use smaller pads, or turn ceil_mode off."
            )
        if kind == "average" and not exclusive:
            return _with_paddles_divisors(b, result, x, kernel, steps, pads)
        return result

    return channels_first(b, x, data_format, pooled)


def _with_paddles_divisors(
    b: Builder, average: Tensor, x: Tensor, kernel: Ints, strides: Ints, pads: PadList
) -> Tensor:
    """Paddle counts as much padding after an axis as before it, whatever there really is."""
    for axis, (k, stride, (before, after)) in enumerate(zip(kernel, strides, pads, strict=True), 2):
        to_end = x.shape[axis] + before - stride * np.arange(average.shape[axis])
        used, wanted = np.minimum(k, to_end + after), np.minimum(k, to_end + before)
        require(wanted.min() > 0, "its last window lies wholly in the padding")
        if (used != wanted).any():
            average = b.mul(average, (used / wanted).reshape(-1, *[1] * (x.rank - 1 - axis)))
    return average
