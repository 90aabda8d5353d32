"""Convolutions, pools, resizes, and other ops that read neighbouring pixels."""

import math
from itertools import product
from typing import Any

import numpy as np
import torch

from npubridge.frontend.readers.aten.rules import OWN_DOMAIN, Call, Ints, rule

_RANKS = (1, 2, 3)
_RESIZES = {
    **{f"upsample_nearest{n}d": "nearest" for n in _RANKS},
    **{f"_upsample_nearest_exact{n}d": "nearest" for n in _RANKS},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    **{"upsample_bicubic2d": "cubic", "_upsample_bicubic2d_aa": "", "_upsample_bilinear2d_aa": ""},
}


def _each(values: int | Ints, rank: int) -> list[int]:
    """One number stands for every axis."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * rank if len(listed) == 1 else listed


def _rank(c: Call) -> int:
    """The number of spatial axes, as the op's name says."""
    return next(int(letter) for letter in c.name if letter.isdigit())


def _batched(x: Any, rank: int) -> Any:
    return x if x.ndim == rank + 2 else x.unsqueeze(0)


def _like_input(c: Call, name: str, x: Any, rank: int) -> str:
    return name if x.ndim == rank + 2 else c.reshape(name)


@rule("convolution", "_convolution")
def convolution(c: Call, x: Any, weight: Any, bias: Any, *settings: Any) -> str:
    strides, pads, dilations, is_transposed, extra, groups = settings[:6]
    rank = weight.ndim - 2
    window = {"strides": _each(strides, rank), "dilations": _each(dilations, rank)}
    window |= {"pads": _each(pads, rank) * 2}
    window |= {"output_padding": _each(extra, rank)} if is_transposed else {}
    op_type = "ConvTranspose" if is_transposed else "Conv"
    return c.op(op_type, x, weight, bias, group=groups, auto_pad="NOTSET", **window)


def _window(rank: int, kernel: Ints, strides: Ints, pads: int | Ints, ceil: bool) -> dict[str, Any]:
    return {
        "kernel_shape": _each(kernel, rank),
        "strides": _each(strides or kernel, rank),
        "pads": _each(pads, rank) * 2,
        "ceil_mode": int(ceil),
    }


@rule(*(f"max_pool{n}d{form}" for n in _RANKS for form in ("", "_with_indices")))
def max_pool(
    c: Call,
    x: Any,
    kernel: Ints,
    strides: Ints = (),
    pads: int | Ints = 0,
    dilations: int | Ints = 1,
    ceil_mode: bool = False,
) -> Any:
    rank = _rank(c)
    window = _window(rank, kernel, strides, pads, ceil_mode) | {"dilations": _each(dilations, rank)}
    values = _like_input(c, c.op("MaxPool", _batched(x, rank), **window), x, rank)
    if not c.name.endswith("indices"):
        return values
    places = c.op("TorchPoolIndices", _batched(x, rank), domain=OWN_DOMAIN, **window)
    return values, _like_input(c, places, x, rank)


@rule("max_unpool2d", "max_unpool3d")
def max_unpool(c: Call, x: Any, places: Any, *_: Any) -> Any:
    rank = _rank(c)
    operands = _batched(x, rank), _batched(places, rank), c.result.shape[-rank:]
    return _like_input(c, c.op("TorchUnpool", *operands, domain=OWN_DOMAIN), x, rank)


@rule(*(f"avg_pool{n}d" for n in _RANKS))
def average_pool(
    c: Call,
    x: Any,
    kernel: Ints,
    strides: Ints = (),
    pads: int | Ints = 0,
    ceil_mode: bool = False,
    counts_pads: bool = True,
    divisor: int | None = None,
) -> str:
    rank = _rank(c)
    window = _window(rank, kernel, strides, pads, ceil_mode)
    counts_pads = counts_pads and divisor is None
    means = c.op("AveragePool", _batched(x, rank), count_include_pad=int(counts_pads), **window)
    if divisor is not None:
        # Pooling ones gives each window's number of elements, over the divisor.
        ones = torch.ones(1, 1, *x.shape[-rank:])
        means = c.op(
            "Mul", means, c.function(ones, kernel, strides, pads, ceil_mode, True, divisor)
        )
    return _like_input(c, means, x, rank)


@rule(*(f"{p}adaptive_avg_pool{n}d" for n in _RANKS for p in ("", "_")))
@rule(*(f"adaptive_max_pool{n}d" for n in _RANKS))
def adaptive_pool(c: Call, x: Any, _: Any) -> Any:
    rank, kind = _rank(c), "max" if "max" in c.name else "average"
    sizes, extents = c.first.shape[-rank:], x.shape[-rank:]
    if kind == "average" and math.prod(sizes) == 1:
        return x.mean(list(range(-rank, 0)), keepdim=True)
    if any(map(int.__mod__, extents, sizes)):
        pooled = c.op("TorchAdaptivePool", _batched(x, rank), sizes, kind=kind, domain=OWN_DOMAIN)
        return _like_input(c, pooled, x, rank)
    kernel = list(map(int.__floordiv__, extents, sizes))
    name = f"max_pool{rank}d_with_indices" if kind == "max" else f"avg_pool{rank}d"
    return getattr(torch.ops.aten, name)(x, kernel)


