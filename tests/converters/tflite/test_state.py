"""Recurrent operators, variables and control flow, over several runs in a row."""

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from npubridge.frontend.readers import read_model
from npubridge.frontend.readers.tflite import read_tflite
from tests.converters.tflite.files import RELU, TANH, File, checked, feeds_for, table
from tests.support import op_counts

BATCH, STEPS, WIDTH, UNITS = 2, 3, 4, 5
SEQUENCE_LSTM = {"options": "UnidirectionalSequenceLSTM", "fusedActivationFunction": TANH}


def lstm_weights(f, coupled=False, peepholes=False, projection=0):
    def gates(*shape):
        return [None if coupled else f.normal(*shape), *(f.normal(*shape) for _ in range(3))]

    return [
        *gates(UNITS, WIDTH),
        *gates(UNITS, projection or UNITS),
        *(gates(UNITS)[:3] if peepholes else [None] * 3),
        *gates(UNITS),
        *([f.normal(projection, UNITS), f.normal(projection)] if projection else [None] * 2),
    ]


def lstm(name, shape, norms=False, variant=None, **fields):
    f, variant = File(), variant or {}
    states = [f.variable(BATCH, n) for n in (variant.get("projection", UNITS), UNITS)]
    gains = [f.normal(UNITS) if norms else None for _ in range(4)]
    return f.finish(
        f.op(name, f.input(*shape), *lstm_weights(f, **variant), *states, *gains, **fields)
    )


def plain_lstm(time_major=False):
    shape = (STEPS, BATCH, WIDTH) if time_major else (BATCH, STEPS, WIDTH)
    options = {"timeMajor": time_major, "cellClip": 1.5, **SEQUENCE_LSTM}
    return lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", shape, **options)


@pytest.mark.parametrize("time_major", [False, True])
def test_a_plain_lstm_keeps_its_state_inside_the_file(time_major, tmp_path):
    result = checked(plain_lstm(time_major), tmp_path)
    assert op_counts(result) == {"UNIDIRECTIONAL_SEQUENCE_LSTM": 1}
    assert len(result.report.inputs) == 1
    assert result.report.outputs[0].snr_db > 90
    assert result.report.ops[0].macs == BATCH * STEPS * 4 * UNITS * (WIDTH + UNITS)


def test_a_float_lstm_is_quantized_without_cutting_its_state_to_what_follows(tmp_path):
    f = plain_lstm()
    f.finish(f.op("RELU", f.graph.outputs[0]))
    samples = feeds_for(f.content(), 60, seed=2)
    result = checked(f, tmp_path, 22, "ethos-u", precision="int8", calibration=samples)
    assert op_counts(result)["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 1


def test_an_integer_lstm_gives_the_very_same_values(tmp_path):
    f, hidden = File(), {"dtype": "int8", "scale": 0.007, "zero": 3}
    x = f.input(BATCH, STEPS, WIDTH, dtype="int8", scale=0.02, zero=-5)
    weights = [f.weights(UNITS, width) for width in (WIDTH, UNITS) for _ in range(4)]
    biases = [
        f.constant(f.random.integers(-999, 999, UNITS, np.int32), scale=2e-4) for _ in range(4)
    ]
    states = (
        f.variable(BATCH, UNITS, **hidden),
        f.variable(BATCH, UNITS, dtype="int16", scale=2**-12),
    )
    operands = (x, *weights, *[None] * 3, *biases, None, None, *states, *[None] * 4)
    f.finish(
        f.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, out=[f.tensor(**hidden)], **SEQUENCE_LSTM)
    )
    f.graph.operators[0].intermediates = [
        *(f.tensor([0]) for _ in range(4)),
        f.tensor([0], **hidden),
    ]
    result = checked(f, tmp_path, target="ethos-u", precision="int8", io_dtype="int8")
    assert op_counts(result) == {"UNIDIRECTIONAL_SEQUENCE_LSTM": 1}


@pytest.mark.parametrize(
    ("norms", "variant"),
    [(True, {"peepholes": True}), (False, {"coupled": True}), (False, {"projection": 6})],
)
def test_other_lstms_get_their_state_as_inputs_and_outputs(norms, variant, tmp_path):
    options = {"cellClip": 1.5, "projClip": 0.8, **SEQUENCE_LSTM}
    f = lstm("UNIDIRECTIONAL_SEQUENCE_LSTM", (BATCH, STEPS, WIDTH), norms, variant, **options)
    report = checked(f, tmp_path).report
    assert (len(report.inputs), len(report.outputs)) == (3, 3)
    assert "start them at zero" in " ".join(report.notes)


