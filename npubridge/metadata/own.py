"""What a file says of itself: npubridge's own facts, its signature, and standard metadata."""

import json
from collections.abc import Mapping
from dataclasses import replace

from npubridge.frontend.readers.tflite import TFLiteGraph
from npubridge.layout.boundary import Port
from npubridge.metadata.standard import standard_metadata
from npubridge.options import Options
from npubridge.pipeline.prepare import Prepared
from npubridge.tflite import model_metadata as standard
from npubridge.tflite.model import METADATA_VERSION, FileModel, public_name
from npubridge.tflite.writer import write

# Entries that speak of the source's operators, buffers or converter, and so of no other file.
_OF_THE_SOURCE_ONLY = (
    *("min_runtime_version", "CONVERSION_METADATA", "reduced_precision_support", "npubridge"),
    *("OfflineMemoryAllocation", "model_control_dependencies", "keep_stablehlo_constant"),
    *("buffer_location", "debug_metadata", standard.NAME),
)


def serialize(model: Prepared, options: Options, file: FileModel) -> bytes:
    """The file's bytes, with its metadata."""
    source = model.graph if isinstance(model.graph, TFLiteGraph) else TFLiteGraph()
    entries = {k: data for k, data in source.entries.items() if k not in _OF_THE_SOURCE_ONLY}
    file = replace(file, metadata=entries, signature=source.signature)
    entries["npubridge"] = _own_facts(model, file)
    described = standard_metadata(source, file, model.inputs, model.outputs, options)
    if described.model is not None:
        entries[standard.NAME] = standard.encoded(described.model)
    return standard.with_archive(write(file), described.files)


def _own_facts(model: Prepared, file: FileModel) -> bytes:
    """For validation on a device and for `inspect`, which know ports by the signature's names."""
    signature = file.signature

    def described(port: Port, aliases: Mapping[str, str]) -> dict[str, object]:
        return {
            "name": public_name(aliases, port.name),
            "layout": "nhwc" if port.nhwc else "source",
            "source_shape": port.source_shape,
            "mean": port.mean,
            "std": port.std,
            "pixel_offset": port.pixel_offset,
        } | ({"state": public_name(signature.outputs, port.state)} if port.state else {})

    fields = {
        "version": METADATA_VERSION,
        "target": model.kernels.target.name,
        "precision": model.kernels.precision,
        "sources": [op.sources for op in file.operators],
        "inputs": [described(port, signature.inputs) for port in model.inputs.values()],
        "outputs": [described(port, signature.outputs) for port in model.outputs.values()],
    }
    return json.dumps(fields, separators=(",", ":")).encode()
