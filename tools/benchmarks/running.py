"""Running any converter's .tflite file on samples that are in the source model's form."""

import re
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import BenchmarkError

Feed = dict[str, np.ndarray]

_FEWEST_ROUNDS = 5


def save_feeds(path: Path, feeds: Sequence[Feed]) -> None:
    arrays: dict[str, Any] = {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}
    np.savez(path, **arrays)


def load_feeds(path: Path) -> list[Feed]:
    with np.load(path) as stored:
        arrays = dict(stored)
    rows = zip(*arrays.values(), strict=True)
    return [dict(zip(arrays, map(np.asarray, row), strict=True)) for row in rows]


def _bare(name: str) -> str:
    """A name without the prefix, suffix and punctuation that converters change."""
    return re.sub(r"^serving_default_|:0$|[\W_]", "", name).lower()


class LiteFile:
    """A file in LiteRT on one thread, with its inputs matched to the source model's."""

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.interpreter = Interpreter(str(path), num_threads=1)
        self.interpreter.allocate_tensors()
        ports = self.interpreter.get_input_details()
        if len(ports) != len(names):
            raise BenchmarkError(f"it has {len(ports)} inputs, and the model has {len(names)}")
        by_name = {_bare(port["name"]): port for port in ports}
        # litert-torch numbers the inputs instead of naming them, and lists them in any order.
        for keys in ([_bare(name) for name in names], [f"args{i}" for i in range(len(names))]):
            if sorted(keys) == sorted(by_name):
                ports = [by_name[key] for key in keys]
                break
        self.ports = dict(zip(names, ports, strict=True))

    def stored(self, feed: Feed, channels_last: bool = True) -> Feed:
        """The feed in the file's layouts and types. `channels_last` decides where both fit."""
        values = {}
        for name, port in self.ports.items():
            value, shape = feed[name], tuple(port["shape"])
            if value.ndim > 2 and (channels_last or value.shape != shape):
                moved = np.moveaxis(value, 1, -1)
                value = moved if moved.shape == shape else value
            if value.squeeze().shape != tuple(extent for extent in shape if extent != 1):
                raise BenchmarkError(
                    f"its input for {name!r} has shape {port['shape'].tolist()}, "
                    f"and the samples have {list(value.shape)}"
                )
            scale, zero_point = port["quantization"]
            if scale:
                limits = np.iinfo(port["dtype"])
                value = np.clip(np.rint(value / scale) + zero_point, limits.min, limits.max)
            values[name] = np.ascontiguousarray(value, port["dtype"]).reshape(shape)
        return values

    def run(self, feed: Feed, channels_last: bool = True) -> list[np.ndarray]:
        """The real values of the outputs."""
        for name, value in self.stored(feed, channels_last).items():
            self.interpreter.set_tensor(self.ports[name]["index"], value)
        self.interpreter.invoke()
        return [
            (self.interpreter.get_tensor(port["index"]) - np.float32(port["quantization"][1]))
            * (port["quantization"][0] or 1)
            for port in self.interpreter.get_output_details()
        ]


def worst_snr(path: Path, samples: Path, reference: Sequence[np.ndarray]) -> float:
    """The lowest signal-to-noise ratio of the outputs, in dB."""
    feeds = load_feeds(samples)
    file = LiteFile(path, list(feeds[0]))
    first, last = file.stored(feeds[0], False), file.stored(feeds[0], True)
    is_ambiguous = any(not np.array_equal(first[name], last[name]) for name in first)
    ratios = []
    for channels_last in (True, False) if is_ambiguous else (True,):
        runs = [file.run(feed, channels_last) for feed in feeds]
        outputs = [np.stack(each) for each in zip(*runs, strict=True)]
        ratios.append(min(_closest_snr(signal, outputs) for signal in reference))
    return max(ratios)


def _closest_snr(signal: np.ndarray, outputs: Sequence[np.ndarray]) -> float:
    """Converters rename and reorder outputs and move their channels, so the best match counts."""
    noises = [np.square(signal - each, dtype=float).sum() for each in _layouts(signal, outputs)]
    if not (finite := [noise for noise in noises if np.isfinite(noise)]):
        raise BenchmarkError(f"it has no finite output of shape {list(signal.shape[1:])}")
    power = np.square(signal, dtype=float).sum()
    return float(10 * np.log10(max(power, 1e-30) / max(min(finite), 1e-30)))


def _layouts(signal: np.ndarray, outputs: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    for output in outputs:
        if output.size == signal.size:
            yield output.reshape(signal.shape)
            if output.ndim > 3:
                yield np.moveaxis(output, -1, 2).reshape(signal.shape)


def milliseconds(paths: Sequence[Path], feed: Feed, seconds: float) -> list[float]:
    """Each file's median time. The files run in turn, so that a busy moment slows them alike."""
    files = [LiteFile(path, list(feed)) for path in paths]
    rounds: list[list[float]] = []
    for file in files:
        file.run(feed)
    end = time.monotonic() + seconds * len(files)
    while time.monotonic() < end or len(rounds) < _FEWEST_ROUNDS:
        rounds.append([])
        for file in files:
            # A run may overwrite its inputs, and stale token ids would be out of range.
            for name, value in file.stored(feed).items():
                file.interpreter.set_tensor(file.ports[name]["index"], value)
            start = time.thread_time()
            file.interpreter.invoke()
            rounds[-1].append(1000 * (time.thread_time() - start))
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
