"""Models with unconvertible nodes, as .tflite segments and host segments."""

import json
import os
import random
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from npubridge import ConversionError, Graph, convert_segments, convert_subgraph, load_segments
from npubridge.frontend import registry
from tests.converters.onnx.cases import floats, ints, parsed
from tests.support import Net, op_counts, oracle, random_feeds, snr, worst_snr

VERSION_1 = Path(__file__).parents[1] / "data/segments/version_1.zip"
HALVES = "g (float[4] x) => (y) { a, b = Split <num_outputs = 2> (x) y = Add(a, b) }"


@pytest.fixture(autouse=True)
def _some_plain_ops_have_no_converter(monkeypatch):
    for op_type in ("Atan", "Asinh"):
        monkeypatch.delitem(registry._CONVERTERS, op_type)


def detector():
    """Sixteen boxes with one score each; gives the boxes and scores that survive."""
    net = Net()
    features = net.Relu(net.conv(net.input(1, 3, 8, 8), 3, 8, k=3, s=2, p=1), name="stem")
    corners = net.Sigmoid(net.conv(features, 8, 4))
    boxes = net.Transpose(net.Reshape(corners, [1, 4, 16]), perm=[0, 2, 1], name="boxes")
    scores = net.Reshape(net.Sigmoid(net.conv(features, 8, 1)), [1, 1, 16], name="scores")
    limits = [16], np.float32([0.3]), np.float32([0.4])
    chosen = net.NonMaxSuppression(boxes, scores, *limits, name="nms")
    kept = net.Gather(chosen, np.int64(2), axis=1, name="kept")
    return net.model(net.Gather(boxes, kept, axis=1), net.Gather(scores, kept, axis=2), chosen)


def interrupted(op_type="Atan", declared=None, **attributes):
    """A host op between convolutions, with a skip connection and shape arithmetic around it."""
    net = Net()
    first = net.conv(net.input("n", 3, 4, 6), 3, 5, k=3, p=1, name="first")
    middle = getattr(net, op_type)(net.Mul(first, 9), name="middle", **attributes)
    last = net.conv(net.Reshape(middle, net.Shape(first)), 5, 5, name="last")
    model = net.model(net.Add(last, first, name="sum"))
    if declared:
        model.graph.value_info.append(helper.make_tensor_value_info(middle, 1, declared))
    return model


def kinds(segments):
    return ["tflite" if hasattr(segment, "result") else "host" for segment in segments]


def in_float(model, **options):
    return convert_segments(model, "xnnpack", precision="float32", **options)


def test_the_default_error_names_the_cut_and_the_segments():
    with pytest.raises(ConversionError, match=r"(?s)'nms'.*boxes:0.*scores:0.*convert_segments"):
        convert_subgraph(detector(), calibration="random")


def test_a_detector_matches_onnx_runtime_in_float():
    model = detector()
    segments, feeds = in_float(model), random_feeds(model, 8)
    assert kinds(segments) == ["tflite", "host"]
    counts = set()
    for feed, wanted in zip(feeds, oracle(model, feeds), strict=True):
        got = segments.run(feed)
        assert list(got) == list(wanted)
        for name, value in wanted.items():
            np.testing.assert_allclose(got[name], value, atol=1e-5, strict=True)
        counts.add(len(got["nms:0"]))
    assert len(counts) > 1


def test_a_detector_runs_as_npu_body_and_host_tail():
    model = detector()
    feeds = random_feeds(model, 16)
    segments = convert_segments(model, "apu", calibration=iter(feeds), effort="fast", strict=True)
    body, tail = segments
    assert (body.result.report.subgraphs, op_counts(body.result)["CONV_2D"]) == (1, 3)
    assert tail.causes["nms"] == "no converter is registered for it."
    assert "nms: no converter" in repr(segments)
    found, expected = (
        {(index, box) for index, result in enumerate(results) for box in result["nms:0"][:, 2]}
        for results in (map(segments.run, feeds), oracle(model, feeds))
    )
    assert len(found & expected) > 0.9 * len(found | expected)


