"""Users' converters: registering them, plug-ins, and the page that explains both."""

import inspect
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from npubridge import (
    Builder,
    ConversionError,
    Graph,
    convert_subgraph,
    get_target,
    limits,
    plugins,
    register_converter,
)
from npubridge.converters.common import arithmetic
from npubridge.frontend import registry
from tests.support import Net, op_counts, operators, oracle, random_feeds, snr

PAGE = (Path(__file__).parents[2] / "docs/converters.md").read_text()
PLUGIN = """
from npubridge import register_converter

register_converter("Scale")(lambda b, x: b.mul(x, 7))
"""


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    known = {op_type: list(converters) for op_type, converters in registry._CONVERTERS.items()}
    monkeypatch.setattr(registry, "_CONVERTERS", known)


def scaling(by, op_type="Scale", **where):
    register_converter(op_type, **where)(lambda b, x: b.mul(x, by))


def factor(op_type="Scale", target="xnnpack", framework="onnx", **keywords):
    """What the op makes of 1, which tells which converter had it."""
    graph = Graph(framework)
    graph.output(graph.node(op_type, [graph.input("x", [1])], "y", name="mine", **keywords))
    return convert_subgraph(graph, target, precision="float32").run({"x": [1]})["y"].item()


def between_convolutions(middle):
    net = Net()
    return net.model(net.conv(middle(net, net.conv(net.input(1, 3, 5, 7), 3, 8)), 4, 2, k=3))


@pytest.mark.parametrize("target", ["apu", "xnnpack"])
def test_a_new_op_runs_in_int8_between_convolutions_with_no_transpose(target):
    @register_converter("Gate", domain="example")
    def gate(b, x, *, sharpness=1.0):
        values, gates = b.split(x, [x.shape[1] // 2] * 2, axis=1)
        return b.mul(values, b.unary("sigmoid", b.mul(gates, sharpness)))

    def decomposed(net, x):
        values, gates = net.Split(x, axis=1, outputs=2)
        return net.Mul(values, net.Sigmoid(net.Mul(gates, 2)))

    model = between_convolutions(lambda net, x: net.Gate(x, domain="example", sharpness=2.0))
    feeds = random_feeds(model, 16)
    result = convert_subgraph(model, target, calibration=feeds, io_layout="nhwc", io_dtype="int8")

    assert not op_counts(result)["TRANSPOSE"]
    assert not result.report.cpu_ops
    assert {len(output.quantization.scale) for *_, (output,) in operators(result)} == {1}
    wanted = [[*each.values()] for each in oracle(between_convolutions(decomposed), feeds)]
    assert snr(wanted, [[*result.run(feed).values()] for feed in feeds]) > 25


def test_a_converter_can_be_limited_to_a_framework():
    scaling(2, framework="onnx")
    with pytest.raises(ConversionError, match=r"'mine'.*no converter"):
        factor(framework="paddle")
    scaling(3, framework="paddle")
    assert (factor(), factor(framework="paddle")) == (2, 3)


def test_a_converter_can_be_limited_to_a_domain():
    scaling(2, "Neg", domain="one")
    assert (factor("Neg"), factor("Neg", domain="one")) == (-1, 2)
    with pytest.raises(ConversionError, match=r"two\.Neg.*no converter"):
        factor("Neg", domain="two")


def test_a_converter_for_a_target_wins_there_and_on_derived_targets():
    child, parent = get_target("xnnpack").derive("child"), "XNNPACK"
    scaling(2, "Neg", target="child")
    assert (factor("Neg", child), factor("Neg", parent)) == (2, -1)
    scaling(3, "Neg", target=parent)
    assert (factor("Neg", child), factor("Neg", parent)) == (2, 3)
    assert factor("Neg", get_target(parent).derive("other")) == 3


def test_a_users_converter_wins_over_a_built_in_one_but_clashes_with_another_users():
    scaling(2, "Neg")
    assert factor("Neg") == 2
    with pytest.raises(ConversionError, match=r"Neg already has.*test_registry.*override=True"):
        scaling(3, "Neg")
    assert factor("Neg") == 2
    scaling(3, "Neg", override=True)
    assert factor("Neg") == 3


def test_a_users_converter_survives_an_op_that_is_built_in_later():
    scaling(2)
    register_converter("Scale", framework="onnx", domain="")(arithmetic.neg)
    assert factor() == 2


def test_a_domain_of_its_own_never_clashes_with_another_frameworks_op():
    scaling(2, "relu", domain="acme")
    assert (factor("relu", domain="acme"), factor("relu", framework="paddle")) == (2, 1)
    scaling(3, "relu", framework="paddle")
    assert (factor("relu", domain="acme"), factor("relu", framework="paddle")) == (2, 3)


def test_a_refused_registration_adds_none_of_its_ops():
    scaling(2, "Neg")
    with pytest.raises(ConversionError, match="already has"):
        register_converter("Scale", "Neg")(lambda b, x: x)
    with pytest.raises(ConversionError, match="no converter"):
        factor()


def test_the_decorator_needs_a_name():
    with pytest.raises(ConversionError, match="name the op"):
        register_converter(lambda b, x: x)


@pytest.mark.parametrize(
    ("function", "attributes", "cause"),
    [
        (lambda b, x: x, {"mode": 1}, "does not handle the attribute 'mode'"),
        (lambda b, x, y: x, {}, "does not fit its converter"),
        (lambda b, x: None, {}, "must return tensors"),
        (lambda b, x: b.constant(x.value), {}, "must be constant"),
        (lambda b, x: x.shape[3], {}, "IndexError"),
    ],
)
def test_a_fault_in_a_converter_names_the_node(function, attributes, cause):
    register_converter("Scale")(function)
    with pytest.raises(ConversionError, match=f"'mine'.*{cause}"):
        factor(**attributes)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package whose entry point is a module with the given text."""

    def installed(text):
        (tmp_path / "my_ops.py").write_text(text)
        (info := tmp_path / "my_ops-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: my-ops\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[npubridge.plugins]\nmine = my_ops\n")
        monkeypatch.syspath_prepend(tmp_path)
        plugins.load_installed.cache_clear()

    yield installed
    sys.modules.pop("my_ops", None)
    plugins.load_installed.cache_clear()


def test_an_installed_plug_in_is_loaded_once(install):
    install(PLUGIN)
    assert factor() == factor() == 7


def test_a_broken_plug_in_is_named(install):
    install("import absent_package")
    with pytest.raises(ConversionError, match=r"plug-in 'mine'.*absent_package"):
        factor("Neg")


def test_a_plug_in_file(tmp_path):
    with pytest.raises(ConversionError, match=r"ops\.py failed to load"):
        plugins.load_file(tmp_path / "ops.py")
    (tmp_path / "ops.py").write_text(PLUGIN)
    plugins.load_file(tmp_path / "ops.py")
    assert factor() == 7


def test_the_examples_of_the_page_run():
    names = {}
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", PAGE)), names)
    assert np.isclose(names["result"].report.outputs[0].scale, 1 / 32)


def test_the_page_has_each_call_of_the_builder_and_each_limit():
    calls = {name for name in dir(Builder) if not name.startswith("_")}
    # The others are for rules.
    for name in calls - {"op", "like", "note", "view", "aligned"}:
        _, *parameters = inspect.signature(getattr(Builder, name)).parameters
        assert f"`{name}({', '.join(parameters)})`" in PAGE
    for stated in re.findall(r"\| ([\d,]+) \|\n", PAGE):
        assert int(stated.replace(",", "")) in vars(limits).values()
