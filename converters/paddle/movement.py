"""Ops that rearrange, join, split or pad elements."""

from typing import Literal

from npubridge.converters.common import shapes
from npubridge.converters.common.operands import number, one_of
from npubridge.converters.paddle.operands import (
    IntList,
    Number,
    channel_axis,
    channels_first,
    integer,
    ints,
    paddle_op,
    paired,
    require_inference,
)
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder, PadList
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

_PAD_MODES: dict[str, Literal["constant", "reflect", "edge", "wrap"]] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "edge": "edge",
    "circular": "wrap",
}


@paddle_op("assign", "assign_out", "share_data")
def assign(b: Builder, x: Tensor, overwritten: Tensor | None = None) -> Tensor:
    return x


@paddle_op("dropout")
def dropout(
    b: Builder,
    x: Tensor,
    seed: Tensor | None = None,
    p: Number = 0.5,
    *,
    mode: str = "downgrade_in_infer",
    is_test: bool = True,
) -> Tensor:
    one_of("mode", mode, ("upscale_in_train", "downgrade_in_infer"))
    require_inference(is_test or number(p) == 0)
    return x if mode == "upscale_in_train" else b.mul(x, 1 - number(p))


@paddle_op("reshape")
def reshape(b: Builder, x: Tensor, shape: IntList = ()) -> Tensor:
    return shapes.reshape(b, x, ints(shape))


@paddle_op("flatten")
def flatten(b: Builder, x: Tensor, *, start_axis: int = 1, stop_axis: int = 1) -> Tensor:
    return shapes.flatten(b, x, start_axis, stop_axis)


