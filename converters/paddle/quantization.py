"""PaddleSlim's ops. What they call a scale is a threshold: the largest real value."""

from dataclasses import dataclass

import numpy as np

from npubridge.converters.paddle.operands import paddle_op, require_inference
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.ir.arranger import positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Array, Tensor

_TIES_TO_EVEN = 0  # the other `round_type` rounds away from zero, and leaves out the lowest value
_SMALLEST_STEP = 1e-30


@dataclass(frozen=True)
class _Grid:
    """The multiples of a step, which broadcasts against the tensor."""

    step: Array
    bits: int

    @staticmethod
    def of(x: Tensor, threshold: Array, bits: int, axis: int = 0) -> "_Grid":
        require(2 <= bits <= 16, f"integers of {bits} bits fit no type of TFLite's")
        sound = (np.isfinite(threshold) & (threshold >= 0)).all()
        require(sound, "a threshold is negative or not finite")
        shape = [1] * x.rank
        if threshold.size != 1:
            along = positive_axis(axis, x.rank)
            fits = threshold.size == x.shape[along]
            require(fits, f"{threshold.size} thresholds do not fit axis {axis} of {list(x.shape)}")
            shape[along] = -1
        step = threshold.astype(np.float32).reshape(shape) / np.float32(2 ** (bits - 1) - 1)
        return _Grid(np.where(step < _SMALLEST_STEP, np.float32(0), step), bits)

    @property
    def largest(self) -> int:
        return (1 << (self.bits - 1)) - 1

    @property
    def dtype(self) -> str:
        return "int8" if self.bits <= 8 else "int16"

    @property
    def scale(self) -> Array:
        """A threshold of 0 makes everything 0, which any positive scale can express."""
        return np.where(self.step > 0, self.step, self.step.max() or np.float32(1))

    def quantized(self, b: Builder, x: Tensor, round_type: int) -> Tensor:
        if not x.is_constant:
            return b.div(self.rounded(b, x, round_type), self.scale)
        exact = np.where(self.step > 0, x.value / self.scale, 0)
        if round_type == _TIES_TO_EVEN:
            return b.constant(np.clip(np.rint(exact), -self.largest - 1, self.largest))
        nearest = np.sign(exact) * np.floor(np.abs(exact) + 0.5)
        return b.constant(np.clip(nearest, -self.largest, self.largest))

    def real(self, b: Builder, quantized: Tensor) -> Tensor:
        real = b.mul(b.cast(quantized, "float32"), self.step)
        if not quantized.is_constant:
            return real
        require(np.isfinite(quantized.value).all(), "its weights hold NaN or infinity")
        whole = np.clip(
            np.rint(quantized.value.astype(np.float32)), -self.largest - 1, self.largest
        )
        return b.pin(real, self.scale, 0, self.dtype) if (whole == quantized.value).all() else real

    def rounded(self, b: Builder, x: Tensor, round_type: int) -> Tensor:
        if x.is_constant:
            return self.real(b, self.quantized(b, x, round_type))
        if not self.step.any():
            return b.expand(b.constant(0.0), x.shape)
        # Where the values fill their type, only its lowest one is too many: not worth an op.
        if self.bits not in (8, 16):
            lowest = -self.largest - (round_type == _TIES_TO_EVEN)
            x = b.clip(x, lowest * self.step.max(), self.largest * self.step.max())
        return b.pin(x, self.scale, 0, self.dtype)


def _check_symmetric(
    zero_point: Tensor | None, bits: int, qmin: int | None, qmax: int | None
) -> None:
    require(2 <= bits <= 16, f"integers of {bits} bits fit no type of TFLite's")
    half = 2 ** (bits - 1)
    if (
        (zero_point is not None and zero_point.value.any())
        or qmax not in (None, half - 1)
        or qmin not in (None, -half, 1 - half)
    ):
        raise ConversionError(
            f"its quantized values are not the symmetric integers of {bits} bits. "
            "Quantize the model symmetrically, or convert the float model."
        )


