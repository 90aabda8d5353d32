"""`convert`, `check`, `inspect`, `ops` and plug-ins."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from npubridge import Report, convert_subgraph
from npubridge.cli import _COMMANDS
from npubridge.segments import load_segments
from tests.support import Net, oracle, snr

CHECK = "check net.onnx --shape image=1,3,6,8"
PLUGIN = """
from npubridge import get_target, register_converter, register_target

register_target(get_target("apu").derive("mine", without_ops=["LOGISTIC"]))


@register_converter("Twice", domain="acme")
def twice(b, x):
    return b.add(x, x)
"""


def npubridge(line, **environment):
    """In a process of its own, which plug-ins may change for good."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])} | environment
    command = [sys.executable, "-X", "importtime", "-m", "npubridge", *line.split()]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("", {}),
        (
            "-t EdgeTPU --precision uint8 --io-layout nhwc --io-dtype image=uint8 --mean 1,2,3 "
            "--std 50 --output-tensor gate:0 --strict --effort fast",
            {
                "target": "edgetpu",
                "precision": "uint8",
                "io_layout": "nhwc",
                "io_dtype": {"image": "uint8"},
                "mean": [1, 2, 3],
                "std": 50,
                "outputs": ["gate:0"],
                "strict": True,
                "effort": "fast",
            },
        ),
        ("--cpu gate --keep-float Conv", {"cpu": ["gate"], "keep_float": ["Conv"]}),
        (
            "-t xnnpack --precision mixed --mixed-precision-db 45 --op-precision g*=float32",
            {
                "target": "xnnpack",
                "precision": "mixed",
                "mixed_precision_db": 45,
                "op_precision": {"g*": "float32"},
            },
        ),
        (
            "-t ethos-u --weight-bits 4 --sram-budget 1K --split-outputs",
            {"target": "ethos-u", "weight_bits": 4, "sram_budget": 1024, "split_outputs": True},
        ),
        (
            "--labels labels.txt --mean [1,2,3] --std (50) --bgr",
            {"labels": list("abcd"), "mean": [1, 2, 3], "std": 50, "bgr": True},
        ),
    ],
    ids=["defaults", "edge", "placement", "mixed", "small", "labels"],
)
def test_convert_mirrors_the_function(cli, convert, folder, flags, keywords):
    (folder / "labels.txt").write_text("a\nb\nc\nd\n")
    finished = cli(f"{convert} --report r.json --report r.html {flags}")
    shapes = {"image": (1, 3, 6, 8)}
    result = convert_subgraph("net.onnx", calibration="samples.npy", shapes=shapes, **keywords)
    assert finished.status == 0
    assert finished.out == f"{result.report}\nWrote out.tflite, r.json, r.html\n"
    assert (folder / "out.tflite").read_bytes() == result.tflite
    assert Report.from_json((folder / "r.json").read_text()) == result.report
    assert (folder / "r.html").read_text("utf-8") == result.report.to_html()


def test_check_and_inspect_agree_with_convert(cli, convert, folder):
    checked = cli(f"{CHECK} -t ethos-u --ops --report check.json")
    assert not (folder / "out.tflite").exists()
    cli(f"{convert} -t ethos-u --report convert.json")
    inspected = cli("inspect out.tflite -t ethos-u --ops --report inspect.json")
    for finished in (checked, inspected):
        assert finished.status == 0
        assert "'wave': ethos-u has no SIN" in finished.out
        assert any(line.split()[1:3] == ["npu", "CONV_2D"] for line in finished.out.splitlines())
    check, made, found = (
        [(op["op"], op["device"]) for op in json.loads(Path(f"{name}.json").read_text())["ops"]]
        for name in ("check", "convert", "inspect")
    )
    assert check == made == found


def test_segments_leave_named_nodes_to_the_host(cli, convert):
    assert cli(f"{convert} --segments --host wave -o out.zip").status == 0
    feed = {"image": np.load("samples.npy")[:1]}
    wanted = oracle(onnx.load("net.onnx"), [feed])[0]["wave:0"]
    assert snr(wanted, load_segments("out.zip").run(feed)["wave:0"]) > 25
    assert load_segments("out.zip")[0].result.report.provenance.arguments["host"] == ["wave"]
    with zipfile.ZipFile("out.zip") as archive:
        assert {".tflite", ".onnx"} < {Path(name).suffix for name in archive.namelist()}


def test_paths_may_hold_spaces_and_any_letter(cli, convert, folder):
    assert cli(convert, "-o", "modèle 1.tflite", "--report", "报告 $(x).html").status == 0
    assert {"modèle 1.tflite", "报告 $(x).html"} < {path.name for path in folder.iterdir()}


def test_ops_lists_converters_by_framework(cli):
    def listed(flags):
        return {tuple(line.split()[:2]) for line in cli(f"ops {flags}").out.splitlines()}

    assert {("onnx", "Conv"), ("paddle", "conv2d")} < listed("")
    assert ("paddle", "conv2d") in listed("--framework paddle")
    assert ("onnx", "Conv") not in listed("--framework paddle")


def test_a_plugin_adds_a_converter_and_a_target(cli, folder):
    net = Net()
    x = net.Twice(net.input(1, 4, name="größe"), domain="acme")
    onnx.save(net.model(net.Relu(x)), "custom.onnx")
    (folder / "mine.py").write_text(PLUGIN)
    line = "convert custom.onnx -o out.tflite --calibration random"
    assert "Twice" in cli(line).err
    finished = npubridge(f"{line} -t mine --plugin mine.py", PYTHONIOENCODING="ascii")
    assert finished.returncode == 0
    assert " on mine," in finished.stdout
    assert "'gr\\xf6\\xdfe'" in finished.stdout
    assert "acme.Twice" in npubridge("ops --plugin mine.py").stdout


@pytest.mark.parametrize("command", ["", *_COMMANDS])
def test_help_loads_neither_onnx_nor_litert(command):
    finished = npubridge(f"{command} --help")
    lines = finished.stderr.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert finished.stdout.startswith(f"usage: npubridge {command}")
    assert "argparse" in imported
    assert not imported & {"ai_edge_litert", "onnx", "PIL"}
    assert "numpy" not in imported or command == "validate"
