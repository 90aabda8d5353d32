"""Samples, in every accepted form, as a stream of feeds that fit a model's inputs exactly."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from npubridge.errors import ConversionError
from npubridge.samples.array_files import StoredArray, open_npz, read_npy
from npubridge.samples.batches import (
    by_name,
    detached,
    is_one_array,
    is_stream,
    is_torch_tensor,
    items_of,
    only_input,
)
from npubridge.samples.images import IMAGE_CHANNELS, read_images

Samples: TypeAlias = ArrayLike | Mapping[str, ArrayLike] | Iterable[Any] | str | os.PathLike[str]

_RANDOM_FEEDS = 8
_FORMS = (
    "Give an array [N, ...], a dict of arrays by input name, an iterable of feeds, "
    'the path of a .npy file, a .npz file or a folder of images, or "random".'
)


@dataclass(frozen=True)
class InputSpec:
    """One input of a model, in the source's axis order."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


def read_samples(
    source: Samples,
    inputs: Sequence[InputSpec],
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    ignored: Collection[str] = (),
    aliases: Mapping[str, str] = {},
) -> Iterator[dict[str, np.ndarray]]:
    """Yield fresh, contiguous feeds with the shapes and types of `inputs`, reading `source` once.

    Samples are regrouped into the model's batch size; a short last batch repeats its own samples.
    `mean`, `std` and `bgr` apply to a folder of images only. The samples may also hold the
    names in `ignored`, and may call an input by a key of `aliases`.
    """
    batches = [_Batcher(spec) for spec in inputs]
    is_empty = True
    for chunk in _chunks(source, inputs, mean, std, bgr):
        if is_one_array(chunk, [spec.shape for spec in inputs]):
            chunk = {inputs[0].name: chunk}
        values = by_name(chunk, [spec.name for spec in inputs], aliases)
        by_input = _rows_by_input({k: v for k, v in values.items() if k not in ignored}, inputs)
        for blocks in zip(*(rows.blocks() for rows in by_input), strict=True):
            is_empty = False
            for batch, block in zip(batches, blocks, strict=True):
                batch.add(block)
            if batches[0].is_full:
                yield {batch.spec.name: batch.take() for batch in batches}
    if is_empty:
        raise ConversionError(f"There are no samples (a generator is read only once). {_FORMS}")
    if batches[0].waiting:
        yield {batch.spec.name: batch.take() for batch in batches}


def fit_feed(feed: Mapping[str, ArrayLike], inputs: Sequence[InputSpec]) -> dict[str, np.ndarray]:
    """Return a contiguous copy of one feed with the shapes and types of `inputs`."""
    fitted = {}
    for spec, array in zip(inputs, _arrays_by_input(feed, inputs), strict=True):
        rows = _Rows(array, spec)
        if rows.feeds != 1:
            raise ConversionError(
                f"Input {spec.name!r} has shape {list(spec.shape)}, but was given "
                f"{list(array.shape)}. Give exactly one batch."
            )
        fitted[spec.name] = _cast(next(rows.blocks()), spec, "its value").reshape(spec.shape)
    return fitted


def _chunks(
    source: Samples,
    inputs: Sequence[InputSpec],
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    bgr: bool,
) -> Iterator[object]:
    """Yield the source as arrays or dicts of arrays, each with any number of samples."""
    if is_random(source):
        yield from _random_feeds(inputs)
    elif isinstance(source, str | os.PathLike) and os.path.isdir(source):
        only_input([spec.name for spec in inputs], "A folder of images")
        (spec,) = inputs
        if spec.dtype == np.uint8 and mean is None and std is None:
            mean, std = [0], [1]  # Such a model takes raw pixels: nothing is left to guess.
        yield from read_images(Path(source), spec.name, spec.shape, mean=mean, std=std, bgr=bgr)
    else:
        yield from stored_chunks(source, len(inputs))


def is_random(source: object) -> bool:
    return isinstance(source, str) and source == "random"


