"""Choosing each layer's weight format, so that a 4-bit file spends its bytes where they help.

The budget is the size that 4 bits in blocks of 32 would give every layer.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from npubridge.ir.parameters import weights_of
from npubridge.ir.tensor import Array, Tensor
from npubridge.quantize.dynamic import real_rows, rounded, source_steps
from npubridge.quantize.recipe import Format, Recipe

_BUDGET_BITS = 4.5
_BLOCKS = (128, 64, 32)
_MEASURED_WEIGHTS = 2**16  # of each layer
_ROW_BYTES = 12  # a scale and a zero point


def four_bit_options(op: Tensor, *, dynamic: bool, packed: bool) -> list[Format]:
    """Kernels pack the rows of dense layers and tables only, and only rows of even length."""
    if not packed:
        return [Format(4)]
    width = op.inputs[0].shape[-1]
    if op.op == "conv" or op.op == "conv_transpose" or width % 2:
        return []
    blocks = [block for block in _BLOCKS if dynamic and width % block == 0 and width > block]
    return [Format(4, block, True) for block in (0, *blocks)]


def byte_count(shape: Sequence[int], stored: Format) -> float:
    rows, size = shape[0], float(np.prod(shape))
    return size * stored.bits / 8 + (2 * size / stored.block if stored.block else _ROW_BYTES * rows)


def allocate(
    options: Mapping[Tensor, Sequence[Format]], harm: Mapping[Tensor, float], spare_bytes: float
) -> dict[Tensor, Format]:
    """`harm` is what rounding each layer to 8 bits costs; where it is missing, all are alike."""
    offers: dict[Tensor, list[tuple[float, float, Format]]] = {}
    for op, fewer in options.items():
        rows, steps = real_rows(op, Recipe())[0], source_steps(op)
        some = slice(None, None, max(1, rows.size // _MEASURED_WEIGHTS))
        rows, steps = rows[some], None if steps is None else steps[some]
        errors = {each: _error(rows, each, steps) for each in (Format(), *fewer)}
        weight = (
            harm[op] / errors[Format()]
            if op in harm
            else 1 / (float(np.square(rows).sum()) + 1e-30)
        )
        offers[op] = [
            (weight * error, byte_count(weights_of(op).shape, each), each)
            for each, error in errors.items()
        ]
    budget = spare_bytes + sum(weights_of(op).size for op in options) * _BUDGET_BITS / 8

    def at(price: float) -> dict[Tensor, tuple[float, float, Format]]:
        return {
            op: min(own, key=lambda offer: offer[0] + price * offer[1])
            for op, own in offers.items()
        }

    low, high = 1e-30, 1e10  # prices of a byte, in noise
    for _ in range(60):
        middle = (low * high) ** 0.5
        fits = sum(size for _, size, _ in at(middle).values()) <= budget
        low, high = (low, middle) if fits else (middle, high)
    return {op: each for op, (_, _, each) in at(high).items()}


def _error(rows: Array, stored: Format, steps: Array | None) -> float:
    return float(np.square(rounded(rows, np.zeros(0), stored, steps).real() - rows).sum()) + 1e-30
