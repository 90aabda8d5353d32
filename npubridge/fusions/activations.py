"""Activations and norms, recognised in the forms that exporters write them."""

import math

from npubridge.ir.builder import Builder
from npubridge.ir.matching import close, constant_operand, peeled, private
from npubridge.ir.rewrite import rule
from npubridge.ir.tensor import Tensor

_MAX_FACTORS = 4
_TINY = 1e-6


def _factors(op: Tensor) -> tuple[list[Tensor], float]:
    """A product's run-time factors and its scalar one, through products that nothing else reads."""
    factors: list[Tensor] = []
    scalar, pending = 1.0, list(op.inputs)
    while pending:
        tensor = pending.pop()
        if tensor.is_constant and tensor.size == 1:
            scalar *= tensor.value.item()
        elif private(tensor, "mul") and len(factors) + len(pending) < _MAX_FACTORS:
            pending += tensor.inputs
        else:
            factors.append(tensor)
    return factors, scalar


def _gated(op: Tensor, *kinds: str) -> tuple[Tensor, Tensor, float, float] | None:
    """(x, gate, a, b) for a product that is x * (a * gate + b), with a gate of one of the kinds."""
    factors, scalar = _factors(op)
    if len(factors) != 2 or op.dtype != "float32":
        return None
    for x, other in (factors, factors[::-1]):
        gate, slope, offset = peeled(other)
        if private(gate, *kinds) and x.shape == op.shape:
            return x, gate, scalar * slope, scalar * offset
    return None


@rule("mul")
def hard_swish(b: Builder, op: Tensor) -> Tensor | None:
    """x * hard_sigmoid(x), and x * relu6(x + 3) / 6 in any order, become one op."""
    if (found := _gated(op, "hard_sigmoid", "clip")) is None:
        return None
    x, gate, height, base = found
    inner, slope, offset = peeled(gate.inputs[0])
    if gate.op == "clip":
        low, high = gate.attrs["low"], gate.attrs["high"]
    else:
        low, high = 0.0, 1.0
        slope, offset = (
            gate.attrs["slope"] * slope,
            gate.attrs["slope"] * offset + gate.attrs["offset"],
        )
    ramp = slope > 0 and close((low - offset) / slope, -3) and close((high - offset) / slope, 3)
    if inner is not x or not ramp or not close(height * low + base, 0):
        return None
    return _scaled(b, b.unary("hard_swish", x), height * (high - low))


@rule("mul", recognises_only=True)
def hard_sigmoid(b: Builder, op: Tensor) -> Tensor | None:
    """relu6(x + 3) / 6 becomes one op."""
    factor, gate = constant_operand(op, "mul"), op.inputs[0]
    if factor is None or factor.size != 1 or not private(gate, "clip") or gate.attrs["low"] != 0:
        return None
    x, slope, offset = peeled(gate.inputs[0])
    high = gate.attrs["high"]
    if not offset or not close(factor.item() * high, 1):
        return None
    return b.hard_sigmoid(x, slope / high, offset / high)


@rule("mul", recognises_only=True)
def swish(b: Builder, op: Tensor) -> Tensor | None:
    """x * sigmoid(x) becomes one op."""
    if (found := _gated(op, "sigmoid")) is None:
        return None
    x, gate, height, base = found
    return _scaled(b, b.unary("swish", x), height) if gate.inputs[0] is x and not base else None


def _polynomial(tensor: Tensor, x: Tensor, depth: int = 6) -> dict[int, float] | None:
    """The coefficients, by power, of a tensor that is a polynomial in x."""
    if tensor is x:
        return {1: 1.0}
    if tensor.is_constant:
        return {0: tensor.value.item()} if tensor.size == 1 else None
    if not depth or tensor.op not in ("add", "mul"):
        return None
    left, right = (_polynomial(operand, x, depth - 1) for operand in tensor.inputs)
    if left is None or right is None:
        return None
    products = [(i + j, p * q) for i, p in left.items() for j, q in right.items()]
    total: dict[int, float] = {}
    for power, value in products if tensor.op == "mul" else [*left.items(), *right.items()]:
        total[power] = total.get(power, 0.0) + value
    return total


