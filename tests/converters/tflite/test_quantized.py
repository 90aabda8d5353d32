"""Float16, hybrid and integer files."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.converters.tflite.files import RELU6, File, checked, feeds_for, table
from tests.support import op_counts, operators


def network(dtype):
    """A convolution, a depthwise one, a residual sum and a dense layer, each with its own scale."""
    f, wide, zero = File(), dtype == "int16", {"int8": -7, "uint8": 121, "int16": 0}[dtype]
    step = 1 / 256 if wide else 1

    def result(scale):
        return [f.tensor(dtype=dtype, scale=scale * step, zero=zero)]

    def constants(input_scale, *shape, axis=0, per_channel=True):
        count = shape[axis]
        scales = np.float32(
            [0.004] if dtype == "uint8" or not per_channel else f.random.uniform(2e-3, 5e-3, count)
        )
        stored = {"dtype": "uint8", "zero": 100} if dtype == "uint8" else {}
        bias = f.random.integers(-999, 999, count).astype(np.int64 if wide else np.int32)
        weight = f.weights(*shape, scale=scales, axis=axis, **stored)
        return weight, f.constant(bias, scale=scales * np.float32(input_scale * step))

    x = f.input(1, 5, 6, 3, dtype=dtype, scale=0.02 * step, zero=zero)
    x = f.conv(x, *constants(0.02, 4, 3, 3, 3), fusedActivationFunction=RELU6, out=result(0.05))
    weights = constants(0.05, 1, 3, 3, 4, axis=3)
    y = f.conv(x, *weights, "DEPTHWISE_CONV_2D", depthMultiplier=1, out=result(0.06))
    y = f.op("ADD", x, y, options="Add", potScaleInt16=False, out=result(0.08))
    weights = constants(0.08, 7, 120, per_channel=False)
    return f.finish(f.op("FULLY_CONNECTED", y, *weights, options="FullyConnected", out=result(0.3)))


@pytest.mark.parametrize(
    ("dtype", "target"), [("int8", "ethos-u"), ("uint8", "edgetpu"), ("int16", "ethos-u")]
)
def test_an_integer_file_keeps_its_scales_and_needs_no_samples(dtype, target, tmp_path):
    result = checked(network(dtype), tmp_path, target=target, precision=dtype, io_dtype=dtype)
    scales = {name: results[0].quantization.scale[0] for name, _, _, results in operators(result)}
    wanted = {"CONV_2D": 0.05, "DEPTHWISE_CONV_2D": 0.06, "ADD": 0.08}
    for name, scale in wanted.items():
        assert scales[name] == np.float32(scale / (256 if dtype == "int16" else 1))
    assert not {"QUANTIZE", "DEQUANTIZE", "TRANSPOSE"} & set(scales)
    assert not result.report.warnings


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_inputs_and_outputs_keep_their_types_unless_others_are_asked_for(dtype, tmp_path):
    for asked, wanted in (({}, dtype), ({"io_dtype": "float32"}, "float32")):
        report = checked(network(dtype), tmp_path, precision=dtype, floor=30, **asked).report
        assert {port.dtype for port in (*report.inputs, *report.outputs)} == {wanted}


def test_float16_weights(tmp_path):
    f = File()
    weight, bias = (f.op("DEQUANTIZE", f.normal(*s).astype("f2")) for s in ((5, 1, 1, 3), (5,)))
    f.finish(f.conv(f.input(1, 2, 4, 3), weight, bias))
    assert op_counts(checked(f, tmp_path)) == {"CONV_2D": 1}


@pytest.mark.parametrize("kind", ["per tensor", "per channel", "marked as uint8", "4 bits"])
def test_hybrid_weights(kind, tmp_path):
    f = File()
    scales = f.random.uniform(0.01, 0.02, 8 if kind in ("per channel", "4 bits") else 1)
    if kind == "4 bits":
        packed = f.random.integers(0, 256, 8 * 16, np.uint8)
        weight = f.constant(packed, shape=(8, 32), dtype="int4", scale=scales)
    else:
        weight = f.weights(8, 32, scale=scales)
    if kind == "marked as uint8":
        f.graph.tensors[weight].type = schema.TensorType.UINT8
    f.finish(f.op("FULLY_CONNECTED", f.input(3, 32), weight, None, options="FullyConnected"))
    # The source's kernel rounds its input to 8 bits.
    checked(f, tmp_path, floor=35)
    checked(f, tmp_path, floor=25, precision="int8", calibration=feeds_for(f.content(), 40, 2))


def test_weights_with_scales_by_block(tmp_path):
    f = File()
    weight = f.constant(f.random.integers(0, 256, 3 * 32, np.uint8), shape=(3, 64), dtype="int4")
    scales = f.constant(f.random.uniform(0.1, 1, (3, 2)).astype(np.float16))
    details = table("BlockwiseQuantization", scales=scales, zeroPoints=-1, blockSize=32)
    f.graph.tensors[weight].quantization = table(
        "QuantizationParameters", detailsType=2, details=details
    )
    checked(f.finish(f.op("EMBEDDING_LOOKUP", f.input(5, dtype="int32"), weight)), tmp_path)


def test_sparse_weights_in_blocks(tmp_path):
    f = File()
    segments, indices = (
        table("Int32Vector", values=[0, 2, 3]),
        table("Uint8Vector", values=[0, 2, 1]),
    )
    columns = table("DimensionMetadata", format=1, arraySegmentsType=1, arraySegments=segments)
    columns.arrayIndicesType, columns.arrayIndices = 3, indices
    rows, high, wide = (table("DimensionMetadata", denseSize=size) for size in (2, 2, 4))
    sparsity = table("SparsityParameters", traversalOrder=[0, 1, 2, 3], blockMap=[0, 1])
    sparsity.dimMetadata = [rows, columns, high, wide]
    weight = f.op("DENSIFY", f.constant(f.normal(24), shape=(4, 12), sparsity=sparsity))
    f.finish(f.op("FULLY_CONNECTED", f.input(3, 12), weight, None, options="FullyConnected"))
    checked(f, tmp_path)


@pytest.mark.parametrize("name", ["RESHAPE", "CAST"])
def test_kernels_that_ignore_scales_are_followed(name, tmp_path):
    f = File()
    x = f.op("QUANTIZE", f.input(4, 6), out=[f.tensor(dtype="int8", scale=0.02, zero=5)])
    if name == "CAST":
        f.finish(f.op("CAST", x))
    else:
        x = f.op("RESHAPE", x, [24], out=[f.tensor(dtype="int8", scale=0.05, zero=-9)])
        f.finish(f.op("DEQUANTIZE", x))
    checked(f, tmp_path)
    checked(f, tmp_path, precision="int8")
