"""Loops and sequences, which are unrolled."""

import numpy as np
import pytest

from npubridge import ConversionError, convert_segments, limits
from tests.converters.onnx.cases import (
    assert_same,
    converted,
    floats,
    ints,
    op_names,
    parsed,
    run_onnxruntime,
)

X = {"x": floats(4, 2, 3)}


def graph(body, outputs="y", inputs="", **weights):
    usual = {"yes": True, "one": 1, "three": 3, "w": floats(3, 3), "start": floats(2, 3)}
    return parsed(f"g (float[4,2,3] x{inputs}) => ({outputs}) {{ {body} }}", **usual, **weights)


def recurrence(count, condition, going_on, inputs=""):
    return graph(
        f"""last, all = Loop({count}, {condition}, start) <body = step
            (int64 i, bool go, float[2,3] h) => (bool on, float[2,3] new, float[2,3] kept) {{
                {going_on}
                row = Gather(x, i)
                mixed = MatMul(h, w)
                new = Add(row, mixed)
                kept = Tanh(new)
            }}>""",
        "last, all",
        inputs,
    )


@pytest.mark.parametrize(
    ("count", "condition", "going_on", "steps"),
    [
        ("three", "yes", "on = Identity(go)", 3),
        ("three", '""', "on = Identity(yes)", 3),
        ('""', "yes", "on = Less(i, three)", 4),
        ("three", "yes", "on = Less(i, one)", 2),
    ],
)
def test_a_loop_ends_by_its_count_or_its_condition(count, condition, going_on, steps):
    model = recurrence(count, condition, going_on)
    assert op_names(model).count("tanh") == steps
    assert_same(model, X)


def test_a_loop_whose_length_depends_on_the_input_is_refused():
    for model in (
        recurrence("n", "yes", "on = Identity(go)", ", int64 n"),
        recurrence("three", "yes", "on = Less(i, n)", ", int64 n"),
    ):
        with pytest.raises(ConversionError, match=r"number of steps.*`constants`"):
            converted(model)


def test_endless_and_nested_loops_meet_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 50)
    monkeypatch.setattr(limits, "MAX_NODES", 1000)

    def loop(count, depth):
        inner = loop(count, depth - 1) if depth else "y0 = Identity(x)"
        return f"""y{depth + 1} = Loop({count}, yes, x) <body = step
            (int64 i{depth}, bool go{depth}, h{depth}) => (go{depth}, y{depth}) {{ {inner} }}>"""

    with pytest.raises(ConversionError, match="more than 50 steps"):
        converted(graph(loop('""', 0), "y1"))
    with pytest.raises(ConversionError, match="more than 1,000 nodes"):
        converted(graph(loop("three", 9), "y10"))


@pytest.mark.parametrize(
    "options",
    [
        "",
        ", scan_input_directions = [1, 0], scan_output_directions = [1]",
        ", scan_input_axes = [0, -3], scan_output_axes = [-1]",
    ],
)
def test_scan(options):
    body = f"""last, all = Scan(start, x, x) <num_scan_inputs = 2 {options}, body = step
        (float[2,3] h, float[2,3] p, float[2,3] q) => (float[2,3] new, float[2,3] kept) {{
            gated = Mul(h, p)
            new = Add(gated, q)
            kept = MatMul(new, w)
        }}>"""
    assert_same(graph(body, "last, all"), X)


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence <keepdims = 0> (x) y = SequenceAt(s, back)",
        "s = SplitToSequence(x, three) y = SequenceAt(s, one)",
        "s = SplitToSequence <axis = -1> (x, sizes) y = SequenceAt(s, one)",
        "s = SplitToSequence(x) t = SequenceErase(s, back) y = ConcatFromSequence <axis = 1> (t)",
        """s = SequenceConstruct(x, x) n = Neg(x) t = SequenceInsert(s, n, back)
        u = SequenceErase(t) y = ConcatFromSequence <axis = -1, new_axis = 1> (u)""",
        "s = SplitToSequence(x, three) n = SequenceLength(s) y = Gather(x, n)",
        """s = SplitToSequence(x, three)
        t = SequenceMap(s, w) <body = f (float[?,2,3] p, float[3,3] q) => (float[?,2,3] r) {
            r = MatMul(p, q) }>
        y = ConcatFromSequence <axis = 0> (t)""",
        """none = SequenceEmpty()
        s = Loop(three, yes, none) <body = f (int64 i, bool go, seq(float[2,3]) old)
                => (bool on, seq(float[2,3]) new) {
            on = Identity(go) row = Gather(x, i) new = SequenceInsert(old, row) }>
        y = ConcatFromSequence <axis = 1, new_axis = 1> (s)""",
    ],
)
def test_sequences(body):
    assert_same(graph(body, back=-2, sizes=ints(1, 2)), X)


@pytest.mark.parametrize("position", [0, 2, -1])
def test_a_position_in_a_sequence_may_be_an_input(position):
    model = graph("s = SplitToSequence(x) y = SequenceAt(s, at)", inputs=", int64 at")
    assert_same(model, {**X, "at": np.array(position)})


def test_a_sequence_is_no_output_and_has_no_element_past_its_end():
    with pytest.raises(ConversionError, match="ConcatFromSequence"):
        converted(graph("y = SplitToSequence(x)"))
    with pytest.raises(ConversionError, match="outside a sequence of 1"):
        converted(graph("s = SequenceConstruct(x) y = SequenceAt(s, one)"))


def test_segments_keep_a_sequence_on_the_host():
    body = "m = MatMul(x, w) s = SplitToSequence(m) y = ConcatFromSequence <axis = 1> (s)"
    model = graph(body, "float[1,8,3] y")
    segments = convert_segments(model, precision="float32", host=["ConcatFromSequence"])
    assert len(segments[1].causes) == 2
    np.testing.assert_allclose(segments.run(X)["y"], run_onnxruntime(model, X)[0], atol=1e-5)
