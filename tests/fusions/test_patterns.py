"""Activations and norms in the forms that exporters write, and near misses that must stay."""

import math

import pytest

from npubridge import ConversionError, register_fusion
from tests.support import Net, exact, fired, op_counts


def relu6(n, x, shift=3):
    return n.Clip(n.Add(x, shift), 0, 6)


def erf_gate(n, x, root=2**0.5):
    return n.Add(n.Erf(n.Div(x, root)), 1)


def tanh_gate(n, x, cubic=0.044715):
    return n.Add(n.Tanh(n.Mul(n.Add(x, n.Mul(n.Pow(x, 3), cubic)), math.sqrt(2 / math.pi))), 1)


def rms(n, x, axis=-1):
    return n.Div(x, n.Sqrt(n.Add(n.ReduceMean(n.Pow(x, 2), axes=[axis]), 1e-5)))


def centred(n, x):
    return n.Sub(x, n.ReduceMean(x, axes=[-1]))


# The rule, the number of ops that are left, and the graph.
SPELLINGS = [
    ("hard_swish", 1, lambda n, x: n.Mul(x, n.HardSigmoid(x, alpha=1 / 6))),
    ("hard_swish", 1, lambda n, x: n.Div(n.Mul(x, relu6(n, x)), 6)),
    ("hard_swish", 1, lambda n, x: n.Mul(n.Div(relu6(n, x), 6), x)),
    ("hard_swish", 1, lambda n, x: n.Mul(n.Div(x, 6), relu6(n, x))),
    ("hard_sigmoid", 4, lambda n, x: n.Div(relu6(n, x), 6)),
    ("swish", 2, lambda n, x: n.Mul(n.Sigmoid(x), x)),
    ("gelu", 1, lambda n, x: n.Mul(n.Mul(x, erf_gate(n, x)), 0.5)),
    ("gelu", 1, lambda n, x: n.Mul(n.Mul(x, 0.5), erf_gate(n, x))),
    ("gelu", 1, lambda n, x: n.Mul(x, n.Mul(0.5, tanh_gate(n, x)))),
    ("layer_norm", 7, lambda n, x: rms(n, centred(n, x))),
    ("layer_norm", 5, rms),
    ("layer_norm", 7, lambda n, x: rms(n, centred(n, x), axis=1)),
    ("inverse_root", 3, lambda n, x: n.Div(x, n.Sqrt(n.Exp(x)))),
    ("merge_clips", 0, lambda n, x: n.Min(n.Relu(x), 6)),
]
NEAR_MISSES = [
    ("hard_swish", lambda n, x: [n.Mul(x, n.HardSigmoid(x))]),
    ("hard_swish", lambda n, x: [n.Div(n.Mul(x, relu6(n, x, 2)), 6)]),
    ("hard_swish", lambda n, x: [n.Div(n.Mul(n.Tanh(x), relu6(n, x)), 6)]),
    ("hard_swish", lambda n, x: [gate := relu6(n, x), n.Div(n.Mul(x, gate), 6)]),
    ("hard_sigmoid", lambda n, x: [n.Div(relu6(n, x), 5)]),
    ("swish", lambda n, x: [n.Mul(x, n.Sigmoid(n.Mul(x, 2)))]),
    ("swish", lambda n, x: [gate := n.Sigmoid(x), n.Mul(x, gate)]),
    ("gelu", lambda n, x: [n.Mul(n.Mul(x, erf_gate(n, x, 1.4)), 0.5)]),
    ("gelu", lambda n, x: [n.Mul(n.Mul(x, tanh_gate(n, x, 0.05)), 0.5)]),
    ("layer_norm", lambda n, x: [n.Div(x, n.Sqrt(n.ReduceMean(n.Abs(x), axes=[-1])))]),
    ("merge_clips", lambda n, x: [y := n.Relu(x), n.Min(y, 1)]),
]


@pytest.mark.parametrize(("name", "count", "build"), SPELLINGS)
def test_spelling_is_recognised(name, count, build):
    net = Net()
    result = exact(net.model(build(net, net.Mul(net.input(2, 6, 9), net.input(2, 6, 9)))))
    assert fired(result)[name] == 1
    assert op_counts(result).total() == 1 + count


