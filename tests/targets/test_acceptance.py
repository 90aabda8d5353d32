"""Graphs that vendors' compilers are known to refuse when they are written the plain way."""

import pytest

from npubridge import ConversionError
from tests.support import Net, exact, on_npu, op_counts, operators, quantized

NPUS = ["apu", "edgetpu", "ethos-u"]


def versions(result):
    return {(name, version) for name, version, *_ in operators(result)}


@pytest.mark.parametrize(
    ("target", "version"), [("xnnpack", 6), ("ethos-u", 6), ("apu", 3), ("edgetpu", 3)]
)
def test_groups_are_native_only_where_the_target_has_them(target, version):
    net = Net()
    result = on_npu(net.model(net.conv(net.input(1, 8, 5, 5), 8, 12, k=3, p=1, group=2)), target)
    assert [(name, number) for name, number, *_ in operators(result)] == [("CONV_2D", version)]


@pytest.mark.parametrize("target", ["xnnpack", *NPUS])
def test_one_group_a_channel_is_depthwise_with_a_multiplier(target):
    net = Net()
    result = on_npu(net.model(net.conv(net.input(1, 8, 5, 5), 8, 16, k=3, p=1, group=8)), target)
    assert op_counts(result) == {"DEPTHWISE_CONV_2D": 1}


@pytest.mark.parametrize("target", NPUS)
def test_relu_does_not_raise_the_version_of_a_transposed_convolution(target):
    net = Net()
    y = net.ConvTranspose(net.input(1, 4, 4, 4), net.normal(4, 4, 2, 2), strides=[2, 2])
    assert versions(on_npu(net.model(net.Relu(y)), target)) == {("TRANSPOSE_CONV", 3)}


@pytest.mark.parametrize(
    ("target", "builtins"), [("apu", 1), ("apu-legacy", 0), ("edgetpu", 0), ("ethos-u", 1)]
)
def test_gelu_is_kept_only_where_the_target_has_it(target, builtins):
    net = Net(20)
    result = on_npu(net.model(net.Gelu(net.conv(net.input(1, 4, 4, 4), 4, 4))), target)
    assert op_counts(result)["GELU"] == builtins
    assert any(rule.approximate for rule in result.report.rewrites) == (not builtins)


@pytest.mark.parametrize(("target", "builtins"), [("apu", 1), ("edgetpu", 0), ("ethos-u", 1)])
def test_hard_swish_and_leaky_relu_stay_on_the_npu(target, builtins):
    net = Net()
    y = net.HardSwish(net.conv(net.input(1, 3, 8, 8), 3, 8))
    y = net.conv(net.LeakyRelu(net.conv(y, 8, 8), alpha=0.1), 8, 4)
    counts = op_counts(on_npu(net.model(y), target))
    assert (counts["HARD_SWISH"], counts["LEAKY_RELU"], counts["CONV_2D"]) == (
        builtins,
        builtins,
        3,
    )


def test_large_mean_goes_in_stages():
    net = Net()
    model = net.model(net.conv(net.GlobalAveragePool(net.input(1, 3, 256, 128)), 3, 4))
    assert op_counts(on_npu(model, "edgetpu")) == {"MEAN": 2, "CONV_2D": 1}


def test_large_resize_goes_in_tiles():
    net = Net()
    model = net.model(
        net.Resize(net.input(1, 32, 128, 128), "", "", [1, 32, 256, 256], mode="linear")
    )
    counts = op_counts(on_npu(model, "edgetpu"))
    assert counts == {"SLICE": 4, "RESIZE_BILINEAR": 4, "CONCATENATION": 1}


@pytest.mark.parametrize("target", ["xnnpack", *NPUS])
def test_dilated_convolution_stays_one_op(target):
    net = Net()
    y = net.conv(net.input(1, 3, 12, 12), 3, 8, k=5, p=4, bias=False, dilations=[2, 2])
    y = net.BatchNormalization(y, *net.normal(3, 8), 1 + abs(net.normal(8)))
    model = net.model(net.Relu(y))
    assert op_counts(on_npu(model, target)) == op_counts(exact(model)) == {"CONV_2D": 1}


def test_edgetpu_gets_no_new_version_even_on_the_cpu():
    net = Net()
    model = net.model(net.Exp(net.Tanh(net.conv(net.input(1, 4, 4, 4), 4, 4))))
    assert ("EXP", 2) in versions(quantized(model, "ethos-u"))
    result = quantized(model, "edgetpu")
    assert ("EXP", 1) in versions(result)
    assert [op.dtype for op in result.report.cpu_ops if op.op == "EXP"] == ["float32"]


def test_edgetpu_gets_no_grouped_convolution_even_on_the_cpu():
    net = Net()
    result = quantized(net.model(net.conv(net.input(2, 8, 5, 5), 8, 12, group=2)), "edgetpu")
    assert versions(result) == {("CONV_2D", 3), ("RESHAPE", 1)}
    assert result.report.cpu_ops[0].remedy == "Use a batch of 1."


def test_edgetpu_refuses_an_op_that_has_no_old_version():
    net = Net()
    model = net.model(net.Sign(net.input(1, 8), name="signum"))
    with pytest.raises(ConversionError, match=r"signum.*SIGN.*whole file"):
        quantized(model, "edgetpu")


def test_edgetpu_refuses_a_float16_output():
    net = Net()
    with pytest.raises(ConversionError, match="io_dtype"):
        quantized(net.model(net.Relu(net.input(1, 8))), "edgetpu", io_dtype="float16")


@pytest.mark.parametrize("precision", ["int8", "uint8"])
def test_apu_scales_meet_its_inequalities(precision):
    """Huge weights and factors whose results a clip cuts off make the output's scale too fine."""
    net = Net()
    x = net.input(1, 4, 6, 6)
    y = net.Clip(net.Conv(x, net.normal(4, 4, 1, 1, scale=3000)), 0, 6)
    z = net.Clip(net.Mul(net.Mul(x, 300), net.input(1, 4, 6, 6)), 0, 6)
    result = on_npu(net.model(y, z), "apu", precision=precision, io_dtype=precision, floor=0)
    checked = ("MUL", "CONV_2D")[: 1 + (precision == "uint8")]
    ratios = [
        a.quantization.scale[0] * b.quantization.scale[0] / outputs[0].quantization.scale[0]
        for name, _, (a, b, *_), outputs in [op for op in operators(result) if op[0] in checked]
    ]
    assert 0.9 < max(ratios) < 1


def test_precision_that_the_target_lacks_is_refused():
    net = Net()
    with pytest.raises(ConversionError, match=r"edgetpu does not run float32.*int8"):
        exact(net.model(net.Relu(net.input(1, 8))), "edgetpu")


@pytest.mark.parametrize(("target", "keeps_scale"), [("apu", False), ("apu-legacy", True)])
def test_a_mean_has_its_inputs_scale_only_for_nnapi(target, keeps_scale):
    net = Net()
    result = on_npu(net.model(net.GlobalAveragePool(net.input(1, 8, 3, 4))), target)
    ((x, y),) = ((ins[0], outs[0]) for name, _, ins, outs in operators(result) if name == "MEAN")
    assert (x.quantization.scale[0] == y.quantization.scale[0]) == keeps_scale
