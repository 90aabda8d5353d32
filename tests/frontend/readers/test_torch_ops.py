"""What PyTorch modules compute, as people write it. tools/run_op_db.py covers the single ops."""

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph, register_converter
from npubridge.frontend import registry
from npubridge.frontend.readers import read_model
from npubridge.frontend.readers.torch_module import Hints
from npubridge.frontend.translate import Cut, translate
from tests.frontend.readers.torch_support import assert_same, feeds, in_float, net, torch
from tests.support import op_counts, snr

nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    torch.manual_seed(0)
    known = {name: list(found) for name, found in registry._CONVERTERS.items()}
    monkeypatch.setattr(registry, "_CONVERTERS", known)


def written_through_views(x):
    y = x * 2
    row, turned = y[:, 1], y.transpose(1, 3)
    y[..., 1:3] = x[..., :2].sin()
    turned[0, ::2, 1].mul_(3)
    y.diagonal(0, 2, 3).zero_()
    return row, turned, y.flatten()[5:40:3]


def written_into_constants(x):
    out = torch.zeros(x.shape[1], 8)
    before = x.sum() + out
    out[0] = 1
    for index in range(1, len(out)):
        out[index, 2:5] = out[index - 1, 1:4] + x[0, index, 0, :3]
    return before, out


def reshaped_in_place(x):
    y = x.permute(0, 2, 3, 1).exp()
    y.squeeze_(0).transpose_(0, 1).relu_()
    torch.add(y[0], 1, out=y[1])
    return y


def written_in_a_spectrum(x):
    z = torch.fft.rfft2(x, norm="ortho")
    z[..., 1:] *= torch.polar(x[..., :1].abs(), x[..., 1:2]).conj()
    z.imag.mul_(0.5)
    return torch.fft.irfft2(z / (z.abs() + 1j), x.shape[-2:]), (z * 2j).exp()


def short_time_round_trip(x):
    window = torch.hann_window(16)
    z = torch.stft(x.flatten(1), 16, 4, window=window, return_complex=True)
    return torch.istft(z * z.abs().sigmoid(), 16, 4, window=window)


def assigned_under_masks(x):
    y, positive = x[0].clone(), x[0, ..., 0] > 0
    y[positive] += torch.arange(x.shape[-1])
    y[y > 1] = y[y > 1].log() * x[0][y > 1]
    y[:, positive[0]] = -1.0
    return y


def checked(x):
    torch._check_tensor_all(x.abs() >= 0)
    assert x.isfinite().all()
    if x.max().item() > 1e6:
        raise ValueError("too large")
    return x + 1


FUNCTIONS = [
    *(written_through_views, written_into_constants, reshaped_in_place, written_in_a_spectrum),
    *(short_time_round_trip, assigned_under_masks, checked),
    lambda x: assigned_under_masks(checked(x).half().float() * 0 + x),
    lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=2),
    lambda x: F.interpolate(x, scale_factor=0.7, mode="bicubic", antialias=True),
    lambda x: F.interpolate(x, scale_factor=(1.3, 1.7), mode="bilinear"),
    lambda x: F.interpolate(x, size=(7, 9), mode="nearest-exact"),
    lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    lambda x: F.fold(F.unfold(x, 3, padding=1, stride=2), x.shape[2:], 3, padding=1, stride=2),
    lambda x: torch.div((x * 9).long(), -4, rounding_mode="floor"),
    lambda x: torch.cond(x.sum() > 0, torch.sin, lambda t: t * 2, (x,)),
    lambda x: x[:, [2, 0], :, torch.tensor([[1], [3]])],
]


@pytest.mark.parametrize("shape", [(1, 3, 5, 6), (1, 4, 4, 4)])
@pytest.mark.parametrize("function", FUNCTIONS)
def test_functions(function, shape):
    assert_same(net(lambda self, x: function(x)), x=shape)


def test_a_slice_assignment_is_one_join():
    def forward(self, x):
        y = x.exp()
        y[:, 1:3] = x[:, :2]
        return y

    counts = op_counts(assert_same(net(forward), x=(1, 5, 3, 2)))
    assert (counts["CONCATENATION"], counts["GATHER"], counts["TRANSPOSE"]) == (1, 0, 0)


