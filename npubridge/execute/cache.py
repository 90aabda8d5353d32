"""What was observed of a program on some samples, kept in `cache_dir` for later conversions.

An entry is a .npz file of arrays and one JSON text. Its name is a hash of all that it depends on,
so a stale one is never found.
"""

import hashlib
import json
import os
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from npubridge.errors import ConversionError
from npubridge.execute.samples import Sample, digest
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor

Made = TypeVar("Made")
_DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile)
_COLLECTIONS = {"dict": dict, "list": list, "tuple": tuple}


class Cache:
    def __init__(self, folder: str | os.PathLike[str] | None, samples: Sequence[Sample]) -> None:
        self._folder, self._samples = Path(folder) if folder else None, samples
        self._key = f"{_code_digest()} {digest(samples)}" if folder else ""

    def get(
        self, program: Program, key: object, classes: Sequence[type], make: Callable[[], Made]
    ) -> Made:
        """The result of `make`. It may hold the program's tensors, samples and these classes."""
        if not self._folder:
            return make()
        known: list[object] = [*program.tensors(), *self._samples]
        places = {id(each): index for index, each in enumerate(known)}
        parts = self._key, _fingerprint(program), _encoded(key, dict(places), {})
        path = self._folder / f"{hashlib.sha256(repr(parts).encode()).hexdigest()[:40]}.npz"
        try:
            with np.load(path) as arrays:
                makers = _COLLECTIONS | {each.__name__: each for each in classes}
                made: Made = _decoded(json.loads(arrays["tree"].item()), known, arrays, makers)
                return made
        except _DAMAGE:
            made = make()
        stored: dict[str, Any] = {}
        _save(path, {"tree": json.dumps(_encoded(made, places, stored)).encode(), **stored})
        return made


def _save(path: Path, arrays: Mapping[str, Any]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            np.savez(file, **arrays)
        os.replace(file.name, path)
    except OSError as error:
        raise ConversionError(
            f"cannot write to `cache_dir` {str(path.parent)!r}: {error.strerror}. "
            "Name another folder, or leave the argument out."
        ) from error


@cache
def _code_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{code} {version('ai-edge-litert')} {np.__version__}"


def _fingerprint(program: Program) -> str:
    found, places = hashlib.sha256(), dict[Tensor, int]()
    for op in program.tensors():
        places[op] = len(places)
        for x in (t.value for t in op.inputs if t.is_constant):
            found.update(np.ascontiguousarray(x).data)
        operands = [places.get(x, (x.shape, x.dtype)) for x in op.inputs]
        precision = op.scheme and op.scheme.precision
        with np.printoptions(threshold=2**62, floatmode="unique"):
            found.update(repr((op.op, op.shape, op.dtype, op.attrs, precision, operands)).encode())
    found.update(repr({name: places.get(x) for name, x in program.outputs.items()}).encode())
    return found.hexdigest()


def _encoded(value: Any, places: dict[int, int], arrays: dict[str, Array]) -> Any:
    if id(value) in places:
        return ["known", places[id(value)]]
    if isinstance(value, np.ndarray):
        arrays[name := f"array {len(arrays)}"] = value
        return ["array", name]
    if is_dataclass(value):
        kind, items = type(value).__name__, [getattr(value, each.name) for each in fields(value)]
    elif isinstance(value, Mapping):
        kind, items = "dict", list(value.items())
    elif isinstance(value, list | tuple):
        kind, items = type(value).__name__, list(value)
    else:
        return value
    tree = [kind, [_encoded(item, places, arrays) for item in items]]
    if is_dataclass(value):  # What is shared must be shared again.
        places[id(value)] = len(places)
    return tree


def _decoded(
    tree: Any, known: list[object], arrays: Mapping[str, Array], makers: Mapping[str, Any]
) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, content = tree
    if kind in ("known", "array"):
        return known[content] if kind == "known" else arrays[content]
    items = [_decoded(item, known, arrays, makers) for item in content]
    if kind in _COLLECTIONS:
        return makers[kind](items)
    known.append(makers[kind](*items))
    return known[-1]
