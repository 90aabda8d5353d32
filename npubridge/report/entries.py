"""Making a report's entries from a file, its partition and the rules that fired."""

from collections.abc import Mapping, Sequence

from npubridge.ir.rewrite import Journal
from npubridge.ir.tensor import Tensor
from npubridge.layout.boundary import Port
from npubridge.report.data import OpEntry, PortEntry, RuleEntry
from npubridge.targets.partition import Place
from npubridge.tflite.model import FileModel


def op_entries(
    model: FileModel,
    places: Sequence[Place],
    modules: Mapping[str, Sequence[str]] = {},
) -> tuple[OpEntry, ...]:
    """`modules` has the PyTorch modules that each source node lies in, outermost first."""
    positions = {t: index for index, op in enumerate(model.operators) for t in op.outputs}
    entries = []
    for op, place in zip(model.operators, places, strict=True):
        refusal = None if place.at_boundary else place.refusal
        entries.append(
            OpEntry(
                op.name,
                op.version,
                tuple(op.sources),
                op.output.shape,
                op.output.dtype,
                tuple(dict.fromkeys(positions[t] for t in op.inputs if t in positions)),
                op.macs,
                "boundary" if place.at_boundary else "cpu" if place.subgraph is None else "npu",
                place.subgraph,
                refusal.reason if refusal else None,
                refusal.remedy if refusal else None,
                None,
                None,
                tuple(dict.fromkeys(m for name in op.sources for m in modules.get(name, ())[-1:])),
                bool(refusal and refusal.uncertain),
            )
        )
    return tuple(entries)


def port_entry(port: Port, tensor: Tensor) -> PortEntry:
    # Whole numbers are stored as they are, though an NPU may need them to have the scale 1.
    quant = tensor.quant if port.source_dtype == "float32" else None
    is_retyped = port.source_dtype not in ("float32", tensor.dtype)
    return PortEntry(
        port.name,
        tensor.shape,
        port.source_shape,
        "nhwc" if port.nhwc else "source",
        tensor.dtype,
        quant.scale if quant else None,
        quant.zero if quant else None,
        port.mean,
        port.std,
        state=port.state,
        source_dtype=port.source_dtype if is_retyped else None,
    )


def rule_entries(journal: Journal) -> tuple[RuleEntry, ...]:
    return tuple(
        RuleEntry(
            rule.name,
            count,
            rule.summary,
            rule.approximate,
            tuple(journal.notes[rule]),
            recognised_only=rule.recognises_only,
        )
        for rule, count in journal.counts.items()
        if count
    )
