"""Which operators run where, why, and how users steer that."""

import numpy as np
import pytest

from npubridge import (
    Constraint,
    ConversionError,
    convert_subgraph,
    get_target,
    register_target,
    rule,
    targets,
)
from npubridge.tflite.runtime import Session
from tests.support import (
    Net,
    assert_acyclic,
    exact,
    fired,
    on_npu,
    op_counts,
    oracle,
    quantized,
    random_feeds,
)


def chain(*blocks):
    """Convolutions of these widths, or a product for 0, with a LogSoftmax between them."""
    net, depth = Net(), 16
    y = net.input(1, depth, 16, 16)
    for index, width in enumerate(blocks):
        y = net.LogSoftmax(y, axis=1, name=f"cut{index}") if index else y
        # The small factor keeps the values within the range of the integer LOG_SOFTMAX.
        y = net.Mul(net.conv(y, depth, width, k=3, p=1) if width else y, 0.3)
        depth = width or depth
    return net.model(y)


def places(result):
    assert_acyclic(result.report)
    return [op.subgraph for op in result.report.ops]


def convert(model, target="apu-legacy", **options):
    return quantized(model, target, 15, random_feeds(model, 2), **options)


def test_refused_op_splits_the_graph_and_is_explained():
    result = convert(chain(16, 16))
    assert places(result) == [0, None, 1]
    (op,) = result.report.cpu_ops
    assert (op.sources, op.reason) == (("cut1",), "apu-legacy has no LOG_SOFTMAX")
    assert "cut1" in str(result.report)
    assert result.report.npu_mac_share == 1


def test_island_that_cannot_pay_for_its_crossings_is_dropped():
    result = convert(chain(16, 0, 16))
    assert places(result) == [0, None, None, None, 1]
    assert "too little work" in result.report.ops[2].reason


