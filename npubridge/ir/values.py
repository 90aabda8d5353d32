"""What a tensor can hold, derived forwards, and what becomes of its fills, derived backwards.

A fill is a value such as -1e9 or minus infinity, which hides an element and measures nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npubridge.ir.bounds import hull
from npubridge.ir.ops import evaluate, is_elementwise, is_move
from npubridge.ir.program import upstream
from npubridge.ir.tensor import Array, Interval, Tensor

VAST = 1000.0  # a score that is lowered by this much is hidden, whatever it was
HIDDEN = -65536.0  # what stands for minus infinity in an integer file; a range ends far above it
NO_FILLS: Interval = (0.0, 0.0)
_GAP = 30.0  # a fill is this many times the values beside it
_LARGEST_TABLE = 2**22  # elements; a larger one is an embedding
ROUNDINGS = ("floor", "ceil", "round", "floor_div", "sign")
_KEEP_WHOLE = ("add", "sub", "mul", "floor_mod", "abs", "sum", "cumsum", "clip", "cast")
_CHOOSE = ("where", "blend", "maximum", "minimum", "max", "min", "max_pool", "top_values", "gather")
SINGULAR = ("div", "log", "rsqrt", "sqrt", "pow", "exp")


@dataclass(frozen=True)
class Switch:
    """Each element is one of two `values`, as the same element of `base` is one of `given`."""

    base: Tensor
    given: Interval
    values: Interval
    is_assumed: bool  # it holds only if an input has nothing but zeros and ones

    @property
    def fills(self) -> Interval:
        return fills_of(np.array(self.values))


@dataclass(frozen=True)
class Values:
    """The defaults are those of a layer's result: finite real numbers."""

    fills: Interval = NO_FILLS  # the lowest and the highest
    is_finite: bool = True  # but for its fills
    is_whole: bool = False
    is_counted: bool = False  # it follows from whole numbers and constants alone
    inputs: frozenset[str] | None = None  # those that it follows from with no layer between
    switch: Switch | None = None
    is_byte: bool = False  # it is whole, and eight bits hold it


class Analysis:
    """Its answers hold until the graph is changed."""

    def __init__(self, seen: Callable[[Tensor], Interval] = lambda _: NO_FILLS) -> None:
        """`seen` gives the extremes that samples gave a float input, which may be fills."""
        self._seen = seen
        self._values: dict[Tensor, Values] = {}
        self._gains: dict[Tensor, float] = {}

    def __getitem__(self, x: Tensor) -> Values:
        def is_known(t: Tensor) -> bool:
            if t not in self._values and not _follows_operands(t):
                self._values[t] = self._start(t)
            return t in self._values

        for op in upstream([x], is_known):
            self._values[op] = _transferred(op, [self._values[t] for t in op.inputs])
        return self._values[x]

    def _start(self, x: Tensor) -> Values:
        is_whole = x.dtype != "float32"
        if x.data is not None:
            if is_whole or not 0 < x.size <= _LARGEST_TABLE:
                return Values(is_whole=is_whole, is_counted=True, inputs=frozenset())
            is_whole = (np.rint(x.data) == x.data).all()
            is_finite = not np.isnan(x.data).any()
            return Values(fills_of(x.data), is_finite, bool(is_whole), True, frozenset())
        if x.op != "input":
            return Values(is_whole=is_whole, is_counted=is_whole)
        low, high = NO_FILLS if is_whole else self._seen(x)
        fills = (low, 0.0) if low < -VAST and abs(high) * _GAP < -low else NO_FILLS
        switch = Switch(x, (0, 1), (0, 1), x.dtype != "bool")
        names, is_byte = frozenset([x.attrs["name"]]), x.dtype in ("int8", "uint8")
        return Values(fills, is_whole, is_whole, is_whole, names, switch, is_byte)

    def absorption(self, x: Tensor) -> float:
        """The least factor with which x reaches ops that ignore whatever is vastly negative.

        It is zero if any reader would notice how vast a fill is.
        """
        if x not in self._gains:
            gains = [self._through(x, op) for op in x.readers]
            is_one_way = gains and (min(gains) > 0 or max(gains) < 0)
            self._gains[x] = min(gains, key=abs) if is_one_way else 0.0
        return self._gains[x]

    def _through(self, x: Tensor, op: Tensor) -> float:
        if op.op in ("softmax", "exp", "max", "max_pool", "sigmoid"):
            return 1.0
        factor, other = 0.0, op.inputs[-1]
        if op.op == "mul" and other.is_constant:
            ends = float(other.value.min()), float(other.value.max())
            factor = min(ends, key=abs) if ends[0] * ends[1] > 0 else 0.0
        elif op.op == "sub":
            factor = -1.0 if x is other else 1.0
        elif op.op == "add":  # One vast number can cancel another.
            factor = float(
                not other.is_constant or other.size > 1 or abs(other.value.item()) < VAST
            )
        elif op.op in ("where", "minimum", "maximum", "log_softmax") or is_move(op):
            factor = float(x.dtype == "float32")
        return factor and factor * self.absorption(op)


def is_local(op: Tensor) -> bool:
    """Whether each result follows from one element of each operand, as in an outer product."""
    if op.op == "matmul":
        return op.inputs[0].shape[-1] == 1
    if op.op in ("dense", "conv"):
        return op.inputs[1].size == op.shape[-1] and op.inputs[0].shape[-1] == 1
    return op.op != "pin" and (is_elementwise(op) or is_move(op) or op.op == "gather")


def _follows_operands(op: Tensor) -> bool:
    return bool(op.inputs) and (op.op in (*_KEEP_WHOLE, *_CHOOSE, "log_softmax") or is_local(op))