@rule(*_RESIZES)
def resize(c: Call, x: Any, sizes: Ints | None, *settings: Any) -> str:
    mode, rank = _RESIZES[c.name], x.ndim - 2
    corners, scales = ((), settings) if mode == "nearest" else (settings[:1], settings[1:])
    scales = (scales[0] if c.overload == "vec" else scales) or ()
    axes = list(zip(x.shape[2:], c.result.shape[2:], [*scales, *[None] * rank], strict=False))

    def probe(axis: int, lines: Any) -> Any:
        """Torch's own result for [count, extent] lines that run along one axis."""
        shape = [-1 if other == axis else 1 for other in range(rank)]
        # Torch's antialiasing goes wrong beside an axis of extent 1, so the others get two.
        old, new = ([axes[axis][n] if a == axis else 2 for a in range(rank)] for n in (0, 1))
        factors = [axes[axis][2] if other == axis else None for other in range(rank)]
        image = lines.reshape(1, len(lines), *shape).expand(-1, -1, *old).contiguous()
        resized = c.function.overloadpacket.default(image, new, *corners, *factors)
        return c.recording.array(resized.movedim(axis + 2, 2).reshape(len(lines), new[axis], -1))[
            ..., 0
        ]

    if mode == "nearest":
        taps = [probe(a, torch.arange(old).double()[None])[0] for a, (old, *_) in enumerate(axes)]
        usual = (np.arange(n, dtype=np.float32) / np.float32(n / old) // 1 for old, n, _ in axes)
        if not all(map(np.array_equal, taps, usual)):
            return c.op(
                "TorchResample", x, *(each.astype(np.int64) for each in taps), domain=OWN_DOMAIN
            )
    elif not mode or not (corners[0] or all(s is None or old * s == new for old, new, s in axes)):
        # Torch's antialiasing, and its use of a factor that does not fit the size, are its own.
        weights = (probe(a, torch.eye(old)).T for a, (old, *_) in enumerate(axes))
        return c.op("TorchResample", x, *weights, domain=OWN_DOMAIN)
    alignment = "asymmetric" if not corners else "align_corners" if corners[0] else "half_pixel"
    return c.op(
        "Resize",
        *(x, None, None, tuple(c.result.shape)),
        mode=mode,
        nearest_mode="floor",
        coordinate_transformation_mode=alignment,
    )


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(c: Call, x: Any, grid: Any, mode: int, padding: int, corners: bool) -> Any:
    if mode > 1:  # cubic
        return NotImplemented
    return c.op(
        "GridSample",
        *(x, grid),
        mode=("linear", "nearest")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(corners),
    )


@rule("affine_grid_generator")
def affine_grid(c: Call, theta: Any, size: Ints, corners: bool) -> Any:
    rank = len(size) - 2
    points = c.function(torch.eye(rank, rank + 1)[None], [1, *size[1:]], corners).reshape(-1, rank)
    points = torch.cat([points, torch.ones(len(points), 1)], 1)
    return (theta @ points.T).mT.reshape(c.result.shape)


@rule("im2col")
def patches(c: Call, x: Any, *window: Ints) -> Any:
    kernel, dilations, pads, strides = (_each(each, 2) for each in window)
    padded = torch.nn.functional.pad(x, [pads[1], pads[1], pads[0], pads[0]])
    if kernel == strides and dilations == [1, 1]:
        tiles = padded.unfold(-2, kernel[0], kernel[0]).unfold(-2, kernel[1], kernel[1])
        return tiles.movedim((-2, -1), (-4, -3)).reshape(c.result.shape)
    rows, columns = (
        [slice(tap * gap, extent - (size - 1 - tap) * gap, step) for tap in range(size)]
        for extent, size, gap, step in zip(
            padded.shape[-2:], kernel, dilations, strides, strict=True
        )
    )
    taps = [padded[..., row, column] for row, column in product(rows, columns)]
    return torch.stack(taps, -3).reshape(c.result.shape)


@rule("col2im")
def joined_patches(c: Call, x: Any, size: Ints, *window: Ints) -> str:
    kernel, dilations, pads, strides = (_each(each, 2) for each in window)
    operands = _batched(x, 1), _each(size, 2), kernel
    return c.reshape(c.op("Col2Im", *operands, dilations=dilations, pads=pads * 2, strides=strides))


@rule("torchvision::roi_align")
def roi_align(c: Call, x: Any, boxes: Any, *settings: Any) -> str:
    scale, height, width, samples, is_aligned = settings
    # With one image, every box lies in it.
    images = boxes[:, 0].long() if len(x) > 1 else torch.zeros(len(boxes), dtype=torch.int64)
    return c.op(
        "RoiAlign",
        *(x, boxes[:, 1:], images),
        coordinate_transformation_mode="half_pixel" if is_aligned else "output_half_pixel",
        output_height=height,
        output_width=width,
        sampling_ratio=max(0, samples),
        spatial_scale=float(scale),
    )


@rule("torchvision::deform_conv2d")
def deformable_conv(
    c: Call, x: Any, weight: Any, offsets: Any, mask: Any, bias: Any, *settings: Any
) -> str:
    groups, offset_groups, has_mask = settings[6:]
    return c.op(
        "DeformConv",
        *(x, weight, offsets, bias, mask if has_mask else None),
        strides=list(settings[:2]),
        pads=list(settings[2:4]) * 2,
        dilations=list(settings[4:6]),
        group=groups,
        offset_group=offset_groups,
    )
