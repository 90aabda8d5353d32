"""Where a file came from: the converter's version, the arguments, and a hash of the source."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from npubridge import __version__, options
from npubridge.frontend.graph import Graph
from npubridge.ir.tensor import Array
from npubridge.report.data import Provenance
from npubridge.samples.feeds import is_random
from npubridge.targets import get_target

# The source has its hash, and the others do not change the file.
_LEFT_OUT = ("graph", "model", "progress", "cache_dir", "session_options")
_NOT_RECORDED = "(not recorded)"
_SPELT_OUT = 64  # values of a constant; a larger one is recorded by its hash
_CHUNK = 2**16  # elements that are copied at a time, of an array that is not contiguous
_HASH_DIGITS = 32
_GRAPH_PARTS = (
    *("framework", "opset", "inputs", "constants", "nodes", "outputs", "scales", "state"),
    "first_state",
)


def provenance(sources: Graph | Iterable[Graph], arguments: Mapping[str, Any]) -> Provenance:
    """The record of a conversion, from its source graphs and its arguments as the user gave them.

    Each argument has one spelling, so that a flag and a keyword give the same file. Samples, paths
    and functions are not recorded. `dataclasses.asdict` gives the form that a file stores.
    """
    graphs = [sources] if isinstance(sources, Graph) else list(sources)
    return Provenance(__version__, _recorded(arguments), _hash(graphs))


def model_name(source: object) -> str | None:
    """For the report alone: in the file, it would make a renamed source give other bytes."""
    if isinstance(source, str | os.PathLike):
        return Path(os.path.abspath(source)).name
    if isinstance(source, ModelProto):
        return Path(str(source.graph.name)).name or None
    return None if isinstance(source, Graph) else type(source).__name__


def _recorded(arguments: Mapping[str, Any]) -> dict[str, Any]:
    record = {}
    for key, given in sorted(arguments.items()):
        if key not in _LEFT_OUT and given is not None:
            # Reading an iterator would take its items from the conversion.
            spell = (
                None if isinstance(given, Iterator) and key != "calibration" else _FORMS.get(key)
            )
            value = _as_json(spell(given) if spell else given)
            if value is not False and value not in (None, [], {}):
                record[key] = value
    return record


def _constants(given: Any) -> dict[str, Any]:
    return {
        name: value if value.size <= _SPELT_OUT and np.isfinite(value).all() else _hash(value)
        for name, value in options.constant_values(given).items()
    }


_FORMS: dict[str, Callable[[Any], Any]] = {
    "target": lambda given: get_target(given).name,
    "calibration": lambda given: "random" if is_random(given) else None,
    "shapes": options.shapes_by_name,
    "constants": _constants,
    "labels": lambda given: _hash(options.class_names(given)),
    "sram_budget": partial(options.byte_count, "sram_budget"),
    "signatures": lambda given: {name: _recorded(each) for name, each in given.items()},
    **{key: partial(options.numbers, key) for key in ("mean", "std")},
    **{key: partial(options.names, key) for key in ("inputs", "outputs", "cpu", "keep_float")},
    **dict.fromkeys(
        ("precision", "effort", "io_layout", "io_dtype", "op_precision"), options.lowercase
    ),
}


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Real) and math.isfinite(value):
        return int(float(value)) if float(value).is_integer() else float(value)
    if isinstance(value, Mapping):
        return {str(key): _as_json(each) for key, each in value.items()}
    return [_as_json(each) for each in value] if isinstance(value, Sequence) else _NOT_RECORDED


def _hash(value: object) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value, {}):
        digest.update(piece)
    return f"sha256:{digest.hexdigest()[:_HASH_DIGITS]}"


def _pieces(value: Any, known: dict[int, tuple[Array, bytes]]) -> Iterator[bytes]:
    """Bytes that no other value gives. `known` has the arrays that were hashed already."""
    if isinstance(value, Graph):
        value = [getattr(value, part) for part in _GRAPH_PARTS]
    elif is_dataclass(value):
        value = [getattr(value, each.name) for each in fields(value)]
    elif isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        value = value.tolist()
    if isinstance(value, np.ndarray):
        if id(value) not in known:
            known[id(value)] = value, _array_digest(value)
        yield known[id(value)][1]
    elif isinstance(value, list | tuple):
        yield b"["
        for each in value:
            yield from _pieces(each, known)
        yield b"]"
    else:
        # The text of any other object may hold its address.
        is_plain = isinstance(value, str | bytes | int | float | np.dtype)
        yield f"{ascii(value) if is_plain else type(value).__name__},".encode()


def _array_digest(array: Array) -> bytes:
    digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    chunk: Any
    for chunk in np.nditer(array, flags, order="C", buffersize=_CHUNK):
        digest.update(np.ascontiguousarray(chunk).view(np.uint8).data)
    return digest.digest()
