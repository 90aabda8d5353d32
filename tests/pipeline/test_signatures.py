"""Several entry points in one file."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from npubridge import ConversionError, convert_subgraph
from tests.support import Net, oracle, random_feeds, snr

WIDTH = 96
SETTINGS = [("apu", "int8"), ("ethos-u", "int16"), ("xnnpack", "dynamic"), ("edgetpu", "int8")]


def network(length):
    net = Net()
    x = net.input(1, length, WIDTH, name="x")
    for _ in range(3):
        x = net.Relu(net.MatMul(x, net.normal(WIDTH, WIDTH, scale=0.15)))
    return net.model(net.Identity(x, name="y"))


def both(target, precision):
    models = {"short": network(5), "long": network(WIDTH)}
    signatures = {k: {"graph": m, "calibration": random_feeds(m, 16)} for k, m in models.items()}
    return models, convert_subgraph(
        models["long"], target, precision=precision, signatures=signatures
    )


def assert_each_is_right(models, result):
    for key, model in models.items():
        run = Interpreter(model_content=result.tflite).get_signature_runner(key)
        feeds = random_feeds(model, 3, seed=2)
        for feed, wanted in zip(feeds, oracle(model, feeds), strict=True):
            assert snr(*wanted.values(), *run(**feed).values()) > 22
            assert snr(*wanted.values(), *result.run(feed, signature=key).values()) > 22


@pytest.mark.parametrize(("target", "precision"), SETTINGS)
def test_each_signature_is_right_and_the_weights_stand_once(target, precision):
    models, result = both(target, precision)
    assert_each_is_right(models, result)
    assert len(result.tflite) < 2 * 3 * WIDTH**2


def test_a_source_keeps_its_signatures(tmp_path):
    models, first = both("xnnpack", "float32")
    first.save(tmp_path / "two.tflite")
    again = convert_subgraph(tmp_path / "two.tflite", "xnnpack", precision="dynamic")
    assert_each_is_right(models, again)


def test_a_state_has_one_scale_in_all_signatures():
    def stepper(gain):
        net = Net()
        x, state = net.input(1, 8, name="x"), net.input(1, 8, name="h")
        return net.model(net.Mul(net.Tanh(net.Add(x, state)), gain, name="next"))

    models = {"soft": stepper(0.5), "loud": stepper(3)}
    samples = np.random.default_rng(0).normal(size=(24, 8)).astype(np.float32)
    result = convert_subgraph(
        models["soft"],
        calibration=samples,
        io_dtype="int8",
        state={"h": "next:0"},
        signatures={key: {"graph": model} for key, model in models.items()},
    )
    ports = [p for p in (*result.report.inputs, *result.report.outputs) if p.name != "x"]
    assert len(ports) == 4
    assert len({(port.scale, port.zero_point) for port in ports}) == 1


@pytest.mark.parametrize(
    ("signatures", "message"),
    [
        ({}, "must be a dict"),
        ({"a/b": {}}, "cannot be named"),
        ({"a": {"effort": 1}}, "whole file"),
    ],
)
def test_bad_signatures_are_named(signatures, message):
    with pytest.raises(ConversionError, match=message):
        convert_subgraph(network(2), precision="float32", signatures=signatures)
