"""Dynamic quantization and 4-bit weights."""

import pytest
from ai_edge_litert import schema_py_generated as schema

from npubridge import convert_subgraph
from npubridge.tflite.runtime import Session
from tests.support import Net, op_counts, operators, random_feeds, worst_snr
from tests.transformers import sentences, transformer

TYPES = schema.TensorType


def converted(model, samples=32, target="xnnpack", **options):
    options = {"precision": "dynamic", **options}
    calibration = sentences(model, samples) if samples else None
    result = convert_subgraph(model, target, calibration=calibration, **options)
    return worst_snr(result, model, sentences(model, 8, seed=2)), result


def weight_types(result, name="FULLY_CONNECTED"):
    return [inputs[1].type for op, _, inputs, _ in operators(result) if op == name]


@pytest.mark.parametrize("kind", [{}, {"rms": True}, {"post_norm": True, "masked": True}])
def test_a_dynamic_file_needs_no_samples(kind):
    score, result = converted(transformer(**kind), samples=0)
    assert score > 25
    assert set(weight_types(result)) == {TYPES.INT8}
    assert op_counts(result)["EMBEDDING_LOOKUP"] == 1
    assert {op.dtype for op in result.report.ops if op.macs} == {"float32"}
    assert result.report.min_runtime >= "2.17"
    predicted = {index for index, op in enumerate(result.report.ops) if op.device == "npu"}
    assert predicted == Session(result.tflite).delegated()


def test_rotation_costs_no_op_and_gains(monkeypatch):
    rotated, result = converted(transformer(), samples=0)
    monkeypatch.setattr("npubridge.pipeline.prepare.rotate_freely", lambda _: False)
    plain, other = converted(transformer(), samples=0)
    assert rotated > plain
    assert len(result.report.ops) < len(other.report.ops)


def test_long_attention_multiplies_in_int8_if_samples_show_no_harm():
    _, result = converted(transformer(tokens=128, layers=1, sharpness=0.3), samples=12)
    products = [op.dtype for op in result.report.ops if op.op == "BATCH_MATMUL"]
    assert sorted(products) == ["float32"] * 4 + ["int8"] * 4


@pytest.mark.parametrize("kind", [{}, {"masked": True}])
def test_scores_that_outgrow_the_cache_are_computed_in_blocks(monkeypatch, kind):
    model = transformer(tokens=200, layers=1, sharpness=0.3, **kind)
    whole_db, _ = converted(model, samples=12)
    monkeypatch.setattr("npubridge.balance.blocks._CACHED_SCORES", 200 * 200 // 3)
    blocks_db, result = converted(model, samples=12)
    rows = [outputs[0].shape[-2] for op, *_, outputs in operators(result) if op == "SOFTMAX"]
    assert sorted(rows) == [66] * 4 + [67] * 8
    assert blocks_db > whole_db - 1


def test_four_bits_halve_the_weights_and_samples_improve_them():
    model = transformer()
    _, eight = converted(model, samples=0)
    blind, _ = converted(model, samples=0, weight_bits=4)
    fitted, four = converted(model, weight_bits=4)
    assert fitted > max(blind + 1, 10)
    assert TYPES.INT4 in weight_types(four)
    assert len(four.tflite) < 0.8 * len(eight.tflite)
    assert any("4-bit weights" in note for note in four.report.notes)


def test_the_layer_that_matters_most_keeps_eight_bits():
    net = Net()
    x = net.input(4, 256)
    quiet = [net.MatMul(x, net.normal(256, 256, scale=0.001)) for _ in range(3)]
    loud = net.MatMul(net.Tanh(x), net.normal(256, 32), name="loud")
    model = net.model(net.Concat(*quiet, loud, axis=1))
    options = {"precision": "dynamic", "weight_bits": 4, "effort": "fast"}
    result = convert_subgraph(model, "xnnpack", calibration=random_feeds(model, 8), **options)
    assert weight_types(result) == [TYPES.INT4] * 3 + [TYPES.INT8]
    assert worst_snr(result, model, random_feeds(model, 4, seed=2)) > 33


@pytest.mark.parametrize("width", [63, 64])
def test_convolutions_and_odd_rows_stay_at_eight_bits(width):
    net = Net()
    x = net.Relu(net.conv(net.input(1, 16, 3, 3), 16, width, k=3))
    model = net.model(net.MatMul(net.Flatten(x), net.normal(width, 48)))
    result = convert_subgraph(model, "xnnpack", precision="dynamic", weight_bits=4)
    assert weight_types(result, "CONV_2D") == [TYPES.INT8]
    assert weight_types(result) == [TYPES.INT8 if width % 2 else TYPES.INT4]
    assert worst_snr(result, model, random_feeds(model, 8)) > 15


def layers():
    net = Net()
    x = net.Relu(net.conv(net.input(1, 32, 6, 6), 32, 64, k=3))
    return net.model(net.MatMul(net.Flatten(net.conv(x, 64, 32)), net.normal(512, 40)))


def static(target, **options):
    model = layers()
    result = convert_subgraph(model, target, calibration=random_feeds(model, 32), **options)
    assert worst_snr(result, model, random_feeds(model, 8, seed=2)) > 12
    return result


def test_static_dense_layers_are_packed_for_xnnpack():
    assert weight_types(static("xnnpack", weight_bits=4)) == [TYPES.INT4]


def test_vela_compresses_four_bit_values(monkeypatch):
    pytest.importorskip("ethosu")
    monkeypatch.setattr("npubridge.verify.placement.can_measure_memory", lambda _: True)
    eight, four = (static("ethos-u", weight_bits=bits).report for bits in (8, 4))
    assert not four.memory.estimated
    assert four.memory.flash_bytes < 0.7 * eight.memory.flash_bytes
    assert any("flash" in note for note in four.notes)


@pytest.mark.parametrize("target", ["apu", "edgetpu"])
def test_a_target_that_gains_nothing_says_so(target):
    result = static(target, weight_bits=4, effort="fast")
    assert any("gains nothing" in warning for warning in result.report.warnings)
    # The files differ only in the arguments that they record.
    plain = static(target, effort="fast").tflite
    assert result.tflite.replace(b'"weight_bits":4', b'"weight_bits":8') == plain


def test_a_layer_named_float16_stays_so_among_4_bit_layers():
    net = Net()
    hidden = net.Tanh(net.MatMul(net.input(4, 256), net.normal(256, 256, scale=0.1)))
    model = net.model(net.MatMul(hidden, net.normal(256, 32), name="head"))
    options = {"precision": "dynamic", "weight_bits": 4, "op_precision": {"head": "float16"}}
    result = convert_subgraph(model, "xnnpack", **options)
    stored = [inputs[0].type for op, _, inputs, _ in operators(result) if op == "DEQUANTIZE"]
    assert set(stored) == {TYPES.FLOAT16}
    assert TYPES.INT4 in weight_types(result)
