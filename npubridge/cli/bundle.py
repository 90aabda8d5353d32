"""npubridge bundle: write one file that checks a model on a device."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from npubridge.cli.arguments import (
    add_constants,
    add_plugin,
    constant_files,
    constants_of,
    load_plugins,
    numbers,
    require_distinct,
)
from npubridge.errors import ConversionError
from npubridge.files import write_atomically

if TYPE_CHECKING:
    from npubridge.validation.runner.suite import Suite


def add_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "bundle",
        help="write one file that checks a model on a device",
        description="Pack a model, samples, expected outputs and the runner into one file. "
        "Copy it to the device and run it with python3.",
    )
    add_model_options(parser)
    parser.add_argument("-o", "--output", default="check.pyz", help="default: check.pyz")
    add_sample_options(parser, required=True)
    add_source_options(parser)
    parser.set_defaults(run=_run)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="MODEL.tflite", help="the model, before vendor compilation")
    parser.add_argument(
        "--compiled", metavar="TFLITE", help="the model's vendor-compiled file, run in its place"
    )


def add_sample_options(
    parser: argparse.ArgumentParser, *, required: bool, default_count: int = 8
) -> None:
    add = parser.add_argument_group("samples").add_argument
    add(
        "--samples",
        metavar="PATH",
        required=required,
        help='the source model\'s inputs: .npy, .npz, a folder of images, or "random"',
    )
    add(
        "--count",
        metavar="N",
        type=int,
        help=f"use the first N samples (default: {default_count}; all for a streaming model)",
    )
    add("--mean", metavar="R,G,B", type=numbers, help="subtracted from the pixels of images")
    add("--std", metavar="R,G,B", type=numbers, help="divides the pixels of images")
    add("--bgr", action="store_true", help="feed images as blue, green, red")
    parser.set_defaults(default_count=default_count, source=None, constant=[])


def add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source", metavar="MODEL", help="the source model, to also report the error against it"
    )
    add_constants(parser)
    add_plugin(parser)


def given_files(arguments: argparse.Namespace) -> list[str | Path | None]:
    """The paths that the model, sample and source options read."""
    named = (arguments.file, arguments.samples, arguments.compiled, arguments.source)
    return [*named, *arguments.plugin, *constant_files(arguments)]


def suite_from(arguments: argparse.Namespace) -> "Suite":
    from npubridge.validation.bundle import make_suite

    if arguments.count is not None and arguments.count < 1:
        raise ConversionError("--count must be 1 or more.")
    if arguments.source:
        load_plugins(arguments)
    suite, warnings = make_suite(
        arguments.file,
        arguments.samples,
        count=arguments.count,
        default_count=arguments.default_count,
        mean=arguments.mean,
        std=arguments.std,
        bgr=arguments.bgr,
        compiled_path=arguments.compiled,
        source_path=arguments.source,
        constants=constants_of(arguments),
    )
    for warning in warnings:
        print(f"npubridge: warning: {warning}", file=sys.stderr)
    return suite


def _run(arguments: argparse.Namespace) -> int:
    from npubridge.validation.bundle import pack

    output = Path(arguments.output)
    require_distinct(given_files(arguments), [output])
    suite = suite_from(arguments)
    content = pack(suite)
    write_atomically(output, content)
    print(f"Wrote {output}: {len(suite.inputs[0])} sample(s), {len(content) / 1e6:.2f} MB.")
    print(f"On the device, run: python3 {shlex.quote(output.name)}")
    return 0
