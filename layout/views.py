"""Writing views as reshapes and transposes of rank 4 or less."""

import math
from functools import lru_cache
from itertools import combinations, pairwise, permutations

from npubridge.ir.builder import Builder
from npubridge.ir.rewrite import rule
from npubridge.ir.shuffle import Shuffle, permuted
from npubridge.ir.tensor import MAX_RANK, Shape, Tensor


@lru_cache(maxsize=1024)
def transposes(shuffle: Shuffle, rank: int = MAX_RANK) -> tuple[Shuffle, ...]:
    """Shuffles of at most `rank` factors that together do this one."""
    if len(shuffle.factors) <= rank:
        return (shuffle,) if shuffle.moves else ()
    sizes, _ = shuffle.as_transpose()
    options: list[tuple[int, bool, int, Shuffle, Shuffle]] = []
    for cuts in combinations(range(1, len(sizes)), rank - 1):
        blocks = [math.prod(sizes[a:z]) for a, z in pairwise((0, *cuts, len(sizes)))]
        for perm in permutations(range(rank)):
            first = Shuffle.transposing(blocks, perm)
            if (rest := first.inverted().then(shuffle)) is not None:
                # Leaving the innermost block alone keeps the copies long.
                cost = max(len(rest.factors), rank), perm[-1] != rank - 1, len(options)
                options.append((*cost, first, rest))
    *_, first, rest = min(options)
    return (first, *transposes(rest, rank))


def _reshaped(b: Builder, x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    return (
        _reshaped(b, x.inputs[0], shape) if x.op == "reshape" else b.op("reshape", x, shape=shape)
    )


def _as_permutation(shuffle: Shuffle, before: Shape, after: Shape) -> tuple[Shape, Shape]:
    """An input shape and a permutation; if possible, such that the reshapes around it vanish."""
    options = [(before, perm) for perm in permutations(range(min(len(before), MAX_RANK)))]
    for perm in permutations(range(min(len(after), MAX_RANK))):
        options.append((tuple(after[perm.index(axis)] for axis in range(len(perm))), perm))
    fitting = [
        (shape, perm)
        for shape, perm in options
        if len(shape) == len(perm) and Shuffle.transposing(shape, perm) == shuffle
    ]
    if fitting:
        return max(fitting, key=lambda o: (o[0] == before) + (permuted(*o) == after))
    shape, perm = shuffle.as_transpose()
    extra = MAX_RANK - len(shape)
    return (1,) * extra + shape, (*range(extra), *(axis + extra for axis in perm))


@rule("view")
def write_view(b: Builder, view: Tensor) -> Tensor:
    """A view becomes reshapes and transposes of rank 4 or less."""
    x = view.inputs[0]
    for shuffle in transposes(view.attrs["shuffle"]):
        shape, perm = _as_permutation(shuffle, x.shape, view.shape)
        x = b.op("transpose", _reshaped(b, x, shape), perm=perm)
    if any(op.op == "matmul" and op.inputs == (view, view) for op in view.readers):
        # XNNPACK computes wrongly where one TRANSPOSE is both operands of a product.
        return b.op("reshape", x, shape=view.shape)
    return _reshaped(b, x, view.shape)


@rule("view")
def depth_to_space(b: Builder, view: Tensor) -> Tensor | None:
    """A pixel shuffle becomes one DEPTH_TO_SPACE."""
    x = view.inputs[0]
    if x.rank != 4 or not view.attrs["shuffle"].moves or x.dtype != "float32":
        return None
    batch, height, width, depth = x.shape
    for block in range(2, math.isqrt(depth) + 1):
        swap = Shuffle.transposing((batch * height, width, block, depth // block), (0, 2, 1, 3))
        if depth % block**2 == 0 and swap == view.attrs["shuffle"]:
            return b.reshape(b.op("depth_to_space", x, block=block), view.shape)
    return None
