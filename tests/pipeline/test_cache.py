"""`cache_dir` saves work, and never changes the file."""

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from npubridge.tflite.runtime import Session
from tests.support import Net, random_feeds


def network(seed=0):
    net = Net(seed=seed)
    x = net.MatMul(net.input(1, 6, 16), net.normal(16, 16) * np.geomspace(1, 60, 16, dtype="f4"))
    x = net.LayerNormalization(x, np.ones(16, np.float32))
    return net.model(net.MatMul(net.Relu(net.MatMul(x, net.normal(16, 32))), net.normal(32, 16)))


def converted(model, folder, seed=1):
    feeds = random_feeds(model, 16, seed=seed)
    result = convert_subgraph(model, calibration=feeds, cache_dir=folder)
    return [result.run(feed) for feed in feeds[:3]], result.report.steps


def assert_same(first, second):
    np.testing.assert_equal(first[0], second[0])
    assert first[1] == second[1]


def test_a_second_conversion_runs_less_and_gives_the_same(tmp_path, monkeypatch):
    runs, run, model = [], Session.run, network()
    monkeypatch.setattr(Session, "run", lambda *a, **k: runs.append(None) or run(*a, **k))
    first, cold = converted(model, tmp_path), len(runs)
    runs.clear()
    assert_same(converted(model, tmp_path), first)
    assert len(runs) < cold
    assert_same(converted(model, None), first)


def test_other_weights_or_samples_find_no_entry(tmp_path):
    converted(network(), tmp_path)
    assert_same(converted(network(5), tmp_path), converted(network(5), None))
    assert_same(converted(network(), tmp_path, seed=2), converted(network(), None, seed=2))


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped", "pickled"])
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    first = converted(network(), tmp_path)
    for path in tmp_path.iterdir():
        content = path.read_bytes()
        middle = len(content) // 2
        flipped = content[:middle] + bytes(255 - b for b in content[middle:][:99])
        path.write_bytes({"cut": content[:middle], "empty": b""}.get(damage, flipped))
        if damage == "pickled":
            np.savez(path, tree=np.array([Exception()], object))
    assert_same(converted(network(), tmp_path), first)


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConversionError, match="cannot write to `cache_dir`"):
        converted(network(), tmp_path / "file")
