"""One report for a file with several signatures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from npubridge.report.data import MemoryUse, OpEntry, RuleEntry
from npubridge.report.report import Report


def joined(parts: Mapping[str, Report], **whole: Any) -> Report:
    """The report on a file, from those on its signatures. `whole` sets fields, as `replace` does.

    It lists the ports and ops of all signatures, each marked with its own. Samples and costs are
    summed, and of other figures the worst holds. A single part is the whole.
    """
    first, *others = reports = list(parts.values())
    if not others:
        return replace(first, **whole)
    inputs, outputs = (
        tuple(replace(p, signature=key) for key, part in parts.items() for p in getattr(part, side))
        for side in ("inputs", "outputs")
    )
    costs = [each.estimated_cost for each in reports if each.estimated_cost is not None]
    runtimes = [each.min_runtime for each in reports if each.min_runtime]
    report = replace(
        first,
        inputs=inputs,
        outputs=outputs,
        ops=_ops(parts),
        fusions=_rules(rule for each in reports for rule in each.fusions),
        rewrites=_rules(rule for each in reports for rule in each.rewrites),
        steps=tuple(dict.fromkeys(step for each in reports for step in each.steps)),
        calibration_samples=sum(each.calibration_samples for each in reports),
        checked_samples=sum(each.checked_samples for each in reports),
        notes=_sentences({key: part.notes for key, part in parts.items()}),
        warnings=_sentences({key: part.warnings for key, part in parts.items()}),
        min_runtime=max(runtimes, key=lambda text: [*map(int, text.split("."))], default=None),
        memory=_memory(reports, whole.get("file_bytes", first.file_bytes)),
        metric=min((each.metric for each in reports if each.metric is not None), default=None),
        estimated_cost=sum(costs) if len(costs) == len(reports) else None,
        signatures=dict(parts),
    )
    return replace(report, **whole)


def _ops(parts: Mapping[str, Report]) -> tuple[OpEntry, ...]:
    """Each signature counts its subgraphs from 0, so the whole has as many as the most split."""
    ops: list[OpEntry] = []
    for key, part in parts.items():
        start = len(ops)
        ops += (
            replace(op, reads=tuple(start + index for index in op.reads), signature=key)
            for op in part.ops
        )
    return tuple(ops)


def _rules(rules: Iterable[RuleEntry]) -> tuple[RuleEntry, ...]:
    """Rules run on all signatures at once, so each part has the counts of the whole file."""
    merged: dict[str, RuleEntry] = {}
    for rule in rules:
        if seen := merged.get(rule.name):
            rule = replace(
                rule,
                count=max(seen.count, rule.count),
                notes=tuple(dict.fromkeys((*seen.notes, *rule.notes))),
                snr_db=min((r.snr_db for r in (seen, rule) if r.snr_db is not None), default=None),
            )
        merged[rule.name] = rule
    return tuple(merged.values())


def _sentences(parts: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    """Each stands once, with the signatures that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for key, sentences in parts.items():
        for sentence in dict.fromkeys(sentences):
            about.setdefault(sentence, []).append(repr(key))
    return tuple(
        sentence if len(keys) == len(parts) else f"In {', '.join(keys)}: {sentence}"
        for sentence, keys in about.items()
    )


def _memory(reports: Sequence[Report], file_bytes: int | None) -> MemoryUse | None:
    """One signature runs at a time. Weights that they share cannot take more than the file."""
    uses = [each.memory for each in reports if each.memory]
    if not uses:
        return None
    flash = sum(use.flash_bytes for use in uses)
    return replace(
        max(uses, key=lambda use: use.sram_bytes),
        flash_bytes=min(flash, file_bytes or flash),
        dram_bytes=max(use.dram_bytes for use in uses),
        estimated=any(use.estimated for use in uses),
    )
