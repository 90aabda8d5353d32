"""Atomic writes."""

import os
import tempfile
import uuid
from pathlib import Path

from npubridge.errors import ConversionError


def require_writable(path: Path) -> None:
    """Fail now if `write_atomically` would fail for the path itself."""
    folder = _regular_file(path).parent
    if not folder.is_dir():
        raise ConversionError(f"cannot write {path}: there is no folder {path.parent}.")
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ConversionError(f"cannot write {path}: {error.strerror}.") from error


def _regular_file(path: str | os.PathLike[str]) -> Path:
    try:
        target = Path(os.path.realpath(path))
        is_special = target.exists() and not target.is_file()
    except (TypeError, ValueError) as error:
        raise ConversionError(f"cannot write to {path!r}. Give a file name.") from error
    except OSError as error:
        raise ConversionError(f"cannot write {path}: {error.strerror}.") from error
    if is_special:
        kind = "a folder, not" if target.is_dir() else "not"
        raise ConversionError(
            f"cannot write {path}: it is {kind} a regular file. Give a file name."
        )
    return target


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace the file in one step, so that a failure leaves an older one whole."""
    target = _regular_file(path)
    draft = target.parent / f".npubridge-{uuid.uuid4().hex}.part"
    try:
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ConversionError(f"cannot write {path}: {error.strerror}.") from error
