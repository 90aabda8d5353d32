"""Fitting each layer's integer weights to the inputs that the integer layers before it really give.

The weights may first absorb some of the inputs' error, by ridge regression. Each weight's
rounding error is then passed on to those still to be rounded, in proportion to how their inputs go
together (the GPTQ method of Frantar et al., 2022). The bias takes the mean error that is left.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from npubridge.execute.cores import in_parallel
from npubridge.ir.ops.linear import groups
from npubridge.ir.ops.spatial import windows
from npubridge.ir.tensor import QUANTIZED, Array, Quant, Tensor
from npubridge.quantize import weights
from npubridge.quantize.recipe import Recipe, Weights

_ROWS = 12288  # of an op's inputs, over all samples
_MAX_ELEMENTS = 2**22  # of those rows together
_MAX_COLUMNS = 288  # that compensate for each other
_THOROUGH = 6  # times as many elements and columns, where weights are a large part of the error
_TASK_ELEMENTS = 2**19  # of those rows, that are worth handing to another core
_BLOCK = 24
_FEW_COLUMNS = 64
_COARSER = np.linspace(1, 1.25, 24)  # the scales that are tried for so few, over the finest
_MIN_ROWS = 256  # for a regression, which also needs twice as many rows as columns
_TRUST = 0.35  # the share of it that is applied, since rows of one sample repeat each other


@dataclass(frozen=True)
class LayerInputs:
    """What each sample gives one use of some weights."""

    op: Tensor
    quant: Quant
    factor: float  # that turns the values into steps
    rounded: list[Array]
    exact: list[Array] | None  # if the weights are to make up for the error in the others


@dataclass(frozen=True)
class _Patches:
    """In the steps of the first use. A column is one tap of one channel."""

    rounded: Array  # [parts, rows, columns]
    errors: Array | None
    # [parts, 1, columns]. A bias error survives pooling, so these are over every position.
    mean: Array
    exact_mean: Array


def fitted_weights(
    layers: Sequence[Tensor], recipe: Recipe, uses: Sequence[LayerInputs], thorough: bool
) -> list[Weights]:
    """For layers that read the same patches. The first use is the first layer's."""
    op, x, effort = layers[0], uses[0].quant, _THOROUGH if thorough else 1
    stored = [weights.stored_weights(layer, recipe) for layer in layers]
    rows, bias = map(np.concatenate, zip(*stored, strict=True))
    count, filters, parts = groups(op), len(rows), _parts(op, _MAX_COLUMNS * effort)
    most = min(_ROWS, _MAX_ELEMENTS // (rows.shape[1] * count) * effort)
    seen = _pooled([_seen(use, recipe, parts, most // len(uses), x.scale) for use in uses])
    has_rows = seen.rounded.shape[1] >= max(_MIN_ROWS, 2 * rows.shape[1] * (not thorough))

    # Weights are held as [parts, columns, filters of the part's group].
    split = (count, filters // count, -1, parts // count, op.inputs[0].shape[-1] // parts)
    arranged = rows.reshape(split).transpose(0, 3, 2, 4, 1).shape

    def as_held(plain: Array) -> Array:
        return plain.reshape(split).transpose(0, 3, 2, 4, 1).reshape(parts, -1, filters // count)

    def as_rows(held: Array) -> Array:
        return held.reshape(arranged).transpose(0, 4, 2, 1, 3).reshape(filters, -1)

    original, errors = as_held(rows), seen.errors if has_rows else None
    covariance, feedback, adapted = _regressions(seen.rounded, errors, original)
    # Restoring the mean alone would take from a ReLU network the feedback that holds its gain.
    wanted_mean = seen.mean
    if errors is not None:
        rows, wanted_mean = as_rows(adapted), seen.exact_mean
    if op in recipe.quants and recipe.types[op] in QUANTIZED:
        y = max((recipe.quants[layer] for layer in layers), key=lambda quant: quant.scale)
        scales, zero = weights.weight_grid(op, recipe, rows, bias, x, y)
    else:
        scales, zero = weights.symmetric_scales(rows, recipe.formats[op]), 0
    low, high = weights.weight_limits(op, recipe, x)
    limits = low - zero, high - zero
    if scales.shape == (filters,) and parts == count and rows.shape[1] <= _FEW_COLUMNS:
        by_group = scales.reshape(count, 1, -1)
        scales = _luckiest_scales(adapted, by_group, covariance, feedback, limits).ravel()
    if scales.ndim == 1:
        by_filter = np.broadcast_to(scales, filters).reshape(count, 1, -1)
        steps = np.broadcast_to(by_filter.repeat(parts // count, axis=0), adapted.shape)
    else:
        steps = as_held(np.repeat(scales, rows.shape[1] // scales.shape[1], axis=1))
    whole = _round_in_turn(adapted, steps, feedback, limits)
    shift = wanted_mean @ original - seen.mean @ (whole * steps)
    bias = bias + shift.reshape(count, -1, filters // count).sum(axis=1).ravel() * x.scale
    codes = as_rows((whole + zero).astype("uint8" if x.dtype == "uint8" else "int8"))
    ends = list(accumulate((layer.shape[-1] for layer in layers), initial=0))
    return [
        Weights(codes[a:z], scales[a:z] if layers[1:] else scales, zero, bias[a:z])
        for a, z in pairwise(ends)
    ]


def _seen(use: LayerInputs, recipe: Recipe, parts: int, rows: int, step: float) -> _Patches:
    op, x, unit = use.op, use.quant, np.float32(use.quant.scale / step)
    places = _places(op, len(use.rounded), rows)
    first, last = (end / step for end in x.interval)
    factors = np.asarray(recipe.factors.get(op.inputs[0], 1) / np.float32(step), np.float32)

    def rounded(sample: Array) -> Array:
        steps = np.subtract(sample, x.zero, dtype=np.float32)
        return np.multiply(steps, unit * np.float32(use.factor), out=steps)

    def exact(sample: Array) -> Array:
        # What lies outside the range was cut on purpose, and is too rare to fit.
        steps = sample * factors
        return np.clip(steps, first, last, out=steps)

    sides = [map(rounded, use.rounded), *([map(exact, use.exact)] if use.exact else [])]
    found = list(in_parallel(lambda samples: _patches(op, samples, places, parts), sides))
    (patches, mean), (exact_patches, exact_mean) = found[0], found[-1]
    errors = np.subtract(exact_patches, patches, out=exact_patches) if use.exact else None
    return _Patches(patches, errors, mean, exact_mean)


def _pooled(each: Sequence[_Patches]) -> _Patches:
    if len(each) == 1:
        return each[0]
    errors, rows = [e.errors for e in each if e.errors is not None], [e.rounded for e in each]
    means = np.average([(e.mean, e.exact_mean) for e in each], 0, [r.shape[1] for r in rows])
    return _Patches(np.concatenate(rows, 1), np.concatenate(errors, 1) if errors else None, *means)


def _regressions(inputs: Array, errors: Array | None, original: Array) -> tuple[Array, ...]:
    """Each part's covariance, its feedback, and its weights once they absorb the errors."""
    parts, length, columns = inputs.shape

    def some(own: slice) -> tuple[Array, Array, Array]:
        centred, adapted = inputs[own], original[own]
        centred -= centred.mean(axis=1, keepdims=True)
        covariance = _shrunk(centred.swapaxes(1, 2) @ centred / length, length)
        if errors is not None:
            explained = np.linalg.solve(covariance, centred.swapaxes(1, 2) @ errors[own] / length)
            adapted = adapted + _TRUST * explained.astype(np.float32) @ adapted
        return covariance, _feedback(covariance), adapted

    size = math.ceil(_TASK_ELEMENTS / (length * columns))
    found = in_parallel(some, [slice(start, start + size) for start in range(0, parts, size)])
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def _luckiest_scales(
    exact: Array, scales: Array, covariance: Array, feedback: Array, limits: tuple[int, int]
) -> Array:
    """A filter of few weights lies much nearer to some grids than to others, so try several."""
    offered = np.concatenate([scales * np.float32(each) for each in _COARSER], axis=2)
    wanted = np.tile(exact, len(_COARSER))
    steps = np.broadcast_to(offered, wanted.shape)
    errors = _round_in_turn(wanted, steps, feedback, limits) * steps - wanted
    noise = np.einsum("pcf,pcf->pf", errors, covariance @ errors)
    best = noise.reshape(len(exact), len(_COARSER), -1).argmin(axis=1)
    return np.asarray(scales[:, 0] * _COARSER[best], np.float32)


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
    op: Tensor, samples: Iterable[Array], places: Array, parts: int
) -> tuple[Array, Array]:
    """[parts, rows, columns] at these places, and [parts, 1, columns] of the mean over all."""
    total, (count, rows, taps) = np.zeros(op.inputs[0].shape, np.float32), places.shape
    width = total.shape[-1] // parts
    patches = np.empty((parts, count, rows, taps, width), np.float32)
    for index, (sample, own) in enumerate(zip(samples, places, strict=True)):
        total += sample
        picked = sample.reshape(-1, parts, width)[own]
        picked[own < 0] = 0
        patches[:, index] = picked.transpose(2, 0, 1, 3)
    if op.op == "conv":
        mean = windows(total, op.inputs[1].shape[1:3], **_geometry(op)).mean((0, 1, 2), np.float64)
    else:
        mean = total.reshape(-1, total.shape[-1]).mean(0, np.float64)
    mean = mean.reshape(taps, parts, width).swapaxes(0, 1).reshape(parts, 1, -1) / count
    return patches.reshape(parts, count * rows, -1), mean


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
