"""The APU targets, and LiteRT's real MediaTek plugin over a stand-in for MediaTek's library."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph, get_target
from npubridge.tflite.reader import read
from npubridge.verify.compiler import Compiler
from tests.support import Net, op_counts, random_feeds, worst_snr
from tests.targets.test_vela_placement import accepted, refused

NEURON_MAXIMUM, NEURON_TRANSPOSE_CONV = 65, 91


def convert(model, target="apu", **options):
    feeds = random_feeds(model, 8)
    options = {"effort": "fast", "io_layout": "nhwc"} | options
    return convert_subgraph(model, target, calibration=feeds, **options)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Gives the compiled file, the verdict, and the operations that Neuron was asked for."""
    pytest.importorskip("ai_edge_litert.aot.vendors.mediatek.target")
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    source, library = Path(__file__).with_name("neuron_stand_in.c"), "libneuron_adapter.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / library, source], check=True)
    package = f"def path_to_sdk_libs(version):\n    return {str(tmp_path)!r}\n"
    (tmp_path / "ai_edge_litert_sdk_mediatek.py").write_text(package)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("NEURON_OPS", str(tmp_path / "ops"))

    def run(result, chip="MT8188"):
        compiler = Compiler(get_target("apu"), chip)
        content, report = compiler.compile(result.tflite, result.report, Path("unsaved"))
        return content, report.compiler, set(map(int, (tmp_path / "ops").read_text().split()))

    return run


def spread_and_clipped(high):
    net = Net()
    x = net.ConvTranspose(net.input(1, 4, 5, 6), net.normal(4, 3, 3, 3), strides=[2, 2])
    return net.model(net.Clip(x, 0.0, high))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "float16"])
def test_the_plugin_leaves_the_predicted_ops(compiled, precision):
    net = Net(opset=20)
    model = net.model(*accepted(net), *list(refused(net))[:3])
    result = convert(model, precision=precision)
    content, verdict, _ = compiled(result)
    left = [op.name for op in read(content, "").model.operators if "CUSTOM" not in op.name]
    assert {"SIN", "FLOOR", "CUMSUM"} <= set(left)
    # The stand-in takes everything, so the plugin may take more than the hardware will.
    assert set(left) <= {op.op for op in result.report.ops if op.device != "npu"}
    assert verdict.cpu_ops <= len(result.report.cpu_ops)


@pytest.mark.slow
def test_neuron_is_told_of_the_relu_behind_a_transposed_convolution(compiled):
    _, verdict, codes = compiled(convert(spread_and_clipped(np.inf), precision="int16"))
    assert (verdict.agrees, verdict.cpu_ops) == (True, 0)
    assert {NEURON_TRANSPOSE_CONV, NEURON_MAXIMUM} <= codes
    for chip, message in [(None, "--accelerator mt8188"), ("mt1", "mt8189")]:
        with pytest.raises(ConversionError, match=message):
            Compiler(get_target("apu"), chip)


@pytest.mark.parametrize(("target", "precision"), [("apu", "int16"), ("verisilicon", "float32")])
@pytest.mark.parametrize("high", [np.inf, 6.0])
def test_no_activation_is_fused_into_a_transposed_convolution(target, precision, high):
    model = spread_and_clipped(high)
    result = convert(model, target, precision=precision, strict=True)
    operators = read(result.tflite, "").model.operators
    assert not any(op.options.get("fusedActivationFunction") for op in operators)
    assert worst_snr(result, model, random_feeds(model, 2, seed=5)) > 30


@pytest.mark.parametrize(("width", "count"), [(6, 1), (10, 0)])
def test_only_a_square_bilinear_resize_is_left_to_the_plugin(width, count):
    net = Net()
    model = net.model(
        net.Resize(net.input(1, 4, 6, width), "", np.float32([1, 1, 2, 2]), mode="linear")
    )
    result = convert(model, strict=True)
    assert op_counts(result)["RESIZE_BILINEAR"] == count
    assert worst_snr(result, model, random_feeds(model, 2, seed=5)) > 28


def test_the_older_stack_doubts_float16_weights_and_gets_no_long_dilation():
    net = Net()
    model = net.model(net.conv(net.input(1, 8, 16, 16), 8, 8, 3, p=6, group=8, dilations=[6, 6]))
    result = convert(model, "apu-legacy", precision="float16")
    assert {op.op for op in result.report.uncertain_ops} == {"DEQUANTIZE"}
    assert all(
        op.options.get("dilationHFactor", 1) == 1 for op in read(result.tflite, "").model.operators
    )
