"""A report as one HTML page."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from npubridge.report import drawings, text
from npubridge.report.data import Findings, OpEntry, PortEntry, RuleEntry, Step
from npubridge.report.markup import Content, table, tag
from npubridge.report.snippet import feeding_code
from npubridge.report.splits import split_causes

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_SHOWN = 6  # items of a long list, before the rest folds away
_BLOCK = 100  # rows of a long graph that fold together
_UNFOLDED = 3 * _BLOCK
_SNIPPET_LINES = 40  # a longer one starts folded
_LINK_LENGTH = 34  # characters of a name, so that the op's number still fits
_DEVICES = {"npu": "NPU", "cpu": "CPU", "boundary": "CPU, edge"}


def page(report: Findings) -> str:
    sections = {
        "Placement and error": _overview(report),
        "On the CPU": _fallbacks(report),
        "Uncertain": _doubts(report),
        "Memory": _memory(report),
        "Inputs and outputs": _contract(report),
        "What changed": _changes(report),
        "Provenance": [tag("p", text.origin(report.provenance))] if report.provenance else [],
        "Graph": _graph(report.ops) if report.ops else [tag("p", "The file has no ops.")],
    }
    filled = {title: parts for title, content in sections.items() if (parts := list(content))}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{report.model or 'npubridge'}: {report.target}, {report.precision}"),
        tag("style", (files("npubridge.report") / "page.css").read_text("utf-8")),
    )
    body = tag(
        "body",
        tag("header", _verdict(report)),
        tag("nav", (tag("a", title, href=f"#{_slug(title)}") for title in filled)),
        (tag("section", tag("h2", t), parts, id=_slug(t)) for t, parts in filled.items()),
    )
    return f"<!DOCTYPE html>\n{tostring(tag('html', head, body, lang='en'), 'unicode', 'html')}\n"


def _slug(title: str) -> str:
    return title.lower().replace(" ", "-")


def _verdict(report: Findings) -> Iterator[Content]:
    found = report.compiler
    is_clean = not (
        report.cpu_ops or report.uncertain_ops or report.warnings or (found and found.cpu_ops)
    )
    name = (tag("b.model", report.model), " · ") if report.model else None
    yield tag("p.quiet", name, f"npubridge report · {report.target} · {report.precision}")
    yield tag("h1.clean" if is_clean else "h1", text.verdict(report))
    ratios = [port.snr_db for port in report.outputs if port.snr_db is not None]
    size = report.file_bytes
    figures = {
        "ops on the CPU": f"{len(report.cpu_ops):,}",
        "worst output against float": f"{min(ratios):.1f} dB" if ratios else None,
        "your metric": None if report.metric is None else f"{report.metric:.4g}",
        "estimated cycles": text.short(cost) if (cost := report.estimated_cost) else None,
        "multiply-accumulates": text.short(sum(op.macs for op in report.ops)).strip(),
        "transposes": f"{sum(op.op == 'TRANSPOSE' for op in report.ops):,}",
        "file size": None if size is None else f"{text.short(size)}B",
        "calibration samples": f"{report.calibration_samples:,}"
        if report.calibration_samples
        else None,
        "samples checked": f"{report.checked_samples:,}" if report.checked_samples else None,
        "oldest TensorFlow Lite": report.min_runtime,
    }
    yield tag("dl", (tag("div", tag("dt", k), tag("dd", v)) for k, v in figures.items() if v))
    if report.language:
        yield tag("p", text.language(report))
    if report.placement_for:
        yield tag("p.quiet", text.placement_basis(report))
    for index in split_causes(report.ops)[:1]:
        op = report.ops[index]
        yield tag("p.warning", "The model leaves the accelerator at ", _link(index, op), _cause(op))
    yield _folded([tag("p.warning", _prose(warning)) for warning in report.warnings])
    if found:
        yield tag(
            "div.note" if found.agrees else "div.warning",
            f"{text.compiler_verdict(found)} The compiled file is ",
            tag("code", found.output),
            ".",
            _folded([tag("div", refusal) for refusal in found.refusals]),
        )
    yield _folded([tag("p.note", _prose(note)) for note in report.notes])


def _cause(op: OpEntry) -> str:
    return f", the {op.op}{f' in {op.signature!r}' * bool(op.signature)}: {op.reason}."


def _prose(message: str) -> Content:
    """Messages set the names of arguments in backticks."""
    parts = re.split(r"(?<= )`(\w+)`", message)
    return [tag("code", part) if index % 2 else part for index, part in enumerate(parts)]


def _folded(items: Sequence[Element]) -> Content:
    rest = items[_SHOWN:]
    more = tag("details", tag("summary", f"{len(rest):,} more"), rest) if rest else None
    return items[:_SHOWN], more


def _link(index: int, op: OpEntry) -> Element:
    name = f"{text.end_of(text.place_of(op), _LINK_LENGTH)} (#{index})"
    return tag("a.node", name, href=f"#op{index}", title=text.place_of(op))


def _by_signature(ops: Sequence[OpEntry]) -> Iterator[tuple[Content, range]]:
    """The heading and the rows of each signature."""
    start = 0
    for key, count in Counter(op.signature for op in ops).items():
        yield None if key is None else tag("h3", key), range(start, start + count)
        start += count


def _overview(report: Findings) -> Iterator[Content]:
    ops = report.ops
    layers = sorted((op.own_snr_db, i) for i, op in enumerate(ops) if op.own_snr_db is not None)
    keys = {"npu": report.target, "cpu": "CPU fallback"}
    if any(op.device == "boundary" for op in ops):
        keys["boundary"] = "cast at a float input or output"
    if layers:
        keys["accumulated"] = "signal-to-noise with all earlier error"
        keys["own"] = "of the op alone"
    for heading, rows in _by_signature(ops):
        yield heading, drawings.timeline(ops[rows.start : rows.stop], rows.start)
    yield tag("p.legend", (tag("span", tag(f"i.{key}"), label) for key, label in keys.items()))
    if layers:
        worst = (tag("span", _link(i, ops[i]), f" {db} dB") for db, i in layers[:3])
        yield tag("p.legend", tag("b", "Noisiest ops"), worst)


def _fallbacks(report: Findings) -> Iterator[Content]:
    """What causes a split comes first, since mending it may bring the others back."""
    ops = report.ops
    ranks = {index: rank for rank, index in enumerate(split_causes(ops))}

    def rank(index: int) -> int:
        return ranks.get(index, len(ops))

    groups = sorted(text.by_reason(ops).items(), key=lambda group: min(map(rank, group[1])))
    rows = [
        (
            text.census(ops[index] for index in positions),
            [tag("b", f"{reason}."), tag("div", _prose(advice))],
            _folded([_link(index, ops[index]) for index in sorted(positions, key=rank)]),
        )
        for (reason, advice), positions in groups
    ]
    if rows:
        yield table(["Ops", "Reason and advice", "Source nodes"], rows)


def _doubts(report: Findings) -> Iterator[Content]:
    rows = [
        (
            text.census(report.ops[index] for index in positions),
            f"{reason}.",
            _folded([_link(index, report.ops[index]) for index in positions]),
        )
        for (reason, _), positions in text.by_reason(report.ops, uncertain=True).items()
    ]
    if rows:
        yield tag("p", text.UNCERTAIN)
        yield table(["Ops", "Where the evidence ends", "Source nodes"], rows)


def _memory(report: Findings) -> Iterator[Content]:
    if memory := report.memory:
        rows = [
            (tag("code", each.name), f"{each.dtype} {list(each.shape)}", text.byte_size(each.bytes))
            for each in memory.peak_tensors
        ]
        yield tag("p", text.memory_use(memory))
        yield table(["Tensors at the peak", "Type and shape", "Size"], rows)


def _contract(report: Findings) -> Iterator[Content]:
    for key, part in report.signatures.items() or [(None, report)]:
        if key is not None:
            yield tag("h3", key), tag("p", text.verdict(part))
        inputs, outputs, cache = text.without_cache(part)
        rows = [*(_port("input", p) for p in inputs), *(_port("output", p) for p in outputs)]
        yield table(["", "Name", "Type", "Shape", "Layout", "Real value", "Against float"], rows)
        if cache:
            yield tag("p", f"State: {cache}.")
        if report.file_bytes is not None:
            code = feeding_code(part, key)
            yield tag(
                "details",
                tag("summary", f"Python that feeds this {'file' if key is None else 'signature'}"),
                tag("pre", code, id="snippet" if key is None else None),
                open="" if key is None and code.count("\n") <= _SNIPPET_LINES else None,
            )


def _port(side: str, port: PortEntry) -> list[Content]:
    value = "as stored" if port.scale is None else f"(q - {port.zero_point}) * {port.scale:.6g}"
    value = value.replace("- -", "+ ")
    if port.mean:
        mean, std = (", ".join(f"{x:g}" for x in each or ()) for each in (port.mean, port.std))
        value = f"raw pixels; the file applies mean {mean} and std {std}"
    if port.state:
        value += f"; fed by the output {port.state!r} of the step before"
    largest = [] if port.max_error is None else [f"off by {port.max_error:.3g} at most"]
    error = ", ".join([*text.accuracy(port), *largest])
    layout = f"NHWC of {list(port.source_shape)}" if port.layout == "nhwc" else "unchanged"
    return [side, tag("code", port.name), port.dtype, str(list(port.shape)), layout, value, error]


def _changes(report: Findings) -> Iterator[Content]:
    titles = ("Fusion", "Recognised pattern", "Rewrite for the target")
    for title, rules in zip(titles, text.rules_by_kind(report), strict=True):
        if rules:
            yield table([title, "Times", "What it does"], map(_rule, rules))
    if report.steps:
        yield table(["Accuracy step", "Gain", "Estimated time", "Kept"], map(_step, report.steps))
    transposes = [
        tag("div", _link(index, op), f" {op.dtype} {list(op.shape)}")
        for index, op in enumerate(report.ops)
        if op.op == "TRANSPOSE"
    ]
    if transposes:
        yield table(["Transposes that remain"], [[_folded(transposes)]])


def _step(step: Step) -> list[Content]:
    time = None if step.time_ratio is None else f"{step.time_ratio - 1:+.0%}"
    return [step.name, f"{step.gain_db:+.1f} dB", time, "yes" if step.kept else "no"]


def _rule(rule: RuleEntry) -> list[Content]:
    mark = tag("mark", text.approximation(rule)) if rule.approximate else None
    notes = _folded([tag("div.quiet", note) for note in rule.notes])
    return [[tag("code", rule.name), mark], str(rule.count), [rule.summary, notes]]


def _graph(ops: Sequence[OpEntry]) -> Iterator[Content]:
    """A long graph is folded into blocks. A browser opens the one that a link leads into."""
    is_long = len(ops) > _UNFOLDED
    size = _BLOCK if is_long else len(ops)
    for heading, rows in _by_signature(ops):
        yield heading
        blocks = [rows[start : start + size] for start in range(0, len(rows), size)]
        for block, edges in zip(blocks, drawings.edges(ops, blocks), strict=True):
            drawn = tag("div.scrolls.graph", edges, _rows(ops, block))
            yield tag("details.block", _outline(ops, block), drawn) if is_long else drawn


def _outline(ops: Sequence[OpEntry], block: range) -> Element:
    inside = ops[block.start : block.stop]
    ends = (text.end_of(text.place_of(op), _LINK_LENGTH) for op in (inside[0], inside[-1]))
    on_cpu = sum(op.device == "cpu" for op in inside)
    ratios = [op.own_snr_db for op in inside if op.own_snr_db is not None]
    return tag(
        "summary",
        tag("span.rows", f"#{block[0]} to #{block[-1]}"),
        tag("code", " to ".join(ends)),
        tag("mark", f"{on_cpu} on the CPU") if on_cpu else None,
        tag("span.quiet", f"noisiest op {min(ratios)} dB") if ratios else None,
    )


def _rows(ops: Sequence[OpEntry], block: range) -> Element:
    headings = ("#", "Op", "Runs on", "Source nodes", "Result", "MACs", "dB so far", "dB alone")
    head = tag("thead", tag("tr", (tag("th", heading) for heading in headings)))
    rows = (
        tag(f"tr.{ops[i].device}", _cells(i, ops[i]), id=f"op{i}", title=ops[i].reason)
        for i in block
    )
    return tag("table", head, tag("tbody", rows))


def _cells(index: int, op: OpEntry) -> Iterable[Element]:
    sources = ", ".join(op.sources)
    sources = f"{', '.join(op.modules)}: {sources}" if op.modules else sources
    subgraph = None if op.subgraph is None else f" {op.subgraph + 1}{' ?' * op.uncertain}"
    cells = [
        tag("td", str(index)),
        tag("td", op.op, title=f"{op.op}, version {op.version}"),
        tag("td", _DEVICES[op.device], subgraph),
        tag("td", sources, title=sources),
        tag("td", f"{op.dtype} {list(op.shape)}"),
        tag("td", text.short(op.macs) if op.macs else None),
    ]
    return [
        *cells,
        *(tag("td", None if db is None else str(db)) for db in (op.snr_db, op.own_snr_db)),
    ]
