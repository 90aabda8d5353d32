"""The record of a file's origin."""

import json
import tracemalloc
from dataclasses import asdict
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from npubridge import Graph, get_target
from npubridge.metadata.provenance import model_name, provenance

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)


def graph(weights=WEIGHTS, shape=(1, 3), op="Gemm", **attributes):
    made = Graph()
    made.output(
        made.node(op, [made.input("x", shape), made.constant("w", weights)], "y", **attributes)
    )
    return made


def hashed(*graphs):
    return provenance(graphs, {}).source_hash


def test_whatever_changes_the_model_changes_its_hash():
    last_bit = WEIGHTS.copy()
    last_bit.view(np.uint32)[-1, -1] ^= 1
    scaled = graph()
    scaled.set_scale("x", 0.1)
    weights = [last_bit, WEIGHTS.reshape(4, 3), WEIGHTS.view(np.int32), WEIGHTS[:0], WEIGHTS[0, 0]]
    weights += [
        WEIGHTS.astype(ml_dtypes.bfloat16),
        np.array(["a"], object),
        np.array(["b"], object),
    ]
    graphs = [graph(), scaled, graph(shape=("n", 3)), graph(op="MatMul"), *map(graph, weights)]
    graphs += [graph(alpha=each) for each in (1.0, 2.0, [1, 2], [[1], 2], graph(), graph(last_bit))]
    hashes = [*map(hashed, graphs), hashed(graph(), graph())]
    assert len(set(hashes)) == len(hashes)


def test_the_hash_depends_on_values_and_not_on_how_they_are_held():
    same = graph(np.asfortranarray(WEIGHTS), beta=2.0, alpha=1.0, other=object())
    assert hashed(same) == hashed(graph(alpha=1.0, beta=2.0, other=object()))


@pytest.mark.parametrize("order", "CF")
def test_weights_are_not_copied(order):
    large = graph(np.ones((1024, 2048), np.float32, order))
    tracemalloc.start()
    hashed(large)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20


def test_an_argument_has_one_spelling(tmp_path):
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    flags = {"target": "EdgeTPU", "shapes": {"x": "1x3"}, "std": [50.0], "sram_budget": "1K"}
    flags |= {"labels": tmp_path / "labels.txt", "state": {}, "min_snr_db": 20.0, "cpu": ["a"]}
    keywords = {"target": get_target("edgetpu"), "shapes": {"x": np.array([1, 3])}, "std": 50}
    keywords |= {"sram_budget": 1024, "labels": ["cat", "dog"], "min_snr_db": 20, "cpu": "a"}
    first, second = (asdict(provenance(graph(), each)) for each in (flags, keywords))
    assert json.dumps(first) == json.dumps(second)
    assert first["arguments"]["shapes"] == {"x": [1, 3]}


def test_no_path_sample_or_function_is_recorded():
    samples, names = iter([WEIGHTS]), iter(["a"])
    arguments = {"graph": "/home/me/a.onnx", "cache_dir": "/home/me", "progress": print}
    arguments |= {
        "calibration": samples,
        "metric": np.mean,
        "cpu": names,
        "other": Path("/home/me"),
    }
    arguments["constants"] = {"rate": 16000, "fill": -np.inf, "table": np.zeros(1000)}
    arguments["signatures"] = {"a": {"graph": "/home/me/b.onnx", "calibration": "/home/me/x.npy"}}
    record = provenance(graph(), arguments).arguments
    assert "home" not in json.dumps(record, allow_nan=False)
    assert set(record) == {"metric", "cpu", "other", "constants", "signatures"}
    assert {record[key] for key in ("metric", "cpu", "other")} == {"(not recorded)"}
    assert (record["constants"]["rate"], record["signatures"]) == (16000, {"a": {}})
    assert record["constants"]["table"].startswith("sha256:")
    assert (len(list(samples)), len(list(names))) == (1, 1)


def test_a_model_is_named_without_its_folder():
    assert model_name("/home/me/net.onnx") == "net.onnx"
    assert model_name(Path("models/paddle/")) == "paddle"
