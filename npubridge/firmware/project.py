"""The files of the firmware: templates, filled in from a model and its expected outputs."""

import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from string import Template

import numpy as np

from npubridge.errors import ConversionError
from npubridge.firmware.arena import aligned, estimate_arena
from npubridge.firmware.c_text import c_array, c_bytes, c_float, c_list, c_string
from npubridge.firmware.rehearsal import can_rehearse, rehearse
from npubridge.firmware.resolver import resolver_methods
from npubridge.validation.runner.model import Model, Port, match_ports
from npubridge.validation.runner.suite import Suite
from npubridge.validation.runner.tolerances import (
    AS_GOOD_AS_INFINITE,
    is_label,
    spread_of,
    step_size,
    tolerance_for,
)

_TEMPLATES = Path(__file__).with_name("templates")
_C_TYPES = {"float32": "float", "bool": "uint8_t"} | {
    dtype: f"{dtype}_t" for dtype in ("int8", "uint8", "int16", "int32", "int64")
}
# Records differ a little in size between releases of TFLite Micro.
_ARENA_MARGIN = 1.02


@dataclass(frozen=True)
class Firmware:
    files: dict[str, str]
    arena_size: int
    fast_memory_size: int
    was_run: bool  # in TFLite Micro, on this machine
    vector_bytes: int
    warnings: list[str]


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ConversionError(
            f"--name {name!r} starts every C name, so it must be a letter followed by letters, "
            "digits or underscores."
        )


def make_firmware(suite: Suite, name: str) -> Firmware:
    """The firmware that runs the suite's compiled file, or else its model."""
    model, tested = suite.model, suite.compiled or suite.model
    methods = resolver_methods(tested)
    _check_ports(model)
    # A compiler may reorder the ports, and the firmware counts them as the file that it runs does.
    input_places, output_places = match_ports(model, tested)
    inputs, outputs = np.argsort(input_places).tolist(), np.argsort(output_places).tolist()

    arena_size, was_run = estimate_arena(tested), can_rehearse(tested)
    if was_run:
        feeds = [suite.inputs[index][0] for index in inputs]
        arena_size = max(arena_size, rehearse(tested, feeds, 2 * arena_size + (1 << 20)))
    arena_size = aligned(arena_size * _ARENA_MARGIN)

    assert suite.expected
    vectors = {f"input_{i}": suite.inputs[i].tobytes() for i in inputs if i not in model.state}
    vectors |= {f"expected_{i}": suite.expected[i].tobytes() for i in outputs}
    ports = [
        _port_macros(f"{name.upper()}_INPUT_{place}", model.inputs[index], index in model.state)
        for place, index in enumerate(inputs)
    ] + [
        _port_macros(f"{name.upper()}_OUTPUT_{place}", model.outputs[index], False)
        for place, index in enumerate(outputs)
    ]
    warnings: list[str] = []
    fields = {
        "name": name,
        "NAME": name.upper(),
        "arena_size": arena_size,
        "arena_origin": "TFLite Micro ran the model on the desktop, and used no more than this."
        if was_run
        else "This is an estimate: the model has not run in TFLite Micro.",
        "fast_memory_size": (fast_memory_size := _fast_memory_size(tested)),
        "data_size": len(tested.content),
        "data": c_bytes(tested.content),
        "crc32": f"0x{zlib.crc32(tested.content):08x}",
        "input_count": len(inputs),
        "output_count": len(outputs),
        "ports": "\n\n".join(ports),
        "op_count": len(methods),
        "registrations": " &&\n".join(f"      resolver.{m}() == kTfLiteOk" for m in methods),
        "state_count": len(model.state),
        "state_arrays": "\n".join(_state_arrays(suite)),
        "states": _rows(
            [input_places[i], output_places[o], f"sizeof(saved_{i})", f"initial_{i}", f"saved_{i}"]
            for i, o in model.state.items()
        ),
        "sample_count": len(suite.inputs[0]),
        "vector_arrays": "\n\n".join(c_array(*vector) for vector in vectors.items()),
        "test_inputs": _rows(
            ["NULL" if i in model.state else f"input_{i}", model.inputs[i].tensor.nbytes]
            for i in inputs
        ),
        "test_outputs": _rows(_test_output(suite, i, name.upper(), warnings) for i in outputs),
        "infinite_bits": hex(np.float32(AS_GOOD_AS_INFINITE).view(np.uint32)),
    }
    files = {}
    for path in sorted(_TEMPLATES.iterdir()):
        file_name = f"{name}.h" if path.name == "api.h" else f"{name}_{path.name}"
        files[file_name] = Template(path.read_text(encoding="utf-8")).substitute(fields)
    return Firmware(
        files, arena_size, fast_memory_size, was_run, sum(map(len, vectors.values())), warnings
    )


