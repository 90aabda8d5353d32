"""`npubridge check`: where each op would run, and why, without calibration."""

from __future__ import annotations

import argparse
from dataclasses import replace

from npubridge.cli import arguments


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "show where each op of a model would run, without calibration"
    parser = commands.add_parser("check", help=summary, description=summary)
    parser.set_defaults(run=_run)
    arguments.add_model(parser)
    parser.add_argument("--ops", action="store_true", help="list every op")


def _run(parsed: argparse.Namespace) -> int:
    from npubridge.api import make_jobs
    from npubridge.metadata.provenance import model_name
    from npubridge.pipeline.convert import predict

    arguments.require_distinct(arguments.given_files(parsed), parsed.report)
    arguments.load_plugins(parsed)
    report = predict(
        make_jobs(graph=parsed.model, target=parsed.target, **arguments.model_keywords(parsed))
    )
    report = replace(report, model=model_name(parsed.model))
    arguments.show(report, parsed.report, every_op=parsed.ops)
    return 0
