"""Opening an ONNX file, and saying what a file is when it is not one."""

from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from npubridge.errors import ConversionError
from npubridge.files import read_file

# Offset, the bytes found there, what such a file is, and the way out.
_OTHER_FORMATS = (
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
    content = read_file(path)
    try:
        model = ModelProto.FromString(content)
    except DecodeError as error:
        raise _not_onnx(path, content) from error
    if not model.HasField("graph"):
        raise _not_onnx(path, content)
    return model


def _not_onnx(path: Path, content: bytes) -> ConversionError:
    for offset, magic, kind, way_out in _OTHER_FORMATS:
        if content.startswith(magic, offset):
            return ConversionError(f"{path} is {kind}. {way_out}.")
    return ConversionError(
        f"{path} is not an ONNX model, or it is cut short, damaged or nested too deeply. "
        "Download or export the model again."
    )
