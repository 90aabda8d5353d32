"""Ops that combine the elements along some axes. All keep the rank, so layouts pass through."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from npubridge.ir.ops.spec import (
    EIGHT_BIT,
    USUAL,
    Builtin,
    Layout,
    OpSpec,
    Scales,
    define,
    same_shape,
    version,
    with_axis,
)
from npubridge.ir.tensor import Array, Quant, Shape, Tensor, integers


def _reduced(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def _define_reduction(
    name: str,
    function: Callable[..., Any],
    builtin: str,
    kernels: Mapping[str, int],
    scales: Scales = Scales.FREE,
) -> None:
    def encode(op: Tensor) -> Builtin:
        inputs = [op.inputs[0], integers(op.attrs["axes"])]
        return Builtin(builtin, inputs, version(op), "ReducerOptions", {"keepDims": True})

    def evaluate(x: Array, axes: Shape) -> Array:
        return np.asarray(function(x, axes, keepdims=True))

    define(OpSpec(name, _reduced, evaluate, Layout.ANY, encode, kernels, scales))


_define_reduction("mean", np.mean, "MEAN", USUAL)
_define_reduction("sum", np.sum, "SUM", {**EIGHT_BIT, "int16": 2})
_define_reduction("max", np.max, "REDUCE_MAX", USUAL, Scales.SAME)
_define_reduction("min", np.min, "REDUCE_MIN", USUAL, Scales.SAME)
_define_reduction("prod", np.prod, "REDUCE_PROD", {})


def _define_arg(name: str, function: Callable[..., Any]) -> None:
    def encode(op: Tensor) -> Builtin:
        inputs = [op.inputs[0], integers([op.attrs["axis"]])]
        options = {"outputType": {"int32": 2, "int64": 4}[op.dtype]}
        table = f"{name.title().replace('_', '')}Options"
        return Builtin(name.upper(), inputs, version(op, bool=3), table, options)

    # The builtin drops the axis, so lowering clears `keep` and adds a reshape.
    def shape(old: Shape, axis: int, keep: bool, **_: object) -> Shape:
        return with_axis(old, axis, 1) if keep else (*old[:axis], *old[axis + 1 :])

    define(
        OpSpec(
            name,
            shape,
            lambda x, axis, keep, to: function(x, axis, keepdims=keep),
            Layout.ANY,
            encode,
            EIGHT_BIT,
            dtype=lambda _, attrs: attrs["to"],
        )
    )


_define_arg("arg_max", np.argmax)
_define_arg("arg_min", np.argmin)


def _top_indices(x: Array, k: int) -> Array:
    return np.argsort(-x.astype(np.float64), axis=-1, kind="stable")[..., :k]


def _top_k(op: Tensor) -> Builtin:
    results = (None, "int32") if op.op == "top_values" else (op.inputs[0].dtype, None)
    return Builtin("TOPK_V2", [op.inputs[0], integers(op.attrs["k"])], results=results)


define(
    OpSpec(
        "top_values",
        lambda shape, k: (*shape[:-1], k),
        lambda x, k: np.take_along_axis(x, _top_indices(x, k), -1),
        Layout.LAST,
        _top_k,
    )
)
define(
    OpSpec(
        "top_indices",
        lambda shape, k: (*shape[:-1], k),
        _top_indices,
        Layout.LAST,
        _top_k,
        dtype=lambda *_: "int32",
    )
)
define(
    OpSpec(
        "cumsum",
        same_shape,
        lambda x, axis: np.cumsum(x, axis),
        Layout.ANY,
        lambda op: Builtin(
            "CUMSUM", [op.inputs[0], integers(op.attrs["axis"])], 1, "CumsumOptions"
        ),
    )
)


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


define(
    OpSpec(
        "softmax",
        same_shape,
        lambda x: np.exp(_log_softmax(x)),
        Layout.LAST,
        lambda op: Builtin("SOFTMAX", op.inputs, version(op), "SoftmaxOptions", {"beta": 1.0}),
        USUAL,
        fixed_output=Quant("int8", 1 / 256, -128),
    )
)
define(
    OpSpec(
        "log_softmax",
        same_shape,
        _log_softmax,
        Layout.LAST,
        lambda op: Builtin("LOG_SOFTMAX", op.inputs, version(op)),
        EIGHT_BIT,
        fixed_output=Quant("int8", 16 / 256, 127),
    )
)


def _normalize(
    x: Array, *metric: Array, axes: Shape, epsilon: float, centre: bool, **_: object
) -> Array:
    centred = x - x.mean(axes, keepdims=True) if centre else x
    variance = np.square(centred).mean(axes, keepdims=True)
    if metric:
        directions, signs = metric
        variance = variance + np.square(x @ directions.T) @ signs[:, None] / x.shape[-1]
    return np.asarray(centred / np.sqrt(np.maximum(variance, 0) + epsilon))


# The core of layer, group, instance and RMS normalization. Where x is stored in another basis,
# two more operands, directions and signs, add what its squared length lacks in that basis.
# `spread` is the lowest and highest root mean square that samples gave, and asks for two passes.
define(OpSpec("normalize", same_shape, _normalize, Layout.ANY))
