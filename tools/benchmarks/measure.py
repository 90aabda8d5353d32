"""Converting one model with npubridge and each peer, and measuring every file alike."""

import csv
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from npubridge import ConversionError, convert_subgraph
from npubridge.tflite.reader import read

from . import BenchmarkError, peers
from .cases import Case
from .running import load_feeds, milliseconds, worst_snr
from .tables import Comparison, Figures

T = TypeVar("T")

# A board's CPU looks up token ids and casts the inputs and outputs, whoever wrote the file.
_BOUNDARY_OPS = {"CAST", "DEQUANTIZE", "EMBEDDING_LOOKUP", "GATHER", "QUANTIZE", "RESHAPE"}
_FAILURES = (BenchmarkError, ConversionError, OSError, RuntimeError, ValueError)


def measure(case: Case, given: Namespace, folder: Path) -> Comparison:
    path = folder / "npubridge.tflite"
    options = {
        key: getattr(given, key)
        for key in ("target", "precision", "weight_bits", "effort", "io_layout", "io_dtype")
    }
    own = _isolated(_convert, case, path, options | {"calibration": case.calibration})
    reference = _reference(case)
    files = [(own, path), *_peer_files(case, given, folder)]
    for figures, file in files:
        if figures.failure:
            continue
        try:
            figures.snr_db = _isolated(worst_snr, file, case.evaluation, reference)
        except _FAILURES as error:
            if figures is own:
                raise BenchmarkError(f"npubridge's file did not run: {error}") from error
            figures.failure = f"Its file did not run: {error}"
            continue
        figures.megabytes = file.stat().st_size / 1e6
        if given.accelerator:
            figures.cycles = vela_cycles(file, given.accelerator)
    if given.target == "xnnpack":  # For an NPU, the host's time says nothing.
        own.npu_share = None
        working = [(figures, file) for figures, file in files if not figures.failure]
        feed = load_feeds(case.evaluation)[0]
        times = milliseconds([file for _, file in working], feed, given.seconds)
        for (figures, _), each in zip(working, times, strict=True):
            figures.ms = each
    return Comparison(case.name, own, [figures for figures, _ in files[1:]], given.accelerator)


def _isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call in a fresh process, whose peak memory is its own and whose crash ends nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def _convert(case: Case, path: Path, options: dict[str, Any]) -> Figures:
    start = time.perf_counter()
    result = convert_subgraph(case.model, shapes=case.shapes, **options)
    result.save(path)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Figures(
        "npubridge",
        seconds=time.perf_counter() - start,
        peak_megabytes=peak / (1e6 if sys.platform == "darwin" else 1e3),
        npu_share=result.report.npu_mac_share,
    )


def _reference(case: Case) -> list[np.ndarray]:
    """Each output of the float model, for all evaluation samples."""
    onnxruntime = import_module("onnxruntime")
    onnxruntime.set_default_logger_severity(3)  # errors only: old exports warn once per weight
    session = onnxruntime.InferenceSession(case.model)
    runs = [session.run(None, feed) for feed in load_feeds(case.evaluation)]
    return [np.stack(each) for each in zip(*runs, strict=True)]


def _peer_files(case: Case, given: Namespace, folder: Path) -> Iterator[tuple[Figures, Path]]:
    for name, path in (case.ready_files | given.ready_files).items():
        yield Figures(name), path
    recipes = peers.recipes(given.precision, given.weight_bits)
    for name, python in given.pythons.items():
        for recipe in recipes:
            figures = Figures(f"{name}, {recipe}" if len(recipes) > 1 else name)
            path = folder / f"{name} {recipe}.tflite"
            try:
                if recipe not in peers.PEERS[name].recipes:
                    raise BenchmarkError(f"it has no stock recipe for {recipe}")
                source = _source(peers.PEERS[name].reads, case, given, folder)
                files = source, str(case.calibration), str(path)
                job = peers.Job(name, recipe, *files, given.io_layout == "nhwc", given.tokens)
                figures.seconds = peers.run(job, python)
            except _FAILURES as error:
                figures.failure = f"It wrote no file: {error}"
            yield figures, path


def _source(form: str, case: Case, given: Namespace, folder: Path) -> str:
    if form == "onnx":
        return str(case.model)
    if form == "pytorch":
        if not case.is_public:
            raise BenchmarkError("it reads PyTorch modules, and this model is an ONNX file")
        return case.name
    path = folder / "float32.tflite"
    if not path.exists():
        options = {"target": "xnnpack", "precision": "float32", "io_layout": given.io_layout}
        _isolated(_convert, case, path, options)
    return str(path)


def vela_cycles(path: Path, accelerator: str) -> int | None:
    """Vela's estimate. It leaves out the CPU's work, so a file that does not fit whole has none."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--accelerator-config", accelerator, "--output-dir", folder]
        command = [sys.executable, "-m", "ethosu.vela", *flags, str(path.absolute())]
        if subprocess.run(command, capture_output=True).returncode:
            return None
        (compiled,) = Path(folder).glob("*.tflite")
        ops = Counter(op.name for op in read(compiled.read_bytes(), compiled.name).model.operators)
        if ops.pop("CUSTOM 'ethos-u'", 0) != 1 or set(ops) - _BOUNDARY_OPS:
            return None
        (summary,) = Path(folder).glob("*_summary_*.csv")
        *_, row = csv.DictReader(summary.read_text().splitlines())
        return int(float(row["cycles_total"]))
