"""PyTorch models, compared with PyTorch itself."""

import copy
import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import TensorType

from npubridge import ConversionError, convert_segments, convert_subgraph, register_converter
from npubridge.cli import main
from npubridge.frontend import registry
from npubridge.frontend.readers import read_model
from tests.support import op_counts, operators, snr

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn, data = torch.nn, torch.utils.data
pytestmark = pytest.mark.slow


@torch.library.custom_op("npubridge_tests::gated", mutates_args=())
def gated(x: torch.Tensor, gate: torch.Tensor, gain: float = 3.0) -> torch.Tensor:
    return x * gate.sigmoid() * gain


@gated.register_fake
def _(x, gate, gain=3.0):
    return torch.empty_like(x)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Tanh()
        self.body = nn.Sequential(*layers)
        self.heads = nn.ModuleList([nn.Linear(4, 5)])

    def forward(self, image):
        return self.heads[0](self.body(image).mean((2, 3)))


class Smoother(nn.Module):
    """Updates one buffer by assignment and one in place, and only ever writes a third."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3, 3)
        self.register_buffer("level", torch.ones(1, 3))
        self.register_buffer("total", torch.zeros(1, 3))
        self.register_buffer("last", torch.zeros(1, 3))

    def forward(self, frame):
        before = self.level
        self.level = 0.5 * before + self.mix(frame)
        self.total.mul_(0.9).add_(frame)
        self.last = frame * 2
        return before, self.total + 1


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    torch.manual_seed(0)
    known = {name: list(found) for name, found in registry._CONVERTERS.items()}
    monkeypatch.setattr(registry, "_CONVERTERS", known)


def in_float(model, **arguments):
    return convert_subgraph(model, "xnnpack", precision="float32", **arguments)


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted.detach().numpy(), atol=1e-5)


def test_torch_is_not_imported_for_other_models():
    script = "import sys, npubridge.api; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_module_in_training_and_a_loader_give_a_file_and_stay_as_they_were():
    model, x = Classifier(), torch.randn(23, 3, 6, 7)
    before = copy.deepcopy(model)
    loader = data.DataLoader(data.TensorDataset(x[:19], torch.arange(19)), batch_size=4)

    result = convert_subgraph(model, calibration=loader, effort="fast")

    assert all(part.training for part in model.modules())
    assert all(map(torch.equal, model.state_dict().values(), before.state_dict().values()))
    assert result.report.calibration_samples == 19
    got = [result.run({"image": sample})["output"][0] for sample in x[19:]]
    assert snr(model.eval()(x[19:]).detach(), got) > 25


def test_a_program_its_file_and_its_onnx_form_convert_alike(tmp_path):
    model, x = Classifier().eval(), torch.randn(1, 3, 5, 6)
    program = torch.export.export(model, (x,))
    before = str(program)
    torch.export.save(program, tmp_path / "net.pt2")
    for form in (program, tmp_path / "net.pt2", torch.onnx.export(program, verbose=False)):
        assert_close(in_float(form).run({"image": x})["linear"], model(x))
    assert str(program) == before


def test_module_paths_choose_ops_and_appear_in_the_report():
    x = torch.randn(8, 3, 6, 7)
    result = convert_subgraph(
        Classifier(),
        calibration=x,
        op_precision={"body.3": "float32"},
        cpu=["head?"],
        effort="fast",
    )
    ops = {op.op: op for op in result.report.ops}
    assert ops["TANH"].modules[-1] == "body.3"
    types = {name: results[0].type for name, _, _, results in operators(result)}
    assert (types["TANH"], types["MEAN"]) == (TensorType.FLOAT32, TensorType.INT8)
    assert any("heads.0" in op.modules for op in result.report.cpu_ops)


def test_a_damaged_program_file_is_refused(tmp_path, capsys):
    (tmp_path / "net.pt2").write_bytes(b"PK\x03\x04 cut short")
    assert main(["check", str(tmp_path / "net.pt2")]) == 2
    assert "cut short" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_exported_onnx_files_keep_their_module_paths(tmp_path, dynamo):
    example = (torch.randn(1, 3, 5, 6),)
    torch.onnx.export(Classifier().eval(), example, tmp_path / "m.onnx", dynamo=dynamo)
    paths = {node.op_type: node.modules for node in read_model(tmp_path / "m.onnx").nodes}
    assert (paths["Tanh"], paths["Gemm"]) == (("body", "body.3"), ("heads", "heads.0"))


@pytest.mark.parametrize("form", ["dict", "nested", "flat"])
def test_batches_feed_several_inputs(form):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(9, 4)

        def forward(self, ids, gain, labels=None):
            return {"logits": self.table(ids) * gain}

    model, ids, gain = Tagger(), torch.randint(9, (5, 6)), torch.rand(5, 1, 4)
    rows = [
        {"dict": {"labels": 1, "gain": g, "ids": i, "file": "a"}, "nested": ((i, g), 1)}.get(
            form, (i, g, 1)
        )
        for i, g in zip(ids, gain, strict=True)
    ]
    result = in_float(model, calibration=iter(data.DataLoader(rows, batch_size=3)))
    assert result.report.calibration_samples == 5
    got = result.run({"ids": ids[:1], "gain": gain[:1]})
    assert_close(got["logits"], model(ids[:1], gain[:1])["logits"])


def test_outputs_are_named_by_their_keys_and_hold_only_tensors():
    class Heads(nn.Module):
        def forward(self, x):
            return {"x": x + 1, "count": 3, "add": [x * 2, None, x]}

    got = in_float(Heads(), shapes=(1, 2)).run({"x": [[3, 3]]})
    assert {name: y[0, 0] for name, y in got.items()} == {"x_out": 4, "add_0": 6, "add_2": 3}


def test_constants_choose_a_python_branch():
    class Switch(nn.Module):
        def forward(self, rate, wave):
            return wave.sin() if rate == 16000 else wave.cos()

    x = torch.randn(2, 5)
    result = in_float(Switch(), shapes=(2, 5), constants={"rate": 16000})
    assert_close(result.run({"wave": x})["output"], x.sin())


def test_a_custom_op_is_refused_until_it_has_a_converter():
    class Gate(nn.Module):
        def forward(self, x):
            return gated(x, x + 1)

    model, x = nn.Sequential(nn.Linear(3, 4), Gate()), torch.randn(2, 3)
    with pytest.raises(ConversionError, match=r"npubridge_tests.gated\): no converter"):
        in_float(model, shapes=(2, 3))
    paths = []

    @register_converter("gated", domain="npubridge_tests")
    def convert_gated(b, x, gate, *, gain, node):
        paths.append(node.modules)
        return b.mul(b.mul(x, b.unary("sigmoid", gate)), gain)

    result = in_float(model, shapes=(2, 3))
    assert_close(result.run({"input": x})["output"], model(x))
    assert (op_counts(result)["LOGISTIC"], paths) == (1, [("1",)])


def test_updated_buffers_become_state():
    model, frames = Smoother(), torch.randn(20, 1, 3)
    result = in_float(model, calibration=list(frames))
    assert torch.equal(model.level, torch.ones(1, 3))
    assert [port.name for port in result.report.inputs] == ["frame", "level", "total"]
    assert any("'level'" in note and "not zero" in note for note in result.report.notes)
    state = {"level": np.ones((1, 3)), "total": np.zeros((1, 3))}
    for frame in frames[:4]:
        got = result.run({"frame": frame, **state})
        state = {name: got[f"{name}_next"] for name in state}
        for index, wanted in enumerate(model(frame)):
            assert_close(got[f"output_{index}"], wanted)


def test_an_onnx_program_gets_back_the_update_that_it_dropped():
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1, 3))

        def forward(self, x):
            return self.total.add_(x)

    program = torch.onnx.export(Sum().eval(), (torch.ones(1, 3),), output_names=["y"])
    got = in_float(program).run({"x": np.ones((1, 3)), "total": np.full((1, 3), 2)})
    assert {name: value[0, 0] for name, value in got.items()} == {"y": 3, "total_next": 3}


def test_a_module_is_split_into_segments():
    model, x = Classifier().eval(), torch.randn(2, 3, 5, 6)
    segments = convert_segments(model, calibration=x, host=["Tanh"], precision="float32")
    assert len(segments) == 3
    assert_close(segments.run({"image": x[:1]})["output"], model(x[:1]))


class Forgetful(nn.Module):
    previous = 0

    def forward(self, x):
        self.previous = self.previous + x
        return self.previous


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (Classifier, {}, r"shape of its arguments \['image'\]"),
        (Classifier, {"shapes": (1, 2, 5, 5)}, r"does not run on image \[1, 2, 5, 5\]"),
        (Classifier, {"shapes": (1, -1)}, "positive integers"),
        (Forgetful, {"shapes": (1, 2)}, "keeps state outside its buffers"),
        (Branching, {"shapes": (1, 2)}, "cannot trace"),
    ],
)
def test_what_cannot_be_traced_is_refused(model, arguments, message):
    with pytest.raises(ConversionError, match=message):
        in_float(model(), **arguments)
