"""What a report says of how a file fits its target, beyond the place of each op."""

from collections.abc import Iterator, Sequence

from npubridge.report.data import MemoryUse, OpEntry, TensorEntry
from npubridge.report.text import byte_size, place_of
from npubridge.targets import facts
from npubridge.targets.advice import port_transposes
from npubridge.targets.memory import constant_bytes, peak, size_in_bytes
from npubridge.targets.target import Target
from npubridge.tflite.model import FileModel
from npubridge.tflite.versions import oldest_runtime

_PEAK_TENSORS = 5
_REPLACE = "Replace that op in the model, or register a kernel of your own for it"
_LARGE_TRANSPOSE = 2**15  # elements


def placement_basis(target: Target) -> str | None:
    """Such as "ethos-u55-256 with Vela 5.2"."""
    return " with ".join(filter(None, (target.accelerator, target.rules_from))) or None


def min_runtime(file: FileModel) -> str:
    major, minor = oldest_runtime(file.operators)
    return f"{major}.{minor}"


def estimated_memory(
    file: FileModel, target: Target, ops: Sequence[OpEntry], budget: int | None = None
) -> MemoryUse | None:
    """For microcontrollers, and wherever there is a budget."""
    if not (target.cpu_runtime and target.cpu_runtime.on_microcontroller) and budget is None:
        return None
    names = {tensor: name for name, tensor in file.inputs.items()}
    names |= {t: place_of(e) for op, e in zip(file.operators, ops, strict=True) for t in op.outputs}
    found = peak(file)
    largest = tuple(
        TensorEntry(
            names.get(tensor, tensor.label), tensor.shape, tensor.dtype, size_in_bytes(tensor)
        )
        for tensor in found.tensors[:_PEAK_TENSORS]
    )
    return MemoryUse(found.bytes, constant_bytes(file), True, budget, peak_tensors=largest)


def budget_warnings(memory: MemoryUse | None) -> Iterator[str]:
    if not memory or not memory.sram_budget or memory.sram_bytes <= memory.sram_budget:
        return
    tensors = ", ".join(
        f"{each.name!r} ({each.dtype} {list(each.shape)}, {byte_size(each.bytes)})"
        for each in memory.peak_tensors
    )
    has_floats = any("float" in each.dtype for each in memory.peak_tensors)
    fix = (
        'Pass io_dtype="int8" if these are float inputs or outputs, or use' if has_floats else "Use"
    )
    yield (
        f"The model needs {'an estimated ' * memory.estimated}{byte_size(memory.sram_bytes)} of "
        f"SRAM, which is over the `sram_budget` of {byte_size(memory.sram_budget)}. At the peak "
        f"are {tensors}. {fix} a smaller input or narrower layers there."
    )


def missing_kernels(file: FileModel, target: Target, ops: Sequence[OpEntry]) -> Iterator[str]:
    """A warning for each kind of CPU op that the target's runtime cannot run."""
    if (runtime := target.cpu_runtime) is None:
        return
    places: dict[tuple[str, str], str] = {}
    for op, entry in zip(file.operators, ops, strict=True):
        if entry.device != "npu" and not runtime.has_kernel(op):
            types = " to ".join(dict.fromkeys((facts.data_type(op), op.output.dtype)))
            fix = "Choose another `io_dtype`" if entry.device == "boundary" else _REPLACE
            places.setdefault((op.name, types), f"{place_of(entry)!r} on the device. {fix}.")
    for (name, types), place in places.items():
        yield f"{runtime.name} has no working {name} of {types}, so the file fails at {place}"


def transpose_notes(file: FileModel, ops: Sequence[OpEntry]) -> Iterator[str]:
    """What the large transposes at NCHW inputs and outputs cost."""
    entries = dict(zip(file.operators, ops, strict=True))
    written = sum(op.output.size for op in file.operators if op.name != "RESHAPE")
    for op, name in port_transposes(file).items():
        if op.output.size >= _LARGE_TRANSPOSE:
            where = "" if entries[op].device == "npu" else " on the CPU"
            yield (
                f"{name!r} is NCHW, so each run transposes its {op.output.size:,} elements{where}, "
                f"which is {op.output.size / written:.1%} of all that the file writes. Pass "
                'io_layout="nhwc" to do without.'
            )
