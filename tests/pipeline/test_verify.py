"""The report's error is that of the file against the source, and its advice fits the target."""

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph, fusions, register_fusion
from npubridge.execute import cores, runner
from npubridge.pipeline import convert
from tests.quantize.test_search import SPREAD, uneven, unseen_snr
from tests.support import Net, oracle, random_feeds, snr, worst_snr


def activated(activation):
    net = Net(20)
    x = getattr(net, activation)(net.conv(net.input(1, 4, 6, 6), 4, 8))
    return net.model(net.conv(x, 8, 4))


@pytest.mark.parametrize("precision", ["int8", "mixed", "float32"])
def test_a_wrong_fusion_is_measured_and_named(precision, monkeypatch):
    monkeypatch.setattr(fusions, "_REGISTERED", {})

    @register_fusion("tanh")
    def tanh_is_no_sigmoid(b, op):
        return b.unary("sigmoid", op.inputs[0])

    real, result = unseen_snr(activated("Tanh"), precision=precision, effort="fast")
    assert result.report.outputs[0].snr_db == pytest.approx(real, abs=1)
    assert real < 8
    (warning,) = result.report.warnings
    assert "'tanh_is_no_sigmoid' alone leaves" in warning


def test_an_approximate_rewrite_is_measured():
    _, result = unseen_snr(activated("Gelu"), "edgetpu", effort="fast")
    (rule,) = [each for each in result.report.rewrites if each.approximate]
    assert result.report.outputs[0].snr_db < rule.snr_db < 80
    assert not result.report.warnings


def test_a_norm_that_was_only_recognised_is_no_fusion():
    net = Net(20)
    x = net.input(1, 4, 16)
    centred = net.Sub(x, net.ReduceMean(x, [-1]))
    variance = net.ReduceMean(net.Mul(centred, centred), [-1])
    model = net.model(net.Div(centred, net.Sqrt(net.Add(variance, 1e-5))))
    _, result = unseen_snr(model, "apu", effort="fast")
    assert "Recognised patterns: layer_norm x1." in str(result.report)
    assert str(result.report).count("layer_norm") == 1


@pytest.mark.parametrize("finish", [lambda n, y: y, lambda n, y: n.Transpose(y, perm=[0, 2, 1])])
def test_the_parts_of_a_joined_output_are_judged_separately(finish):
    net = Net()
    x = net.input(1, 4, 6, 6)
    boxes, scores = net.Mul(net.conv(x, 4, 4), 300), net.Sigmoid(net.conv(x, 4, 2))
    model = net.model(finish(net, net.Reshape(net.Concat(boxes, scores, axis=1), [1, 6, 36])))
    whole, result = unseen_snr(model, effort="fast", io_dtype="int8")
    (port,) = result.report.outputs
    assert whole > 30
    assert port.parts_snr_db == pytest.approx((whole, 0), abs=3)
    with pytest.raises(ConversionError, match=r"worst part.*split_outputs=True"):
        unseen_snr(model, effort="fast", io_dtype="int8", min_snr_db=20)
    assert unseen_snr(model, effort="fast", min_snr_db=20)[1].report.outputs[0].snr_db > 25


@pytest.mark.parametrize(("count", "checked"), [(4, 1), (16, 4), (100, 12)])
def test_a_fast_figure_is_close_to_that_of_fresh_samples(count, checked):
    net = Net()
    model = net.model(net.conv(net.Relu(net.conv(net.input(1, 4, 24, 24), 4, 8)), 8, 4))
    result = convert_subgraph(model, calibration=random_feeds(model, count), effort="fast")
    assert result.report.checked_samples == checked
    fresh = worst_snr(result, model, random_feeds(model, 20, seed=2))
    assert result.report.outputs[0].snr_db == pytest.approx(fresh, abs=3)


def test_a_figure_shows_that_the_ranges_are_still_growing():
    """The file holds the loud sample well, but only because it has seen it."""
    model = activated("Relu")
    feeds = random_feeds(model, 4)
    feeds[-1]["x"] *= 4
    result = convert_subgraph(model, calibration=feeds, effort="fast")
    assert worst_snr(result, model, feeds[-1:]) > 30 > 15 > result.report.outputs[0].snr_db


def test_one_sample_is_not_called_a_check():
    model = activated("Relu")
    report = convert_subgraph(model, calibration=random_feeds(model, 1)).report
    assert report.checked_samples == 0
    assert any("what set the ranges" in note for note in report.notes)


