"""`npubridge compare`."""

from dataclasses import replace
from pathlib import Path

import pytest

from npubridge import Report
from npubridge.report import joined
from npubridge.report.data import OpEntry, PortEntry, Provenance

OUTPUT = PortEntry("y", (1, 4), (1, 4), "source", "float32", snr_db=30.0, agreement=0.98)
ADD = OpEntry("ADD", 1, ("sum",), (1, 4), "int8", (), 0, "npu", 0)
OLD = Report("apu", "int8", 1000, (), (OUTPUT,), (ADD, ADD), estimated_cost=500.0, metric=-2.0)
OLD = replace(OLD, language={"perplexity": 20.0, "float_perplexity": 19.0})
ON_CPU = replace(ADD, sources=("late",), device="cpu", subgraph=None, reason="too wide", remedy="")


@pytest.fixture
def compared(cli):
    def run(new, flags="--fail-on-regression", old=OLD):
        old.save("a.json")
        new.save("b.json")
        return cli(f"compare a.json b.json {flags}")

    return run


def output(**fields):
    return {"outputs": (replace(OUTPUT, **fields),)}


@pytest.mark.parametrize(
    ("fields", "figure"),
    [
        (output(snr_db=29.4), "'y' against float"),
        (output(snr_db=None), "'y' against float"),
        (output(agreement=0.9), "'y' same top class"),
        (output(name="z"), "'y' against float; 'y' same top class"),
        ({"file_bytes": 1011}, "file size in bytes"),
        ({"estimated_cost": 600.0}, "estimated cycles"),
        ({"metric": -2.1}, "metric"),
        ({"language": {"perplexity": 21.0, "float_perplexity": 19.0}}, "perplexity"),
        ({"ops": (ADD, ON_CPU)}, "ops on the CPU"),
        ({"ops": (ADD, replace(ADD, subgraph=1))}, "splits of the graph"),
    ],
)
def test_a_regression_fails_only_on_request(compared, fields, figure):
    finished = compared(replace(OLD, **fields))
    assert (finished.status, finished.out.splitlines()[-1]) == (1, f"Worse: {figure}.")
    assert compared(replace(OLD, **fields), "").status == 0


@pytest.mark.parametrize(
    "fields",
    [
        {},
        output(snr_db=29.5),
        output(snr_db=45.0, agreement=1.0, cosine=0.5),
        {"file_bytes": 1010, "estimated_cost": 100.0, "metric": -1.0, "ops": (ADD,) * 3},
        {"language": {"perplexity": 10.0, "float_perplexity": 30.0}},
    ],
)
def test_a_gain_or_a_small_loss_passes(compared, fields):
    finished = compared(replace(OLD, **fields))
    assert (finished.status, finished.out.splitlines()[-1]) == (0, "Nothing got worse.")


def test_tolerances_widen_and_float_rounding_is_no_loss(compared):
    worse = replace(OLD, file_bytes=1090, **output(snr_db=28.0))
    flags = "--fail-on-regression --tolerance-db 2 --tolerance-percent 10"
    assert compared(worse, flags).status == 0
    assert compared(worse, "--tolerance-db nan").status == 2
    exact = replace(OLD, **output(snr_db=140.0))
    assert compared(replace(OLD, **output(snr_db=125.0)), old=exact).status == 0


def test_the_causes_of_a_change_are_listed(compared):
    old = replace(OLD, provenance=Provenance("1", {"effort": "fast"}, "sha256:a"))
    made = Provenance("1", {"effort": "best"}, "sha256:b")
    new = replace(OLD, provenance=made, ops=(ADD, ADD, ON_CPU), warnings=("Beware.",))
    shown = compared(new, old=old).out
    wanted = ["effort: 'fast' to 'best'", "source: 'sha256:a' to 'sha256:b'", "Ops: +1 ADD."]
    wanted += ["Newly on the CPU:\n  1 ADD at 'late': too wide.", "New warning: Beware."]
    assert [text for text in wanted if text not in shown] == []


def test_signatures_are_compared_by_name(compared):
    poor = replace(OLD, **output(snr_db=10.0))
    old = joined({"short": OLD, "long": poor})
    assert compared(joined({"long": poor, "short": OLD}), old=old).status == 0
    swapped = compared(joined({"short": poor, "long": OLD}), old=old)
    assert swapped.out.endswith("Worse: 'short': 'y' against float.\n")


def test_another_file_is_no_pass(cli, compared):
    assert "wrong value" in compared(replace(OLD, file_bytes="large")).err
    Path("b.json").write_text(OLD.to_html())
    finished = cli("compare a.json b.json")
    assert finished.status == 2
    assert "b.json: this is not a whole npubridge report" in finished.err
