"""SRAM and flash in the report, the budget, and the order of the ops."""

import csv
import subprocess
import sys

import pytest

from npubridge import Report
from npubridge.verify import compiler as vendor
from npubridge.verify import placement
from tests.support import Net, quantized, random_feeds


def convert(model, target="ethos-u", **options):
    return quantized(model, target, 15, random_feeds(model, 2), **options)


def about_memory(report):
    return [warning for warning in report.warnings if "SRAM" in warning]


@pytest.fixture
def model():
    net = Net()
    wide = net.Relu(net.conv(net.input(1, 4, 32, 32), 4, 64, name="wide"))
    return net.model(net.conv(wide, 64, 8, k=3, p=1, name="narrow"))


@pytest.fixture
def with_vela(monkeypatch):
    pytest.importorskip("ethosu.vela")
    monkeypatch.setattr(placement, "can_measure_memory", vendor.can_measure_memory)


def test_the_estimate_is_marked_and_counts_what_is_alive_together(model):
    report = convert(model).report
    assert (report.memory.sram_bytes, report.memory.estimated) == (32 * 32 * (64 + 8), True)
    assert report.memory.flash_bytes == 4 * 64 + 9 * 64 * 8 + 4 * (64 + 8)
    assert "SRAM 72.0 KiB, flash 5.0 KiB, estimated" in str(report)
    assert "72.0 KiB" in report.to_html()
    assert Report.from_json(report.to_json()) == report
    assert convert(model, "apu").report.memory is None


def test_the_estimate_counts_shared_weights_once():
    net = Net()
    x, weight = net.input(1, 64), net.normal(64, 64, scale=0.1)
    for _ in range(8):
        x = net.Tanh(net.MatMul(x, weight))
    report = quantized(net.model(x), "ethos-u", 15).report
    assert weight.size < report.memory.flash_bytes < 2 * weight.size


def test_a_budget_that_is_passed_names_the_tensors_at_the_peak(model):
    assert not about_memory(convert(model, sram_budget="72K").report)
    (warning,) = about_memory(convert(model, sram_budget="71K").report)
    assert "'wide' (int8 [1, 32, 32, 64], 64.0 KiB), 'narrow'" in warning


@pytest.mark.usefixtures("with_vela")
def test_vela_gives_the_figures_where_it_is_installed(model, tmp_path):
    result = convert(model)
    result.save(tmp_path / "m.tflite")
    command = [sys.executable, "-m", "ethosu.vela", "m.tflite", "--output-dir", "."]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    (row,) = csv.DictReader(next(tmp_path.glob("*.csv")).read_text().splitlines())
    memory = result.report.memory
    assert not memory.estimated
    assert memory.sram_bytes == 1024 * float(row["sram_memory_used"])
    assert memory.flash_bytes == 1024 * float(row["off_chip_flash_memory_used"])


@pytest.mark.usefixtures("with_vela")
@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85"])
def test_vela_is_asked_to_meet_the_budget(model, target):
    """It computes the two layers in stripes, so the wide tensor never exists whole."""
    report = convert(model, target, sram_budget="40K").report
    assert (report.memory.sram_bytes <= 40 * 1024, about_memory(report)) == (True, [])
    (warning,) = about_memory(convert(model, target, sram_budget="4K").report)
    assert "estimated" not in warning


def test_the_hungrier_branch_goes_first():
    net = Net()
    x = net.input(1, 2, 16, 16)
    hungry = net.conv(net.Tanh(net.conv(x, 2, 64)), 64, 1)
    result = convert(net.model(net.Mul(net.conv(x, 2, 32), hungry)))
    assert result.report.memory.sram_bytes == 16 * 16 * (2 + 64 + 64)
