"""Stable delegates, such as MediaTek's, by way of a stand-in for benchmark_model."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from npubridge.validation.runner import verdict

PASSED, SETUP_FAILED, MISMATCH = 0, 2, 3
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-in is a shell script")


@pytest.fixture(scope="module")
def bundle(make_case):
    return make_case(1, target="apu", io_dtype="int8", arguments=["--count", "2"]).bundle


@pytest.fixture
def board(tmp_path):
    """The options for a board whose delegate behaves as the settings say."""
    program = tmp_path / "benchmark_model"
    stand_in = shlex.join(
        [sys.executable, str(Path(__file__).with_name("fake_benchmark_model.py"))]
    )
    program.write_text(f'#!/bin/sh\nexec {stand_in} "$@"\n')
    program.chmod(0o755)

    def options(**settings):
        (tmp_path / "settings.json").write_text(json.dumps(settings))
        return "--delegate", tmp_path / "settings.json", "--benchmark-model", program

    return options


def test_a_bundle_passes_through_a_stable_delegate(bundle, board, python, on_device):
    status, report = on_device(python, bundle, *board())
    assert (status, report["ops"]["status"]) == (PASSED, "agree")
    assert report["delegate"]["delegated_ops"] == report["delegate"]["ops"]
    times = {key: report["latency_ms"][key] for key in ("load", "warm_up", "median", "p95")}
    assert times == {"load": 1400, "warm_up": 9, "median": 2.5, "p95": 3.1}


def test_apu_finds_the_boards_program_and_settings(bundle, board, validate, monkeypatch):
    _, settings, _, program = board()
    monkeypatch.setattr(verdict, "APU_SETTINGS", str(settings))
    monkeypatch.setenv("PATH", str(program.parent))
    status, report = validate(bundle, "--delegate", "apu", "--outputs-only")
    assert (status, report["delegate"]["name"]) == (PASSED, str(settings))


def test_a_fault_is_located_though_the_program_tells_little(bundle, board, cli):
    finished = cli("validate", bundle, *board(offset=9, kernels=2, percentiles=False))
    assert finished.status == MISMATCH
    for fact in ("First diverging op", "some of", "2 partition(s)", "mean 2.75 ms"):
        assert fact in finished.out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kernels": 0}, "took no op"),
        ({"loads": False}, "Failed to load stable ABI delegate"),
        ({"offset": "crash"}, "failed with status 1"),
        ({"fatal": "The APU is busy"}, "FATAL: The APU is busy"),
    ],
)
def test_a_run_on_the_cpu_never_passes(bundle, board, validate, settings, message):
    status, report = validate(bundle, *board(**settings))
    assert status == SETUP_FAILED
    assert message in report["error"]


def test_missing_parts_are_named(bundle, board, validate, tmp_path):
    for options, message in (
        ([*board(), "--benchmark-model", tmp_path / "absent"], "cannot find the program"),
        ([*board(), "--delegate", tmp_path / "absent.json"], "do not exist"),
        ([*board(), "--delegate", "none"], "--benchmark-model needs"),
        ([*board(), "--delegate-option", "a=b"], "settings file"),
    ):
        status, report = validate(bundle, *options)
        assert status == SETUP_FAILED
        assert message in report["error"]
