"""Attention masks, in the forms that exporters write them."""

import math

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from tests.special_values import LOWEST, TypedNet, assert_stays_finite, runner
from tests.support import fired, op_counts, oracle, quantized, snr, worst_snr

TOKENS, HEADS, DEPTH = 10, 2, 6
KEYS = (1, 1, 1, TOKENS)
FUTURE = np.triu(np.ones((TOKENS, TOKENS), bool), 1)
NEVER = -math.inf


def keep(net):
    return net.padding(*KEYS, values=(0, 1), name="mask")


def truth(net):
    return net.padding(*KEYS, name="mask")


def addend(net, hidden):
    return net.padding(*KEYS, values=np.float32([hidden, 0]), name="mask")


def inverted(net, mask, hidden):
    return net.Mul(net.Sub(1, net.Cast(mask, to=1)), hidden)


def causal(hidden):
    return np.where(FUTURE, hidden, 0).astype(np.float32)


def filled(net, scores):
    """As the transformers library expands a mask."""
    hidden = net.Sub(1, net.Cast(net.Expand(keep(net), [1, 1, TOKENS, TOKENS]), to=1))
    return net.Add(scores, net.Where(net.Cast(hidden, to=9), LOWEST, hidden))


def for_each_head(net, scores):
    """As torch.nn.MultiheadAttention repeats a mask and reshapes it."""
    repeated = net.Expand(truth(net), [HEADS, 1, 1, TOKENS])
    return net.Where(net.Reshape(repeated, [1, HEADS, 1, TOKENS]), scores, NEVER)


def from_ids(net, scores):
    ids = net.drawn(
        lambda r: r.integers(1, 50, KEYS) * (np.arange(TOKENS) <= r.integers(TOKENS)), "mask"
    )
    return net.Where(net.Equal(ids, [0]), NEVER, scores)


def from_lengths(net, scores):
    length = net.drawn(lambda r: r.integers(1, TOKENS + 1, (1, 1, 1, 1)), "mask")
    return net.Where(net.Less(list(range(TOKENS)), length), scores, -1e9)


FORMS = {
    "BERT's product": lambda n, s: n.Add(s, inverted(n, keep(n), -1e4)),
    "the lowest float": lambda n, s: n.Add(s, inverted(n, keep(n), LOWEST)),
    "a float mask": lambda n, s: n.Add(
        s, n.Mul(n.Sub(n.padding(*KEYS, values=np.float32([0, 1]), name="mask"), 1), 1e9)
    ),
    "an input of minus infinity": lambda n, s: n.Add(s, addend(n, NEVER)),
    "an input of the lowest float": lambda n, s: n.Add(s, addend(n, LOWEST)),
    "masked_fill": lambda n, s: n.Where(n.Not(truth(n)), NEVER, s),
    "masked_fill with a small number": lambda n, s: n.Where(truth(n), s, -100),
    "a selected addend": lambda n, s: n.Add(s, n.Where(truth(n), 0, NEVER)),
    "an expanded mask": filled,
    "causal plus padding": lambda n, s: n.Add(n.Add(s, causal(NEVER)), n.Where(truth(n), 0, NEVER)),
    "a sum of masks": lambda n, s: n.Add(s, n.Add(inverted(n, keep(n), LOWEST), causal(LOWEST))),
    "causal and padding": lambda n, s: n.Add(s, n.Where(n.And(truth(n), ~FUTURE), 0, NEVER)),
    "GPT-2's selection": lambda n, s: n.Add(
        n.Where(~FUTURE, s, LOWEST), inverted(n, keep(n), LOWEST)
    ),
    "two masks": lambda n, s: n.Add(
        n.Where(truth(n), s, NEVER), n.Where(n.padding(*KEYS), 0, NEVER)
    ),
    "a mask for each head": for_each_head,
    "token ids": from_ids,
    "lengths": from_lengths,
}


def attention(masking, guarded=False):
    net = TypedNet()
    x = net.input(1, TOKENS, HEADS * DEPTH, name="x")

    def heads(perm):
        y = net.MatMul(x, net.normal(HEADS * DEPTH, HEADS * DEPTH, scale=0.3))
        return net.Transpose(net.Reshape(y, [1, TOKENS, HEADS, DEPTH]), perm=perm)

    scores = net.Mul(net.MatMul(heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), DEPTH**-0.5)
    weights = net.Softmax(masking(net, scores), axis=-1)
    if guarded:
        weights = net.Where(net.IsNaN(weights), 0, weights)
    return net, net.model(net.MatMul(weights, heads([0, 2, 1, 3])))