@pytest.mark.parametrize("kind", ["bool", "float", "layer"])
def test_a_query_that_sees_no_key_gives_zeros(kind):
    def forward(self, x, valid):
        if kind == "layer":
            masks = {"attn_mask": ~self.causal, "key_padding_mask": ~valid}
            return self.layer(x, x * 2, x, need_weights=False, **masks)[0]
        mask = self.causal & valid
        mask = mask if kind == "bool" else x[0, :, :1].masked_fill(~mask, -torch.inf)
        return F.scaled_dot_product_attention(x, x, x, mask)

    layer = nn.MultiheadAttention(4, 2, batch_first=True)
    model = net(forward, causal=torch.ones(6, 6).tril().bool(), layer=layer)
    assert_same(model, x=(1, 6, 4), valid=lambda n: torch.arange(6)[None] >= n)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(layer):
    rnn = layer(3, 5, 2, batch_first=True, bidirectional=True)
    assert_same(net(lambda self, x: self.rnn(x), rnn=rnn), x=(2, 4, 3))


def test_slices_of_a_fixed_length_at_a_run_time_start():
    def forward(self, x, at):
        start = at.item()
        torch._check(start >= 0)
        torch._check(start + 3 <= 9)
        return x[:, start : start + 3] + self.table[at[0]], x.narrow(1, start, 2) * start

    model = net(forward, table=torch.randn(9, 2))
    assert_same(model, x=(1, 9, 2), at=lambda n: torch.tensor([n + 1]))


def test_random_numbers_are_an_input():
    model = net(lambda self, x: x + torch.randn_like(x) * 2 + torch.empty_like(x).uniform_(1, 3))
    state = torch.get_rng_state()
    result = in_float(model, shapes=(1, 3))
    assert torch.equal(torch.get_rng_state(), state)
    got = result.run({"x": [[1, 2, 3]], "noise": [[1, 0, -1]], "noise_1": [[0, 0.5, 1]]})
    np.testing.assert_allclose(got["output"], [[4, 4, 4]])


@pytest.mark.parametrize("chance", [(), (0.5,), (0.55,), (torch.full((1, 4), 0.5),)])
def test_a_coin_that_is_tossed_in_place_ignores_the_old_values(chance):
    model = net(lambda self, x: x * torch.empty_like(x).bernoulli_(*chance))
    for source in (model, torch.export.export(model, (torch.ones(1, 4),))):
        result = in_float(source, shapes=(1, 4))
        (got,) = result.run({"x": [[1, 2, 3, 4]], "noise": [[0.1, 0.4, 0.6, 0.9]]}).values()
        np.testing.assert_array_equal(got, [[1, 2, 0, 0]])


def test_half_floats_are_computed_in_float32():
    model, x = net(lambda self, x: self.fc(x.half()), fc=nn.Linear(4, 3).half()), torch.randn(1, 4)
    for source in (model, torch.export.export(model, (x,))):
        (got,) = in_float(source, shapes=(1, 4)).run({"x": x}).values()
        assert snr(model(x).detach().float(), got) > 50
    assert model.fc.weight.dtype == torch.float16


def test_weights_are_not_copied_and_a_tied_one_is_one_array():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight
    graph = read_model(model, Hints(first_samples=np.zeros((2, 3), np.int64)))
    assert [name for name, array in graph.constants.items() if array.size > 9] == ["0.weight"]
    ops = [op for op in translate(graph, Cut()).ops() if op.op in ("gather", "dense")]
    held = [t.value for op in ops for t in op.inputs if t.shape == (9, 4)]
    assert [np.shares_memory(x, model[0].weight.detach().numpy()) for x in held] == [True, True]


def test_converters_serve_onnx_and_aten_ops_and_may_differ():
    @register_converter("Gelu")
    def rough_gelu(b, x, *, approximate):
        return b.relu(x)

    @register_converter("erfinv", domain="aten")
    def erfinv(b, x):
        return b.mul(x, np.pi**0.5 / 2)

    result = in_float(net(lambda self, x: F.gelu(x) + (x / 99).erfinv()), shapes=(1, 2))
    np.testing.assert_allclose(result.run({"x": [[1, -1]]})["output"], [[1.009, -0.009]], 0.01)
    assert any("rough_gelu" in note for note in result.report.notes)


