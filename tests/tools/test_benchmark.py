"""tools/benchmark.py on tiny models. Nothing is downloaded, and no time is asserted."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from npubridge import convert_subgraph
from tests.support import Net, oracle, quantized, random_feeds, worst_snr
from tools.benchmarks import BenchmarkError, cases, peers, public, running, tables
from tools.benchmarks.command import main
from tools.benchmarks.tables import Comparison, Figures

ROOT = Path(__file__).parents[2]
QUICK = ["--effort", "fast", "--seconds", "0"]
# Stands in for ai-edge-quantizer: it checks the samples, and returns the float file as it is.
QUANTIZER = """
from pathlib import Path
from types import SimpleNamespace

class Quantizer:
    need_calibration = True

    def __init__(self, path, recipe):
        self.content = Path(path).read_bytes()

    def calibrate(self, data):
        (samples,) = data.values()
        assert len(samples) == 24
        assert [samples[0][name].shape for name in "ab"] == [(1, 5, 6, 3), (1, 5, 6, 3)]

    def quantize(self, ranges):
        return SimpleNamespace(quantized_model=self.content)
"""


@pytest.fixture(autouse=True)
def _no_installed_peers(monkeypatch):
    monkeypatch.setattr(peers, "installed", dict)


def difference(shape=(1, 3, 5, 6), names="ab"):
    """Two inputs that must not be swapped, and two outputs."""
    net = Net()
    ports = {name: net.input(*shape, name=name) for name in names}
    x = net.conv(net.Sub(ports["a"], ports["b"]), shape[1], shape[1])
    return net.model(x, net.Relu(x))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = difference()
    onnx.save(model, "model.onnx")
    running.save_feeds(Path("calib.npz"), random_feeds(model, 24))
    running.save_feeds(Path("eval.npz"), random_feeds(model, 4, seed=2))
    return tmp_path


def printed_tables(text):
    found = []
    for block in re.findall(r"(?m)(?:^\|.*\n)+", text):
        head, _, *rows = (re.split(r"(?<!\\)\|", line)[1:-1] for line in block.splitlines())
        head = [cell.strip() for cell in head]
        found.append([dict(zip(head, map(str.strip, row), strict=True)) for row in rows])
    return found


def test_the_script_measures_a_folder_with_several_inputs_and_ready_files(folder):
    convert_subgraph("model.onnx", "xnnpack", precision="float32").save("exact.tflite")
    Path("broken.tflite").write_bytes(b"not a model")
    command = [sys.executable, ROOT / "tools/benchmark.py", folder, *QUICK]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (row,), files = printed_tables(done.stdout)
    model = difference()
    fresh = random_feeds(model, 4, seed=2)
    own = quantized(model, floor=15, feeds=random_feeds(model, 24), fresh=fresh)
    assert float(row["dB"]) == pytest.approx(worst_snr(own, model, fresh), abs=0.06)
    assert row["Best peer's dB"].endswith("(exact)")
    assert "Time over the fastest peer's" in row
    by_name = {file["Converter"]: file for file in files}
    assert float(by_name["exact"]["dB"]) > 90
    assert "did not run" in by_name["broken"]["Failure"]


def test_a_peer_gets_the_calibration_samples_and_its_failure_is_a_row(folder, monkeypatch, capsys):
    package = folder / "site/ai_edge_quantizer"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(QUANTIZER)
    (package / "recipe.py").write_text("static_wi8_ai8 = dict")
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=":")
    named = [f"--peer={name}={sys.executable}" for name in ("ai-edge-quantizer", "litert-torch")]
    assert main(["model.onnx", "--target", "ethos-u", "--precision", "mixed", *named, *QUICK]) == 0
    (row,), files = printed_tables(capsys.readouterr().out)
    assert row["Best peer's dB"].endswith("(ai-edge-quantizer, int8)")
    assert row["Million cycles"] != "Does not fit"
    assert row["Cycles over the best peer's"] == "No peer fits"
    assert "ms" not in row
    failures = {file["Converter"]: file["Failure"] for file in files}
    assert "static_wi8_ai16" in failures["ai-edge-quantizer, int16"]
    assert "reads PyTorch" in failures["litert-torch, int8"]


def test_a_public_model_reads_sentences_and_4_bits_shrink_it(folder, monkeypatch, capsys):
    net = Net()
    model = net.model(net.MatMul(net.input(1, 256), net.normal(256, 512)))

    def encode(sentence):
        return {"x": np.random.default_rng(len(sentence)).normal(size=(1, 256)).astype("float32")}

    fetched = public.PublicModel(None, "sentences", encode(""), encode)
    monkeypatch.setattr(public, "load", lambda name, tokens: fetched)
    monkeypatch.setattr(public.PublicModel, "export", lambda _, path: onnx.save(model, path))
    Path("lines.txt").write_text("\n".join("a" * length for length in range(1, 25)))
    Path("photos").mkdir()
    rows = []
    for bits in "84":
        flags = ["--samples=photos", "--samples=lines.txt", "--precision=dynamic", *QUICK]
        assert main(["owner/encoder", *flags, "--weight-bits", bits]) == 0
        rows += printed_tables(capsys.readouterr().out)[0]
    assert float(rows[0]["dB"]) > float(rows[1]["dB"]) > 12
    assert float(rows[0]["MB"]) > 1.4 * float(rows[1]["MB"])


def test_photos_feed_an_open_shape_and_a_bad_model_loses_no_other(folder, capsys):
    net = Net()
    onnx.save(net.model(net.conv(net.input("n", 3, "h", "w"), 3, 4)), "open.onnx")
    Path("bad.onnx").write_text("not a model")
    Path("photos").mkdir()
    for index in range(12):
        pixels = net.random.integers(0, 256, (9 + index, 7, 3), np.uint8)
        Image.fromarray(pixels).save(f"photos/{index}.png")
    flags = ["--samples=photos", "--mean=127.5", "--std=127.5", "--shape=x=1,3,8,6", *QUICK]
    assert main(["bad.onnx", "absent.onnx", "open.onnx", *flags]) == 1
    printed = capsys.readouterr()
    (row,), _ = printed_tables(printed.out)
    assert float(row["dB"]) > 20
    assert "bad.onnx: " in printed.err
    assert "absent.onnx: " in printed.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--peer other=absent.tflite", "must exist"),
        ("--samples absent.npy", "does not exist"),
        ("--samples calib.npz --evaluation eval.npz", "either"),
        ("--target apu --precision dynamic", "dynamic"),
        ("--accelerator ethos-u85-256", "Ethos-U target"),
        ("--calibration-count 0", "invalid count"),
    ],
)
def test_wrong_flags_are_refused_before_any_work(folder, capsys, flags, cause):
    with pytest.raises(SystemExit):
        main(["model.onnx", *flags.split()])
    assert cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("shape", [(1, 3, 5, 6), (1, 4, 4, 4)])
@pytest.mark.parametrize("layout", ["source", "nhwc"])
def test_a_file_may_have_any_layout_and_order_of_inputs(tmp_path, shape, layout):
    model, file = difference(shape), tmp_path / "peer.tflite"
    convert_subgraph(difference(shape, "ba"), precision="float32", io_layout=layout).save(file)
    feeds = random_feeds(model, 2)
    running.save_feeds(tmp_path / "eval.npz", feeds)
    runs = oracle(model, feeds)
    reference = [np.stack([run[name] for run in runs]) for name in reversed(runs[0])]
    assert running.worst_snr(file, tmp_path / "eval.npz", reference) > 90
    assert running.worst_snr(file, tmp_path / "eval.npz", [reference[0], -reference[1]]) < 3


def test_evaluation_shares_no_sample_with_calibration():
    calibration, evaluation = cases.split(list(range(30)), 100, 500)
    assert len(calibration) == 5
    assert sorted(calibration + evaluation) == list(range(30))


def test_sentences_are_read_as_windows_saves_them(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_bytes("\ufeffCafé one\r\n\r\n two \r\n".encode())
    assert cases.read_sentences(path) == ["Café one", "two"]
    path.write_text("Café", encoding="utf-16")
    with pytest.raises(BenchmarkError, match="UTF-8"):
        cases.read_sentences(path)


@pytest.mark.parametrize(("rate", "subtype"), [(44100, "PCM_24"), (8000, "FLOAT")])
def test_a_wav_file_becomes_one_channel_at_the_models_rate(tmp_path, rate, subtype):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    stereo = np.stack([1.5 * tone(rate), 0.5 * tone(rate)], axis=1)
    pytest.importorskip("soundfile").write(tmp_path / "a.wav", stereo, rate, subtype)
    np.testing.assert_allclose(cases.read_wav(tmp_path / "a.wav", 16000), tone(16000), atol=1e-4)


def test_each_figure_names_its_own_best_peer_and_each_mean_has_its_median():
    rivals = [Figures("exact", snr_db=20, ms=4), Figures("quick", snr_db=10, ms=2)]
    comparisons = [
        Comparison(name, Figures("npubridge", snr_db=db, ms=ms), rivals)
        for name, db, ms in [("a|b", 19, 2), ("c", 22, 2), ("d", 40, 0.25)]
    ]
    text = tables.report(comparisons)
    row = printed_tables(text + "\n")[0][0]
    assert list(row.values()) == ["a\\|b", "19.0", "20.0 (exact)", "2.00", "1.00 (quick)"]
    assert "mean 7.0, median 2.0, over 3 models" in text
    assert "geometric mean 0.50, median 1.00" in text
