"""Exact forms for the CPU ops that TFLite Micro lacks, and for ops that crash Vela."""

from dataclasses import replace
from functools import reduce

import numpy as np

from npubridge.ir.builder import Builder
from npubridge.ir.tensor import MAX_RANK, Tensor
from npubridge.targets import facts
from npubridge.targets.arm.micro import TFLITE_MICRO
from npubridge.targets.finishing import forms, order, ports
from npubridge.targets.finishing.editing import requantized
from npubridge.targets.target import Target
from npubridge.tflite.model import FileModel, Operator

_MAX_FACTORS = 64
_EXACT_IN_FLOAT = ("bool", "int8", "int16")


def for_micro(file: FileModel, target: Target) -> FileModel:
    file = ports.bools_as_int8(ports.int64_as_int32(file))
    return order.for_least_memory(_decomposed(file, target))


def _decomposed(file: FileModel, target: Target) -> FileModel:
    is_u85 = str(target.accelerator).startswith("ethos-u85")
    readers, shared = file.readers(), set()
    for op in file.operators:
        if op.name == "RESHAPE" and (op.inputs[0] in shared or len(readers[op.inputs[0]]) > 1):
            shared.add(op.output)
    resized = {op.output for op in file.operators if op.name in facts.RESIZES.split()}
    from_npu = {op.output for op in file.operators if not target.refusal(op)}

    def form_of(op: Operator) -> forms.Form | None:
        # Vela cannot parse these two unless they are quantized, even to leave them on the CPU.
        if op.name in ("ARG_MAX", "HARD_SWISH"):
            return _FORMS[op.name]
        # For the U55 and U65, it crashes on a REDUCE_MIN before a QUANTIZE, where a tensor with
        # other readers is reshaped to rank 5, and where a resize writes into a part of a batch.
        if op.output.quant and not is_u85:
            if op.name == "REDUCE_MIN":
                return forms.minimum_as_maximum
            if op.output in shared and op.output.rank > MAX_RANK >= op.inputs[0].rank:
                return _reshape_of_copy
            if op.name == "CONCATENATION" and op.options["axis"] == 0 and resized & {*op.inputs}:
                return _stacked_as_rows
        # Vela does not turn the U85's own true into 1 where a CPU op reads it.
        is_truth = op.name == "CAST" and op.inputs[0].dtype == "bool"
        if is_truth and op.inputs[0] in from_npu and op.output not in from_npu:
            return lambda b, op: b.op("cast", b.cast(op.inputs[0], "int32"), to=op.output.dtype)
        return None if TFLITE_MICRO.has_kernel(op) else _FORMS.get(op.name)

    return forms.applied(file, form_of)


def _reshape_of_copy(b: Builder, op: Operator) -> Tensor:
    assert op.output.quant is not None
    return b.op("reshape", forms.times(op.inputs[0], 1, op.output.quant), shape=op.output.shape)


def _stacked_as_rows(b: Builder, op: Operator) -> Tensor:
    def reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return x if x.shape == shape else replace(b.op("reshape", x, shape=shape), quant=x.quant)

    rows = [reshaped(x, (1, x.shape[0] * x.shape[1], *x.shape[2:])) for x in op.inputs]
    return reshaped(replace(b.op("concat", *rows, axis=1), quant=op.output.quant), op.output.shape)


def _quantize(b: Builder, op: Operator) -> Tensor | None:
    quant = op.output.quant
    if quant is None or quant.dtype != "uint8":
        return None
    return requantized(requantized(op.inputs[0], quant.as_type("int8")), quant)


def _arg_max(b: Builder, op: Operator) -> Tensor | None:
    x, (axis,) = op.inputs[0], facts.reduced_axes(op)
    if x.quant:
        return None
    negated = b.mul(x, -1) if x.dtype in ("float32", "int32") else b.mul(b.cast(x, "float32"), -1)
    return b.op("arg_min", negated, axis=axis, keep=False, to=op.output.dtype)


def _hard_swish(b: Builder, op: Operator) -> Tensor | None:
    x = op.inputs[0]
    if x.quant:
        return None
    ramp = b.op("add", x, b.constant(np.full((1,) * x.rank, 3.0)), clamp=(0.0, 6.0))
    return b.mul(b.mul(x, ramp), 1 / 6)


def _sign(b: Builder, op: Operator) -> Tensor:
    x = op.inputs[0]
    above, below = (b.cast(b.binary(name, x, 0), x.dtype) for name in ("greater", "less"))
    return b.sub(above, below)


def _pow(b: Builder, op: Operator) -> Tensor | None:
    base, exponent = op.inputs
    if base.dtype != "float32":
        return None
    if base.is_constant:
        is_positive = (base.value > 0).all()
        return b.unary("exp", b.mul(exponent, b.unary("log", base))) if is_positive else None
    if not exponent.is_constant:
        return None
    powers = np.unique(exponent.value)
    # For such exponents, a negative base gives NaN in both forms.
    if (powers != powers.round()).all():
        return b.unary("exp", b.mul(b.unary("log", base), exponent))
    if len(powers) > 1 or not 1 <= abs(powers[0]) <= _MAX_FACTORS or base.shape != op.output.shape:
        return None
    if powers[0] == 1:
        return b.op("reshape", base, shape=base.shape)
    product = reduce(b.mul, [base] * int(abs(powers[0])))
    return b.op("div", b.constant(np.ones((1,) * base.rank)), product) if powers[0] < 0 else product


def _select(b: Builder, op: Operator) -> Tensor | None:
    condition, chosen, otherwise = op.inputs
    if op.output.dtype == "bool":
        rejected = b.binary("logical_and", b.unary("logical_not", condition), otherwise)
        return b.binary("logical_or", b.binary("logical_and", condition, chosen), rejected)
    if op.output.dtype != "int32":
        return None
    ones = b.cast(condition, "int32")
    return b.add(b.mul(ones, chosen), b.mul(b.sub(1, ones), otherwise))


def _in_float(b: Builder, op: Operator) -> Tensor | None:
    """An op that moves or selects small integers, between two casts."""
    x, *others = op.inputs
    if x.quant or x.dtype not in _EXACT_IN_FLOAT:
        return None
    real = b.cast(x, "float32")
    if op.name == "TRANSPOSE":
        return b.cast(b.op("transpose", real, perm=facts.ints(op, 1)), x.dtype)
    if op.name == "GATHER":
        return b.cast(b.op("gather", real, others[0], axis=op.options["axis"]), x.dtype)
    name = "max" if op.name == "REDUCE_MAX" else "min"
    return b.cast(b.op(name, real, axes=facts.ints(op, 1)), x.dtype)


_FORMS: dict[str, forms.Form] = {
    "ARG_MAX": _arg_max,
    "FLOOR_DIV": forms.floor_div,
    "FLOOR_MOD": forms.floor_mod,
    "HARD_SWISH": _hard_swish,
    "POW": _pow,
    "QUANTIZE": _quantize,
    "REDUCE_PROD": forms.product_in_halves,
    "SELECT_V2": _select,
    "SIGN": _sign,
    **dict.fromkeys(("GATHER", "REDUCE_MAX", "REDUCE_MIN", "TRANSPOSE"), _in_float),
}
