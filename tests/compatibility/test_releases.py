"""What users wrote for an earlier release, and what they saved with it, keeps working.

Each release wrote the files in its folder, from the models below. Never replace them.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from npubridge import Report, load_segments
from npubridge.cli import main
from tests.compatibility.surface import surface
from tests.support import Net, oracle, snr

ROOT = Path(__file__).parents[2]
RELEASES = sorted(Path(__file__).parent.glob("release_*"))
PROGRAMS = [program for release in RELEASES for program in sorted(release.glob("*.py"))]
STREAMING = Path(__file__).with_name("release_3177184")
SAMPLES = np.random.default_rng(3).normal(size=(16, 3, 6, 8)).astype(np.float32)
FRAMES = np.random.default_rng(4).normal(size=(24, 1, 4)).astype(np.float32)


def model():
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 6, 8, name="x"), 3, 4, k=3, name="stem"))
    return net.model(net.Sigmoid(net.conv(x, 4, 2), name="gate"))


def detector():
    """Its NonZero has no fixed shape, and so runs on the host."""
    net = Net()
    x = net.conv(net.input(1, 3, 6, 8, name="x"), 3, 4, k=3, name="stem")
    return net.model(x, net.NonZero(x, name="found"))


def stream():
    text = """<ir_version: 9, opset_import: ["": 18]>
        vad (float[1,4] x, float[1,4] h, float rate) => (float[1,4] y, float[1,4] h_next) {
            scale = Constant<value_float = 8000.0>()  decay = Div(scale, rate)
            old = Mul(h, decay)  total = Add(x, old)  h_next = Tanh(total)  y = Sigmoid(h_next)
        }"""
    return onnx.parser.parse_model(text)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def folder(tmp_path, monkeypatch):
    onnx.save(model(), tmp_path / "model.onnx")
    onnx.save(detector(), tmp_path / "detector.onnx")
    onnx.save(stream(), tmp_path / "vad.onnx")
    np.save(tmp_path / "samples.npy", SAMPLES)
    np.save(tmp_path / "frames.npy", FRAMES)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_holds(new, old, path=""):
    """Every key and value of the old JSON is in the new."""
    if isinstance(old, dict):
        assert set(old) <= set(new), path
        for key in old:
            assert_holds(new[key], old[key], f"{path}/{key}")
    elif isinstance(old, list):
        for ours, theirs in zip(new, old, strict=True):
            assert_holds(ours, theirs, path)
    else:
        assert new == old, path


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_the_manuals_programs_run(program, folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    # Each has a process of its own, since it registers converters or fusions for good.
    finished = subprocess.run([sys.executable, "-P", program], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.slow
def test_the_manuals_commands_run(release, folder):
    pytest.importorskip("ethosu.vela")
    for line in (release / "commands.txt").read_text().splitlines()[1:]:
        assert main(shlex.split(line)) == 0, line


def test_no_public_name_parameter_or_flag_is_lost(release):
    then, now = json.loads((release / "surface.json").read_text()), surface()
    for kind in ("members", "flags"):
        lost = {name: set(old) - set(now[kind][name]) for name, old in then[kind].items()}
        assert {name: names for name, names in lost.items() if names} == {}
    for name, old in then["functions"].items():
        new = now["functions"][name]
        assert new["by position"][: len(old["by position"])] == old["by position"], name
        assert set(old["all"]) <= set(new["all"]), name
        assert set(new["required"]) <= set(old["required"]), name


def test_a_report_opens_whole(release):
    text = (release / "report.json").read_text()
    report, stored = Report.from_json(text), json.loads(text)
    del stored["version"]
    assert_holds(json.loads(report.to_json()), stored)
    assert "gate" in report.to_html()


def test_a_bundle_gives_the_result_that_it_gave(release, folder):
    options = ["--delegate", "none", "--save-json", "now.json"]
    assert main(["validate", str(release / "check.pyz"), *options]) == 0
    then, now = (
        json.loads(path.read_text()) for path in (release / "result.json", folder / "now.json")
    )
    for key in ("version", "status", "model", "samples", "delegate"):
        assert_holds(now[key], then[key])
    for key in ("device", "latency_ms", "ops"):
        assert set(then[key]) <= set(now[key])
    assert set(then["outputs"][0]) <= set(now["outputs"][0])
    assert now["outputs"][0]["tolerance"] == pytest.approx(then["outputs"][0]["tolerance"])


def test_a_segments_archive_runs(release):
    segments, feed = load_segments(release / "detector.zip"), {"x": SAMPLES[:1]}
    name = detector().graph.output[0].name
    assert len(segments) == 2
    assert "found" in segments[1].causes
    assert "stem" in segments[0].result.report.to_json()
    assert snr([oracle(detector(), [feed])[0][name]], [segments.run(feed)[name]]) > 30


def test_a_files_metadata_still_gives_its_layout_and_node_names(release, folder, capsys):
    file = str(release / "model.tflite")
    assert main(["inspect", file, "--ops"]) == 0
    assert "stem" in capsys.readouterr().out
    options = ["--samples", "samples.npy", "--source", "model.onnx", "--json"]
    assert main(["validate", file, *options]) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["float_snr_db"]["device"] > 30


def test_reports_of_two_releases_compare(capsys):
    assert main(["compare", *(str(release / "report.json") for release in RELEASES[:2])]) == 0
    assert "against float" in capsys.readouterr().out


def test_a_streaming_file_and_its_bundle_keep_their_state(folder, capsys):
    assert main(["inspect", str(STREAMING / "vad.tflite")]) == 0
    assert "fed by the output 'h_next'" in capsys.readouterr().out
    assert main(["validate", str(STREAMING / "vad.pyz"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == len(FRAMES)
