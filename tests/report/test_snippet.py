"""The code on the page, run as a user would run it."""

import html
import json
import os
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from npubridge import convert_subgraph
from npubridge.report import joined
from npubridge.tflite.model import Signature
from npubridge.tflite.reader import read
from npubridge.tflite.writer import write
from tests.support import Net, oracle, random_feeds, snr

AWKWARD = "a'\"\\\n#); raise SystemExit(1) # </pre>é\u202e"


def snippet_of(result):
    return html.unescape(
        re.search(r'(?s)<pre id="snippet">(.*?)</pre>', result.report.to_html())[1]
    )


@pytest.fixture
def feeder(tmp_path, monkeypatch):
    def load(result):
        monkeypatch.chdir(tmp_path)
        result.save("model.tflite")
        names = {}
        exec(snippet_of(result), names)
        return names["run"]

    return load


def two_way_model():
    net = Net()
    image, gain = net.input(1, 3, 6, 8, name=AWKWARD), net.input(1, 4, name="gain")
    features = net.Mul(net.conv(image, 3, 4, 3), net.Reshape(gain, [1, 4, 1, 1]), name=AWKWARD)
    return net.model(features, net.Flatten(net.GlobalMaxPool(features)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"io_layout": "nhwc", "io_dtype": "int8"},
        {"io_layout": "nhwc", "io_dtype": "uint8", "precision": "uint8"},
        {"io_dtype": "float16", "precision": "float32"},
    ],
    ids=lambda options: "-".join(options.values()),
)
def test_it_computes_what_the_source_does(feeder, options):
    model = two_way_model()
    feeds = random_feeds(model, 8)
    result = convert_subgraph(model, "xnnpack", calibration=feeds, effort="fast", **options)
    got, wanted = feeder(result)(feeds[0]), oracle(model, feeds[:1])[0]
    assert list(got) == list(wanted)
    for name, value in result.run(feeds[0]).items():
        assert snr(wanted[name], got[name]) > 20
        assert snr(value, got[name]) > 50


@pytest.mark.parametrize("layout", ["source", "nhwc"])
def test_a_pixel_input_takes_pixels_in_the_shape_of_the_file(feeder, layout):
    net = Net()
    model = net.model(net.conv(net.input(1, 3, 6, 8), 3, 4, 3))
    pixels = np.random.default_rng(0).integers(0, 256, (8, 1, 3, 6, 8))
    feeds = [{"x": np.float32((each - 128) / 64)} for each in pixels]
    options = {"io_dtype": "uint8", "io_layout": layout, "mean": 128, "std": 64}
    result = convert_subgraph(model, "xnnpack", calibration=feeds, effort="fast", **options)
    given = pixels[0].transpose(0, 2, 3, 1) if layout == "nhwc" else pixels[0]
    (got,), (wanted,) = feeder(result)({"x": given}).values(), oracle(model, feeds)[0].values()
    assert snr(wanted, got) > 25


def test_each_signature_has_code_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = Net()
    models = {AWKWARD: two_way_model(), "other": net.model(net.Relu(net.input(1, 5)))}
    options = {"calibration": "random", "effort": "fast", "io_layout": "nhwc", "io_dtype": "int8"}
    results = {key: convert_subgraph(model, "xnnpack", **options) for key, model in models.items()}
    files = (replace(read(results[k].tflite, "").model, signature=Signature(k)) for k in models)
    (tmp_path / "model.tflite").write_bytes(write(*files))
    page = joined({key: result.report for key, result in results.items()}).to_html()
    for key, code in zip(models, re.findall(r"(?s)<pre>(.*?)</pre>", page), strict=True):
        exec(html.unescape(code), names := {})
        (feed,) = random_feeds(models[key], 1)
        for name, value in results[key].run(feed).items():
            assert snr(value, names["run"](feed)[name]) > 50


@pytest.mark.skipif("NPUBRIDGE_BOARD_PYTHON" not in os.environ, reason="no tflite-runtime")
def test_it_runs_on_a_board_with_the_other_import(mixed, tmp_path):
    mixed.save(tmp_path / "model.tflite")
    code = snippet_of(mixed).replace("from ai_edge_litert", "from tflite_runtime")
    code += "import json; print(json.dumps(results['head:0'].tolist()))"
    command = [os.environ["NPUBRIDGE_BOARD_PYTHON"], "-I", "-c", code]
    got = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert snr(mixed.run({"image": np.zeros((1, 3, 8, 10))})["head:0"], got) > 20
