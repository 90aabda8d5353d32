"""Forms with a batch of 1, for targets that take no other. A video's frames are a batch too."""

import math

from npubridge.ir.builder import Builder
from npubridge.ir.ops.spatial import NO_PADS
from npubridge.ir.ops.spec import with_axis
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Tensor
from npubridge.lowering.arrangements import in_three_axes


def has_batch(x: Tensor) -> bool:
    return math.prod(x.shape[:-3]) > 1


@rule("view")
def transpose_without_batch(b: Builder, view: Tensor) -> Tensor | None:
    """A transpose of a batch becomes transposes of three axes."""
    is_batched = has_batch(view) or has_batch(view.inputs[0])
    return in_three_axes(b, view) if is_batched and view.attrs["shuffle"].moves else None


@rule("conv", "max_pool", "average_pool")
def stack_images(b: Builder, op: Tensor) -> Tensor | None:
    """A batch becomes one tall image, and the rows that read from two images are dropped."""
    x, (rows, columns) = op.inputs[0], op.attrs["pads"]
    if x.shape[0] == 1 or (op.op != "conv" and op.attrs["pads"] != NO_PADS):
        return None
    # Each image must start on a whole stride.
    stride = op.attrs["strides"][0]
    spare = -(x.shape[1] + sum(rows)) % stride
    x = _padded(b, _padded(b, x, 2, *columns), 1, rows[0], rows[1] + spare)
    batch, height, width, depth = x.shape
    tall = b.like(op, b.reshape(x, (1, -1, width, depth)), pads=NO_PADS)
    tall = _padded(b, tall, 1, 0, batch * height // stride - tall.shape[1])
    images = b.reshape(tall, (batch, -1, *op.shape[2:]))
    return _padded(b, images, 1, 0, op.shape[1] - images.shape[1])


@rule("pad", "slice")
def one_axis_at_a_time(b: Builder, op: Tensor) -> Tensor | None:
    """A pad or slice of a batch works on each axis in turn, with the others merged."""
    x = op.inputs[0]
    if op.rank != 4 or x.shape[0] == 1 or op.attrs.get("value"):
        return None
    pads = op.attrs.get("pads")
    if pads is None:
        if any(each.step > 1 for each in op.attrs["ranges"]):
            return None
        pads = [(-r.start, r.stop - n) for r, n in zip(op.attrs["ranges"], x.shape, strict=True)]
    for axis, pad in enumerate(pads):
        x = _padded(b, x, axis, *pad)
    return x


def _padded(b: Builder, x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """Of [N, H, W, C], with a batch of 1 and the same channels. A negative pad crops."""
    if axis == 3:
        flat = b.pad(b.reshape(x, (1, -1, *x.shape[2:])), [*[(0, 0)] * 3, (before, after)])
    else:
        inner = math.prod(x.shape[axis + 1 : 3])
        rows = b.reshape(x, (1, -1, x.shape[axis] * inner, x.shape[3]))
        flat = b.pad(rows, [(0, 0), (0, 0), (before * inner, after * inner), (0, 0)])
    return b.reshape(flat, with_axis(x.shape, axis, -1))
