"""How long an op takes: a model with a few rates, which each vendor fills in."""

import math
from dataclasses import dataclass

from npubridge.ir.ops import SPECS, is_weighted
from npubridge.ir.ops.linear import is_depthwise
from npubridge.ir.tensor import Tensor

# Activations that an NPU looks up in a table.
_TABLES = ("hard_swish", "sigmoid", "tanh", "gelu", "leaky_relu")
# An input of so many channels that the cache cannot hold is read again for each block of filters.
_DEEP, _UNCACHED_SLOWDOWN = 256, 5


def _is_gated(op: Tensor) -> bool:
    """Whether an op is the product in x * g(x), or its g."""
    products = [mul for mul in op.readers if "responds" in mul.attrs]
    return "responds" in op.attrs or any(mul.inputs[0] is not op for mul in products)


@dataclass(frozen=True)
class Throughput:
    """Rates are for one cycle in 8 bits. The defaults guess at the NPU of a phone."""

    macs: float = 2048
    elements: float = 64  # read or written
    casts: float = 32  # elements that change their type
    overhead: float = 1024  # cycles for any op
    lanes: int = 32  # a filter on fewer channels is no faster
    depthwise_slowdown: float = 10
    softmax_passes: int = 4
    cached_elements: float = math.inf
    fuses_tables: bool = False  # such an activation costs nothing behind a convolution
    merges_gates: bool = False  # x * g(x) becomes one table, which costs next to nothing in 8 bits
    slowdowns: tuple[tuple[str, float], ...] = (("int16", 2.0), ("float16", 3.0), ("float32", 3.0))

    def __call__(self, op: Tensor, dtype: str) -> float:
        """Cycles. A cast is the op "requantize"."""
        if op.op in ("reshape", "pin"):
            return 0.0
        if op.op == "requantize":
            return self.overhead + op.size / self.casts
        x = op.inputs[0]
        if self.fuses_tables and op.op in _TABLES and is_weighted(x) and x.has_one_reader:
            return 0.0
        if self.merges_gates and dtype in ("int8", "uint8") and _is_gated(op):
            return 0.0
        passes = self.softmax_passes if op.op == "softmax" else 1
        read = op.size if op.op in ("slice", "gather") else sum(t.size for t in op.operands)
        cycles = max(self._macs(op) / self.macs, passes * (op.size + read) / self.elements)
        return (self.overhead + cycles) * dict(self.slowdowns).get(dtype, 1.0)

    def _macs(self, op: Tensor) -> float:
        macs = float(SPECS[op.op].macs(op))
        if not is_weighted(op):
            return macs
        depth = op.inputs[1].shape[-1]
        macs *= self.depthwise_slowdown if is_depthwise(op) else max(1, self.lanes / depth)
        is_uncached = op.inputs[0].size > self.cached_elements and depth >= _DEEP
        return macs * (_UNCACHED_SLOWDOWN if is_uncached else 1)
