"""Samples that were read once and can be run many times. They wait on disk, not in memory."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import IO, Any

import numpy as np

from npubridge.errors import ConversionError
from npubridge.ir.tensor import Array, Shape

Feed = Mapping[str, Array]  # by the names of a program's inputs


class Role(IntEnum):
    FIT = 0  # sets ranges and weights
    VALIDATION = 1  # chooses between steps
    TEST = 2  # gives the report's figure, and has no part in anything before it


ROLES_IN_TURN = (Role.FIT, Role.VALIDATION, Role.FIT, Role.TEST)
GUIDE_ROLES = (Role.FIT, Role.VALIDATION, *[Role.FIT] * 6)  # What is not written is not tested.
_LARGE = 2**16  # bytes, from which an array that samples repeat is stored once


class SampleFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, threading.Lock()
        self._places: dict[bytes, int] = {}

    def append(self, array: Array) -> tuple[int, Shape, np.dtype[Any]]:
        content = np.ascontiguousarray(array).data
        key = hashlib.sha256(content).digest() if array.nbytes >= _LARGE else None
        if key in self._places:
            return self._places[key], array.shape, array.dtype
        try:
            place = self._file.seek(0, 2)
            self._file.write(content)
        except OSError as error:
            raise ConversionError(
                f"cannot keep the samples in a temporary file: {error}. Give fewer, or set "
                "TMPDIR to a folder with more room."
            ) from error
        if key:
            self._places[key] = place
        return place, array.shape, array.dtype

    def read(self, place: int, shape: Shape, dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        with self._lock:
            self._file.seek(place)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
        return array


@dataclass(eq=False)
class Sample(Mapping[str, Array]):
    """A feed for one signature. Each array is read when it is asked for."""

    file: SampleFile
    places: Mapping[str, tuple[int, Shape, np.dtype[Any]]]
    signature: str
    role: Role = Role.FIT

    __hash__, __eq__ = object.__hash__, object.__eq__

    def __getitem__(self, name: str) -> Array:
        return self.file.read(*self.places[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def stored(feeds: Iterable[Feed], file: SampleFile, signature: str = "") -> list[Sample]:
    """The feeds as samples, all for fitting."""
    return [
        Sample(file, {name: file.append(array) for name, array in feed.items()}, signature)
        for feed in feeds
    ]


def assign_roles(samples: Sequence[Sample], in_turn: Sequence[Role] = ROLES_IN_TURN) -> None:
    """To those of one signature. Of two or three, the last is the test."""
    for index, sample in enumerate(samples):
        sample.role = in_turn[index % len(in_turn)]
    if 1 < len(samples) < len(ROLES_IN_TURN):
        samples[-1].role = Role.TEST


def by_signature(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.signature].append(sample)
    return dict(groups)


def picked(samples: Iterable[Sample], count: int, *roles: Role) -> list[Sample]:
    """For each signature, at most so many in these roles, spread evenly. Or else those that fit."""
    chosen = []
    for own in by_signature(samples).values():
        own = [s for s in own if s.role in roles] or [s for s in own if s.role is Role.FIT]
        most = min(count, len(own))
        chosen += [own[index * len(own) // most] for index in range(most)]
    return chosen


def digest(samples: Iterable[Sample]) -> str:
    found = hashlib.sha256()
    for sample in samples:
        for name, array in sample.items():
            found.update(repr((name, sample.role, array.shape, array.dtype)).encode())
            found.update(array.data)
    return found.hexdigest()
