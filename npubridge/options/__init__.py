"""The arguments of a conversion, checked and in one form."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from npubridge.errors import ConversionError
from npubridge.frontend.readers.torch_module import Hints
from npubridge.frontend.translate import ONLY_INPUT, Cut
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor
from npubridge.layout.boundary import Port, channel_axis
from npubridge.samples.batches import detached
from npubridge.samples.feeds import Samples
from npubridge.targets.target import PRECISIONS, PRESETS, Target

EFFORTS = ("fast", "balanced", "best")
# From the outputs of the file and of the float model for one sample, by name: higher is better.
Metric = Callable[[dict[str, Array], dict[str, Array]], float]
_LAYOUTS = ("source", "nhwc")
_DTYPES = ("float32", "float16", "int8", "uint8", "int16", "int32")


@dataclass(frozen=True)
class Options:
    target: Target
    cut: Cut = field(default_factory=Cut)
    precision: str = "int8"
    io_layout: str | Mapping[str, str] = "source"
    io_dtype: str | Mapping[str, str] = "float32"
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    effort: str = "balanced"
    cpu: tuple[str, ...] = ()
    keep_float: tuple[str, ...] = ()
    min_subgraph_size: int = 1
    strict: bool = False
    mixed_precision_db: float | None = None
    min_snr_db: float | None = None
    progress: Callable[[str], None] = lambda _: None
    op_precision: Mapping[str, str] = field(default_factory=dict)
    weight_bits: int = 8
    labels: tuple[str, ...] = ()
    sram_budget: int | None = None  # bytes
    state: Mapping[str, str] = field(default_factory=dict)
    split_outputs: bool = False
    metric: Metric | None = None
    min_metric: float | None = None
    cache_dir: str | os.PathLike[str] | None = None
    # The start of the calibration samples, which can be read again and again.
    first_samples: Samples | None = None

    def __post_init__(self) -> None:
        _require_among("precision", self.precision, (*PRECISIONS, *PRESETS))
        _require_among("effort", self.effort, EFFORTS)
        for argument, choices in (("io_layout", _LAYOUTS), ("io_dtype", _DTYPES)):
            given = getattr(self, argument)
            for value in given.values() if isinstance(given, Mapping) else [given]:
                _require_among(argument, value, choices)
        for pattern, precision in self.op_precision.items():
            _require_among(f"op_precision[{pattern!r}]", precision, PRECISIONS)
        if not isinstance(self.weight_bits, Integral) or self.weight_bits not in (8, 4):
            raise ConversionError(f"`weight_bits` cannot be {self.weight_bits!r}. Choose 8 or 4.")
        if self.precision == "dynamic" and not self.target.weight_formats.dynamic:
            raise ConversionError(
                f"{self.target.name} needs every scale in advance, so it does not run dynamic "
                'quantization. Use precision="mixed", or target="xnnpack" for the CPU.'
            )
        if self.precision not in (*self.target.precisions, *PRESETS):
            raise ConversionError(
                f"{self.target.name} does not run {self.precision}. "
                f"Choose a precision from {[*self.target.precisions, 'mixed']}."
            )
        if self.std is not None and not all(self.std):
            raise ConversionError("`std` holds a zero. Give the divisor of each channel.")
        for argument in ("min_subgraph_size", "mixed_precision_db", "min_snr_db", "min_metric"):
            value = getattr(self, argument)
            is_unset = value is None and argument != "min_subgraph_size"
            if not is_unset and not (isinstance(value, Real) and math.isfinite(value)):
                raise ConversionError(f"`{argument}` must be one finite number, not {value!r}.")
        fed_by = list(self.state.values())
        if not all(isinstance(name, str) and fed_by.count(name) == 1 for name in fed_by):
            raise ConversionError(
                f"`state` must give each input the name of an output of its own, not {self.state}."
            )
        if both := [name for name in self.state if name in self.cut.constants]:
            raise ConversionError(f"both `state` and `constants` name {both}. Choose one.")
        if self.metric is not None and not callable(self.metric):
            raise ConversionError(
                "`metric` must be a function of the file's outputs and the float model's, as in "
                'lambda got, wanted: -abs(got["y"] - wanted["y"]).mean().'
            )
        if self.min_metric is not None and self.metric is None:
            raise ConversionError("`min_metric` needs `metric`. For dB, use `min_snr_db`.")
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise ConversionError(f"`cache_dir` must be a folder's path, not {self.cache_dir!r}.")
        if not callable(self.progress):
            raise ConversionError("`progress` must be a function that takes a line, such as print.")

    @property
    def hints(self) -> Hints:
        return Hints(self.cut, self.first_samples, self.state)

    def check_port_names(self, inputs: list[str], outputs: list[str]) -> None:
        known = [*inputs, *outputs]
        for argument in ("io_layout", "io_dtype"):
            given = getattr(self, argument)
            if isinstance(given, Mapping) and (unknown := [n for n in given if n not in known]):
                raise ConversionError(f"`{argument}` names {unknown}, but there are only {known}.")
        for name, fed_by in self.state.items():
            if name not in inputs or fed_by not in outputs:
                raise ConversionError(
                    f"`state` ties {name!r} to {fed_by!r}, but the inputs are {inputs} and the "
                    f"outputs are {outputs}. Give it as {{input: output}}."
                )

    def ports(self, program: Program) -> tuple[dict[str, Port], dict[str, Port]]:
        """How the file holds the program's inputs, and its outputs."""
        self.check_port_names([*program.inputs], [*program.outputs])
        return (
            {name: self._port(name, tensor, True) for name, tensor in program.inputs.items()},
            {name: self._port(name, tensor, False) for name, tensor in program.outputs.items()},
        )

    def _port(self, name: str, tensor: Tensor, is_input: bool) -> Port:
        layout, dtype = self.io_layout, self.io_dtype
        if not isinstance(layout, str):
            layout = layout.get(name, "source")
            if layout == "nhwc" and tensor.rank != 4:
                raise ConversionError(
                    f"{name!r} has shape {list(tensor.shape)}, and only 4-D tensors can be NHWC. "
                    "Leave it out of `io_layout`."
                )
        dtype = dtype if isinstance(dtype, str) else dtype.get(name, "float32")
        dtype = dtype if tensor.dtype == "float32" and dtype != "int32" else tensor.dtype
        nhwc = layout == "nhwc" and tensor.rank == 4
        accepts_pixels = (
            is_input and (tensor.dtype, dtype) == ("float32", "uint8") and tensor.rank in (3, 4)
        )
        if not accepts_pixels or (self.mean is None and self.std is None):
            return Port(name, tensor.shape, tensor.dtype, dtype, nhwc)
        mean, std = self.mean or (0.0,), self.std or (1.0,)
        count = max(len(mean), len(std))
        if {len(mean), len(std)} - {1, count}:
            raise ConversionError("`mean` and `std` differ in length. Give one value a channel.")
        channel_axis(tensor.shape, count)
        mean, std = mean * (count // len(mean)), std * (count // len(std))
        return Port(name, tensor.shape, tensor.dtype, dtype, nhwc, mean, std)


def _require_among(argument: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ConversionError(f"`{argument}` cannot be {value!r}. Choose from {list(choices)}.")


def numbers(argument: str, given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    try:
        array = np.asarray(given)
    except ValueError:  # ragged
        array = np.empty(0)
    if array.dtype.kind not in "iuf" or not array.size or not np.isfinite(array).all():
        raise ConversionError(f"`{argument}` must hold finite numbers, not {given!r}.")
    return tuple(array.astype(float).ravel().tolist())


def names(argument: str, given: str | Iterable[str] | None) -> tuple[str, ...]:
    listed = (
        tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    )
    if given is not None and not all(isinstance(name, str) for name in listed):
        raise ConversionError(f"`{argument}` must list names, not {given!r}.")
    return () if given is None else tuple(map(str, listed))


def lowercase(given: Any) -> Any:
    """A choice such as NHWC or INT8, or a dict of them, in the spelling that Options checks."""
    if isinstance(given, Mapping):
        return {name: lowercase(value) for name, value in given.items()}
    return given.lower() if isinstance(given, str) else given


def by_name(argument: str, given: Any, example: str) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ConversionError(f"`{argument}` must be a dict such as {example}, not {given!r}.")
    return dict(given)


def constant_values(given: Any) -> dict[str, Array]:
    found = {}
    for name, value in by_name("constants", given, '{"rate": 16000}').items():
        try:
            found[name] = np.array(detached(value))
        except ValueError:  # ragged
            found[name] = np.array(None)
        if found[name].dtype.kind not in "biuf" or np.isnan(found[name]).any():
            raise ConversionError(f"`constants` must give {name!r} numbers, not {value!r}.")
    return found


def byte_count(argument: str, given: Any) -> int | None:
    """A number of bytes, or text such as 512K or 2MiB. As for memory chips, K is 1024."""
    if given is None:
        return None
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMG])I?)?B?", str(given).strip().upper())
    count = int(float(found[1]) * 1024 ** " KMG".index(found[2] or " ")) if found else 0
    if not count:
        raise ConversionError(
            f'`{argument}` cannot be {given!r}. Give a number of bytes, or text such as "512K" '
            'or "2MiB".'
        )
    return count


