"""Segments as a whole: running them in turn, and their archive with its manifest."""

import io
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import ArrayLike
from onnx import ModelProto

from npubridge.errors import ConversionError
from npubridge.files import write_atomically
from npubridge.frontend.sweep import TYPES
from npubridge.report import Report
from npubridge.result import Result
from npubridge.samples.feeds import InputSpec, fit_feed
from npubridge.segments.host import HostSegment

VERSION = 1
_FORMAT = "npubridge-segments"
_MANIFEST = "manifest.json"
_DAMAGE = (
    *(zipfile.BadZipFile, EOFError, RuntimeError, DecodeError, OverflowError),
    *(ValueError, TypeError, KeyError, AttributeError),
)


class TfliteSegment:
    def __init__(self, result: Result) -> None:
        self.result = result
        self.inputs = tuple(port.name for port in result.report.inputs)
        self.outputs = tuple(port.name for port in result.report.outputs)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        # Result.run would take another axis order for a user's convenience.
        for port in self.result.report.inputs:
            if (shape := np.shape(feeds[port.name])) != port.source_shape:
                raise ConversionError(
                    f"the host gave {port.name!r} the shape {list(shape)}, but the model declares "
                    f"{list(port.source_shape)}. Correct its value_info, and convert it again."
                )
        return self.result.run(feeds)


Segment = TfliteSegment | HostSegment


def run_segment(segment: Segment, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values, with the segment's outputs added."""
    return {**values, **segment.run({name: values[name] for name in segment.inputs})}


class Segments(Sequence[Segment]):
    """A model as a sequence of segments, each of which reads what earlier ones gave."""

    def __init__(
        self, inputs: Sequence[InputSpec], outputs: Sequence[str], segments: Sequence[Segment]
    ) -> None:
        self._inputs, self._outputs, self._segments = inputs, outputs, tuple(segments)

    def __len__(self) -> int:
        return len(self._segments)

    def __getitem__(self, index: Any) -> Any:
        return self._segments[index]

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, Any]:
        """Run them all on the host, with real values in the source's axis order on both sides."""
        values = fit_feed(feeds, self._inputs)
        for segment in self._segments:
            values = run_segment(segment, values)
        return {name: values[name] for name in self._outputs}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one zip archive. A failure leaves neither half a file nor a harmed old one."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in self._files():
                # The default date keeps the bytes the same from run to run.
                member = zipfile.ZipInfo(name)
                member.external_attr = 0o644 << 16
                archive.writestr(member, content)
        write_atomically(path, buffer.getvalue())

    def __repr__(self) -> str:
        lines = []
        for index, segment in enumerate(self._segments):
            flow = f"{', '.join(segment.inputs)} -> {', '.join(segment.outputs)}"
            if isinstance(segment, HostSegment):
                lines.append(f"Segment {index}, on the host: {flow}")
                lines += [f"  {node}: {cause}" for node, cause in segment.causes.items()]
            else:
                lines.append(f"Segment {index}, a .tflite file: {flow}")
                lines += [f"  {line}".rstrip() for line in repr(segment.result).splitlines()]
        return "\n".join(lines)

    def _files(self) -> Iterator[tuple[str, bytes]]:
        entries = []
        for index, segment in enumerate(self._segments):
            entry: dict[str, Any]
            if isinstance(segment, HostSegment):
                entry = {"kind": "onnx", "file": f"{index}.onnx", "causes": segment.causes}
                yield entry["file"], segment.onnx
            else:
                entry = {"kind": "tflite", "file": f"{index}.tflite", "report": f"{index}.json"}
                yield entry["file"], segment.result.tflite
                yield entry["report"], segment.result.report.to_json().encode()
            entries.append(entry | {"inputs": segment.inputs, "outputs": segment.outputs})
        manifest = {
            "format": _FORMAT,
            "version": VERSION,
            "inputs": [
                {"name": x.name, "shape": x.shape, "dtype": x.dtype.name} for x in self._inputs
            ],
            "outputs": self._outputs,
            "segments": entries,
        }
        yield _MANIFEST, json.dumps(manifest, indent=1).encode()


def load_segments(path: str | os.PathLike[str], *, session_options: Any = None) -> Segments:
    """What `Segments.save` wrote. Nothing is unpacked, and no other file is read."""
    if not Path(path).is_file():
        raise ConversionError(f"{path} is no file. Pass the archive that Segments.save wrote.")
    try:
        with zipfile.ZipFile(path) as archive:
            return _from_archive(archive, session_options)
    except (OSError, *_DAMAGE) as error:
        raise ConversionError(
            f"{path} is not a whole archive of segments: {error!r}. Copy or convert it again."
        ) from error


def _from_archive(archive: zipfile.ZipFile, session_options: Any) -> Segments:
    unread = {member.filename: member for member in archive.infolist()}

    def read(name: str) -> bytes:
        """Uncompressed and once only, so that no member is larger than the archive."""
        if not re.fullmatch(r"\w+\.\w+", name):
            raise ValueError(f"{name!r} is no plain file name")
        if (member := unread.pop(name)).compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed")
        return archive.read(member)

    manifest = json.loads(read(_MANIFEST))
    if manifest["format"] != _FORMAT:
        raise ValueError(f"its format is {manifest['format']!r}")
    if manifest["version"] != VERSION:
        raise ConversionError(
            f"the segments have format version {manifest['version']!r}, and this npubridge reads "
            f"{VERSION}. Upgrade npubridge."
        )
    inputs = [_input(**entry) for entry in manifest["inputs"]]
    known, segments = {spec.name for spec in inputs}, []
    for entry in manifest["segments"]:
        segment: Segment
        content = read(entry["file"])
        if entry["kind"] == "onnx":
            segment = HostSegment(ModelProto.FromString(content), entry["causes"], session_options)
        elif entry["kind"] == "tflite":
            segment = TfliteSegment(Result(content, Report.from_json(read(entry["report"]))))
        else:
            raise ValueError(f"a segment is of kind {entry['kind']!r}")
        _require_known(segment.inputs, known)
        known.update(segment.outputs)
        segments.append(segment)
    _require_known(manifest["outputs"], known)
    return Segments(inputs, manifest["outputs"], segments)


def _input(name: str, shape: list[int], dtype: str) -> InputSpec:
    if dtype not in TYPES or not all(isinstance(extent, int) and extent > 0 for extent in shape):
        raise ValueError(f"input {name!r} is {dtype} of shape {shape}")
    return InputSpec(name, tuple(shape), np.dtype(dtype))


def _require_known(wanted: Sequence[str], known: set[str]) -> None:
    if missing := [name for name in wanted if name not in known]:
        raise ValueError(f"no earlier segment gives {missing}")
