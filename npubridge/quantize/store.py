"""Samples that were read once and can be run many times. They wait on disk, not in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO

import numpy as np

from npubridge.errors import ConversionError
from npubridge.quantize.taps import Feed

HOLD_OUT = 4  # every fourth sample is held out


@dataclass(frozen=True)
class Store:
    """Feeds in their first order. Some are held out, so that errors can be measured on them."""

    file: IO[bytes]
    width: int  # arrays in a feed
    offsets: tuple[int, ...] = ()
    held_out: frozenset[int] = frozenset()  # offsets

    @staticmethod
    def of(feeds: Iterable[Feed], file: IO[bytes], width: int) -> "Store":
        store = Store(file, width).extended(feeds)
        offsets = store.offsets
        return replace(
            store, held_out=frozenset(offsets[HOLD_OUT - 1 :: HOLD_OUT] or offsets[1:][-1:])
        )

    def extended(self, feeds: Iterable[Feed]) -> "Store":
        offsets = list(self.offsets)
        for feed in feeds:
            offsets.append(self.file.seek(0, 2))
            try:
                for array in feed:
                    np.save(self.file, array)
            except OSError as error:
                raise ConversionError(
                    f"cannot keep the samples in a temporary file: {error}. Give fewer, or set "
                    "TMPDIR to a folder with more room."
                ) from error
        return replace(self, offsets=tuple(offsets))

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[Feed]:
        for offset in self.offsets:
            self.file.seek(offset)
            yield [np.load(self.file) for _ in range(self.width)]

    @property
    def is_held_out(self) -> list[bool]:
        return [offset in self.held_out for offset in self.offsets]

    def some(self, fitting: int, held_out: int = 0) -> "Store":
        """At most so many of each kind, spread evenly."""
        others = [offset for offset in self.offsets if offset not in self.held_out]
        chosen = [*spread(others, fitting), *spread(sorted(self.held_out), held_out)]
        return replace(self, offsets=tuple(sorted(chosen)))


def spread(items: Sequence[int], count: int) -> list[int]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