def test_float16_without_samples_gives_a_real_figure_or_none():
    result = convert_subgraph(activated("Relu"), precision="float16")
    real = worst_snr(result, activated("Relu"), random_feeds(activated("Relu"), 4))
    assert result.report.outputs[0].snr_db == pytest.approx(real, abs=6)
    # Values of 0 to 1 never reach these weights.
    net = Net()
    model = net.model(net.conv(net.Relu(net.Sub(net.input(1, 4, 6, 6), 2)), 4, 4, bias=False))
    assert convert_subgraph(model, precision="float16").report.outputs[0].snr_db is None


@pytest.mark.parametrize(
    ("target", "precision", "offered", "withheld"),
    [
        ("edgetpu", "int8", ["run on the CPU"], ["int16", "mixed", "dynamic"]),
        ("ethos-u", "int8", ['"mixed"', "run on the CPU"], ["dynamic"]),
        ("ethos-u", "int16", ["keep_float"], ["mixed", "dynamic"]),
        ("apu", "uint8", ['"int8"', '"mixed"'], ["dynamic", "on the CPU"]),
        ("xnnpack", "int8", ['"dynamic"', '"mixed"'], ["on the CPU"]),
    ],
)
def test_advice_names_only_what_the_target_can_do(target, precision, offered, withheld):
    with pytest.raises(ConversionError) as raised:
        unseen_snr(uneven(spread=SPREAD), target, precision=precision, effort="fast", min_snr_db=90)
    assert all(each in str(raised.value) for each in offered)
    assert not any(each in str(raised.value) for each in withheld)


def test_a_batch_counts_as_its_samples_in_the_search():
    net = Net()
    model = net.model(net.conv(net.Relu(net.conv(net.input(16, 3, 6, 6), 3, 8)), 8, 4))
    report = convert_subgraph(model, calibration=random_feeds(model, 4)).report
    assert "equalization" in {step.name for step in report.steps}
    assert not report.warnings


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_a_state_has_one_scale_and_its_error_is_that_of_a_sequence(precision):
    """A slow decay sums the errors of many frames, so one frame alone would flatter."""
    net = Net()
    x, h = net.input(1, 16, name="x"), net.input(1, 16, name="h")
    new = net.Add(net.Mul(h, 0.99), net.MatMul(x, net.normal(16, 16, scale=0.05)), name="new")
    model = net.model(net.MatMul(new, net.normal(16, 8), name="y"), new)
    frames = [{"x": feed["x"]} for feed in random_feeds(model, 200)]
    options = {"precision": precision, "io_dtype": precision, "effort": "fast"}
    result = convert_subgraph(model, "ethos-u", calibration=frames, state={"h": new}, **options)
    given, returned = result.report.inputs[1], result.report.outputs[1]
    assert (given.scale, given.zero_point) == (returned.scale, returned.zero_point)

    def rolled_out(run):
        results = [{new: np.zeros((1, 16), np.float32)}]
        for frame in frames:
            results.append(run({**frame, "h": results[-1][new]}))
        return [each["y:0"] for each in results[1:]]

    real = snr(rolled_out(lambda feed: oracle(model, [feed])[0]), rolled_out(result.run))
    assert result.report.checked_samples == len(frames) // 4
    assert result.report.outputs[0].snr_db == pytest.approx(real, abs=3)


def test_a_fault_in_the_file_alone_shows_in_the_error_of_a_sequence(monkeypatch):
    def swapping(file, target):
        for op in file.operators:
            for x in op.inputs:
                if x.is_constant and x.size == 16 * 8:
                    x.data = x.value[::-1].copy()
        return file

    monkeypatch.setattr(convert, "finished", swapping)
    net = Net()
    x, h = net.input(1, 16, name="x"), net.input(1, 16, name="h")
    new = net.Add(net.Mul(h, 0.5), x, name="new")
    model = net.model(net.MatMul(new, net.normal(16, 8), name="y"), new)
    frames = [{"x": feed["x"]} for feed in random_feeds(model, 32)]
    result = convert_subgraph(model, calibration=frames, state={"h": new}, effort="fast")
    assert result.report.outputs[0].snr_db < 6


def test_parallel_branches_cost_work_in_proportion(monkeypatch):
    loaded, load = [], runner.Session

    def counting(content, kernels, model):
        loaded.append(len(model.operators))
        return load(content, kernels, model)

    monkeypatch.setattr(runner, "Session", counting)
    monkeypatch.setattr(cores, "_MAX_WORKERS", 1)

    def operators_loaded(branches):
        net = Net()
        x = net.input(1, 4, 4, 4)
        parts = [net.conv(net.Relu(net.conv(x, 4, 4)), 4, 2) for _ in range(branches)]
        model = net.model(net.Concat(*parts, axis=1))
        loaded.clear()
        convert_subgraph(model, calibration=random_feeds(model, 8))
        return sum(loaded)

    assert operators_loaded(32) < 5 * operators_loaded(8)
