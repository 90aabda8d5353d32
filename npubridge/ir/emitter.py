"""Making ops: shapes are checked, and constants fold as they are built."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from npubridge import limits
from npubridge.errors import ConversionError
from npubridge.ir import ops, tensor
from npubridge.ir.integers import needs_int32
from npubridge.ir.program import joined_sources
from npubridge.ir.shuffle import Shuffle
from npubridge.ir.tensor import Array, Scheme, Shape, Tensor

Operand = Tensor | ArrayLike


def check_size(shape: Sequence[int], limit: int = limits.MAX_FOLDED_ELEMENTS) -> None:
    """Refuse a tensor that is too large, before anything is allocated for it."""
    if len(shape) > limits.MAX_RANK:
        raise ConversionError(
            f"a tensor has rank {len(shape)}; the limit is {limits.MAX_RANK}. Merge some axes."
        )
    if math.prod(max(1, int(extent)) for extent in shape) > limit:
        raise ConversionError(
            f"a tensor of shape {list(shape)} is past the limit of {limit:,} elements. "
            "Check the model's shapes and constants, or use smaller inputs."
        )


class Emitter:
    """The base of the builder: constants, casts, views, and any op of the IR by name."""

    def __init__(self) -> None:
        self.sources: tuple[str, ...] = ()
        self.scheme: Scheme | None = None
        self.notes: list[str] = []
        self._made = 0
        self._folded = 0
        self._work = 0

    def constant(self, value: Operand, dtype: str | None = None) -> Tensor:
        """A constant; floats of any width become float32. A tensor is returned as it is."""
        if isinstance(value, Tensor):
            return value
        array = np.asarray(value, dtype)
        if array.dtype.kind not in "biu":
            with np.errstate(over="ignore"):
                array = array.astype(np.float32, copy=False)
        return tensor.constant(array)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        """Floats of every width are computed as float32."""
        dtype = "float32" if "float" in dtype else dtype
        return x if x.dtype == dtype else self.op("cast", x, to=dtype)

    def note(self, text: str) -> None:
        """Add a detail to the report's entry for the rule at work."""
        self.notes.append(text)

    def op(self, name: str, /, *inputs: Tensor, **attrs: Any) -> Tensor:
        """An op of the IR as it stands: channels last, and no rank broadcasting."""
        spec = ops.SPECS[name]
        shape = spec.shape(*(operand.shape for operand in inputs), **attrs)
        dtype = spec.dtype(inputs, attrs)
        check_size(shape, limits.MAX_ELEMENTS)
        if 0 in shape:
            return tensor.constant(np.zeros(shape, dtype))
        if all(operand.is_constant for operand in inputs):
            return self._fold(name, inputs, attrs, shape, dtype)
        check_size(shape, limits.MAX_ACTIVATION_ELEMENTS)
        if needs_int32(name, inputs):
            result = self.op(name, *(self.cast(operand, "int32") for operand in inputs), **attrs)
            return self.cast(result, dtype)
        self._made += 1
        if self._made > limits.MAX_OPS:
            raise ConversionError(
                f"the model needs more than {limits.MAX_OPS:,} ops. Convert it in parts."
            )
        return Tensor(name, shape, dtype, inputs, attrs, self.sources, scheme=self.scheme)

    def like(self, op: Tensor, *inputs: Tensor, **attrs: Any) -> Tensor:
        """The same op on other leading inputs, or with some other attributes."""
        operands = (*inputs, *op.inputs[len(inputs) :]) if op.op != "concat" else inputs
        made = self.op(op.op, *operands, **{**op.attrs, **attrs})
        if not made.is_constant:
            made.sources, made.scheme, made.origin = op.sources, op.scheme, op.origin
        return made

    def view(self, x: Tensor, shuffle: Shuffle, shape: Sequence[int]) -> Tensor:
        """Reorder and reshape. A view of a view becomes one where the factors divide."""
        shape = tuple(map(int, shape))
        ops.SPECS["view"].shape(x.shape, shape)
        if not shuffle.moves and shape == x.shape:
            return x
        absorbed = []
        while x.op == "view" and (both := x.attrs["shuffle"].then(shuffle)) is not None:
            absorbed.append(x)
            x, shuffle = x.inputs[0], both
        if not shuffle.moves and shape == x.shape:
            return x
        view = self.op("view", x, shuffle=shuffle, shape=shape)
        if absorbed and view.sources:
            view.sources = joined_sources([*absorbed, view])
        return view

    def _fold(
        self, name: str, inputs: Sequence[Tensor], attrs: dict[str, Any], shape: Shape, dtype: str
    ) -> Tensor:
        growth = math.prod(shape) - sum(operand.size for operand in inputs)
        if growth > 0:
            check_size(shape)
            self._folded += growth
            if self._folded > limits.MAX_FOLDED_TOTAL:
                raise ConversionError(
                    f"the constants that the model computes pass {limits.MAX_FOLDED_TOTAL:,} "
                    "elements. Check the model's shapes and constants."
                )
        op = Tensor(name, shape, dtype, tuple(inputs), attrs)
        self._work += ops.SPECS[name].macs(op) or op.size * math.prod(attrs.get("kernel", ()))
        if self._work > limits.MAX_FOLDED_WORK:
            raise ConversionError(
                f"computing the model's constants passes the limit of {limits.MAX_FOLDED_WORK:,} "
                "operations. Export it with its constants folded."
            )
        folded = tensor.constant(ops.evaluate(name, [t.value for t in inputs], attrs, dtype))
        if inputs[0].is_shared and name == "view":
            folded.attrs = inputs[0].attrs
        steps: list[Array] = [t.steps for t in inputs if t.steps is not None]
        if ops.SPECS[name].moves_only and len(steps) == len(inputs) and not attrs.get("value"):
            folded.steps = ops.evaluate(name, steps, attrs, "float32")
        elif name == "mul" and len(steps) == 1:
            (factor,) = (operand.value for operand in inputs if operand.steps is None)
            folded.steps = steps[0] * np.abs(factor)
        return folded
