"""The ops that skl2onnx writes."""

import numpy as np
import pytest
from onnx import helper

from tests.converters.onnx.cases import assert_same, converted, floats, ints, one_op

X = np.vstack([floats(5, 4), np.zeros((1, 4), "f"), -np.ones((1, 4), "f")])
LINEAR = {"coefficients": floats(12).tolist(), "intercepts": floats(3).tolist()}


def ml_op(op_type, *operands, **attributes):
    model, feeds = one_op(op_type, *operands, domain="ai.onnx.ml", **attributes)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return model, feeds


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("Scaler", [X], {"offset": [1.0, 2, 3, 4], "scale": [0.5, 2, -1, 3]}),
        ("Scaler", [ints([1, 2])], {"offset": [0.5], "scale": [2.0]}),
        *(("Normalizer", [X], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Binarizer", [X], {"threshold": 0.2}),
        ("Imputer", [X], {"imputed_value_floats": [1.0, 2, 3, 4], "replaced_value_float": -1.0}),
        ("OneHotEncoder", [ints([3], [7], [4])], {"cats_int64s": [7, 3]}),
        ("FeatureVectorizer", [X, 2 * X], {"inputdimensions": [5, 3], "live": 2}),
        ("ArrayFeatureExtractor", [X, ints(3, 0)], {}),
        ("ArrayFeatureExtractor", [X[0], ints([3], [1])], {"live": 2}),
        ("LinearRegressor", [X], {**LINEAR, "targets": 3}),
        ("LinearRegressor", [X[0]], {"coefficients": [1.0, 2, 3, 4]}),
    ],
)
def test_an_op(op_type, operands, attributes):
    assert_same(*ml_op(op_type, *operands, **attributes))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("labels", [[0, 1, 2], [9, -1, 4]])
def test_a_linear_classifier(transform, labels):
    attributes = {"classlabels_ints": labels, "post_transform": transform, **LINEAR}
    assert_same(*ml_op("LinearClassifier", X, outputs=2, **attributes))


def test_text_labels_and_dicts_become_tensors_that_the_report_explains():
    names = {"classlabels_strings": ["cat", "dog", "eel"]}
    model, feeds = ml_op("LinearClassifier", X, outputs=2, **names, **LINEAR)
    model.graph.node.append(helper.make_node("ZipMap", ["y1"], ["p"], domain="ai.onnx.ml", **names))
    model.graph.output[1].name = "p"
    result = converted(model)
    scores = X @ floats(12).reshape(3, 4).T + floats(3)
    np.testing.assert_allclose(result.run(feeds)["p"], scores, atol=1e-5)
    np.testing.assert_array_equal(result.run(feeds)["y0"], scores.argmax(1))
    assert sum("['cat', 'dog', 'eel']" in note for note in result.report.notes) == 2