def test_one_step_of_an_lstm(tmp_path):
    checked(lstm("LSTM", (BATCH, WIDTH), options="LSTM", fusedActivationFunction=TANH), tmp_path)


@pytest.mark.parametrize("merged", [False, True])
def test_bidirectional_lstm(merged, tmp_path):
    f = File()
    states = [f.variable(BATCH, UNITS) for _ in range(4)]
    operands = (f.input(STEPS, BATCH, WIDTH), *lstm_weights(f), *lstm_weights(f), *states)
    options = {"options": "BidirectionalSequenceLSTM", "fusedActivationFunction": TANH}
    name = "BIDIRECTIONAL_SEQUENCE_LSTM"
    results = f.op(name, *operands, *[None] * 9, out=2 - merged, mergeOutputs=merged, **options)
    checked(f.finish(results), tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [("RNN", "RNN", (BATCH,)), ("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN", (BATCH, STEPS))],
)
def test_rnn(name, options, shape, tmp_path):
    f = File()
    weights = f.normal(UNITS, WIDTH), f.normal(UNITS, UNITS), f.normal(UNITS)
    operands = f.input(*shape, WIDTH), *weights, f.variable(BATCH, UNITS)
    checked(
        f.finish(f.op(name, *operands, options=options, fusedActivationFunction=TANH)), tmp_path
    )


def svdf():
    f = File()
    weights = f.normal(2 * UNITS, WIDTH), f.normal(2 * UNITS, STEPS), f.normal(UNITS)
    operands = f.input(BATCH, WIDTH), *weights, f.variable(BATCH, 2 * UNITS * STEPS)
    return f.finish(f.op("SVDF", *operands, options="SVDF", rank=2, fusedActivationFunction=RELU))


def test_svdf_is_calibrated_on_its_own_state(tmp_path):
    f = svdf()
    checked(f, tmp_path)
    checked(f, tmp_path, 25, precision="int8", calibration=feeds_for(f.content(), 60, seed=2))


def test_integer_svdf(tmp_path):
    f = File()
    x, features = f.input(1, WIDTH, dtype="int8", scale=0.02), f.weights(UNITS, WIDTH)
    times = f.weights(UNITS, STEPS, dtype="int16")
    bias = f.constant(f.random.integers(-9999, 9999, UNITS, np.int32), scale=1e-5)
    state = f.variable(1, UNITS * STEPS, dtype="int16", scale=1e-3)
    options = {"options": "SVDF", "rank": 1, "fusedActivationFunction": RELU}
    out = [f.tensor(dtype="int8", scale=0.1, zero=-20)]
    f.finish(f.op("SVDF", x, features, times, bias, state, out=out, **options))
    checked(f, tmp_path, 28, precision="int8")


def streaming(start):
    """A window of the last frames in a resource variable, times a weight in another."""
    f = File()
    setup = File(f)

    def handle(file, name):
        return file.op(
            "VAR_HANDLE", options="VarHandle", container="", sharedName=name, out="resource"
        )

    setup.op("ASSIGN_VARIABLE", handle(setup, "window"), np.full((3, 2), start, np.float32), out=[])
    setup.op("ASSIGN_VARIABLE", handle(setup, "gain"), np.float32([2, -3]), out=[])
    f.op("CALL_ONCE", options="CallOnce", initSubgraphIndex=setup.index, out=[])
    window = handle(f, "window")
    past = f.op("READ_VARIABLE", window, out=[f.tensor((3, 2))])
    frames = f.op("CONCATENATION", past, f.input(1, 2), options="Concatenation")
    f.op("ASSIGN_VARIABLE", window, f.op("SLICE", frames, [1, 0], [3, 2]), out=[])
    gain = f.op("READ_VARIABLE", handle(f, "gain"), out=[f.tensor((2,))])
    return f.finish(f.op("MUL", frames, gain, options="Mul"))


