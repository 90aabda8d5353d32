"""npubridge validate: the device runner, on the host."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from npubridge.cli.arguments import require_distinct
from npubridge.cli.bundle import add_sample_options, add_source_options, given_files, suites_from
from npubridge.errors import ConversionError

if TYPE_CHECKING:
    from npubridge.validation.runner.suite import Suite


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    # The runner defines the options, and importing it loads numpy, so they are added only on use.
    parser = commands.add_parser("validate", help="check a bundle or a model on this machine")
    parser.set_defaults(make_parser=_make_parser)


def _make_parser() -> argparse.ArgumentParser:
    from npubridge.validation.runner import command as runner

    parser = runner.make_parser("npubridge validate")
    add_sample_options(parser, required=False)
    add_source_options(parser)
    parser.set_defaults(run=partial(_run, parser))
    return parser


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    from npubridge.validation.runner import command as runner

    if arguments.save_json:
        given = [*given_files(arguments), arguments.arrays, arguments.delegate]
        require_distinct(given, [Path(arguments.save_json)])
    if arguments.samples is not None:
        if arguments.arrays is not None:
            parser.error("give either NPZ or --samples")
        return runner.validate(arguments, _make_suites)
    for option in ("count", "mean", "std", "bgr", "source", "constant"):
        if getattr(arguments, option) != parser.get_default(option):
            parser.error(f"--{option} needs --samples")
    return runner.validate(arguments, runner.read_suites)


def _make_suites(arguments: argparse.Namespace) -> list["Suite"]:
    from npubridge.validation.runner.errors import SetupError

    try:
        return suites_from(arguments)[2]
    except ConversionError as error:  # So that --json reports it.
        raise SetupError(str(error)) from error
