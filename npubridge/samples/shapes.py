"""What the first sample says about the inputs: which it feeds, and their shapes and types."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from npubridge.samples.batches import by_name, is_stream
from npubridge.samples.feeds import Samples, as_array, is_random, stored_chunks
from npubridge.samples.images import IMAGE_CHANNELS, common_size

Extents = Sequence[int | None]  # None is an open axis


@dataclass(frozen=True)
class Glimpse:
    """The array that the samples start with, for one input."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_stacked: bool  # whether its first axis is sure to count samples


def is_image_folder(samples: object) -> bool:
    is_path = isinstance(samples, str | os.PathLike) and not is_random(samples)
    return is_path and os.path.isdir(samples)  # type: ignore[arg-type]


def glimpses(
    start: Samples | None, names: Sequence[str], aliases: Mapping[str, str] = {}
) -> dict[str, Glimpse]:
    """By the names that the samples use; values without a name get `names` in turn."""
    if start is None or is_random(start):
        return {}
    if is_image_folder(start):
        size = common_size(Path(start))  # type: ignore[arg-type]
        glimpse = Glimpse((1, 3, *size), np.dtype("float32"), True) if size else None
        return {names[0]: glimpse} if glimpse and len(names) == 1 else {}
    for chunk in stored_chunks(start, len(names)):
        found = {}
        for name, value in by_name(chunk, names, aliases).items():
            # What is no input may be no array either, such as a batch's file names.
            if name in names or hasattr(value, "shape"):
                array = as_array(name, value)
                found[name] = Glimpse(array.shape, array.dtype, not is_stream(start))
        return found
    return {}


def filled(declared: Extents, given: Glimpse) -> tuple[int, ...] | None:
    """The declared shape with its open axes from the sample; None if the sample does not fit.

    An open first axis is the batch, and stays 1 unless each sample has such an axis of its own.
    """
    rank, shape = len(declared), given.shape
    if not rank or len(shape) not in (rank - 1, rank, rank + 1) or 0 in shape:
        return None
    batch = declared[0] or (shape[1] if len(shape) > rank else 1)
    entry = shape[len(shape) - rank + 1 :]
    readings = [entry]
    if rank == 4 and declared[1] in IMAGE_CHANNELS:
        readings.append((entry[2], *entry[:2]))
    if rank == 4 and declared[3] in IMAGE_CHANNELS:
        readings.append((*entry[1:], entry[0]))
    for reading in readings:
        if all(old in (None, new) for old, new in zip(declared[1:], reading, strict=True)):
            return batch, *reading
    return None