def class_names(given: Iterable[str] | str | os.PathLike[str] | None) -> tuple[str, ...]:
    """The names as listed, or those of a text file with one on each line."""
    if isinstance(given, str | os.PathLike):
        try:
            text = Path(given).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise ConversionError(
                f"cannot read the labels in {given}: {error}. Give a list of names, or a UTF-8 "
                "text file with one name on each line."
            ) from error
        # A line of nothing but spaces is the class of the space, as in an alphabet.
        given = [line.strip() or line for line in text.rstrip("\n").split("\n")]
    if isinstance(given, Mapping | set | frozenset):
        raise ConversionError("`labels` must list the names in the order of the classes.")
    listed = names("labels", given)
    if given is not None and not any(listed):
        raise ConversionError("`labels` holds no names. Give one for each class.")
    for number, name in enumerate(listed, 1):
        if not name or re.search(r"[\0\r\n\ud800-\udfff]", name):
            raise ConversionError(
                f"label {number} is {name!r}. Give each class one line of UTF-8 text, with no "
                "blank lines between them."
            )
    return listed


def shapes_by_name(given: Any) -> dict[str, Sequence[int]]:
    """Shapes may be written as 1x3x224x224 or 1,3,224,224, and a single one needs no name."""
    found: dict[str, Sequence[int]] = {}
    try:
        for name, shape in (
            given if isinstance(given, Mapping) else {ONLY_INPUT: given} if given else {}
        ).items():
            if isinstance(shape, str):
                shape = [int(n) for n in shape.lower().strip("[]() ").replace("x", ",").split(",")]
            found[name] = tuple(shape)
    except (AttributeError, TypeError, ValueError) as error:
        raise ConversionError(
            f"`shapes` cannot be {given!r}. Give one for each input, as in x=1,3,224,224."
        ) from error
    return found
