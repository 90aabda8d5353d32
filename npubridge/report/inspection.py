"""The report on a finished .tflite file, whoever wrote it."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from npubridge.errors import ConversionError
from npubridge.ir.shuffle import TO_NCHW, permuted
from npubridge.ir.tensor import Tensor
from npubridge.layout.boundary import Port
from npubridge.report import fit
from npubridge.report.data import PortEntry, Provenance
from npubridge.report.entries import op_entries, port_entry
from npubridge.report.joining import joined
from npubridge.report.report import Report
from npubridge.targets import Target
from npubridge.targets.partition import partition
from npubridge.targets.target import PRECISIONS, PRESETS
from npubridge.tflite.model import FileModel
from npubridge.tflite.reader import damaged, own_facts, read, require_uncompiled

# What a constraint raises on an op that lacks an operand, an axis or its options.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


def inspect(content: bytes, label: str, target: Target) -> Report:
    """Where the target would run each op of the file. Nothing is executed."""
    file = read(content, label)
    parts = {key: _entry_point(model, label, target) for key, model in file.signatures.items()}
    report = joined(parts, file_bytes=len(content), model=PurePath(label).name)
    nested = (
        f"Only graphs that are entry points are judged. The file has {file.other_subgraphs} more."
    )
    return replace(report, warnings=(*report.warnings, *[nested] * bool(file.other_subgraphs)))


def _entry_point(model: FileModel, label: str, target: Target) -> Report:
    require_uncompiled(model, label)
    facts = own_facts(model, label)
    try:
        _restore_sources(model, facts.get("sources", ()))
        inputs = _ports(model.inputs, facts.get("inputs", ()))
        outputs = _ports(model.outputs, facts.get("outputs", ()))
        provenance = _provenance(facts["provenance"]) if "provenance" in facts else None
    except (*_MALFORMED, RecursionError) as error:
        raise damaged(label, f"its npubridge metadata is unreadable ({error!r})") from error
    for index, op in enumerate(model.operators):
        try:
            _ = target.verdict(op), target.can_run(op), op.macs
        except (*_MALFORMED, ConversionError) as error:
            cause = f"op {index}, {op.name}, lacks an operand, an axis or an option ({error!r})"
            raise damaged(label, cause) from error
    precision = facts.get("precision")
    ops = op_entries(model, partition(model, target))
    return Report(
        target.name,
        precision if precision in (*PRECISIONS, *PRESETS) else _precision(model),
        None,
        inputs,
        outputs,
        ops,
        warnings=(*_warnings(model, target), *fit.missing_kernels(model, target, ops)),
        min_runtime=fit.min_runtime(model),
        placement_for=fit.placement_basis(target),
        memory=fit.estimated_memory(model, target, ops),
        provenance=provenance,
    )


def _restore_sources(model: FileModel, stored: Any) -> None:
    # Another tool may have changed the ops and kept the metadata.
    if len(stored) == len(model.operators):
        for op, sources in zip(model.operators, stored, strict=True):
            op.sources = tuple(map(str, sources))


def _provenance(stored: Any) -> Provenance:
    arguments = json.loads(json.dumps(dict(stored["arguments"]), allow_nan=False))
    return Provenance(str(stored["version"]), arguments, str(stored["source_hash"]))


def _ports(tensors: Mapping[str, Tensor], described: Any) -> tuple[PortEntry, ...]:
    by_name = {facts["name"]: facts for facts in described}
    entries = []
    for name, tensor in tensors.items():
        facts, shape = by_name.get(name, {}), tensor.shape
        nhwc = facts.get("layout") == "nhwc" and tensor.rank == 4
        shape = permuted(shape, TO_NCHW) if nhwc else shape
        mean, std = (tuple(map(float, facts.get(key) or ())) or None for key in ("mean", "std"))
        if not all(map(math.isfinite, (*(mean or ()), *(std or ())))):
            raise ValueError("mean and std must be finite")
        source_dtype = "float32" if tensor.quant else tensor.dtype
        state = str(facts["state"]) if facts.get("state") else None
        port = Port(name, shape, source_dtype, tensor.dtype, nhwc, mean, std, state)
        entries.append(port_entry(port, tensor))
    return tuple(entries)


def _precision(model: FileModel) -> str:
    """The type in which most of the work is done."""
    work: Counter[str] = Counter()
    for op in model.operators:
        work[op.output.dtype] += op.macs + 1
    commonest = max(work, key=work.__getitem__, default="float32")
    halves = any(
        t.is_constant and t.dtype == "float16" for op in model.operators for t in op.inputs
    )
    return "float16" if commonest == "float32" and halves else commonest


def _warnings(model: FileModel, target: Target) -> Iterator[str]:
    too_new = filter(target.is_too_new, model.operators)
    for name, version in dict.fromkeys((op.name, op.version) for op in too_new):
        yield (
            f"The compiler of {target.name} does not know version {version} of {name}, and rejects "
            "the whole file for it."
        )
    if open_inputs := [name for name, tensor in model.inputs.items() if tensor.attrs["open_axes"]]:
        yield (
            f"The inputs {open_inputs} have open axes, and NPUs need static shapes. "
            "The placement is for the shapes shown."
        )
