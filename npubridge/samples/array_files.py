"""Arrays in .npy and .npz files, read a block at a time and never unpickled.

`numpy.load` reads a whole .npz member at once, and the pages of a mapped .npy stay resident once
touched, so with either the memory would grow with the number of samples.
"""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from npubridge.errors import ConversionError

_HEADER_ERRORS = (SyntaxError, TokenError, TypeError, ValueError)
_ARCHIVE_ERRORS = (EOFError, OSError, RuntimeError, zipfile.BadZipFile, zlib.error)
_COLUMN_MAJOR_BUFFER_BYTES = 16 << 20


class StoredArray:
    """An array whose header has been checked and whose values are still in the file."""

    def __init__(self, stream: IO[bytes], size: int, label: str) -> None:
        self._stream, self._label = stream, label
        with _naming_damage(label):
            if npy_format.read_magic(stream) == (1, 0):
                header = npy_format.read_array_header_1_0(stream)
            else:
                header = npy_format.read_array_header_2_0(stream)
            self.shape: tuple[int, ...] = header[0]
            self._column_major, self.dtype = header[1:]
            self._start = stream.tell()
            if self.dtype.hasobject:
                raise ConversionError(
                    f"{label} holds pickled Python objects, which are never loaded. "
                    "Stack the samples into one numeric array and save that."
                )
            if min(self.shape, default=0) < 0 or not self.dtype.itemsize:
                raise ValueError(f"its header states shape {self.shape} and type {self.dtype}")
            self.end = self._start + math.prod(self.shape) * self.dtype.itemsize
            if size < self.end:
                raise ValueError(f"truncated: {size} of {self.end} bytes")

    def blocks(self, length: int) -> Iterator[np.ndarray]:
        """Yield consecutive slices of the first axis, each at most `length` long."""
        count, *rest = self.shape or (1,)
        with _naming_damage(self._label):
            if self._column_major:
                yield from self._column_major_blocks(length, count, rest)
            else:
                for start in range(0, count, length):
                    yield self._read(min(length, count - start), *rest)

    def _column_major_blocks(
        self, length: int, count: int, rest: list[int]
    ) -> Iterator[np.ndarray]:
        # Each sample is spread over the whole file, so every bufferful takes a pass of its own.
        capacity = _COLUMN_MAJOR_BUFFER_BYTES // self.dtype.itemsize
        elements = math.prod(rest)
        per_pass = length * max(1, capacity // (elements * length))
        per_read = max(1, capacity // count)
        for first in range(0, count, per_pass):
            self._stream.seek(self._start)
            gathered = np.empty((elements, min(per_pass, count - first)), self.dtype)
            for element in range(0, elements, per_read):
                part = gathered[element : element + per_read]
                part[:] = self._read(len(part), count)[:, first : first + per_pass]
            samples = gathered.reshape(*reversed(rest), -1).T
            for start in range(0, len(samples), length):
                yield samples[start : start + length]

    def _read(self, *shape: int) -> np.ndarray:
        data = self._stream.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)


def read_npy(path: Path) -> Iterator[StoredArray]:
    """Yield the array of a .npy file, or each in turn if `numpy.save` appended several."""
    with ExitStack() as opened:
        with _naming_damage(str(path)):
            stream = opened.enter_context(path.open("rb"))
        while True:
            array = StoredArray(stream, path.stat().st_size, str(path))
            yield array
            stream.seek(array.end)
            if stream.read(len(npy_format.MAGIC_PREFIX)) != npy_format.MAGIC_PREFIX:
                return
            stream.seek(array.end)


@contextmanager
def open_npz(path: Path) -> Iterator[dict[str, StoredArray]]:
    """Open every array of a .npz file, by name."""
    with ExitStack() as opened:
        with _naming_damage(str(path)):
            archive = opened.enter_context(zipfile.ZipFile(path))
            arrays = {
                member.filename.removesuffix(".npy"): StoredArray(
                    opened.enter_context(archive.open(member)),
                    member.file_size,
                    f"{member.filename!r} in {path}",
                )
                for member in archive.infolist()
            }
        yield arrays


@contextmanager
def _naming_damage(label: str) -> Iterator[None]:
    try:
        yield
    except _HEADER_ERRORS + _ARCHIVE_ERRORS as error:
        raise ConversionError(
            f"{label} cannot be read as NumPy data ({error}). "
            "Write it again with numpy.save (.npy) or numpy.savez (.npz)."
        ) from error
