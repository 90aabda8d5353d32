"""Working on every core. Each item is computed by one thread, so their number changes no result."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MAX_WORKERS = 16
_MEMORY = 2**30  # bytes that the workers may hold together


def worker_count(bytes_each: int = 0) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(cores or 1, _MAX_WORKERS, _MEMORY // max(1, bytes_each)))


def one_ahead(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """The results in order. Each is computed while the caller works on the one before it."""
    return _results(function, items, 1)


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], bytes_each: int = 0
) -> Iterator[Result]:
    """The results in order. Items are taken only as fast as the results are."""
    return _results(function, items, worker_count(bytes_each))


def _results(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    with ThreadPoolExecutor(workers) as pool:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
