"""Every way of naming a Paddle model leads to it."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from npubridge.cli import main
from npubridge.frontend.readers.paddle.schema import ProgramDesc
from tests.frontend.readers.paddle.models import (
    DATA,
    copied,
    expected,
    in_float,
    only_output,
    op,
    written,
)
from tests.support import snr


def assert_is_the_classifier(path, form="legacy"):
    x, wanted = expected(f"{form}/classifier")
    assert snr(wanted["y"], only_output(in_float(path, x), x)) > 100


@pytest.mark.parametrize(
    ("form", "name"),
    [
        *(("legacy", name) for name in ("model.pdmodel", "model.pdiparams", "model")),
        *(("pir", name) for name in ("model.json", "model.pdiparams", "model")),
    ],
)
def test_either_file_or_their_prefix(form, name):
    assert_is_the_classifier(str(DATA / form / "classifier" / name), form)


@pytest.mark.parametrize(
    ("program", "weights"), [("__model__", "__params__"), ("model", "params"), ("model", "weights")]
)
def test_the_file_names_of_paddle_1(tmp_path, program, weights):
    folder = copied("legacy/classifier", tmp_path)
    (folder / "model.pdmodel").rename(folder / program)
    (folder / "model.pdiparams").rename(folder / weights)
    for path in (folder, folder / program, folder / weights):
        assert_is_the_classifier(path)


def test_a_folder_with_an_odd_name_and_stray_files(tmp_path):
    folder = copied("pir/classifier", tmp_path).rename(tmp_path / "文字 v4.0")
    for name in ("config.json", "inference.yml", "model.pdiparams.info", "._model.pdmodel"):
        (folder / name).write_text("{}")
    assert_is_the_classifier(folder, "pir")


def test_shapes_may_differ_from_the_declared_ones_as_in_paddle(tmp_path):
    x = np.float32([[-1, 2, 3]])
    result = in_float(written(tmp_path, (-1, 100), op("relu")), x)
    np.testing.assert_array_equal(only_output(result, x), [[0, 2, 3]])


def test_a_variable_that_is_written_twice(tmp_path):
    x = np.float32([[1, 2, 3]])
    ops = (
        op("scale", scale=2.0),
        op("scale", {"X": "y"}, {"Out": "x"}, bias=1.0),
        op("elementwise_mul", {"X": "x", "Y": "y"}),
    )
    outputs = in_float(written(tmp_path, x.shape, *ops), x).run({"x": x})
    np.testing.assert_array_equal(outputs["y"], (2 * x + 1) * (2 * x))


def test_outputs_follow_their_columns_and_not_the_order_of_the_ops(tmp_path):
    x = np.float32([[-1, 2]])
    path = written(tmp_path, x.shape, op("relu"), op("abs", outputs={"Out": "z"}))
    program = ProgramDesc.FromString(path.read_bytes())
    program.blocks[0].ops.insert(3, op("fetch", {"X": "z"}, {"Out": "fetch"}, col=1))
    path.write_bytes(program.SerializeToString())
    assert list(in_float(path, x).run({"x": x})) == ["y", "z"]


def test_the_command_line_writes_the_same_file(tmp_path):
    model, output = DATA / "pir/classifier", tmp_path / "out.tflite"
    options = ["--target", "xnnpack", "--precision", "float32", "--shape", "x=4x3x8x10"]
    assert main(["convert", str(model), "-o", str(output), *options]) == 0
    assert output.read_bytes() == in_float(model, expected("pir/classifier")[0]).tflite


def test_the_text_line_example(tmp_path):
    """With a recognizer whose three classes are the colours: blue is blank, and red a space."""
    ops = (
        op("pool2d", outputs={"Out": "p"}, pooling_type="avg", ksize=[48, 8], strides=[48, 8]),
        op("reshape2", {"X": "p"}, {"Out": "r"}, shape=[0, 3, -1]),
        op("transpose2", {"X": "r"}, axis=[0, 2, 1]),
    )
    model = written(tmp_path, (-1, 3, 48, -1), *ops)
    (tmp_path / "keys.txt").write_text("字\n", encoding="utf-8")
    blue, green, red = (0, 0, 255), (0, 255, 0), (255, 0, 0)
    columns = np.uint8([[green, green, blue, green, red, green, blue, blue]])
    line = Image.fromarray(columns).resize((640, 96), Image.Resampling.NEAREST)
    line.save(tmp_path / "line.png")
    tool = DATA.parents[2] / "tools" / "read_text_line.py"
    command = [sys.executable, "-Xutf8", tool, model, "keys.txt", "line.png"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True)
    assert done.stdout == "字字 字\n"
    assert (tmp_path / "rec.tflite").read_bytes()[4:8] == b"TFL3"
