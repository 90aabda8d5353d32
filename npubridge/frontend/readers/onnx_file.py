"""Opening an ONNX file, and saying what a file is when it is not one."""

import stat
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from npubridge import limits
from npubridge.errors import ConversionError

_LFS_POINTER = b"version https://git-lfs"
# Offset, the bytes found there, what such a file is, and the way out.
_OTHER_FORMATS = (
    (0, _LFS_POINTER, "a Git LFS pointer", "Fetch the model itself with `git lfs pull`"),
    (4, b"ORTM", "in ONNX Runtime's own format", "Pass the .onnx file that it came from"),
    (
        0,
        b"PK\x03\x04",
        "a zip archive, as PyTorch and Keras save",
        "Export the model to ONNX, or name it .pt2 if torch.export.save wrote it",
    ),
    (0, b"\x89HDF", "an HDF5 file, as Keras saves", "Export the model to ONNX"),
    (0, b"\x80", "a Python pickle, which is never loaded", "Export the model to ONNX"),
    (0, b"\x93NUMPY", "a numpy array", "Pass samples as calibration, and a model here"),
    (0, b"\x1f\x8b", "a gzip archive", "Unpack it first"),
    (257, b"ustar", "a tar archive", "Unpack it first"),
    (8, b'{"', "a safetensors file, which holds only weights", "Export the model to ONNX"),
    (0, b"<", "a web page or XML", "Download the model itself, or export it to ONNX"),
)


def load_onnx(path: Path) -> ModelProto:
    """The model in a file, without its external data."""
    content = _content(path)
    try:
        model = ModelProto.FromString(content)
    except DecodeError as error:
        raise _not_onnx(path, content) from error
    if not model.HasField("graph"):
        raise _not_onnx(path, content)
    return model


def _content(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ConversionError(f"{path} is not a regular file. Pass the model's file.")
        if not status.st_size:
            raise ConversionError(f"{path} is empty. Download or export the model again.")
        if status.st_size > limits.MAX_FILE_BYTES:
            raise ConversionError(
                f"{path} has {status.st_size:,} bytes, more than an ONNX file can hold. "
                "Pass the .onnx file itself; weights of that size belong in external data."
            )
        return path.read_bytes()
    except FileNotFoundError as error:
        raise ConversionError(f"{path} does not exist. Check the path.") from error
    except (OSError, ValueError) as error:
        raise ConversionError(f"{path} cannot be read: {error}. Check the path.") from error


def _not_onnx(path: Path, content: bytes) -> ConversionError:
    for offset, magic, kind, way_out in _OTHER_FORMATS:
        if content.startswith(magic, offset):
            return ConversionError(f"{path} is {kind}. {way_out}.")
    return ConversionError(
        f"{path} is not an ONNX model, or it is cut short, damaged or nested too deeply. "
        "Download or export the model again."
    )
