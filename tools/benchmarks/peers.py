"""Other converters, with their stock recipes.

Their requirements conflict, so each runs as a process of its own, in any Python that has it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from . import BenchmarkError, public
from .running import LiteFile, load_feeds


@dataclass(frozen=True)
class Job:
    peer: str
    recipe: str
    source: str  # what the peer reads
    calibration: str
    output: str
    channels_last: bool
    tokens: int


_QUANTIZER_RECIPES = {
    "int8": "static_wi8_ai8",
    "int16": "static_wi8_ai16",
    "dynamic": "dynamic_wi8_afp32",
    "dynamic 4-bit": "dynamic_wi4b32_afp32",
}
_ONNX2TF_FILES = {
    "int8": "full_integer_quant",
    "int16": "full_integer_quant_with_int16_act",
    "dynamic": "dynamic_range_quant",
}


def _quantize(job: Job, float_file: Path) -> None:
    recipe = getattr(import_module("ai_edge_quantizer.recipe"), _QUANTIZER_RECIPES[job.recipe])
    quantizer = import_module("ai_edge_quantizer").Quantizer(str(float_file), recipe())
    ranges = None
    if quantizer.need_calibration:
        feeds = load_feeds(Path(job.calibration))
        file = LiteFile(float_file, list(feeds[0]))
        (signature,) = file.interpreter.get_signature_list()
        ports = file.interpreter.get_signature_runner(signature).get_input_details()
        keys = {port["index"]: key for key, port in ports.items()}
        stored = (file.stored(feed, job.channels_last) for feed in feeds)
        samples = [{keys[file.ports[n]["index"]]: x for n, x in each.items()} for each in stored]
        ranges = quantizer.calibrate({signature: samples})
    Path(job.output).write_bytes(quantizer.quantize(ranges).quantized_model)


def _litert_torch(job: Job) -> None:
    torch, litert_torch = import_module("torch"), import_module("litert_torch")
    model = public.load(job.source, job.tokens)
    module, example = model.module, list(model.example.values())
    if job.channels_last and model.kind == "photos":
        module = litert_torch.to_channel_last_io(module, args=[0]).eval()
        example = [np.ascontiguousarray(np.moveaxis(example[0], 1, -1))]
    litert_torch.convert(module, tuple(map(torch.from_numpy, example))).export("float.tflite")
    _quantize(job, Path("float.tflite"))


def _onnx2tf(job: Job) -> None:
    onnx = import_module("onnx")
    onnx.save(onnx.load(job.source), "model.onnx")  # onnx2tf overwrites the file that it reads.
    feeds = load_feeds(Path(job.calibration))
    shapes = [f"{name}:{','.join(map(str, x.shape))}" for name, x in feeds[0].items() if x.ndim]
    flags = ["-i", "model.onnx", "-o", "out", "-tb", "tf_converter", "-v", "error", "-ois", *shapes]
    if job.recipe == "dynamic":
        flags.append("-odrqt")
    else:
        flags.append("-oiqt")
        for index, name in enumerate(feeds[0]):
            rows = np.concatenate([np.atleast_1d(feed[name]) for feed in feeds])
            np.save(f"{index}.npy", np.moveaxis(rows, 1, -1) if rows.ndim > 2 else rows)
            flags += ["-cind", name, f"{index}.npy", "[0]", "[1]"]  # already normalised
    # It writes several files in turn, and may fail on a later one than is wanted here.
    subprocess.run([sys.executable, "-m", "onnx2tf", *flags], check=False)
    written = Path("out", f"model_{_ONNX2TF_FILES[job.recipe]}.tflite")
    if not written.exists():
        sys.exit(1)
    shutil.copyfile(written, job.output)


@dataclass(frozen=True)
class Peer:
    module: str
    reads: str  # "tflite" (float32), "onnx", or "pytorch" (by its name on Hugging Face)
    recipes: Mapping[str, str]
    convert: Callable[[Job], None]


PEERS = {
    "ai-edge-quantizer": Peer(
        "ai_edge_quantizer", "tflite", _QUANTIZER_RECIPES, lambda j: _quantize(j, Path(j.source))
    ),
    "litert-torch": Peer("litert_torch", "pytorch", _QUANTIZER_RECIPES, _litert_torch),
    "onnx2tf": Peer("onnx2tf", "onnx", _ONNX2TF_FILES, _onnx2tf),
}


def installed() -> dict[str, Path]:
    """The peers that this Python has."""
    return {name: Path(sys.executable) for name, peer in PEERS.items() if find_spec(peer.module)}


def recipes(precision: str, weight_bits: int) -> list[str]:
    """No peer chooses a precision for each op, so a mixed file meets both of its extremes."""
    precisions = ["int8", "int16"] if precision == "mixed" else [precision]
    return [each if weight_bits == 8 else f"{each} {weight_bits}-bit" for each in precisions]


def run(job: Job, python: Path) -> float:
    """Have the peer write its file, and return the seconds that its process took."""
    search = [str(Path(__file__).resolve().parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(search),
        "PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()]),  # for its own programs
    }
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        finished = subprocess.run(
            [python, "-m", "benchmarks.peers", json.dumps(asdict(job))],
            cwd=folder,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    if finished.returncode:
        last_line = finished.stdout.strip().rpartition("\n")[2]
        raise BenchmarkError(last_line or f"it ended with status {finished.returncode}")
    return time.perf_counter() - start


if __name__ == "__main__":
    given = Job(**json.loads(sys.argv[1]))
    PEERS[given.peer].convert(given)
