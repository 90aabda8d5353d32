"""The commands of docs/walkthrough.md, less those that need Coral's or Qualcomm's compiler."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support import Net

PAGE = Path(__file__).parents[2] / "docs" / "walkthrough.md"


def test_the_walkthrough_ends_in_validated_files(cli, folder):
    pytest.importorskip("ethosu.vela")
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 16, 16, name="image"), 3, 8, 3, s=2, p=1))
    scores = net.MatMul(net.Flatten(net.GlobalAveragePool(x)), net.normal(8, 5))
    onnx.save(net.model(scores), "model.onnx")
    (folder / "photos").mkdir()
    for index in range(16):
        pixels = net.random.integers(0, 16 * index + 16, (20, 24, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/{index}.png")

    page = PAGE.read_text()
    shared = re.search(r'(?m)^IO="(.*)"$', page)[1]
    lines = [
        line
        for line in re.findall(r"(?m)^npubridge (.*)$", page)
        if not re.search("coral|snapdragon", line)
    ]
    assert {line.split()[0] for line in lines} == {
        "check",
        "convert",
        "bundle",
        "validate",
        "firmware",
    }
    for line in lines:
        finished = cli(line.replace("$IO", shared))
        assert finished.status == 0, f"{line}\n{finished.out}{finished.err}"
    assert "AddEthosU" in (folder / "firmware/model_resolver.cc").read_text()
    assert cli("validate u65.pyz --delegate none").out.startswith("PASSED")