def converted(net, model, target="xnnpack", feeds=None, **options):
    """Checked on fresh feeds, most of which are padded."""
    options = {"io_dtype": "float32", "io_layout": "source", "floor": 20, **options}
    return quantized(model, target, feeds=feeds or net.feeds(80), fresh=net.feeds(12, 2), **options)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("target", "precision"), [("apu", "int8"), ("ethos-u", "int16")])
def test_a_mask_hides_what_it_should(form, target, precision):
    net, model = attention(FORMS[form])
    result = converted(net, model, target, precision=precision)
    assert_stays_finite(result, model, net.feeds(1)[0])


def test_a_mask_hides_in_uint8_on_the_builtin_kernels():
    """Their MUL wraps around where XNNPACK's saturates. It shows from 16 elements on."""
    net = TypedNet()
    mask = inverted(net, net.padding(1, 32, values=(0, 1)), -1e4)
    model = net.model(net.Softmax(net.Add(net.Mul(net.input(4, 32), 2), mask)))
    run, feeds = runner(converted(net, model, precision="uint8"), "builtin"), net.feeds(4, 2)
    for feed, wanted in zip(feeds, oracle(model, feeds), strict=True):
        assert snr(*wanted.values(), *run(feed).values()) > 20


@pytest.mark.parametrize("kernels", ["xnnpack", "builtin"])
@pytest.mark.parametrize(
    ("kept", "masking"),
    [
        ("Where", lambda n, s: n.Where(truth(n), s, NEVER)),
        ("Where", lambda n, s: n.Where(truth(n), s, LOWEST)),
        ("Add", lambda n, s: n.Add(s, addend(n, NEVER))),
    ],
)
def test_a_mask_that_is_applied_in_float_still_hides_once_quantized(kept, masking, kernels):
    """Positive scores give a negative zero point, with which the builtin QUANTIZE wraps around."""
    net = TypedNet()
    scores = net.Mul(net.Sigmoid(net.input(1, HEADS, TOKENS, TOKENS)), 20)
    model = net.model(net.Softmax(masking(net, net.Max(scores, 12))))
    run, feeds = runner(converted(net, model, keep_float=[kept]), kernels), net.feeds(4, 2)
    for feed, wanted in zip(feeds, oracle(model, feeds), strict=True):
        assert snr(*wanted.values(), *run(feed).values()) > 20


@pytest.mark.parametrize("form", FORMS)
def test_a_mask_works_though_no_sample_used_it(form):
    net, model = attention(FORMS[form])
    feeds = net.feeds(60)
    masks = [feed["mask"] for feed in feeds]
    unpadded = max(masks, key=lambda mask: (mask.min(), mask.max()))
    result = converted(net, model, feeds=[{**feed, "mask": unpadded} for feed in feeds])
    assert any("calibration added" in note for note in result.report.notes)


@pytest.mark.parametrize("target", ["apu", "edgetpu", "ethos-u", "ethos-u85"])
@pytest.mark.parametrize("form", ["BERT's product", "causal plus padding", "an expanded mask"])
def test_masked_attention_stays_on_the_npu(form, target):
    """Only the mask itself, which is tiny, may be prepared on the CPU."""
    report = converted(*attention(FORMS[form]), target).report
    assert report.subgraphs == 1
    assert all(math.prod(op.shape) <= TOKENS * TOKENS and not op.macs for op in report.cpu_ops)


def test_rows_that_are_wholly_masked_do_not_spoil_the_others():
    def both_ways(net, scores):
        keys = net.Cast(keep(net), to=1)
        both = net.Mul(keys, net.Transpose(keys, perm=[0, 1, 3, 2]))
        return net.Add(scores, net.Mul(net.Sub(1, both), -1e4))

    net, model = attention(both_ways)
    result = convert_subgraph(model, calibration=net.feeds(40), effort="fast")
    fresh, wanted, got = net.feeds(12, 2), [], []
    for feed, expected in zip(fresh, oracle(model, fresh), strict=True):
        for kept, outputs in ((wanted, expected), (got, result.run(feed))):
            (y,) = outputs.values()
            kept.append(y[0, :, : feed["mask"].sum()])
    assert snr(np.concatenate(wanted, 1), np.concatenate(got, 1)) > 22


