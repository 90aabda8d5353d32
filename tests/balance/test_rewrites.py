"""Each rewrite keeps the float result, before and after lowering, and together they save int8."""

import io

import numpy as np
import pytest

from npubridge import convert_subgraph, fusions
from npubridge.balance import STEPS, Balancer
from npubridge.balance.observe import observe
from npubridge.execute.samples import SampleFile, stored
from npubridge.ir.interpret import interpret
from npubridge.ir.rewrite import Journal, rewrite
from npubridge.tune.choices import FormChoices
from npubridge.tune.forms import laid_out, lowered
from tests.support import Net, fired, op_counts, oracle, prepared, random_feeds, snr, worst_snr
from tests.transformers import sentences, transformer

KINDS = {
    "pre-norm": {},
    "post-norm, masked": {"post_norm": True, "masked": True},
    "rms": {"rms": True},
    "long": {"tokens": 200, "layers": 1},
    "long, masked": {"tokens": 200, "layers": 1, "masked": True},
}


def rewritten(model, feeds, names, target):
    module = prepared(model, target)[0]
    seen = observe(module.program, stored(feeds, SampleFile(io.BytesIO())), module.kernels)
    program, done = Balancer(module.program, seen).balanced(names)
    whole = program.copy()[0]
    rewrite(program, fusions.fusions(), Journal())
    return whole, lowered(module, laid_out(program, Journal()), FormChoices()).program, done


def assert_equal_in_float(model, feeds, names, target="apu"):
    *programs, done = rewritten(model, feeds[1:], names, target)
    for program in programs:
        for name, wanted in oracle(model, feeds[:1])[0].items():
            assert snr(wanted, interpret(program, feeds[0])[name]) > 70
    return done


@pytest.mark.parametrize("name", STEPS)
def test_each_rewrite_alone_keeps_the_float_result(name):
    model = transformer(**KINDS["long"])
    assert assert_equal_in_float(model, sentences(model, 5), [name]) == [name]


@pytest.mark.parametrize("target", ["apu", "ethos-u"])
@pytest.mark.parametrize("kind", KINDS)
def test_all_rewrites_together_keep_the_float_result(kind, target):
    model = transformer(**KINDS[kind])
    assert len(assert_equal_in_float(model, sentences(model, 9), STEPS, target)) >= 3


@pytest.mark.parametrize(
    "tap",
    [
        lambda net, x: x,
        lambda net, x: net.Tanh(x),
        lambda net, x: net.Slice(x, [3], [20], [2]),
        lambda net, x: net.Mul(x, net.normal(32)),
        lambda net, x: net.Add(x, net.ReduceMax(x, [2])),
        lambda net, x: net.ReduceMean(net.Pad(x, [0, 1, 0, 0, 2, 0]), [1]),
        lambda net, x: net.Concat(net.normal(1, 2, 32), x, axis=1),
        lambda net, x: net.Add(x, net.LayerNormalization(x, 1 + net.normal(32))),
    ],
)
@pytest.mark.parametrize("tokens", [5, 32])
def test_a_stream_that_other_ops_read_and_write_is_restored_for_them(tap, tokens):
    net = Net(20)
    x = net.Add(net.Relu(net.input(1, tokens, 32)), net.normal(32, scale=4))
    normed = net.LayerNormalization(x, 1 + net.normal(32), net.normal(32))
    x = net.Add(x, net.MatMul(normed, net.normal(32, 32)))
    model = net.model(tap(net, x), net.LayerNormalization(x, 1 + net.normal(32)))
    name = "rotation of the residual stream"
    assert assert_equal_in_float(model, random_feeds(model, 9), [name]) == [name]


def scored(model, target, **options):
    result = convert_subgraph(model, target, calibration=sentences(model, 32), **options)
    return worst_snr(result, model, sentences(model, 8, seed=2)), result


@pytest.mark.parametrize("kind", ["pre-norm", "post-norm, masked", "rms"])
@pytest.mark.parametrize("target", ["apu", "ethos-u"])
def test_a_fast_conversion_gives_no_noise_and_stays_on_the_npu(kind, target, monkeypatch):
    model = transformer(**KINDS[kind])
    good, result = scored(model, target, effort="fast")
    monkeypatch.setattr("npubridge.tune.moves.can_balance", lambda _: False)
    assert good > max(18, scored(model, target, effort="fast")[0] + 8)
    assert result.report.subgraphs == 1
    assert {op.op for op in result.report.cpu_ops} <= {"GATHER", "CAST", "QUANTIZE"}
    assert not op_counts(result)["TRANSPOSE"]


def test_the_default_effort_doubts_only_the_costly_rewrites():
    whole, *others = scored(transformer(), "apu")[1].report.steps
    assert whole.kept
    assert whole.gain_db > 8
    assert "rotation of the residual stream" in whole.name
    assert {step.name for step in others} & {*STEPS} == {"scales for each attention head"}


def test_the_best_effort_names_each_rewrite_with_its_gain():
    score, result = scored(transformer(), "apu", effort="best")
    steps = {step.name: step for step in result.report.steps}
    assert steps["rotation of the residual stream"].kept
    assert steps["rotation of the residual stream"].gain_db > 3
    # What is said to be kept is in the file, and what is not is not.
    assert steps["two-pass norms"].kept == bool(fired(result)["two_pass_norm"])
    assert steps["scales for each attention head"].kept == (op_counts(result)["SOFTMAX"] > 2)
    assert steps["separate outlier neurons"].kept
    assert steps["separate outlier neurons"].time_ratio > 1
    assert result.report.outputs[0].snr_db == pytest.approx(score, abs=3)


@pytest.mark.parametrize(
    ("target", "rule"), [("apu", "two_level_softmax"), ("ethos-u", "late_division")]
)
def test_long_rows_keep_their_small_probabilities(target, rule):
    net = Net(20)
    q, k, v = net.input(1, 2, 8, 16), net.input(1, 2, 16, 900), net.input(1, 2, 900, 16)
    model = net.model(net.MatMul(net.Softmax(net.Mul(net.MatMul(q, k), 0.3)), v))
    result = convert_subgraph(model, target, calibration=random_feeds(model, 16), effort="fast")
    assert fired(result)[rule] == 2
    assert worst_snr(result, model, random_feeds(model, 4, seed=2)) > 21
    assert not result.report.cpu_ops


def test_mixed_precision_widens_part_of_a_transformer():
    model = transformer()
    narrow, _ = scored(model, "ethos-u", effort="fast")
    wide, result = scored(model, "ethos-u", effort="fast", mixed_precision_db=narrow + 2)
    assert wide > narrow + 1
    assert {op.dtype for op in result.report.ops if op.macs} == {"int8", "int16"}


@pytest.mark.parametrize(("gain", "rule"), [(0.02, "gelu_as_sigmoid"), (30, "gelu_as_cubic")])
def test_the_cheap_gelu_is_used_only_where_it_costs_nothing(gain, rule):
    net = Net(20)
    x = net.input(1, 6, 16)
    tail = net.Gelu(net.Add(net.Mul(x, 0.3), -2.5))
    model = net.model(net.Add(net.Mul(tail, gain), x))
    result = convert_subgraph(model, "edgetpu", calibration=random_feeds(model, 32))
    assert fired(result)[rule] == 1
    assert np.isfinite(next(r.snr_db for r in result.report.rewrites if r.name == rule))