def _transferred(op: Tensor, given: Sequence[Values]) -> Values:
    own = given[1:] if op.op == "where" else given[:1] if op.op == "gather" else given
    numbers = [op.attrs.get(key, 0.0) for key in ("value", "low", "high")]
    numbers += op.attrs.get("clamp", ())
    keeps_whole = op.op in (*_KEEP_WHOLE, *_CHOOSE) or is_move(op)
    keeps_whole &= all(math.isinf(number) or number % 1 == 0 for number in numbers)
    is_whole = op.dtype != "float32" or op.op in ROUNDINGS
    is_whole |= keeps_whole and all(each.is_whole for each in own)
    names = [each.inputs for each in given if each.inputs is not None]
    values = Values(
        _fills(op, given) if op.dtype == "float32" else NO_FILLS,
        op.dtype != "float32" or (op.op not in SINGULAR and all(each.is_finite for each in own)),
        is_whole,
        is_whole or (op.op != "gather" and all(each.is_counted for each in given)),
        frozenset[str]().union(*names) if is_local(op) and len(names) == len(given) else None,
        _switch(op, given),
        (is_move(op) or op.op in (*_CHOOSE, "cast")) and all(each.is_byte for each in own),
    )
    if values.switch and not values.switch.is_assumed:
        return replace(values, fills=values.switch.fills)
    if op.op in ("max", "max_pool"):  # A fill wins only where all else is hidden too.
        is_finite = values.is_finite and not values.fills[0]
        return replace(values, fills=(0.0, values.fills[1]), is_finite=is_finite)
    return values


def _switch(op: Tensor, given: Sequence[Values]) -> Switch | None:
    switches = [each.switch for t, each in zip(op.inputs, given, strict=True) if not t.is_constant]
    first = switches[0] if switches else None
    if op.op == "gather" and op.inputs[0].is_constant and op.inputs[0].size == 2:
        pair = _pair(op.inputs[0].value)
        return Switch(op, pair, pair, False)
    # Comparing tells other numbers apart than zero and one.
    if op.dtype == "bool" and not (op.op == "cast" and first and {*first.values} == {0, 1}):
        return Switch(op, (0, 1), (0, 1), False)
    if not first or not all(each and each.base is first.base for each in switches):
        return None
    if is_move(op) and len(op.inputs) == 1 and op.op != "pad":
        return Switch(op, first.values, first.values, first.is_assumed)
    if not is_elementwise(op) or any(t.is_constant and t.size > 1 for t in op.inputs):
        return None
    arrays = [
        np.array(each.switch.values, t.dtype) if each.switch else t.value.ravel()
        for t, each in zip(op.inputs, given, strict=True)
    ]
    return replace(first, values=_pair(evaluate(op.op, arrays, op.attrs, op.dtype)))


def _pair(array: Array) -> Interval:
    return float(array.flat[0]), float(array.flat[1])


def fills_of(array: Array) -> Interval:
    """Values that stand far apart from all others, of which there are some."""
    if not (array.min() <= -VAST or array.max() >= VAST):
        return NO_FILLS
    sizes = np.abs(array)
    is_vast = sizes >= VAST
    is_two_sided = array.size == 2 and array.min() < 0 < array.max()  # as a minimum's mask is
    beside = sizes[~is_vast].max(initial=0) if not is_vast.all() or is_two_sided else math.inf
    if beside * _GAP > sizes[is_vast].min() and np.isfinite(array).all():
        return NO_FILLS
    return _vast((float(array.min()), float(array.max())))


def _vast(ends: Interval) -> Interval:
    return min(ends) if min(ends) <= -VAST else 0.0, max(ends) if max(ends) >= VAST else 0.0


def _fills(op: Tensor, given: Sequence[Values]) -> Interval:
    fills = [each.fills for each in given]
    if op.op in ("minimum", "maximum"):
        choose, (lows, highs) = min if op.op == "minimum" else max, zip(*fills, strict=True)
        return choose(lows), choose(highs)
    if op.op in _CHOOSE or is_move(op):
        # A constant that stands beside run-time values needs no small values of its own.
        beside = [t.value for t in op.inputs if t.is_constant and op.op != "gather"]
        alone = [float(each.flat[0]) for each in beside if each.min() == each.max()]
        return _vast(hull([*fills, *((n, n) for n in [*alone, op.attrs.get("value", 0.0)])]))
    if op.op in ("add", "sub"):
        # What would be a mask if an input were zeros and ones is one, if it joins a layer's result.
        if any(each.inputs is None for each in given):
            fills = [each.switch.fills if each.switch else each.fills for each in given]
        (low, high), other = fills[0], fills[1] if op.op == "add" else (-fills[1][1], -fills[1][0])
        with np.errstate(over="ignore"):
            found = float(np.float32(low + other[0])), float(np.float32(high + other[1]))
    elif op.op == "mul" and op.inputs[1].is_constant and fills[0] != NO_FILLS:
        factors = float(op.inputs[1].value.min()), float(op.inputs[1].value.max())
        products = [end * factor for end in fills[0] for factor in factors if end and factor]
        found = min(products, default=0.0), max(products, default=0.0)
    elif op.op in ("clip", "cast", "log_softmax"):
        found = fills[0]
    else:
        return NO_FILLS
    low, high = op.attrs.get("clamp") or (
        op.attrs.get("low", -np.inf),
        op.attrs.get("high", np.inf),
    )
    return _vast((max(found[0], min(low, 0.0)), min(found[1], max(high, 0.0))))
