"""A report as a short text."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from npubridge.report.data import (
    CompilerVerdict,
    Findings,
    MemoryUse,
    OpEntry,
    PortEntry,
    RuleEntry,
)

_NAMED = 3  # nodes for each reason
_NAME_LENGTH = 60
UNCERTAIN = "The compiler may leave these ops on the CPU; compile the file to find out:"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def mac_share(report: Findings) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(report.npu_mac_share * 1000) / 10:g}%"


def verdict(report: Findings) -> str:
    """One sentence on where the model runs."""
    on_npu, on_cpu = sum(op.device == "npu" for op in report.ops), len(report.cpu_ops)
    if not on_npu:
        return f"No op runs on {report.target}; the CPU runs {counted(on_cpu, 'op')}."
    ops = f"{on_npu:,} of {on_npu + on_cpu:,} ops" if on_cpu else f"All {on_npu:,} ops"
    ops = "The one op" if (on_npu, on_cpu) == (1, 0) else ops
    doubted = len(report.uncertain_ops)
    doubt = f", but {doubted:,} of them {'is' if doubted == 1 else 'are'} uncertain" * bool(doubted)
    return (
        f"{ops} run{'s' * (on_npu == 1)} on {report.target}, in "
        f"{counted(report.subgraphs, 'subgraph')}, "
        f"with {mac_share(report)} of the multiply-accumulates{doubt}."
    )


def compiler_verdict(found: CompilerVerdict) -> str:
    agreement = "as predicted" if found.agrees else "which differs from the prediction"
    cycles = f" It estimates {counted(found.cycles, 'cycle')}." if found.cycles else ""
    facts = {"version": found.version, "accelerator": found.accelerator}
    known = " and ".join(f"{key} {value}" for key, value in facts.items() if value)
    basis = f" This holds for {known}." if known else ""
    return (
        f"{found.compiler} puts {counted(found.npu_ops, 'op')} on the NPU and {found.cpu_ops:,} on "
        f"the CPU, {agreement}.{basis}{cycles}"
    )


def placement_basis(report: Findings) -> str:
    return f"The placement is predicted for {report.placement_for}."


def byte_size(count: int) -> str:
    return f"{count / 2**20:,.2f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"


def memory_use(memory: MemoryUse) -> str:
    source = "estimated without Vela" if memory.estimated else "according to Vela"
    budget = f" of a budget of {byte_size(memory.sram_budget)}" if memory.sram_budget else ""
    sram, flash = byte_size(memory.sram_bytes), byte_size(memory.flash_bytes)
    dram = f", DRAM {byte_size(memory.dram_bytes)}" if memory.dram_bytes else ""
    return f"SRAM {sram}{budget}{dram}, flash {flash}, {source}."


def place_of(op: OpEntry) -> str:
    """The name by which a user knows the op: its module if it has one, or else its node."""
    return (*op.modules, *op.sources, op.op)[0]


def summary(report: Findings) -> str:
    return "\n".join(_lines(report))


def listing(report: Findings) -> str:
    """Every op on a line of its own."""
    return "\n".join(
        f"{index:5} {'uncertain' if op.uncertain else op.device:9}{op.op:24} {op.dtype:8} "
        f"{list(op.shape)!s:22} {', '.join(map(repr, op.sources))}"
        f"{''.join(f' in {module!r}' for module in op.modules[:1])}"
        f"{f': {op.reason}' if op.reason else ''}"
        for index, op in enumerate(report.ops)
    )


def by_reason(ops: Sequence[OpEntry], uncertain: bool = False) -> dict[tuple[str, str], list[int]]:
    """The positions of the CPU ops, or of the uncertain ones, for each reason and its advice."""
    groups = defaultdict(list)
    for index, op in enumerate(ops):
        if op.uncertain if uncertain else op.device == "cpu":
            groups[op.reason or "", op.remedy or ""].append(index)
    return groups


def census(ops: Iterable[OpEntry]) -> str:
    return ", ".join(f"{n} {kind}" for kind, n in Counter(op.op for op in ops).most_common())


def fallbacks(
    ops: Sequence[OpEntry], limit: int | None = _NAMED, uncertain: bool = False
) -> Iterator[str]:
    """The CPU ops, or the uncertain ones, grouped by reason."""
    for (reason, advice), positions in by_reason(ops, uncertain).items():
        group = [ops[index] for index in positions]
        names = list(dict.fromkeys(map(place_of, group)))
        more = f" and {len(names) - limit} more" if limit and len(names) > limit else ""
        where = f"{', '.join(map(_quoted if limit else repr, names[:limit]))}{more}"
        yield f"  {census(group)} at {where}: {reason}.{f' {advice}' * (not uncertain)}"


def _quoted(name: str) -> str:
    """Some converters name a tensor by its whole path, whose end says the most."""
    return repr(name if len(name) <= _NAME_LENGTH else f"...{name[-_NAME_LENGTH:]}")


def _lines(report: Findings) -> Iterator[str]:
    size = "" if report.file_bytes is None else f", {report.file_bytes:,} bytes"
    transposes = sum(op.op == "TRANSPOSE" for op in report.ops)
    yield verdict(report)
    yield f"Precision {report.precision}{size}, {counted(transposes, 'transpose')}."
    if report.placement_for:
        yield placement_basis(report)
    if report.min_runtime:
        yield f"The file needs TensorFlow Lite {report.min_runtime} or newer."
    if report.memory:
        yield memory_use(report.memory)
    yield f"Ops: {census(report.ops)}."
    yield from (f"Input  {_port(port)}" for port in report.inputs)
    yield from (f"Output {_port(port)}" for port in report.outputs)
    if report.checked_samples:
        yield f"The errors are measured on {counted(report.checked_samples, 'sample')}."
    if report.cpu_ops:
        yield "On the CPU:"
        yield from fallbacks(report.cpu_ops)
    if report.uncertain_ops:
        yield f"Uncertain. {UNCERTAIN}"
        yield from fallbacks(report.ops, uncertain=True)
    titles = ("Fusions", "Recognised patterns", "Rewrites")
    for title, rules in zip(titles, rules_by_kind(report), strict=True):
        if rules:
            yield f"{title}: {', '.join(map(_rule, rules))}."
    if kept := [f"{step.name} ({step.gain_db:+.1f} dB)" for step in report.steps if step.kept]:
        yield f"Accuracy steps: {', '.join(kept)}."
    if found := report.compiler:
        yield compiler_verdict(found)
        yield from (f"  {refusal}" for refusal in found.refusals)
    yield from (f"Note: {note}" for note in report.notes)
    yield from (f"Warning: {warning}" for warning in report.warnings)


def rules_by_kind(report: Findings) -> list[Sequence[RuleEntry]]:
    """The fusions, the patterns that were only recognised, and the rewrites."""
    fused = [rule for rule in report.fusions if not rule.recognised_only]
    return [fused, [rule for rule in report.fusions if rule.recognised_only], report.rewrites]


def _rule(rule: RuleEntry) -> str:
    return f"{rule.name} x{rule.count}{f' ({approximation(rule)})' * rule.approximate}"


def approximation(rule: RuleEntry) -> str:
    return "approximate" + ("" if rule.snr_db is None else f", {rule.snr_db:.1f} dB by itself")


def parts(port: PortEntry) -> str:
    ratios = ", ".join(f"{db:.1f}" for db in port.parts_snr_db)
    return ratios and f" (the lowest of its parts: {ratios} dB)"


def _port(port: PortEntry) -> str:
    text = f"{port.name!r}: {port.dtype} {list(port.shape)}"
    text += ", NHWC" * (port.layout == "nhwc")
    if port.mean:
        text += ", raw pixels"
    elif port.scale is not None:
        text += f", scale {port.scale:.6g}, zero point {port.zero_point}"
    if port.snr_db is not None:
        text += f", {port.snr_db:.1f} dB against float{parts(port)}"
    if port.state:
        text += f", fed by the output {port.state!r} of the step before"
    return text
