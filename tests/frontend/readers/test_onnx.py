"""Reading ordinary ONNX models, in all the forms that exporters write."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import helper, numpy_helper

from npubridge.errors import ConversionError
from npubridge.frontend import registry
from npubridge.frontend.graph import Graph
from npubridge.frontend.readers import read_model
from tests.converters.onnx.cases import (
    assert_same,
    converted,
    floats,
    ints,
    one_op,
    op_names,
    parsed,
    run_file,
    translated,
)

FEEDS = {"x": floats(2, 3)}
FUNCTIONS = """
<domain: "local", opset_import: ["" : 21, "local" : 1]>
Twice <slope> (x) => (y) {
    half = local.Once <slope: float = @slope> (x)
    y = local.Once(half, x)
}
<domain: "local", opset_import: ["" : 21]>
Once <slope: float = 0.5> (input, floor) => (y) {
    two = Constant <value = float {2}> ()
    leaky = LeakyRelu <alpha: float = @slope> (input)
    x = Mul(leaky, two)
    y = Clip(x, "", two)
}
"""


def chain():
    return parsed("g (float[2,3] x) => (y) { a = Add(x, w) y = Relu(a) }", w=floats(3))


def test_a_path_and_a_proto_give_the_same_file(tmp_path):
    path = tmp_path / "mein Modell ü.onnx"
    onnx.save(chain(), path)
    assert converted(path).tflite == converted(str(path)).tflite == converted(chain()).tflite


def test_names_with_spaces_and_other_scripts_reach_the_file():
    model, x, y = chain(), "入力 0", "größe/y:0"
    model.graph.input[0].name = model.graph.node[0].input[0] = x
    model.graph.output[0].name = model.graph.node[1].output[0] = y
    runner = Interpreter(model_content=converted(model).tflite).get_signature_runner()
    np.testing.assert_allclose(runner(**{x: FEEDS["x"]})[y], np.maximum(FEEDS["x"] + floats(3), 0))


def test_a_graph_is_passed_through_and_other_objects_are_refused():
    graph = Graph()
    assert read_model(graph) is graph
    with pytest.raises(ConversionError, match="a dict is not a model"):
        read_model({})


def test_the_proto_is_left_as_it_is():
    model = chain()
    before = model.SerializeToString()
    converted(model)
    assert model.SerializeToString() == before


def test_attributes_are_plain_values():
    model, _ = one_op("Any", floats(1), text="é", texts=["a"], numbers=[1, 2], real=0.5)
    model.graph.node[0].attribute.append(
        helper.make_attribute("table", numpy_helper.from_array(ints(4)))
    )
    attributes = dict(read_model(model).nodes[0].attributes)
    assert attributes.pop("table").tolist() == [4]
    assert attributes == {"text": "é", "texts": ["a"], "numbers": [1, 2], "real": 0.5}


def test_unsorted_nodes_unused_inputs_and_weights_listed_as_inputs():
    model = parsed(
        "g (float[2,3] x, float[3] w, float[1] idle) => (y) { y = Relu(a) a = Add(x, w) }",
        w=floats(3),
    )
    assert list(translated(model).inputs) == ["x", "idle"]
    assert_same(model, {**FEEDS, "idle": floats(1)})


def test_the_default_domain_by_its_long_name():
    model = chain()
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    assert op_names(model) == ["add", "clip"]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_floats_are_read_as_float32(dtype):
    x, weight = floats(2, 3).astype(dtype), floats(3).astype(dtype)
    (got,) = run_file(one_op("Mul", x, weight)[0], {"x0": x.astype(np.float32)})
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, x.astype(float) * weight.astype(float), rtol=1e-6)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights(indices):
    model = parsed("g (float[2,3] x) => (y) { y = Add(x, w) }")
    values, places = (
        numpy_helper.from_array(floats(2), "w"),
        numpy_helper.from_array(ints(*indices)),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    assert_same(model, FEEDS)


def test_external_data_is_found_beside_the_model(tmp_path, monkeypatch):
    weights = {"w": floats(3), "narrow": np.array([1, -2, 3], ml_dtypes.int4)}
    model = parsed("g (float[2,3] x) => (y) { y = Add(x, w) }", **weights)
    (tmp_path / "deep").mkdir()
    onnx.save(model, tmp_path / "deep/m.onnx", save_as_external_data=True, size_threshold=0)
    monkeypatch.chdir(tmp_path)
    for name, array in read_model("deep/m.onnx").constants.items():
        np.testing.assert_array_equal(array, weights[name], strict=True)


def test_a_download_cache_of_links_is_followed(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    onnx.save(chain(), blobs / "m", save_as_external_data=True, size_threshold=0, location="data")
    (snapshot / "m.onnx").symlink_to(blobs / "m")
    (snapshot / "data").symlink_to(blobs / "data")
    np.testing.assert_array_equal(read_model(snapshot / "m.onnx").constants["w"], floats(3))


def calling_functions():
    return parsed(
        "g (float[2,3] x) => (y) { [call] y = local.Twice <slope = 0.1> (x) }" + FUNCTIONS
    )


def test_functions_are_inlined_with_their_own_names_and_defaults():
    model = calling_functions()
    assert {op.sources for op in translated(model).ops()} == {("call",)}
    assert_same(model, FEEDS)


def test_an_omitted_argument_is_omitted_inside_the_function():
    text = """g (float[2,3] x) => (y) { y = local.Bounded(x, "", top) }
        <domain: "local", opset_import: ["" : 21]>
        Bounded (x, low, high) => (y) { y = Clip(x, low, high) }"""
    model = parsed(text, top=np.float32(0.1))
    assert_same(model, FEEDS)


def test_a_registered_converter_wins_over_a_function(monkeypatch):
    monkeypatch.setitem(registry._CONVERTERS, "Twice", [])
    registry.register_converter("Twice", domain="local")(lambda b, x, slope: b.unary("tanh", x))
    assert op_names(calling_functions()) == ["tanh"]
