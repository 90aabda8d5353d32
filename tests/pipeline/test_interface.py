"""The file's inputs and outputs: constants, state, open axes, split outputs and types."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, parser
from PIL import Image

from npubridge import ConversionError, convert_segments, convert_subgraph
from npubridge.api import make_jobs
from npubridge.interface.sampling import file_feeds
from npubridge.pipeline.prepare import translated
from tests.support import Net, op_counts, oracle, random_feeds, snr, worst_snr

STATE = {"h": "next:0"}


def in_float(model, **arguments):
    return convert_subgraph(model, "xnnpack", precision="float32", **arguments)


def in_int8(model, calibration, **arguments):
    return convert_subgraph(model, "xnnpack", calibration=calibration, effort="fast", **arguments)


def parsed(text):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> g {text}')


def switch():
    return parsed("""(float[1,3] x, int64 mode, float[1,3] gain) => (float[1,3] y) {
        on = Cast<to=9>(mode)
        y = If(on) <then_branch = a () => (float[1,3] p) { p = Mul(x, gain) },
                    else_branch = b () => (float[1,3] q) { q = Tanh(x) }> }""")


def recurrent(batch=1):
    net = Net()
    x, h = net.input(batch, 3), net.input(batch, 5, name="h")
    mixed = net.Add(net.MatMul(x, net.normal(3, 5)), net.MatMul(h, net.normal(5, 5, scale=0.3)))
    state = net.Tanh(mixed, name="next")
    return net.model(net.MatMul(net.Sigmoid(state), net.normal(5, 2), name="y"), state)


def detector(channels=(4, 1, 3), sizes=((4, 6), (2, 3))):
    """Each level joins boxes and scores, and then the levels are joined."""
    net, levels = Net(), []
    x = net.input(1, 3, *sizes[0])
    for level, size in enumerate(sizes):
        boxes, *logits = (net.conv(x, 3, n, s=1 + level) for n in channels)
        joined = net.Concat(net.Mul(boxes, 200.0), *map(net.Sigmoid, logits), axis=1)
        levels.append(net.Reshape(joined, [1, sum(channels), size[0] * size[1]]))
    return net.model(net.Transpose(net.Concat(*levels, axis=2), perm=[0, 2, 1], name="y"))


@pytest.mark.parametrize(("mode", "op"), [(1, "MUL"), (0, "TANH")])
@pytest.mark.parametrize("carried", [False, True])
def test_constants_fold_an_if(mode, op, carried):
    fixed = {"mode": np.array(mode), "gain": np.float32([[2, 3, 4]])}
    feeds = [{"x": feed["x"], **fixed} for feed in random_feeds(switch(), 3)]
    samples = feeds if carried else [feed["x"] for feed in feeds]
    result = in_float(switch(), constants={"mode": mode, "gain": [2, 3, 4]}, calibration=samples)
    assert op_counts(result) == {op: 1}
    assert snr(oracle(switch(), feeds)[0]["y"], result.run({"x": feeds[0]["x"]})["y"]) > 90


@pytest.mark.parametrize(
    ("constants", "message"),
    [
        ({"rate": 1}, "can fix only"),
        ({"mode": 0.5}, "int64, cannot hold"),
        ({"mode": "on"}, "numbers"),
        ({"gain": [1, 2]}, r"the input has \[1, 3\]"),
        ([1], "must be a dict"),
    ],
)
def test_wrong_constants_are_refused(constants, message):
    with pytest.raises(ConversionError, match=message):
        in_float(switch(), constants=constants)


def test_frames_alone_calibrate_on_the_models_own_state():
    model, frames = recurrent(), Net().normal(6, 1, 3)
    wanted, h = [], np.zeros((1, 5), np.float32)
    for x in frames:
        wanted.append({"x": x, "h": h})
        h = oracle(model, wanted[-1:])[0]["next:0"]
    (made,) = translated(make_jobs(graph=model, target="xnnpack", state=STATE))
    assert made.inputs["h"].state == "next:0"
    got = [feed["h"] for feed in file_feeds(made, iter(frames))]
    np.testing.assert_allclose(got, [feed["h"] for feed in wanted], atol=1e-5)
    given = [{**feed, "h": feed["h"] + 1} for feed in wanted]
    got = [feed["h"] for feed in file_feeds(made, iter(given))]
    np.testing.assert_array_equal(got, [feed["h"] for feed in given])


def test_segments_calibrate_on_the_models_own_state_too():
    model, frames = recurrent(), Net().normal(40, 3)
    segments = convert_segments(
        model, calibration=frames[:-1], state=STATE, host=["Sigmoid"], effort="fast"
    )
    feed = {"x": frames[-1:], "h": np.full((1, 5), 0.5, np.float32)}
    assert snr(oracle(model, [feed])[0]["y:0"], segments.run(feed)["y:0"]) > 25


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"state": {"next:0": "h"}}, "input: output"),
        ({"state": {"h": "y:0"}}, r"shape \[1, 5\].*\[1, 2\]"),
        ({"state": STATE, "io_dtype": {"h": "int8"}}, "same `io_dtype`"),
        ({"state": {"h": "y:0", "x": "y:0"}}, "output of its own"),
        ({"state": STATE, "constants": {"h": 0}}, "Choose one"),
    ],
)
def test_a_pair_that_cannot_share_its_bytes_is_refused(arguments, message):
    with pytest.raises(ConversionError, match=message):
        in_float(recurrent(), **arguments)


def test_an_open_state_takes_the_batch_of_the_frames():
    result = in_float(recurrent("n"), state=STATE, calibration=np.ones((4, 2, 3)))
    assert [port.source_shape for port in result.report.inputs] == [(2, 3), (2, 5)]


@pytest.mark.parametrize("form", ["array", "iterator", "unbatched", "nhwc", "npy", "images"])
def test_open_axes_come_from_the_samples(tmp_path, form):
    net = Net()
    model = net.model(net.conv(net.input("n", 3, "height", "width"), 3, 2))
    x = net.normal(5, 3, 4, 6)
    np.save(tmp_path / "x.npy", x)
    for index in range(5):
        Image.new("RGB", (6, 4), (index, 9, 90)).save(tmp_path / f"{index}.png")
    forms = {"iterator": iter(x[:, None]), "unbatched": iter(x), "nhwc": x.transpose(0, 2, 3, 1)}
    forms |= {"array": x, "npy": tmp_path / "x.npy", "images": tmp_path}
    result = in_float(model, calibration=forms[form], mean=0, std=255)
    assert result.report.calibration_samples == 5
    assert worst_snr(result, model, [{"x": x[:1]}]) > 90


@pytest.mark.parametrize("shape", [{}, {"channels": (2, 2, 2), "sizes": ((3, 2), (2, 1))}])
def test_split_outputs_gives_boxes_and_scores_a_scale_each(shape):
    model = detector(**shape)
    feeds = random_feeds(model, 40)
    result = in_int8(model, iter(feeds[1:]), split_outputs=True, io_dtype={"y:0": "int8"})
    assert result.report.calibration_samples == 39
    wanted, got = oracle(model, feeds[:1])[0]["y:0"], result.run(feeds[0])
    edge, end = shape.get("channels", [4])[0], wanted.shape[2]
    assert list(got) == [f"y:0_0_{edge}", f"y:0_{edge}_{end}"]
    assert {port.dtype for port in result.report.outputs} == {"int8"}
    for part, expected in zip(got.values(), np.split(wanted, [edge], axis=2), strict=True):
        assert snr(expected, part) > 30
    assert not {"SLICE", "STRIDED_SLICE"} & set(op_counts(result))


@pytest.mark.parametrize(("gain", "outputs"), [(1.0, 1), (100.0, 2)])
def test_split_outputs_goes_by_range_without_samples_too(gain, outputs):
    net = Net()
    x = net.input(1, 3, 4, 5)
    model = net.model(net.Concat(net.Mul(net.conv(x, 3, 4), gain), net.conv(x, 3, 4), axis=1))
    (feed,) = random_feeds(model, 1)
    got = in_float(model, split_outputs=True).run(feed)
    assert len(got) == outputs
    assert snr(*oracle(model, [feed])[0].values(), np.concatenate([*got.values()], 1)) > 90


def test_int32_ports_serve_token_ids_and_classes():
    net = Net()
    ids = net.Reshape(net.input(1, 6, name="ids"), [2, 3])
    rows = net.Gather(net.normal(9, 4), ids)
    model = net.model(net.ArgMax(rows, axis=2, name="best"), rows)
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    feed = {"ids": np.array([[8, 0, 3, 3, 1, 5]])}
    result = in_float(model, io_dtype="int32")
    ports = (*result.report.inputs, *result.report.outputs)
    assert [port.dtype for port in ports] == ["int32", "int32", "float32"]
    assert worst_snr(result, model, [feed]) > 90
    with pytest.raises(ConversionError, match="int32 cannot represent"):
        result.run({"ids": feed["ids"] + 2**31})
    with pytest.raises(ConversionError, match="holds real numbers"):
        in_float(model, io_dtype={rows: "int32"})


@pytest.mark.parametrize(("precision", "floor"), [("int16", 38), ("int8", 25)])
def test_int16_ports(precision, floor):
    net = Net()
    model = net.model(net.conv(net.input(1, 3, 4, 5), 3, 4))
    feeds = random_feeds(model, 60)
    result = convert_subgraph(
        model, "ethos-u", calibration=feeds[2:], precision=precision, io_dtype="int16"
    )
    ports = (*result.report.inputs, *result.report.outputs)
    assert {(port.dtype, port.zero_point) for port in ports} == {("int16", 0)}
    assert worst_snr(result, model, feeds[:2]) > floor


def test_a_result_runs_from_several_threads():
    net = Net()
    model = net.model(net.conv(net.input(1, 8, 16, 16), 8, 8, 3))
    result, feeds = in_float(model), random_feeds(model, 8) * 20
    wanted = [result.run(feed) for feed in feeds]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            got = list(pool.map(result.run, feeds))
    finally:
        sys.setswitchinterval(interval)
    np.testing.assert_equal(got, wanted)


@pytest.mark.parametrize("path", [None, "", 3, "a\0b"])
def test_saving_without_a_file_name_is_refused(path):
    with pytest.raises(ConversionError, match="Give a file name"):
        in_float(recurrent()).save(path)


def test_a_tflite_source_is_known_by_its_content_and_keeps_its_ports(tmp_path):
    net = Net()
    model = net.model(net.conv(net.input(1, 3, 4, 5), 3, 6))
    first = in_int8(model, random_feeds(model, 20), io_layout="nhwc", io_dtype="int8")
    first.save(tmp_path / "download")
    second = convert_subgraph(tmp_path / "download", "ethos-u", io_layout="nhwc")
    old, new = (
        [(p.name, p.shape, p.dtype, p.zero_point) for p in (*r.report.inputs, *r.report.outputs)]
        for r in (first, second)
    )
    assert old == new
    as_float = convert_subgraph(tmp_path / "download", io_dtype="float32")
    assert as_float.report.inputs[0].dtype == "float32"
