"""Finding a model's files, and telling what else a path might be."""

import os
from dataclasses import dataclass
from pathlib import Path

from npubridge.errors import ConversionError

_PROGRAM_SUFFIXES = (".json", ".pdmodel")  # in the order that Paddle prefers them
_PROGRAM_NAMES = ("__model__", "model")
_WEIGHTS_SUFFIX = ".pdiparams"
_WEIGHTS_NAMES = ("__params__", "params", "weights")
_CHECKPOINT = (
    "is a training checkpoint: it holds weights but no graph. Load it into its network and "
    "export an inference model with paddle.jit.save, or with the suite's export_model.py."
)
_OTHER_FORMATS = {
    ".pdparams": _CHECKPOINT,
    ".pdopt": _CHECKPOINT,
    ".pdema": _CHECKPOINT,
    ".pdstates": _CHECKPOINT,
    ".nb": "was compiled by Paddle-Lite's opt tool for one device. "
    "Give the inference model that it was made from.",
}


@dataclass(frozen=True)
class Files:
    program: Path
    weights: Path | None  # None where each variable has its own file, if there are any

    @property
    def is_pir(self) -> bool:
        return self.program.suffix.lower() == ".json"


def is_paddle_model(path: Path) -> bool:
    """Whether the path is a folder or looks like a file of Paddle's, convertible or not."""
    return (
        os.path.isdir(path)
        or path.suffix.lower() in (*_PROGRAM_SUFFIXES, _WEIGHTS_SUFFIX, *_OTHER_FORMATS)
        or path.name.endswith(f"{_WEIGHTS_SUFFIX}.info")
        or path.name in ("__model__", *_WEIGHTS_NAMES)
        # A ProgramDesc starts with a block; an ONNX file of this name, with its version.
        or (path.name == "model" and _head(path).startswith(b"\n"))
        or (not os.path.exists(path) and bool(_programs_with_prefix(path)))
    )


def find_files(path: Path) -> Files:
    if os.path.isdir(path):
        program = _program_in(path)
    elif not os.path.exists(path):
        if not (programs := _programs_with_prefix(path)):
            raise ConversionError(f"{path} does not exist. Check the path.")
        program = programs[0]
    elif path.suffix.lower() in _OTHER_FORMATS:
        raise ConversionError(f"{path} {_OTHER_FORMATS[path.suffix.lower()]}")
    elif path.name in _WEIGHTS_NAMES:
        return Files(_program_in(path.parent), path)
    elif (weights := path.with_name(path.name.removesuffix(".info"))).suffix == _WEIGHTS_SUFFIX:
        if not (programs := _programs_with_prefix(weights.with_suffix(""))):
            raise ConversionError(
                f"{path} holds no graph, and neither {weights.stem}.pdmodel nor "
                f"{weights.stem}.json is beside it. Put both of the model's files in one folder."
            )
        return Files(programs[0], weights)
    else:
        program = path
    candidates = program.with_suffix(_WEIGHTS_SUFFIX), *map(program.with_name, _WEIGHTS_NAMES)
    return Files(program, next(filter(os.path.isfile, candidates), None))


def variable_file(program: Path, name: str) -> Path:
    """The file of one variable. Names come from the model, so they are not trusted."""
    folder = Path(os.path.realpath(program.parent))
    if "\0" in name or not Path(os.path.realpath(folder / name)).is_relative_to(folder):
        raise ConversionError(
            f"variable {name!r} of {program} names a file outside the model's folder. "
            "Export the model again, with its weights in one file."
        )
    if not os.path.isfile(folder / name):
        raise missing_weights(program, f", and so is a file for its variable {name!r}")
    return folder / name


def missing_weights(program: Path, detail: str = "") -> ConversionError:
    if os.path.isfile(checkpoint := program.with_suffix(".pdparams")):
        return ConversionError(f"{checkpoint} {_CHECKPOINT}")
    return ConversionError(
        f"{program} has no weights: {program.with_suffix(_WEIGHTS_SUFFIX).name} is missing"
        f"{detail}. Put all of the model's files in one folder."
    )


def _head(path: Path) -> bytes:
    """The first bytes, or none: whoever then reads the file reports why it cannot be read."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with path.open("rb") as file:
        return file.read(256)


def _programs_with_prefix(prefix: Path) -> list[Path]:
    return list(filter(os.path.isfile, (Path(f"{prefix}{end}") for end in _PROGRAM_SUFFIXES)))


def _is_program(path: Path) -> bool:
    if path.suffix == ".json":  # folders also hold configurations and labels
        return os.path.isfile(path.with_suffix(_WEIGHTS_SUFFIX)) or b'"base_code"' in _head(path)
    return path.suffix == ".pdmodel" or path.name in _PROGRAM_NAMES


def _program_in(folder: Path) -> Path:
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise ConversionError(f"cannot list {folder}: {error.strerror}.") from error
    programs = [path for path in entries if os.path.isfile(path) and _is_program(path)]
    if len({path.stem for path in programs}) > 1:
        raise ConversionError(
            f"{folder} holds several models: {', '.join(path.name for path in programs)}. "
            "Give the path of one."
        )
    if programs:
        return programs[0]
    for path in entries:
        if path.suffix in _OTHER_FORMATS:
            raise ConversionError(f"{path} {_OTHER_FORMATS[path.suffix]}")
    raise ConversionError(
        f"{folder} holds no Paddle model: no NAME.pdmodel, NAME.json or __model__. "
        "Give the folder of an inference model, or the path of a model file."
    )
