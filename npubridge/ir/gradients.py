"""Gradients of a lowered float program, by numpy: how far an error in a tensor reaches."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from npubridge.ir.ops import SPECS, Layout, evaluate
from npubridge.ir.ops.linear import groups
from npubridge.ir.ops.spatial import resize_weights, windows
from npubridge.ir.shuffle import inverse
from npubridge.ir.tensor import Array, Tensor

# (op, the operand's position, the inputs' values, the result, the result's gradient)
Backward = Callable[[Tensor, int, Sequence[Array], Array, Array], Array]
_STEP = 1e-3  # of a numerical derivative, relative to the value


def through_clamp(op: Tensor, result: Array, gradient: Array) -> Array:
    if "clamp" not in op.attrs:
        return gradient
    low, high = op.attrs["clamp"]
    return np.asarray(gradient * ((low < result) & (result < high)))


def define_gradient(name: str, rule: Backward) -> None:
    """For an op that is defined outside the IR."""
    _RULES[name] = rule


def has_gradient(name: str) -> bool:
    return name in _RULES or SPECS[name].moves_only or SPECS[name].layout is Layout.ELEMENTWISE


def backward(
    op: Tensor, index: int, inputs: Sequence[Array], result: Array, gradient: Array
) -> Array:
    """The gradient of one operand, from that of the result before its clamp."""
    assert has_gradient(op.op), f"{op} has no rule for its gradient"
    function = _RULES.get(op.op, _moved if SPECS[op.op].moves_only else _elementwise)
    with np.errstate(all="ignore"):
        found = function(op, index, inputs, result, gradient)
    shape = inputs[index].shape
    spread = tuple(axis for axis, n in enumerate(shape) if n == 1 and found.shape[axis] > 1)
    return np.broadcast_to(found.sum(spread, keepdims=True) if spread else found, shape)


def _elementwise(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    attrs = {key: value for key, value in op.attrs.items() if key != "clamp"}
    step = np.float32(_STEP) * (np.abs(xs[index]) + np.float32(1e-3))
    above, below = (
        evaluate(op.op, [*xs[:index], xs[index] + each, *xs[index + 1 :]], attrs, "float32")
        for each in (step, -step)
    )
    return np.asarray(g * np.nan_to_num((above - below) / (2 * step), posinf=0, neginf=0))


def _moved(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    """The op moves the elements' numbers, which shows where each gradient belongs."""
    size = xs[index].size
    numbers = [
        np.arange(1, size + 1).reshape(x.shape) if i == index else np.zeros(x.shape, int)
        for i, x in enumerate(xs)
    ]
    if op.op in ("gather", "write", "update_slice"):
        numbers[-1] = xs[-1]
    attrs = {**op.attrs, "value": 0} if op.op == "pad" else op.attrs
    places = evaluate(op.op, numbers, attrs, "int64").ravel()
    return np.bincount(places, g.ravel(), size + 1)[1:].reshape(xs[index].shape).astype(np.float32)


