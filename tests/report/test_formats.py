"""The report as JSON and as text."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from npubridge import ConversionError, Graph, Report, convert_subgraph
from npubridge.report.data import RuleEntry

VERSION_1 = Path(__file__).with_name("version_1.json")


def test_json_keeps_everything(mixed):
    assert Report.from_json(mixed.report.to_json()) == mixed.report


def test_a_version_1_report_opens_and_keeps_its_keys():
    """Never regenerate this file: it stands for the reports that users have kept."""
    stored = json.loads(VERSION_1.read_text())
    report = Report.from_json(VERSION_1.read_text())
    assert (stored["version"], report.compiler.compiler) == (1, "vela")
    assert "SIN" in [op.op for op in report.cpu_ops]
    assert "has no SIN" in str(report)
    assert "has no SIN" in report.to_html()
    written = json.loads(report.to_json())
    assert set(stored) <= set(written)
    for key in ("inputs", "outputs", "ops", "fusions", "rewrites"):
        assert stored[key][0].items() <= written[key][0].items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 4}', "format version 4"),
        ('{"version": 1}', "not a whole"),
        (VERSION_1.read_text()[:500], "not a whole"),
        ("[]", "not a whole"),
        (b"\xff\xfe\xff", "not a whole"),
    ],
    ids=["newer", "empty", "cut short", "list", "bytes"],
)
def test_other_json_is_refused(text, message):
    with pytest.raises(ConversionError, match=message):
        Report.from_json(text)


@pytest.mark.parametrize("name", ["a.html", "a.HTM", "a.json", "a"])
def test_the_name_chooses_the_format(mixed, tmp_path, name):
    mixed.report.save(tmp_path / name)
    wanted = mixed.report.to_html() if "htm" in name.lower() else mixed.report.to_json()
    assert (tmp_path / name).read_text("utf-8") == wanted


def test_the_text_opens_with_the_verdict_and_explains_the_cpu(mixed):
    lines = str(mixed.report).splitlines()
    on_npu = sum(op.device == "npu" for op in mixed.report.ops)
    assert lines[0].startswith(f"{on_npu} of {on_npu + len(mixed.report.cpu_ops)} ops run on apu")
    assert any(line.startswith("  1 SIN at 'wave': apu has no SIN.") for line in lines)


def test_nearly_all_is_not_shown_as_100_percent(mixed):
    on_npu = next(op for op in mixed.report.ops if op.device == "npu")
    ops = replace(on_npu, macs=10**6), replace(mixed.report.cpu_ops[0], macs=1)
    assert "with 99.9% of" in str(replace(mixed.report, ops=ops))


def test_parts_state_samples_and_approximations_are_shown(mixed):
    report = mixed.report
    report = replace(
        report,
        inputs=(replace(report.inputs[0], state="next"),),
        outputs=(replace(report.outputs[0], snr_db=12.5, parts_snr_db=(40.0, 12.5)),),
        rewrites=(RuleEntry("rough", 1, "It is rough.", approximate=True, snr_db=31.0),),
        checked_samples=7,
    )
    for shown in (str(report), report.to_html()):
        assert "fed by the output 'next'" in shown
        assert "parts: 40.0, 12.5 dB" in shown
        assert "approximate, 31.0 dB" in shown
        assert report.min_runtime in shown
    assert "measured on 7 samples" in str(report)
    assert Report.from_json(report.to_json()) == report


def test_an_op_is_named_by_its_innermost_module():
    graph = Graph()
    graph.output(graph.node("Sin", [graph.input("x", (1, 4))], "y", name="node_7"))
    graph.nodes[0] = replace(graph.nodes[0], modules=("body", "body.3"))
    report = convert_subgraph(graph, "edgetpu", calibration="random", effort="fast").report
    assert [op.modules for op in report.ops if op.op == "SIN"] == [("body.3",)]
    assert "1 SIN at 'body.3'" in str(report)
    assert "body.3: node_7" in report.to_html()
