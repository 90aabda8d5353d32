"""Squeeze-and-excite gates that never open far are stored enlarged, and so are their products."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from npubridge.ir.ops import is_weighted
from npubridge.ir.program import Program
from npubridge.ir.tensor import QUANTIZED, Array, Tensor
from npubridge.quantize.channels import clamp_of
from npubridge.quantize.sensitivity import Importance

_ROOM = 1.25  # An enlarged gate is cut off at its clamp, and a cut gate spoils a whole channel.
_MOST = 64.0


def gate_factors(
    program: Program,
    types: Mapping[Tensor, str],
    reaches: Mapping[Tensor, Array],
    shared: Collection[Tensor],
) -> dict[Tensor, Array]:
    """For each such gate and its product. The weights on both sides absorb them."""

    def is_free(op: Tensor) -> bool:
        is_layer = is_weighted(op) and op.inputs[1].steps is None
        return is_layer and op not in shared and types[op] in QUANTIZED

    found = {}
    for op in program.ops():
        if op.op != "mul" or "clamp" in op.attrs or types[op] not in QUANTIZED:
            continue
        gate = min(op.operands, key=lambda x: x.size)
        low, high = clamp_of(gate)
        if gate.size == op.size or low or not np.isfinite(high) or not gate.has_one_reader:
            continue
        is_whole = all(x in reaches and reaches[x].shape[1] == op.shape[-1] for x in (gate, op))
        if is_whole and all(map(is_free, (gate, *op.readers))):
            reach = reaches[gate][1] * _ROOM
            found[gate] = found[op] = np.clip(high / np.where(reach > 0, reach, high), 1, _MOST)
    return found


def with_factors(importance: Importance, factors: Mapping[Tensor, Array]) -> Importance:
    """As it would have been measured on the enlarged tensors."""
    channels, variances, columns = map(
        dict, (importance.channels, importance.variances, importance.columns)
    )
    for x, own in factors.items():
        if x in channels:
            channels[x] = channels[x] / own**2
        for op in filter(columns.__contains__, x.readers):
            variances[op], columns[op] = variances[op] * own**2, columns[op] / own
    return replace(importance, channels=channels, variances=variances, columns=columns)
