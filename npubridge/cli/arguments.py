"""The flags that commands share, and what they do."""

import argparse
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npubridge.cli.config import option
from npubridge.errors import ConversionError
from npubridge.files import require_writable

if TYPE_CHECKING:
    from npubridge.report import Report

_PASSED_ON = (
    *("precision", "mean", "std", "cpu", "keep_float", "min_subgraph_size", "strict"),
    *("weight_bits", "sram_budget", "split_outputs"),
)


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        "-t",
        default="apu",
        help="apu (default), edgetpu, ethos-u, xnnpack, a variant like ethos-u85, or a plug-in's",
    )
    add_plugin(parser)


def add_plugin(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        type=Path,
        metavar="FILE.py",
        help="a file that registers converters, fusions or targets",
    )


def add_report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report",
        action="append",
        default=[],
        type=report_path,
        metavar="FILE",
        help="also write the report, as .html or .json",
    )


def add_constants(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--constant",
        "--constants",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="fold an input away; the value is a number, a list such as 1,2,3, or a .npy file",
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="an ONNX, .pt2 or .tflite file, or a Paddle model's file or folder"
    )
    add_target(parser)
    add_report(parser)
    add = parser.add_argument
    add(
        "--precision",
        default="int8",
        help="int8 (default), uint8, int16, float16, float32, mixed or dynamic",
    )
    add(
        "--op-precision",
        action="append",
        default=[],
        metavar="PATTERN=PRECISION",
        help="the precision of the nodes, op types or PyTorch modules that match",
    )
    add("--weight-bits", type=int, default=8, metavar="BITS", help="8 (default) or 4")
    add("--sram-budget", metavar="BYTES", help="the SRAM that the model may use, such as 512K")
    _add_interface(parser)
    add(
        "--signature",
        action="append",
        default=[],
        metavar="NAME[.KEY=VALUE]",
        help="an entry point, and its own model, calibration, shape, constant, state, inputs or "
        "outputs, as in short.shape=ids=1,32",
    )
    add("--split-outputs", action="store_true", help="return unlike parts of an output separately")
    add("--io-layout", action="append", metavar="[NAME=]LAYOUT", help="source (default) or nhwc")
    add(
        "--io-dtype",
        action="append",
        metavar="[NAME=]TYPE",
        help="float32 (default), float16, int8, uint8 or int16; int32 for integers",
    )
    add("--mean", type=numbers, metavar="R,G,B", help="subtracted from pixels of 0 to 255")
    add("--std", type=numbers, metavar="R,G,B", help="what they are then divided by")
    add("--cpu", action="append", metavar="PATTERN", help="place the ops that match on the CPU")
    add(
        "--keep-float",
        action="append",
        metavar="PATTERN",
        help="compute the ops that match in float",
    )
    add(
        "--min-subgraph-size",
        type=int,
        default=1,
        metavar="OPS",
        help="leave smaller subgraphs on the CPU",
    )
    add("--strict", action="store_true", help="fail if any op leaves the accelerator")


def _add_interface(parser: argparse.ArgumentParser) -> None:
    """The flags that a signature may set for itself."""
    add = parser.add_argument
    add(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]1,3,224,224",
        help="fix the open axes of an input",
    )
    add_constants(parser)
    add(
        "--state",
        action="append",
        default=[],
        metavar="INPUT=OUTPUT",
        help="an input that takes this output of the step before",
    )
    add(
        "--input-tensor",
        "--inputs",
        action="append",
        dest="inputs",
        metavar="NAME",
        help="start the subgraph here",
    )
    add(
        "--output-tensor",
        "--outputs",
        action="append",
        dest="outputs",
        metavar="NAME",
        help="end the subgraph here",
    )


def numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.strip("[]() ").split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not numbers separated by commas") from None


def report_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".html", ".htm", ".json"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .html or .json")
    return Path(text)


def load_plugins(parsed: argparse.Namespace) -> None:
    from npubridge import plugins

    plugins.load_installed()
    for path in parsed.plugin:
        plugins.load_file(path)


def model_keywords(parsed: argparse.Namespace) -> dict[str, Any]:
    """The flags of `add_model` as arguments of `convert_subgraph`."""
    keywords = {key: getattr(parsed, key) for key in _PASSED_ON}
    keywords |= _interface(parsed)
    if signatures := _signatures(parsed):
        keywords["signatures"] = {
            name: _given(graph=own.model, calibration=own.calibration) | _interface(own)
            for name, own in signatures.items()
        }
    keywords["op_precision"] = _by_name("--op-precision", parsed.op_precision)
    for key in ("io_layout", "io_dtype"):
        if given := getattr(parsed, key):
            for_all = len(given) == 1 and "=" not in given[0]
            keywords[key] = given[0] if for_all else _by_name(f"--{key.replace('_', '-')}", given)
    return keywords


