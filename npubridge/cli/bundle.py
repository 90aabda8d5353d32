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
    from npubridge.validation.runner.model import Model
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
    parser.add_argument("--signature", metavar="NAME", help="use only this entry point of the file")


def add_sample_options(
    parser: argparse.ArgumentParser, *, required: bool, default_count: int = 8
) -> None:
    add = parser.add_argument_group("samples").add_argument
    add(
        "--samples",
        metavar="[SIGNATURE=]PATH",
        action="append",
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
    parser.set_defaults(default_count=default_count, source=None, constant=[], plugin=[])


def add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source", metavar="MODEL", help="the source model, to also report the error against it"
    )
    add_constants(parser)
    add_plugin(parser)


def given_files(arguments: argparse.Namespace) -> list[str | Path | None]:
    """The paths that the model, sample and source options read."""
    samples = [path for each in arguments.samples or () for path in (each, each.partition("=")[2])]
    named = (arguments.file, *filter(None, samples), arguments.compiled, arguments.source)
    return [*named, *arguments.plugin, *constant_files(arguments)]


def suites_from(arguments: argparse.Namespace) -> tuple["Model", "Model | None", list["Suite"]]:
    """The file, its compiled form, and a suite for each signature that is to be checked."""
    from npubridge.validation.bundle import make_suite
    from npubridge.validation.runner.errors import SetupError
    from npubridge.validation.runner.model import read_model

    if arguments.count is not None and arguments.count < 1:
        raise ConversionError("--count must be 1 or more.")
    if arguments.source:
        load_plugins(arguments)
    try:
        model = read_model(arguments.file)
        compiled = read_model(arguments.compiled) if arguments.compiled else None
        keys = model.signatures if arguments.signature is None else [arguments.signature]
        parts = {key: model.entry_point(key) for key in keys}
    except SetupError as error:
        raise ConversionError(str(error)) from error
    suites = []
    for key, samples in _samples_by_signature(arguments.samples, model.signatures, keys).items():
        where = f"signature {key!r}: " * (len(model.signatures) > 1)
        try:
            suite, warnings = make_suite(
                parts[key],
                samples,
                count=arguments.count,
                default_count=arguments.default_count,
                mean=arguments.mean,
                std=arguments.std,
                bgr=arguments.bgr,
                compiled=compiled,
                source_path=arguments.source,
                constants=constants_of(arguments),
            )
        except ConversionError as error:
            raise ConversionError(f"{where}{error}") from error
        suites.append(suite)
        for warning in warnings:
            print(f"npubridge: warning: {where}{warning}", file=sys.stderr)
    return model, compiled, suites


def _samples_by_signature(entries: list[str], known: list[str], keys: list[str]) -> dict[str, str]:
    """Each entry is NAME=PATH, or a path for all signatures that have none of their own."""
    own, shared = {}, None
    for entry in entries:
        key, equals, path = entry.partition("=")
        if equals and key in known:
            own[key] = path
        elif equals and len(known) > 1 and not Path(entry).exists():
            raise ConversionError(f"--samples names the signature {key!r}. The file has {known}.")
        else:
            shared = entry
    found = {key: given for key in keys if (given := own.get(key, shared)) is not None}
    if lacking := [key for key in keys if key not in found]:
        raise ConversionError(
            f"there are no samples for {lacking}. Give --samples {lacking[0]}=PATH, or choose one "
            "entry point with --signature."
        )
    return found


def _run(arguments: argparse.Namespace) -> int:
    from npubridge.validation.bundle import pack

    output = Path(arguments.output)
    require_distinct(given_files(arguments), [output])
    model, compiled, suites = suites_from(arguments)
    content = pack(model, compiled, suites)
    write_atomically(output, content)
    count = sum(len(suite.inputs[0]) for suite in suites)
    spread = f" for {len(suites)} signatures" * (len(suites) > 1)
    print(f"Wrote {output}: {count} sample(s){spread}, {len(content) / 1e6:.2f} MB.")
    print(f"On the device, run: python3 {shlex.quote(output.name)}")
    return 0
