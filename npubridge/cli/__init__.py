"""The command line. Each command's module imports its heavy dependencies only when it runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from npubridge.errors import ConversionError

_COMMANDS = ("convert", "check", "inspect", "ops", "bundle", "validate", "firmware", "demo")
_FAILED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="npubridge",
        description="Convert ONNX, PyTorch, Paddle and TFLite models into quantized NHWC .tflite "
        "files for NPUs.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        import_module(f"{__name__}.{name}").add_command(commands)
    parsed = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may hold what the terminal cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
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
