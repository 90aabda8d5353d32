"""What a file says of itself: npubridge's own facts, its signature, and standard metadata."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from npubridge.frontend.readers.tflite import TFLiteGraph
from npubridge.interface.module import Entry, Module
from npubridge.interface.pixels import with_inner_normalisation
from npubridge.layout.boundary import Port
from npubridge.metadata.standard import standard_metadata
from npubridge.report.data import Provenance
from npubridge.tflite import model_metadata as standard
from npubridge.tflite.model import METADATA_VERSION, FileModel, public_name
from npubridge.tflite.writer import write

# Entries that speak of the source's operators, buffers or converter, and so of no other file.
_OF_THE_SOURCE_ONLY = (
    *("min_runtime_version", "CONVERSION_METADATA", "reduced_precision_support", "npubridge"),
    *("OfflineMemoryAllocation", "model_control_dependencies", "keep_stablehlo_constant"),
    *("buffer_location", "debug_metadata", standard.NAME),
)


def serialize(module: Module, files: Sequence[FileModel], origin: Provenance | None) -> bytes:
    """The bytes of a file with one model for each signature, and with its metadata."""
    entry, models = module.entries[0], list(map(_signed, module.written, files))
    source = _source(entry)
    entries = {k: data for k, data in source.entries.items() if k not in _OF_THE_SOURCE_ONLY}
    facts = [_own_facts(each, file) for each, file in zip(module.written, models, strict=True)]
    by_key = {file.signature.key: own for file, own in zip(models, facts, strict=True)}
    fields = {
        # Older releases read the form for one signature, so such a file keeps it.
        "version": METADATA_VERSION if facts[1:] else 1,
        "target": module.kernels.target.name,
        "precision": module.kernels.precision,
        **({"signatures": by_key} if facts[1:] else facts[0]),
        **({"provenance": asdict(origin)} if origin else {}),
    }
    entries["npubridge"] = json.dumps(fields, separators=(",", ":")).encode()
    # The standard metadata describes the first subgraph.
    described = standard_metadata(source, models[0], entry.inputs, entry.outputs, entry.options)
    if described.model is not None:
        entries[standard.NAME] = standard.encoded(described.model)
    content = write(replace(models[0], metadata=entries), *models[1:])
    return standard.with_archive(content, described.files)


def _source(entry: Entry) -> TFLiteGraph:
    return entry.graph if isinstance(entry.graph, TFLiteGraph) else TFLiteGraph()


def _signed(entry: Entry, file: FileModel) -> FileModel:
    signature = _source(entry).signature
    return replace(file, signature=replace(signature, key=entry.key or signature.key))


def _own_facts(entry: Entry, file: FileModel) -> dict[str, object]:
    """For validation on a device and for `inspect`, which know ports by the signature's names."""
    signature = file.signature

    def described(port: Port, aliases: Mapping[str, str]) -> dict[str, object]:
        port = with_inner_normalisation(entry.graph, port)
        return {
            "name": public_name(aliases, port.name),
            "layout": "nhwc" if port.nhwc else "source",
            "source_shape": port.source_shape,
            "mean": port.mean,
            "std": port.std,
            "pixel_offset": port.pixel_offset,
        } | ({"state": public_name(signature.outputs, port.state)} if port.state else {})

    return {
        "sources": [op.sources for op in file.operators],
        "inputs": [described(port, signature.inputs) for port in entry.inputs.values()],
        "outputs": [described(port, signature.outputs) for port in entry.outputs.values()],
    }
