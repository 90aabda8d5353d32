"""One item of the user's samples, such as a DataLoader's batch, as values by input name."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from npubridge.errors import ConversionError


def is_stream(source: object) -> bool:
    """Whether the samples come item by item, as opposed to stacked in arrays or files."""
    if isinstance(source, str | bytes | os.PathLike | Mapping) or hasattr(source, "__array__"):
        return False
    data = sys.modules.get("torch.utils.data")
    return isinstance(source, Iterable) or bool(data and isinstance(source, data.Dataset))


def items_of(source: Iterable[Any]) -> Iterator[Any]:
    """The items of a stream. One `(x, y)` batch, as `next(iter(loader))` gives, is one item."""
    if isinstance(source, list | tuple) and len(source) == 2:
        x, y = (tuple(getattr(each, "shape", ())) for each in source)
        # In a list, two arrays of one length are more likely two batches.
        is_stacked = isinstance(source, tuple) and x[:1] == y[:1] != (1,)
        if len(x) > 1 and (y == x[:1] or is_stacked):
            return iter([source])
    return iter(source)


def peek(source: Any) -> tuple[Any, Any]:
    """The start of the samples, which can be read many times, and all samples with that start."""
    if not is_stream(source):
        return source, source
    # One item only: a generator may refill the same array for the next.
    items = items_of(source)
    first = list(islice(items, 1))
    return first, chain(first, items)


def by_name(
    item: object, names: Sequence[str], aliases: Mapping[str, str] = {}
) -> Mapping[str, Any]:
    """The item's values by input name, without its labels. `names` go to unnamed values in turn."""
    if is_batch(item, len(names)):
        assert isinstance(item, list | tuple)
        if isinstance(item[0], Mapping) or is_batch(item[0], len(names)):
            return by_name(item[0], names, aliases)
        return dict(zip(names, item, strict=False))
    if isinstance(item, Mapping):
        return {aliases.get(name, name): value for name, value in item.items()}
    return {only_input(names, "An array without a name"): item}


def is_batch(item: object, inputs: int) -> bool:
    """Whether the item is a tuple such as (x, y), as opposed to an array written as a list."""
    if not isinstance(item, list | tuple) or not item:
        return False
    first = item[0]
    if isinstance(first, Mapping) or is_torch_tensor(first) or is_batch(first, inputs):
        return True
    shapes = {getattr(each, "shape", None) for each in item}
    is_pair = len(item) == 2 or isinstance(item, tuple)  # such as a noisy image and a clean one
    return bool(getattr(first, "shape", ())) and (inputs > 1 or len(shapes) > 1 or is_pair)


def is_one_array(item: object, inputs: Sequence[tuple[int, ...]]) -> bool:
    """Whether like arrays, such as (left, right), together have the shape of the only input."""
    if len(inputs) != 1 or not isinstance(item, list | tuple):
        return False
    shapes = {each.shape if isinstance(each, np.ndarray) else None for each in item}
    shape = shapes.pop() if len(shapes) == 1 else None
    return shape is not None and (len(item), *shape) in (inputs[0], inputs[0][1:])


def left_out(item: object, names: Sequence[str]) -> int:
    """How many values of a batch `by_name` takes for labels."""
    if not is_batch(item, len(names)):
        return 0
    assert isinstance(item, list | tuple)
    if isinstance(item[0], Mapping) or is_batch(item[0], len(names)):
        return len(item) - 1 + left_out(item[0], names)
    return max(0, len(item) - len(names))


def only_input(names: Sequence[str], form: str) -> str:
    if len(names) != 1:
        raise ConversionError(
            f"{form} can feed only one input, but the model has {list(names)}. "
            "Give a dict or a .npz file with an array for each name."
        )
    return names[0]


def is_torch_tensor(value: object) -> bool:
    # Whoever holds a tensor has imported torch already.
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor))


def detached(value: Any) -> Any:
    """A PyTorch tensor in a form that numpy can read; anything else as it is."""
    if not is_torch_tensor(value):
        return value
    value = value.detach().cpu()
    return value.float() if value.is_floating_point() and value.element_size() < 4 else value