def _product(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    """The product of the other factors, which a zero among them must not turn into 0 / 0."""
    is_zero = xs[0] == 0
    factors, axes = np.where(is_zero, 1, xs[0]), op.attrs["axes"]
    others_are_nonzero = is_zero.sum(axes, keepdims=True) == is_zero
    return np.asarray(g * factors.prod(axes, keepdims=True) / factors * others_are_nonzero)


def _cumsum(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    axis = op.attrs["axis"]
    return np.flip(np.flip(g, axis).cumsum(axis), axis)


def _top_values(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    sent = np.zeros_like(xs[0])
    np.put_along_axis(sent, evaluate("top_indices", xs, op.attrs, "int64"), g, -1)
    return sent


def _gelu(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    """That of the tanh form, which is within 0.001 of the other and far quicker."""
    rate, square = math.sqrt(8 / math.pi), xs[0] * xs[0] * 0.044715
    gate = 1 / (1 + np.exp(xs[0] * (1 + square) * -rate))
    return np.asarray(g * gate * (1 + xs[0] * (1 - gate) * (1 + 3 * square) * rate))


def _concat(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    ends = np.cumsum([x.shape[op.attrs["axis"]] for x in xs])
    return np.split(g, ends[:-1], op.attrs["axis"])[index]


def _matmul(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    left, right = xs
    if not index:
        return np.asarray(g @ (right if op.attrs["transposed"] else right.swapaxes(-1, -2)))
    return np.asarray(
        g.swapaxes(-1, -2) @ left if op.attrs["transposed"] else left.swapaxes(-1, -2) @ g
    )


def _scattered(
    op: Tensor, x: Array, kernel: Sequence[int], tap: Callable[[int, int], Array]
) -> Array:
    """The sum of what each position of a window sends back."""
    (top, bottom), (left, right) = op.attrs["pads"]
    (down, across), (dy, dx) = op.attrs["strides"], op.attrs.get("dilations", (1, 1))
    full = np.zeros(
        (len(x), top + x.shape[1] + bottom, left + x.shape[2] + right, x.shape[3]), x.dtype
    )
    for row, column in np.ndindex(*kernel):
        cells = full[:, row * dy :: down, column * dx :: across]
        cells[:, : op.shape[1], : op.shape[2]] += tap(row, column)
    return full[:, top : top + x.shape[1], left : left + x.shape[2]]


def _conv(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    (x, weight, _), count = xs, groups(op)
    rows = g.reshape(-1, count, len(weight) // count).swapaxes(0, 1)

    def tap(row: int, column: int) -> Array:
        own = weight[:, row, column]
        if own.shape == (count, 1):
            return np.asarray(g * own.ravel())
        sent = rows @ own.reshape(count, -1, own.shape[1])
        return np.asarray(sent.swapaxes(0, 1).reshape(*g.shape[:3], -1))

    return _scattered(op, x, weight.shape[1:3], tap)


def _conv_transpose(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    patches = windows(g, xs[1].shape[1:3], op.attrs["strides"], op.attrs["pads"])
    return np.tensordot(patches, xs[1], ((3, 4, 5), (1, 2, 0)))


def _pool(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    kernel, strides, pads = (op.attrs[key] for key in ("kernel", "strides", "pads"))
    if op.op == "average_pool":
        # Padding is left out of the divisor.
        counts = windows(np.ones_like(xs[0][:1, :, :, :1]), kernel, strides, pads).sum((3, 4))
        return _scattered(op, xs[0], kernel, lambda *_: g / counts)
    seen = windows(xs[0], kernel, strides, pads, fill=-np.inf)
    return _scattered(op, xs[0], kernel, lambda row, column: g * (seen[:, :, :, row, column] == y))


def _resize(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    mode = {key: op.attrs[key] for key in ("nearest", "corners", "half_pixel")}
    rows, columns = (resize_weights(xs[0].shape[i], y.shape[i], **mode) for i in (1, 2))
    return np.asarray(np.einsum("nyxc,yh,xw->nhwc", g, rows, columns, optimize=True))


def _extreme(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    wins = xs[0] == y
    return np.asarray(wins * (g / wins.sum(op.attrs["axes"], np.float32, keepdims=True)))


_RULES: dict[str, Backward] = {
    "add": lambda op, index, xs, y, g: g,
    "sub": lambda op, index, xs, y, g: -g if index else g,
    "mul": lambda op, index, xs, y, g: g * xs[1 - index],
    "exp": lambda op, index, xs, y, g: g * y,
    "sigmoid": lambda op, index, xs, y, g: g * y * (1 - y),
    "rsqrt": lambda op, index, xs, y, g: g * y * y * y * np.float32(-0.5),
    "pin": lambda op, index, xs, y, g: g,
    "reshape": lambda op, index, xs, y, g: g.reshape(xs[0].shape),
    "transpose": lambda op, index, xs, y, g: g.transpose(inverse(op.attrs["perm"])),
    "concat": _concat,
    **dict.fromkeys(("gather", "write", "update_slice"), _moved),
    "blend": lambda op, index, xs, y, g: g * (xs[2] if index else ~xs[2]),
    "sum": lambda op, index, xs, y, g: g,
    "mean": lambda op, index, xs, y, g: g * np.float32(y.size / xs[0].size),
    "prod": _product,
    "cumsum": _cumsum,
    "top_values": _top_values,
    "gelu": _gelu,
    "hard_swish": lambda op, index, xs, y, g: (
        g * np.where(np.abs(xs[0]) < 3, xs[0] / 3 + np.float32(0.5), xs[0] > 0)
    ),
    "max": _extreme,
    "min": _extreme,
    "softmax": lambda op, index, xs, y, g: y * (g - (g * y).sum(-1, keepdims=True)),
    "log_softmax": lambda op, index, xs, y, g: g - np.exp(y) * g.sum(-1, keepdims=True),
    "dense": lambda op, index, xs, y, g: g @ xs[1],
    "matmul": _matmul,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _pool,
    "average_pool": _pool,
    "resize": _resize,
}
