"""A report as a short text."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from npubridge.report.data import (
    CompilerVerdict,
    Findings,
    MemoryUse,
    OpEntry,
    PortEntry,
    Provenance,
    RuleEntry,
    Step,
)

_NAMED = 3  # nodes for each reason
_NAME_LENGTH = 60
_LISTED_STATES = 2  # as many as an LSTM has; more are a cache, which gets one line
_HIDDEN_LOSS_DB = 3.0  # twice the noise power that the plain ratio suggests
_UNCERTAIN_DB = 1.0
UNCERTAIN = "The compiler may leave these ops on the CPU; compile the file to find out:"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def mac_share(report: Findings) -> str:
    return share(report.npu_mac_share)


def share(fraction: float) -> str:
    """Rounded down, so that 100% means all."""
    return f"{math.floor(fraction * 1000) / 10:g}%"


def verdict(report: Findings) -> str:
    """One sentence on where the model runs."""
    on_npu, on_cpu = sum(op.device == "npu" for op in report.ops), len(report.cpu_ops)
    if not on_npu:
        return f"No op runs on {report.target}; the CPU runs {counted(on_cpu, 'op')}."
    ops = f"{on_npu:,} of {on_npu + on_cpu:,} ops" if on_cpu else f"All {on_npu:,} ops"
    ops = "The one op" if (on_npu, on_cpu) == (1, 0) else ops
    doubted = len(report.uncertain_ops)
    doubt = f", but {doubted:,} of them {'is' if doubted == 1 else 'are'} uncertain" * bool(doubted)
    subgraphs = counted(report.subgraphs, "subgraph")
    if report.signatures:
        most = "at most " * any(p.subgraphs < report.subgraphs for p in report.signatures.values())
        subgraphs = f"{most}{subgraphs} for each of {len(report.signatures)} signatures"
    return (
        f"{ops} run{'s' * (on_npu == 1)} on {report.target}, in {subgraphs}, "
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


def short(count: float) -> str:
    for prefix in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g} {prefix}"
        count /= 1000
    return f"{count:.3g} T"


def language(report: Findings) -> str:
    figures = (
        f"{key} {share(value)}" if key.endswith(("agreement", "share")) else f"{key} {value:.4g}"
        for key, value in report.language.items()
    )
    return f"Language model: {', '.join(figures).replace('_', ' ')}."


def origin(provenance: Provenance) -> str:
    given = ", ".join(f"{key}={value!r}" for key, value in provenance.arguments.items())
    return (
        f"Made by npubridge {provenance.version} from the source {provenance.source_hash}, "
        f"with {given or 'the default arguments'}."
    )


def byte_size(count: float) -> str:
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
        f"{list(op.shape)!s:22} {f'{op.signature}: ' if op.signature else ''}"
        f"{', '.join(map(repr, op.sources))}"
        f"{''.join(f' in {module!r}' for module in op.modules[:1])}"
        f"{f': {op.reason}' if op.reason else ''}"
        for index, op in enumerate(report.ops)
    )


def by_reason(ops: Sequence[OpEntry], uncertain: bool = False) -> dict[tuple[str, str], list[int]]:
    """The positions of the CPU ops for each reason and its advice, or of the uncertain ones."""
    groups = defaultdict(list)
    for index, op in enumerate(ops):
        if op.uncertain if uncertain else op.device == "cpu":
            groups[op.reason or "", "" if uncertain else op.remedy or ""].append(index)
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
    return repr(end_of(name, _NAME_LENGTH))


def end_of(name: str, length: int) -> str:
    """Some converters name a tensor by its whole path, whose end says the most."""
    return name if len(name) <= length else f"...{name[3 - length :]}"


def _lines(report: Findings) -> Iterator[str]:
    size = "" if report.file_bytes is None else f", {report.file_bytes:,} bytes"
    transposes = sum(op.op == "TRANSPOSE" for op in report.ops)
    yield verdict(report)
    yield f"Precision {report.precision}{size}, {counted(transposes, 'transpose')}."
    if report.placement_for:
        yield placement_basis(report)
    if report.min_runtime:
        yield f"The file needs TensorFlow Lite {report.min_runtime} or newer."
    if report.estimated_cost:
        yield f"Estimated cost: about {short(report.estimated_cost).strip()} cycles."
    if report.memory:
        yield memory_use(report.memory)
    yield f"Ops: {census(report.ops)}."
    for key, part in report.signatures.items():
        yield f"Signature {key!r}: {verdict(part)}"
        yield from (f"  {line}" for line in _ports(part))
    if not report.signatures:
        yield from _ports(report)
    if report.metric is not None:
        yield f"Your metric: {report.metric:.4g}."
    if report.language:
        yield language(report)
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
    if kept := [_step(step) for step in report.steps if step.kept]:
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


def _step(step: Step) -> str:
    time = "" if step.time_ratio in (None, 1) else f", {step.time_ratio:.2f} times the time"
    return f"{step.name} ({step.gain_db:+.1f} dB{time})"


def accuracy(port: PortEntry, basis: str = "") -> list[str]:
    """What was measured of an output, as phrases."""
    phrases = []
    if port.snr_db is not None:
        is_uncertain = (port.uncertainty_db or 0) > _UNCERTAIN_DB
        doubt = f" +/- {port.uncertainty_db:.1f}" if is_uncertain else ""
        ratios = ", ".join(f"{db:.1f}" for db in port.parts_snr_db)
        parts = ratios and f" (the lowest of its parts: {ratios} dB)"
        phrases.append(f"{port.snr_db:.1f}{doubt} dB{basis}{parts}")
        if port.varying_snr_db is not None and port.varying_snr_db < port.snr_db - _HIDDEN_LOSS_DB:
            phrases.append(f"{port.varying_snr_db:.1f} dB for what varies about the mean")
    if port.agreement is not None:
        phrases.append(f"the same top class in {share(port.agreement)} of the rows")
    if port.cosine is not None:
        phrases.append(f"cosine {port.cosine:.4f}")
    if port.equal_share is not None:
        phrases.append(f"{share(port.equal_share)} of the values equal")
    return phrases


def without_cache(report: Findings) -> tuple[list[PortEntry], list[PortEntry], str | None]:
    """The inputs and outputs to list, and one phrase for the states if there are many."""
    states = [port for port in report.inputs if port.state]
    if len(states) <= _LISTED_STATES:
        return list(report.inputs), list(report.outputs), None
    fed = {port.state for port in states}
    kinds = Counter(f"{port.dtype} {list(port.shape)}" for port in states)
    size = sum(math.prod(port.shape) * np.dtype(port.dtype).itemsize for port in states)
    ratios = [p.snr_db for p in report.outputs if p.name in fed and p.snr_db is not None]
    phrases = [
        f"{len(states)} tensors, {states[0].name!r} to {states[-1].name!r}",
        *(f"{count} of {kind}" for kind, count in kinds.items() if len(kinds) <= _NAMED),
        f"{byte_size(size)} in all",
        "each fed by an output of the step before",
        *([f"the worst {min(ratios):.1f} dB against float"] if ratios else []),
    ]
    inputs = [port for port in report.inputs if not port.state]
    return inputs, [port for port in report.outputs if port.name not in fed], ", ".join(phrases)


def _ports(report: Findings) -> Iterator[str]:
    inputs, outputs, cache = without_cache(report)
    yield from (f"Input  {_port(port)}" for port in inputs)
    yield from (f"Output {_port(port)}" for port in outputs)
    if cache:
        yield f"State  {cache}"


def _port(port: PortEntry) -> str:
    text = f"{port.name!r}: {port.dtype} {list(port.shape)}"
    text += ", NHWC" * (port.layout == "nhwc")
    if port.mean:
        text += ", raw pixels"
    elif port.scale is not None:
        text += f", scale {port.scale:.6g}, zero point {port.zero_point}"
    text += "".join(f", {phrase}" for phrase in accuracy(port, " against float"))
    if port.state:
        text += f", fed by the output {port.state!r} of the step before"
    return text
