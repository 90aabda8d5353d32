"""Each op's gradient, against finite differences of its value."""

import numpy as np
import pytest

from npubridge.ir.gradients import _RULES, backward, has_gradient, through_clamp
from npubridge.ir.ops import SPECS, evaluate
from npubridge.ir.tensor import Tensor, constant
from npubridge.quantize.sensitivity import backward_passes
from npubridge.tflite.lstm import Layer
from tests.support import Net, prepared, random_feeds

IMAGE, STEP = (2, 4, 7, 6), 1e-5


def pool(op, **attributes):
    return lambda n, x: getattr(n, op)(x, kernel_shape=[3, 2], strides=[2, 1], **attributes)


def resize(mode, places="half_pixel"):
    sizes = [2, 4, 14, 12]
    return lambda n, x: n.Resize(x, "", "", sizes, mode=mode, coordinate_transformation_mode=places)


GRAPHS = [
    lambda n, x: n.Relu(n.conv(x, 4, 5, (3, 2), 2, [1, 0, 1, 1])),
    lambda n, x: n.conv(x, 4, 6, 3, p=2, group=2, dilations=[2, 2]),
    lambda n, x: n.conv(x, 4, 4, 3, 2, 1, group=4),
    lambda n, x: n.conv(x, 4, 8, 3, group=4),
    lambda n, x: n.ConvTranspose(x, n.normal(4, 3, 3, 3), strides=[2, 2]),
    lambda n, x: n.ConvTranspose(x, n.normal(4, 3, 4, 4), strides=[2, 2], pads=[1] * 4),
    pool("MaxPool", auto_pad="SAME_UPPER"),
    pool("AveragePool"),
    pool("AveragePool", auto_pad="SAME_UPPER"),
    resize("linear"),
    resize("linear", "align_corners"),
    resize("nearest"),
    lambda n, x: n.MatMul(x, n.normal(6, 3)),
    lambda n, x: n.MatMul(x, n.Transpose(n.Tanh(x), perm=[0, 1, 3, 2])),
    lambda n, x: n.MatMul(x, n.input(1, 4, 6, 3)),
    lambda n, x: n.Softmax(x),
    lambda n, x: n.ReduceProd(n.Relu(x), [1]),
    lambda n, x: n.CumSum(x, np.int64(2)),
    lambda n, x: n.TopK(x, [3], outputs=2)[0],
    lambda n, x: n.HardSwish(n.Mul(x, 3)),
    lambda n, x: n.LogSoftmax(x),
    lambda n, x: n.Sub(n.ReduceMax(x, [2]), n.Mul(n.ReduceMin(x, [3]), n.ReduceSum(x, [1]))),
    lambda n, x: n.LayerNormalization(x, n.normal(6)),
    lambda n, x: n.Div(n.Gelu(x), n.Add(n.Exp(x), n.Sigmoid(x))),
    lambda n, x: n.Max(n.PRelu(x, n.normal(4, 1, 1)), n.ReduceMean(n.HardSwish(x), [2])),
    lambda n, x: n.Concat(n.Slice(x, [5], [0], [2], [-2]), n.Tile(x, [1, 1, 2, 1]), axis=2),
    lambda n, x: n.Pad(n.Pad(x, [0, 0, 1, 2] * 2, mode="reflect"), [0, 0, 1, 0] * 2, 1.5),
    lambda n, x: n.Gather(x, [3, 0, 3], axis=2),
    lambda n, x: n.Gather(x, n.ArgMax(n.input(3, 7), axis=1, keepdims=0), axis=2),
    lambda n, x: n.Where(n.Greater(x, 0), n.Sin(x), n.Abs(x)),
    lambda n, x: n.DepthToSpace(x, blocksize=2),
]


def ops_with_operands(build):
    net = Net(20)
    model = net.model(build(net, net.input(*IMAGE)))
    program = prepared(model, "xnnpack", precision="float32")[1].program
    (feed,) = random_feeds(model, 1)
    values = {x: feed[name] for name, x in program.inputs.items()}
    for op in program.ops():
        inputs = [x.value if x.is_constant else values[x] for x in op.inputs]
        values[op] = evaluate(op.op, inputs, op.attrs, op.dtype)
        yield op, inputs, values[op]


@pytest.mark.parametrize("build", GRAPHS)
def test_a_gradient_predicts_the_effect_of_a_small_change(build):
    random = np.random.default_rng(0)
    for op, inputs, result in ops_with_operands(build):
        for index, x in enumerate(op.inputs):
            if x.is_constant or not x.dtype == op.dtype == "float32":
                continue
            weights, change = random.normal(size=op.shape), random.normal(size=x.shape)
            moved = (
                [*inputs[:index], inputs[index] + step * change, *inputs[index + 1 :]]
                for step in (STEP, -STEP)
            )
            above, below = (evaluate(op.op, each, op.attrs, "float64") for each in moved)
            effects = weights * (above - below) / (2 * STEP)
            gradient = through_clamp(op, result, weights.astype(np.float32))
            predicted = (backward(op, index, inputs, result, gradient) * change).sum()
            assert predicted == pytest.approx(effects.sum(), abs=0.01 * np.linalg.norm(effects)), op


LSTMS = ("lstm", "quantized_lstm")


def test_every_op_of_a_file_has_a_rule():
    """Ops that give integers pass no gradient on, and the others here never reach calibration."""
    written = {name for name, spec in SPECS.items() if spec.encode}
    lacking = {name for name in written if not has_gradient(name)}
    assert lacking == {"arg_max", "arg_min", "top_indices", "lookup"}


def test_every_rule_is_checked():
    """A source's scale rounds, and tests of caches cover the writes."""
    checked = {op.op for build in GRAPHS for op, *_ in ops_with_operands(build)}
    assert _RULES.keys() - checked <= {"pin", "write", "update_slice", "blend", *LSTMS}


@pytest.mark.parametrize("time_major", [False, True])
def test_the_gradient_of_an_lstm_predicts_a_small_change(time_major):
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.normal(size=shape).astype(np.float32)

    parts = ([constant(normal(*shape)) for _ in range(4)] for shape in ((5, 3), (5, 5), (5,)))
    attrs = {"layer": Layer(*parts, time_major, 0.0, None)}
    op = Tensor("lstm", (2, 4, 5), "float32", (), attrs)
    x, change, weights = normal(2, 4, 3), normal(2, 4, 3) * 1e-3, normal(2, 4, 5)
    above, below = (evaluate("lstm", [x + each], attrs, "float32") for each in (change, -change))
    predicted = (backward(op, 0, [x], above, weights) * change).sum()
    assert predicted == pytest.approx(((above - below) * weights).sum() / 2, rel=0.02)


def test_a_pass_that_stops_early_gives_the_same_gradients():
    net = Net(20)
    stem = net.conv(net.input(*IMAGE), 4, 4, 3, p=1)
    model = net.model(net.Add(net.Sigmoid(net.Tanh(stem)), stem))
    program = prepared(model, "xnnpack", precision="float32")[1].program
    feeds = random_feeds(model, 1)
    (tanh,) = (op for op in program.ops() if op.op == "tanh")
    levels = dict.fromkeys(program.outputs, 1.0)
    whole, part = (
        {
            visit.op: visit.gradient
            for visit in next(backward_passes(program, feeds, levels, list, until))
            if visit.op.op in ("conv", "tanh")
        }
        for until in (None, [tanh])
    )
    assert len(whole) == 2
    assert list(part) == [tanh]
    np.testing.assert_array_equal(part[tanh], whole[tanh])
