"""Layouts and types at the file's inputs and outputs."""

import numpy as np
import onnx
import pytest

from npubridge import ConversionError, convert_subgraph
from npubridge.tflite.runtime import Session
from tests.support import (
    Net,
    exact,
    flatbuffer,
    on_npu,
    op_counts,
    operators,
    oracle,
    quantized,
    random_feeds,
    snr,
    worst_snr,
)


@pytest.fixture
def model():
    """Input a has two readers, and the first output is read inside too."""
    net = Net()
    a, b = net.input(1, 3, 4, 5, name="a"), net.input(1, 2, 4, 5, name="b")
    first = net.Add(net.conv(a, 3, 6, k=3, p=1), net.conv(b, 2, 6), name="first")
    second = net.Add(net.conv(first, 6, 4, k=3, p=1), net.conv(a, 3, 4), name="second")
    return net.model(first, second)


def ports(result, field):
    return [getattr(port, field) for port in (*result.report.inputs, *result.report.outputs)]


def test_each_port_gets_one_transpose(model):
    result = exact(model, io_layout="source")
    assert op_counts(result) == {"TRANSPOSE": 4, "CONV_2D": 4, "ADD": 2}
    assert ports(result, "shape") == ports(result, "source_shape")


def test_nhwc_ports_get_none(model):
    result = exact(model)
    assert op_counts(result) == {"CONV_2D": 4, "ADD": 2}
    assert ports(result, "shape") == [(1, 4, 5, 3), (1, 4, 5, 2), (1, 4, 5, 6), (1, 4, 5, 4)]


def test_layout_by_name(model):
    result = exact(model, io_layout={"a": "nhwc", "second:0": "nhwc"})
    assert ports(result, "layout") == ["nhwc", "source", "source", "nhwc"]
    assert op_counts(result)["TRANSPOSE"] == 2


def test_each_float_port_gets_one_cast_and_bytes_are_transposed(model):
    result = on_npu(model, "edgetpu", io_layout="source", io_dtype="float32")
    counts = op_counts(result)
    assert (counts["QUANTIZE"], counts["DEQUANTIZE"]) == (2, 2)
    assert [op.dtype for op in result.report.ops if op.op == "TRANSPOSE"] == ["int8"] * 4
    assert sum(op.device == "boundary" for op in result.report.ops) == 4


@pytest.mark.parametrize("precision", ["int8", "uint8"])
def test_ports_of_the_inner_type_get_no_cast(model, precision):
    result = on_npu(model, "apu", precision=precision, io_dtype=precision)
    assert op_counts(result) == {"CONV_2D": 4, "ADD": 2}


def test_type_by_name(model):
    result = quantized(model, io_dtype={"a": "uint8", "first:0": "int8", "second:0": "float16"})
    assert ports(result, "dtype") == ["uint8", "float32", "int8", "float16"]
    counts = op_counts(result)
    assert (counts["QUANTIZE"], counts["DEQUANTIZE"], counts["CAST"]) == (2, 1, 1)


def test_indices_keep_their_type():
    net = Net()
    model = net.model(net.ArgMax(net.input(1, 5, 2, 2), axis=1))
    feed = {"x": np.arange(20, dtype=np.float32).reshape(1, 5, 2, 2) % 7}
    assert ports(quantized(model, feeds=[feed], fresh=[feed]), "dtype") == ["int8", "int64"]


@pytest.mark.parametrize("argument", [{"io_layout": {"c": "nhwc"}}, {"io_dtype": {"c": "int8"}}])
def test_unknown_port_is_refused(model, argument):
    with pytest.raises(ConversionError, match=r"\['c'\].*'a', 'b'"):
        exact(model, **argument)


