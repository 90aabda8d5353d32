"""Every example in the pages on converting, run as it is written."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from npubridge.cli import main
from npubridge.frontend import registry
from tests.support import Net
from tests.test_manual import blocks


@pytest.fixture
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    known = {name: list(found) for name, found in registry._CONVERTERS.items()}
    monkeypatch.setattr(registry, "_CONVERTERS", known)
    np.save("samples.npy", Net().normal(8, 3, 6, 8))
    return np.load("samples.npy")


def save(net, path, **outputs):
    for name, value in outputs.items():
        net.nodes.append(onnx.helper.make_node("Identity", [value], [name]))
    onnx.save(net.model(*outputs), path)


def run(page, **names):
    for block in blocks(f"docs/{page}", "python"):
        exec(block, names)
    for line in "".join(blocks(f"docs/{page}", "sh")).splitlines():
        assert main(shlex.split(line)[1:]) == 0
    return names


def test_converting(samples):
    net = Net()
    x = net.input(1, 3, 6, 8)
    boxes = net.conv(x, 3, 4)
    save(net, "model.onnx", y=boxes)
    save(net, "detector.onnx", output=net.Concat(boxes, net.Sigmoid(net.conv(x, 3, 3)), axis=1))
    opened = onnx.load("model.onnx")
    for port in (opened.graph.input[0], opened.graph.output[0]):
        for axis, name in zip(port.type.tensor_type.shape.dim[2:], "hw", strict=False):
            axis.dim_param = name
    onnx.save(opened, "open_axes.onnx")
    assert run("converting.md")["outputs"]["y"].shape == (1, 4, 6, 8)


def test_segments(samples):
    net = Net()
    save(net, "detector.onnx", y=net.NonZero(net.Relu(net.conv(net.input(1, 3, 6, 8), 3, 4))))
    assert len(run("segments.md", samples=samples)["outputs"]["y"]) == 4


def test_streaming(samples):
    net = Net()
    x, h, rate = net.input(1, 4), net.input(1, 3, name="h"), net.input(name="rate")
    gain = net.Div(rate, 32000.0)
    state = net.Tanh(net.Add(net.MatMul(x, net.normal(4, 3)), net.Mul(h, gain)))
    save(net, "vad.onnx", speech=net.MatMul(state, net.normal(3, 1)), h_next=state)
    frames = net.normal(12, 1, 4)
    np.save("frames.npy", frames)
    names = run("streaming.md")
    wanted = np.zeros((1, 3))
    for frame in frames:
        wanted = np.tanh(frame @ onnx.numpy_helper.to_array(net.weights[1]) + wanted / 2)
    port = names["h"]
    got = (names["state"].astype(int) - port.zero_point) * port.scale
    np.testing.assert_allclose(got, wanted, atol=0.06)


def test_pytorch(samples):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    from tests.frontend.readers.test_torch import Classifier

    model, x = Classifier().eval(), torch.from_numpy(samples)
    torch.export.save(torch.export.export(model, (x[:1],)), "model.pt2")
    run("pytorch.md", model=model, loader=torch.utils.data.DataLoader([(v, 0) for v in x], 3))
    assert Path("model.tflite").read_bytes()[4:8] == b"TFL3"
