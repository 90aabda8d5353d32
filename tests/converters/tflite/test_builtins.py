"""Each builtin operator in float, against LiteRT's own kernel."""

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from npubridge.frontend.registry import converters
from tests.converters.tflite.files import RELU, RELU6, RELU_N1_TO_1, SAME, VALID, File, checked
from tests.support import op_counts

IMAGE = (2, 7, 6, 4)
F, I = np.float32, np.int32  # noqa: E741


def on(name, *operands, shape=IMAGE, **fields):
    """One operator on an input and constants. An operand "x" or "i" is another input."""

    def build(f):
        x = f.input(*shape)
        made = {"x": lambda: f.input(*shape), "i": lambda: f.input(2, 3, dtype="int32")}
        return f.op(name, x, *(made[o]() if isinstance(o, str) else o for o in operands), **fields)

    return build


def positive(name, *operands):
    return lambda f: f.op(name, f.op("EXP", f.input(*IMAGE)), *operands)


def truth(f, *shape):
    return f.input(*shape, dtype="bool")


def integers(name, divisor, **fields):
    def build(f):
        x = f.op("SUB", f.input(3, 9, dtype="int32"), [4], out="int32", options="Sub")
        return f.op(name, x, divisor, out="int32", **fields)

    return build


def pool(name, padding):
    window = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 1}
    return on(name, options="Pool2D", padding=padding, fusedActivationFunction=RELU6, **window)


def resize(name, table, **mode):
    return on(name, [11, 4], options=table, **mode)


def strided(begin, end, steps, **masks):
    return on("STRIDED_SLICE", begin, end, steps, options="StridedSlice", **masks)


def transpose_conv(padding, height, width):
    return lambda f: f.op(
        *("TRANSPOSE_CONV", [2, height, width, 5], f.normal(5, 3, 4, 4), f.input(*IMAGE)),
        f.normal(5),
        **{"options": "TransposeConv", "padding": padding, "strideH": 2, "strideW": 3},
    )


def spectrum(f, *lengths):
    return f.op("RFFT2D", f.input(2, 3, 12), list(lengths), out="complex64")


def moved_spectrum(f):
    rows = f.op("RESHAPE", spectrum(f, 1, 16), [2, 9], out="complex64")
    return [f.op("COMPLEX_ABS", rows), f.op("CAST", rows)]


UNARY = """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1
    RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH"""
COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
CASES = [
    *map(on, UNARY.split()),
    *map(positive, ("LOG", "SQRT", "RSQRT")),
    positive("POW", F([1.5])),
    *(on(name, "x") for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "FLOOR_MOD")),
    on("FLOOR_DIV", F([0.3])),
    on("ADD_N", "x", "x"),
    *(
        on(name, "x", options=name.title(), fusedActivationFunction=RELU_N1_TO_1)
        for name in ("ADD", "SUB", "MUL", "DIV")
    ),
    *(
        integers(name, [-3], options="Div" * (name == "DIV"))
        for name in ("DIV", "FLOOR_DIV", "FLOOR_MOD")
    ),
    integers("ADD", [3], options="Add", fusedActivationFunction=RELU),
    *(lambda f, n=n: f.op(n, f.input(9, dtype="int32"), [1], out="bool") for n in COMPARISONS),
    *(
        lambda f, n=n: f.op(n, truth(f, 9), truth(f, 9), out="bool")
        for n in ("LOGICAL_AND", "LOGICAL_OR")
    ),
    lambda f: f.op("LOGICAL_NOT", truth(f, 9), out="bool"),
    lambda f: f.op("SELECT", truth(f, 3), f.input(3, 3), f.input(3, 3)),
    lambda f: f.op("SELECT_V2", truth(f, 3), f.input(3, 3), F(2)),
    on("CAST", out="int32"),
    *(on("FAKE_QUANT", options="FakeQuant", min=-1.1, max=2.0, numBits=n) for n in (4, 8)),
    on("LEAKY_RELU", options="LeakyRelu", alpha=0.3),
    on("PRELU", F([[[0.1, 0.2, -0.3, 2]]])),
    *(on("GELU", options="Gelu", approximate=flag) for flag in (False, True)),
    on("SOFTMAX", options="Softmax", beta=0.7),
    on("L2_NORMALIZATION", options="L2Norm"),
    on(
        "LOCAL_RESPONSE_NORMALIZATION",
        options="LocalResponseNormalization",
        **{"radius": 1, "bias": 2.0, "alpha": 0.3, "beta": 0.6},
    ),
    lambda f: f.conv(f.input(*IMAGE), f.normal(5, 3, 2, 4), f.normal(5), strideH=2),
    lambda f: f.conv(f.input(4, 4, 4, 4), f.normal(4, 4, 4, 4), f.normal(4)),
    lambda f: f.conv(
        f.input(*IMAGE), f.normal(6, 3, 2, 2), f.normal(6), padding=VALID, dilationWFactor=2
    ),
    lambda f: f.conv(
        f.input(*IMAGE), f.normal(1, 3, 2, 8), f.normal(8), "DEPTHWISE_CONV_2D", depthMultiplier=2
    ),
    lambda f: f.op(
        *("CONV_3D", f.input(1, 4, 5, 6, 2), f.normal(3, 2, 1, 2, 7), f.normal(7)),
        **{"options": "Conv3D", "strideD": 2, "strideH": 1, "strideW": 3},
    ),
    transpose_conv(SAME, 14, 18),
    transpose_conv(SAME, 13, 16),
    transpose_conv(VALID, 15, 19),
    transpose_conv(VALID, 16, 21),
    lambda f: f.op(
        "FULLY_CONNECTED", f.input(*IMAGE), f.normal(3, 24), None, options="FullyConnected"
    ),
    lambda f: f.op(
        *("FULLY_CONNECTED", f.input(*IMAGE), f.input(3, 4), f.normal(3)),
        **{"options": "FullyConnected", "keepNumDims": True},
    ),
    on("BATCH_MATMUL", "x", options="BatchMatMul", adjX=True),
    on("BATCH_MATMUL", "x", options="BatchMatMul", adjY=True),
    *(pool(f"{k}_POOL_2D", p) for k in ("MAX", "AVERAGE", "L2") for p in (SAME, VALID)),
    *(
        resize(name, table, **mode)
        for name, table in (
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        )
        for mode in ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    ),
    on("RESHAPE", [3, -1]),
    on("RESHAPE", options="Reshape", newShape=[-1, 8]),
    on("SQUEEZE", shape=(1, 3, 1), options="Squeeze"),
    on("SQUEEZE", shape=(1, 3, 1), options="Squeeze", squeezeDims=[-1]),
    on("EXPAND_DIMS", I(-2)),
    on("TRANSPOSE", [3, 0, 2, 1]),
    on("CONCATENATION", "x", options="Concatenation", axis=-2),
    on("PACK", "x", options="Pack", valuesCount=2, axis=-1),
    on("UNPACK", options="Unpack", num=4, axis=3, out=4),
    lambda f: f.op("SPLIT", I(2), f.input(*IMAGE), options="Split", numSplits=3, out=3),
    on("SPLIT_V", [1, -1, 2], I(1), options="SplitV", numSplits=3, out=3),
    on("PAD", [[0, 0], [1, 2], [3, 0], [0, 1]]),
    on("PADV2", [[0, 0], [1, 2], [3, 0], [0, 1]], F(2.5)),
    *(
        on("MIRROR_PAD", [[0, 0], [1, 2], [3, 0], [0, 1]], options="MirrorPad", mode=m)
        for m in (0, 1)
    ),
    on("TILE", [1, 2, 1, 3]),
    on("BROADCAST_TO", [2, 3, 5], shape=(3, 1)),
    on("REVERSE_V2", [1]),
    on("DEPTH_TO_SPACE", shape=(1, 3, 5, 8), options="DepthToSpace", blockSize=2),
    on("SPACE_TO_DEPTH", shape=(1, 4, 6, 3), options="SpaceToDepth", blockSize=2),
    on("SPACE_TO_BATCH_ND", [2, 3], [[1, 0], [1, 2]]),
    on("BATCH_TO_SPACE_ND", [2, 3], [[1, 0], [1, 2]], shape=(12, 3, 4, 5)),
    lambda f: f.op(
        "FILL", f.op("SHAPE", f.input(2, 3), options="Shape", outType=2, out="int32"), f.input()
    ),
    lambda f: f.op("ADD", x := f.input(3), f.op("ZEROS_LIKE", x), options="Add"),
    lambda f: f.op("GATHER", x := f.input(3, 4), f.op("RANK", x, out="int32"), options="Gather"),
    lambda f: f.op("BROADCAST_TO", f.input(3), f.op("BROADCAST_ARGS", [2, 1], [3], out="int32")),
    lambda f: f.op("MUL", f.input(3), f.op("RANGE", F(1), F(2.4), F(0.5)), options="Mul"),
    on("SLICE", [0, 2, 1, 1], [1, -1, 3, 2]),
    lambda f: f.op("SLICE", f.input(5, 6), f.input(2, dtype="int32"), [2, 3]),
    strided([0, 5, 1, -1], [1, 0, 9, 0], [1, -2, 2, 1], beginMask=4, shrinkAxisMask=8),
    strided([1, 0, 0, 1], [2, 0, 0, 0], [1, 1, 1, 2], ellipsisMask=2, newAxisMask=4, endMask=8),
    on("GATHER", "i", options="Gather", axis=-2),
    *(on("GATHER", "i", options="Gather", axis=axis, batchDims=1) for axis in (1, 2)),
    on("GATHER_ND", "i", shape=(3, 4, 5, 2)),
    lambda f: f.op("EMBEDDING_LOOKUP", f.input(5, dtype="int32"), f.normal(3, 4)),
    lambda f: f.op(
        "ONE_HOT", f.input(2, 5, dtype="int32"), I(3), F(2), F(-1), options="OneHot", axis=1
    ),
    lambda f: f.op("SCATTER_ND", f.input(7, 2, dtype="int32"), f.input(7, 5), [3, 4, 5]),
    lambda f: f.op("DYNAMIC_UPDATE_SLICE", f.input(4, 5, 2), f.input(2, 3, 2), [1, 9, 0]),
    lambda f: f.op("DYNAMIC_UPDATE_SLICE", f.input(4, 5), f.input(3, 2), f.input(2, dtype="int32")),
    *(
        on(name, [1, -1], options="Reducer", keepDims=keep)
        for name in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
        for keep in (False, True)
    ),
    *(
        lambda f, n=n: f.op(n, truth(f, 9, 2), [1], options="Reducer", out="bool")
        for n in ("REDUCE_ANY", "REDUCE_ALL")
    ),
    on("ARG_MAX", I(1), options="ArgMax", outputType=4, out="int64"),
    on("ARG_MIN", I(-1), options="ArgMin", outputType=2, out="int32"),
    lambda f: f.op("TOPK_V2", f.input(3, 9), I(4), out=[f.tensor(), f.tensor(dtype="int32")]),
    on("CUMSUM", I(1), options="Cumsum", exclusive=True, reverse=True),
    lambda f: [f.op("REAL", x := spectrum(f, 4, 8)), f.op("IMAG", x)],
    moved_spectrum,
]
# These have tests of their own.
ELSEWHERE = """QUANTIZE DEQUANTIZE DENSIFY IF WHILE LSTM UNIDIRECTIONAL_SEQUENCE_LSTM SVDF RNN
    BIDIRECTIONAL_SEQUENCE_LSTM UNIDIRECTIONAL_SEQUENCE_RNN"""


