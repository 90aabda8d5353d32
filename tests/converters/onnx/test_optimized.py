"""What ONNX Runtime's optimizer and its dynamic quantizer write."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

from npubridge import ConversionError
from tests.converters.onnx import cases
from tests.converters.onnx.cases import converted, floats, one_op, op_names, parsed, run_file
from tests.support import Net, op_counts, random_feeds, snr

MICROSOFT = {"domain": "com.microsoft"}
PADDING = np.int32([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]])


def assert_op(*operands, **keywords):
    cases.assert_op(*operands, **MICROSOFT, **keywords)


def integers(dtype, *shape):
    values = np.random.default_rng(shape).integers(0, 120, shape)
    return (values - 60 * (dtype == "int8")).astype(dtype)


def agreement(model, feeds):
    pairs = zip(cases.run_onnxruntime(model, feeds), run_file(model, feeds), strict=True)
    return min(snr(*pair) for pair in pairs)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("LeakyRelu", [0.3]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.1, 0.4]),
    ],
)
@pytest.mark.parametrize("addend", [None, floats(2, 4, 5, 5)])
def test_fused_conv(activation, parameters, addend):
    options = {
        "activation": activation,
        **({"activation_params": parameters} if parameters else {}),
    }
    operands = floats(2, 3, 5, 7), floats(4, 3, 3, 3), floats(4), addend
    assert_op("FusedConv", *operands, pads=[1, 0, 1, 0], **options)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "Sigmoid"},
        {"activation": "LeakyRelu", "activation_alpha": 0.2},
        {"activation": "Selu", "activation_alpha": 1.5, "activation_gamma": 1.1},
        {"activation": "HardSigmoid", "activation_alpha": 0.1, "activation_beta": 0.3},
    ],
)
def test_fused_gemm(options):
    assert_op("FusedGemm", floats(2, 3), floats(4, 3), floats(4), transB=1, alpha=0.5, **options)


@pytest.mark.parametrize("flags", ["transA", "transB", "transBatchA transB", "transBatchB transA"])
def test_fused_matmul(flags):
    options = dict.fromkeys(flags.split(), 1)
    assert_op("FusedMatMul", *floats(2, 3, 3, 3, 3), live=2, alpha=0.5, **options)


@pytest.mark.parametrize(
    ("op_type", "bias"), [("Gelu", 0), ("BiasGelu", 1), ("FastGelu", 0), ("FastGelu", 1)]
)
def test_each_gelu_stays_one_op(op_type, bias):
    model, feeds = one_op(op_type, floats(2, 5), *[floats(5)] * bias, **MICROSOFT)
    assert op_names(model) == ["add"] * bias + ["gelu"]
    cases.assert_same(model, feeds)


def test_quick_gelu_and_the_simplified_norm():
    assert_op("QuickGelu", floats(2, 5), alpha=1.5)
    cases.assert_op("SimplifiedLayerNormalization", floats(2, 3, 5), floats(5), opset=17)


@pytest.mark.parametrize(("kind", "offsets"), [("", 0), ("", 1), ("", 2), ("Simplified", 1)])
def test_skip_layer_normalization(kind, offsets):
    operands = *floats(2, 2, 3, 5), *floats(1 + offsets, 5)
    model, feeds = one_op(
        f"Skip{kind}LayerNormalization", *operands, live=2, outputs=4, **MICROSOFT
    )
    del model.graph.output[1:3]
    model.graph.node[0].output[1:3] = "", ""
    assert op_names(model).count("normalize") == 1
    cases.assert_same(model, feeds)


@pytest.mark.parametrize("extras", [(), (PADDING,), (PADDING, integers("int32", 2, 5) % 7)])
def test_embed_layer_normalization(extras):
    tables = floats(120, 4), floats(7, 4), floats(2, 4), *floats(2, 4)
    ids = integers("int32", 2, 5)
    assert_op("EmbedLayerNormalization", ids, ids % 2, *tables, *extras, live=2, outputs=3)


@pytest.mark.parametrize(
    "mask",
    [None, PADDING, np.int32([3, 5]), np.int32([4, 5, 0, 2]), np.int32(floats(2, 5, 5) > -0.8)],
)
def test_attention_with_each_form_of_mask(mask):
    operands = floats(2, 5, 7), floats(7, 20) / 3, floats(20), mask, None, floats(1, 2, 5, 5)
    assert_op("Attention", *operands, live=4, num_heads=2, qkv_hidden_sizes=[6, 6, 8])


def test_causal_attention_with_a_past():
    operands = floats(2, 3, 7), floats(7, 24) / 3, floats(24), PADDING, floats(2, 2, 2, 2, 4)
    assert_op("Attention", *operands, live=5, outputs=2, num_heads=2, unidirectional=1, scale=0.3)


def test_multi_head_attention():
    operands = floats(2, 3, 6), floats(2, 5, 6), floats(2, 5, 8), floats(20), PADDING
    assert_op("MultiHeadAttention", *operands, live=5, num_heads=2)
    by_head = floats(2, 3, 6), *floats(2, 2, 2, 5, 3), floats(18)
    assert_op("MultiHeadAttention", *by_head, live=3, num_heads=2)
    cached = *floats(3, 2, 3, 6), None, PADDING, None, *floats(2, 2, 2, 2, 3)
    assert_op("MultiHeadAttention", *cached, live=8, outputs=3, num_heads=2, unidirectional=1)


@pytest.mark.parametrize("places", [np.int64([2]), np.int64([[4, 0, 1], [1, 2, 3]])])
@pytest.mark.parametrize("shape", [(2, 3, 8), (2, 5, 3, 4)])
def test_rotary_embedding(places, shape):
    assert_op("RotaryEmbedding", floats(*shape), places, *floats(2, 6, 2), live=2)


def test_forms_for_other_hardware_are_refused():
    operands = floats(2, 5, 6), floats(6, 18), floats(18)
    options = {"num_heads": 2, **MICROSOFT}
    cases.assert_refused("do_rotary", "Attention", *operands, do_rotary=1, **options)
    cases.assert_refused("for the CPU", "Attention", *operands, np.zeros(8, np.int32), **options)
    with pytest.raises(ConversionError, match="ORT_ENABLE_EXTENDED"):
        converted(one_op("ReorderInput", floats(1, 8, 2, 2), domain="com.microsoft.nchwc")[0])


def network():
    net = Net()
    x = net.Relu(net.conv(net.input(1, 3, 6, 5), 3, 8, k=3, p=1))
    tokens = net.Reshape(x, [1, 8, 30])
    hidden = net.Add(net.MatMul(tokens, net.normal(30, 12, scale=0.2)), net.normal(12))
    scores = net.MatMul(hidden, net.Transpose(hidden, perm=[0, 2, 1]))
    weights = net.normal(1, 16, 8, scale=0.02), net.normal(1, 16, 4, scale=0.3)
    model = net.model(net.LSTM(net.Transpose(scores, perm=[1, 0, 2]), *weights, hidden_size=4))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return model


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"weight_type": QuantType.QUInt8},
        {"per_channel": True, "reduce_range": True},
        {"weight_type": QuantType.QUInt8, "extra_options": {"MatMulConstBOnly": False}},
    ],
)
def test_a_dynamically_quantized_file_has_the_ops_of_its_float_model(tmp_path, options, optimized):
    path, source = tmp_path / "model.onnx", network()
    quantize_dynamic(network(), path, **options)
    if optimized:
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        settings.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        onnxruntime.InferenceSession(path, settings)
        path = settings.optimized_model_filepath
    model = onnx.load(path)
    assert {"ConvInteger", "DynamicQuantizeLSTM"} <= {node.op_type for node in model.graph.node}
    assert op_counts(converted(model)) == op_counts(converted(source))
    assert agreement(model, random_feeds(source, 1)[0]) > 30


@pytest.mark.parametrize("x", [floats(3, 7), np.abs(floats(4)), np.zeros(3, np.float32)])
def test_dynamic_quantization_itself_is_exact(x):
    cases.assert_op("DynamicQuantizeLinear", x, outputs=3)


@pytest.mark.parametrize(
    "use",
    [
        "y = DequantizeLinear(q, s, z)",
        "y = MatMulInteger(q, w, z)",
        "y = MatMulInteger(q, w)",
        "sums = MatMulInteger(q, w, z) f = Cast <to = 1> (sums) t = Mul(s, s) y = Mul(f, t)",
        "m = Transpose(q) sums = MatMulInteger(m, w, z) f = Cast <to = 1> (sums) y = Mul(s, f)",
    ],
)
def test_other_uses_of_a_dynamic_scale_are_right(use):
    text = f"g (float[6,6] x) => (y) {{ q, s, z = DynamicQuantizeLinear(x) {use} }}"
    assert agreement(parsed(text, w=integers("int8", 6, 4)), {"x": floats(6, 6)}) > 38


def test_products_of_plain_integers_are_exact():
    zeros = np.uint8(9), integers("uint8", 4)
    cases.assert_op("MatMulInteger", integers("uint8", 3, 5), integers("uint8", 5, 4), *zeros)
    operands = integers("uint8", 1, 2, 4, 5), integers("uint8", 3, 2, 2, 2), zeros[0], np.uint8(70)
    cases.assert_op("ConvInteger", *operands, pads=[1, 0, 1, 1])


def test_quantized_attention_and_embedding():
    scale, zero = np.float32(0.01), np.uint8(60)
    operands = integers("uint8", 2, 5, 6), integers("int8", 6, 18), floats(18), scale, scale
    assert_op("QAttention", *operands, PADDING, zero, np.int8(3), num_heads=2)
    ids = integers("int32", 2, 5)
    tables = (integers("uint8", *shape) for shape in [(120, 4), (7, 4), (2, 4), (4,), (4,)])
    operands = ids, ids % 2, *tables, PADDING, *[scale] * 5, *[zero] * 5
    assert_op("QEmbedLayerNormalization", *operands, live=2, outputs=2)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_weights_of_few_bits_in_blocks(bits, has_zeros):
    packed, zeros = integers("uint8", 5, 3, 2 * bits), integers("uint8", 5, -(-3 * bits // 8))
    operands = floats(2, 40), packed, floats(5, 3) / 50, zeros if has_zeros else None
    assert_op("MatMulNBits", *operands, K=40, N=5, bits=bits, block_size=16)
