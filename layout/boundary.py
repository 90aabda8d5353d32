"""The boundary pass: a layout change or a cast stands only where the two sides differ.

Layout changes enter as views, so layout assignment moves, shares or cancels them. Casts are made
on demand, once for each tensor and form.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from npubridge.errors import ConversionError
from npubridge.ir.builder import Builder
from npubridge.ir.program import Program
from npubridge.ir.shuffle import TO_NCHW, TO_NHWC, permuted
from npubridge.ir.tensor import QUANTIZED, Array, Quant, Shape, Tensor


@dataclass(frozen=True)
class Port:
    """How the file holds one of the source's inputs or outputs."""

    name: str
    source_shape: Shape
    source_dtype: str
    dtype: str
    nhwc: bool = False
    # Of an input that takes raw pixels: how they become the model's input.
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    state: str | None = None  # of an input: the output that feeds it at the next step

    @property
    def pixel_offset(self) -> int:
        """A mean that is one whole number is the zero point, which keeps zero padding exact."""
        whole = self.mean and len(set(self.mean)) == 1 and self.mean[0] in range(256)
        return int(self.mean[0]) if self.mean and whole else 0

    @property
    def raw_quant(self) -> Quant | None:
        return Quant("uint8", 1.0, self.pixel_offset) if self.mean else None

    def by_channel(self, values: tuple[float, ...] | None) -> Array:
        axis = channel_axis(self.source_shape, len(values or ()))
        return np.reshape(
            np.array(values, np.float32), (-1, *[1] * (len(self.source_shape) - 1 - axis))
        )

    def to_file(self, value: Array) -> Array:
        """A value of the source's input as the real value of the file's."""
        if self.mean:
            value = (
                value * self.by_channel(self.std) + self.by_channel(self.mean) - self.pixel_offset
            )
        return np.array(value.transpose(TO_NHWC) if self.nhwc else value, order="C", copy=None)

    def from_file(self, value: Array) -> Array:
        value = value.transpose(TO_NCHW) if self.nhwc else value
        if self.mean:
            value = (value + self.pixel_offset - self.by_channel(self.mean)) / self.by_channel(
                self.std
            )
        return value


def channel_axis(shape: Shape, channels: int) -> int:
    """Where an image input has its channels: axis 1, unless only the last axis can be it."""
    fitting = [
        axis
        for axis in (len(shape) - 3, len(shape) - 1)
        if len(shape) in (3, 4) and channels in (1, shape[axis])
    ]
    if not fitting:
        raise ConversionError(
            f"`mean` and `std` have {channels} values, which fit no channel axis of {list(shape)}."
        )
    return fitting[0]


def apply_layouts(
    program: Program, inputs: Mapping[str, Port], outputs: Mapping[str, Port]
) -> Program:
    """The program between the file's own layouts, with raw pixels normalised inside."""
    b, outer = Builder(), {}
    for name, inner in program.inputs.items():
        port, b.sources = inputs[name], (name,)
        shape = permuted(inner.shape, TO_NHWC) if port.nhwc else inner.shape
        x = outer[name] = Tensor("input", shape, inner.dtype, attrs=inner.attrs)
        if port.raw_quant:
            x = b.op("pin", x, quant=port.raw_quant)
        if port.nhwc:
            x = b.transpose(x, TO_NCHW)
        if port.mean:
            shifted = b.sub(x, port.by_channel(port.mean) - port.pixel_offset)
            x = b.div(shifted, port.by_channel(port.std))
        program.replace(inner, x)
    results = {}
    for name, tensor in program.outputs.items():
        b.sources = (name,)
        results[name] = b.transpose(tensor, TO_NHWC) if outputs[name].nhwc else tensor
    return Program(outer, results)


class Casts:
    """Makes each other form of a typed tensor once, however many ops want it."""

    def __init__(self) -> None:
        self._made: dict[tuple[Tensor, Quant | str], Tensor] = {}

    def to(self, x: Tensor, form: Quant | str, sources: tuple[str, ...] = ()) -> Tensor:
        """x with these quantization parameters, or as this float type."""
        if form == (x.quant or x.dtype):
            return x
        if (x, form) not in self._made:
            self._made[x, form] = self._cast(x, form, x.sources or sources or (x.label,))
        return self._made[x, form]

    def _cast(self, x: Tensor, form: Quant | str, sources: tuple[str, ...]) -> Tensor:
        quant = form if isinstance(form, Quant) else None
        dtype = form.dtype if isinstance(form, Quant) else form
        types = {x.dtype, dtype}
        # TFLite has no direct cast between these.
        if "float16" in types and types & set(QUANTIZED):
            x = self.to(x, "float32", sources)
        elif types == {"uint8", "int16"}:
            wide = x.quant if x.dtype == "uint8" else quant
            assert wide is not None
            x = self.to(x, wide.as_type("int8"), sources)
        if dtype == "float16":
            return Tensor("cast", x.shape, dtype, (x,), {"to": dtype}, sources)
        return Tensor("requantize", x.shape, dtype, (x,), {}, sources, quant=quant)