@pytest.mark.parametrize(
    "masking",
    [
        lambda n, s: s,
        lambda n, s: n.Add(s, causal(NEVER)),
        lambda n, s: n.Add(s, n.Where(truth(n), 0, LOWEST)),
    ],
)
def test_an_idle_test_for_nan_is_dropped(masking):
    result = converted(*attention(masking, guarded=True), "apu")
    assert fired(result)["idle_nan_guard"]
    assert result.report.subgraphs == 1
    assert not op_counts(result)["NOT_EQUAL"]


@pytest.mark.parametrize("precision", ["int8", "int16", "float32"])
@pytest.mark.parametrize(
    "form", ["masked_fill", "two masks", "an input of minus infinity", "causal and padding"]
)
def test_a_test_for_nan_still_clears_the_rows_that_are_wholly_masked(form, precision):
    net, model = attention(FORMS[form], guarded=True)
    result = converted(net, model, precision=precision)
    (feed,) = net.feeds(1)
    feed["mask"][:] = False if feed["mask"].dtype == bool else NEVER
    (y,) = result.run(feed).values()
    assert np.abs(y).max() < 0.05


@pytest.mark.parametrize(
    "masking",
    [
        lambda n, s: n.Add(s, n.Log(n.Cast(truth(n), to=1))),
        lambda n, s: n.Sub(s, n.Where(truth(n), 0, math.inf)),
        lambda n, s: n.Mul(n.Where(truth(n), s, NEVER), 0.5),
        lambda n, s: n.Mul(n.Add(s, addend(n, NEVER)), 0.5),
        lambda n, s: n.Transpose(n.Where(truth(n), s, NEVER), perm=[0, 1, 3, 2]),
    ],
)
def test_a_test_for_nan_stays_where_a_mask_is_not_understood(masking):
    net, model = attention(masking, guarded=True)
    (feed,) = net.feeds(1)
    feed["mask"][:] = False if feed["mask"].dtype == bool else NEVER
    (y,) = convert_subgraph(model, "xnnpack", precision="float32").run(feed).values()
    assert not y.any()


def test_a_row_that_the_lowest_float_hides_is_not_cleared():
    """Only minus infinity gives NaN. Two addends reach it here only where both of them hide."""
    net, model = attention(FORMS["a sum of masks"], guarded=True)
    result = converted(net, model)
    (feed,) = net.feeds(1)
    feed["mask"][:] = 0
    (y,) = result.run(feed).values()
    assert np.abs(y).max() > 0.2


def test_a_masked_maximum_ignores_the_padding():
    net = TypedNet()
    hidden = net.Where(net.padding(4, 8), net.Tanh(net.input(4, 8)), -1e9)
    converted(net, net.model(net.ReduceMax(hidden, [1])))


def test_a_selection_by_computed_values_is_no_mask():
    net = TypedNet()
    x = net.input(1, 6, 8)
    model = net.model(net.Where(net.Greater(x, -5), net.Tanh(x), net.Log(net.Relu(x))))
    converted(net, model)


def embedding(rows, low=0, high=None, hashed=False):
    net = TypedNet()
    ids = net.drawn(lambda r: r.integers(low, high or rows, (1, 9), np.int32), "ids")
    ids = net.Mod(ids, np.int32(rows)) if hashed else ids
    y = net.Gather(net.normal(rows, 8), ids, name="table")
    return net, net.model(net.MatMul(y, net.normal(8, 5)))


def test_the_report_says_that_token_ids_must_not_be_negative():
    result = converted(*embedding(300))
    assert not op_counts(result)["FLOOR_MOD"]
    (rule,) = [each for each in result.report.fusions if each.name == "plain_lookup"]
    assert rule.notes == ("The indices of node 'table' must not be negative.",)
    assert rule.notes[0] in str(result.report)
    with pytest.raises(ConversionError, match="negative or too large"):
        result.run({"ids": np.full((1, 9), -1, np.int32)})


def test_negative_token_ids_are_refused_with_a_way_out():
    net, model = embedding(300, low=-300)
    with pytest.raises(ConversionError, match=r"'table'.*negative.*keep_float"):
        converted(net, model)
    converted(net, model, keep_float=["table"])


def test_a_small_table_keeps_negative_indices():
    converted(*embedding(20, low=-20))


def test_a_remainder_that_the_source_computes_is_kept():
    net, model = embedding(300, high=10**6, hashed=True)
    assert worst_snr(converted(net, model), model, net.feeds(4, 3)) > 30
