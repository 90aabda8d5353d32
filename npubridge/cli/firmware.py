"""npubridge firmware: write the C and C++ files that run a model on a microcontroller."""

import argparse
import sys
from pathlib import Path

from npubridge.cli.arguments import require_distinct
from npubridge.cli.bundle import add_model_options, add_sample_options, given_files, suites_from
from npubridge.errors import ConversionError
from npubridge.files import write_atomically


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "firmware",
        help="write the files that run and test a model under TFLite Micro",
        description="Write a model as C arrays, with a header, an op resolver and a self-test, "
        "for a TFLite Micro project.",
    )
    add_model_options(parser)
    parser.add_argument(
        "-o", "--output", metavar="DIR", default="firmware", help="default: firmware"
    )
    parser.add_argument(
        "--name", default="model", help="starts every file name and C name (default: model)"
    )
    add_sample_options(parser, required=True, default_count=4)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from npubridge.firmware.project import check_name, make_firmware

    folder = Path(arguments.output)
    check_name(arguments.name)
    if folder.exists() and not folder.is_dir():
        raise ConversionError(f"cannot write into {folder}: it is not a folder.")
    model, _, (suite, *others) = suites_from(arguments)
    if others:
        raise ConversionError(
            f"{arguments.file} has the signatures {model.signatures}, and TFLite Micro runs one. "
            "Choose it with --signature, and give each its own --name to have several."
        )
    firmware = make_firmware(suite, arguments.name)
    folder.mkdir(parents=True, exist_ok=True)
    require_distinct(given_files(arguments), [folder / name for name in firmware.files])
    for name, text in firmware.files.items():
        write_atomically(folder / name, text.encode())

    for warning in firmware.warnings:
        print(f"npubridge: warning: {warning}", file=sys.stderr)
    origin = "checked in TFLite Micro" if firmware.was_run else "an estimate"
    print(f"Wrote {len(firmware.files)} files to {folder}.")
    print(f"RAM    arena {firmware.arena_size:,} bytes ({origin})")
    if firmware.fast_memory_size:
        print(f"       fast memory {firmware.fast_memory_size:,} bytes, to pass to ethosu_init")
    print(
        f"Flash  model {len((suite.compiled or suite.model).content):,} bytes, self-test "
        f"{firmware.vector_bytes:,} bytes for {len(suite.inputs[0])} sample(s)"
    )
    print(f"Call {arguments.name}_self_test(), or compile with -DSELF_TEST_MAIN.")
    return 0