def test_a_resource_variable_becomes_state_or_a_weight(tmp_path):
    report = checked(streaming(0), tmp_path).report
    assert [port.name for port in report.inputs[1:]] == ["window"]
    assert [port.name for port in report.outputs[1:]] == ["window_next"]


def test_a_state_that_does_not_start_at_zero_says_so(tmp_path):
    graph = read_tflite(streaming(1.5).save(tmp_path))
    np.testing.assert_array_equal(graph.first_state["window"], np.full((3, 2), 1.5))
    assert "['window'] are not zero" in graph.notes[0]


def test_a_variable_that_one_signature_writes_and_another_reads_is_state_in_both(tmp_path):
    f = File()
    setup, reading = File(f), File(f)

    def handle(file):
        return file.op("VAR_HANDLE", options="VarHandle", sharedName="kept", out="resource")

    setup.op("ASSIGN_VARIABLE", handle(setup), np.ones((1, 3), np.float32), out=[])
    for each in (f, reading):
        each.op("CALL_ONCE", options="CallOnce", initSubgraphIndex=setup.index, out=[])
    x = f.input(1, 3, name="x")
    f.op("ASSIGN_VARIABLE", handle(f), f.op("SIN", x, out=[f.tensor((1, 3))]), out=[])
    f.finish(f.op("NEG", x))
    kept = reading.op("READ_VARIABLE", handle(reading), out=[reading.tensor((1, 3))])
    reading.finish(reading.op("ADD", reading.input(1, 3, name="x"), kept))
    f.root.signatureDefs = [
        table("SignatureDef", signatureKey=key, subgraphIndex=each.index)
        for key, each in (("write", f), ("read", reading))
    ]
    (path := tmp_path / "two.tflite").write_bytes(f.content())
    feed = {"x": np.float32([[1, 2, 3]]), "kept": np.float32([[5, 6, 7]])}
    for key, wanted in (
        ("write", [-feed["x"], np.sin(feed["x"])]),
        ("read", [[[6, 8, 10]], feed["kept"]]),
    ):
        result = convert_subgraph(read_model(path, signature=key), precision="float32")
        assert result.report.inputs[1].state == result.report.outputs[1].name
        np.testing.assert_allclose([*result.run(feed).values()], wanted, 1e-6)


def applying(parent, name):
    inner = File(parent)
    return inner.finish(inner.op(name, inner.input(2, 3))).index


def test_if_on_a_condition_of_the_input(tmp_path):
    f = File()
    branches = {"thenSubgraphIndex": applying(f, "SIN"), "elseSubgraphIndex": applying(f, "ABS")}
    f.finish(f.op("IF", f.input(1, dtype="bool"), f.input(2, 3), options="If", **branches))
    assert op_counts(checked(f, tmp_path))["SELECT_V2"] == 1


def test_a_composite_is_its_decomposition(tmp_path):
    f = File()
    fields = {"name": "acme.wave", "decompositionSubgraphIndex": applying(f, "SIN")}
    fields |= {"compositeAttributes": [0], "out": [f.tensor((2, 3))]}
    f.finish(f.op("STABLEHLO_COMPOSITE", f.input(2, 3), options="StableHLOComposite", **fields))
    assert op_counts(checked(f, tmp_path)) == {"SIN": 1}


def looping(first):
    f = File()
    condition, body = File(f), File(f)
    step, _ = condition.input(dtype="int32"), condition.input(2, 3)
    condition.finish(condition.op("LESS", step, np.int32(4), out="bool"))
    step = body.op("ADD", body.input(dtype="int32"), np.int32(1), options="Add", out="int32")
    body.finish([step, body.op("SIN", body.input(2, 3))])
    indices = {"condSubgraphIndex": condition.index, "bodySubgraphIndex": body.index}
    out = [f.tensor(dtype="int32"), f.tensor()]
    return f.finish(f.op("WHILE", first(f), f.input(2, 3), options="While", out=out, **indices)[1])


def test_while_of_constant_length_is_unrolled(tmp_path):
    assert op_counts(checked(looping(lambda f: np.int32(1)), tmp_path)) == {"SIN": 3}


def test_while_of_unknown_length_is_refused(tmp_path):
    path = looping(lambda f: f.input(dtype="int32")).save(tmp_path)
    with pytest.raises(ConversionError, match="number of steps depends on the input"):
        convert_subgraph(path, "xnnpack", precision="float32")