@paddle_op("flatten2")
def as_matrix(b: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    return shapes.as_matrix(b, x, axis)


@paddle_op("squeeze")
def squeeze(b: Builder, x: Tensor, axis: IntList = ()) -> Tensor:
    """An axis whose extent is not 1 stays."""
    named = ints(axis) if x.rank else []
    return b.squeeze(x, [index for index in named or range(x.rank) if x.shape[index] == 1])


@paddle_op("unsqueeze")
def unsqueeze(b: Builder, x: Tensor, axis: IntList = ()) -> Tensor:
    """Each axis counts in the result of inserting those before it."""
    for index in ints(axis):
        x = b.unsqueeze(x, [index])
    return x


@paddle_op("transpose")
def transpose(b: Builder, x: Tensor, *, perm: Ints = ()) -> Tensor:
    return b.transpose(x, perm)


@paddle_op("concat")
def concat(b: Builder, parts: list[Tensor], axis: IntList = 0) -> Tensor:
    # Old models join the single numbers of a shape, which had rank 1 when they were exported.
    return b.concat([part if part.rank else b.reshape(part, [1]) for part in parts], integer(axis))


paddle_op("stack")(shapes.stack)


@paddle_op("split")
def split(
    b: Builder, x: Tensor, sections: IntList = (), axis: IntList = 0, *, num: int = 0, node: Node
) -> list[Tensor]:
    along, sizes = integer(axis), ints(sections)
    extent = x.shape[along]
    require((num or len(sizes)) == len(node.outputs), "it has not one result for each section")
    if num:
        sizes = [extent // num] * num
    elif sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = extent - sum(sizes) - 1
    return b.split(x, sizes, along)


@paddle_op("split_with_num")
def split_evenly(b: Builder, x: Tensor, axis: IntList, *, num: int, node: Node) -> list[Tensor]:
    return split(b, x, (), axis, num=num, node=node)


@paddle_op("unstack", "unbind")
def unstack(b: Builder, x: Tensor, *, axis: int = 0, num: int = 0, node: Node) -> list[Tensor]:
    parts = split(b, x, (), axis, num=num or x.shape[axis], node=node)
    return [b.squeeze(part, [axis]) for part in parts]


@paddle_op("tile")
def tile(b: Builder, x: Tensor, repeat_times: IntList = ()) -> Tensor:
    repeats = ints(repeat_times)
    x = b.reshape(x, (1,) * (len(repeats) - x.rank) + x.shape)
    return b.tile(x, [1] * (x.rank - len(repeats)) + repeats)


@paddle_op("expand")
def expand(b: Builder, x: Tensor, shape: IntList = ()) -> Tensor:
    """-1 keeps an axis as it is."""
    return b.expand(x, [1 if extent == -1 else extent for extent in ints(shape)])


@paddle_op("expand_as")
def expand_as(b: Builder, x: Tensor, y: Tensor | None = None, *, target_shape: Ints = ()) -> Tensor:
    return expand(b, x, target_shape if y is None else y.shape)


@paddle_op("meshgrid")
def meshgrid(b: Builder, vectors: list[Tensor]) -> list[Tensor]:
    shape = [vector.size for vector in vectors]
    return [
        b.expand(b.reshape(vector, [-1] + [1] * (len(shape) - 1 - axis)), shape)
        for axis, vector in enumerate(vectors)
    ]


@paddle_op("roll")
def roll(b: Builder, x: Tensor, shifts: IntList = (), *, axis: Ints = ()) -> Tensor:
    """Without axes, the flattened tensor rolls."""
    if not axis:
        return b.reshape(b.roll(b.reshape(x, [-1]), {0: integer(shifts)}), x.shape)
    totals = dict.fromkeys(axis, 0)
    for index, shift in zip(axis, ints(shifts), strict=True):
        totals[index] += shift
    return b.roll(x, totals)


@paddle_op("reverse_roll")
def reverse_roll(
    b: Builder,
    x: Tensor,
    *,
    window_number: int,
    window_size: int,
    window_len: int,
    shift_size: int,
    input_resolution: int,
) -> Tensor:
    """Swin's windows [N * window_number, window_len, C] as the rolled image [N, H * W, C]."""
    require(window_size > 0, f"a window cannot have the size {window_size}")
    across = input_resolution // window_size
    fits = (
        (across * window_size, across**2, window_size**2)
        == (input_resolution, window_number, window_len)
    ) and x.shape[1:-1] in ((window_len,), (window_size, window_size))
    require(
        fits and window_number and x.shape[0] % window_number == 0,
        f"{list(x.shape)} is not {window_number} windows of {window_len} positions that tile an "
        f"image of {input_resolution} by {input_resolution} in squares of {window_size}",
    )
    channels = x.shape[-1]
    windows = b.reshape(x, (-1, across, across, window_size, window_size, channels))
    rows = b.transpose(windows, (0, 1, 3, 2, 4, 5))
    image = b.reshape(rows, (-1, input_resolution, input_resolution, channels))
    rolled = b.roll(image, {1: shift_size, 2: shift_size})
    return b.reshape(rolled, (-1, input_resolution**2, channels))


@paddle_op("channel_shuffle")
def channel_shuffle(b: Builder, x: Tensor, *, groups: int, data_format: str = "NCHW") -> Tensor:
    axis = channel_axis(data_format) % x.rank
    grouped = b.reshape(x, (*x.shape[:axis], groups, -1, *x.shape[axis + 1 :]))
    return b.reshape(b.move_axis(grouped, axis, axis + 1), x.shape)


@paddle_op("shuffle_channel")
def shuffle_channel(b: Builder, x: Tensor, *, group: int = 1) -> Tensor:
    return channel_shuffle(b, x, groups=group)


@paddle_op("pixel_shuffle")
def pixel_shuffle(
    b: Builder, x: Tensor, *, upscale_factor: int = 1, data_format: str = "NCHW"
) -> Tensor:
    return channels_first(
        b, x, data_format, lambda x: shapes.depth_to_space(b, x, upscale_factor, blocks_first=False)
    )


@paddle_op("pixel_unshuffle")
def pixel_unshuffle(
    b: Builder, x: Tensor, *, downscale_factor: int = 1, data_format: str = "NCHW"
) -> Tensor:
    block = downscale_factor
    return channels_first(
        b, x, data_format, lambda x: shapes.space_to_depth(b, x, block, blocks_first=False)
    )


@paddle_op("pad")
def pad(b: Builder, x: Tensor, pad_value: Number = 0.0, *, paddings: Ints) -> Tensor:
    return b.pad(x, paired(paddings), number(pad_value))


def _pad_image(
    b: Builder, x: Tensor, pads: PadList, mode: str, value: float, data_format: str
) -> Tensor:
    one_of("mode", mode, list(_PAD_MODES))
    whole = [(0, 0), (0, 0), *pads] if channel_axis(data_format) == 1 else [(0, 0), *pads, (0, 0)]
    return b.pad(x, whole, value, _PAD_MODES[mode])


@paddle_op("pad2d")
def pad2d(
    b: Builder,
    x: Tensor,
    paddings: IntList,
    *,
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
) -> Tensor:
    return _pad_image(b, x, paired(ints(paddings)), mode, pad_value, data_format)


@paddle_op("pad3d")
def pad3d(
    b: Builder,
    x: Tensor,
    paddings: IntList,
    *,
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCDHW",
) -> Tensor:
    """Its paddings start with the last axis."""
    pads = paired(ints(paddings))[::-1]
    depth = 2 if channel_axis(data_format) == 1 else 1
    if x.shape[depth] > 1 or any(pads[0]):
        return _pad_image(b, x, pads, mode, pad_value, data_format)
    # Paddle pads an image as a volume of depth 1; without that axis, a convolution can absorb it.
    image = _pad_image(b, b.squeeze(x, [depth]), pads[1:], mode, pad_value, data_format)
    return b.unsqueeze(image, [depth])
