"""Matrix products, attention and recurrent layers."""

import numpy as np
import pytest

from tests.converters.onnx.cases import (
    assert_op,
    assert_refused,
    floats,
    one_op,
    op_names,
    run_file,
    run_onnxruntime,
)

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@pytest.mark.parametrize("live", [1, 2])
@pytest.mark.parametrize(
    ("left", "right"),
    [((3,), (3,)), ((2, 4, 3), (3,)), ((3,), (2, 3, 4)), ((2, 1, 4, 3), (5, 3, 2))],
)
def test_matmul(left, right, live):
    assert_op("MatMul", floats(*left), floats(*right), live=live)


def test_gemm():
    options = {"alpha": 0.5, "beta": 2.0, "transA": 1, "transB": 1}
    assert_op("Gemm", floats(3, 2), floats(4, 3), floats(2, 1), **options)


@pytest.mark.parametrize("extents", [(2, 3, 4, 5), (3, 3, 3, 3)])
@pytest.mark.parametrize(
    "equation",
    ["abc,adc->abd", "cb,ba", "ab,c->cab", "aab->ba", "abc,cd,ad->b", "abc->", "...b,bc->c..."],
)
def test_einsum(equation, extents):
    terms = equation.split("->")[0].replace("...", "da").split(",")
    operands = [floats(*(extents["abcd".index(label)] for label in term)) for term in terms]
    assert_op("Einsum", *operands, live=2, equation=equation)


@pytest.mark.parametrize("equation", ["ab,bc", "abc", "ab->aa", "ab->c", "a1"])
def test_a_wrong_equation_is_refused(equation):
    assert_refused("(equation|does not fit|label)", "Einsum", floats(2, 3), equation=equation)


@pytest.mark.parametrize("options", [{}, {"is_causal": 1}, {"softcap": 2.0, "scale": 0.3}])
def test_attention_with_shared_key_heads(options):
    operands = floats(2, 5, 12), floats(2, 5, 6), floats(2, 5, 8)
    assert_op("Attention", *operands, live=3, opset=23, q_num_heads=4, kv_num_heads=2, **options)


def test_attention_with_a_computed_mask():
    mask = (floats(3, 5) > 0) | (np.arange(5) == 2)
    operands = floats(1, 2, 3, 4), floats(1, 2, 5, 4), floats(1, 2, 5, 6), mask
    assert_op("Attention", *operands, live=4, opset=23)


def test_unmasked_attention_is_two_products_and_a_softmax():
    model, _ = one_op("Attention", *floats(3, 1, 2, 3, 4), live=3, opset=23)
    assert [name for name in op_names(model) if name != "view"] == [
        "mul",
        "matmul",
        "softmax",
        "matmul",
    ]


def layer(op_type, sides, lengths=None):
    """Five steps of a batch of two, with three features and four units."""
    rows = 4 * GATES[op_type]
    weights = floats(sides, rows, 3), floats(sides, rows, 4), floats(sides, 2 * rows)
    memory = [-floats(sides, 2, 4), floats(sides, 12)] if op_type == "LSTM" else []
    operands = [floats(5, 2, 3), *weights, lengths, floats(sides, 2, 4), *memory]
    return operands, {"hidden_size": 4, "outputs": 3 if memory else 2}


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [None, np.int32([3, 5])])
def test_recurrent_layers(op_type, direction, lengths):
    operands, options = layer(op_type, 2 if direction == "bidirectional" else 1, lengths)
    assert_op(op_type, *operands, direction=direction, **options)


@pytest.mark.parametrize(
    ("op_type", "variant"),
    [
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        ("LSTM", {"input_forget": 1, "clip": 0.7}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Tanh", "LeakyRelu"],
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.4],
            },
        ),
    ],
)
def test_recurrent_variants(op_type, variant):
    operands, options = layer(op_type, 1)
    assert_op(op_type, *operands, **options, **variant)


def test_batch_first_layout():
    operands, options = layer("GRU", 2)
    options["direction"] = "bidirectional"
    all_states, last = run_onnxruntime(*one_op("GRU", *operands, **options))
    operands[0], operands[5] = operands[0].swapaxes(0, 1), operands[5].swapaxes(0, 1)
    got = run_file(*one_op("GRU", *operands, layout=1, **options))
    np.testing.assert_allclose(got[0], all_states.transpose(2, 0, 1, 3), atol=1e-5)
    np.testing.assert_allclose(got[1], last.swapaxes(0, 1), atol=1e-5)


def test_an_endless_sequence_is_refused():
    operands = floats(10_000, 1, 1), floats(1, 1, 1), floats(1, 1, 1)
    assert_refused("shorter sequence", "RNN", *operands, hidden_size=1)
