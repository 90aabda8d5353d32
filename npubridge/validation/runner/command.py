"""The command line."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any, Callable, Sequence

from .errors import MISMATCH, PASSED, SETUP_FAILED, SetupError
from .model import read_model
from .suite import Suite, read_bundle, read_loose, with_compiled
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
    add("--signature", metavar="NAME", help="check only this entry point of the file")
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


def read_suites(arguments: argparse.Namespace) -> list[Suite]:
    key = arguments.signature
    if arguments.arrays is None:
        suites = read_bundle(arguments.file)
        keys = [suite.model.signature for suite in suites]
        if key is not None and key not in keys:
            raise SetupError(f"the bundle has no signature {key!r}. It has {keys}.")
        return [suite for suite in suites if key in (None, suite.model.signature)]
    model = read_model(arguments.file)
    if key is None and len(model.signatures) > 1:
        raise SetupError(
            f"{model.label} has the signatures {model.signatures}. Say with --signature which one "
            "the arrays are for."
        )
    return [read_loose(model if key is None else model.entry_point(key), arguments.arrays)]


def _report_on(suites: list[Suite], arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.compiled:
        compiled = read_model(arguments.compiled)
        suites = [with_compiled(suite, compiled) for suite in suites]
    parts = {suite.model.signature: Validation(suite, arguments).report() for suite in suites}
    if len(parts) == 1:
        return parts.popitem()[1]
    has_passed = all(part["status"] == "passed" for part in parts.values())
    return {"status": "passed" if has_passed else "mismatch", "signatures": parts}


def validate(
    arguments: argparse.Namespace, load: Callable[[argparse.Namespace], list[Suite]]
) -> int:
    """Print the report, and return the exit status."""
    try:
        report = _report_on(load(arguments), arguments)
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
    return validate(parser.parse_intermixed_args(arguments), read_suites)
