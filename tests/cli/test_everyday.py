"""Signatures, metrics and provenance on the command line, and the manual's page on them."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import npubridge
from npubridge import Report, convert_subgraph
from tests.support import Net
from tests.test_manual import blocks

PAGE = "docs/everyday.md"
CONFIG = """
model = "net.onnx"
effort = "fast"
calibration = "samples.npy"

[signatures.tall]
shapes = { image = [1, 3, 6, 8] }

[signatures."v1.low"]
graph = "other.onnx"
calibration = "low.npy"
shape = [1, 3, 2, 8]
outputs = ["gate:0"]
"""
FLAGS = (
    "net.onnx --signature tall.shape=image=1,3,6,8 --signature v1.low.model=other.onnx "
    "--signature v1.low.shape=1x3x2x8 --signature v1.low.outputs=gate:0"
)


def saved(name):
    return Report.from_json(Path(name).read_text())


@pytest.fixture
def two_sources(folder):
    shutil.copy("net.onnx", "other.onnx")
    np.save("low.npy", np.load("samples.npy")[:, :, :2])
    Path("c.toml").write_text(CONFIG)


def test_flags_a_config_and_the_function_give_the_same_signatures(cli, two_sources):
    low = {"graph": "other.onnx", "calibration": "low.npy", "shapes": (1, 3, 2, 8)}
    signatures = {
        "tall": {"shapes": {"image": (1, 3, 6, 8)}},
        "v1.low": low | {"outputs": "gate:0"},
    }
    result = convert_subgraph(
        "net.onnx", calibration="samples.npy", effort="fast", signatures=signatures
    )
    samples = "--calibration samples.npy --signature v1.low.calibration=low.npy --effort fast"
    for line in ("--config c.toml", f"{FLAGS} {samples}"):
        assert cli(f"convert {line} -o out.tflite --report r.json --report r.html").status == 0
        assert (Path("out.tflite").read_bytes(), saved("r.json")) == (result.tflite, result.report)
    for line in ("check --config c.toml", f"check {FLAGS}", "inspect out.tflite"):
        assert cli(f"{line} --report r.json").status == 0
        found = saved("r.json").signatures
        assert {
            key: (part.inputs[0].shape[2], len(part.cpu_ops)) for key, part in found.items()
        } == {
            key: (part.inputs[0].shape[2], len(part.cpu_ops))
            for key, part in result.report.signatures.items()
        }
        assert [part.outputs[0].name for part in found.values()] == ["wave:0", "gate:0"]


@pytest.mark.slow
def test_vela_judges_every_signature(cli, two_sources):
    pytest.importorskip("ethosu.vela")
    line = "convert --config c.toml -t ethos-u -o out.tflite --compile --report r.json"
    assert cli(line).status == 0
    report = saved("r.json")
    assert (report.compiler.agrees, report.compiler.cpu_ops) == (True, len(report.cpu_ops))
    assert not report.memory.estimated


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--signature a.calibraton=x", "signature 'a': a signature has no option 'calibraton'"),
        ("--signature shape=1,2", "needs the form NAME or NAME.KEY=VALUE"),
        ("--signature a.model=other.onnx -o other.onnx", "would replace another file"),
        ("--signature a --segments", "segments have one entry point"),
        ("--metric score", "needs the form FILE.py:FUNCTION"),
        ("--metric absent.py:score", "absent.py failed to load"),
        ("--metric absent:score", "cannot import absent"),
        ("--metric math:pi", "math has no function 'pi'"),
        ("--min-metric 1", "`min_metric` needs `metric`"),
    ],
)
def test_bad_flags_are_explained(cli, convert, two_sources, flags, message):
    finished = cli(f"{convert} {flags}")
    assert finished.status == 2
    assert message in finished.err


@pytest.mark.parametrize("floor", ["--min-snr-db 90", "--metric scores:half --min-metric 0.6"])
def test_a_missed_floor_writes_the_report_and_keeps_the_model(cli, convert, monkeypatch, floor):
    Path("scores.py").write_text("def half(outputs, float_outputs):\n    return 0.5\n")
    monkeypatch.syspath_prepend(".")
    Path("out.tflite").write_text("older")
    assert cli(f"{convert} --effort fast --report r.json {floor}").status == 2
    report = saved("r.json")
    assert (report.model, report.metric) == ("net.onnx", 0.5 if "metric" in floor else None)
    assert report.outputs[0].snr_db < 90
    assert Path("out.tflite").read_text() == "older"


def test_a_file_can_be_made_again_from_what_it_records(cli, folder):
    paths = f"{folder}/net.onnx --calibration {folder}/samples.npy --cache-dir {folder}/cache"
    flags = "--shape 1,3,6,8 -t ethos-u --io-dtype int8 --keep-float gate --effort fast"
    assert cli(f"convert {paths} {flags} -o out.tflite --report r.json").status == 0
    for name in ("out.tflite", "r.json"):
        assert folder.name.encode() not in Path(name).read_bytes()
    last_line = cli("inspect out.tflite --report found.json").out.splitlines()[-1]
    record = saved("found.json").provenance
    assert record == saved("r.json").provenance
    assert f"npubridge {npubridge.__version__} from the source {record.source_hash}" in last_line
    again = convert_subgraph(
        onnx.load("net.onnx"), calibration=np.load("samples.npy"), **record.arguments
    )
    assert again.tflite == Path("out.tflite").read_bytes()


@pytest.mark.slow
def test_the_manuals_commands_run(cli):
    net = Net()
    # Large enough that a longer list of arguments is under 1% of the file.
    features = net.Relu(net.conv(net.input(1, 3, "height", 8), 3, 96, 3))
    model = net.model(net.Flatten(net.GlobalAveragePool(net.conv(features, 96, 2))))
    model.graph.node[-1].output[0] = model.graph.output[0].name = "y"
    onnx.save(model, "model.onnx")
    Path("npubridge.toml").write_text(blocks(PAGE, "toml")[0])
    Path("scores.py").write_text(blocks(PAGE, "python")[0])
    lines = [line for block in blocks(PAGE, "sh") for line in block.splitlines()]
    finished = [cli("", *shlex.split(line)[1:]) for line in lines]
    assert [each.out + each.err for each in finished if each.status] == []
    assert json.loads(Path("report.json").read_text())["metric"] >= 0.9