def _fast_memory_size(model: Model) -> int:
    """The second memory region that Vela plans for a U65 or U85. It is not part of the arena."""
    # An Ethos-U op reads its commands, its weights, its scratch area, and then this one or the
    # scratch area again.
    areas = [
        [model.tensors[i] for i in op.inputs[2:4]]
        for op in model.operators
        if op.custom_name == "ethos-u"
    ]
    return max((each[-1].nbytes for each in areas if each[-1].name != each[0].name), default=0)


def _check_ports(model: Model) -> None:
    for port in model.inputs + model.outputs:
        if port.tensor.dtype not in _C_TYPES or not port.tensor.nbytes:
            raise ConversionError(
                f"{port.name!r} is {port.tensor.dtype}{list(port.tensor.shape)}, which the "
                "firmware cannot hold. Convert with `io_dtype` int8, int16 or float32."
            )


def _rows(rows: Iterator[list[object]]) -> str:
    return "\n".join(f"  {c_list(row)}," for row in rows)


def _port_macros(prefix: str, port: Port, is_state: bool) -> str:
    """Ports go by number, so that a name from the model is never more than a string."""
    tensor = port.tensor
    macros: dict[str, object] = {
        "NAME": c_string(port.name),
        "TYPE": _C_TYPES[tensor.dtype],
        "RANK": len(tensor.shape),
        "SHAPE": c_list(tensor.shape or [1]),
        "ELEMENTS": math.prod(tensor.shape),
        "BYTES": tensor.nbytes,
        "SCALE": c_float(tensor.scale),
        "ZERO_POINT": f"({tensor.zero_point})",
    }
    lines = [f"#define {prefix}_{key} {value}" for key, value in macros.items()]
    if is_state:
        lines.insert(0, "/* A state input, which is filled for you. */")
    elif port.mean:
        lines.insert(0, "/* This input takes raw pixels: the model normalises them itself. */")
    return "\n".join(lines)


def _state_arrays(suite: Suite) -> Iterator[str]:
    for index in suite.model.state:
        initial = suite.inputs[index][0].tobytes()
        yield c_array(f"initial_{index}", initial)
        yield f"static uint8_t saved_{index}[{len(initial)}];"


def _test_output(suite: Suite, index: int, prefix: str, warnings: list[str]) -> list[object]:
    """One output's row in the self-test's table, with the tolerances that a bundle applies."""
    assert suite.expected
    assert suite.rounding
    port, expected = suite.model.outputs[index], suite.expected[index]
    tensor, step = port.tensor, suite.model.step(port.tensor)
    spread = spread_of(tensor, step, expected)
    tolerance = tolerance_for(tensor, suite.rounding[index], spread)
    if tolerance.rms_steps >= spread:
        warnings.append(
            f"The check of {port.name!r} is weak: on these samples it varies by less than the "
            "tolerance. Give more varied samples, or raise --count."
        )
    comparison = {"f": "FLOAT", "u": "UNSIGNED"}.get(expected.dtype.kind, "SIGNED")
    return [
        c_string(port.name),
        f"expected_{index}",
        math.prod(tensor.shape),
        expected.itemsize,
        f"{prefix}_{'EXACT' if is_label(tensor) else comparison}",
        step_size(step, expected) if comparison == "FLOAT" else 1.0,
        float(tolerance.max_steps),
        float(tolerance.rms_steps),
    ]
