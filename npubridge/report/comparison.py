"""What changed from one report to another, and whether that is a regression."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from npubridge.report import text
from npubridge.report.data import Findings, OpEntry, PortEntry

_EXACT_DB = 100.0  # Above it, a ratio measures only the rounding of floats.


@dataclass(frozen=True)
class Tolerance:
    db: float
    share: float  # of a figure that is neither in decibels nor a count


@dataclass(frozen=True)
class _Figure:
    value: float | None
    better: Literal[-1, 0, 1]  # the direction in which it improves
    kind: Literal["db", "score", "amount", "count"]
    shown: Callable[[float], str] = "{:,}".format


@dataclass(frozen=True)
class Comparison:
    lines: tuple[str, ...]
    regressions: tuple[str, ...]  # the names of the figures

    def __str__(self) -> str:
        return "\n".join(self.lines)


def compare(old: Findings, new: Findings, tolerance: Tolerance) -> Comparison:
    before, after = dict(_figures(old)), dict(_figures(new))
    rows, regressions = [["", "before", "after", "change", ""]], []
    for name, figure in (before | after).items():
        then, now = (side[name].value if name in side else None for side in (before, after))
        if then is not None or now is not None:
            is_worse = _is_worse(figure, then, now, tolerance)
            regressions += [name] * is_worse
            shown = ("-" if value is None else figure.shown(value) for value in (then, now))
            rows.append([name, *shown, _change(figure, then, now), "WORSE" * is_worse])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = (
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    )
    verdict = f"Worse: {'; '.join(regressions)}." if regressions else "Nothing got worse."
    return Comparison((*table, *_differences(old, new), verdict), tuple(regressions))


def _is_worse(figure: _Figure, then: float | None, now: float | None, tolerance: Tolerance) -> bool:
    if then is None or now is None:
        # An accuracy that is no longer measured must not pass for one that held.
        return now is None and bool(figure.better) and figure.kind in ("db", "score")
    if figure.kind == "db":
        return round(min(then, _EXACT_DB) - now, 6) > tolerance.db
    allowed = 0 if figure.kind == "count" else tolerance.share * abs(then)
    return figure.better * (then - now) > allowed


def _change(figure: _Figure, then: float | None, now: float | None) -> str:
    if then is None or now is None or then == now:
        return ""
    if figure.kind == "db":
        return f"{now - then:+.1f} dB"
    is_relative = figure.kind != "count" and then
    return f"{(now - then) / abs(then):+.1%}" if is_relative else f"{now - then:+,g}"


def _figures(report: Findings) -> Iterator[tuple[str, _Figure]]:
    score = "{:.4g}".format
    for key, part in report.signatures.items() or [("", report)]:
        prefix = f"{key!r}: " * bool(key)
        yield from ((f"{prefix}{name}", figure) for name, figure in _entry_point(part))
    yield "metric", _Figure(report.metric, 1, "score", score)
    for key, value in report.language.items():
        better: Literal[-1, 1] = -1 if key.endswith(("perplexity", "error_rate")) else 1
        of_source = key.startswith("float_")
        yield key.replace("_", " "), _Figure(value, 0 if of_source else better, "score", score)
    yield "file size in bytes", _Figure(report.file_bytes, -1, "amount")
    if memory := report.memory:
        yield "SRAM", _Figure(memory.sram_bytes, -1, "amount", text.byte_size)
        yield "flash", _Figure(memory.flash_bytes, -1, "amount", text.byte_size)
    if found := report.compiler:
        yield "compiler's ops on the CPU", _Figure(found.cpu_ops, -1, "count")
        yield "compiler's cycles", _Figure(found.cycles, -1, "amount")


def _entry_point(report: Findings) -> Iterator[tuple[str, _Figure]]:
    outputs = text.without_cache(report)[1]
    for port in outputs:
        yield from ((f"{port.name!r} {name}", figure) for name, figure in _accuracy(port))
    cache = [p.snr_db for p in report.outputs if p not in outputs and p.snr_db is not None]
    yield "worst state against float", _in_db(min(cache, default=None))
    yield "ops", _Figure(len(report.ops), 0, "count")
    yield "ops on the CPU", _Figure(len(report.cpu_ops), -1, "count")
    yield "uncertain ops", _Figure(len(report.uncertain_ops), -1, "count")
    # The first subgraph is no split.
    yield "splits of the graph", _Figure(max(report.subgraphs - 1, 0), -1, "count")
    yield "work on the accelerator", _Figure(report.npu_mac_share, 1, "amount", text.share)
    yield "estimated cycles", _Figure(report.estimated_cost, -1, "amount", "{:,.0f}".format)


def _accuracy(port: PortEntry) -> Iterator[tuple[str, _Figure]]:
    yield "against float", _in_db(port.snr_db)
    yield "about the mean", _in_db(port.varying_snr_db)
    yield "same top class", _Figure(port.agreement, 1, "score", text.share)
    yield "cosine", _Figure(port.cosine, 1, "score", "{:.4f}".format)
    yield "equal values", _Figure(port.equal_share, 1, "score", text.share)


def _in_db(value: float | None) -> _Figure:
    return _Figure(value, 1, "db", "{:.1f} dB".format)


def _differences(old: Findings, new: Findings) -> Iterator[str]:
    """What may explain the figures."""
    before, after = _settings(old), _settings(new)
    for key in before | after:
        is_known = key in ("target", "precision") or (old.provenance and new.provenance)
        if is_known and before.get(key) != after.get(key):
            yield f"Changed {key}: {before.get(key)!r} to {after.get(key)!r}."
    for title, ops in (("Newly", _only_on_cpu(new, old)), ("No longer", _only_on_cpu(old, new))):
        if ops:
            yield f"{title} on the CPU:"
            yield from text.fallbacks(ops)
    then, now = (Counter(op.op for op in each.ops) for each in (old, new))
    if counts := [f"{now[op] - then[op]:+} {op}" for op in then | now if now[op] != then[op]]:
        yield f"Ops: {', '.join(counts)}."
    yield from (f"New warning: {each}" for each in new.warnings if each not in old.warnings)


def _settings(report: Findings) -> dict[str, object]:
    made = report.provenance
    known = {"version": made.version, "source": made.source_hash, **made.arguments} if made else {}
    return known | {"target": report.target, "precision": report.precision}


def _only_on_cpu(report: Findings, other: Findings) -> list[OpEntry]:
    there = {(op.signature, op.op, op.sources) for op in other.cpu_ops}
    return [op for op in report.cpu_ops if (op.signature, op.op, op.sources) not in there]
