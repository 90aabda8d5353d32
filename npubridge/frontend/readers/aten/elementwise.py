"""Arithmetic, comparisons, casts and activations."""

import math
from collections.abc import Callable
from typing import Any

import torch

from npubridge.frontend.readers.aten import quantized
from npubridge.frontend.readers.aten.rules import (
    OWN_DOMAIN,
    TRAINING,
    Call,
    UnsupportedError,
    rule,
)

_UNARY = {
    "abs": "Abs", "acos": "Acos", "acosh": "Acosh", "asin": "Asin", "asinh": "Asinh",
    "atan": "Atan", "atanh": "Atanh", "cos": "Cos", "cosh": "Cosh", "erf": "Erf", "exp": "Exp",
    "hardswish": "HardSwish", "log": "Log", "mish": "Mish", "neg": "Neg",
    "reciprocal": "Reciprocal", "selu": "Selu", "sgn": "Sign",
    "sigmoid": "Sigmoid", "sign": "Sign", "sin": "Sin", "sinh": "Sinh", "sqrt": "Sqrt",
    "tan": "Tan", "tanh": "Tanh",
}  # fmt: skip
_FORMULAS: dict[str, Callable[[Any], Any]] = {
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "silu": lambda x: x * x.sigmoid(),
    "log1p": lambda x: (x + 1).log(),
    "expm1": lambda x: x.exp() - 1,
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "erfc": lambda x: 1 - x.erf(),
    "log_sigmoid": lambda x: -torch.nn.functional.softplus(-x),
    "log_sigmoid_forward": lambda x: -torch.nn.functional.softplus(-x),
    "frac": lambda x: x - x.trunc(),
    "angle": lambda x: (x < 0) * math.pi,
}
_COMPARISONS = {
    "eq": "Equal", "ne": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater",
    "ge": "GreaterOrEqual",
}  # fmt: skip
# Each op, and what it is for booleans.
_BINARY = {
    "mul": ("Mul", "And"), "maximum": ("Max", "Or"), "minimum": ("Min", "And"),
    "bitwise_and": ("BitwiseAnd", "And"), "bitwise_or": ("BitwiseOr", "Or"),
    "bitwise_xor": ("BitwiseXor", "Xor"), "logical_and": ("", "And"), "logical_or": ("", "Or"),
    "logical_xor": ("", "Xor"),
}  # fmt: skip
# Above this, softplus(x) is x in float32, so torch's threshold makes no difference.
_LINEAR_SOFTPLUS = 15


@rule(*_UNARY)
def unary(c: Call, x: Any) -> str:
    return c.cast(x) if c.result.dtype == torch.bool else c.op(_UNARY[c.name], c.cast(x))


@rule("relu")
def relu(c: Call, x: Any) -> str:
    result = c.op("Relu", x)
    return result if x.is_quantized else quantized.on_grid_of(c, result, x)


@rule(*_FORMULAS)
def formula(c: Call, x: Any) -> Any:
    return _FORMULAS[c.name](x.to(c.first.dtype))


@rule("floor", "ceil", "round", "trunc")
def rounding(c: Call, x: Any, *, decimals: int = 0) -> Any:
    if not x.is_floating_point():
        return x
    if decimals:
        return (x * 10.0**decimals).round() / 10.0**decimals
    return x.sign() * x.abs().floor() if c.name == "trunc" else c.op(c.name.title(), x)


@rule("isnan", "isinf")
def special(c: Call, x: Any) -> Any:
    if not x.is_floating_point():
        return torch.zeros_like(c.result)
    return c.op("IsNaN" if c.name == "isnan" else "IsInf", x)


@rule("logical_not", "bitwise_not")
def negation(c: Call, x: Any) -> Any:
    if c.result.dtype == torch.bool:
        return c.op("Not", c.cast(x))
    return c.op("Sub", c.cast(-1), x)


@rule(*_BINARY)
def binary(c: Call, x: Any, y: Any) -> str:
    return c.op(_BINARY[c.name][c.result.dtype == torch.bool], c.cast(x), c.cast(y))


@rule(*_COMPARISONS)
def compare(c: Call, x: Any, y: Any) -> str:
    dtype = torch.result_type(x, y)
    if dtype == torch.bool and c.name not in ("eq", "ne"):
        dtype = torch.int32
    result = c.op(_COMPARISONS[c.name], c.cast(x, dtype), c.cast(y, dtype))
    return c.op("Not", result) if c.name == "ne" else result


@rule("add", "sub", "rsub")
def add(c: Call, x: Any, y: Any, alpha: float = 1) -> str:
    x, y = (y, x) if c.name == "rsub" else (x, y)
    if c.result.dtype == torch.bool:
        return c.op("Or", c.cast(x), c.cast(y)) if alpha else c.cast(x)
    scaled = c.cast(y) if alpha == 1 else c.op("Mul", c.cast(y), c.cast(alpha))
    return c.op("Add" if c.name == "add" else "Sub", c.cast(x), scaled)


@rule("div", "floor_divide")
def divide(c: Call, x: Any, y: Any, *, rounding_mode: str | None = None) -> Any:
    mode = "floor" if c.name == "floor_divide" else rounding_mode
    if mode is None:
        return c.op("Div", c.cast(x), c.cast(y))
    # The product with a reciprocal, which a float division becomes, can fall short of a whole.
    if mode == "floor":
        return c.op("TorchFloorDiv", c.cast(x), c.cast(y), domain=OWN_DOMAIN)
    if not c.result.is_floating_point():
        return c.op("Div", c.cast(x), c.cast(y))
    x, y = (torch.as_tensor(each, dtype=c.result.dtype) for each in (x, y))
    return x.abs().floor_divide(y.abs()) * x.sign() * y.sign()


