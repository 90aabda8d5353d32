"""Telling the user's callback what a conversion is doing, and how far it has come."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_QUIET_SECONDS = 4.0  # after which a callback that prints lines gets another


class Line(str):
    """A line of progress."""

    done: float  # the share of the whole work, from 0 to 1


@dataclass
class _Reporter:
    callback: Callable[[str], None]
    text: str = ""
    start: float = 0.0
    end: float = 0.0
    done: float = 0.0
    told_at: float = 0.0

    def tell(self, text: str) -> None:
        line = Line(text)
        line.done, self.told_at = self.done, time.monotonic()
        self.callback(line)


_REPORTER: ContextVar[_Reporter | None] = ContextVar("reporter", default=None)


@contextmanager
def reporting(callback: Callable[[str], None]) -> Iterator[None]:
    token = _REPORTER.set(_Reporter(callback))
    try:
        yield
    finally:
        _REPORTER.reset(token)


@contextmanager
def paused() -> Iterator[None]:
    """For loops inside one that reports its own progress."""
    token = _REPORTER.set(None)
    try:
        yield
    finally:
        _REPORTER.reset(token)


def span(start: float, end: float) -> None:
    """The shares of the whole work between which the next stages lie."""
    if reporter := _REPORTER.get():
        reporter.start = reporter.done = max(reporter.done, start)
        reporter.end = max(reporter.done, end)


def stage(text: str) -> None:
    if reporter := _REPORTER.get():
        reporter.text = text
        reporter.tell(text)


def advance(share: float) -> None:
    """A loop has done this share of its work. More may follow, so it gets half of what is left."""
    if not (reporter := _REPORTER.get()):
        return
    reached = reporter.start + (reporter.end - reporter.start) * share / 2
    reporter.done = max(reporter.done, reached)
    if share == 1:
        reporter.start = reporter.done
    if getattr(reporter.callback, "wants_updates", False):
        reporter.tell(reporter.text)
    elif time.monotonic() - reporter.told_at > _QUIET_SECONDS:
        reporter.tell(f"{reporter.text} ({reporter.done:.0%} in all)")