@pytest.mark.parametrize(("name", "build"), NEAR_MISSES)
def test_near_miss_is_left_alone(name, build):
    net = Net()
    assert not fired(exact(net.model(*build(net, net.input(2, 6, 9)))))[name]


@pytest.mark.parametrize("limits", [(0, 1e39), (0, 6), (-1, 1)])
def test_activation_joins_its_producer(limits):
    net = Net()
    y = net.Clip(net.conv(net.input(1, 3, 4, 4), 3, 4), limits[0], min(limits[1], 3.4e38))
    result = exact(net.model(y))
    assert (op_counts(result), fired(result)["fuse_activation"]) == ({"CONV_2D": 1}, 1)


def test_activation_stays_if_its_input_is_an_output():
    net = Net()
    y = net.conv(net.input(1, 3, 4, 4), 3, 4)
    assert op_counts(exact(net.model(net.Relu(y), y))) == {"CONV_2D": 1, "RELU": 1}


def test_relu_passes_a_max_pool_and_a_concat():
    net = Net()
    x = net.input(1, 3, 4, 4)
    pooled = net.MaxPool(net.conv(x, 3, 4), kernel_shape=[2, 2])
    joined = net.Concat(net.conv(x, 3, 2), net.conv(x, 3, 2), axis=1)
    result = exact(net.model(net.Relu(pooled), net.Relu(joined)))
    assert (op_counts(result)["RELU"], fired(result)["hoist_clip"]) == (0, 2)


def test_equal_ops_are_computed_once_and_dead_ones_never():
    net = Net()
    x = net.input(3, 4)
    net.Softmax(x)
    result = exact(net.model(net.Sub(net.Tanh(net.Add(x, 2)), net.Abs(net.Tanh(net.Add(x, 2))))))
    assert op_counts(result) == {"ADD": 1, "TANH": 1, "ABS": 1, "SUB": 1}
    assert fired(result)["common_subexpression"] == 2


def test_ops_with_other_constants_are_not_equal():
    net = Net()
    x = net.input(3, 4)
    assert op_counts(exact(net.model(net.Add(x, 2), net.Add(x, 3)))) == {"ADD": 2}


def log_of_exp():
    net = Net()
    return net.model(net.Tanh(net.Log(net.Exp(net.input(3, 4)), name="logarithm")))


def test_users_fusion_fires_and_is_reported():
    @register_fusion("log")
    def cancel_exp(b, op):
        """The log of an exp is its input."""
        return op.inputs[0].inputs[0] if op.inputs[0].op == "exp" else None

    result = exact(log_of_exp())
    assert op_counts(result) == {"TANH": 1}
    (entry,) = result.report.fusions
    assert (entry.name, entry.count, entry.summary) == ("cancel_exp", 1, cancel_exp.__doc__)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b, op: b.reshape(op.inputs[0], [-1]), "'mine'.*must keep the shape"),
        (lambda b, op: b.like(op), "'mine' keeps firing at node 'logarithm'"),
        (lambda b, op: b.mul(op, 2), "'mine'.*'logarithm'.*reads the op that it replaces"),
        (lambda b, op: op.inputs[0].value, "'logarithm', in rule 'mine'"),
        (lambda b, op: False, "'mine' returned False.*'logarithm'"),
    ],
)
def test_faulty_fusion_is_named(function, message):
    register_fusion("log", name="mine")(function)
    with pytest.raises(ConversionError, match=message):
        exact(log_of_exp())


def test_a_users_fusion_replaces_the_built_in_one_of_its_name():
    net = Net()
    x = net.input(2, 3)
    model = net.model(net.Mul(x, net.Sigmoid(x)))
    assert fired(exact(model))["swish"] == 1
    register_fusion("mul", name="swish")(lambda b, op: None)
    assert not fired(exact(model))["swish"]


def test_a_name_of_another_users_fusion_and_an_unknown_op_are_refused():
    register_fusion("mul", name="swish")(lambda b, op: None)
    with pytest.raises(ConversionError, match="already"):
        register_fusion("mul", name="swish")(lambda b, op: None)
    with pytest.raises(ConversionError, match=r"unknown ops \['Conv'\].*'conv'"):
        register_fusion("Conv")(lambda b, op: None)
