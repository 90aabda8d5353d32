"""Samples that never use a mask are joined by a few that do, so that the ranges allow for it."""

import math
from collections.abc import Iterator

import numpy as np

from npubridge.fusions.masks import HIDDEN, MASKING, masks_by_input
from npubridge.ir.interpret import interpret
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor
from npubridge.quantize.store import Store
from npubridge.quantize.taps import Feed

_PADDED_FEEDS = 12


def with_padded_feeds(program: Program, store: Store, notes: list[str]) -> Store:
    for name, mask in masks_by_input(program).items():
        index = list(program.inputs).index(name)
        first = next(iter(store))[index]
        if first.ndim == 0 or any((feed[index] != first.flat[0]).any() for feed in store):
            continue
        if (off := _hiding_value(program, name, mask, first)) is not None:
            feeds = list(store.some(_PADDED_FEEDS))
            store = store.extended(_padded(feeds, index, off))
            notes.append(
                f"No sample hides anything with the mask {name!r}, so calibration added "
                f"{len(feeds)} that do. Real padded samples would be better."
            )
    return store


def _hiding_value(program: Program, name: str, mask: Tensor, usual: Array) -> float | None:
    part, copies = program.copy()
    alone = Program({name: part.inputs[name]}, {"mask": copies[mask]})
    for value in (0, 1, *[HIDDEN] * (usual.dtype.kind == "f")):
        if (
            value != usual.flat[0]
            and interpret(alone, {name: np.full_like(usual, value)})["mask"].max() < MASKING
        ):
            return value
    return None


def _padded(feeds: list[Feed], index: int, off: float) -> Iterator[Feed]:
    """The feeds at lengths that rise from two, since short ones are furthest from full ones."""
    extent = feeds[0][index].shape[-1]
    for place, feed in enumerate(feeds):
        mask = feed[index].copy()
        mask[..., min(extent - 1, math.ceil(2 * (extent / 2) ** (place / len(feeds)))) or 1 :] = off
        yield [*feed[:index], mask, *feed[index + 1 :]]
