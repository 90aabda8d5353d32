"""What a command writes to standard error while it works."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from npubridge.ir.tensor import Tensor
from npubridge.tflite.model import FileModel, Operator
from npubridge.tflite.runtime import Session
from npubridge.tflite.writer import write

_STDERR = 2


def silence_litert() -> None:
    """LiteRT logs its first XNNPACK delegate, and has no switch for that. Make that one unseen."""
    x, y = Tensor("value", (1,), "float32"), Tensor("value", (1,), "float32")
    content = write(FileModel({"x": x}, {"y": y}, [Operator("ABS", 1, [x], [y])]))
    shown = os.dup(_STDERR)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        Session(content)
    finally:
        os.dup2(shown, _STDERR)
        os.close(shown)


@contextmanager
def progress_bar() -> Iterator[Callable[[str], None]]:
    """A `progress` function that prints each line, and on a terminal draws a bar below them."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    if not console.is_interactive:
        yield console.print
        return
    columns = (SpinnerColumn(), BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), "spent,")
    # The stages differ in pace, so the time left is judged by all of them.
    with Progress(
        *(*columns, TimeRemainingColumn(), "left"),
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=math.inf,
    ) as bar:
        yield _Bar(bar)


class _Bar:
    wants_updates = True

    def __init__(self, bar: Progress) -> None:
        self._bar, self._task, self._line = bar, bar.add_task("", total=1), ""

    def __call__(self, line: str) -> None:
        if line != self._line:
            self._bar.console.print(line)
            self._line = line
        before = self._bar.tasks[0].completed
        if (done := getattr(line, "done", before)) < before:  # The next segment has begun.
            self._bar.reset(self._task)
        self._bar.update(self._task, completed=done)
