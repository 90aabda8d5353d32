"""What a .tflite source says of its state, pixels, scales and signatures is kept."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from npubridge import ConversionError, convert_subgraph
from npubridge.frontend.readers import read_model, signature_keys
from npubridge.tflite.model import Signature
from npubridge.tflite.reader import own_facts, read
from npubridge.tflite.runtime import Session
from npubridge.tflite.writer import write
from tests.converters.tflite.files import File
from tests.support import Net, flatbuffer, snr

FAST = {"effort": "fast"}
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 6, 5, 3), np.uint8)


def saved(folder, *arguments, **options):
    result = convert_subgraph(*arguments, **FAST, **options)
    result.save(folder / "first.tflite")
    return result, folder / "first.tflite"


def classifier():
    net = Net()
    return net.model(net.Flatten(net.GlobalAveragePool(net.conv(net.input(1, 3, 6, 5), 3, 3))))


def test_state_pairs(tmp_path):
    net = Net()
    step = net.Tanh(
        net.Add(net.input(1, 8), net.MatMul(net.input(1, 8, name="h"), net.normal(8, 8)))
    )
    options = {"calibration": net.normal(20, 8), "state": {"h": step}, "io_dtype": "int8"}
    _, path = saved(tmp_path, net.model(net.Neg(step), step), "apu", **options)
    report = convert_subgraph(path, "ethos-u", **FAST).report
    assert report.inputs[1].state == report.outputs[1].name
    assert report.inputs[1].scale == report.outputs[1].scale
    fixed = convert_subgraph(path, "apu", constants={"h": 0}, **FAST).report
    assert any("['h'] is no longer tied" in note for note in fixed.notes)


def test_normalisation_inside_the_file(tmp_path):
    given = {"mean": (120.0, 110.0, 100.0), "std": (50.0, 60.0, 70.0)}
    samples = (PIXELS - given["mean"]) / given["std"]
    ports = {"io_layout": "nhwc", "io_dtype": {"x": "uint8"}}
    first, path = saved(tmp_path, classifier(), "apu", calibration=samples, **ports, **given)
    for index, pixels in enumerate(PIXELS[:4]):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    second = convert_subgraph(path, "ethos-u", calibration=tmp_path, **FAST)
    (facts,) = own_facts(read(second.tflite, "").model, "")["inputs"]
    assert (tuple(facts["mean"]), tuple(facts["std"])) == tuple(given.values())
    assert snr(*(Session(each.tflite).run([PIXELS[:1]]) for each in (first, second))) > 30
    with pytest.raises(ConversionError, match="twice"):
        convert_subgraph(path, "apu", **given)


@pytest.mark.parametrize("mean", [127.5, (150.0, 110.0, 70.0), -20.0])
def test_a_new_uint8_input_takes_the_pixels_that_the_metadata_describes(tmp_path, mean):
    options = {"precision": "float32", "io_layout": "nhwc", "labels": list("abc")}
    first, path = saved(tmp_path, classifier(), "xnnpack", mean=mean, std=127.5, **options)
    real = np.float32((PIXELS - np.array(mean)) / 127.5)
    second = convert_subgraph(path, "apu", calibration=real[1:], io_dtype={"x": "uint8"}, **FAST)
    wanted = Session(first.tflite).run([real[:1]])
    np.testing.assert_allclose(Session(second.tflite).run([PIXELS[:1]]), wanted, atol=0.03)


def test_the_scale_of_an_int16_output(tmp_path):
    net = Net()
    model = net.model(net.MatMul(net.input(1, 8), net.normal(8, 8)))
    first, path = saved(tmp_path, model, "apu", calibration=net.normal(20, 8), io_dtype="int16")
    second = convert_subgraph(path, "apu", **FAST)
    assert second.report.outputs[0].scale == pytest.approx(first.report.outputs[0].scale)


def test_blocks_whose_zero_points_were_left_at_the_default(tmp_path):
    net = Net()
    model, x = net.model(net.MatMul(net.input(1, 128), net.normal(128, 64))), net.normal(1, 128)
    first = convert_subgraph(model, "xnnpack", precision="dynamic", weight_bits=4, **FAST)
    f = File()
    f.root = flatbuffer(first)
    (blocks,) = (t.quantization.details for t in f.root.subgraphs[0].tensors if t.quantization)
    blocks.zeroPoints = 0
    (path := tmp_path / "blocks.tflite").write_bytes(f.content())
    second = convert_subgraph(path, "xnnpack", precision="float32")
    assert snr(*([*each.run({"x": x}).values()] for each in (first, second))) > 30


def test_each_signature_can_be_read(tmp_path):
    models = []
    for key, op_type in (("rise", "Exp"), ("wave", "Sin")):
        net = Net()
        model = net.model(getattr(net, op_type)(net.input(1, 4), name="y"))
        file = read(convert_subgraph(model, precision="float32").tflite, key).model
        models.append(replace(file, signature=Signature(key), metadata={}))
    (path := tmp_path / "two.tflite").write_bytes(write(*models))
    assert signature_keys(path) == ["rise", "wave"]
    assert signature_keys(model) == []
    x = net.normal(1, 4)
    for key, function in (("rise", np.exp), ("wave", np.sin)):
        result = convert_subgraph(read_model(path, signature=key), precision="float32")
        assert list(read(result.tflite, "").signatures) == [key]
        assert snr([function(x)], [*result.run({"x": x}).values()]) > 100
    with pytest.raises(ConversionError, match=r"no signature 'fall'.*\['rise', 'wave'\]"):
        read_model(path, signature="fall")
