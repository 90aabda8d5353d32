"""Complex tensors. In the graph, each has a last axis with its real and its imaginary part."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from npubridge.frontend.readers.aten import movement
from npubridge.frontend.readers.aten.rules import COMPLEX_RULES, Call, Ints, UnsupportedError, rule
from npubridge.frontend.readers.aten.schemas import tensors_in

Pair = tuple[Any, Any]
complex_rule = partial(rule, table=COMPLEX_RULES)

# Ops that treat both parts alike, with the positions of the operands that they are linear in.
_LINEAR: dict[str, Ints] = {
    **dict.fromkeys((*movement.RESHAPES, *movement.PADS), (0,)),
    **dict.fromkeys(("permute", "transpose", "t", "expand", "repeat", "unfold"), (0,)),
    **dict.fromkeys(("slice", "select", "narrow", "diagonal", "flip", "roll"), (0,)),
    **dict.fromkeys(("split", "split_with_sizes", "chunk", "unbind", "cat", "stack"), (0,)),
    **dict.fromkeys(("index", "index_select", "gather", "embedding", "tril", "triu"), (0,)),
    **dict.fromkeys(("sum", "mean", "cumsum", "neg"), (0,)),
    **dict.fromkeys(("add", "sub", "rsub", "slice_scatter", "select_scatter"), (0, 1)),
    **{"where": (1, 2), "masked_fill": (0, 2), "index_put": (0, 2), "index_copy": (0, 3)},
    **{"constant_pad_nd": (0, 2)},
}


def _is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (isinstance(x, torch.Tensor) and x.is_complex())


def _parts(x: Any) -> Pair:
    if isinstance(x, list | tuple):
        return [_parts(each)[0] for each in x], [_parts(each)[1] for each in x]
    if not isinstance(x, torch.Tensor) or x.is_complex():
        return x.real, x.imag
    return x, torch.zeros_like(x)


@complex_rule(*movement.SAME, "view_as_real", "view_as_complex")
def same(c: Call, x: Any, *_: Any, **__: Any) -> Any:
    return c.named(x)


@complex_rule("real", "imag")
def part(c: Call, z: Any) -> Any:
    name, index = c.named(z), int(c.name == "imag")
    # A pair that was just put together is not taken apart again.
    joined = c.writer.producers.get(name)
    if joined and (joined.op_type, len(joined.inputs)) == ("Concat", 2):
        source = c.writer.producers.get(str(joined.inputs[index]))
        if joined.attributes["axis"] == -1 and source and source.op_type == "Unsqueeze":
            return source.inputs[0]
    return c.op("Gather", name, index, axis=-1)


@complex_rule("complex")
def join(c: Call, real: Any, imaginary: Any) -> str:
    halves = (c.op("Unsqueeze", x, [-1]) for x in torch.broadcast_tensors(real, imaginary))
    return c.op("Concat", *halves, axis=-1)


@complex_rule(*_LINEAR)
def linear(c: Call, *args: Any, **kwargs: Any) -> Any:
    if _is_complex(kwargs.get("alpha")) or kwargs.pop("dtype", None):
        raise UnsupportedError("For complex numbers, it takes no `dtype` and no complex `alpha`.")
    pairs = [_parts(x) if n in _LINEAR[c.name] else (x, x) for n, x in enumerate(args)]
    real, imaginary = (
        tensors_in(c.function.overloadpacket(*half, **kwargs)) for half in zip(*pairs, strict=True)
    )
    return [torch.complex(a.float(), b.float()) for a, b in zip(real, imaginary, strict=True)]


def _product(times: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    (a, b), (p, q) = _parts(x), _parts(y)
    if not _is_complex(y):
        return torch.complex(times(a, p), times(b, p))
    if not _is_complex(x):
        return torch.complex(times(a, p), times(a, q))
    return torch.complex(times(a, p) - times(b, q), times(a, q) + times(b, p))


@complex_rule("mul", "matmul", "mm", "bmm", "mv", "dot")
def product(c: Call, x: Any, y: Any) -> Any:
    return _product(c.function.overloadpacket, x, y)


@complex_rule("linear")
def dense(c: Call, x: Any, weight: Any, bias: Any = None) -> Any:
    result = _product(torch.nn.functional.linear, x, weight)
    return result if bias is None else result + bias


@complex_rule("convolution")
def convolution(c: Call, x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    result = _product(lambda a, w: c.function(a, w, None, *settings), x, weight)
    return result if bias is None else result + bias.reshape(-1, *[1] * (x.ndim - 2))


@complex_rule("einsum")
def einsum(c: Call, equation: str, operands: Any, *, path: Any = None) -> Any:
    if len(operands) != 2:
        return NotImplemented
    return _product(partial(torch.einsum, equation), *operands)


@complex_rule("div", "reciprocal")
def divide(c: Call, *operands: Any) -> Any:
    x, y = (1, *operands)[-2:]
    if _is_complex(y):
        x, y = (
            x * (y.conj() if isinstance(y, torch.Tensor) else y.conjugate()),
            y.real**2 + y.imag**2,
        )
    return torch.complex(x.real / y, x.imag / y)


@complex_rule("_conj", "conj", "_conj_physical", "conj_physical")
def conjugate(c: Call, z: Any) -> Any:
    return torch.complex(z.real, -z.imag)


@complex_rule("abs")
def magnitude(c: Call, z: Any) -> Any:
    return (z.real * z.real + z.imag * z.imag).sqrt()


@complex_rule("angle")
def angle(c: Call, z: Any) -> Any:
    return torch.atan2(z.imag, z.real)


@complex_rule("polar")
def polar(c: Call, length: Any, turn: Any) -> Any:
    return torch.complex(length * turn.cos(), length * turn.sin())


@complex_rule("exp")
def exp(c: Call, z: Any) -> Any:
    return torch.polar(z.real.exp(), z.imag)


@complex_rule("log")
def log(c: Call, z: Any) -> Any:
    return torch.complex(z.abs().log(), z.angle())


@complex_rule("pow", "sqrt")
def power(c: Call, z: Any, exponent: Any = 0.5) -> Any:
    if _is_complex(exponent):
        return (torch.as_tensor(z).to(c.result.dtype).log() * exponent).exp()
    if isinstance(exponent, int | float) and exponent == 2:
        return z * z
    return torch.polar(z.abs() ** exponent, z.angle() * exponent)


@complex_rule("to", "_to_copy", "prims::convert_element_type")
def convert(c: Call, x: Any, *_: Any, **__: Any) -> Any:
    if c.result.dtype == torch.bool:
        return (x.real != 0) | (x.imag != 0)
    if not c.result.is_complex():
        return x.real
    return x if x.is_complex() else torch.complex(*_parts(x.float()))


complex_rule("copy", "fill")(movement.copy)


@complex_rule("_fft_r2c", "_fft_c2c", "_fft_c2r")
def fourier(c: Call, x: Any, dims: Ints, scaling: int, setting: int) -> str:
    """The last setting says: one-sided, or forwards, or the length of the real result."""
    is_inverse = c.name == "_fft_c2r" or (c.name == "_fft_c2c" and not setting)
    is_one_sided = c.name != "_fft_c2c" and bool(setting)
    lengths = [(c.result if is_inverse else x).shape[dim] for dim in dims]
    name = c.named(x if x.is_complex() else x.unsqueeze(-1))
    # The last axis is the one-sided one, so it is transformed next to the real signal.
    for index in range(len(dims))[:: 1 if is_inverse else -1]:
        sided = int(is_one_sided and index == len(dims) - 1)
        name = c.op(
            "DFT", name, lengths[index], dims[index], inverse=int(is_inverse), onesided=sided
        )
    # ONNX divides an inverse transform by its length.
    factor = math.prod(lengths) ** (is_inverse - scaling / 2)
    name = name if factor == 1 else c.op("Mul", name, c.cast(factor))
    return name if c.result.is_complex() else c.reshape(name)


@complex_rule("stft")
@rule("stft")
def short_time_fourier(c: Call, x: Any, length: int, *settings: Any) -> Any:
    if c.overload == "center" or x.is_complex():
        return NotImplemented
    hop, width, window, is_normalized, is_one_sided, _, is_aligned = (*settings, *[None] * 7)[:7]
    if is_aligned or (window is not None and window.is_complex()):
        return NotImplemented
    window = torch.ones(width or length) if window is None else window
    margin = length - len(window)
    window = torch.nn.functional.pad(window, (margin // 2, margin - margin // 2))
    window = window / math.sqrt(length) if is_normalized else window
    operands = x.reshape(-1, x.shape[-1], 1), hop or length // 4, window, length
    spectra = c.transpose(
        c.op("STFT", *operands, onesided=int(is_one_sided is not False)), (0, 2, 1, 3)
    )
    return spectra if x.ndim == 2 else c.op("Squeeze", spectra, [0])
