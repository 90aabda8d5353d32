"""`npubridge convert`: the command line of `convert_subgraph`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from importlib import import_module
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
    add(
        "--metric",
        metavar="MODULE_OR_FILE:FUNCTION",
        help="your own score of the file's outputs against the float ones; higher is better",
    )
    add("--min-metric", type=float, metavar="SCORE", help="fail if that score is lower")
    add(
        "--cache-dir",
        type=Path,
        metavar="FOLDER",
        help="keep the model's export and observations here, for the next conversion",
    )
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
    if parsed.signature and parsed.segments:
        raise ConversionError("segments have one entry point. Leave out --signature or --segments.")
    if (parsed.accelerator or parsed.compiler_arg) and not parsed.compile:
        raise ConversionError("--accelerator and --compiler-arg need --compile.")
    arguments.require_distinct(_given(parsed), [parsed.output, *parsed.report])
    arguments.load_plugins(parsed)
    keywords = arguments.model_keywords(parsed)
    for key in ("calibration", "labels", "bgr", "effort", "mixed_precision_db", "min_snr_db"):
        keywords[key] = getattr(parsed, key)
    keywords |= {"cache_dir": parsed.cache_dir, "min_metric": parsed.min_metric}
    keywords["metric"] = _function(parsed.metric) if parsed.metric else None
    with progress_bar() as progress:
        write = _write_segments if parsed.segments else _write_model
        summary, written = write(parsed, keywords | {"progress": progress})
    print(f"{summary}\nWrote {', '.join(map(str, written))}")
    return 0


def _given(parsed: argparse.Namespace) -> list[str | Path | None]:
    metric_file = parsed.metric and parsed.metric.rpartition(":")[0]
    return [*arguments.given_files(parsed), parsed.calibration, parsed.labels, metric_file]


def _function(reference: str) -> object:
    from npubridge.plugins import load_file

    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise ConversionError(
            f"--metric {reference} needs the form FILE.py:FUNCTION or MODULE:FUNCTION."
        )
    if source.endswith(".py"):
        names = load_file(Path(source))
    else:
        try:
            names = vars(import_module(source))
        except Exception as error:
            raise ConversionError(
                f"--metric cannot import {source}: {error!r}. Give a file as FILE.py:{name}."
            ) from error
    if not callable(names.get(name)):
        raise ConversionError(f"--metric: {source} has no function {name!r}.")
    return names[name]


def _write_model(parsed: argparse.Namespace, keywords: dict[str, Any]) -> tuple[str, list[Path]]:
    from npubridge import convert_subgraph, get_target
    from npubridge.files import write_atomically
    from npubridge.metadata.provenance import model_name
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
            replace(error.report, model=model_name(parsed.model)).save(path)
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