@pytest.mark.parametrize(
    "model",
    [interrupted(), interrupted("Trilu", ["n", 5, 4, 6], domain="com.microsoft")],
    ids=["standard", "custom"],
)
def test_conversion_goes_on_after_a_host_op_of_fixed_shape(model):
    before, feeds = model.SerializeToString(), random_feeds(model, 16)
    segments = convert_segments(model, calibration=iter(feeds), effort="fast")
    assert kinds(segments) == ["tflite", "host", "tflite"]
    assert list(segments[1].causes) == ["middle"]
    assert segments[2].result.report.calibration_samples == 16
    assert worst_snr(segments, model, feeds) > 25
    assert worst_snr(in_float(model), model, feeds) > 90
    assert model.SerializeToString() == before


def test_a_shape_that_depends_on_values_stays_on_the_host_whatever_is_declared():
    text = """g (float[1,6] x) => (y) <int64[2,3] places> {
        a = MatMul(x, w)
        positive = Relu(a)
        places = NonZero(positive)
        real = Cast <to = 1> (places)
        y = MatMul(mix, real)
    }"""
    model = parsed(text, w=floats(6, 6), mix=floats(2, 2))
    segments = in_float(model)
    assert kinds(segments) == ["tflite", "host"]
    for feed, wanted in zip(feeds := random_feeds(model, 4), oracle(model, feeds), strict=True):
        np.testing.assert_allclose(segments.run(feed)["y"], wanted["y"], strict=True)


def test_light_ops_between_host_ops_stay_on_the_host():
    text = "g (float[2,3] x) => (y) { a = Asinh(x) b = Neg(a) c = Atan(b) y = MatMul(c, w) }"
    model = parsed(text, w=floats(3, 4))
    segments = in_float(model)
    assert kinds(segments) == ["host", "tflite"]
    assert list(segments[0].causes) == ["a", "b", "c"]
    assert worst_snr(segments, model, random_feeds(model, 2)) > 90


def test_outputs_that_are_inner_tensors_inputs_or_constants():
    text = """g (float[2,3] x, float[1] idle) => (y, size, a, x) {
        a = MatMul(x, w) y = Atan(a) size = Shape(a)
    }"""
    model = parsed(text, w=floats(3, 4))
    assert worst_snr(in_float(model), model, random_feeds(model, 2)) > 90


def test_a_branch_reads_tensors_of_earlier_segments():
    text = """g (float[2,3] x) => (y) {
        a = MatMul(x, w)
        total = ReduceSum <keepdims = 0> (a)
        rising = Greater(total, zero)
        c = If(rising) <
            then_branch = yes () => (float[2,3] o) { o = MatMul(a, w) },
            else_branch = no () => (float[2,3] o) { o = Neg(x) }
        >
        y = MatMul(c, w)
    }"""
    model = parsed(text, w=floats(3, 3), zero=np.float32(0))
    segments = in_float(model)
    assert kinds(segments) == ["tflite", "host", "tflite"]
    assert worst_snr(segments, model, random_feeds(model, 8)) > 90


def test_the_host_computes_in_the_width_of_the_source():
    text = "g (float16[2,3] x) => (y) { a = MatMul(x, w) b = Atan(a) y = Add(b, row) }"
    model = parsed(text, w=floats(3, 4).astype("float16"), row=floats(4).astype("float16"))
    feed = {"x": floats(2, 3).astype("float16")}
    assert snr(oracle(model, [feed])[0]["y"], in_float(model).run(feed)["y"]) > 50


def test_a_quantized_model_needs_no_samples():
    pair = "{0}q = QuantizeLinear({0}, s, z) {0}r = DequantizeLinear({0}q, s, z)".format
    text = f"""g (float[2,3] x) => (yr) {{
        weight = DequantizeLinear(w, fine)
        {pair("x")} a = MatMul(xr, weight) {pair("a")}
        b = Atan(ar) {pair("b")}
        c = MatMul(br, weight) {pair("c")} y = Add(cr, ar) {pair("y")}
    }}"""
    codes = np.int8([[90, -20, 3], [-127, 7, 50], [11, 60, -80]])
    model = parsed(text, w=codes, fine=np.float32(0.01), s=np.float32(0.05), z=np.int8(0))
    segments = convert_segments(model)
    assert kinds(segments) == ["tflite", "host", "tflite"]
    assert worst_snr(segments, model, random_feeds(model, 4)) > 30


