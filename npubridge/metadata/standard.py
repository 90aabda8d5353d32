"""The standard TFLite metadata of a new file: the labels, and what its source's metadata said."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from npubridge.errors import ConversionError
from npubridge.frontend.readers.tflite import TFLiteGraph
from npubridge.ir.tensor import Tensor
from npubridge.layout.boundary import Port
from npubridge.options import Options
from npubridge.report.text import counted
from npubridge.tflite import model_metadata as standard
from npubridge.tflite.model import FileModel
from npubridge.tflite.model_metadata import ModelMetadata, Table

Ports = Mapping[str, Port]
_LABELS_FILE = "labels.txt"


def check_labels(options: Options, inputs: Ports, outputs: Ports) -> None:
    if options.labels and not _labelled(options, inputs, outputs):
        shapes = {name: list(port.source_shape) for name, port in outputs.items()}
        raise ConversionError(
            f"`labels` has {counted(len(options.labels), 'name')}, but no output has that many "
            f"classes: the shapes are {shapes}. Give one name for each class, a background class "
            "included."
        )


def _labelled(options: Options, inputs: Ports, outputs: Ports) -> list[str]:
    """The outputs that have a score for each label, on their last axis or else on the second."""
    states = {port.state for port in inputs.values()}
    scores = {name: port.source_shape for name, port in outputs.items() if name not in states}
    count = (len(options.labels),)
    last = [name for name, shape in scores.items() if shape[-1:] == count]
    return last or [name for name, shape in scores.items() if shape[1:2] == count]


def standard_metadata(
    source: TFLiteGraph, file: FileModel, inputs: Ports, outputs: Ports, options: Options
) -> ModelMetadata:
    """The source's, as far as it holds for the new file, with the labels, mean and std given."""
    old = source.metadata
    if old.model is None and not options.labels:
        return old
    root = {"min_parser_version": "1.0.0", **(old.model or {})}
    graph = dict(next(iter(root.get("subgraphs", ())), {}))
    root["subgraphs"] = [graph]
    for side, ports, tensors, before in (
        ("input", inputs, file.inputs, source.stored_inputs),
        ("output", outputs, file.outputs, source.stored_outputs),
    ):
        known = dict(zip(before, graph.get(f"{side}s", ()), strict=False))
        graph[f"{side}s"] = entries = [
            _carried(known[name], before[name], tensors[name], port)
            if name in known
            else _described(port, tensors[name], side == "input")
            for name, port in ports.items()
        ]
        names = {entry.get("name") for entry in entries}
        groups = graph.pop(f"{side}_groups", ())
        if whole := [group for group in groups if names.issuperset(group.get("tensor_names", ()))]:
            graph[f"{side}_groups"] = whole
    has_same_outputs = list(outputs) == list(source.stored_outputs)
    if _shapes(file.inputs) != _shapes(source.stored_inputs) or not has_same_outputs:
        graph.pop("custom", None)  # such as a detector's anchors
    for entry, port in zip(graph["inputs"], inputs.values(), strict=True):
        _apply_image_options(entry, port, options)
    labelled = _labelled(options, inputs, outputs) if options.labels else []
    scores = [e for e, name in zip(graph["outputs"], outputs, strict=True) if name in labelled]
    for entry in scores:
        entry["files"] = [
            f for f in entry.get("files", ()) if f.get("type") != standard.AXIS_LABELS
        ]
    stale = set(standard.named_files(old.model)) - set(standard.named_files(root))
    files = {name: data for name, data in old.files.items() if name not in stale}
    if scores:
        name = _LABELS_FILE
        while name in files:
            name = f"new_{name}"
        files[name] = "".join(f"{label}\n" for label in options.labels).encode()
        for entry in scores:
            entry["files"].insert(0, {"name": name, "type": standard.AXIS_LABELS})
    return ModelMetadata(root, files)


def _shapes(tensors: Mapping[str, Tensor]) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, tensor.shape) for name, tensor in tensors.items()]


def _described(port: Port, tensor: Tensor, is_input: bool) -> Table:
    properties: tuple[str, Table] = "Feature", {}
    if is_input and not port.state and tensor.rank == 4 and tensor.shape[3] in (1, 3):
        colors = standard.RGB if tensor.shape[3] == 3 else standard.GRAYSCALE
        properties = "Image", {"color_space": colors}
    return {"name": port.name, "content": {"properties": properties}}


def _carried(given: Table, old: Tensor, new: Tensor, port: Port) -> Table:
    """The source's description of a port, whose layout, type and scale may have changed."""
    entry = dict(given)
    if port.nhwc:
        entry.pop("dimension_names", None)
        entry["content"] = {k: v for k, v in entry.get("content", {}).items() if k != "range"}
    if old.quant == new.quant and not port.mean:
        return entry
    if "stats" in entry:
        # They bound the stored values.
        real = {k: old.quant.decode(v) if old.quant else v for k, v in entry["stats"].items()}
        stored = {k: new.quant.encode(v) if new.quant else v for k, v in real.items()}
        entry["stats"] = {"min": [0], "max": [255]} if port.mean else stored
    is_image = entry.get("content", {}).get("properties", [""])[0] == "Image"
    is_normalized = len(_other_units(entry)) < len(entry.get("units", ()))
    if is_image and old.quant and old.dtype == "uint8" and not is_normalized:
        # The source's bytes were the pixels themselves.
        _normalize(entry, [old.quant.zero], [1 / old.quant.scale])
    return entry


def _apply_image_options(entry: Table, port: Port, options: Options) -> None:
    kind, properties = entry.get("content", {}).get("properties", ("", {}))
    if kind == "Image" and options.bgr:
        unknown = {**properties, "color_space": standard.UNKNOWN_COLORS}
        entry["content"] = {**entry["content"], "properties": (kind, unknown)}
    is_real = port.source_dtype == "float32" and not port.state
    if port.mean:
        # The file normalizes the pixels itself, and its zero point undoes this offset.
        _normalize(entry, [port.pixel_offset], [1])
    elif is_real and len(port.source_shape) in (3, 4) and (options.mean or options.std):
        _normalize(entry, *np.broadcast_arrays(options.mean or [0], options.std or [1]))


def _other_units(entry: Table) -> list[Table]:
    return [
        unit for unit in entry.get("units", ()) if unit.get("options", [""])[0] != "Normalization"
    ]


def _normalize(entry: Table, mean: ArrayLike, std: ArrayLike) -> None:
    unit = {"options": ("Normalization", {"mean": mean, "std": std})}
    entry["units"] = [unit, *_other_units(entry)]
