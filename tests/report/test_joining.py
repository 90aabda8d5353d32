"""The report on a file with several signatures, and the figures beside the decibels."""

import pickle
from dataclasses import replace

import pytest

from npubridge import ConversionError, Report
from npubridge.report import joined
from npubridge.report.data import MemoryUse, OpEntry, PortEntry, Provenance, RuleEntry, Step


def port(name, **fields):
    return PortEntry(name, (1, 256), (1, 256), "source", "int16", **fields)


def chain(*subgraphs):
    """Ops in a row, each in the given subgraph, or on the CPU for None."""
    return tuple(
        OpEntry("ADD", 1, (f"n{i}",), (1,), "int8", (i - 1,)[:i], 10, "npu", each)
        if each is not None
        else OpEntry("SIN", 1, (f"n{i}",), (1,), "int8", (i - 1,)[:i], 10, "cpu", None, "no SIN")
        for i, each in enumerate(subgraphs)
    )


def part(ops, **fields):
    return replace(Report("apu", "int8", 900, (port("x"),), (port("y"),), ops), **fields)


@pytest.fixture
def parts():
    rule = RuleEntry("rough", 2, "It is rough.", True, snr_db=40.0)
    return {
        "prefill": part(
            chain(0, 0),
            warnings=("Both.",),
            rewrites=(rule,),
            min_runtime="2.14",
            estimated_cost=100.0,
            metric=0.9,
            memory=MemoryUse(70, 800, True),
        ),
        "decode": part(
            chain(0, None, 1),
            outputs=(port("y", snr_db=7.0),),
            warnings=("Both.", "One."),
            rewrites=(replace(rule, snr_db=30.0),),
            min_runtime="2.3",
            estimated_cost=5.0,
            metric=0.5,
            memory=MemoryUse(20, 800, True),
        ),
    }


def test_the_whole_sums_up_its_signatures(parts):
    whole = joined(parts, model="net.onnx")
    assert (whole.signatures, whole.model) == (parts, "net.onnx")
    assert (whole.subgraphs, whole.npu_mac_share) == (2, 0.8)
    assert [(op.signature, op.reads) for op in whole.cpu_ops] == [("decode", (2,))]
    assert [(p.signature, p.snr_db) for p in whole.outputs] == [("prefill", None), ("decode", 7.0)]
    assert whole.warnings == ("Both.", "In 'decode': One.")
    assert [(rule.count, rule.snr_db) for rule in whole.rewrites] == [(2, 30.0)]
    assert (whole.min_runtime, whole.estimated_cost, whole.metric) == ("2.14", 105.0, 0.5)
    assert whole.memory == MemoryUse(70, 900, True)
    assert "in at most 2 subgraphs for each of 2 signatures" in str(whole)
    assert "Signature 'decode': 2 of 3 ops" in str(whole)


def test_one_signature_is_the_whole(parts):
    assert joined({"decode": parts["decode"]}) == parts["decode"]


def test_new_figures_are_stored_and_shown(parts):
    output = port("y", snr_db=30.0, varying_snr_db=9.0, uncertainty_db=2.5, agreement=0.9999)
    outputs = (output, port("e", cosine=0.98765), port("i", equal_share=0.75))
    whole = joined(
        parts | {"decode": replace(parts["decode"], outputs=outputs)},
        steps=(Step("wider", 4.0, True, 1.25),),
        language={"perplexity": 21.5, "top_token_agreement": 0.875},
        provenance=Provenance("9.9", {"shapes": {"x": [1, 256]}}, "sha256:ab"),
    )
    again = Report.from_json(whole.to_json())
    assert again == whole
    assert hash(again) == hash(whole)
    wanted = ["30.0 +/- 2.5 dB", "9.0 dB for what varies", "top class in 99.9%", "cosine 0.987"]
    wanted += ["75% of the values", "perplexity 21.5, top token agreement 87.5%", "105"]
    for shown in (str(whole), whole.to_html()):
        assert [text for text in wanted if text not in shown] == []
    assert "wider (+4.0 dB, 1.25 times the time)" in str(whole)
    assert "+25%" in whole.to_html()


def test_figures_that_add_nothing_are_not_shown():
    output = port("y", snr_db=30.0, varying_snr_db=27.5, uncertainty_db=0.9)
    assert str(part(chain(0), outputs=(output,))).endswith(" 30.0 dB against float")


def test_a_cache_takes_one_line():
    names = [f"cache_{index}" for index in range(8)]
    report = part(
        chain(0),
        inputs=(port("x"), *(port(name, state=name) for name in names)),
        outputs=(port("y"), *(port(name, snr_db=40.0 - i) for i, name in enumerate(names))),
    )
    for shown in (str(report), report.to_html().split("<details")[0]):
        assert "8 tensors, 'cache_0' to 'cache_7', 8 of int16 [1, 256], 4.0 KiB in all" in shown
        assert "the worst 33.0 dB" in shown
        assert "cache_3" not in shown


@pytest.mark.parametrize("comes_back", [True, False])
def test_the_page_puts_the_cause_of_a_split_first(comes_back):
    ops = list(chain(None, 0, None, None, 1 if comes_back else None))
    reasons = {0: "it is an early one", 2: "it is the cause", 3: "it only follows"}
    for index, reason in reasons.items():
        ops[index] = replace(ops[index], reason=reason)
    top, table = part(tuple(ops)).to_html().split('id="on-the-cpu"')
    assert "it is the cause" in top.split("</header>")[0]
    assert table.index("it is the cause") < min(table.index(reasons[i]) for i in (0, 3))


def test_cpu_ops_before_the_accelerator_are_no_split():
    assert "leaves the accelerator" not in part(chain(None, None, 0)).to_html()


def test_an_error_keeps_its_report_between_processes(parts):
    error = pickle.loads(pickle.dumps(ConversionError("poor", report=parts["decode"])))
    assert (str(error), error.report) == ("poor", parts["decode"])
    assert ConversionError("other").report is None
