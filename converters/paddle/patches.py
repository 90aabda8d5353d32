"""Images as columns of patches, and back."""

import numpy as np

from npubridge.converters.common.shapes import stack
from npubridge.converters.paddle.operands import paddle_op
from npubridge.errors import ConversionError
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


@paddle_op("unfold")
def unfold(
    b: Builder, x: Tensor, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints
) -> Tensor:
    """[N, C, H, W] as [N, C * taps, patches]. The pads come in another order than usual."""
    top, left, bottom, right = paddings
    x = b.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)])
    room = np.subtract(x.shape[2:], (np.array(kernel_sizes) - 1) * dilations)
    fits = min(*room, *kernel_sizes, *strides, *dilations) > 0
    require(fits, f"patches of {list(kernel_sizes)} do not fit {list(x.shape)}")

    def under(tap: Ints) -> dict[int, slice]:
        starts = np.multiply(tap, dilations)
        return {2 + i: slice(int(starts[i]), int(starts[i] + room[i]), strides[i]) for i in (0, 1)}

    taps = [b.slice(x, under(tap)) for tap in np.ndindex(*kernel_sizes)]
    return b.reshape(stack(b, taps, axis=2), (x.shape[0], x.shape[1] * len(taps), -1))


@paddle_op("fold")
def fold(
    b: Builder,
    x: Tensor,
    *,
    output_sizes: Ints,
    kernel_sizes: Ints,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
) -> Tensor:
    counts, rest = np.divmod(output_sizes, kernel_sizes)
    if strides != kernel_sizes or any(paddings) or set(dilations) != {1} or rest.any():
        raise ConversionError(
            "its patches do not tile the image exactly. Express it as a transposed convolution."
        )
    require(x.shape[2:] == (counts.prod(),), f"{list(x.shape)} does not fill {list(output_sizes)}")
    patches = b.reshape(x, (x.shape[0], -1, *kernel_sizes, *counts.tolist()))
    return b.reshape(b.transpose(patches, (0, 1, 4, 2, 5, 3)), (x.shape[0], -1, *output_sizes))
