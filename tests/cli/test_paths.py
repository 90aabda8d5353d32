"""No output replaces an input, and flags are read as people type them."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from npubridge import ConversionError, Report
from tests.support import Net

PADDLE = sorted((Path(__file__).parents[1] / "data").rglob("*.pdiparams"))[0]


@pytest.mark.parametrize(
    ("flags", "path"),
    [
        ("big.onnx", "weights.bin"),
        (f"paddle/{PADDLE.name.removesuffix('.pdiparams')}", f"paddle/{PADDLE.name}"),
        ("net.onnx --labels labels.txt", "labels.txt"),
        ("net.onnx --calibration photos", "photos/cats/a.png"),
        ("net.onnx --constant image=samples.npy", "samples.npy"),
    ],
)
def test_an_output_may_not_name_any_input(cli, folder, flags, path):
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(onnx.load("net.onnx"), "big.onnx", **external)
    shutil.copytree(PADDLE.parent, "paddle")
    Path("labels.txt").write_text("cat\n")
    Path("photos/cats").mkdir(parents=True)
    Image.new("RGB", (8, 6)).save("photos/cats/a.png")
    before = Path(path).read_bytes()
    finished = cli(f"convert {flags} --precision float32 -o {path}")
    assert (finished.status, Path(path).read_bytes()) == (2, before)
    assert "would replace" in finished.err


@pytest.mark.parametrize("path", ["out.tflite", "samples.npy", "net.onnx"])
def test_a_validation_report_may_not_name_any_input(cli, convert, path):
    cli(f"{convert} --effort fast")
    before = Path(path).read_bytes()
    finished = cli(
        f"validate out.tflite --samples samples.npy --source net.onnx --save-json {path}"
    )
    assert (finished.status, Path(path).read_bytes()) == (2, before)
    assert "would replace" in finished.err


def test_an_unwritable_folder_is_refused_before_the_work(cli, convert, monkeypatch):
    def refuse(**_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    assert cli(convert).err == "npubridge: cannot write out.tflite: Permission denied.\n"


def test_a_report_that_fails_leaves_the_old_model(cli, convert, monkeypatch):
    def refuse(*_):
        raise ConversionError("the disk is full")

    Path("out.tflite").write_bytes(b"old")
    monkeypatch.setattr(Report, "save", refuse)
    assert cli(f"{convert} --report r.json").status == 2
    assert Path("out.tflite").read_bytes() == b"old"


def test_a_single_input_needs_no_name_and_choices_no_case(cli):
    flags = "--shape 1,3,6,8 --io-layout NHWC --io-dtype INT8 --precision INT8"
    assert cli(f"check net.onnx {flags} --report r.json").status == 0
    (port,) = json.loads(Path("r.json").read_text())["inputs"]
    assert (port["shape"], port["dtype"]) == ([1, 6, 8, 3], "int8")


@pytest.mark.parametrize("value", ["0.5", "1,2,3", "[[1,2,3]]", "gain.npy"])
def test_constants_and_state_have_flags(cli, value):
    net = Net()
    x, h, gain = (net.input(1, 3, name=name) for name in ("x", "h", "gain"))
    onnx.save(net.model(net.Add(net.Mul(x, gain), h, name="sum")), "sum.onnx")
    np.save("gain.npy", [1, 2, 3])
    flags = f"--constant gain={value} --state h=sum:0 --report r.json"
    assert cli(f"check sum.onnx {flags}").status == 0
    assert [port["name"] for port in json.loads(Path("r.json").read_text())["inputs"]] == ["x", "h"]
    assert "needs a name" in cli("check sum.onnx --shape 1,3").err
