"""Each op against Paddle's stored result, or against its definition where Paddle cannot run it."""

from functools import cache

import numpy as np
import pytest

from npubridge import ConversionError
from npubridge.frontend.readers import read_model
from tests.frontend.readers.paddle.models import DATA, expected, in_float, only_output, op, written
from tests.support import snr

FAMILIES = (
    *("activations", "arithmetic", "linear", "movement", "normalization", "pooling"),
    *("recurrent", "reductions", "resize", "classifier", "swin"),
)
MODELS = [
    *(f"{form}/{family}" for form in ("legacy", "pir") for family in FAMILIES),
    *("legacy/old_ops", "legacy/file_per_variable"),
]
X = np.random.default_rng(0).normal(size=(2, 3, 5, 4)).astype(np.float32)


@cache
def results(model):
    x, wanted = expected(model)
    return dict(zip(wanted, in_float(DATA / model, x).run({"x": x}).values(), strict=True))


def assert_same(wanted, got):
    assert got.dtype == wanted.dtype
    assert snr(wanted, got) > 100


@pytest.mark.parametrize(("model", "case"), [(m, case) for m in MODELS for case in expected(m)[1]])
def test_result_is_paddles(model, case):
    assert_same(expected(model)[1][case], results(model)[case])


@pytest.mark.parametrize("case", expected("legacy/lone_quantizers")[1])
def test_a_lone_quantization_op_gives_paddles_result(case):
    model, (x, wanted) = DATA / "legacy/lone_quantizers", expected("legacy/lone_quantizers")
    output = read_model(model).outputs[list(wanted).index(case)]
    assert_same(wanted[case], only_output(in_float(model, x, outputs=[output]), x))


@pytest.mark.parametrize(
    ("node", "wanted"),
    [
        (op("io_copy", {"Input": "x"}), X),
        (op("layout", {"Input": "x"}), X),
        (op("cast", in_dtype=5, out_dtype=2), X.astype(np.int32)),
        (op("squeeze", axes=[1]), X),
        (op("relu6", threshold=0.5), X.clip(0, 0.5)),
        (op("hard_swish", threshold=1.0, scale=2.0, offset=0.5), X * (X + 0.5).clip(0, 1) / 2),
        (op("pad2d", paddings=[1, 0, 0, 2]), np.pad(X, [(0, 0), (0, 0), (1, 0), (0, 2)])),
        (
            op("fusion_elementwise_add_activation", {"X": "x", "Y": "x"}, act_type="relu"),
            (2 * X).clip(0),
        ),
    ],
    ids=lambda value: getattr(value, "type", b"").decode(),
)
def test_ops_and_attributes_of_paddle_lite(tmp_path, node, wanted):
    assert_same(wanted, only_output(in_float(written(tmp_path, X.shape, node), X), X))


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (op("multiclass_nms3"), "no converter is registered"),
        (op("relu", sharpness=2), "does not handle the attribute 'sharpness'"),
        (op("relu", fuse_activation="swish"), "does not handle the attribute 'fuse_activation'"),
        (op("softmax", mkldnn_data_type="int8"), "'mkldnn_data_type'"),
        (op("dropout", dropout_prob=0.5, is_test=False), r"training mode\. Call eval"),
        (op("fake_quantize_dequantize_abs_max"), "new threshold for every input"),
        (
            op("pool2d", ksize=[2, 2], strides=[2, 2], paddings=[1, 1], ceil_mode=True),
            "last window lies wholly in the padding",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_node_and_the_cause(tmp_path, node, cause):
    with pytest.raises(ConversionError, match=f"node 'y'.*{cause}"):
        in_float(written(tmp_path, X.shape, node), X)
