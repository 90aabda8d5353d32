"""Building a bundle: a Python zip application that holds a model, its samples and the runner."""

import io
import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import numpy as np

from npubridge.errors import ConversionError
from npubridge.samples.feeds import InputSpec, read_samples
from npubridge.validation import runner
from npubridge.validation.runner import Model, Port, Suite

# Python reads a file as source if the zip directory at its end is lost. The open quote stops it
# there, and the syntax error then shows this line in place of binary noise.
_PREAMBLE = b"#!/usr/bin/env python3\n'This bundle is cut short or damaged. Copy it again.\n"
_TO_CHANNELS_FIRST = (0, 3, 1, 2)
_SUSPICIOUS_CLIPPING = 0.25


def make_suite(
    model_path: str,
    samples: str,
    *,
    count: int,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    compiled_path: str | None = None,
    source_path: str | None = None,
) -> tuple[Suite, list[str]]:
    """Run the first `count` samples on the host. Also returns warnings about them."""
    try:
        model = runner.read_model(model_path)
        compiled = runner.read_model(compiled_path) if compiled_path else None
        if compiled:
            runner.match_ports(model, compiled)
        if mean is None and std is None:
            mean, std = model.inputs[0].mean, model.inputs[0].std
        specs = [_spec(port) for port in model.inputs]
        feeds = list(islice(read_samples(samples, specs, mean=mean, std=std, bgr=bgr), count))
        real = [_stack(port, feeds) for port in model.inputs]
        inputs = [runner.encode(p, stack) for p, stack in zip(model.inputs, real, strict=True)]
        expected = _run_reference(model, inputs)
        suite = Suite(
            model,
            inputs,
            expected,
            runner.measure_rounding(model, inputs, expected),
            model.checksums,
            _run_source(model, source_path, feeds) if source_path else None,
            compiled,
        )
    except runner.SetupError as error:
        raise ConversionError(str(error)) from error
    warnings = [
        f"{share:.0%} of the values for {port.name!r} lie outside the input's range. Samples are "
        "the source model's real inputs, already normalised; only image folders hold pixels."
        for port, values, stored in zip(model.inputs, real, inputs, strict=True)
        if (share := _clipped_share(port, values, stored)) > _SUSPICIOUS_CLIPPING
    ]
    return suite, warnings


def pack(suite: Suite) -> bytes:
    """The bundle's bytes. Equal suites give equal bytes."""
    manifest = {
        "version": runner.BUNDLE_VERSION,
        "samples": len(suite.inputs[0]),
        "rounding": [asdict(drift) for drift in suite.rounding or []],
        "checksums": suite.checksums,
        "float": suite.floats is not None,
        "compiled": suite.compiled is not None,
    }
    members = {
        "__main__.py": Path(runner.__file__).read_bytes(),
        "manifest.json": json.dumps(manifest).encode(),
        "model.tflite": suite.model.content,
    }
    if suite.compiled:
        members["compiled.tflite"] = suite.compiled.content
    folders = {"inputs": suite.inputs, "expected": suite.expected, "float": suite.floats}
    for folder, stacks in folders.items():
        for index, stack in enumerate(stacks or []):
            buffer = io.BytesIO()
            np.save(buffer, stack, allow_pickle=False)
            members[f"{folder}/{index}.npy"] = buffer.getvalue()
    file = io.BytesIO()
    file.write(_PREAMBLE)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            entry = zipfile.ZipInfo(name)  # Its date is fixed.
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def _spec(port: Port) -> InputSpec:
    """The input as the source model has it."""
    shape, dtype = port.tensor.shape, port.tensor.dtype
    if port.transposed:
        shape = tuple(shape[axis] for axis in _TO_CHANNELS_FIRST)
    is_real = port.tensor.scale or port.mean or "float" in dtype
    return InputSpec(port.name, shape, np.dtype("float32" if is_real else dtype))


def _stack(port: Port, feeds: list[dict[str, np.ndarray]]) -> np.ndarray:
    stack = np.stack([feed[port.name] for feed in feeds])
    return np.ascontiguousarray(np.moveaxis(stack, 2, 4)) if port.transposed else stack


def _clipped_share(port: Port, values: np.ndarray, stored: np.ndarray) -> float:
    if values.dtype.kind != "f" or stored.dtype.kind == "f":
        return 0.0
    limits = np.iinfo(stored.dtype)
    unclipped = runner.to_steps(port, values)
    return float(np.mean((unclipped < limits.min - 1) | (unclipped > limits.max + 1)))


def _run_reference(model: Model, inputs: list[np.ndarray]) -> list[np.ndarray]:
    try:
        return runner.run_reference(model, inputs)
    except runner.SetupError as error:
        if not model.custom_ops:
            raise
        raise ConversionError(
            f"{model.label} holds {', '.join(model.custom_ops)}, which the host cannot run. Give "
            "the model as it was before compiling, and this file as --compiled."
        ) from error


def _run_source(model: Model, path: str, feeds: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
    from npubridge.validation.floats import float_outputs  # Loads the readers and converters.

    return float_outputs(model, path, feeds)
