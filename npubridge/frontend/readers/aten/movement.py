"""Ops that rearrange elements by their position alone."""

from typing import Any

import torch

from npubridge.frontend.readers.aten.rules import Call, Ints, axes_of, rule

SAME = (
    *("alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy", "positive"),
    *("resolve_conj", "resolve_neg", "alias_copy"),
)
RESHAPES = (
    *("view", "reshape", "_unsafe_view", "_reshape_alias", "flatten", "unflatten", "squeeze"),
    *("unsqueeze", "view_copy", "squeeze_copy", "unsqueeze_copy"),
)
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
PADS = tuple(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3))


@rule(*SAME)
def same(c: Call, x: Any, *_: Any, **__: Any) -> Any:
    return x


@rule(*RESHAPES)
def reshape(c: Call, x: Any, *_: Any) -> Any:
    if x.dtype != c.result.dtype:  # The bits are read as another type.
        return NotImplemented
    return x if x.shape == c.result.shape else c.reshape(x)


@rule("permute")
def permute(c: Call, x: Any, dims: Ints) -> str:
    return c.transpose(x, axes_of(x, dims))


@rule("transpose", "t")
def transpose(c: Call, x: Any, first: int = 0, second: int = -1) -> Any:
    if x.ndim < 2:
        return x
    perm = list(range(x.ndim))
    perm[first], perm[second] = perm[second], perm[first]
    return c.transpose(x, perm)


@rule("expand")
def expand(c: Call, x: Any, *_: Any, **__: Any) -> Any:
    return x if x.shape == c.result.shape else c.op("Expand", x, tuple(c.result.shape))


@rule("copy", "fill")
def copy(c: Call, target: Any, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, torch.Tensor):
        return torch.full_like(target, source)
    return source.to(target.dtype).expand(target.shape)


@rule("repeat")
def repeat(c: Call, x: Any, repeats: Ints) -> str:
    return c.op("Tile", x.reshape((1,) * (len(repeats) - x.ndim) + x.shape), repeats)


@rule("as_strided", "diagonal")
def strided(c: Call, x: Any, *_: Any) -> str:
    """The result shares the operand's memory, which says what it holds."""
    return c.recording.read(c.result)


@rule("unfold")
def unfold(c: Call, x: Any, dim: int, size: int, step: int) -> Any:
    if not x.ndim:
        return x.reshape(1)[:size]
    dim, count = dim % x.ndim, c.result.shape[dim % x.ndim]
    if size == step:
        return x.narrow(dim, 0, count * size).unflatten(dim, (count, size)).movedim(dim + 1, -1)
    places = torch.arange(count)[:, None] * step + torch.arange(size)
    return x.index_select(dim, places.flatten()).unflatten(dim, places.shape).movedim(dim + 1, -1)


@rule("slice")
def slice_(
    c: Call, x: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    if x.shape == c.result.shape:
        return x
    first, last, _ = slice(start, end).indices(x.shape[dim])
    return c.op("Slice", x, [first], [last], [dim], [step])


@rule("select")
def select(c: Call, x: Any, dim: int, index: int) -> str:
    return c.op("Gather", x, index, axis=dim)


@rule("narrow")
def narrow(c: Call, x: Any, dim: int, start: Any, length: int) -> Any:
    return torch.ops.aten.slice(x, dim, first := int(start) % max(1, x.shape[dim]), first + length)


@rule("split", "split_with_sizes", "chunk", "unsafe_split", "unsafe_chunk")
def split(c: Call, x: Any, _: Any, dim: int = 0) -> Any:
    return c.ops(len(c.result), "Split", x, [part.shape[dim] for part in c.result], axis=dim)


@rule("unbind")
def unbind(c: Call, x: Any, dim: int = 0) -> Any:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@rule("cat")
def cat(c: Call, parts: Any, dim: int = 0) -> Any:
    filled = [c.cast(part) for part in parts if part.numel()]
    return c.op("Concat", *filled, axis=dim) if filled else torch.zeros_like(c.result)


@rule("stack")
def stack(c: Call, parts: Any, dim: int = 0) -> Any:
    return torch.cat([part.unsqueeze(dim) for part in parts], dim)


@rule("flip")
def flip(c: Call, x: Any, dims: Ints) -> Any:
    if not (count := len(dims) if x.ndim else 0):
        return x
    return c.op("Slice", x, [-1] * count, [-(2**63) + 1] * count, dims, [-1] * count)


@rule("roll")
def roll(c: Call, x: Any, shifts: Ints, dims: Ints = ()) -> Any:
    rolled = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        extent = rolled.shape[dim]
        if moved := shift % max(1, extent):
            rolled = torch.cat(rolled.split([extent - moved, moved], dim)[::-1], dim)
    return rolled.reshape(x.shape)


@rule("pad")
def pad(c: Call, x: Any, pads: Ints, mode: str = "constant", value: float | None = None) -> str:
    # Torch lists a pair for each axis from the last; ONNX all beginnings, then all ends.
    pads = [*pads, *[0] * (2 * x.ndim - len(pads))]
    fill = c.cast(value or 0) if mode == "constant" else None
    return c.op("Pad", x, [*pads[-2::-2], *pads[::-2]], fill, mode=_PAD_MODES[mode])


@rule("constant_pad_nd")
def constant_pad(c: Call, x: Any, pads: Ints, value: float = 0) -> str:
    return pad(c, x, pads, "constant", value)


@rule(*PADS)
def edge_pad(c: Call, x: Any, pads: Ints) -> str:
    return pad(c, x, pads, "reflect" if c.name.startswith("reflection") else "replicate")


@rule("tril", "triu")
def triangle(c: Call, x: Any, diagonal: int = 0) -> Any:
    if x.dtype == torch.bool:
        return x & c.function(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal)
    return c.op("Trilu", x, diagonal, upper=int(c.name == "triu"))


@rule("pixel_shuffle")
def pixel_shuffle(c: Call, x: Any, factor: int) -> Any:
    return c.op("DepthToSpace", x, blocksize=factor, mode="CRD") if x.ndim == 4 else NotImplemented


@rule("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter")
def written_copy(c: Call, x: Any, values: Any, *where: Any) -> Any:
    result = x.clone(memory_format=torch.contiguous_format)
    getattr(torch.ops.aten, c.name.removesuffix("_scatter"))(result, *where).copy_(values)
    return result
