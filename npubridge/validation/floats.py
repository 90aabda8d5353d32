"""The source model's float outputs, matched to a .tflite file of any converter."""

from collections.abc import Collection, Sequence

import numpy as np

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Declaration
from npubridge.frontend.readers import read_model
from npubridge.validation.reference import run_source
from npubridge.validation.runner import Model, Port, arrange


def float_outputs(model: Model, path: str, feeds: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
    """One stack of samples for each output of `model`, in the file's axis order."""
    declared = read_model(path)._inputs
    names = _source_names(model.inputs, declared, "inputs", path)
    source_feeds = [
        {
            name: _in_source_order(feed[port.name], declared[name])
            for port, name in zip(model.inputs, names, strict=True)
        }
        for feed in feeds
    ]
    results = run_source(path, source_feeds)
    names = _source_names(model.outputs, results[0], "outputs", path)
    return [
        arrange(port, np.stack([result[name] for result in results]).astype(np.float32))
        for port, name in zip(model.outputs, names, strict=True)
    ]


def _source_names(ports: Sequence[Port], names: Collection[str], kind: str, path: str) -> list[str]:
    if len(ports) == len(names) == 1:  # Other converters rename them.
        return list(names)
    wanted = [port.name for port in ports]
    if not set(wanted) <= set(names):
        raise ConversionError(
            f"{path} has the {kind} {list(names)}, but the .tflite file has {wanted}. Give the "
            "model that it was converted from, whole and with the same names, or omit --source."
        )
    return wanted


def _in_source_order(feed: np.ndarray, declared: Declaration) -> np.ndarray:
    """Another converter's file may be NHWC without saying so; the source's extents tell."""
    extents = zip(declared.shape or (), feed.shape, strict=False)
    contradicts = any(isinstance(old, int) and old > 0 and old != new for old, new in extents)
    return np.moveaxis(feed, 3, 1) if contradicts and feed.ndim == 4 else feed
