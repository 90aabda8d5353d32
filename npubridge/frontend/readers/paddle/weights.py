"""Weights files: tensor records back to back, without names."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from npubridge import limits
from npubridge.errors import ConversionError
from npubridge.files import read_file
from npubridge.frontend.readers.paddle.files import Files, missing_weights, variable_file
from npubridge.frontend.readers.paddle.schema import DTYPES, TensorDesc
from npubridge.ir.tensor import Array

Declared = Mapping[str, Sequence[int]]


def read_weights(files: Files, declared: Declared) -> dict[str, Array]:
    """The value of each variable, given the shape that the graph declares for it."""
    if not declared:
        return {}
    if files.weights is not None:
        return _read_records(files.weights, declared)
    if files.is_pir:
        raise missing_weights(files.program)
    weights: dict[str, Array] = {}
    for name, dims in declared.items():
        weights |= _read_records(variable_file(files.program, name), {name: dims})
    return weights


def _read_records(path: Path, declared: Declared) -> dict[str, Array]:
    records = _Records(path)
    # Paddle writes them in the order of their names.
    weights = {name: records.read(name, declared[name]) for name in sorted(declared)}
    if records.rest:
        raise records.foreign(f"{len(records.rest):,} bytes are left after the last variable")
    return weights


class _Records:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rest = memoryview(read_file(path))

    def read(self, name: str, declared: Sequence[int]) -> Array:
        if not self.rest:
            raise ConversionError(
                f"{self.path} ends before variable {name!r}: it is cut short or belongs to "
                "another model. Use the weights that were exported with this graph."
            )
        dtype, dims = self._header(name)
        # Quantized models declare some scales with other unit axes than they store.
        if min(declared, default=0) >= 0 and _without_units(dims) != _without_units(declared):
            raise self.foreign(
                f"variable {name!r} has shape {list(declared)} in the graph and {dims} here"
            )
        stored = np.dtype("uint16" if dtype == "bfloat16" else dtype).newbyteorder("<")
        data = self._take(math.prod(dims) * stored.itemsize, name)
        array = np.frombuffer(data, stored).reshape(dims)
        if dtype == "bfloat16":  # the upper half of a float32
            return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
        return array.astype(dtype)  # a copy, for the records are not aligned

    def foreign(self, cause: str) -> ConversionError:
        return ConversionError(
            f"{self.path} belongs to another model: {cause}. "
            "Use the weights that were exported with this graph."
        )

    def _header(self, name: str) -> tuple[str, list[int]]:
        damaged = ConversionError(
            f"{self.path} has no tensor record for variable {name!r}: it is damaged, or is a "
            "training checkpoint or another kind of file. Export the inference model again."
        )
        version, sequence_levels = self._number(4, name), self._number(8, name)
        if version or sequence_levels > limits.MAX_NESTING:
            raise damaged
        for _ in range(sequence_levels):
            self._take(self._number(8, name), name)
        if self._number(4, name):
            raise damaged
        try:
            description = TensorDesc.FromString(bytes(self._take(self._number(4, name), name)))
        except DecodeError as error:
            raise damaged from error
        dims = list(description.dims)
        if len(dims) > limits.MAX_RANK or min(dims, default=0) < 0:
            raise damaged
        if math.prod(filter(None, dims)) > limits.MAX_ELEMENTS:
            raise ConversionError(
                f"variable {name!r} in {self.path} has shape {dims}, past the limit of "
                f"{limits.MAX_ELEMENTS:,} elements. Export the model again, or in parts."
            )
        if description.dtype not in DTYPES:
            raise ConversionError(
                f"variable {name!r} in {self.path} has the element type {description.dtype}, "
                "which is no real number type known here. Export the model in float32."
            )
        return DTYPES[description.dtype], dims

    def _number(self, size: int, name: str) -> int:
        return int.from_bytes(self._take(size, name), "little")

    def _take(self, size: int, name: str) -> memoryview:
        if size > len(self.rest):
            raise ConversionError(
                f"{self.path} is cut short: it ends inside variable {name!r}. "
                "Download or export the model again."
            )
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken


def _without_units(dims: Sequence[int]) -> list[int]:
    return [extent for extent in dims if extent != 1]
