"""TFLite's standard model metadata: a flatbuffer in the file, and an archive of files behind it.

Each table of its schema is a dict here, and a union is a pair of its table's name and that dict.
"""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import flatbuffers
import numpy as np

from npubridge import limits

NAME = "TFLITE_METADATA"
AXIS_LABELS = 2
UNKNOWN_COLORS, RGB, GRAYSCALE = range(3)
Table = dict[str, Any]

_IDENTIFIER = b"M001"
# The fields of each table in order. A type is `str`, a table, a union or a format of `struct`.
_SCHEMA = {
    "Model": """name:str description:str version:str subgraphs:[SubGraph] author:str license:str
        files:[File] min_parser_version:str""",
    "SubGraph": """name:str description:str inputs:[Tensor] outputs:[Tensor] files:[File]
        input_units:[Unit] output_units:[Unit] input_groups:[Group] output_groups:[Group]
        custom:[Custom]""",
    "Tensor": """name:str description:str dimension_names:[str] content:Content units:[Unit]
        stats:Stats files:[File]""",
    "File": "name:str description:str type:b locale:str version:str",
    "Content": "kind:B properties:Properties range:Range",
    "Feature": "",
    "Image": "color_space:b default_size:Size",
    "Size": "width:I height:I",
    "BoundingBox": "index:[I] type:b coordinate_type:b",
    "Audio": "sample_rate:I channels:I",
    "Range": "min:i max:i",
    "Unit": "kind:B options:Options",
    "Normalization": "mean:[f] std:[f]",
    "ScoreCalibration": "score_transformation:b default_score:f",
    "ScoreThresholding": "global_score_threshold:f",
    "BertTokenizer": "files:[File]",
    "SentencePieceTokenizer": "model_files:[File] files:[File]",
    "RegexTokenizer": "pattern:str files:[File]",
    "Stats": "max:[f] min:[f]",
    "Group": "name:str tensor_names:[str]",
    "Custom": "name:str data:[B]",
}
_FIELDS = {name: [each.split(":") for each in text.split()] for name, text in _SCHEMA.items()}
_UNIONS = {
    "Properties": ("Feature", "Image", "BoundingBox", "Audio"),
    "Options": (
        *("Normalization", "ScoreCalibration", "ScoreThresholding"),
        *("BertTokenizer", "SentencePieceTokenizer", "RegexTokenizer"),
    ),
}
_SLOT_WRITERS = {"b": "Int8", "B": "Uint8", "i": "Int32", "I": "Uint32", "f": "Float32"}
_DAMAGE = (struct.error, LookupError, RuntimeError, StopIteration, EOFError, OSError, zlib.error)


@dataclass
class ModelMetadata:
    model: Table | None = None
    files: dict[str, bytes] = field(default_factory=dict)


def read_metadata(buffer: bytes | None, content: bytes) -> ModelMetadata:
    """From the entry `NAME`, if there is one, and the whole file. Raises ValueError if damaged."""
    try:
        if buffer is not None and buffer[4:8] != _IDENTIFIER:
            raise ValueError("it has an unknown format")
        model = None if buffer is None else _Decoder(buffer).value("Model", 0)
        if not zipfile.is_zipfile(stream := io.BytesIO(content)):
            return ModelMetadata(model)
        with zipfile.ZipFile(stream) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > len(content) + limits.MAX_FOLDED_TOTAL:
                raise ValueError("its files are too large")
            return ModelMetadata(model, {entry.filename: archive.read(entry) for entry in entries})
    except (*_DAMAGE, zipfile.BadZipFile) as error:
        raise ValueError(repr(error)) from error


def encoded(model: Table) -> bytes:
    builder = flatbuffers.Builder(1024)
    builder.Finish(_encode(builder, "Model", model), _IDENTIFIER)
    return bytes(builder.Output())


def with_archive(content: bytes, files: dict[str, bytes]) -> bytes:
    """Readers of metadata use the files in place, so they are not compressed."""
    if not files:
        return content
    stream = io.BytesIO(content)
    stream.seek(0, io.SEEK_END)
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # with a fixed date
    return stream.getvalue()


def named_files(value: Any) -> Iterator[str]:
    """The files of the archive that some part of the metadata refers to."""
    if isinstance(value, dict):
        for key, each in value.items():
            if key.endswith("files"):
                yield from (file.get("name", "") for file in each)
            yield from named_files(each)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from named_files(each)


class _Decoder:
    def __init__(self, buffer: bytes) -> None:
        self.buffer = buffer
        self.budget = 8 * len(buffer)  # Entries may share their contents.

    def value(self, kind: str, at: int) -> Any:
        """What the field at this position holds or points to."""
        if len(kind) == 1:
            return self._number(kind, at)
        at += self._number("I", at)
        if kind in _FIELDS:
            return self._table(kind, at)
        count, element = self._number("I", at), kind.strip("[]")
        self.budget -= count
        if kind == "str":
            return struct.unpack_from(f"{count}s", self.buffer, at + 4)[0].decode()
        if len(element) == 1:
            return np.frombuffer(self.buffer, f"<{element}", count, at + 4)
        return [self.value(element, at + 4 + 4 * index) for index in range(count)]

    def _table(self, kind: str, at: int) -> Table:
        slots = at - self._number("i", at)
        count = self._number("H", slots) // 2 - 2
        table: Table = {}
        for index, (name, inner) in enumerate(_FIELDS[kind][: max(count, 0)]):
            if not (offset := self._number("H", slots + 4 + 2 * index)):
                continue
            if inner in _UNIONS:
                member = _UNIONS[inner][table.pop("kind") - 1]
                table[name] = member, self.value(member, at + offset)
            else:
                table[name] = self.value(inner, at + offset)
        return table

    def _number(self, code: str, at: int) -> Any:
        self.budget -= 1
        if self.budget < 0:
            raise ValueError("it unpacks to far more than its size")
        return struct.unpack_from(f"<{code}", self.buffer, at)[0]


def _encode(builder: Any, kind: str, value: Any) -> Any:
    """A number itself, or the offset of anything else once it is written."""
    if len(kind) == 1:
        return value
    if kind == "str":
        return builder.CreateString(value)
    if kind in _UNIONS:
        return _encode(builder, *value)
    if kind.startswith("["):
        if len(element := kind[1:-1]) == 1:
            array = np.asarray(value, f"<{element}")
            builder.Prep(16, array.nbytes)  # Custom data is itself a flatbuffer.
            return builder.CreateNumpyVector(array)
        offsets = [_encode(builder, element, each) for each in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()
    fields = _FIELDS[kind]
    for name, inner in fields:
        if inner in _UNIONS and name in value:
            value = {**value, "kind": _UNIONS[inner].index(value[name][0]) + 1}
    written = {
        name: _encode(builder, inner, value[name]) for name, inner in fields if name in value
    }
    builder.StartObject(len(fields))
    for index, (name, inner) in enumerate(fields):
        if name in written:
            slot_type = _SLOT_WRITERS.get(inner, "UOffsetTRelative")
            getattr(builder, f"Prepend{slot_type}Slot")(index, written[name], 0)
    return builder.EndObject()