def test_int32_for_all_ports_leaves_the_real_ones_alone():
    net = Net()
    scores = net.conv(net.Atan(net.conv(net.input(1, 3, 4, 6), 3, 5)), 5, 4)
    model = net.model(scores, net.ArgMax(scores, axis=1))
    segments = in_float(model, io_dtype="int32")
    assert [port.dtype for port in segments[-1].result.report.outputs] == ["float32", "int32"]
    assert worst_snr(segments, model, random_feeds(model, 2)) > 90


def test_options_reach_the_segments_that_they_concern():
    model = interrupted()
    feeds = random_feeds(model, 16)
    first, _, last = segments = convert_segments(
        model, calibration=feeds, effort="fast", io_layout="nhwc", io_dtype="int8", cpu=["last"]
    )
    forms = {
        port.name: (port.layout, port.dtype)
        for report in (first.result.report, last.result.report)
        for port in (*report.inputs, *report.outputs)
    }
    assert forms.pop("x") == forms.pop("sum:0") == ("nhwc", "int8")
    assert set(forms.values()) == {("source", "float32")}
    assert not first.result.report.cpu_ops
    assert last.result.report.cpu_ops
    assert worst_snr(segments, model, feeds) > 25


def test_nodes_can_be_forced_to_the_host_and_the_graph_can_be_cut():
    segments = in_float(detector(), host=["Sigmoid"], inputs=["stem:0"], outputs=["kept:0"])
    body, tail = segments
    assert (body.inputs, tail.outputs) == (("stem:0",), ("kept:0",))
    assert "LOGISTIC" not in op_counts(body.result)
    assert segments.run({"stem:0": floats(1, 8, 4, 4)})["kept:0"].ndim == 1


def test_random_calibration_is_reported_for_every_file():
    first, _, last = convert_segments(interrupted(), calibration="random", effort="fast")
    assert all("timing only" in repr(segment.result) for segment in (first, last))


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (Graph(), {}, "only an ONNX model"),
        (detector(), {"host": ["ghost"]}, "`host` names"),
        (detector(), {"cpu": ["ghost"]}, "`cpu` names"),
        (detector(), {"io_dtype": {"boxes:0": "int8"}}, "`io_dtype` names"),
        (parsed(HALVES), {"inputs": ["a"]}, "Name its other outputs too"),
        (parsed("g (float[3] x) => (y) { y = Atan(x) }"), {}, "every node would run on the host"),
        (parsed("g (float[3] x) => (y) { y = Add(x, w) }", w=floats(4)), {}, "run it either"),
    ],
)
def test_refusals(model, options, cause):
    with pytest.raises(ConversionError, match=cause):
        in_float(model, **options)


def test_an_op_that_onnx_runtime_lacks_converts_and_says_so_when_run():
    segments = in_float(interrupted("Secret", domain="vendor"))
    assert kinds(segments) == ["tflite", "host"]
    with pytest.raises(ConversionError, match=r"(?s)'middle'.*Secret.*session_options"):
        segments.run({"x": floats(1, 3, 4, 6)})


def test_a_wrongly_declared_shape_is_caught_when_run():
    segments = in_float(interrupted("Trilu", [1, 4, 6, 5], domain="com.microsoft"))
    with pytest.raises(ConversionError, match=r"'middle:0' the shape \[1, 5, 4, 6\]"):
        segments.run({"x": floats(1, 3, 4, 6)})


def test_a_tail_needs_onnx_runtime_only_to_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    segments = convert_segments(detector(), calibration=floats(4, 3, 8, 8), effort="fast")
    with pytest.raises(ConversionError, match=r"npubridge\[host\]"):
        segments.run({"x": floats(1, 3, 8, 8)})


def test_external_weights_are_copied_into_host_segments(tmp_path):
    path, feeds = tmp_path / "model.onnx", random_feeds(detector(), 1)
    onnx.save(detector(), path, save_as_external_data=True, size_threshold=0, location="data")
    segments = in_float(path)
    (tmp_path / "data").unlink()
    assert worst_snr(segments, detector(), feeds) > 90


