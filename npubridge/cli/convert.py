"""`npubridge convert`: the command line of `convert_subgraph`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from npubridge.cli import arguments
from npubridge.errors import ConversionError


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "convert a model to a .tflite file"
    parser = commands.add_parser("convert", help=summary, description=summary)
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--output", "-o", type=Path, required=True, metavar="OUT.tflite", help="the file to write")
    add(
        "--calibration", metavar="PATH", help='a .npy or .npz file, a folder of images, or "random"'
    )
    arguments.add_model(parser)
    add("--labels", metavar="FILE", help="class names, one on each line, for the file's metadata")
    add("--bgr", action="store_true", help="read images in blue, green, red order")
    add("--effort", default="balanced", help="fast, balanced (default) or best")
    add(
        "--mixed-precision-db",
        type=float,
        metavar="DB",
        help="raise layers until every output has this signal-to-noise ratio",
    )
    add("--min-snr-db", type=float, metavar="DB", help="fail if an output's ratio is lower")
    add = parser.add_argument_group("ONNX nodes that have no converter").add_argument
    add("--segments", action="store_true", help="leave them to ONNX Runtime; -o names a .zip")
    add("--host", action="append", metavar="NAME", help="also leave it this node or op type")
    add = parser.add_argument_group("vendor compiler").add_argument
    add(
        "--compile",
        action="store_true",
        help="also run the vendor compiler: Vela, edgetpu_compiler or LiteRT's MediaTek plugin",
    )
    add(
        "--accelerator",
        metavar="CONFIG",
        help="what to compile for, such as ethos-u65-256 or mt8188",
    )
    add(
        "--compiler-arg",
        action="append",
        default=[],
        metavar="ARG",
        help="passed on, as in --compiler-arg=--optimise=Size",
    )


def _run(parsed: argparse.Namespace) -> int:
    from npubridge.cli.terminal import progress_bar

    if parsed.host and not parsed.segments:
        raise ConversionError("--host needs --segments.")
    if (parsed.accelerator or parsed.compiler_arg) and not parsed.compile:
        raise ConversionError("--accelerator and --compiler-arg need --compile.")
    arguments.require_distinct(_given(parsed), [parsed.output, *parsed.report])
    arguments.load_plugins(parsed)
    keywords = arguments.model_keywords(parsed)
    for key in ("calibration", "labels", "bgr", "effort", "mixed_precision_db", "min_snr_db"):
        keywords[key] = getattr(parsed, key)
    with progress_bar() as progress:
        write = _write_segments if parsed.segments else _write_model
        summary, written = write(parsed, keywords | {"progress": progress})
    print(f"{summary}\nWrote {', '.join(map(str, written))}")
    return 0


def _given(parsed: argparse.Namespace) -> list[str | Path | None]:
    return [*arguments.given_files(parsed), parsed.calibration, parsed.labels]


def _write_model(parsed: argparse.Namespace, keywords: dict[str, Any]) -> tuple[str, list[Path]]:
    from npubridge import convert_subgraph, get_target
    from npubridge.files import write_atomically
    from npubridge.report.text import counted
    from npubridge.verify.compiler import Compiler

    compiler = None
    if parsed.compile:
        compiler = Compiler(get_target(parsed.target), parsed.accelerator, parsed.compiler_arg)
        arguments.require_distinct(
            _given(parsed), [compiler.output_for(parsed.output), *parsed.report]
        )
    try:
        result = convert_subgraph(parsed.model, parsed.target, **keywords)
    except ConversionError as error:
        for path in parsed.report if error.report else ():
            error.report.save(path)
        raise
    files, report = {parsed.output: result.tflite}, result.report
    if compiler:
        keywords["progress"]("Compiling")
        compiled = compiler.output_for(parsed.output)
        files[compiled], report = compiler.compile(result.tflite, report, compiled)
    if parsed.strict and (found := report.compiler) and found.cpu_ops:
        heading = f"strict mode: {found.compiler} leaves {counted(found.cpu_ops, 'op')} on the CPU:"
        raise ConversionError("\n  ".join([heading, *found.refusals]))
    # The model goes last, so that no other failure costs the older one.
    for path in parsed.report:
        report.save(path)
    for path, content in reversed(files.items()):
        write_atomically(path, content)
    return str(report), [*files, *parsed.report]


def _write_segments(parsed: argparse.Namespace, keywords: dict[str, Any]) -> tuple[str, list[Path]]:
    from npubridge.segments import convert_segments

    if parsed.report or parsed.compile or parsed.output.suffix.lower() == ".tflite":
        raise ConversionError(
            "--segments writes one zip archive that holds the files and their reports. "
            "Name it OUT.zip, and leave out --report and --compile."
        )
    segments = convert_segments(parsed.model, parsed.target, host=parsed.host, **keywords)
    segments.save(parsed.output)
    return str(segments), [parsed.output]
