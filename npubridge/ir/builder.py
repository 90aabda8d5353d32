"""The builder that converters and rules call. It speaks of real values, in the source's order."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from npubridge.errors import ConversionError
from npubridge.ir import resampling, windowing
from npubridge.ir.arranger import Arranger, Ints, positive_axis
from npubridge.ir.emitter import Operand
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import QUANTIZED, Quant, Tensor, is_all
from npubridge.ir.values import Analysis
from npubridge.ir.windowing import Window

Reduction = Literal["mean", "sum", "max", "min", "prod"]
Unary = Literal[
    "abs", "atan", "ceil", "cos", "elu", "erf", "exp", "floor", "hard_swish", "log",
    "logical_not", "round", "rsqrt", "sigmoid", "sign", "sin", "sqrt", "swish", "tanh",
]  # fmt: skip
Binary = Literal[
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_and",
    "logical_or", "floor_div", "floor_mod",
]  # fmt: skip
PadList = Sequence[tuple[int, int]]


class Builder(Arranger):
    """Operands broadcast as in numpy and may be tensors, arrays or numbers; axes may be negative.

    Convolutions and pools take and give channels-first tensors, [N, C, *spatial].
    """

    # Arithmetic

    def add(self, a: Operand, b: Operand) -> Tensor:
        return self._arithmetic("add", a, b, neutral=0)

    def mul(self, a: Operand, b: Operand) -> Tensor:
        return self._arithmetic("mul", a, b, neutral=1)

    def sub(self, a: Operand, b: Operand) -> Tensor:
        a, b = self.aligned(a, b)
        if b.is_constant and b.dtype == "float32":
            return self.add(a, self.mul(b, -1))
        return self.op("sub", a, b)

    def div(self, a: Operand, b: Operand) -> Tensor:
        """True division of floats; for integers see `binary`."""
        a, b = self.aligned(a, b)
        require(a.dtype == "float32", f"true division needs floats, not {a.dtype}")
        is_factor = b.is_constant and not a.is_constant and (np.abs(b.value) > 1e-30).all()
        if is_factor and not Analysis()[a].is_whole:  # whose quotient may have to be exact
            return self.mul(a, 1 / b.value)
        return self.op("div", a, b)

    def pow(self, base: Operand, exponent: Operand) -> Tensor:
        base, exponent = self.aligned(base, exponent)
        if exponent.is_constant and exponent.size == 1 and not base.is_constant:
            power = exponent.value.item()
            if power in (1, 2, 3, 4):
                return reduce(self.mul, [base] * int(power))
            if power in (0.5, -0.5):
                return self.unary("sqrt" if power > 0 else "rsqrt", base)
        return self.op("pow", base, exponent)

    def maximum(self, a: Operand, b: Operand) -> Tensor:
        return self._extreme("maximum", "low", a, b)

    def minimum(self, a: Operand, b: Operand) -> Tensor:
        return self._extreme("minimum", "high", a, b)

    def unary(self, name: Unary, x: Tensor) -> Tensor:
        return self.op(name, x)

    def binary(self, name: Binary, a: Operand, b: Operand) -> Tensor:
        return self.op(name, *self.aligned(a, b))

    def where(self, condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
        chosen, otherwise = self.aligned(chosen, otherwise)
        rank = max(condition.rank, chosen.rank)
        result = self.op("where", *(self._ranked(t, rank) for t in (condition, chosen, otherwise)))
        for truth, only in ((True, chosen), (False, otherwise)):
            if is_all(condition, truth):
                return self.expand(only, result.shape)
        return result

    # Activations

    def clip(self, x: Tensor, low: float = -math.inf, high: float = math.inf) -> Tensor:
        # Exporters write the largest float for "no bound".
        low = -math.inf if low < -1e38 else float(min(low, high))
        high = math.inf if high > 1e38 else float(high)
        return x if (low, high) == (-math.inf, math.inf) else self.op("clip", x, low=low, high=high)

    def relu(self, x: Tensor) -> Tensor:
        return self.clip(x, 0.0)

    def prelu(self, x: Tensor, slope: Operand) -> Tensor:
        """Negative values times the slope: leaky ReLU if that is one number."""
        x, slope = self.aligned(x, slope)
        if slope.is_constant and is_all(slope, alpha := slope.value.flat[0]):
            return self.op("leaky_relu", x, alpha=float(alpha)) if alpha else self.relu(x)
        return self.op("prelu", x, slope)

    def hard_sigmoid(self, x: Tensor, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
        return self.op("hard_sigmoid", x, slope=float(slope), offset=float(offset))

    def gelu(self, x: Tensor, approximate: bool = False) -> Tensor:
        """`approximate` asks for the tanh form."""
        return self.op("gelu", x, approximate=bool(approximate))

    def softmax(self, x: Tensor, axis: int = -1, *, log: bool = False) -> Tensor:
        result = self.op("log_softmax" if log else "softmax", self.move_axis(x, axis, -1))
        return self.move_axis(result, -1, axis)

    # Reductions

    def reduce(self, kind: Reduction, x: Tensor, axes: Ints, *, keepdims: bool = True) -> Tensor:
        chosen = sorted({positive_axis(axis, x.rank) for axis in axes})
        real = tuple(axis for axis in chosen if x.shape[axis] != 1)
        result = self.op(kind, x, axes=real) if real else x
        return result if keepdims else self.squeeze(result, chosen)

    def arg_extreme(
        self, x: Tensor, axis: int, *, largest: bool = True, dtype: str = "int64"
    ) -> Tensor:
        """The index of the first largest or smallest element. The axis stays, with extent 1."""
        name = "arg_max" if largest else "arg_min"
        return self.op(name, x, axis=positive_axis(axis, x.rank), keep=True, to=dtype)

    def top_k(self, x: Tensor, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
        """The k largest values in descending order, and their int32 indices."""
        moved = self.move_axis(x, axis, -1)
        require(0 <= k <= moved.shape[-1], f"cannot take the top {k} of {moved.shape[-1]} values")
        values, indices = (self.op(name, moved, k=int(k)) for name in ("top_values", "top_indices"))
        return self.move_axis(values, -1, axis), self.move_axis(indices, -1, axis)

    def cumsum(self, x: Tensor, axis: int) -> Tensor:
        return self.op("cumsum", x, axis=positive_axis(axis, x.rank))

    def normalize(self, x: Tensor, axes: Ints, epsilon: float, *, centre: bool = True) -> Tensor:
        """(x - mean) / sqrt(variance + epsilon) over the axes; without `centre`, RMS norm."""
        chosen = tuple(sorted({positive_axis(axis, x.rank) for axis in axes}))
        return self.op("normalize", x, axes=chosen, epsilon=float(epsilon), centre=centre)

    # Linear maps

    def matmul(self, a: Operand, b: Operand) -> Tensor:
        """numpy's matmul."""
        a, b = self.constant(a), self.constant(b)
        require(a.rank and b.rank, "a matrix product needs operands of rank 1 or more")
        if b.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, [1])), [-1])
        if a.rank == 1:
            return self.squeeze(self.matmul(self.unsqueeze(a, [0]), b), [-2])
        if not (a.is_constant and b.is_constant):
            require(a.dtype == b.dtype == "float32", "a matrix product needs float operands")
        a, b = self.aligned(a, b)
        if b.is_constant and not a.is_constant and math.prod(b.shape[:-2]) == 1:
            weight = self.transpose(self.reshape(b, b.shape[-2:]), (1, 0))
            return self.op("dense", a, weight, self.constant(np.zeros(b.shape[-1])))
        if a.is_constant and not b.is_constant and math.prod(a.shape[:-2]) == 1:
            swapped = self.matmul(self.move_axis(b, -1, -2), self.move_axis(a, -1, -2))
            return self.move_axis(swapped, -1, -2)
        return self.op("matmul", a, b, transposed=False)

    def conv(
        self,
        x: Tensor,
        weight: Operand,
        bias: Operand | None = None,
        *,
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: PadList | None = None,
    ) -> Tensor:
        """With weights [out, in / groups, *kernel], and (before, after) pads per spatial axis."""
        weight = self.constant(weight)
        window = Window.of(x, weight.shape[2:], strides, dilations, pads)
        return self._biased(windowing.conv(self, x, weight, window), bias)

    def conv_transpose(
        self,
        x: Tensor,
        weight: Operand,
        bias: Operand | None = None,
        *,
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: PadList | None = None,
        groups: int = 1,
    ) -> Tensor:
        """With constant weights [in, out / groups, *kernel].

        Pads are cropped from the full result; a negative one extends it.
        """
        weight = self.constant(weight)
        window = Window.of(x, weight.shape[2:], strides, dilations, pads)
        return self._biased(windowing.conv_transpose(self, x, weight, window, groups), bias)

    def pool(
        self,
        kind: Literal["max", "average"],
        x: Tensor,
        kernel: Ints,
        *,
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: PadList | None = None,
    ) -> Tensor:
        """Padding never wins and is left out of the divisor; to count it, call `pad` first."""
        return windowing.pool(self, kind, x, Window.of(x, kernel, strides, dilations, pads))

    def resample(self, x: Tensor, weights: Mapping[int, ArrayLike]) -> Tensor:
        """Apply a [new, old] matrix of weights to each of some axes: any resize or adaptive pool.

        It becomes a builtin resize only where that has the very same weights.
        """
        return resampling.resample(
            self, x, {positive_axis(a, x.rank): w for a, w in weights.items()}
        )

    # Scales given by the source

    def pin(
        self, x: Tensor, scale: ArrayLike, zero_point: ArrayLike = 0, dtype: str = "int8"
    ) -> Tensor:
        """Round x to `dtype` and back; the file then uses that very scale.

        The scale and zero point of a constant may be arrays that broadcast against it.
        """
        scales, zeros = np.asarray(scale, np.float32), np.asarray(zero_point, np.int64)
        require(dtype in QUANTIZED, f"{dtype} is not one of the quantized types {list(QUANTIZED)}")
        require((np.isfinite(scales) & (scales > 0)).all(), "a scale is not a positive number")
        low, high = QUANTIZED[dtype]
        require(((low <= zeros) & (zeros <= high)).all(), f"a zero point is outside {dtype}")
        if x.is_constant:
            quantized = np.clip(np.rint(x.value / scales) + zeros, low, high)
            rounded = self.constant((quantized - zeros).astype(np.float32) * scales)
            rounded.steps = np.broadcast_to(scales, rounded.shape)
            return rounded
        if len(np.unique(scales)) > 1 or len(np.unique(zeros)) > 1:
            raise ConversionError(
                "TFLite has one scale for a whole activation, and this one has several. "
                "Quantize activations per tensor."
            )
        if dtype == "int16" and zeros.any():
            raise ConversionError(
                "TFLite's int16 activations have zero point 0. Quantize them symmetrically."
            )
        quant = Quant(dtype, float(scales.flat[0]), int(zeros.flat[0]))
        return x if x.op == "pin" and x.attrs["quant"] == quant else self.op("pin", x, quant=quant)

    def _biased(self, x: Tensor, bias: Operand | None) -> Tensor:
        if bias is None:
            return x
        return self.add(x, self.reshape(self.constant(bias), (x.shape[1], *[1] * (x.rank - 2))))

    def aligned(self, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
        """Both as tensors of one rank; a plain number or array takes its partner's type."""
        dtype = next((t.dtype for t in (a, b) if isinstance(t, Tensor)), None)
        a, b = self.constant(a, dtype), self.constant(b, dtype)
        require(a.dtype == b.dtype, f"operands of types {a.dtype} and {b.dtype} do not match")
        rank = max(a.rank, b.rank)
        return self._ranked(a, rank), self._ranked(b, rank)

    def _ranked(self, x: Tensor, rank: int) -> Tensor:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def _arithmetic(self, name: str, a: Operand, b: Operand, neutral: int) -> Tensor:
        """A constant goes to the right, and loses the axes along which it does not vary."""
        a, b = self.aligned(a, b)
        if a.is_constant:
            a, b = b, a
        result = self.op(name, a, b)
        if a.is_constant or not b.is_constant or result.shape != a.shape:
            return result
        for axis in range(b.rank):
            if b.shape[axis] > 1 and (b.value == b.value.take([0], axis)).all():
                b = self.take(b, [0], axis)
        return a if is_all(b, neutral) else self.op(name, a, b)

    def _extreme(self, name: str, bound: str, a: Operand, b: Operand) -> Tensor:
        a, b = self.aligned(a, b)
        if a.is_constant:
            a, b = b, a
        if b.is_constant and b.size == 1 and a.dtype == "float32" and not np.isnan(b.value).any():
            bounds: dict[str, Any] = {bound: b.value.item()}
            return self.clip(a, **bounds)
        return self.op(name, a, b)
