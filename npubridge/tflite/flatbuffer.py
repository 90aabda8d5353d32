"""Laying out a flatbuffer, from its end to its start.

The search writes graphs of thousands of ops many times. The flatbuffers package takes ten times as
long for that, copies every weight twice, and ignores the alignment that the schema asks for.
"""

import struct
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np

from npubridge.ir.tensor import Array

ALIGNMENT = 16


class Place(int):
    """Where an object starts, in bytes before the end."""


class Flatbuffer:
    """An object must be added before those that refer to it."""

    def __init__(self) -> None:
        self.size = 0
        self._chunks: list[bytes | memoryview] = []
        self._vtables: dict[tuple[bool, ...], Place] = {}
        self._integers: dict[tuple[int, ...], Place] = {}

    def table(self, *fields: int | None) -> Place:
        """Fields go by their position in the schema. Each gets four bytes, and None gets none."""
        given = [field for field in fields if field is not None]
        vtable = self._vtable(tuple([field is not None for field in fields]))
        return self._words(vtable - self.size - 4 - 4 * len(given), given)

    def tables(self, places: Sequence[Place]) -> Place:
        return self._words(len(places), places)

    def integers(self, values: Sequence[int]) -> Place:
        if (key := tuple(values)) not in self._integers:
            self._integers[key] = self._words(len(key), key)
        return self._integers[key]

    def array(self, values: Array, count: int | None = None, alignment: int = 8) -> Place:
        """A vector of `count` elements, by default those of the array."""
        self._add(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data, alignment)
        return self._words(values.size if count is None else count, ())

    def text(self, value: str) -> Place:
        data = value.encode()
        self._add(data + b"\0")
        return self._words(len(data), ())

    def packed(self, table: Any) -> Place:
        """A table of the generated object API."""
        builder = flatbuffers.Builder(64)
        builder.Finish(table.Pack(builder))
        data = bytes(builder.Output())
        return Place(self._add(data, 8) - struct.unpack_from("<I", data)[0])

    def finished(self, root: Place, identifier: bytes) -> bytes:
        self._chunks.append(bytes(padding := -(self.size + 8) % ALIGNMENT))
        head = struct.pack("<I4s", self.size + padding + 8 - root, identifier)
        return b"".join([head, *reversed(self._chunks)])

    def _add(self, data: bytes | memoryview, alignment: int = 4) -> Place:
        if padding := -(self.size + len(data)) % alignment:
            self._chunks.append(bytes(padding))
        self._chunks.append(data)
        self.size += padding + len(data)
        return Place(self.size)

    def _words(self, first: int, others: Sequence[int]) -> Place:
        start = self.size + 4 * len(others)
        words = [start - 4 * i - n if type(n) is Place else n for i, n in enumerate(others)]
        return self._add(struct.pack(f"<{len(words) + 1}i", first, *words))

    def _vtable(self, present: tuple[bool, ...]) -> Place:
        if present not in self._vtables:
            offsets = [4 * sum(present[: i + 1]) * flag for i, flag in enumerate(present)]
            sizes = 4 + 2 * len(present), 4 + 4 * sum(present)
            self._vtables[present] = self._add(
                struct.pack(f"<{len(offsets) + 2}H", *sizes, *offsets)
            )
        return self._vtables[present]
