"""Quantized ONNX: the source scales are kept, and whatever reads quantized values is exact."""

import ml_dtypes
import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from npubridge.ir.tensor import Quant
from tests.converters.onnx.cases import (
    assert_op,
    assert_refused,
    assert_same,
    floats,
    ints,
    one_op,
    op_names,
    parsed,
    run_onnxruntime,
    translated,
)

SCALES = {
    "s": np.float32(0.02),
    "z": np.uint8(120),
    "s2": np.float32(0.05),
    "z2": np.uint8(7),
}
IMAGE = {"x": floats(1, 4, 4, 6)}


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def after_quantizing(body, **weights):
    """A model in which `q` holds the quantized input."""
    text = f"g (float[1,4,4,6] x) => (y) {{ q = QuantizeLinear(x, s, z) {body} }}"
    return parsed(text, **{**SCALES, **weights})


@pytest.mark.parametrize("domain", ["", "com.microsoft."])
@pytest.mark.parametrize("zero", [np.int8(-3), np.uint8(120), np.uint8(0), np.int16(0)])
@pytest.mark.parametrize("scale", [0.02, 1])
def test_a_pair_becomes_one_source_scale(domain, zero, scale):
    model = parsed(
        f"""g (float[1,4,4,6] x) => (y) {{
            q = {domain}QuantizeLinear(x, s, z)
            y = {domain}DequantizeLinear(q, s, z)
        }}""",
        s=np.float32(scale),
        z=zero,
    )
    (pin,) = translated(model).ops()
    assert pin.attrs["quant"] == Quant(zero.dtype.name, float(np.float32(scale)), zero)
    assert_same(model, IMAGE)


@pytest.mark.parametrize(
    "move",
    [
        "m = Transpose <perm = [0, 2, 3, 1]> (q)",
        "m = Pad(q, pads)",
        "m = Pad(q, pads, z)",
        "m = Concat <axis = 1> (q, fixed, q)",
        "m, rest = Split <axis = 3, num_outputs = 2> (q)",
        "m = Gather <axis = 1> (q, order)",
        "m = Clip(q, z)",
        "m = MaxPool <kernel_shape = [2, 2], pads = [1, 1, 0, 0]> (q)",
        'm = Resize(q, "", scales)',
    ],
)
def test_quantized_values_that_are_only_moved_never_become_integers(move):
    model = after_quantizing(
        f"{move} y = DequantizeLinear(m, s, z)",
        pads=ints(0, 0, 1, 2, 0, 0, 0, 1),
        fixed=integers("uint8", 1, 2, 4, 6),
        order=ints(3, 0, 1),
        scales=np.float32([1, 1, 2, 2]),
    )
    assert {op.dtype for op in translated(model).ops()} == {"float32"}
    assert_same(model, IMAGE)


@pytest.mark.parametrize(
    "use",
    [
        "y = Identity(q)",
        "y = Cast <to = 1> (q)",
        "y = DequantizeLinear(q, s2, z)",
        "y = DequantizeLinear(q, s, z2)",
        "wide = Cast <to = 6> (q) y = Mul(wide, wide)",
        "r = QuantizeLinear(x, s2, z2) m = Concat <axis = 0> (q, r) y = DequantizeLinear(m, s, z)",
    ],
)
def test_other_uses_of_quantized_values_are_exact(use):
    assert_same(after_quantizing(use), IMAGE)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_an_integer_input_is_dequantized(dtype):
    assert_op("DequantizeLinear", integers(dtype, 3, 50), np.float32(0.1), np.array(9, dtype))


def test_weights_keep_their_steps():
    steps = np.float32([0.01, 0.02, 0.005])
    model = after_quantizing(
        """real = DequantizeLinear(q, s, z)
        weight = DequantizeLinear <axis = 0> (w, steps)
        bias = DequantizeLinear <axis = 0> (b, bias_steps)
        y = Conv(real, weight, bias)""",
        w=integers("int8", 3, 4, 3, 3),
        steps=steps,
        b=np.int32([900, -70, 5]),
        bias_steps=steps * SCALES["s"],
    )
    (conv,) = (op for op in translated(model).ops() if op.op == "conv")
    np.testing.assert_array_equal(conv.inputs[1].steps[:, 0, 0, 0], steps)
    assert_same(model, IMAGE)


