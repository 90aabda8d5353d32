"""Ops that work on each element alone."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from npubridge.ir.ops.spec import (
    ACTIVATIONS,
    USUAL,
    Builtin,
    Layout,
    OpSpec,
    Scales,
    activation,
    define,
    require,
    version,
)
from npubridge.ir.tensor import Array, Quant, Shape, Tensor

# erf(x) = 1 - poly(t) * exp(-x * x) with t = 1 / (1 + ERF_RATE * x), within 1.5e-7 for x >= 0
# (Abramowitz and Stegun, 7.1.26).
ERF_RATE = 0.3275911
ERF_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)


def broadcast_shape(*shapes: Shape, **_: object) -> Shape:
    extents = [set(column) - {1} or {1} for column in zip(*shapes, strict=True)]
    fits = all(len(extent) == 1 for extent in extents)
    require(fits, f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return tuple(extent.pop() for extent in extents)


def _define(
    name: str,
    function: Callable[..., Array],
    encode: str | Callable[[Tensor], Builtin] | None,
    kernels: Mapping[str, int] | None = None,
    **facts: Any,
) -> None:
    """`encode` may be the name of a builtin that has no options."""

    def plain(op: Tensor) -> Builtin:
        return Builtin(str(encode), op.inputs, version(op))

    encoder = plain if isinstance(encode, str) else encode
    define(
        OpSpec(name, broadcast_shape, function, Layout.ELEMENTWISE, encoder, kernels or {}, **facts)
    )


def _bare(function: Callable[..., Any]) -> Callable[..., Array]:
    """The function, deaf to attributes such as a fused clamp."""
    return lambda *arrays, **_: function(*arrays)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _erf(x: Array) -> Array:
    t = 1 / (1 + ERF_RATE * np.abs(x.astype(np.float64)))
    series = ERF_SERIES[0] * t
    for coefficient in ERF_SERIES[1:-1]:
        series += coefficient
        series *= t
    return np.asarray(np.copysign(1 - series * np.exp(-x * x), x))


def _gelu(x: Array, approximate: bool, **_: object) -> Array:
    if approximate:
        return np.asarray(x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)))
    return np.asarray(0.5 * x * (1 + _erf(x / math.sqrt(2))))


def _add_or_sub(name: str, int64_version: int) -> Callable[[Tensor], Builtin]:
    def encode(op: Tensor) -> Builtin:
        options = {**activation(op), "potScaleInt16": op.dtype != "int16"}
        table = f"{name.title()}Options"
        return Builtin(name, op.inputs, version(op, int64=int64_version), table, options)

    return encode


def _mul(op: Tensor) -> Builtin:
    builtin = Builtin("MUL", op.inputs, version(op, int64=5), "MulOptions", activation(op))
    first, second = (tensor.quant for tensor in op.inputs)
    if first and second and op.quant and first.scale * second.scale >= op.quant.scale:
        return replace(builtin, version=max(builtin.version, 3))
    return builtin


def _clip(op: Tensor) -> Builtin:
    name = ACTIVATIONS[op.attrs["low"], op.attrs["high"]]
    versions = {"RELU": {**USUAL, "uint8": 2}, "RELU6": USUAL}.get(name, {})
    return Builtin(name, op.inputs, versions.get(op.dtype, 1))


def _requantize(op: Tensor) -> Builtin:
    if op.dtype == "float32":
        versions = {"int8": 2, "int16": 3, "float16": 3}
        return Builtin("DEQUANTIZE", op.inputs, versions.get(op.inputs[0].dtype, 1))
    return Builtin("QUANTIZE", op.inputs, 2 if op.dtype == "int16" else 1)


def _cast(op: Tensor) -> Builtin:
    types = {op.dtype, op.inputs[0].dtype}
    return Builtin("CAST", op.inputs, 5 if "float16" in types else 3 if "int8" in types else 1)


_define("add", _bare(np.add), _add_or_sub("ADD", 4), USUAL, takes_clamp=True)
_define("sub", _bare(np.subtract), _add_or_sub("SUB", 4), {**USUAL, "int16": 5}, takes_clamp=True)
_define("mul", _bare(np.multiply), _mul, {**USUAL, "int16": 4}, takes_clamp=True)
# The quantized DIV kernels saturate some quotients that should round to zero.
_define("div", np.divide, lambda op: Builtin("DIV", op.inputs, 1, "DivOptions"))
_define("pow", np.power, "POW")
_define("floor_div", np.floor_divide, "FLOOR_DIV")
_define("floor_mod", np.mod, "FLOOR_MOD")
_define("maximum", np.maximum, "MAXIMUM", {**USUAL, "int16": 4}, scales=Scales.SAME)
_define("minimum", np.minimum, "MINIMUM", {**USUAL, "int16": 4}, scales=Scales.SAME)
_define("prelu", lambda x, slope: np.where(x < 0, x * slope, x), "PRELU", {"uint8": 1, "int8": 1})

for _name in (
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_not"),
):
    _define(_name, getattr(np, _name), _name.upper(), dtype=lambda *_: "bool")
_define("where", np.where, "SELECT_V2", dtype=lambda inputs, _: inputs[1].dtype)
_define("cast", lambda x, to: x.astype(to), _cast, dtype=lambda _, attrs: attrs["to"])

for _name in ("sin", "cos", "floor", "ceil", "round", "sign"):
    _define(_name, getattr(np, _name), _name.upper())
# tflite-runtime 2.14 has no int8 SQRT or LOG.
_define("sqrt", np.sqrt, "SQRT")
_define("log", np.log, "LOG")
_define("abs", np.abs, "ABS", {"int8": 2, "int16": 3})
_define("exp", _bare(np.exp), "EXP", {"int8": 2, "int16": 2}, saturates=True)
_define("rsqrt", _bare(lambda x: 1 / np.sqrt(x)), "RSQRT", {"int8": 2, "int16": 3}, saturates=True)
_define("erf", _erf, None)
_define("atan", np.arctan, None)

# `responds` ends where the output is within half a step of its limit.
_define(
    "sigmoid",
    _sigmoid,
    "LOGISTIC",
    USUAL,
    fixed_output=Quant("int8", 1 / 256, -128),
    responds=(-6.5, 6.5),
)
_define("tanh", np.tanh, "TANH", USUAL, fixed_output=Quant("int8", 1 / 128), responds=(-3.5, 3.5))
_define(
    "hard_swish",
    lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "HARD_SWISH",
    {"uint8": 1, "int8": 1},
    responds=(-3.0, math.inf),
)
_define(
    "gelu",
    _gelu,
    lambda op: Builtin(
        "GELU", op.inputs, version(op), "GeluOptions", {"approximate": op.attrs["approximate"]}
    ),
    {"uint8": 2, "int8": 2},
    responds=(-3.8, math.inf),
)
_define("swish", lambda x: x * _sigmoid(x), None, responds=(-6.5, math.inf))
_define("hard_sigmoid", lambda x, slope, offset: np.clip(slope * x + offset, 0, 1), None)
_define(
    "leaky_relu",
    lambda x, alpha: np.where(x < 0, x * alpha, x),
    lambda op: Builtin("LEAKY_RELU", op.inputs, version(op), "LeakyReluOptions", op.attrs),
    {"uint8": 1, "int8": 1, "int16": 2},
)
_define(
    "elu",
    lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "ELU",
    {"int8": 1},
    responds=(-7.0, math.inf),
)
_define("clip", lambda x, low, high: np.clip(x, low, high), _clip, USUAL)

# A scale that the source gave: the value is rounded to it, and no rule looks through it.
_define("pin", lambda x, quant: quant.decode(quant.encode(x)), None, USUAL, scales=Scales.SAME)
# The same real value in another type or scale.
_define("requantize", lambda x: x, _requantize, USUAL)
