"""RoiAlign: boxes of a feature map, each resampled to a fixed number of bins."""

from functools import reduce
from itertools import product

import numpy as np

from npubridge.converters.common.operands import positions
from npubridge.converters.common.sampling import Tap, index_within
from npubridge.errors import ConversionError
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

# A bin's points lie more than half a pixel apart, so at most four touch one pixel. The search for
# them starts up to one early.
_POINTS_NEAR_PIXEL = 5


def roi_align(
    b: Builder,
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    size: tuple[int, int],
    *,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = False,
    largest: bool = False,
) -> Tensor:
    """Boxes [R, 4] are x1, y1, x2, y2, in the images [R] of x. Gives [R, C, *size].

    A bin is the mean of `sampling_ratio` points along each axis, or with 0 of one for each pixel.
    With `largest` it is ONNX's maximum, which is over the weighted corners of those points.
    """
    count = boxes.shape[0]
    fits = x.rank == 4 and boxes.shape == (count, 4) and images.size == count and min(size) > 0
    require(fits, f"the boxes {list(boxes.shape)} do not fit {list(x.shape)}")
    images = index_within(b, b.reshape(images, [count]), 0, x.shape[0] - 1)
    boxes = b.mul(boxes, spatial_scale)
    starts, steps = [], []
    for column, bins in zip((1, 0), size, strict=True):
        low, high = (b.take(boxes, [column + side], 1) for side in (0, 2))
        length = b.sub(high, low)
        starts.append(b.sub(low, 0.5 * aligned))
        steps.append(b.div(length if aligned else b.maximum(length, 1), bins))
    axes = list(zip(starts, steps, size, x.shape[2:], strict=True))
    if sampling_ratio > 0:
        rows, columns = (_taps(b, *axis, sampling_ratio) for axis in axes)
        points = _at_points(b, x, images, rows, columns, largest)
        return b.pool(
            "max" if largest else "average",
            points,
            (sampling_ratio,) * 2,
            strides=(sampling_ratio,) * 2,
        )
    if largest:
        raise ConversionError(
            "its maximum is over a number of points that depends on each box. "
            "Export it with a sampling_ratio above 0."
        )
    down, across = (_shares(b, *axis) for axis in axes)
    batch, channels, height, width = x.shape
    # Each box's weights are spread over the rows of all images, so no image is copied.
    own = b.binary("equal", b.reshape(images, (count, 1, 1, 1)), positions(b, batch, 2, 4))
    down = b.mul(b.unsqueeze(down, [2]), b.cast(own, "float32")) if batch > 1 else down
    pixels = b.reshape(b.move_axis(x, 1, -1), (batch * height, -1))
    bands = b.matmul(b.reshape(down, (count * size[0], -1)), pixels)
    bands = b.reshape(bands, (count, size[0], width, channels))
    return b.move_axis(b.matmul(b.unsqueeze(across, [1]), bands), -1, 1)


def _taps(b: Builder, start: Tensor, step: Tensor, bins: int, extent: int, ratio: int) -> list[Tap]:
    """The two pixels that each of the [R, bins * ratio] points along one axis reads."""
    at = b.add(start, b.mul(step, (np.arange(bins * ratio) + 0.5) / ratio))
    inside = _is_near_image(b, at, extent)
    at = b.clip(at, 0, extent - 1)
    whole = b.unary("floor", at)
    index, past = index_within(b, whole, 0, extent - 1), b.mul(b.sub(at, whole), inside)
    return [(index, b.sub(inside, past)), (b.minimum(b.add(index, 1), extent - 1), past)]


def _at_points(
    b: Builder, x: Tensor, images: Tensor, rows: list[Tap], columns: list[Tap], largest: bool
) -> Tensor:
    _, channels, height, width = x.shape
    pixels = b.reshape(b.move_axis(x, 1, -1), (-1, channels))
    first_rows = b.mul(b.unsqueeze(images, [1]), height)
    terms = []
    for (row, down), (column, across) in product(rows, columns):
        offsets = b.unsqueeze(b.mul(b.add(row, first_rows), width), [2])
        read = b.take(pixels, b.add(offsets, b.unsqueeze(column, [1])), 0)
        terms.append(b.mul(read, b.mul(b.unsqueeze(down, [2, 3]), b.unsqueeze(across, [1, 3]))))
    return b.move_axis(reduce(b.maximum if largest else b.add, terms), -1, 1)


def _shares(b: Builder, start: Tensor, step: Tensor, bins: int, extent: int) -> Tensor:
    """[R, bins, extent]: each pixel's weight in each bin, with one point for each pixel."""
    start, step = b.unsqueeze(start, [2, 3]), b.unsqueeze(step, [2, 3])
    points = b.unary("ceil", step)
    divisor = b.maximum(points, 1)
    spacing = b.div(step, divisor)
    first = b.add(b.add(start, b.mul(step, np.arange(bins)[:, None, None])), b.mul(spacing, 0.5))
    pixels = np.arange(extent)[:, None]
    earliest = b.binary("floor_div", b.sub(pixels - 1, first), b.maximum(spacing, 0.5))
    earliest = b.where(b.binary("greater", points, 1), b.maximum(earliest, 0), 0)
    numbers = b.add(earliest, np.arange(_POINTS_NEAR_PIXEL))
    at = b.add(first, b.mul(numbers, spacing))
    counted = b.cast(b.binary("less", numbers, points), "float32")
    nearness = b.relu(b.sub(1, b.unary("abs", b.sub(b.clip(at, 0, extent - 1), pixels))))
    weights = b.mul(b.mul(nearness, counted), _is_near_image(b, at, extent))
    return b.squeeze(b.div(b.reduce("sum", weights, [3]), divisor), [3])


def _is_near_image(b: Builder, at: Tensor, extent: int) -> Tensor:
    """1 up to a pixel outside the image, where a point reads the edge, and 0 further out."""
    sides = b.binary("greater_equal", at, -1), b.binary("less_equal", at, extent)
    return b.cast(b.binary("logical_and", *sides), "float32")