def test_four_bit_weights_in_blocks():
    model = parsed(
        """g (float[2,6] x) => (y) {
            weight = DequantizeLinear <axis = 0, block_size = 4> (w, steps)
            y = MatMul(x, weight)
        }""",
        w=(integers("int8", 6, 3) // 16).astype(ml_dtypes.int4),
        steps=np.abs(floats(2, 3)),
    )
    assert_same(model, {"x": floats(2, 6)})


@pytest.mark.parametrize(
    "op",
    [
        "QLinearConv <pads = [1, 0, 1, 0]> (q, s, z, w, steps, zeros, s2, z, bias)",
        "QLinearMatMul(q, s, z, columns, steps, zeros, s2, z)",
        "com.microsoft.QLinearAdd(q, s, z, row, s, z2, s2, z2)",
        "com.microsoft.QLinearMul(q, s, z, q, s, z, s2, z)",
        "com.microsoft.QLinearConcat <axis = 1> (s2, z, q, s, z, q, s, z)",
        "com.microsoft.QLinearSigmoid(q, s, z, s2, z)",
        "com.microsoft.QLinearLeakyRelu <alpha = 0.2> (q, s, z, s2, z)",
        "com.microsoft.QLinearAveragePool <kernel_shape = [2, 3]> (q, s, z, s2, z)",
        "com.microsoft.QLinearGlobalAveragePool <channels_last = 1> (q, s, z, s2, z)",
        "com.microsoft.QLinearSoftmax <axis = 1, opset = 13> (q, s, z, fine, none)",
        "com.microsoft.QGemm <alpha = 0.5> (rows, s, z, columns, steps, zeros, bias, s2, z)",
    ],
)
def test_qlinear_ops_are_within_one_step(op):
    scale, zero = ("fine", "none") if "fine" in op else ("s2", "z2" if "z2" in op else "z")
    model = after_quantizing(
        f"rows = Flatten <axis = 3> (q) r = {op} y = DequantizeLinear(r, {scale}, {zero})",
        w=integers("uint8", 3, 4, 3, 3),
        columns=integers("uint8", 6, 3),
        row=integers("uint8", 6),
        steps=np.float32([0.002, 0.004, 0.001]),
        zeros=np.uint8([128] * 3),
        bias=np.int32([9000, -7000, 50]),
        fine=np.float32(1 / 256),
        none=np.uint8(0),
    )
    assert "cast" not in op_names(model)
    assert_same(model, IMAGE, atol=1.01 * (1 / 256 if scale == "fine" else SCALES["s2"]))


@pytest.mark.parametrize(
    ("cause", "scale", "zero"),
    [
        ("per tensor", np.float32([0.1, 0.2]), np.int8([0, 0])),
        ("quantizes to int4", np.float32(0.1), np.zeros((), ml_dtypes.int4)),
        ("small float", np.float32(0.1), np.zeros((), ml_dtypes.float8_e4m3fn)),
        ("symmetrically", np.float32(0.1), np.int16(5)),
        ("positive", np.float32(0), np.int8(0)),
    ],
)
def test_scales_that_tflite_lacks_are_refused(cause, scale, zero):
    assert_refused(cause, "QuantizeLinear", floats(3, 2), scale, zero)


def test_four_bit_integers_are_not_taken_for_floats():
    narrow = np.ones(3, ml_dtypes.int4)
    assert_refused("int4", "Add", floats(3), narrow)
    with pytest.raises(ConversionError, match="output 'y0' is a tensor of int4"):
        translated(one_op("Identity", narrow, live=0)[0])


def test_qlinear_where():
    model = after_quantizing(
        "r = com.microsoft.QLinearWhere(even, q, s, z, row, s2, z, s2, z2) "
        "y = DequantizeLinear(r, s2, z2)",
        even=np.arange(6) % 2 == 0,
        row=integers("uint8", 6),
    )
    assert_same(model, IMAGE, atol=1.01 * SCALES["s2"])


@pytest.mark.parametrize(
    "op",
    [
        "QLinearConcat <axis = 1> (s2, z, q, s, z, q, s, z)",
        "QLinearSigmoid(q, s, z, s2, z)",
        "QLinearLeakyRelu <alpha = 0.2> (q, s, z, s2, z)",
    ],
)
def test_integer_kernels_that_round_twice_stay_within_one_step(op):
    model = after_quantizing(f"r = com.microsoft.{op} y = DequantizeLinear(r, s2, z)")
    result = convert_subgraph(model, "xnnpack")
    assert "int8" in {op.dtype for op in result.report.ops}
    difference = result.run(IMAGE)["y"] - run_onnxruntime(model, IMAGE)[0]
    assert np.abs(difference).max() < 1.01 * SCALES["s2"]
