"""What a file says of itself."""

import json

from npubridge.layout.boundary import Port
from npubridge.pipeline.options import Options
from npubridge.pipeline.prepare import Prepared
from npubridge.tflite.model import FileModel
from npubridge.tflite.writer import write

METADATA_VERSION = 1


def serialize(model: Prepared, options: Options, file: FileModel) -> bytes:
    """The file's bytes, with its metadata."""
    file.metadata["npubridge"] = _metadata(model, file)
    return write(file)


def _metadata(model: Prepared, file: FileModel) -> bytes:
    """What the file says of itself, for validation on a device and for `inspect`."""

    def described(port: Port) -> dict[str, object]:
        return {
            "name": port.name,
            "layout": "nhwc" if port.nhwc else "source",
            "source_shape": port.source_shape,
            "mean": port.mean,
            "std": port.std,
            "pixel_offset": port.pixel_offset,
        } | ({"state": port.state} if port.state else {})

    fields = {
        "version": METADATA_VERSION,
        "target": model.kernels.target.name,
        "precision": model.kernels.precision,
        "sources": [op.sources for op in file.operators],
        "inputs": [*map(described, model.inputs.values())],
        "outputs": [*map(described, model.outputs.values())],
    }
    return json.dumps(fields, separators=(",", ":")).encode()
