"""Ops that rearrange elements by their position alone."""

from typing import Literal

from npubridge.converters.common import shapes
from npubridge.converters.common.indexing import slice_between
from npubridge.converters.common.lengths import known_element
from npubridge.converters.common.operands import IntList, ints, number, one_of
from npubridge.converters.common.run_time_places import OpenSlice, spliced
from npubridge.converters.onnx.operands import onnx_op, paired
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import Ints, positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

# To ONNX Runtime these mean "as far as it goes", in either direction.
_OPEN_ENDS = (2**31 - 1, 2**63 - 1)


@onnx_op("Identity")
def identity(b: Builder, x: Tensor) -> Tensor:
    return x


@onnx_op("Dropout")
def dropout(
    b: Builder,
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int = 0,
    node: Node,
) -> list[Tensor]:
    if training_mode and number(training_mode) and (ratio is None or number(ratio)):
        raise ConversionError("it drops values at random. Export the model for inference.")
    if not any(node.outputs[1:]):
        return [x]
    return [x, b.expand(b.constant(True, "bool" if node.opset >= 10 else x.dtype), x.shape)]


@onnx_op("Reshape")
def reshape(b: Builder, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return b.reshape(x, ints(shape)) if allowzero else shapes.reshape(b, x, ints(shape))


@onnx_op("Flatten")
def flatten(b: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    return shapes.as_matrix(b, x, axis)


@onnx_op("Squeeze")
def squeeze(b: Builder, x: Tensor, axes: IntList | None = None) -> Tensor:
    return b.squeeze(x, ints(axes) or [axis for axis, n in enumerate(x.shape) if n == 1])


@onnx_op("Unsqueeze")
def unsqueeze(b: Builder, x: Tensor, axes: IntList) -> Tensor:
    return b.unsqueeze(x, ints(axes))


@onnx_op("Transpose")
def transpose(b: Builder, x: Tensor, *, perm: Ints = ()) -> Tensor:
    return b.transpose(x, perm or range(x.rank)[::-1])


@onnx_op("DepthToSpace", "SpaceToDepth")
def blocks(b: Builder, x: Tensor, *, blocksize: int, mode: str = "DCR", node: Node) -> Tensor:
    one_of("mode", mode, ("DCR", "CRD"))
    move = shapes.depth_to_space if node.op_type == "DepthToSpace" else shapes.space_to_depth
    return move(b, x, blocksize, blocks_first=mode == "DCR")


@onnx_op("Concat")
def concat(b: Builder, *parts: Tensor, axis: int) -> Tensor:
    return spliced(b, parts, axis) or b.concat(parts, axis)


@onnx_op("Split")
def split(
    b: Builder,
    x: Tensor,
    split: IntList | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    node: Node,
) -> list[Tensor]:
    count, extent = len(node.outputs), x.shape[positive_axis(axis, x.rank)]
    most = -(-extent // count)
    sizes = ints(split) or [max(0, min(most, extent - part * most)) for part in range(count)]
    fits = len(sizes) == count and num_outputs in (None, count)
    require(fits, f"the number of parts is not that of its {count} outputs")
    return b.split(x, sizes, axis)


@onnx_op("Slice")
def slice_(
    b: Builder,
    x: Tensor,
    starts: IntList,
    ends: IntList,
    axes: IntList | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    starts, ends = (b.reshape(b.constant(bounds, "int64"), [-1]) for bounds in (starts, ends))
    chosen = [positive_axis(axis, x.rank) for axis in ints(axes) or range(starts.size)]
    require(len(set(chosen)) == len(chosen), f"the axes {chosen} repeat")
    require(starts.size == ends.size == len(chosen), "its bounds differ in length")
    slices = {}
    for entry, (axis, step) in enumerate(
        zip(chosen, ints(steps) or [1] * len(chosen), strict=True)
    ):
        start, end = known_element(starts, entry), known_element(ends, entry)
        if (start is None) != (end is None) and (len(chosen), step) == (1, 1):
            return OpenSlice(
                x, b.concat([b.cast(t, "int64") for t in (starts, ends)], 0), axis, b.sources
            )
        if start is None or end is None:
            x = slice_between(b, x, b.take(starts, entry, 0), b.take(ends, entry, 0), axis, step)
        else:
            # Going backwards, ONNX moves a start before the first element onto it; Python does not.
            slices[axis] = slice(
                max(start, -x.shape[axis]), None if end in _OPEN_ENDS else end, step
            )
    return b.slice(x, slices)


@onnx_op("Pad")
def pad(
    b: Builder,
    x: Tensor,
    pads: IntList,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    one_of("mode", mode, ("constant", "reflect", "edge", "wrap"))
    chosen = [positive_axis(axis, x.rank) for axis in ints(axes) or range(x.rank)]
    pairs = paired(ints(pads))
    require(len(pairs) == len(chosen), f"{len(pairs)} pairs of pads do not fit {len(chosen)} axes")
    by_axis = dict(zip(chosen, pairs, strict=True))
    omitted = value is None or mode != "constant" or (isinstance(value, Tensor) and not value.size)
    fill = 0 if value is None or omitted else number(value)
    return b.pad(x, [by_axis.get(axis, (0, 0)) for axis in range(x.rank)], fill, mode)


@onnx_op("CenterCropPad")
def center_crop_pad(b: Builder, x: Tensor, shape: Tensor, *, axes: Ints = ()) -> Tensor:
    pads = [(0, 0)] * x.rank
    for axis, extent in zip(axes or range(x.rank), ints(shape), strict=True):
        change = extent - x.shape[axis]
        pads[axis] = (int(change / 2), change - int(change / 2))
    return b.pad(x, pads)


@onnx_op("Tile")
def tile(b: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    return b.tile(x, ints(repeats))


@onnx_op("Expand")
def expand(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    return b.expand(x, ints(shape))
