"""The report as text and as JSON."""

from __future__ import annotations

import json
import sys
from typing import Any, Iterator


def _format_decibels(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f} dB"


def _format_outputs(outputs: list[dict[str, Any]]) -> Iterator[str]:
    rows = [["output", "max steps", "allowed", "rms steps", "allowed", "SNR", ""]]
    if outputs[0]["float_snr_db"]:
        rows[0][-1:-1] = ["vs float", "on host"]
    for output in outputs:
        row = [output["name"]]
        for measure in ("max_steps", "rms_steps"):
            row += [f"{round(output[side][measure], 2):g}" for side in ("error", "tolerance")]
        row.append(_format_decibels(output["snr_db"]) if output["error"]["max_steps"] else "exact")
        row += map(_format_decibels, (output["float_snr_db"] or {}).values())
        rows.append([*row, "ok" if output["passed"] else "MISMATCH"])
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        numbers = [cell.rjust(width) for cell, width in zip(row[1:-1], widths[1:])]
        yield "  ".join([row[0].ljust(widths[0]), *numbers, row[-1]]).rstrip()


def _format_ops(ops: dict[str, Any]) -> str:
    op = ops["op"]
    if op is None:
        finding = "No op diverges" if ops["status"] == "agree" else "Cannot judge single ops"
        return f"{finding}: {ops['reason']}."
    source = f", from source node {', '.join(op['sources'])}" if op["sources"] else ""
    place = {True: ", run by the delegate", False: ", run on the CPU", None: ""}[op["delegated"]]
    return (
        f"First diverging op: #{op['index']} {op['type']} (output {op['output']!r}{source})"
        f"{place}: {ops['reason']}."
    )


def _format_delegate(delegate: dict[str, Any]) -> Iterator[str]:
    count, on_cpu = "some", "the other ops; benchmark_model does not say which"
    if delegate["cpu_ops"] is not None:
        count = delegate["delegated_ops"]
        on_cpu = ", ".join(f"{number} {name}" for name, number in delegate["cpu_ops"].items())
    yield (
        f"Delegate  {delegate['name']}: {count} of {delegate['ops']} ops in "
        f"{delegate['partitions']} partition(s)"
    )
    yield f"On CPU    {on_cpu or 'no built-in kernel'}"


def _format_latency(latency: dict[str, Any]) -> str:
    labels = {"median": "median", "p95": "p95", "warm_up": "warm-up", "load": "load"}
    if latency["median"] is None:
        labels = {"mean": "mean", **labels}
    times = [f"{label} {latency[key]:.2f} ms" for key, label in labels.items() if latency[key]]
    if not times:
        return "Latency   not measured"
    return f"Latency   {', '.join(times)} ({latency['runs']} runs, {latency['threads']} thread(s))"


def _report_lines(report: dict[str, Any]) -> list[str]:
    if "signatures" in report:
        lines = [f"{report['status'].upper()}: {len(report['signatures'])} signatures"]
        for key, part in report["signatures"].items():
            lines += ["", f"Signature {key!r}", *_report_lines(part)]
        return lines
    device = report["device"]
    return [
        f"{report['status'].upper()}: {report['model']}, {report['samples']} sample(s)",
        "",
        *_format_outputs(report["outputs"]),
        "",
        *([_format_ops(report["ops"]), ""] if report["ops"] else []),
        *_format_delegate(report["delegate"]),
        _format_latency(report["latency_ms"]),
        "Device    " + ", ".join(filter(None, map(device.get, ("board", "system", "machine")))),
        "Runtime   {runtime}, numpy {numpy}, Python {python}".format(**device),
        *(f"Note      {note}" for note in report["notes"]),
    ]


def format_report(report: dict[str, Any]) -> str:
    lines = _report_lines(report)
    # Names come from the model, and a board's terminal may know only ASCII.
    text = "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
    encoding = sys.stdout.encoding or "ascii"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_json(report: dict[str, Any]) -> str:
    # JSON has no infinity, so such an error becomes null.
    plain = json.loads(json.dumps(report), parse_constant=lambda _: None)
    return json.dumps({"version": 2 if "signatures" in report else 1, **plain}, indent=2)