def _interface(parsed: argparse.Namespace) -> dict[str, Any]:
    return _given(
        shapes=_by_name("--shape", [s if "=" in s else f"={s}" for s in parsed.shape]),
        state=_by_name("--state", parsed.state),
        constants=constants_of(parsed),
        inputs=parsed.inputs,
        outputs=parsed.outputs,
    )


def _given(**keywords: Any) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if value}


def _signatures(parsed: argparse.Namespace) -> dict[str, argparse.Namespace]:
    """The --signature flags of each entry point, read as flags of its own."""
    parser = argparse.ArgumentParser("a signature", add_help=False)
    parser.add_argument("--model", "--graph")
    parser.add_argument("--calibration")
    _add_interface(parser)
    flags: dict[str, list[str]] = {}
    for entry in parsed.signature:
        left, equals, value = entry.partition("=")
        name, _, key = left.rpartition(".") if equals else (left, "", "")
        if not name:
            raise ConversionError(f"--signature {entry} needs the form NAME or NAME.KEY=VALUE.")
        own = flags.setdefault(name, [])
        if equals:
            own.append(f"{option(parser, key, f'signature {name!r}').option_strings[0]}={value}")
    return {name: parser.parse_args(own) for name, own in flags.items()}


def constants_of(parsed: argparse.Namespace) -> dict[str, Any]:
    """The values of --constant flags, by name."""
    given = _by_name("--constant", parsed.constant)
    return {name: _constant(name, text) for name, text in given.items()}


def _constant(name: str, text: str) -> Any:
    import numpy as np

    try:
        if text.lower().endswith(".npy"):
            return np.load(text, allow_pickle=False)
        values = json.loads(f"[{text.lower()}]")
    except (EOFError, OSError, ValueError) as error:
        raise ConversionError(
            f"--constant {name}={text} is no number, list of numbers or .npy file: {error}."
        ) from error
    return values[0] if len(values) == 1 else values


def _by_name(flag: str, entries: list[str]) -> dict[str, str]:
    if bare := [entry for entry in entries if "=" not in entry]:
        raise ConversionError(f"{flag} {bare[0]} needs a name, as in NAME={bare[0]}.")
    return {name: value for name, _, value in (entry.rpartition("=") for entry in entries)}


def given_files(parsed: argparse.Namespace) -> list[str | Path | None]:
    """The paths that the flags of `add_model` read."""
    files = [parsed.model, parsed.config, *parsed.plugin, *constant_files(parsed)]
    for own in _signatures(parsed).values():
        files += [own.model, own.calibration, *constant_files(own)]
    return files


def constant_files(parsed: argparse.Namespace) -> list[str]:
    """The values of --constant flags, any of which may be a path."""
    return [entry.rpartition("=")[2] for entry in parsed.constant]


def require_distinct(given: Iterable[str | Path | None], written: Iterable[Path]) -> None:
    """Refuse, before any work, paths that cannot be written or would replace an input."""
    read, written = [Path(path) for path in given if path], list(written)
    for path in written:
        require_writable(path)
    if any(path.exists() for path in written):
        read += [file for path in read for file in _files_behind(path)]
    seen = set(map(_identity, read))
    for path in written:
        if _identity(path) in seen:
            raise ConversionError(
                f"writing {path} would replace another file of this command. Pick a new name."
            )
        seen.add(_identity(path))


def _files_behind(path: Path) -> list[Path]:
    """A folder's images, or a model's weights. Whatever is unreadable is reported later."""
    from npubridge.frontend.readers import model_files
    from npubridge.samples.images import image_paths

    found: list[Path] = []
    with suppress(ConversionError, OSError):
        found += image_paths(path, visited=set()) if path.is_dir() else ()
        found += () if path.suffix.lower() in (".npy", ".npz") else model_files(path)
    return found


def _identity(path: Path) -> object:
    """The same for all names of a file, also where the file system ignores case."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def show(report: "Report", paths: Iterable[Path], *, every_op: bool) -> None:
    from npubridge.report.text import listing

    for path in paths:
        report.save(path)
    if every_op:
        print(listing(report))
    print(report)