def test_nnapi_keeps_the_three_subgraphs_with_most_ops():
    net = Net()
    y = net.input(1, 16, 16, 16)
    for kernels in ([3, 3], [7], [3, 3], [3, 3]):
        for k in kernels:
            y = net.Relu(net.Mul(net.conv(y, 16, 16, k=k, p=k // 2), 0.3))
        y = net.LogSoftmax(y, axis=1)
    model = net.model(y)
    legacy, current = (
        [op for op in convert(model, name).report.ops if op.op == "CONV_2D"]
        for name in ("apu-legacy", "apu")
    )
    assert [op.subgraph for op in legacy] == [0, 0, None, 1, 1, 2, 2]
    assert "3 largest" in legacy[2].reason
    assert [op.subgraph for op in current] == [0, 0, 1, 2, 2, 3, 3]


def test_edgetpu_runs_only_its_first_subgraph():
    result = convert(chain(8, 32), "edgetpu")
    first, *others = places(result)
    assert (first, set(others)) == (0, {None})
    assert "follows a CPU op" in result.report.ops[-1].reason
    assert result.report.npu_mac_share == pytest.approx(1 / 3)


def test_branch_beside_a_cpu_op_does_not_close_a_cycle():
    net = Net()
    y = net.conv(net.input(1, 16, 16, 16), 16, 16, k=3, p=1)
    joined = net.Add(net.LogSoftmax(y, axis=1), net.conv(y, 16, 16, k=3, p=1))
    model = net.model(net.conv(joined, 16, 16, k=3))
    assert places(convert(model)) == [0, None, 0, 1, 1]
    convs = [op for op in convert(model, "edgetpu").report.ops if op.op == "CONV_2D"]
    assert [op.subgraph for op in convs] == [0, 0, None]


def test_integers_between_cpu_ops_do_not_open_a_subgraph():
    net = Net()
    x = net.input(1, 16, 16, 16)
    indices = net.Cast(net.Less(net.input(16), 0), to=6)
    shift = net.Gather(net.normal(2, 1, 1), indices)
    y = net.conv(net.Add(net.conv(x, 16, 16, k=3), shift), 16, 16, k=3)
    report = quantized(net.model(y), "apu", 15, io_dtype="float32").report
    assert (report.subgraphs, report.npu_mac_share) == (1, 1)


def test_min_subgraph_size():
    result = convert(chain(16, 16), min_subgraph_size=2)
    assert places(result) == [None] * 3
    assert "only 1 of the 2 ops" in result.report.ops[0].reason


def test_strict_names_what_would_leave():
    with pytest.raises(ConversionError, match=r"(?s)strict.*LOG_SOFTMAX.*cut1.*has no LOG_SOFTMAX"):
        convert(chain(16, 16), strict=True)


@pytest.fixture
def model():
    net = Net()
    y = net.Relu(net.conv(net.input(1, 16, 16, 16), 16, 16, k=3, name="head"), name="relu")
    y = net.MaxPool(y, kernel_shape=[2, 2], name="pool")
    return net.model(net.conv(y, 16, 16, k=3, name="tail"))


@pytest.mark.parametrize("selector", ["pool", "MaxPool", "MAX_POOL_2D"])
def test_cpu_changes_the_plan_and_not_the_file(model, selector):
    result = convert(model, cpu=[selector])
    assert places(result) == [0, None, 1]
    assert "on request" in result.report.ops[1].reason
    # Only the metadata, which records the arguments, may differ.
    plain, (feed,) = convert(model), random_feeds(model, 1)
    assert [op.op for op in result.report.ops] == [op.op for op in plain.report.ops]
    np.testing.assert_equal(result.run(feed), plain.run(feed))


def test_cpu_finds_a_node_that_was_fused(model):
    assert places(convert(model, cpu=["relu"])) == [None, 0, 0]


@pytest.mark.parametrize("target", ["apu", "edgetpu", "ethos-u"])
def test_keep_float_changes_the_file(model, target):
    result = convert(model, target, keep_float=["tail"], io_dtype="float32")
    convs = [op for op in result.report.ops if op.op == "CONV_2D"]
    assert [op.dtype for op in convs] == ["int8", "float32"]
    assert convs[1].device == ("npu" if target == "apu" else "cpu")


@pytest.mark.parametrize("argument", ["cpu", "keep_float"])
def test_unknown_selector_is_refused(model, argument):
    with pytest.raises(ConversionError, match=f"`{argument}` names .'tial'."):
        convert(model, **{argument: ["tial"]})


def test_cuts_compose_to_the_whole(model):
    front = convert_subgraph(model, precision="float32", outputs=["relu:0"])
    back = convert_subgraph(model, precision="float32", inputs=["relu:0"])
    assert op_counts(front) == {"TRANSPOSE": 2, "CONV_2D": 1}
    assert op_counts(back) == {"TRANSPOSE": 2, "MAX_POOL_2D": 1, "CONV_2D": 1}
    (feed,) = random_feeds(model, 1)
    wanted = oracle(model, [feed])[0]["tail:0"]
    np.testing.assert_allclose(back.run(front.run(feed))["tail:0"], wanted, atol=1e-5)


@pytest.mark.parametrize("target", ["apu", "xnnpack"])
def test_float16_weights_are_placed_with_their_reader(target):
    net = Net()
    y = net.conv(net.CumSum(net.input(1, 16, 16, 16), np.int64(2)), 16, 16, k=3)
    y = net.Mul(net.Pow(net.Abs(y), 0.5 + abs(net.normal(16, 1, 1))), 2)
    result = convert_subgraph(net.model(y), target, precision="float16", io_layout="nhwc")
    ops = result.report.ops
    for op in ops:
        assert all(ops[i].subgraph == op.subgraph for i in op.reads if ops[i].op == "DEQUANTIZE")
    if target == "xnnpack":
        assert {i for i, op in enumerate(ops) if op.device == "npu"} == Session(
            result.tflite
        ).delegated()


SMALL_POOLS = Constraint(
    "MAX_POOL_2D",
    "the window must be at most 3",
    lambda op: op.options["filterHeight"] <= 3,
    "Shrink it.",
)


@rule("max_pool")
def pool_twice(b, op):
    """A 5x5 max pool is two of 3x3."""
    if op.attrs["kernel"] != (5, 5) or op.attrs["strides"] != (1, 1):
        return None
    return b.like(op, b.like(op, kernel=(3, 3)), kernel=(3, 3))


def wide_pool():
    net = Net()
    return net.model(net.MaxPool(net.conv(net.input(1, 3, 8, 8), 3, 4), kernel_shape=[5, 5]))


def test_own_constraint_explains_itself():
    mine = get_target("apu").derive("mine", constraints=[SMALL_POOLS])
    (op,) = convert(wide_pool(), mine).report.cpu_ops
    assert (op.op, op.reason, op.remedy) == ("MAX_POOL_2D", SMALL_POOLS.reason, "Shrink it.")
    assert not convert(wide_pool(), "apu").report.cpu_ops


def test_own_rule_fires_only_where_the_op_is_refused():
    apu = get_target("apu")
    mine = apu.derive("mine", constraints=[SMALL_POOLS], rewrites=[pool_twice])
    for result in (on_npu(wide_pool(), mine), exact(wide_pool(), mine)):
        assert (op_counts(result)["MAX_POOL_2D"], fired(result)["pool_twice"]) == (2, 1)
    assert not fired(convert(wide_pool(), apu.derive("lax", rewrites=[pool_twice])))["pool_twice"]


def test_registered_target_is_known_by_name(monkeypatch):
    monkeypatch.setattr(targets, "_REGISTERED", {})
    mine = register_target(get_target("APU").derive("Mine", without_ops=["MAX_POOL_2D"]))
    assert convert(wide_pool(), "MINE").report.cpu_ops[0].reason == "mine has no MAX_POOL_2D"
    with pytest.raises(ConversionError, match="already"):
        register_target(mine)


def test_registered_target_hides_a_built_in_one(monkeypatch):
    monkeypatch.setattr(targets, "_REGISTERED", {})
    mine = register_target(get_target("ethos-u").derive("ethos-u85", without_ops=["TANH"]))
    assert get_target("Ethos-U85") is mine


@pytest.mark.parametrize(
    ("given", "name"),
    [("edge-tpu", "edgetpu"), ("Ethos_U", "ethos-u"), ("EthosU85", "ethos-u85")],
)
def test_names_may_differ_in_case_and_separators(given, name):
    assert get_target(given).name == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"without_ops": ["Conv"]}, "has no ops"),
        ({"precisions": ("int4",)}, "int4"),
        ({"max_subgraph": 1}, "max_subgraph.*max_subgraphs"),
        ({"rewrites": [lambda b, op: None]}, "@rule"),
        ({"constraints": [Constraint("Conv", "never", lambda op: False)]}, "Conv"),
    ],
)
def test_faulty_target_is_refused(arguments, message):
    with pytest.raises(ConversionError, match=message):
        get_target("apu").derive("mine", **arguments)