def stored_chunks(source: Any, inputs: int) -> Iterator[object]:
    """The chunks of samples that are arrays already, for a model with this many inputs."""
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if not os.path.exists(source):  # Unlike Path, this does not take "" for ".".
            raise ConversionError(f"The samples {os.fspath(source)!r} do not exist. {_FORMS}")
        if path.suffix.lower() == ".npy":
            yield from read_npy(path)
        elif path.suffix.lower() == ".npz":
            with open_npz(path) as arrays:
                # "arr_0" is what numpy.savez calls an array that was given no name.
                yield arrays["arr_0"] if list(arrays) == ["arr_0"] and inputs == 1 else arrays
        else:
            raise ConversionError(f"Samples cannot be read from the file {path}. {_FORMS}")
    elif isinstance(source, Mapping) or hasattr(source, "__array__"):
        yield source
    elif is_stream(source):
        yield from items_of(source)
    else:
        raise ConversionError(f"Samples cannot be of type {type(source).__name__}. {_FORMS}")


def _random_feeds(inputs: Sequence[InputSpec]) -> Iterator[dict[str, np.ndarray]]:
    generator = np.random.default_rng(0)
    for _ in range(_RANDOM_FEEDS):
        # Integer inputs are often indices, and zero is the one index that is always valid.
        yield {
            spec.name: generator.standard_normal(spec.shape, np.float32)
            if np.issubdtype(spec.dtype, np.floating)
            else np.zeros(spec.shape, spec.dtype)
            for spec in inputs
        }


def _arrays_by_input(chunk: object, inputs: Sequence[InputSpec]) -> list[np.ndarray | StoredArray]:
    names = [spec.name for spec in inputs]
    values = by_name(chunk, names)
    faults = [f"{name!r} is missing" for name in names if name not in values]
    # A DataLoader's dict holds labels and the like beside the inputs.
    if faults or not any(map(is_torch_tensor, values.values())):
        faults += [f"{name!r} is not an input" for name in values if name not in names]
    if faults:
        raise ConversionError(
            f"The names of the samples do not fit: {', '.join(faults)}. "
            f"Give one array for each of {names}."
        )
    return [as_array(name, values[name]) for name in names]


def as_array(name: str, value: object) -> np.ndarray | StoredArray:
    if isinstance(value, str | os.PathLike):
        raise ConversionError(
            f"The samples for input {name!r} hold {os.fspath(value)!r} in place of an array. "
            "Give arrays, or one path: that of a folder of images, a .npy or a .npz file."
        )
    try:
        return value if isinstance(value, StoredArray) else np.asarray(detached(value))
    except (RuntimeError, TypeError, ValueError) as error:
        raise ConversionError(
            f"The samples for input {name!r} are not an array ({error}). "
            "Give numeric arrays of one shape, without labels."
        ) from error


class _Rows:
    """An array of samples, seen as entries along the batch axis of one input."""

    def __init__(self, array: np.ndarray | StoredArray, spec: InputSpec) -> None:
        batch, *entry = spec.shape or (1,)
        if 0 in spec.shape:
            raise ConversionError(
                f"Input {spec.name!r} has the empty shape {list(spec.shape)}, which no sample "
                "fits. Give it a size with `shapes`."
            )
        if 0 in array.shape:
            raise ConversionError(
                f"There are no samples for input {spec.name!r}: the array has shape "
                f"{list(array.shape)}. Give at least one."
            )
        leading = array.shape[: max(0, len(array.shape) - len(entry))]
        self._array, self._entry = array, array.shape[len(leading) :]
        self._axes = _axis_order(self._entry, tuple(entry), spec)
        if self._axes is None or leading[1:] not in ((), (1,), (batch,)):
            raise ConversionError(
                f"Samples of shape {list(array.shape)} do not fit input {spec.name!r} of shape "
                f"{list(spec.shape)}. Give that shape, or N samples as "
                f"[{', '.join(map(str, ['N', *entry]))}], or change the input with `shapes`."
            )
        self.feeds = Fraction(math.prod(leading), batch)
        if leading:
            self._block_length = batch // math.prod(leading[1:])
        else:
            self._block_length = max(array.shape[:1], default=1)

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield the entries in the input's axis order, a full batch at a time where possible."""
        length = self._block_length
        blocks: Iterable[np.ndarray]
        if isinstance(self._array, StoredArray):
            blocks = self._array.blocks(length)
        else:
            array = np.atleast_1d(self._array)
            blocks = (array[start : start + length] for start in range(0, len(array), length))
        for block in blocks:
            yield block.reshape(-1, *self._entry).transpose(self._axes)


