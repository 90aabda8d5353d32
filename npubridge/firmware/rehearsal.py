"""Running a file once in the real TFLite Micro, to find what it refuses and the arena it uses.

That happens in a process of its own, since TFLite Micro aborts on some files, and gives its
reasons and its figures only on standard error.
"""

import importlib.util
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from npubridge.errors import ConversionError
from npubridge.firmware.resolver import WAY_OUT
from npubridge.validation.runner.model import Model

_PROGRAM = """
import sys
import numpy as np
from tflite_micro import runtime

interpreter = runtime.Interpreter.from_file("model.tflite", arena_size=int(sys.argv[1]))
for index, feed in enumerate(np.load("feeds.npz").values()):
    interpreter.set_input(feed, index)
interpreter.invoke()
interpreter.print_allocations()
"""


def can_rehearse(model: Model) -> bool:
    """The Python package has no Ethos-U kernel."""
    return "ethos-u" not in model.custom_ops and bool(importlib.util.find_spec("tflite_micro"))


def rehearse(model: Model, feeds: Sequence[np.ndarray], arena_size: int) -> int:
    """The bytes that the model uses of an arena of this size."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tflite").write_bytes(model.content)
        np.savez(Path(folder, "feeds.npz"), *feeds)
        command = [sys.executable, "-c", _PROGRAM, str(arena_size)]
        finished = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
    used = re.search(r"Arena allocation total (\d+) bytes", finished.stderr)
    if finished.returncode or not used:
        cause = (
            " ".join(finished.stderr.partition("Traceback")[0].split()) or finished.stderr[-200:]
        )
        raise ConversionError(
            f"TFLite Micro cannot run {model.label}: {cause or 'it crashed'}. {WAY_OUT}"
        )
    return int(used[1])
