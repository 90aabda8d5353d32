"""A model and the user's samples, as an ONNX file with calibration and evaluation feeds."""

import random
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path

import numpy as np
import onnx

from npubridge.samples.feeds import InputSpec, read_samples
from npubridge.samples.shapes import filled, glimpses

from . import BenchmarkError, public
from .public import PublicModel
from .running import Feed, save_feeds


@dataclass(frozen=True)
class Case:
    name: str
    model: Path
    is_public: bool
    shapes: dict[str, tuple[int, ...]]
    calibration: Path
    evaluation: Path
    ready_files: dict[str, Path]  # by the peer's name


def prepare(name: str, given: Namespace, folder: Path) -> Case:
    """The case for an ONNX file, a folder or a name on Hugging Face. It writes into `folder`."""
    path, fetched = Path(name), None
    if path.exists() or path.suffix == ".onnx":
        model = path / "model.onnx" if path.is_dir() else path
        sources = _sources(given, "photos", model.parent)
        inputs = _inputs(model, sources[0], dict(given.shape))
    else:
        model, fetched = folder / "model.onnx", public.load(name, given.tokens)
        sources = _sources(given, fetched.kind, None)
        inputs = [InputSpec(key, x.shape, x.dtype) for key, x in fetched.example.items()]

    streams = [_feeds(source, inputs, fetched, given) for source in sources]
    counts = given.calibration_count, given.evaluation_count
    if len(streams) == 2:
        parts = [list(islice(each, count)) for each, count in zip(streams, counts, strict=True)]
    else:
        parts = split(list(islice(streams[0], sum(counts))), *counts)
    if not all(parts):
        raise BenchmarkError("there are too few samples. Calibration and evaluation each need one.")
    if fetched:
        with redirect_stdout(sys.stderr):
            fetched.export(model)
    calibration, evaluation = folder / "calib.npz", folder / "eval.npz"
    save_feeds(calibration, parts[0])
    save_feeds(evaluation, parts[1])
    shapes = {spec.name: spec.shape for spec in inputs}
    ready = {file.stem: file for file in sorted(path.glob("[!.]*.tflite"))}
    return Case(name, model.absolute(), bool(fetched), shapes, calibration, evaluation, ready)


def split(feeds: list[Feed], calibration: int, evaluation: int) -> list[list[Feed]]:
    """Two sets with no sample in common, in the ratio of the counts."""
    shuffled = random.Random(0).sample(feeds, len(feeds))
    cut = max(1, len(feeds) * calibration // (calibration + evaluation))
    return [shuffled[:cut], shuffled[cut:]]


def _sources(given: Namespace, kind: str, beside: Path | None) -> list[Path]:
    """One path to split, or one for calibration and one for evaluation."""
    if given.samples:
        fitting = [
            path for each in (kind, "arrays") for path in given.samples if _kind(path) == each
        ]
        if not fitting:
            raise BenchmarkError(f"it needs {kind} or a .npy or .npz file in --samples.")
        return fitting[:1]
    paths = []
    for path, stem in ((given.calibration, "calib"), (given.evaluation, "eval")):
        stored = sorted(beside.glob(f"{stem}.np[yz]")) if beside else []
        if not path and not stored:
            raise BenchmarkError("it needs --samples, or --calibration and --evaluation.")
        paths.append(path or stored[0])
    return paths


def _kind(path: Path) -> str:
    if _wav_files(path):
        return "audio"
    if path.is_dir():
        return "photos"
    return "arrays" if path.suffix.lower() in (".npy", ".npz") else "sentences"


def _wav_files(path: Path) -> list[Path]:
    paths = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    return [each for each in paths if each.suffix.lower() == ".wav"]


def _inputs(model: Path, samples: Path, shapes: dict[str, tuple[int, ...]]) -> list[InputSpec]:
    """The model's inputs. Their open axes come from `shapes`, or else from the samples."""
    graph = onnx.load(model, load_external_data=False).graph
    weights = {tensor.name for tensor in graph.initializer}
    types = {x.name: x.type.tensor_type for x in graph.input if x.name not in weights}
    seen = glimpses(samples, list(types))
    inputs = []
    for name, declared in types.items():
        extents = tuple(d.dim_value if d.dim_value > 0 else None for d in declared.shape.dim)
        if name in shapes:
            shape = shapes[name]
        elif name in seen and (found := filled(extents, seen[name])) is not None:
            shape = found
        elif None not in extents[1:]:
            shape = tuple(extent or 1 for extent in extents)
        else:
            raise BenchmarkError(f"input {name!r} has open axes. Give --shape {name}=1,3,224,224.")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        inputs.append(InputSpec(name, shape, dtype))
    return inputs


def _feeds(
    path: Path, inputs: Sequence[InputSpec], model: PublicModel | None, given: Namespace
) -> Iterator[Feed]:
    kind = _kind(path)
    if kind != "arrays" and kind != (model.kind if model else "photos"):
        raise BenchmarkError(f"it cannot read the {kind} in {path}. Give a .npy or .npz file.")
    if not model:
        return read_samples(path, inputs, mean=given.mean, std=given.std, bgr=given.bgr)
    if kind == "arrays" or not model.encode:
        return read_samples(path, inputs, mean=model.mean, std=model.std)
    if kind == "sentences":
        return map(model.encode, read_sentences(path))
    return map(model.encode, (read_wav(file, model.sampling_rate) for file in _wav_files(path)))


def read_sentences(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise BenchmarkError(f"{path} is not UTF-8 text. Save it in that encoding.") from error
    return [line.strip() for line in lines if line.strip()]


def read_wav(path: Path, rate: int) -> np.ndarray:
    """The file as one channel at this sampling rate."""
    try:
        channels, stored_rate = import_module("soundfile").read(path, always_2d=True)
    except ImportError as error:
        raise BenchmarkError("WAV files need: pip install soundfile") from error
    except RuntimeError as error:
        raise BenchmarkError(f"{path} cannot be read as audio: {error}") from error
    if not (length := round(len(channels) * rate / stored_rate)):
        raise BenchmarkError(f"{path} holds no sound. Remove it.")
    spectrum = np.fft.rfft(channels.mean(axis=1), norm="forward")
    return np.fft.irfft(spectrum, length, norm="forward").astype(np.float32)
