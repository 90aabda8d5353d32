"""What commands write to standard error."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from npubridge import convert_subgraph
from npubridge.cli.terminal import progress_bar


class Line(str):
    def __new__(cls, text, done):
        line = super().__new__(cls, text)
        line.done = done
        return line


def test_a_terminal_gets_each_line_once_and_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar() as progress:
        assert progress.wants_updates
        for line in ("[red]Reading", *(Line("Rounding", done) for done in (0.1, 0.2, 0.4))):
            progress(line)
    shown = re.sub(r"\x1b\[[\d;?]*\w", "", capsys.readouterr().err)
    assert (shown.count("[red]Reading"), shown.count("Rounding")) == (1, 1)
    assert re.search(r"40% 0:00:\d\d spent, 0:00:\d\d left", shown)


def test_a_log_gets_only_the_lines(capsys):
    with progress_bar() as progress:
        assert not hasattr(progress, "wants_updates")
        progress(Line("Rounding", 0.5))
    assert capsys.readouterr().err == "Rounding\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "convert net.onnx -o b.tflite --shape 1,3,6,8 --calibration samples.npy --effort fast",
        "validate a.tflite --samples samples.npy --delegate xnnpack --runs 1",
    ],
)
def test_litert_does_not_announce_its_delegate(folder, monkeypatch, line):
    convert_subgraph("net.onnx", "xnnpack", shapes="1,3,6,8", precision="float32").save("a.tflite")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    command = [sys.executable, "-m", "npubridge", *line.split()]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "INFO" not in finished.stderr
