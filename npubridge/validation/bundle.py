"""Building a bundle: a Python zip application that holds a model, its samples and the runner."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np

from npubridge.errors import ConversionError
from npubridge.samples.feeds import read_samples
from npubridge.samples.shapes import glimpses
from npubridge.validation.ports import source_spec
from npubridge.validation.runner.errors import SetupError
from npubridge.validation.runner.interpreter import run_reference
from npubridge.validation.runner.model import Model, Port, compiled_part, match_ports
from npubridge.validation.runner.samples import encode, initial_state, to_steps, with_state
from npubridge.validation.runner.suite import BUNDLE_VERSION, Suite
from npubridge.validation.runner.tolerances import measure_rounding
from npubridge.validation.script import standalone_script

# Python reads a file as source if the zip directory at its end is lost. The open quote stops it
# there, and the syntax error then shows this line in place of binary noise.
_PREAMBLE = b"#!/usr/bin/env python3\n'This bundle is cut short or damaged. Copy it again.\n"
_SUSPICIOUS_CLIPPING = 0.25


def make_suite(
    model: Model,
    samples: str,
    *,
    count: int | None,
    default_count: int,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    compiled: Model | None = None,
    source_path: str | None = None,
    constants: Mapping[str, Any] | None = None,
) -> tuple[Suite, list[str]]:
    """Run the first `count` samples on the host. Also returns warnings about them.

    Without a count, a streaming model runs its whole sequence, and others `default_count` samples.
    """
    try:
        if compiled := compiled_part(compiled, model):
            match_ports(model, compiled)
        named = glimpses(
            samples, [p.name for i, p in enumerate(model.inputs) if i not in model.state]
        )
        # A state starts from zero, unless the samples hold its first value.
        given = [p for i, p in enumerate(model.inputs) if i not in model.state or p.name in named]
        unused = [name for name in named if name not in [port.name for port in given]]
        if not given:
            raise ConversionError(f"every input of {model.label} is state. Give its first value.")
        if mean is None and std is None:
            mean, std = given[0].mean, given[0].std
        if count is None and not model.state:
            count = default_count
        specs = [source_spec(port) for port in given]
        stream = read_samples(samples, specs, mean=mean, std=std, bgr=bgr, ignored=unused)
        feeds = list(islice(stream, count))
        real = {port.name: _stack(port, feeds) for port in given}
        inputs = [
            encode(port, real[port.name]) if port in given else initial_state(port, len(feeds))
            for port in model.inputs
        ]
        expected = _run_reference(model, inputs)
        suite = Suite(
            model,
            with_state(model, inputs, expected),
            expected,
            measure_rounding(model, inputs, expected),
            model.checksums,
            _run_source(model, source_path, feeds, constants or {}) if source_path else None,
            compiled,
        )
    except SetupError as error:
        raise ConversionError(str(error)) from error
    warnings = [
        f"{share:.0%} of the values for {port.name!r} lie outside the input's range. Samples are "
        "the source model's real inputs, already normalised; only image folders hold pixels."
        for port in given
        if (share := _clipped_share(port, real[port.name])) > _SUSPICIOUS_CLIPPING
    ]
    if unused:
        warnings.append(f"The samples for {unused} were left out: the file has no such input.")
    return suite, warnings


def pack(model: Model, compiled: Model | None, suites: Sequence[Suite]) -> bytes:
    """The whole files, and a suite for some of their signatures. Equal ones give equal bytes."""
    is_plain = len(model.signatures) == 1
    parts = {
        suite.model.signature: {
            "samples": len(suite.inputs[0]),
            "rounding": [asdict(drift) for drift in suite.rounding or []],
            "checksums": suite.checksums,
            "float": suite.floats is not None,
        }
        for suite in suites
    }
    manifest = {
        "version": 1 if is_plain else BUNDLE_VERSION,
        **(parts[model.signature] if is_plain else {"signatures": parts}),
        "compiled": compiled is not None,
    }
    members = {
        "__main__.py": standalone_script().encode(),
        "manifest.json": json.dumps(manifest).encode(),
        "model.tflite": model.content,
    }
    if compiled:
        members["compiled.tflite"] = compiled.content
    for number, suite in enumerate(suites):
        prefix = "" if is_plain else f"{number}/"
        folders = {"inputs": suite.inputs, "expected": suite.expected, "float": suite.floats}
        for folder, stacks in folders.items():
            for index, stack in enumerate(stacks or []):
                buffer = io.BytesIO()
                np.save(buffer, stack, allow_pickle=False)
                members[f"{prefix}{folder}/{index}.npy"] = buffer.getvalue()
    file = io.BytesIO()
    file.write(_PREAMBLE)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            entry = zipfile.ZipInfo(name)  # Its date is fixed.
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def _stack(port: Port, feeds: list[dict[str, np.ndarray]]) -> np.ndarray:
    stack = np.stack([feed[port.name] for feed in feeds])
    return np.ascontiguousarray(np.moveaxis(stack, 2, 4)) if port.transposed else stack


def _clipped_share(port: Port, values: np.ndarray) -> float:
    if values.dtype.kind != "f" or "float" in port.tensor.dtype:
        return 0.0
    limits = np.iinfo(port.tensor.dtype)
    unclipped = to_steps(port, values)
    return float(np.mean((unclipped < limits.min - 1) | (unclipped > limits.max + 1)))


def _run_reference(model: Model, inputs: list[np.ndarray]) -> list[np.ndarray]:
    try:
        return run_reference(model, inputs)
    except SetupError as error:
        if not model.custom_ops:
            raise
        raise ConversionError(
            f"{model.label} holds {', '.join(model.custom_ops)}, which the host cannot run. Give "
            "the model as it was before compiling, and this file as --compiled."
        ) from error


def _run_source(
    model: Model, path: str, feeds: list[dict[str, np.ndarray]], constants: Mapping[str, Any]
) -> list[np.ndarray]:
    from npubridge.validation.floats import float_outputs  # Loads the readers and converters.

    return float_outputs(model, path, feeds, constants)
