"""Single operators in every type, to put before a vendor's compiler in one file."""

from dataclasses import replace
from itertools import product

import numpy as np

from npubridge.ir.ops import SPECS
from npubridge.ir.tensor import QUANTIZED, Quant, Tensor, constant
from npubridge.tflite.model import FileModel, operator_of

# A name that ends in "!" stands for plain integers, which have no scale.
REALS = ("int8", "uint8", "int16", "float32")
TYPES = (*REALS, "float16", "int32", "int64", "bool", "int8!", "uint8!", "int16!")
IMAGE = (1, 6, 10, 8)
UNARY = """
    abs exp rsqrt sqrt log sin cos floor ceil round sign sigmoid tanh hard_swish elu softmax
    log_softmax
"""
BINARY = "add sub mul div pow floor_div floor_mod maximum minimum prelu"
COMPARISONS = "equal not_equal less less_equal greater greater_equal"
WINDOW = {"strides": (1, 1), "pads": ((0, 0), (0, 0))}
CLAMPS = ((0.0, np.inf), (0.0, 6.0), (-1.0, 1.0))


def quant_of(kind, reach=4.0):
    return Quant("int8", reach / 128).as_type(kind) if kind in QUANTIZED else None


def given(kind, shape=IMAGE):
    return Tensor("input", shape, kind.rstrip("!"), quant=quant_of(kind))


def made(name, *inputs, kind=None, **attrs):
    spec = SPECS[name]
    shape = spec.shape(*(x.shape for x in inputs), **attrs)
    dtype = kind or spec.dtype(inputs, attrs)
    is_real = name == "requantize" or (name != "cast" and any(x.quant for x in inputs))
    quant = quant_of(dtype) if is_real else None
    if quant and spec.fixed_output:
        quant = Quant(dtype, 2.0**-15) if dtype == "int16" else spec.fixed_output.as_type(dtype)
    return Tensor(name, shape, dtype, inputs, attrs, quant=quant)


def weighted(name, x, shape, **attrs):
    values = np.random.default_rng(0).uniform(-0.25, 0.25, shape).astype(np.float32)
    if not x.quant:
        return made(name, x, constant(values), constant(np.ones(shape[0], np.float32)), **attrs)
    quant = quant_of("uint8" if x.dtype == "uint8" else "int8", 0.25)
    weight, step = constant(quant.encode(values), quant), quant.scale * x.quant.scale
    wide = "int64" if x.dtype == "int16" else "int32"
    bias = constant(np.full(shape[0], 100, wide), Quant(wide, step))
    if x.dtype != "uint8":
        weight.channel_scales = np.full(shape[0], quant.scale)
        bias.channel_scales = np.full(shape[0], step)
    return made(name, x, weight, bias, **attrs)


def _layers(kind):
    def conv(shape, image=IMAGE, **attrs):
        return weighted("conv", given(kind, image), shape, **WINDOW | {"dilations": (1, 1)} | attrs)

    yield "conv", conv((4, 3, 3, 8))
    yield "conv of a batch", conv((4, 3, 3, 8), (3, 6, 10, 8))
    yield "conv, grouped", conv((4, 3, 3, 4))
    yield "conv, dilated", conv((4, 2, 3, 8), dilations=(5, 3))
    yield "conv, dilated and strided", conv((4, 2, 3, 8), dilations=(2, 2), strides=(2, 2))
    yield "conv, long strides", conv((4, 16, 16, 3), (1, 32, 48, 3), strides=(16, 16))
    yield "conv, long kernel", conv((4, 1, 400, 1), (1, 1, 800, 1), strides=(1, 160))
    yield "conv, sparse", conv((4, 1, 1, 8), strides=(4, 4))
    yield "depthwise", conv((8, 3, 3, 1))
    yield "depthwise, multiplied", conv((16, 3, 3, 1))
    yield "depthwise, unequal strides", conv((8, 3, 3, 1), strides=(2, 1))
    yield "depthwise, dilated", conv((8, 2, 3, 1), dilations=(3, 2))
    yield "transposed conv", weighted("conv_transpose", given(kind), (4, 3, 3, 8), **WINDOW)
    spread = WINDOW | {"strides": (3, 2)}
    yield (
        "transposed conv, strided",
        weighted("conv_transpose", given(kind), (4, 3, 3, 8), **spread),
    )
    for shape in ((3, 8), (2, 3, 8), IMAGE):
        yield f"dense {shape}", weighted("dense", given(kind, shape), (5, 8))
    for clamp in CLAMPS:
        yield f"conv {clamp}", conv((4, 1, 1, 8), clamp=clamp)
        yield f"add {clamp}", made("add", given(kind), given(kind), clamp=clamp)
        if kind != "int16" or clamp[0] == 0:
            yield f"clip {clamp}", made("clip", given(kind), low=clamp[0], high=clamp[1])
    for name, kernel in product(("max_pool", "average_pool"), ((2, 3), (6, 10))):
        yield f"{name} {kernel}", made(name, given(kind), kernel=kernel, **WINDOW)
    for nearest, (corners, half) in product((False, True), ((0, 0), (1, 0), (0, 1))):
        mode = {"nearest": nearest, "corners": bool(corners), "half_pixel": bool(half)}
        yield (
            f"resize {nearest} {corners} {half}",
            made("resize", given(kind), size=(9, 20), **mode),
        )
    yield "leaky_relu", made("leaky_relu", given(kind), alpha=0.1)
    if kind != "int16":
        yield "gelu", made("gelu", given(kind), approximate=False)
        yield "depth_to_space", made("depth_to_space", given(kind), block=2)
    if kind != "uint8":
        for shape in ((1, 6, 8, 3), (1, 1, 8, 3)):
            yield (
                f"matmul {shape}",
                made("matmul", given(kind), given(kind, shape), transposed=False),
            )