@pytest.mark.parametrize("io_dtype", ["float32", "float16"])
def test_float16_halves_the_weights(io_dtype):
    net = Net()
    y = net.conv(net.input(1, 32, 6, 6), 32, 32, k=3, p=1)
    model = net.model(net.conv(net.Relu(y), 32, 32, k=3, group=32))
    result = convert_subgraph(model, "xnnpack", precision="float16", io_dtype=io_dtype)
    assert worst_snr(result, model, random_feeds(model, 2)) > 60
    assert len(result.tflite) < 0.6 * len(exact(model).tflite)
    assert ports(result, "dtype") == [io_dtype] * 2
    assert result.report.subgraphs == 1


@pytest.mark.parametrize("target", ["apu", "edgetpu", "ethos-u", "xnnpack"])
@pytest.mark.parametrize(
    ("mean", "pad", "extra_ops"),
    [((200.0, 116.3, 40.5), 1, 1), ((200.0, 116.3, 40.5), 0, 0), ((128.0,) * 3, 1, 0)],
)
def test_raw_pixels_are_normalised_inside_and_borders_match(target, mean, pad, extra_ops):
    net, std = Net(), (58.4, 37.1, 77.4)
    y = net.conv(net.input(1, 3, 4, 4), 3, 4, k=3, p=pad)
    pixels = np.random.default_rng(0).integers(0, 256, (16, 1, 4, 4, 3), np.uint8)
    feeds = [{"x": np.float32((each - mean) / std).transpose(0, 3, 1, 2)} for each in pixels]
    options = {"mean": mean, "std": std, "io_dtype": {"x": "uint8"}}
    result = (
        on_npu(net.model(y), target, feeds=feeds, **options)
        if target != "xnnpack"
        else quantized(net.model(y), feeds=feeds, **options)
    )
    session = Session(result.tflite)
    got = [session.run([each])[0].transpose(0, 3, 1, 2) for each in pixels]
    assert snr([each[y] for each in oracle(net.model(y), feeds)], got) > 33
    counts = op_counts(result)
    assert counts.total() - counts["QUANTIZE"] - counts["DEQUANTIZE"] == 1 + extra_ops


def test_mean_that_fits_no_axis_is_refused(model):
    with pytest.raises(ConversionError, match="fit no channel axis"):
        quantized(model, mean=[1] * 7, std=1, io_dtype="uint8")


def flattened(*shape):
    net = Net()
    y = net.conv(net.input(*shape), 3, 2)
    batch = net.Unsqueeze(net.Gather(net.Shape(y), np.int64(0)), [0])
    return net.model(net.Reshape(y, net.Concat(batch, [-1], axis=0)))


def test_open_batch_becomes_1_and_shape_arithmetic_vanishes():
    result = exact(flattened("N", 3, 4, 4))
    assert ports(result, "source_shape") == [(1, 3, 4, 4), (1, 32)]
    assert any("batch" in note for note in result.report.notes)
    assert set(op_counts(result)) == {"CONV_2D", "TRANSPOSE", "RESHAPE"}
    assert all(tensor.shapeSignature is None for tensor in flatbuffer(result).subgraphs[0].tensors)


def test_other_open_axis_is_asked_for_by_name():
    model = flattened("N", 3, 4, "W")
    with pytest.raises(ConversionError, match=r"'x'.*W"):
        exact(model)
    result = convert_subgraph(model, precision="float32", shapes={"x": (2, 3, 4, 5)})
    assert operators(result)[-1][3][0].shape.tolist() == [2, 40]


def test_external_weights_are_found_beside_the_model(tmp_path):
    net = Net()
    y = net.conv(net.input(1, 3, 4, 4), 3, 4, k=3)
    path, data = tmp_path / "model.onnx", tmp_path / "weights.bin"
    onnx.save(net.model(y), path, save_as_external_data=True, location=data.name, size_threshold=0)
    result = convert_subgraph(path, precision="float32")
    assert worst_snr(result, net.model(y), random_feeds(net.model(y), 1)) > 90
    for damage in (lambda: data.write_bytes(data.read_bytes()[:100]), data.unlink):
        damage()
        with pytest.raises(ConversionError, match=r"w0.*weights\.bin|weights\.bin.*w0"):
            convert_subgraph(path, precision="float32")