def _rows_by_input(chunk: object, inputs: Sequence[InputSpec]) -> list[_Rows]:
    arrays = _arrays_by_input(chunk, inputs)
    by_input = [_Rows(array, spec) for array, spec in zip(arrays, inputs, strict=True)]
    if len({rows.feeds for rows in by_input}) > 1:
        counts = ", ".join(
            f"{float(rows.feeds):g} for {spec.name!r}"
            for rows, spec in zip(by_input, inputs, strict=True)
        )
        raise ConversionError(
            f"The inputs have different numbers of samples (in batches: {counts}). "
            "Give every input the same number."
        )
    # One input of rank 1 is a vector, and its elements must not pass for samples to regroup.
    if len(inputs) == 1 and len(inputs[0].shape) == 1 and by_input[0].feeds.denominator != 1:
        raise ConversionError(
            f"Samples of shape {list(arrays[0].shape)} do not fit input {inputs[0].name!r} of "
            f"shape {list(inputs[0].shape)}. Give N samples as [N, {inputs[0].shape[0]}]."
        )
    return by_input


def _axis_order(
    given: tuple[int, ...], wanted: tuple[int, ...], spec: InputSpec
) -> tuple[int, ...] | None:
    """Find the transposition that gives a batch of `given` entries the `wanted` entry shape."""
    if given == wanted:
        return tuple(range(len(wanted) + 1))
    if len(given) != 3 or len(wanted) != 3:
        return None
    if (given[2], *given[:2]) == wanted:
        channels, axes = given[2], (0, 3, 1, 2)
    elif (*given[1:], given[0]) == wanted and given[0] in IMAGE_CHANNELS:
        channels, axes = given[0], (0, 2, 3, 1)
    else:
        return None
    if given.count(channels) > 1:
        raise ConversionError(
            f"Samples of shape {list(given)} are ambiguous for input {spec.name!r} of shape "
            f"{list(spec.shape)}: either axis of extent {channels} could hold the channels. "
            "Transpose them into the input's axis order."
        )
    return axes


class _Batcher:
    """Collects one input's entries until they fill its batch."""

    def __init__(self, spec: InputSpec) -> None:
        self.spec = spec
        self._size = spec.shape[0] if spec.shape else 1
        self._blocks: list[np.ndarray] = []
        self._taken = 0

    @property
    def waiting(self) -> int:
        return sum(map(len, self._blocks))

    @property
    def is_full(self) -> bool:
        return self.waiting >= self._size

    def add(self, block: np.ndarray) -> None:
        first = self._taken + self.waiting
        last = first + len(block) - 1
        which = f"sample {first}" if first == last else f"one of samples {first} to {last}"
        self._blocks.append(_cast(block, self.spec, which))

    def take(self) -> np.ndarray:
        entries = np.concatenate(self._blocks)
        self._blocks = [entries[self._size :]] if len(entries) > self._size else []
        self._taken += self._size
        # Repeating fills a short batch without bringing in values that the data does not have.
        return np.resize(entries, self.spec.shape)


def _cast(block: np.ndarray, spec: InputSpec, which: str) -> np.ndarray:
    """Copy `block` into the input's type, refusing values that the type would distort."""
    dtype = np.dtype(spec.dtype)
    if not np.can_cast(block.dtype, np.float64, "same_kind"):
        fault = f"has type {block.dtype}. Give real numbers"
    elif not (block < np.inf).all():  # An additive mask may hold minus infinity.
        fault = "holds NaN or infinity. Repair or remove it"
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            cast = np.array(block, dtype, order="C")
        if (np.isfinite(cast) == np.isfinite(block) if dtype.kind == "f" else cast == block).all():
            return cast
        fault = f"holds values that {dtype} cannot represent. Give values of that type"
    raise ConversionError(f"For input {spec.name!r}, {which} {fault}.")
