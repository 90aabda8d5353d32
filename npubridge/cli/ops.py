"""`npubridge ops`: what the registry holds."""

from __future__ import annotations

import argparse

from npubridge.cli import arguments


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "list the op types that have a converter"
    parser = commands.add_parser("ops", help=summary, description=summary)
    parser.set_defaults(run=_run)
    parser.add_argument(
        "--framework", choices=("onnx", "paddle", "tflite"), help="list only its ops"
    )
    arguments.add_plugin(parser)


def _run(parsed: argparse.Namespace) -> int:
    import npubridge.converters  # noqa: F401  (registers the built-in converters)
    from npubridge.frontend.registry import converters

    arguments.load_plugins(parsed)
    for each in converters():
        if parsed.framework is None or each.framework in (None, parsed.framework):
            name = f"{each.domain}.{each.op_type}" if each.domain else each.op_type
            only = f" (on {each.target})" if each.target else ""
            print(f"{each.framework or 'any':7} {name:44} {each.origin}{only}")
    return 0