def test_a_node_that_differs_from_pytorch_is_refused_with_its_line(monkeypatch):
    from npubridge.frontend.readers.aten.rules import RULES

    def forward(self, x):
        y = x.exp().cos()
        return y.sqrt()

    monkeypatch.setitem(RULES, "aten::cos", lambda c, x: c.op("Sin", x))
    with pytest.raises(ConversionError, match=r"'node_cos'.*test_torch_ops.py:\d+ `y = x.exp"):
        in_float(net(forward), calibration=-torch.rand(3, 8))


def test_a_write_that_the_graph_missed_is_refused(monkeypatch):
    from npubridge.frontend.readers.aten.memory import Memory

    monkeypatch.setattr(Memory, "_inserted", lambda self, old, *_: old)
    with pytest.raises(ConversionError, match="where PyTorch gives"):
        in_float(net(lambda self, x: reshaped_in_place(x)), shapes=(1, 3, 5, 6))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.lgamma(), r"aten.lgamma\): no converter.*\n +at test_torch_ops.py"),
        (lambda x: x[x > 0.5].sum(), r"depends on the input's values.*\n +at test_torch_ops.py"),
        (lambda x: x * len(x.nonzero()), r"len\(x.nonzero\(\)\)"),
        (lambda x: x * torch.ones_like(x[x > 0.5]).sum(), "depends on the input's values"),
        (lambda x: torch.from_numpy(x.numpy() * 2), r"x.numpy\(\) \* 2.*reads a tensor's values"),
        (lambda x: x * np.random.default_rng().random(), "gets numbers without torch"),
        (lambda x: F.dropout(x), "training mode"),
        (lambda x: x @ x, r"does not run on x \[1, 4\], at test_torch_ops.py:\d+ .*x @ x"),
    ],
)
def test_refusals_give_the_users_line(function, message):
    with pytest.raises(ConversionError, match=message):
        in_float(net(lambda self, x: function(x)), shapes=(1, 4))


def trained_scales():
    q = torch.ao.quantization
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 16)
    model = nn.Sequential(q.QuantStub(), *layers, q.DeQuantStub()).train()
    model.qconfig = q.get_default_qat_qconfig("x86")
    model = q.prepare_qat(model)
    model(torch.randn(32, 3, 8, 8))
    return model.eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_converted", [False, True])
def test_eager_quantization_keeps_its_scales(is_converted):
    model, q = trained_scales(), torch.ao.quantization
    scale = float(model[0].activation_post_process.scale)
    model = q.convert(model) if is_converted else model
    result = convert_subgraph(model, "xnnpack", shapes=(1, 3, 8, 8), io_dtype="int8")
    assert result.report.inputs[0].scale == pytest.approx(scale)
    x = torch.randn(16, 1, 3, 8, 8)
    wanted = model.apply(q.disable_observer)(x[:, 0]).detach()
    assert snr(wanted, [result.run({"input": each})["output"][0] for each in x]) > 35


@pytest.mark.filterwarnings("ignore")
def test_converted_layers_of_many_kinds():
    def forward(self, x):
        y = self.body(self.quant(x))
        y = self.join.cat([self.add.add_relu(y, self.gate.mul(y, y)), y], 1)
        return self.dequant(self.line(y.flatten(2)).mean(2))

    q, functional = torch.ao.quantization, torch.ao.nn.quantized.FloatFunctional
    layers = (
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.BatchNorm2d(4),
        nn.Hardswish(),
        nn.ConvTranspose2d(4, 4, 2, 2),
    )
    body = nn.Sequential(*layers, nn.GroupNorm(2, 4), nn.LeakyReLU(), nn.AvgPool2d(2), nn.Sigmoid())
    parts = {name: functional() for name in ("join", "add", "gate")}
    parts |= {"quant": q.QuantStub(), "dequant": q.DeQuantStub(), "line": nn.Conv1d(8, 5, 3, 2, 1)}
    model, x = net(forward, body=body, **parts), torch.randn(16, 3, 8, 8)
    model.qconfig = q.default_qconfig
    q.prepare(model, inplace=True)(x)
    result = in_float(q.convert(model, inplace=True), calibration=x)
    assert not any("rounding" in note for note in result.report.notes)
    assert snr(model(x), [result.run({"x": each})["output"][0] for each in x]) > 30


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", [4, 8])
def test_torchao_weights_keep_their_values(bits):
    q = pytest.importorskip("torchao.quantization")
    model, x = nn.Sequential(nn.Linear(32, 8)).eval(), torch.randn(16, 32)
    low = q.Int8DynamicActivationIntxWeightConfig(torch.int4, q.PerAxis(0))
    q.quantize_(model, low if bits == 4 else q.Int8DynamicActivationInt8WeightConfig())
    (dense,) = translate(read_model(model, Hints(first_samples=x)), Cut()).ops()[:1]
    weight = dense.inputs[1]
    np.testing.assert_allclose(weight.value, model[0].weight.dequantize().detach(), atol=1e-7)
    np.testing.assert_allclose(weight.steps[:, 0], model[0].weight.scale.flatten())


