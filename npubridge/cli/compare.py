"""`npubridge compare`: what changed between two saved reports."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

from npubridge.errors import ConversionError

if TYPE_CHECKING:
    from npubridge.report import Report

_REGRESSED = 1


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "show what changed between two reports, in accuracy, size, placement and cost"
    parser = commands.add_parser("compare", help=summary, description=summary)
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("before", type=Path, metavar="A.json", help="the report to compare with")
    add("after", type=Path, metavar="B.json", help="the new report")
    add(
        "--fail-on-regression",
        action="store_true",
        help=f"exit with status {_REGRESSED} if a figure got worse by more than its tolerance",
    )
    add(
        "--tolerance-db",
        type=_amount,
        default=0.5,
        metavar="DB",
        help="what an output's signal-to-noise ratio may lose (default: 0.5)",
    )
    add(
        "--tolerance-percent",
        type=_amount,
        default=1.0,
        metavar="PERCENT",
        help="how much worse a size, a cost or a score may get (default: 1)",
    )


def _amount(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")


def _run(parsed: argparse.Namespace) -> int:
    from npubridge.report.comparison import Tolerance, compare

    tolerance = Tolerance(parsed.tolerance_db, parsed.tolerance_percent / 100)
    reports = _report(parsed.before), _report(parsed.after)
    try:
        comparison = compare(*reports, tolerance)
    except (TypeError, ValueError, AttributeError) as error:
        raise ConversionError(f"one of the reports holds a wrong value: {error}.") from error
    print(comparison)
    return _REGRESSED if parsed.fail_on_regression and comparison.regressions else 0


def _report(path: Path) -> Report:
    from npubridge.report import Report

    try:
        return Report.from_json(path.read_bytes())
    except ConversionError as error:
        raise ConversionError(f"{path}: {error} Save one with --report FILE.json.") from error
