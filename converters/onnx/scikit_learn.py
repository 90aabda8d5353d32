"""The ops of ai.onnx.ml that skl2onnx writes for linear models, MLPs and their preprocessing."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from npubridge.converters.common.operands import one_of
from npubridge.converters.onnx.indexing import gather
from npubridge.errors import ConversionError
from npubridge.frontend.graph import Node
from npubridge.frontend.registry import register_converter
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

ml_op = partial(register_converter, framework="onnx", domain="ai.onnx.ml")
Floats = Sequence[float]
_TINY = 1e-30  # keeps a row of zeros as it is


@ml_op("Scaler")
def scaler(b: Builder, x: Tensor, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Tensor:
    return b.mul(b.sub(b.cast(x, "float32"), offset), scale)


@ml_op("Normalizer")
def normalizer(b: Builder, x: Tensor, *, norm: str = "MAX") -> Tensor:
    one_of("norm", norm, ("MAX", "L1", "L2"))
    x = b.cast(x, "float32")
    if norm == "L2":
        return b.mul(b.normalize(x, [-1], _TINY, centre=False), x.shape[-1] ** -0.5)
    if norm == "L1":
        return b.div(x, b.add(b.reduce("sum", b.unary("abs", x), [-1]), _TINY))
    peak = b.reduce("max", x, [-1])
    return b.div(x, b.where(b.binary("equal", peak, 0), 1, peak))


@ml_op("Binarizer")
def binarizer(b: Builder, x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return b.cast(b.binary("greater", b.cast(x, "float32"), threshold), x.dtype)


@ml_op("Imputer")
def imputer(
    b: Builder, x: Tensor, *, imputed_value_floats: Floats, replaced_value_float: float = 0.0
) -> Tensor:
    if math.isnan(replaced_value_float):
        return b.where(b.binary("not_equal", x, x), imputed_value_floats, x)
    return b.where(b.binary("equal", x, replaced_value_float), imputed_value_floats, x)


# Without `zeros` an unknown category is an error, which a .tflite file cannot raise.
@ml_op("OneHotEncoder")
def one_hot_encoder(b: Builder, x: Tensor, *, cats_int64s: Ints, zeros: int = 1) -> Tensor:
    return b.cast(b.binary("equal", b.unsqueeze(b.cast(x, "int64"), [-1]), cats_int64s), "float32")


@ml_op("FeatureVectorizer")
def feature_vectorizer(b: Builder, *parts: Tensor, inputdimensions: Ints) -> Tensor:
    tables = [_rows(b, part) for part in parts]
    sized = zip(tables, inputdimensions, strict=True)
    return b.concat([b.pad(x, [(0, 0), (0, width - x.shape[1])]) for x, width in sized], 1)


@ml_op("ArrayFeatureExtractor")
def array_feature_extractor(b: Builder, x: Tensor, indices: Tensor) -> Tensor:
    picked = gather(b, x, b.reshape(indices, [-1]), axis=-1)
    return b.unsqueeze(picked, [0]) if x.rank == 1 else picked


@ml_op("LinearRegressor")
def linear_regressor(
    b: Builder,
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    # ONNX Runtime does not transform a single score.
    one_of("post_transform", post_transform, ["NONE"])
    scores = _scores(b, x, coefficients, intercepts)
    require(scores.shape[1] == targets, f"the coefficients do not fit {targets} targets")
    return scores


# `multi_class` only says how the model was trained.
@ml_op("LinearClassifier")
def linear_classifier(
    b: Builder,
    x: Tensor,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
    node: Node,
) -> list[Tensor]:
    one_of("post_transform", post_transform, ("NONE", "LOGISTIC", "SOFTMAX"))
    scores = _scores(b, x, coefficients, intercepts)
    if not 1 < scores.shape[1] == len(classlabels_ints or classlabels_strings):
        raise ConversionError(
            "it needs a row of coefficients for each class, even for two, as skl2onnx writes them. "
            "Export the model again."
        )
    label = b.squeeze(b.arg_extreme(scores, 1), [1])
    if classlabels_strings:
        b.note(
            f"A .tflite file holds no text, so {node.outputs[0]!r} is an index into "
            f"{list(classlabels_strings)}."
        )
    elif list(classlabels_ints) != list(range(scores.shape[1])):
        label = gather(b, b.constant(classlabels_ints, "int64"), label)
    if post_transform == "NONE":
        return [label, scores]
    return [label, b.softmax(scores) if post_transform == "SOFTMAX" else b.unary("sigmoid", scores)]


@ml_op("ZipMap")
def zip_map(
    b: Builder,
    scores: Tensor,
    *,
    classlabels_int64s: Ints = (),
    classlabels_strings: Sequence[str] = (),
    node: Node,
) -> Tensor:
    b.note(
        f"A .tflite file holds no dicts, so {node.outputs[0]!r} is a matrix whose columns are the "
        f"classes {list(classlabels_int64s or classlabels_strings)}."
    )
    return _rows(b, scores)


def _rows(b: Builder, x: Tensor) -> Tensor:
    """A matrix of floats. A vector is one row."""
    return b.reshape(b.cast(x, "float32"), (x.shape[0] if x.rank > 1 else 1, -1))


def _scores(b: Builder, x: Tensor, coefficients: Floats, intercepts: Floats) -> Tensor:
    rows = _rows(b, x)
    require(len(coefficients) % rows.shape[1] == 0, f"the coefficients do not fit {list(x.shape)}")
    weight = np.reshape(coefficients, (-1, rows.shape[1]))
    return b.add(b.matmul(rows, weight.T), intercepts or 0)