@paddle_op(
    "fake_quantize_dequantize_moving_average_abs_max",
    "fake_quantize_moving_average_abs_max",
    "fake_quantize_range_abs_max",
)
def with_stored_threshold(
    b: Builder,
    x: Tensor,
    threshold: Tensor,
    *,
    bit_length: int = 8,
    round_type: int = 1,
    qmin: int | None = None,
    qmax: int | None = None,
    is_test: bool = True,
    node: Node,
) -> Tensor:
    require_inference(is_test)
    _check_symmetric(None, bit_length, qmin, qmax)
    grid = _Grid.of(x, threshold.value, bit_length)
    return (grid.rounded if "dequantize" in node.op_type else grid.quantized)(b, x, round_type)


@paddle_op(
    "fake_quantize_abs_max",
    "fake_quantize_dequantize_abs_max",
    "fake_channel_wise_quantize_abs_max",
    "fake_channel_wise_quantize_dequantize_abs_max",
)
def with_own_threshold(
    b: Builder,
    x: Tensor,
    *,
    bit_length: int = 8,
    round_type: int = 1,
    quant_axis: int = 0,
    is_test: bool = True,  # all that it decides is whether there is an `out_scale`
    out_scale: Tensor | None = None,
    node: Node,
) -> list[Tensor]:
    if not x.is_constant:
        raise ConversionError(
            "it finds a new threshold for every input, and TFLite's scales are fixed. Quantize "
            "activations with moving_average_abs_max, or convert the float model."
        )
    kept = positive_axis(quant_axis, x.rank) if "channel_wise" in node.op_type else None
    largest = np.abs(x.value).max(tuple(set(range(x.rank)) - {kept}))
    threshold = np.ravel(largest if out_scale is None else out_scale.value)
    grid = _Grid.of(x, threshold, bit_length, quant_axis)
    result = (grid.rounded if "dequantize" in node.op_type else grid.quantized)(b, x, round_type)
    return [result, b.constant(threshold)]


@paddle_op("quantize_linear", "dequantize_linear")
def linear(
    b: Builder,
    x: Tensor,
    threshold: Tensor,
    zero_point: Tensor | None = None,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    round_type: int = _TIES_TO_EVEN,
    qmin: int | None = None,
    qmax: int | None = None,
    is_test: bool = True,
    only_observer: bool = False,
    node: Node,
) -> Tensor:
    if only_observer:
        return x
    _check_symmetric(zero_point, bit_length, qmin, qmax)
    grid = _Grid.of(x, threshold.value, bit_length, quant_axis)
    if node.op_type == "dequantize_linear":
        return grid.real(b, x)
    require_inference(is_test)
    return grid.quantized(b, x, round_type)


@paddle_op("fake_dequantize_max_abs")
def dequantize(b: Builder, quantized: Tensor, threshold: Tensor, *, max_range: float) -> Tensor:
    require(max_range > 0, f"its max_range is {max_range}")
    return _Grid.of(quantized, threshold.value * (127 / max_range), 8).real(b, quantized)


@paddle_op("fake_channel_wise_dequantize_max_abs")
def dequantize_channels(
    b: Builder,
    quantized: Tensor,
    thresholds: list[Tensor],
    *,
    quant_bits: tuple[int, ...] = (8,),
    quant_axis: int = 0,
    x_num_col_dims: int = 1,
) -> Tensor:
    """With one threshold, of weights; with the input's as a second, of a product's result."""
    require(len(thresholds) in (1, 2), f"it has {len(thresholds)} sets of thresholds")
    axis = quant_axis if len(thresholds) == 1 else x_num_col_dims
    real = _Grid.of(quantized, thresholds[0].value, quant_bits[0], axis).real(b, quantized)
    if len(thresholds) == 1:
        return real
    return b.mul(real, _Grid.of(quantized, thresholds[1].value, quant_bits[1]).step)