def _moves(kind):
    pads = ((0, 0), (1, 2), (2, 1), (0, 0))
    for shape in ((480,), (2, 3, 2, 5, 8), (2, 3, 2, 5, 4, 2)):
        yield f"reshape {shape}", made("reshape", given(kind), shape=shape)
    yield "transpose", made("transpose", given(kind), perm=(3, 1, 0, 2))
    for step in (1, 2):
        ranges = (range(1), range(1, 5), range(0, 9, step), range(2, 8, step))
        yield f"slice {step}", made("slice", given(kind), ranges=ranges)
    yield "concat", made("concat", given(kind), given(kind), axis=2)
    yield "take", made("take", given(kind), indices=(4, 1, 3), axis=3)
    for index in ("int32", "int64"):
        yield f"gather {index}", made("gather", given(kind, (9, 4)), given(index, (2, 3)), axis=0)
    yield "where", made("where", given("bool"), given(kind), given(kind))
    if kind != "bool":
        for value in (0, 1):
            yield f"pad {value}", made("pad", given(kind), pads=pads, value=value)
        yield "reflect", made("reflect", given(kind), pads=pads)
        yield "reflect channels", made("reflect", given(kind), pads=(*pads[:3], (1, 1)))


def _arithmetic(kind):
    for name in UNARY.split():
        if kind == "float32" or kind in SPECS[name].kernels:
            yield name, made(name, given(kind))
    for name in BINARY.split():
        is_whole = "int" in kind and kind not in REALS and name != "prelu"
        if kind == "float32" or kind in SPECS[name].kernels or is_whole:
            yield name, made(name, given(kind), given(kind))
            yield f"{name}, broadcast", made(name, given(kind), given(kind, (1, 1, 1, 8)))
    for name in COMPARISONS.split():
        yield name, made(name, given(kind), given(kind))
    for name, axes in product(("mean", "sum", "max", "min", "prod"), ((3,), (1, 2))):
        yield f"{name} {axes}", made(name, given(kind), axes=axes)
    for name, to in product(("arg_max", "arg_min"), ("int32", "int64")):
        yield f"{name} {to}", made(name, given(kind), axis=3, keep=False, to=to)
    yield "cumsum", made("cumsum", given(kind), axis=2)
    yield "top_k", made("top_values", given(kind), k=3)


def _cases(kind):
    if kind in REALS:
        yield from _layers(kind)
        for to in REALS:
            if {kind, to} != {"float32"}:
                yield f"requantize {to}", made("requantize", given(kind), kind=to)
    if kind in (*REALS, "int32", "int64"):
        yield from _arithmetic(kind)
    if kind != "float16":
        yield from _moves(kind)
    if kind not in QUANTIZED:
        for to in ("float32", "float16", "int32", "int64", "bool", "int8", "uint8"):
            if to != kind.rstrip("!"):
                yield f"cast {to}", made("cast", given(kind), to=to)
    if kind == "float16":
        yield "requantize", made("requantize", given(kind), kind="float32")
    if kind == "bool":
        yield "not", made("logical_not", given(kind))
        for name in ("logical_and", "logical_or", "equal", "not_equal"):
            yield name, made(name, given(kind), given(kind))
        for name in ("max", "min"):
            yield name, made(name, given(kind), axes=(3,))


def one_ops():
    """Each operator by a label, such as "int16: depthwise"."""
    cases = {f"{kind}: {label}": op for kind in TYPES for label, op in _cases(kind)}
    return {label: replace(operator_of(op), sources=()) for label, op in cases.items()}


def side_by_side(operators):
    """One file in which each has its own inputs and outputs."""
    inputs = {f"x{i}_{j}": x for i, op in enumerate(operators) for j, x in enumerate(op.operands)}
    outputs = {f"y{i}_{j}": y for i, op in enumerate(operators) for j, y in enumerate(op.outputs)}
    return FileModel(inputs, outputs, list(operators))
