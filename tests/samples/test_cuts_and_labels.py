"""Samples give cut tensors their shapes, and what else they hold is named."""

import numpy as np
import pytest

from npubridge import ConversionError, Graph, convert_subgraph
from npubridge.options import class_names
from tests.support import Net

FEATURES = Net().normal(6, 2, 4, 5)
WEIGHT = Net().normal(3, 2, 1, 1)


def cut_graph(front, shape):
    graph = Graph()
    graph.node(front, [graph.input("x", shape)], "features")
    graph.node("Conv", ["features", graph.constant("w", WEIGHT)], "mixed")
    graph.output(graph.node("Add", ["mixed", graph.input("offset", [1, 3, None, None])], "y"))
    return graph


def converted(graph, samples, **options):
    return convert_subgraph(graph, "xnnpack", calibration=samples, effort="fast", **options)


@pytest.mark.parametrize(("front", "shape"), [("Relu", [None, 2, "h", "w"]), ("Odd", [1, 9])])
@pytest.mark.parametrize(
    "samples",
    [FEATURES, FEATURES[:, None], list(FEATURES), [FEATURES[:3], FEATURES[3:]]],
    ids=["stacked", "stacked batches", "items", "batches"],
)
def test_a_cut_tensor_takes_its_shape_from_the_samples(front, shape, samples):
    cut = {"inputs": ["features"], "outputs": ["mixed"], "precision": "float32"}
    result = converted(cut_graph(front, shape), samples, **cut)
    wanted = np.einsum("nchw,oc->nohw", FEATURES[:1], WEIGHT[..., 0, 0])
    np.testing.assert_allclose(result.run({"features": FEATURES[:1]})["mixed"], wanted, atol=1e-5)
    assert not any("'x'" in note for note in result.report.notes)


def test_inputs_behind_the_cut_are_still_fed_and_those_before_it_ignored():
    samples = {"x": FEATURES, "features": FEATURES, "offset": np.ones((6, 3, 4, 5))}
    report = converted(cut_graph("Relu", [1, 2, None, None]), samples, inputs=["features"]).report
    assert [(p.name, p.shape) for p in report.inputs] == [
        ("features", (1, 2, 4, 5)),
        ("offset", (1, 3, 4, 5)),
    ]
    assert any("also hold ['x']" in note for note in report.notes)


def test_without_samples_the_error_asks_for_the_cut_tensor():
    with pytest.raises(ConversionError, match=r"shapes of \['features'\]"):
        converted(
            cut_graph("Relu", [1, 2, None, None]), None, inputs=["features"], outputs=["mixed"]
        )


def test_a_cut_tensor_takes_its_type_from_the_samples():
    graph = Graph()
    graph.node("Odd", [graph.input("text", None)], "ids")
    graph.output(graph.node("Gather", [graph.constant("table", np.eye(4)), "ids"], "y"))
    result = converted(graph, np.int64([[0, 3], [2, 1]]), inputs=["ids"], precision="float32")
    assert result.run({"ids": [[3, 1]]})["y"].argmax(-1).tolist() == [[3, 1]]


@pytest.mark.parametrize(
    "samples",
    [
        [(x, 50 + x) for x in FEATURES],
        [[x[None], 50 + x[None]] for x in FEATURES],
        (FEATURES, 50 + FEATURES),
    ],
)
def test_a_target_of_the_inputs_shape_is_no_sample(samples):
    net = Net()
    report = converted(net.model(net.Neg(net.input(1, 2, 4, 5))), samples, io_dtype="int8").report
    assert report.calibration_samples == 6
    assert report.inputs[0].scale < 0.05
    assert any("1 more item, taken for labels" in note for note in report.notes)


def test_two_channels_in_a_tuple_are_one_sample():
    net = Net()
    report = converted(net.model(net.Neg(net.input(1, 2, 4, 5))), [*map(tuple, FEATURES)]).report
    assert report.calibration_samples == 6
    assert not any("labels" in note for note in report.notes)


def test_a_space_is_a_class(tmp_path):
    (tmp_path / "labels.txt").write_text("a \n \nb\n \n")
    assert class_names(tmp_path / "labels.txt") == ("a", " ", "b", " ") == class_names([*"a b "])
    with pytest.raises(ConversionError, match="UTF-8"):
        class_names(["caf\udce9"])
