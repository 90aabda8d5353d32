"""State that PyTorch models keep, wherever they keep it."""

from types import SimpleNamespace

import numpy as np
import pytest

from npubridge import ConversionError, convert_segments
from npubridge.frontend.readers import read_model
from npubridge.frontend.readers.torch_module import Hints
from npubridge.frontend.translate import Cut, translate
from tests.frontend.readers.torch_support import assert_same, feeds, in_float, net, torch

nn = torch.nn
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def by_index_copy(keys, at, row):
    keys.index_copy_(2, at, row)


def by_index(keys, at, row):
    keys[:, :, at] = row


def by_slice(keys, at, row):
    start = at.item()
    torch._check(start >= 0)
    torch._check(start < 6)
    keys[:, :, start : start + 1] = row


def by_scatter(keys, at, row):
    keys.scatter_(2, at.view(1, 1, 1, 1).expand(row.shape), row)


@pytest.mark.parametrize("write", [by_index_copy, by_index, by_slice, by_scatter])
def test_a_cache_object_is_written_by_rows(write):
    def forward(self, x, at):
        write(self.cache.layers[0], at, x)
        return self.cache.layers[0].sum(2)

    model = net(forward, cache=SimpleNamespace(layers=[torch.zeros(1, 2, 6, 3)]))
    makers = {"x": (1, 2, 1, 3), "at": lambda n: torch.tensor([n])}
    graph = read_model(model, Hints(first_samples=feeds(1, **makers)))
    assert [op.op for op in translate(graph, Cut()).ops()].count("write") == 1
    assert not model.cache.layers[0].any()
    assert_same(model, state={"cache.layers.0": np.zeros((1, 2, 6, 3))}, **makers)


def test_a_tuple_of_states_that_start_as_one_tensor():
    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)
        return self.hidden[0]

    model = net(forward, cell=nn.LSTMCell(3, 4), hidden=(torch.ones(1, 4),) * 2)
    assert_same(model, state={f"hidden.{n}": np.ones((1, 4)) for n in (0, 1)}, x=(1, 3))


def test_a_counter_and_a_ring_buffer():
    def forward(self, x):
        self.count += 1
        self.ring[:, :-1] = self.ring[:, 1:].clone()
        self.newest.copy_(x)
        return self.ring.sum(1) / self.count

    model = net(forward, count=torch.zeros(1), ring=torch.zeros(1, 3, 2))
    model.newest = model.ring[:, -1]
    assert_same(model, state={"count": np.zeros(1), "ring": np.zeros((1, 3, 2))}, x=(1, 2))


def level():
    def forward(self, x):
        self.level.copy_(0.5 * self.level + x)
        return self.level * 3

    return net(forward, level=torch.ones(1, 4))


@pytest.mark.parametrize("form", ["program", "functional", "file"])
def test_a_program_that_updates_a_buffer(form, tmp_path):
    source = torch.export.export(level(), (torch.ones(1, 4),))
    if form == "functional":
        source = source.run_decompositions()
    if form == "file":
        torch.export.save(source, source := tmp_path / "level.pt2")
    assert_same(level(), source, {"level": np.ones((1, 4))}, x=(1, 4))


def test_weights_that_forward_rewrites_and_tables_that_it_keeps_are_no_state():
    def forward(self, x):
        self.fc.weight.data *= self.mask
        if self.table is None:
            self.table = torch.arange(x.shape[1]).sin()
        self.seen = x
        return self.fc(x) + self.table

    model = net(forward, fc=nn.Linear(3, 3), mask=torch.eye(3), table=None)
    in_float(model, shapes=(1, 3))
    assert model.fc.weight.all()
    assert any("'seen'" in note for note in assert_same(model, x=(1, 3)).report.notes)


def test_a_write_into_an_argument_is_an_output():
    def forward(self, x, total):
        total[:, 1:] += x
        return x * 2

    result = in_float(net(forward), shapes={"x": (1, 2), "total": (1, 3)})
    assert result.run({"x": [[1, 2]], "total": [[5, 5, 5]]})["total_next"].tolist() == [[5, 6, 7]]
    assert any("'total_next'" in note for note in result.report.notes)


def starts_as_none(self, x):
    before, self.kept = x if self.kept is None else self.kept, x
    return x - before


def grows(self, x):
    self.kept = [*(self.kept or []), x]
    return sum(self.kept)


def counts(self, x):
    self.kept = (self.kept or 0) + 1
    return x * self.kept


@pytest.mark.parametrize("forward", [starts_as_none, grows, counts])
def test_state_without_a_fixed_first_value_is_refused_by_name(forward):
    with pytest.raises(ConversionError, match="outside its buffers, in 'kept"):
        in_float(net(forward, kept=None), shapes=(1, 2))


@pytest.mark.parametrize("is_program", [False, True])
def test_segments_keep_state(is_program):
    pytest.importorskip("onnxscript")

    def forward(self, x):
        self.total.add_(x)
        return self.fc(self.total).tanh()

    model, x = net(forward, total=torch.ones(1, 4), fc=nn.Linear(4, 3)), torch.randn(1, 4)
    source = torch.export.export(model, (x,)) if is_program else model
    segments = convert_segments(source, shapes=(1, 4), host=["Tanh"], precision="float32")
    got, total = segments.run({"x": x, "total": np.ones((1, 4))}).values()
    np.testing.assert_allclose(got, model(x).detach(), atol=1e-5)
    np.testing.assert_allclose(total, model.total)


def test_segments_are_refused_if_the_export_to_onnx_differs(monkeypatch):
    pytest.importorskip("onnxscript")
    model = net(lambda self, x: x.sin())
    exported = torch.export.export(net(lambda self, x: x.cos()), (torch.ones(1, 4),))
    monkeypatch.setattr(torch.export, "export", lambda *_, **__: exported)
    with pytest.raises(ConversionError, match="changes the output 'output'"):
        convert_segments(model, shapes=(1, 4), precision="float32")