@rule("remainder", "fmod")
def remainder(c: Call, x: Any, y: Any) -> str:
    return c.op("Mod", c.cast(x), c.cast(y), fmod=int(c.name == "fmod"))


@rule("pow")
def power(c: Call, x: Any, y: Any) -> Any:
    return c.op("Pow", c.cast(x), c.cast(y))


@rule("bitwise_left_shift", "__lshift__", "bitwise_right_shift", "__rshift__")
def shift(c: Call, x: Any, count: Any) -> Any:
    if not c.is_constant(count):
        raise UnsupportedError("It must shift by a constant.")
    return x * 2**count if "l" in c.name else x // 2**count


@rule("atan2")
def atan2(c: Call, y: Any, x: Any) -> str:
    return c.op("TorchAtan2", c.cast(y), c.cast(x), domain=OWN_DOMAIN)


@rule("hypot")
def hypot(c: Call, x: Any, y: Any) -> Any:
    return (x * x + y * y).sqrt()


@rule("fmax", "fmin")
def extreme_of_numbers(c: Call, x: Any, y: Any) -> Any:
    return torch.where((x > y if c.name == "fmax" else x < y) | y.isnan(), x, y)


@rule("xlogy", "special_xlog1py")
def times_log(c: Call, x: Any, y: Any) -> Any:
    x, y = torch.as_tensor(x), torch.as_tensor(y)
    return torch.where(x == 0, 0.0, x * (y.log() if c.name == "xlogy" else y.log1p()))


@rule("lerp")
def lerp(c: Call, start: Any, end: Any, weight: Any) -> Any:
    return start + weight * (end - start)


@rule("where")
def where(c: Call, condition: Any, *choices: Any) -> Any:
    if not choices:
        return NotImplemented
    if c.result.dtype == torch.bool:  # TFLite selects only among numbers.
        test, chosen, otherwise = map(c.cast, (condition, *choices))
        return c.op("Or", c.op("And", test, chosen), c.op("And", c.op("Not", test), otherwise))
    return c.op("Where", c.cast(condition, torch.bool), *map(c.cast, choices))


@rule("masked_fill")
def masked_fill(c: Call, x: Any, mask: Any, value: Any) -> Any:
    return where(c, mask, value, x)


@rule("clamp", "clamp_min", "clamp_max", "hardtanh", "relu6")
def clamp(c: Call, x: Any, *bounds: Any) -> str:
    defaults: Any = {"hardtanh": (-1, 1), "relu6": (0, 6)}.get(c.name, (None, None))
    bounds = (None, *bounds) if c.name == "clamp_max" else bounds
    low, high = bounds + defaults[len(bounds) :]
    if not any(isinstance(bound, torch.Tensor) for bound in (low, high)):
        return c.op("Clip", c.cast(x), *(None if n is None else c.cast(n) for n in (low, high)))
    raised = c.cast(x) if low is None else c.op("Max", c.cast(x), c.cast(low))
    return raised if high is None else c.op("Min", raised, c.cast(high))


@rule("to", "_to_copy", "prims::convert_element_type")
def convert(c: Call, x: Any, *_: Any, **__: Any) -> Any:
    return x if c.is_constant(x) else c.cast(x)


@rule("gelu")
def gelu(c: Call, x: Any, *, approximate: str = "none") -> str:
    return c.op("Gelu", x, approximate=approximate)


@rule("hardsigmoid")
def hard_sigmoid(c: Call, x: Any) -> str:
    return c.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@rule("leaky_relu")
def leaky_relu(c: Call, x: Any, slope: float = 0.01) -> str:
    return c.op("LeakyRelu", x, alpha=float(slope))


@rule("rrelu", "rrelu_with_noise_functional")
def random_leaky_relu(c: Call, x: Any, *settings: Any, generator: Any = None) -> str:
    settings = settings[c.name != "rrelu" :]
    lower, upper, training = (*settings, *(1 / 8, 1 / 3, False)[len(settings) :])[:3]
    if training:
        raise UnsupportedError(TRAINING)
    return leaky_relu(c, x, (lower + upper) / 2)


@rule("prelu", "_prelu_kernel")
def prelu(c: Call, x: Any, slope: Any) -> str:
    if c.name == "prelu":
        slope = slope.reshape([-1, *[1] * (x.ndim - 2)] if x.ndim else [])
    return c.op("PRelu", x, slope)


@rule("elu")
def elu(c: Call, x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    if input_scale != 1:
        return NotImplemented
    result = c.op("Elu", x, alpha=float(alpha))
    return result if scale == 1 else c.op("Mul", result, c.cast(scale))


@rule("celu")
def celu(c: Call, x: Any, alpha: float = 1) -> str:
    return c.op("Celu", x, alpha=float(alpha))


@rule("softplus")
def softplus(c: Call, x: Any, beta: float = 1, threshold: float = 20) -> str:
    scaled = x if beta == 1 else x * beta
    result = c.op("Softplus", scaled)
    result = result if beta == 1 else c.op("Div", result, c.cast(beta))
    return result if threshold >= _LINEAR_SOFTPLUS else c.op("Where", scaled > threshold, x, result)


@rule("glu")
def glu(c: Call, x: Any, dim: int = -1) -> Any:
    values, gates = x.chunk(2, dim)
    return values * gates.sigmoid()
