"""Reading a model's files, and writing files atomically."""

import os
import stat
import tempfile
import uuid
from pathlib import Path

from npubridge import limits
from npubridge.errors import ConversionError


def read_file(path: Path) -> bytes:
    """One of a model's files. What cannot be such a file is refused before it is parsed."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ConversionError(f"{path} is not a regular file. Pass the model's file.")
        if status.st_size > limits.MAX_FILE_BYTES:
            raise ConversionError(
                f"{path} has {status.st_size:,} bytes; the limit is {limits.MAX_FILE_BYTES:,}. "
                "Export the model in parts, or to ONNX with its weights as external data."
            )
        content = path.read_bytes()
    except FileNotFoundError as error:
        raise ConversionError(f"{path} does not exist. Check the path.") from error
    except (OSError, ValueError) as error:
        raise ConversionError(f"{path} cannot be read: {error}. Check the path.") from error
    if not content:
        raise ConversionError(f"{path} is empty. Download or export the model again.")
    if content.startswith(b"version https://git-lfs"):
        raise ConversionError(f"{path} is a Git LFS pointer. Fetch the file with `git lfs pull`.")
    return content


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