def built(build):
    file = File()
    return file.finish(build(file))


@pytest.mark.parametrize("build", CASES, ids=lambda build: built(build).names[-1])
def test_agrees_with_litert(build, tmp_path):
    checked(built(build), tmp_path)


def test_every_converter_has_a_case():
    tried = {name for build in CASES for name in built(build).names} | set(ELSEWHERE.split())
    # Keras's own files cover the lists.
    known = {each.op_type for each in converters() if each.framework == "tflite"}
    assert {name for name in known if "TensorList" not in name} == tried


@pytest.mark.parametrize("layout", ["source", "nhwc"])
def test_a_network_keeps_its_operators_and_gains_no_transpose(layout, tmp_path):
    f = File()
    x = f.conv(f.input(1, 4, 4, 4), f.normal(4, 3, 3, 4), f.normal(4), fusedActivationFunction=RELU)
    y = f.conv(x, f.normal(1, 3, 3, 4), f.normal(4), "DEPTHWISE_CONV_2D", depthMultiplier=1)
    joined = f.op("CONCATENATION", x, y, options="Concatenation", axis=3)
    f.finish(f.op("SOFTMAX", joined, options="Softmax", beta=1.0))
    counts = op_counts(checked(f, tmp_path, io_layout=layout))
    assert counts == {"CONV_2D": 1, "DEPTHWISE_CONV_2D": 1, "CONCATENATION": 1, "SOFTMAX": 1}


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_between_batch_moves_becomes_a_dilated_one(stride, tmp_path):
    f = File()
    x = f.op("SPACE_TO_BATCH_ND", f.input(1, 7, 8, 4), [2, 3], [[2, 3], [3, 4]])
    x = f.conv(x, f.normal(5, 3, 3, 4), f.normal(5), padding=VALID, strideH=stride)
    counts = op_counts(
        checked(f.finish(f.op("BATCH_TO_SPACE_ND", x, [2, 3], [[0, 1], [0, 1]])), tmp_path)
    )
    assert (counts == {"CONV_2D": 1}) == (stride == 1)


def test_a_causal_convolution_of_one_axis_becomes_a_dilated_one(tmp_path):
    f = File()
    x = f.op("SPACE_TO_BATCH_ND", f.input(1, 10, 3), [4], [[8, 2]], out=[f.tensor((4, 5, 3))])
    x = f.op("RESHAPE", x, [4, 1, 5, 3], out=[f.tensor((4, 1, 5, 3))])
    x = f.conv(x, f.normal(6, 1, 3, 3), f.normal(6), padding=VALID, out=[f.tensor((4, 1, 3, 6))])
    x = f.op("RESHAPE", x, [4, 3, 6], out=[f.tensor((4, 3, 6))])
    counts = op_counts(checked(f.finish(f.op("BATCH_TO_SPACE_ND", x, [4], [[0, 2]])), tmp_path))
    assert set(counts) == {"PAD", "RESHAPE", "CONV_2D"}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (on("UNIQUE", out=2), r"\(UNIQUE\): no converter"),
        (on("ADD", "x", options="Add", fusedActivationFunction=5), "activation is 'SIGN_BIT'"),
        (on("FULLY_CONNECTED", "x", options="FullyConnected", weightsFormat=1), "'weights_format'"),
        (
            lambda f: f.op("REAL", f.op("MUL", x := spectrum(f, 1, 8), x, out="complex64")),
            "complex.MUL",
        ),
    ],
)
def test_refusals_name_the_cause(build, message, tmp_path):
    with pytest.raises(ConversionError, match=message):
        convert_subgraph(built(build).save(tmp_path), "xnnpack", precision="float32")
