"""The examples of the README and of the page on converting, run as they are written."""

import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from npubridge import convert_subgraph
from npubridge.cli import main
from tests.support import Net
from tests.transformers import sentences, transformer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    net = Net()
    x = net.conv(net.input(1, 3, 6, 8), 3, 4, k=3)
    onnx.save(net.model(x), tmp_path / "model.onnx")
    onnx.save(net.model(net.ScaledTanh(x, domain="my.ops", alpha=2.0)), tmp_path / "custom.onnx")
    np.save(tmp_path / "samples.npy", net.normal(16, 3, 6, 8))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", ["README.md", "docs/converting.md"])
def test_the_first_example_writes_a_file(folder, page):
    exec(blocks(page, "python")[0], {})
    assert (folder / "model.tflite").read_bytes()[4:8] == b"TFL3"


def test_the_examples_on_precision_run(folder):
    names = {}
    for block in blocks("docs/accuracy.md", "python"):
        exec(block, names)
    assert {op.dtype for op in names["result"].report.ops if op.macs} == {"int16"}


def test_the_examples_on_transformers_run(folder):
    model = transformer(tokens=8, layers=1, masked=True)
    onnx.save(model, "encoder.onnx")
    feeds = sentences(model, 8)
    np.savez("tokens.npz", **{name: np.concatenate([f[name] for f in feeds]) for name in feeds[0]})
    names = {}
    for block in blocks("docs/transformers.md", "python"):
        exec(block, names)
    assert len(names["small"].tflite) < (folder / "encoder.tflite").stat().st_size


def test_the_readme_converts_a_module(folder):
    torch = pytest.importorskip("torch")
    timm = SimpleNamespace(create_model=lambda *_, **__: torch.nn.Conv2d(3, 4, 3))
    loader = torch.utils.data.DataLoader([(torch.randn(3, 6, 8), 0) for _ in range(9)], 4)
    names = {"timm": timm, "loader": loader, "convert_subgraph": convert_subgraph}
    exec(blocks("README.md", "python")[1], names)
    assert (folder / "resnet18.tflite").read_bytes()[4:8] == b"TFL3"


def test_the_readme_commands_convert_and_validate(folder):
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("npubridge ")]
    assert [main(command) for command in commands] == [0, 0]
    assert subprocess.run([sys.executable, "check.pyz"], capture_output=True).returncode == 0


def test_the_readme_converter_works_as_a_plug_in(folder):
    (folder / "plugin.py").write_text(blocks("README.md", "python")[2])
    command = [sys.executable, "-m", "npubridge", "check", folder / "custom.onnx", "--ops"]
    done = subprocess.run(
        [*command, "--plugin", folder / "plugin.py"], cwd=ROOT, capture_output=True, text=True
    )
    assert "TANH" in done.stdout


def test_every_argument_is_described():
    page = (ROOT / "docs/converting.md").read_text()
    arguments = list(inspect.signature(convert_subgraph).parameters)[1:]
    assert [name for name in arguments if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