def test_saved_segments_load_and_have_the_same_bytes(tmp_path):
    model = interrupted()
    in_float(model).save(tmp_path / "one.zip")
    loaded = load_segments(tmp_path / "one.zip")
    assert worst_snr(loaded, model, random_feeds(model, 2)) > 90
    for again in (loaded, in_float(model)):
        again.save(tmp_path / "two.zip")
        assert (tmp_path / "one.zip").read_bytes() == (tmp_path / "two.zip").read_bytes()


def test_the_example_of_the_page_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/segments.md").read_text()
    monkeypatch.chdir(tmp_path)
    onnx.save(detector(), "detector.onnx")
    names = {"samples": floats(16, 3, 8, 8)}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["outputs"]["nms:0"].shape[1] == 3
    assert Path("body.tflite").read_bytes() == load_segments("detector.zip")[0].result.tflite


def test_a_failed_save_leaves_the_old_archive(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "old.zip").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ConversionError, match="No space"):
        load_segments(VERSION_1).save(tmp_path / "old.zip")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_version_1_still_runs():
    """The archive holds `interrupted()` in int8, calibrated on these feeds."""
    segments, model = load_segments(VERSION_1), interrupted()
    assert kinds(segments) == ["tflite", "host", "tflite"]
    assert worst_snr(segments, model, random_feeds(model, 16)) > 25


def rewritten(path, change, compression=zipfile.ZIP_STORED):
    """The version-1 archive, after `change` has had its manifest and its other files."""
    with zipfile.ZipFile(VERSION_1) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(files["manifest.json"])
    change(manifest, files)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in {**files, "manifest.json": json.dumps(manifest)}.items():
            archive.writestr(name, content)
    return path


def with_external_weight(_, files):
    model, weight = onnx.load_from_string(files["1.onnx"]), numpy_helper.from_array(ints(1), "w")
    onnx.external_data_helper.set_external_data(weight, "../beside")
    model.graph.initializer.append(weight)
    files["1.onnx"] = model.SerializeToString()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest, _: manifest.update(version=2), "version 2.*Upgrade"),
        (lambda manifest, _: manifest.update(outputs=["ghost"]), "no earlier segment gives"),
        (lambda manifest, _: manifest["segments"].reverse(), "no earlier segment gives"),
        (lambda manifest, _: manifest["segments"][0].update(file="../0.tflite"), "plain file name"),
        (lambda manifest, _: manifest["inputs"][0].update(dtype="object"), "is object"),
        (lambda _, files: files.pop("2.tflite"), "2.tflite"),
        (with_external_weight, "other files"),
    ],
)
def test_archives_that_do_not_hold_together(tmp_path, change, cause):
    with pytest.raises(ConversionError, match=cause):
        load_segments(rewritten(tmp_path / "changed.zip", change))


def test_absent_and_compressed_archives(tmp_path):
    with pytest.raises(ConversionError, match="is no file"):
        load_segments(tmp_path / "absent.zip")
    with pytest.raises(ConversionError, match="compressed"):
        load_segments(rewritten(tmp_path / "small.zip", lambda *_: None, zipfile.ZIP_DEFLATED))


def test_a_damaged_archive_is_refused_or_loads_unchanged(tmp_path):
    rng, whole, refused = random.Random(0), repr(load_segments(VERSION_1)), 0
    for _ in range(200):
        content = bytearray(VERSION_1.read_bytes())
        # The directory at the end has no checksum of its own.
        content[-rng.randint(1, rng.choice([400, len(content)]))] ^= 1 << rng.randrange(8)
        (tmp_path / "damaged.zip").write_bytes(content)
        try:
            assert repr(load_segments(tmp_path / "damaged.zip")) == whole
        except ConversionError:
            refused += 1
    assert refused > 100


def test_the_host_draws_random_numbers():
    segments = in_float(interrupted("RandomNormalLike"), shapes={"x": (1, 3, 4, 6)})
    assert "host" in kinds(segments)
    assert segments.run({"x": floats(1, 3, 4, 6)})["sum:0"].shape == (1, 5, 4, 6)