@pytest.mark.filterwarnings("ignore")
def test_a_dynamic_file_keeps_scales_by_group():
    q = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(128, 16, bias=False)).eval()
    q.quantize_(model, q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)))
    options = {"precision": "dynamic", "weight_bits": 4, "shapes": (128, 128), "effort": "fast"}
    result = convert_subgraph(model, "xnnpack", **options)
    assert any("4-bit weights in 1 of 1" in note for note in result.report.notes)
    # These inputs lose nothing to rounding, and XNNPACK holds the scales as bfloat16.
    got = result.run({"input": np.eye(128)})["output"]
    assert snr(model[0].weight.dequantize().detach().T, got) > 45


def test_an_int64_division_on_a_microcontroller():
    model = net(lambda self, at: self.table(at // 4), table=nn.Embedding(8, 3))
    result = convert_subgraph(model, "ethos-u", calibration=np.arange(32), effort="fast")
    assert snr(model(torch.tensor([13])).detach(), result.run({"at": [13]})["output"]) > 25


def test_cuts_name_tensors_after_their_ops():
    model, x = net(lambda self, x: x.lgamma().exp().cos().digamma()), torch.rand(1, 3)
    cut = {"inputs": ["lgamma"], "outputs": ["cos"], "shapes": {"x": (1, 3), "lgamma": (1, 3)}}
    got = in_float(model, calibration={"lgamma": x}, **cut).run({"lgamma": x})
    np.testing.assert_allclose(got["cos"], x.exp().cos(), atol=1e-6)


def test_a_programs_outputs_are_named_as_in_its_onnx_export():
    model = net(lambda self, x: (x.exp().flatten(), (x + 1).relu_(), x.softmax(1), x))
    result = assert_same(model, torch.export.export(model, (torch.ones(2, 3),)), x=(2, 3))
    assert [port.name for port in result.report.outputs] == ["view", "relu", "softmax", "x"]


def test_the_module_of_an_exported_program():
    model = net(lambda self, x: self.fc(x).relu(), fc=nn.Linear(3, 4))
    assert_same(model, torch.export.export(model, (torch.ones(1, 3),)).module(), x=(1, 3))


def test_dict_and_keyword_arguments():
    def forward(self, batch, *, gain):
        return {"state": batch["image"].sum(1) * gain + batch["state"]}

    samples = feeds(2, image=(1, 3, 2), state=(1, 2), gain=(1, 1), index=(1,))
    result = in_float(net(forward), calibration=samples)
    assert [port.name for port in result.report.inputs] == ["gain", "image", "state"]
    assert any("'index'" in note for note in result.report.notes)
    got = result.run({"image": np.ones((1, 3, 2)), "state": [[1, 2]], "gain": [[2]]})
    assert got["state_out"].tolist() == [[7, 8]]


def test_a_key_that_kwargs_takes_is_an_input():
    model = net(lambda self, x, **more: x * more.get("mask", 1))
    assert_same(model, x=(1, 3), mask=(1, 3))


def test_a_programs_open_axes_come_from_the_samples():
    model = net(lambda self, x: x.reshape(x.shape[0], -1) / x.shape[1])
    free = torch.export.Dim.DYNAMIC
    program = torch.export.export(
        model, (torch.ones(2, 3, 4),), dynamic_shapes=[{0: free, 1: free}]
    )
    with pytest.raises(ConversionError, match="leaves axis 1"):
        in_float(program)
    x = torch.randn(3, 7, 4)
    np.testing.assert_allclose(
        in_float(program, calibration=x).run({"x": x[:1]})["div"], model(x[:1]), 1e-5
    )
