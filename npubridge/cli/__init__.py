"""The command line. Each command's module imports its heavy dependencies only when it runs."""

import argparse
import io
import os
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module

from npubridge import __version__
from npubridge.cli import config
from npubridge.errors import ConversionError

_COMMANDS = (
    "convert",
    "generate",
    "check",
    "inspect",
    "compare",
    "ops",
    "bundle",
    "validate",
    "firmware",
    "demo",
)
_RUN_NO_MODEL = ("check", "inspect", "compare", "ops")
_FAILED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="npubridge",
        description="Convert ONNX, PyTorch, Paddle and TFLite models into quantized NHWC .tflite "
        "files for NPUs.",
    )
    parser.add_argument("--version", action="version", version=f"npubridge {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        import_module(f"{__name__}.{name}").add_command(commands)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may hold what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        parsed = _parsed(parser, commands.choices, sys.argv[1:] if arguments is None else arguments)
        status = int(parsed.run(parsed))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As after `| head`. Python would flush again on exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except MemoryError:
        print("npubridge: out of memory. Use smaller shapes or fewer samples.", file=sys.stderr)
        return _FAILED
    except (ConversionError, OSError) as error:
        print(f"npubridge: {error}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        print("npubridge: interrupted", file=sys.stderr)
        return _INTERRUPTED


def _parsed(
    parser: argparse.ArgumentParser,
    commands: Mapping[str, argparse.ArgumentParser],
    arguments: Sequence[str],
) -> argparse.Namespace:
    name, *rest = arguments or [""]
    if name not in commands:
        return parser.parse_args(arguments)
    command = commands[name]
    if make_parser := command.get_default("make_parser"):  # where that needs heavy imports
        command = make_parser()
    # `check` tries out what `convert` would do, so one file serves both.
    ignored = config.keys_of(commands["convert"]) if name == "check" else ()
    parsed = config.parse(command, rest, commands, ignored)
    if name not in _RUN_NO_MODEL:
        from npubridge.cli.terminal import silence_litert

        silence_litert()
    return parsed
