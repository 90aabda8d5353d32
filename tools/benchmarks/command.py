"""Convert models with npubridge and its peers, and print the measurements as Markdown tables.

    python tools/benchmark.py timm/resnet18.a1_in1k --samples photos/
    python tools/benchmark.py model.onnx --samples samples.npz --peer other=other.tflite

docs/benchmarks.md explains the method and the columns.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from google.protobuf.message import DecodeError

from npubridge import ConversionError
from npubridge.api import make_options

from . import BenchmarkError, peers
from .cases import prepare
from .measure import measure
from .tables import report


def _existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def numbers(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]


def shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, extents = text.rsplit("=", 1)
    return name, tuple(map(count, extents.split(",")))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="+", help="names on Hugging Face, ONNX files, or folders with model.onnx")

    add = parser.add_argument_group("samples").add_argument
    add(
        "--samples",
        action="append",
        type=_existing,
        help="a folder of photos or of WAV files, a text file with a sentence on each line, or a "
        ".npy or .npz file, to split into calibration and evaluation; give one for each kind",
    )
    add("--calibration", type=_existing, help="default: calib.npy or .npz beside the model")
    add("--evaluation", type=_existing, help="default: eval.npy or .npz beside the model")
    add("--calibration-count", type=count, default=100, help="at most this many (default: 100)")
    add("--evaluation-count", type=count, default=500, help="at most this many (default: 500)")
    add("--tokens", type=count, default=64, help="the length of a sentence (default: 64)")
    add("--shape", action="append", type=shape, default=[], metavar="INPUT=1,3,224,224")
    add("--mean", type=numbers, help="of pixels in 0..255, for an ONNX file with photos")
    add("--std", type=numbers, help="likewise")
    add("--bgr", action="store_true", help="likewise")

    add = parser.add_argument_group("conversion").add_argument
    add("--target", default="xnnpack")
    add("--precision", default="int8", choices=["int8", "int16", "mixed", "dynamic"])
    add("--weight-bits", type=int, default=8, choices=[8, 4])
    add("--effort", default="balanced")
    add("--io-layout", default="nhwc", choices=["nhwc", "source"])
    add("--io-dtype", help="default: int8 for that precision, and float32 for the others")

    add = parser.add_argument_group("measurement").add_argument
    add(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help=f"a ready .tflite file, or the Python that has one of {', '.join(peers.PEERS)}; "
        "those that are installed in this Python run without being named",
    )
    add("--accelerator", help="for Vela, such as ethos-u85-256 (default: the target's own)")
    add("--seconds", type=float, default=2.0, help="for timing each file (default: 2)")
    return parser


def _complete(given: argparse.Namespace) -> None:
    """Fill in the defaults that depend on other flags, and refuse what would fail later."""
    if given.samples and (given.calibration or given.evaluation):
        raise BenchmarkError("give either --samples, or --calibration and --evaluation")
    if not find_spec("onnxruntime"):
        raise BenchmarkError("the float reference needs: pip install onnxruntime")
    given.io_dtype = given.io_dtype or ("int8" if given.precision == "int8" else "float32")
    settings = {key: getattr(given, key) for key in ("precision", "weight_bits", "effort")}
    target = make_options(given.target, **settings).target
    given.target = target.name
    if target.compiler == "vela":
        given.accelerator = given.accelerator or target.accelerator
        flags = ["--accelerator-config", given.accelerator, "--version"]
        check = subprocess.run([sys.executable, "-m", "ethosu.vela", *flags], capture_output=True)
        if check.returncode:
            raise BenchmarkError(
                f"Vela cannot compile for {given.accelerator}. Check --accelerator, or run: "
                "pip install ethos-u-vela"
            )
    elif given.accelerator:
        raise BenchmarkError("--accelerator needs an Ethos-U target")

    given.pythons, given.ready_files = peers.installed(), {}
    for text in given.peer:
        name, _, location = text.partition("=")
        if Path(text).is_file():
            name, location = Path(text).stem, text
        path = Path(location).expanduser().absolute()  # Resolving would leave a Python's venv.
        if path.is_file() and path.suffix == ".tflite" and name not in given.ready_files:
            given.ready_files[name] = path
            given.pythons.pop(name, None)
        elif path.is_file() and name in peers.PEERS and path.suffix != ".tflite":
            given.pythons[name] = path
        else:
            raise BenchmarkError(
                f"--peer {text} must be NAME=FILE.tflite with a name of its own, or NAME=PYTHON "
                f"for one of {', '.join(peers.PEERS)}, and the path must exist"
            )
    if given.ready_files and len(given.models) > 1:
        raise BenchmarkError("with several models, put each ready file in its model's folder")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    try:
        _complete(given)
    except (BenchmarkError, ConversionError) as error:
        parser.error(str(error))
    comparisons = []
    for name in given.models:
        print(f"Measuring {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            try:
                case = prepare(name, given, Path(folder))
                comparisons.append(measure(case, given, Path(folder)))
            except (BenchmarkError, ConversionError, DecodeError, OSError, RuntimeError) as error:
                print(f"{name}: {error}", file=sys.stderr)
    if comparisons:
        print(report(comparisons))
    return int(len(comparisons) < len(given.models))
