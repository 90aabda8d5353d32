"""Fitting each layer's integer weights to the inputs that the integer layers before it really give.

The weights may first absorb some of the inputs' error, by ridge regression. Each weight's
rounding error is then passed on to those still to be rounded, in proportion to how their inputs go
together (the GPTQ method of Frantar et al., 2022). The bias takes the mean error that is left.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from npubridge.ir.ops.linear import groups
from npubridge.ir.ops.spatial import windows
from npubridge.ir.tensor import QUANTIZED, Array, Quant, Tensor
from npubridge.quantize import weights
from npubridge.quantize.recipe import Recipe, Weights

_ROWS = 2048  # of an op's inputs, over all samples
_MAX_ELEMENTS = 2**22  # of those rows together
_MAX_COLUMNS = 288  # that compensate for each other
_THOROUGH = 6  # times as many of both, where weights are a large part of the error
_BLOCK = 24
_MIN_ROWS = 256  # for a regression
_TRUST = 0.7  # the share of it that is applied, since rows of one sample repeat each other


def fitted_weights(
    op: Tensor,
    recipe: Recipe,
    x: Quant,
    quantized: list[Array],
    exact: list[Array] | None,
    thorough: bool,
) -> Weights:
    """From each sample's input to the op. With the exact ones too, it makes up for their error."""
    rows, bias = weights.stored_weights(op, recipe)
    count, filters, parts = (
        groups(op),
        len(rows),
        _parts(op, _MAX_COLUMNS * (_THOROUGH if thorough else 1)),
    )
    most = min(_ROWS, _MAX_ELEMENTS // (rows.shape[1] * count)) * (_THOROUGH if thorough else 1)
    places = _places(op, len(quantized), most)
    given = _patches(quantized, places, parts, 1.0, x.zero)
    centred = given - given.mean(axis=1, keepdims=True)
    covariance = _shrunk(centred.swapaxes(1, 2) @ centred / given.shape[1], given.shape[1])
    # A bias error survives pooling, so the means are over every position.
    wanted = got = _mean_patch(op, (each - np.float32(x.zero) for each in quantized), parts)

    # Weights are held as [parts, columns, filters of the part's group].
    split = (count, filters // count, -1, parts // count, op.inputs[0].shape[-1] // parts)
    arranged = rows.reshape(split).transpose(0, 3, 4, 2, 1).shape

    def as_held(plain: Array) -> Array:
        return plain.reshape(split).transpose(0, 3, 4, 2, 1).reshape(parts, -1, filters // count)

    def as_rows(held: Array) -> Array:
        return held.reshape(arranged).transpose(0, 4, 3, 1, 2).reshape(filters, -1)

    adapted = original = as_held(rows)

    if exact is not None:
        factors = np.asarray(recipe.factors.get(op.inputs[0], 1) / np.float32(x.scale), np.float32)
        # What lies outside the range was cut on purpose, and is too rare to fit.
        first, last = (end / x.scale for end in x.interval)
        wanted = _mean_patch(op, (np.clip(each * factors, first, last) for each in exact), parts)
        if given.shape[1] >= _MIN_ROWS:
            errors = np.clip(_patches(exact, places, parts, factors, 0), first, last) - given
            explained = np.linalg.solve(
                covariance, centred.swapaxes(1, 2) @ errors / given.shape[1]
            )
            adapted = original + _TRUST * explained.astype(np.float32) @ original
    if op in recipe.quants and recipe.types[op] in QUANTIZED:
        scales, zero = weights.weight_grid(op, recipe, as_rows(adapted), bias, x, recipe.quants[op])
    else:
        scales, zero = weights.symmetric_scales(as_rows(adapted), recipe.formats[op]), 0
    by_block = np.broadcast_to(scales.reshape(len(scales), -1), (filters, scales[0].size))
    steps = as_held(np.repeat(by_block, rows.shape[1] // by_block.shape[1], axis=1))
    low, high = weights.weight_limits(op, recipe, x)
    whole = _round_in_turn(adapted, steps, _feedback(covariance), (low - zero, high - zero))
    shift = wanted @ original - got @ (whole * steps)
    bias = bias + shift.reshape(count, -1, filters // count).sum(axis=1).ravel() * x.scale
    stored = (whole + zero).astype("uint8" if x.dtype == "uint8" else "int8")
    return Weights(as_rows(stored), scales, zero, bias)


def _parts(op: Tensor, columns: int) -> int:
    """Into how many equal runs the input channels are cut."""
    depth, taps = op.inputs[1].shape[-1], math.prod(op.inputs[1].shape[1:-1])
    width = max(d for d in range(1, max(1, columns // taps) + 1) if depth % d == 0)
    return groups(op) * (depth // width)


def _places(op: Tensor, samples: int, rows: int) -> Array:
    """[samples, rows, taps]: the positions that some outputs read; -1 in the padding."""
    x = op.inputs[0]
    outer = x.shape[:-1] or (1,)
    positions = np.arange(math.prod(outer), dtype=np.int32).reshape(*outer, 1)
    if op.op == "conv":
        positions = windows(positions, op.inputs[1].shape[1:3], **_geometry(op), fill=-1)
    total = op.size // op.shape[-1]
    each = min(total, max(1, rows // samples))
    chosen = np.resize(np.random.default_rng(0).permutation(total), (samples, each))
    return np.asarray(positions[np.unravel_index(chosen, op.shape[:-1] or (1,))]).reshape(
        samples, each, -1
    )


def _patches(
    samples: list[Array], places: Array, parts: int, factors: Array | float, zero: int
) -> Array:
    """[parts, rows, columns], where a column is one tap of one channel."""
    picked = [x.reshape(-1, x.shape[-1])[own] for x, own in zip(samples, places, strict=True)]
    patches = (np.concatenate(picked, dtype=np.float32) - np.float32(zero)) * factors
    patches[places.reshape(len(patches), -1) < 0] = 0
    cut = patches.reshape(*patches.shape[:2], parts, -1).transpose(2, 0, 3, 1)
    return np.ascontiguousarray(cut).reshape(parts, len(patches), -1)


def _mean_patch(op: Tensor, samples: Iterable[Array], parts: int) -> Array:
    """[parts, 1, columns]."""
    total, count = np.zeros(op.inputs[0].shape, np.float32), 0
    for sample in samples:
        total += sample
        count += 1
    if op.op == "conv":
        patch = windows(total, op.inputs[1].shape[1:3], **_geometry(op)).mean((0, 1, 2), np.float64)
    else:
        patch = total.reshape(-1, total.shape[-1]).mean(0, np.float64)
    return np.asarray(patch.reshape(-1, total.shape[-1]).T.reshape(parts, 1, -1) / count)


def _geometry(op: Tensor) -> dict[str, Any]:
    return {key: op.attrs[key] for key in ("strides", "pads", "dilations")}


def _shrunk(covariance: Array, rows: int) -> Array:
    """Few rows make chance correlations; a heavier diagonal discounts them."""
    variances = np.einsum("pcc->pc", covariance)
    typical = variances.mean(axis=1, keepdims=True)
    variances += variances * (0.003 + covariance.shape[1] / rows) + 1e-3 * typical + 0.1
    return covariance


def _feedback(covariance: Array) -> Array:
    """[parts, j, i]: how much of column i's rounding error column j takes on, for i < j."""
    upper = np.linalg.cholesky(covariance[:, ::-1, ::-1])[:, ::-1, ::-1]
    unit = upper / np.einsum("pcc->pc", upper)[:, None, :]
    return np.ascontiguousarray(unit.swapaxes(1, 2), np.float32)


def _round_in_turn(exact: Array, steps: Array, feedback: Array, limits: tuple[int, int]) -> Array:
    errors = np.zeros_like(exact, order="C")
    for start in range(0, exact.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = exact[:, block] + feedback[:, block, :start] @ errors[:, :start]
        for offset in range(wanted.shape[1]):
            column, step = start + offset, steps[:, start + offset]
            value = feedback[:, column, None, start:column] @ errors[:, start:column]
            whole = np.rint((value[:, 0] + wanted[:, offset]) / step)
            errors[:, column] = exact[:, column] - whole.clip(*limits) * step
    return np.asarray(np.rint((exact - errors) / steps))
