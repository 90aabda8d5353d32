"""A failure gives a message and a status, and harms no file."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

FAILED, INTERRUPTED, PIPE_CLOSED = 2, 130, 141
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}


@pytest.fixture
def unharmed(folder):
    """Whether the folder is still as it was, with an older output and report in it."""
    (folder / "out.tflite").write_text("old")
    (folder / "r.html").write_text("old")
    (folder / "broken.py").write_text("import no_such_module")

    def snapshot():
        return {path: path.read_bytes() for path in folder.iterdir()}

    before = snapshot()
    return lambda: snapshot() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-t tpu", "no target 'tpu'"),
        ("-t edgetpu --precision float32", "does not run float32"),
        ("--calibration absent.npy", "absent.npy"),
        ("--state h", "needs a name"),
        ("--shape image=1,3,x", "shapes"),
        ("--mean a,b", "not numbers"),
        ("--strict", "'wave'"),
        ("--plugin broken.py", "no_such_module"),
        ("--plugin absent.py", "absent.py"),
        ("--report r.txt", ".html or .json"),
        ("--report absent/r.json", "no folder absent"),
        ("-o .", "is a folder"),
        ("-o net.onnx", "would replace"),
        ("-o samples.npy", "would replace"),
        ("-o r.html", "would replace"),
        ("--accelerator ethos-u55-128", "need --compile"),
        ("--host Sin", "needs --segments"),
        ("--segments", "Name it OUT.zip"),
        ("--compile --target xnnpack", "xnnpack has no compiler"),
    ],
)
def test_convert_explains_and_writes_nothing(cli, convert, unharmed, flags, message):
    finished = cli(f"{convert} --report r.html {flags}")
    assert (finished.status, finished.out) == (FAILED, "")
    assert message in finished.err
    assert unharmed()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check absent.onnx", "absent.onnx"),
        ("check net.onnx", "image"),
        ("check samples.npy", "samples.npy"),
        ("inspect absent.tflite", "absent.tflite"),
        ("inspect net.onnx", "not a .tflite file"),
        ("bundle out.tflite --samples samples.npy", "not a .tflite file"),
        ("", "COMMAND"),
    ],
)
def test_other_commands_explain_too(cli, unharmed, line, message):
    finished = cli(line)
    assert finished.status == FAILED
    assert message in finished.err
    assert unharmed()


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), FAILED, "No space left"),
        (MemoryError(), FAILED, "out of memory"),
        (KeyboardInterrupt(), INTERRUPTED, "interrupted"),
    ],
)
def test_a_failure_while_writing(cli, convert, unharmed, monkeypatch, error, status, message):
    def fail(_):
        raise error

    monkeypatch.setattr(os, "fsync", fail)
    finished = cli(f"{convert} --report r.html")
    assert finished.status == status
    assert message in finished.err
    assert unharmed()


@pytest.mark.skipif(os.name != "posix", reason="it needs signals and resource limits")
@pytest.mark.parametrize(
    ("plugin", "status", "message"),
    [
        (
            "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))",
            FAILED,
            "npubridge: cannot write out.tflite: File too large.",
        ),
        (
            "import signal, npubridge\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
            "@npubridge.register_converter('Sin', target='apu')\n"
            "def sin(b, x): signal.raise_signal(signal.SIGINT)",
            INTERRUPTED,
            "npubridge: interrupted",
        ),
    ],
    ids=["the system refuses the write", "Ctrl-C"],
)
def test_a_real_process_fails_cleanly(convert, unharmed, tmp_path_factory, plugin, status, message):
    path = tmp_path_factory.mktemp("plugin") / "trouble.py"
    path.write_text(plugin)
    command = [sys.executable, "-B", "-m", "npubridge", *convert.split(), "--plugin", path]
    finished = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
    assert (finished.returncode, finished.stderr.splitlines()[-1]) == (status, message)
    assert "Traceback" not in finished.stderr
    assert unharmed()


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "npubridge", "ops"]
    with open(writer, "wb") as pipe:
        finished = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=ENVIRONMENT)
    assert (finished.returncode, finished.stderr) == (PIPE_CLOSED, b"")
