"""`npubridge inspect`: the structure and placement of any converter's .tflite file."""

from __future__ import annotations

import argparse
from pathlib import Path

from npubridge.cli import arguments


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "show where each op of any .tflite file would run"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    parser.set_defaults(run=_run)
    parser.add_argument("file", metavar="FILE.tflite", help="a file from any converter")
    arguments.add_target(parser)
    arguments.add_report(parser)
    parser.add_argument("--ops", action="store_true", help="list every op")


def _run(parsed: argparse.Namespace) -> int:
    from npubridge.report.inspection import inspect
    from npubridge.report.text import origin
    from npubridge.targets import get_target

    arguments.require_distinct([parsed.file], parsed.report)
    arguments.load_plugins(parsed)
    report = inspect(Path(parsed.file).read_bytes(), parsed.file, get_target(parsed.target))
    arguments.show(report, parsed.report, every_op=parsed.ops)
    if report.provenance:
        print(origin(report.provenance))
    return 0
