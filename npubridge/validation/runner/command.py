"""The command line."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Callable, Sequence

from .errors import MISMATCH, PASSED, SETUP_FAILED, SetupError
from .model import read_model
from .suite import Suite, read_bundle, read_loose
from .text import format_json, format_report
from .verdict import Validation


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _steps(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def _option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def make_parser(prog: str | None = None, bundle: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        description="Check a .tflite model's outputs, delegation and latency on this device.",
        epilog=f"Exit status: {PASSED} passed, {SETUP_FAILED} cannot run, {MISMATCH} mismatch.",
    )
    add = parser.add_argument
    if bundle:
        parser.set_defaults(file=bundle, arrays=None)
    else:
        add("file", metavar="FILE", help="a bundle, or a .tflite model")
        add("arrays", metavar="NPZ", nargs="?", help="a model's inputs and outputs, by name")
    add(
        "--delegate",
        metavar="NAME|PATH",
        help="xnnpack, edgetpu, apu, verisilicon, hexagon-emulator or none; or an external "
        "delegate's library, or a stable delegate's settings as .json",
    )
    add(
        "--benchmark-model",
        metavar="PATH",
        help="the TFLite program that runs a stable delegate (default: found on PATH)",
    )
    add(
        "--delegate-option",
        metavar="KEY=VALUE",
        type=_option,
        action="append",
        default=[],
        help="passed to an external delegate; repeatable",
    )
    add("--compiled", metavar="TFLITE", help="run this vendor-compiled file of the model")
    add(
        "--tolerance",
        metavar="STEPS",
        type=_steps,
        help="pass if no output is further off (default: from the measured rounding noise)",
    )
    add(
        "--op-tolerance",
        metavar="STEPS",
        type=_steps,
        default=3.0,
        help="largest error of a single op (default: 3)",
    )
    add("--outputs-only", action="store_true", help="do not judge single ops, which can be slow")
    add("--runs", metavar="N", type=_count, default=20, help="timed runs (default: 20)")
    add("--threads", metavar="N", type=_count, default=1, help="CPU threads (default: 1)")
    add("--json", action="store_true", help="print JSON in place of text")
    add("--save-json", metavar="FILE", help="also write JSON here, safe from a delegate's logging")
    return parser


def read_suite(arguments: argparse.Namespace) -> Suite:
    if arguments.arrays is None:
        return read_bundle(arguments.file)
    return read_loose(read_model(arguments.file), arguments.arrays)


def validate(arguments: argparse.Namespace, load: Callable[[argparse.Namespace], Suite]) -> int:
    """Print the report, and return the exit status."""
    try:
        suite = load(arguments)
        if arguments.compiled:
            suite = replace(suite, compiled=read_model(arguments.compiled))
        report = Validation(suite, arguments).report()
    except (SetupError, OSError, MemoryError) as error:
        message = str(error) or "out of memory. Use fewer samples."
        print(f"cannot validate: {message}", file=sys.stderr)
        report = {"status": "setup_failed", "error": message}
    if arguments.json:
        print(format_json(report))
    elif "error" not in report:
        print(format_report(report))
    if arguments.save_json:
        try:
            Path(arguments.save_json).write_text(format_json(report) + "\n")
        except OSError as error:
            print(f"cannot save the report: {error}", file=sys.stderr)
            return SETUP_FAILED
    return {"passed": PASSED, "mismatch": MISMATCH}.get(report["status"], SETUP_FAILED)


def main(arguments: Sequence[str] | None = None) -> int:
    container = Path(__file__).parent  # A file, if this is the __main__.py of a bundle.
    parser = make_parser(bundle=str(container) if container.is_file() else None)
    return validate(parser.parse_intermixed_args(arguments), read_suite)