@rule("mul")
def gelu(b: Builder, op: Tensor) -> Tensor | None:
    """The erf and tanh forms of GELU become one op."""
    if (found := _gated(op, "erf", "tanh")) is None:
        return None
    x, gate, height, base = found
    rate = math.sqrt(2 / math.pi)
    wanted = {1: math.sqrt(0.5)} if gate.op == "erf" else {1: rate, 3: 0.044715 * rate}
    terms = _polynomial(gate.inputs[0], x)
    if terms is None or terms.keys() != wanted.keys() or not close(height, base):
        return None
    if not all(close(terms[power], value) for power, value in wanted.items()):
        return None
    return _scaled(b, b.gelu(x, approximate=gate.op == "tanh"), 2 * height)


def _scaled(b: Builder, x: Tensor, factor: float) -> Tensor:
    return x if close(factor, 1) else b.mul(x, factor)


@rule("div")
def inverse_root(b: Builder, op: Tensor) -> Tensor | None:
    """Dividing by a square root becomes multiplying by RSQRT."""
    x, root = op.inputs
    return b.mul(x, b.unary("rsqrt", root.inputs[0])) if private(root, "sqrt") else None


@rule("mul", recognises_only=True)
def layer_norm(b: Builder, op: Tensor) -> Tensor | None:
    """(x - mean) / sqrt(variance + epsilon), and its RMS form, become one op."""
    for centred, root in (op.inputs, op.inputs[::-1]):
        if not private(root, "rsqrt") or centred.shape != op.shape:
            continue
        variance, slope, epsilon = peeled(root.inputs[0])
        if slope != 1 or epsilon < 0 or not private(variance, "mean"):
            continue
        square, axes = variance.inputs[0], variance.attrs["axes"]
        if not private(square, "mul") or square.inputs != (centred, centred):
            continue
        if centred.op == "sub" and len(centred.readers) == 2:
            x, mean = centred.inputs
            if mean.op == "mean" and mean.inputs == (x,) and mean.attrs["axes"] == axes:
                return b.normalize(x, axes, epsilon)
        return b.normalize(centred, axes, epsilon, centre=False)
    return None


@rule("div", "mul", quantized_only=True, recognises_only=True)
def l2_norm(b: Builder, op: Tensor) -> Tensor | None:
    """x over its length, with an epsilon too small for integers, becomes a norm."""

    def unguarded(tensor: Tensor) -> Tensor:
        guard = tensor.attrs["low"] if private(tensor, "clip") else -1.0
        if guard >= 0 and tensor.attrs["high"] < math.inf:
            return tensor
        if private(tensor, "add") and (addend := constant_operand(tensor, "add")) is not None:
            guard = addend.item() if addend.size == 1 else -1.0
        return tensor.inputs[0] if 0 <= guard <= _TINY else tensor

    x, length = op.inputs
    root = unguarded(length) if op.op == "div" else length
    if not private(root, "sqrt" if op.op == "div" else "rsqrt") or x.shape != op.shape:
        return None
    total = unguarded(root.inputs[0])
    if not private(total, "sum") or total.inputs[0].op != "mul" or total.inputs[0].inputs != (x, x):
        return None
    count, epsilon = x.size // total.size, 1e-24
    if total is not root.inputs[0]:
        guard = root.inputs[0]
        epsilon = guard.attrs["low"] if guard.op == "clip" else guard.inputs[1].value.item()
    unit = b.normalize(x, total.attrs["axes"], max(epsilon, 1e-24) / count, centre=False)
    return b.mul(unit, count**-0.5)


@rule("clip")
def merge_clips(b: Builder, op: Tensor) -> Tensor | None:
    """A clip of a clip becomes one."""
    inner = op.inputs[0]
    if not private(inner, "clip"):
        return None
    low, high = (
        min(max(inner.attrs[end], op.attrs["low"]), op.attrs["high"]) for end in ("low", "high")
    )
    return b.clip(inner.inputs[0], low, high)


@rule("clip")
def hoist_clip(b: Builder, op: Tensor) -> Tensor | None:
    """A clip moves above a max pool or a concat, to ops that can fuse it."""
    mover = op.inputs[0]
    if not private(mover, "max_pool", "concat"):
        return None
    if not all(private(part, "conv", "dense", "conv_transpose", "add") for part in mover.inputs):
        return None
    return b.like(mover, *(b.like(op, part) for part in mover.inputs))
