"""Keeping apart the ops that Qualcomm's compiler takes, joins, and then gets wrong.

Each case gave wrong values in its emulator, with no error, or failed the whole compilation.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import with_axis
from npubridge.ir.tensor import QUANTIZED, Array, Tensor, constant, is_all
from npubridge.targets import facts
from npubridge.targets.finishing import forms
from npubridge.targets.target import Target
from npubridge.tflite.model import FileModel, Operator, operator_of

_MAX_RANK = 5
_USUAL_STRIDE = 2
_SHALLOW = 4  # channels, up to which the compiler has kernels of a special kind
_WINDOWS = f"{facts.CONVS} {facts.POOLS}".split()
_REDUCTIONS = ("MEAN", "REDUCE_MAX", "SUM")  # which it may compute as pools
Readers = Mapping[Tensor, list[Operator]]


def without_misjoins(file: FileModel, target: Target) -> FileModel:
    readers = file.readers()
    pads = (op for op in file.operators if op.name in ("PAD", "PADV2") and target.takes(op))
    risky = {op for op in pads if not _is_sound_padding(op, readers)}
    file = forms.applied(file, lambda op: _pad_as_concats if op in risky else None)
    file = forms.applied(
        file, lambda op: _with_spare_channel if op.name == "CONCATENATION" else None
    )
    makers = {op.output: op for op in file.operators if target.takes(op)}
    operators = []
    for op in map(_with_wider_kernel, file.operators):
        place = int(op.name == "BATCH_MATMUL")
        if (x := op.inputs[place]) in op.operands and _needs_copy(op, x, makers.get(x)):
            copy = _copy(x)
            operators.append(replace(operator_of(copy), sources=op.sources))
            op = replace(op, inputs=[*op.inputs[:place], copy, *op.inputs[place + 1 :]])
        operators.append(op)
    return replace(file, operators=operators)


def _needs_copy(op: Operator, x: Tensor, maker: Operator | None) -> bool:
    """Without a maker, x enters the partition."""
    if op.name == "BATCH_MATMUL":
        return maker is None and x.dtype == "int16" and not op.options["adjY"]
    if op.name != "RESHAPE":
        return False
    if maker is None:  # The sign bit comes out flipped.
        return x.rank == _MAX_RANK and x.dtype in ("int8", "int16") and bool(x.quant)
    # A convolution makes one pixel of a row, and the reshape a row of its channels.
    is_collapsed = (
        maker.name in facts.CONVS.split() and x.shape[1:3] == (1, 1) != maker.inputs[0].shape[1:3]
    )
    return is_collapsed and op.output.shape[-1:] != x.shape[-1:]


def _is_sound_padding(op: Operator, readers: Readers) -> bool:
    """Padding becomes that of the window op after it, which a pool leaves out of its result."""
    pads = _pads(op).max(axis=1)
    if _pads(op)[-1, 1]:
        return False
    lowest = QUANTIZED[op.output.dtype][0] if op.output.quant else np.finfo(np.float16).min

    def suits(window: Operator) -> bool:
        if window.name in _REDUCTIONS:
            return False
        if window.inputs[0] is not op.output or pads[0] or pads[3] or _is_nine_by_nine(window):
            return False
        if max(facts.strides(window)) > _USUAL_STRIDE or (pads[1:3] >= facts.kernel(window)).any():
            return False
        if window.name == "MAX_POOL_2D":
            return bool(_filling(op) <= lowest)
        return window.name != "AVERAGE_POOL_2D" and op.name == "PAD"

    return all(map(suits, _windows_on(op.output, readers)))


def _windows_on(x: Tensor, readers: Readers) -> Iterator[Operator]:
    for op in readers[x]:
        if op.name == "RESHAPE":
            yield from _windows_on(op.output, readers)
        elif op.name in (*_WINDOWS, *_REDUCTIONS):
            yield op


def _pads(op: Operator) -> Array:
    return op.inputs[1].value.reshape(-1, 2)


def _filling(op: Operator) -> float:
    """The value that it pads with, as it is stored."""
    if op.name == "PADV2":
        return float(op.inputs[2].value.item())
    return op.output.quant.zero if op.output.quant else 0.0


def _pad_as_concats(b: Builder, op: Operator) -> Tensor:
    x, quant = op.inputs[0], op.output.quant
    for axis, counts in enumerate(_pads(op).tolist()):
        before, after = (
            [constant(np.full(with_axis(x.shape, axis, n), _filling(op), x.dtype), quant)] * (n > 0)
            for n in counts
        )
        if before or after:
            shape = with_axis(x.shape, axis, x.shape[axis] + sum(counts))
            parts = (*before, x, *after)
            # Without the copy, it would make padding of these again.
            x = _copy(Tensor("concat", shape, x.dtype, parts, {"axis": axis}, quant=quant))
    return x


def _with_spare_channel(b: Builder, op: Operator) -> Tensor | None:
    """Channels that are padded on at the end can get other values than zero.

    With one more channel of another value, the compiler does not take them for padding.
    """
    *others, last = op.inputs
    quant, axis = op.output.quant, op.output.rank - 1
    zero, is_real = quant.zero if quant else 0, quant or last.dtype == "float32"
    if not is_real or op.options["axis"] != axis or not is_all(last, zero):
        return None
    spare = np.full(with_axis(last.shape, axis, 1), zero ^ 1, last.dtype)
    parts = (*others, constant(np.concatenate([last.value, spare], axis), quant))
    joined = replace(b.op("concat", *parts, axis=axis), quant=quant)
    return replace(b.op("slice", joined, ranges=tuple(map(range, op.output.shape))), quant=quant)


def _with_wider_kernel(op: Operator) -> Operator:
    """A padded 9x9 convolution of an image goes wrong, where an 11x11 one does not."""
    if op.name != "CONV_2D" or not _is_nine_by_nine(op) or facts.is_valid_padding(op):
        return op
    x, weight, bias = op.inputs
    if not weight.quant:
        return op
    data = np.pad(weight.value, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=weight.quant.zero)
    wider = replace(weight, shape=data.shape, data=data)
    return replace(op, inputs=[x, wider, bias])


def _is_nine_by_nine(op: Operator) -> bool:
    return facts.kernel(op) == (9, 9) and 1 < op.inputs[0].shape[3] <= _SHALLOW


def _copy(x: Tensor) -> Tensor:
    """The compiler sees through a sum with zero, but not through this."""
    value = np.full((1,) * x.rank, _lowest(x), x.dtype)
    return Tensor("maximum", x.shape, x.dtype, (x, constant(value, x.quant)), quant=x.quant)


def _lowest(x: Tensor) -> float:
    return QUANTIZED[x.dtype][0] if x.quant else -np.inf
