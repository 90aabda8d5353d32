"""The page, as headless Chromium shows it."""

import html
import json
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from npubridge.report import joined
from npubridge.report.data import CompilerVerdict, Provenance, RuleEntry, Step
from npubridge.report.snippet import feeding_code

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HOSTILE = (
    "</title></svg></pre><script>alert(1)</script><img src=x onerror=alert(1)>\"' onclick=&lt;"
)
ODD = "名前\u202e\x1b\ud800" + "W" * 500
WIDE, NARROW = 1200, 400


def with_many_ops(report):
    """1,500 ops with skip connections; every hundredth is on the CPU."""
    on_npu, on_cpu = next(op for op in report.ops if op.macs), report.cpu_ops[0]
    ops = [
        replace(
            on_cpu if index % 100 == 50 else on_npu,
            sources=(f"node{index}",),
            reads=tuple({index - 1, index - 1 - index % 40} - {-1}),
        )
        for index in range(1500)
    ]
    return replace(report, ops=(replace(ops[0], device="boundary"), *ops[1:]))


def with_text_everywhere(report, text):
    rule = RuleEntry(text, 1, text, True, (text,))
    ops = (
        replace(op, op=text, sources=(text,), reason=op.reason and text, remedy=op.remedy and text)
        for op in report.ops
    )
    return replace(
        report,
        target=text,
        model=text,
        language={text: 1.0},
        provenance=Provenance(text, {text: text}, text),
        inputs=tuple(replace(port, name=text) for port in report.inputs),
        outputs=tuple(replace(port, name=text) for port in report.outputs),
        ops=tuple(ops),
        fusions=(rule,),
        rewrites=(rule,),
        steps=(Step(text, 1.0, True),),
        notes=(text,),
        warnings=(text,),
        compiler=CompilerVerdict(text, 1, 1, False, text, 1, (text,)),
    )


@pytest.fixture(scope="module")
def reports(mixed):
    return {
        "real": mixed.report,
        "narrow": mixed.report,
        "large": with_many_ops(mixed.report),
        "tame": with_text_everywhere(mixed.report, "name"),
        "hostile": with_text_everywhere(mixed.report, HOSTILE),
        "odd": with_text_everywhere(mixed.report, ODD),
        "signatures": joined({"first": mixed.report, HOSTILE: with_many_ops(mixed.report)}),
        "empty": replace(mixed.report, ops=(), file_bytes=None),
    }


@pytest.fixture(scope="module")
def seen(reports, tmp_path_factory):
    """What probe.html finds in each report's page."""
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    folder = tmp_path_factory.mktemp("pages")
    probe = Path(shutil.copy(Path(__file__).with_name("probe.html"), folder))
    for name, report in reports.items():
        report.save(folder / f"{name}.html")
    query = "&".join(f"{name}.html={NARROW if name == 'narrow' else WIDE}" for name in reports)
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    command = [CHROMIUM, *flags.split(), "--allow-file-access-from-files"]
    command += [f"--user-data-dir={folder / 'profile'}", f"{probe.as_uri()}?{query}"]
    dump = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    findings = json.loads(html.unescape(re.search(r'<pre id="findings">(.*?)</pre>', dump)[1]))
    return {name: findings[f"{name}.html"] for name in reports}


def test_the_page_needs_no_other_file_and_no_script(mixed):
    page = mixed.report.to_html()
    assert not re.search(r"<script|<link|\bsrc=|url\(|@import|://", page)
    assert all(link.startswith("#") for link in re.findall(r'href="(.*?)"', page))


def test_the_verdict_comes_first_and_every_topic_follows(seen, mixed):
    page, report = seen["real"], mixed.report
    assert page["verdictTop"] < 80
    assert str(report).splitlines()[0] in page["text"].splitlines()[:3]
    (sine,) = (op for op in report.cpu_ops if op.op == "SIN")
    assert sine.remedy
    wanted = ["apu has no SIN", "wave", "Transposes that remain", "swap"]
    wanted += [sine.remedy.replace("`", "")]  # The page shows code in another font instead.
    wanted += [rule.name for rule in (*report.fusions, *report.rewrites)]
    wanted += [f"{port.snr_db} dB" for port in report.outputs]
    wanted += ["[1, 8, 10, 3]", "NHWC of [1, 3, 8, 10]"]
    assert [text for text in wanted if text not in page["text"]] == []


def test_each_device_has_its_own_colour(seen, reports):
    devices, colours = [op.device for op in reports["large"].ops], seen["large"]["dotColours"]
    assert len(set(devices)) == len(set(colours)) == 3
    assert len(set(zip(devices, colours, strict=True))) == 3


def test_the_chart_draws_each_layers_error_to_scale(seen, mixed):
    figures = [min(op.own_snr_db, 80) for op in mixed.report.ops if op.own_snr_db is not None]
    assert np.corrcoef(figures, seen["real"]["errorHeights"])[0, 1] < -0.999


def test_every_page_fits_its_window_and_lines_up(seen, reports):
    for name, page in seen.items():
        assert (page["overflow"], page["deadLinks"]) == (0, []), name
        assert page["rows"] == len(reports[name].ops), name
        assert page["misalignment"] <= 1, name


def test_many_ops_stay_usable(seen, reports):
    page = seen["large"]
    assert page["height"] < seen["real"]["height"] + 500
    assert page["graphTop"] < seen["real"]["graphTop"] + 200
    assert len(page["cpuWidths"]) == 15
    assert min(page["cpuWidths"]) >= 1
    assert "node50" in page["followed"]["text"]
    assert page["followed"]["visible"]
    assert len(reports["large"].to_html()) < 1_500_000


def test_names_stay_text(seen, reports):
    for name in ("hostile", "odd"):
        for markup in ("tags", "attributes"):
            assert seen[name][markup] == seen["tame"][markup]
        assert seen[name]["snippet"] == feeding_code(reports[name])
    assert HOSTILE in seen["signatures"]["text"]
    assert "script" not in seen["signatures"]["tags"]
    assert seen["hostile"]["text"].count(HOSTILE) > len(reports["hostile"].ops)
    assert "名前\\u202e\\x1b\\ud800" in seen["odd"]["text"]
