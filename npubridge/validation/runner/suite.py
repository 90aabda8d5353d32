"""What one validation needs, read from a bundle or from a model and its arrays."""

from __future__ import annotations

import io
import json
import math
import zipfile
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .errors import SetupError
from .model import Model, Port, compiled_part
from .samples import arrange, encode, initial_state
from .tolerances import Drift

BUNDLE_VERSION = 2  # A bundle of a file with one signature keeps version 1.


@dataclass
class Suite:
    """What the validation of one signature needs."""

    model: Model
    inputs: list[np.ndarray]
    expected: list[np.ndarray] | None = None
    rounding: list[Drift] | None = None
    checksums: list[int] | None = None
    floats: list[np.ndarray] | None = None
    compiled: Model | None = None


def _load_array(content: bytes) -> np.ndarray:
    return np.asarray(np.lib.format.read_array(io.BytesIO(content), allow_pickle=False))


def _read_members(path: str) -> dict[str, bytes]:
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        # Reading a member checks its CRC, which Python does not do for the code it runs.
        return {name: archive.read(name) for name in archive.namelist()}


def read_loose(model: Model, path: str) -> Suite:
    """Pair a model with an .npz of inputs and, optionally, expected outputs."""
    try:
        arrays = {name[: -len(".npy")]: _load_array(b) for name, b in _read_members(path).items()}
    except Exception as error:  # zipfile, zlib and numpy share no narrower one.
        raise SetupError(f"cannot read {path} as an .npz of numeric arrays ({error}).") from error
    input_names = [port.name for port in model.inputs]
    # A state may have one name on both sides. Its expected values then go by that name and "_out".
    results = [replace(p, name=p.name + "_out" * (p.name in input_names)) for p in model.outputs]
    ports, output_names = model.inputs + results, [port.name for port in results]
    names = {port.tensor.name: port.name for port in ports}
    arrays = {names.get(name, name): array for name, array in arrays.items()}
    state = [model.inputs[place] for place in model.state]
    needed = [port.name for port in model.inputs if port not in state]
    if set(arrays) - {port.name for port in state} not in ({*needed}, {*needed, *output_names}):
        raise SetupError(
            f"{path} holds {sorted(arrays)}. It must hold the inputs {needed}, and either "
            f"all or none of the outputs {output_names}."
        )
    given = [port for port in ports if port.name in arrays]
    stacks = {port.name: encode(port, arrange(port, arrays[port.name])) for port in given}
    counts = {len(stack) for stack in stacks.values()}
    if len(counts) != 1:
        raise SetupError(f"the arrays in {path} must all hold the same number of samples.")
    for port in state:
        stacks.setdefault(port.name, initial_state(port, *counts))
    expected = [stacks[name] for name in output_names] if {*output_names} <= {*stacks} else None
    return Suite(model, [stacks[name] for name in input_names], expected)


def read_bundle(path: str) -> list[Suite]:
    try:
        members = _read_members(path)
        manifest = json.loads(members["manifest.json"])
        if manifest["version"] not in range(1, BUNDLE_VERSION + 1):
            raise SetupError(
                f"{path} has bundle format {manifest['version']!r}, and this runner reads "
                f"up to {BUNDLE_VERSION}. Run the bundle itself with python3, or upgrade npubridge."
            )
        model = Model(members["model.tflite"], "the bundled model")
        compiled = (
            Model(members["compiled.tflite"], "the compiled model")
            if manifest["compiled"]
            else None
        )
        if manifest["version"] == 1:
            return [replace(_unpack(model, manifest, members, ""), compiled=compiled)]
        if not manifest["signatures"]:
            raise ValueError("it has no signature")
        return [
            with_compiled(_unpack(model.entry_point(key), part, members, f"{number}/"), compiled)
            for number, (key, part) in enumerate(manifest["signatures"].items())
        ]
    except (SetupError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        raise SetupError(
            f"{path} is damaged or is not a bundle ({type(error).__name__}: {error}). Copy it "
            "again in binary mode. A .tflite file needs its samples as a second argument."
        ) from error


def with_compiled(suite: Suite, compiled: Model | None) -> Suite:
    return replace(suite, compiled=compiled_part(compiled, suite.model))


def _unpack(
    model: Model, manifest: dict[str, Any], members: dict[str, bytes], prefix: str
) -> Suite:
    def stacks(folder: str, ports: list[Port], dtype: str = "") -> list[np.ndarray]:
        arrays = [
            _load_array(members[f"{prefix}{folder}/{index}.npy"]) for index in range(len(ports))
        ]
        for port, array in zip(ports, arrays):
            fits = len(array) == manifest["samples"] > 0 and array.shape[1:] == port.tensor.shape
            if not fits or array.dtype != (dtype or port.tensor.dtype):
                raise ValueError(f"{folder} of {port.name!r} do not fit the model")
        return arrays

    rounding = [Drift(float(d["max_steps"]), float(d["rms_steps"])) for d in manifest["rounding"]]
    checksums = [int(checksum) for checksum in manifest["checksums"]]
    if len(rounding) != len(model.outputs) or len(checksums) != len(model.operators):
        raise ValueError("the manifest does not fit the model")
    if not all(0 <= drift.rms_steps <= drift.max_steps < math.inf for drift in rounding):
        raise ValueError("the recorded rounding is impossible")
    return Suite(
        model,
        stacks("inputs", model.inputs),
        stacks("expected", model.outputs),
        rounding,
        checksums,
        stacks("float", model.outputs, "float32") if manifest["float"] else None,
    )
