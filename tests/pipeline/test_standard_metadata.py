"""Labels, and a source's metadata, in the new file."""

import io
import random
import zipfile

import numpy as np
import pytest

from npubridge import ConversionError, convert_subgraph
from npubridge.tflite.model_metadata import NAME, encoded, read_metadata, with_archive
from npubridge.tflite.reader import read
from tests.converters.tflite.files import File, table
from tests.support import Net, exact, quantized

LABELS = ["cat", "Hund, groß", "鳥", "other"]
# What MediaPipe's generated classes write for `SOURCE`.
STORED = bytes.fromhex(
    "080000004d303031f0feffff0c0000001000000074010000030000004d495400010000001c00000018001400000000"
    "0010000c0000000000000000000800040018000000100000003400000060000000c0000000010000000400000024ff"
    "ffff080000000c000000030000000102030007000000616e63686f72730001000000040000004cffffff0800000018"
    "00000001000000040000000600000073636f726573000003000000616c6c000100000018000000000012000c000800"
    "000000000000000000000400120000000800000034000000010000001000000000000a000c000800000007000a0000"
    "000000000204000000090000006e616d65732e7478740000000600000073636f726573000001000000140000001000"
    "10000c00000000000800000004001000000014000000340000004800000008000c000800040008000000080000000c"
    "00000001000000000000000100000000007f4308000a0009000400080000000c000000000206000800070006000000"
    "0000000105000000696d616765000000040000007065747300000000"
)
IMAGE = {"properties": ("Image", {"color_space": 1})}
SOURCE = {
    "name": "pets",
    "license": "MIT",
    "subgraphs": [
        {
            "inputs": [{"name": "image", "content": IMAGE, "stats": {"max": [255], "min": [0]}}],
            "outputs": [{"name": "scores", "files": [{"name": "names.txt", "type": 2}]}],
            "output_groups": [{"name": "all", "tensor_names": ["scores"]}],
            "custom": [{"name": "anchors", "data": [1, 2, 3]}],
        }
    ],
}


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


def described(result):
    """The metadata of the only subgraph, and the files of the archive."""
    entries = read(result.tflite, "new").model.metadata
    (graph,) = plain(read_metadata(entries[NAME], b"").model)["subgraphs"]
    if not zipfile.is_zipfile(stream := io.BytesIO(result.tflite)):
        return graph, {}
    with zipfile.ZipFile(stream) as archive:
        return graph, {name: archive.read(name).decode() for name in archive.namelist()}


def normalization(graph):
    ((kind, options),) = (unit["options"] for unit in graph["inputs"][0]["units"])
    assert kind == "Normalization"
    return options["mean"], options["std"]


def test_the_format_is_the_standard_one():
    assert plain(read_metadata(STORED, b"").model) == SOURCE
    assert plain(read_metadata(encoded(SOURCE), b"").model) == SOURCE


@pytest.fixture
def classifier():
    net = Net()
    features = net.conv(net.input(1, 3, 5, 6), 3, 4)
    return net.model(net.Flatten(features), net.Flatten(net.GlobalAveragePool(features)))


def test_labels_go_to_the_output_that_they_fit(classifier):
    graph, files = described(exact(classifier, labels=LABELS, mean=[1, 2, 3], std=50))
    assert files == {"labels.txt": "cat\nHund, groß\n鳥\nother\n"}
    wanted = [None, [{"name": "labels.txt", "type": 2}]]
    assert [entry.get("files") for entry in graph["outputs"]] == wanted
    assert graph["inputs"][0]["content"] == IMAGE
    assert normalization(graph) == ([1, 2, 3], [50, 50, 50])


def test_a_file_that_normalizes_pixels_itself_asks_for_no_more(classifier):
    options = {"io_dtype": "uint8", "mean": 128, "std": 25, "labels": LABELS}
    result = quantized(classifier, floor=15, **options)
    (port,) = result.report.inputs
    (mean,), (std,) = normalization(described(result)[0])
    assert (200 - mean) / std / port.scale + port.zero_point == 200


def test_without_labels_there_is_none(classifier):
    assert NAME not in read(exact(classifier).tflite, "new").model.metadata


def test_labels_that_fit_no_output_are_refused_before_calibration(classifier):
    with pytest.raises(ConversionError, match=r"3 names, but no output .*\[1, 4\]"):
        convert_subgraph(classifier, labels=LABELS[:3])


def source(folder, metadata=STORED):
    f = File()
    x = f.op("DEQUANTIZE", f.input(1, 2, 2, 3, dtype="uint8", scale=1 / 128, zero=128))
    f.finish(
        f.op("FULLY_CONNECTED", f.op("SIN", x), f.normal(4, 12), None, options="FullyConnected")
    )
    entries = {NAME: metadata, "mine": b"kept", "OfflineMemoryAllocation": bytes(12)}
    f.root.metadata = [table("Metadata", name=k, buffer=f.buffer(v)) for k, v in entries.items()]
    content = with_archive(f.content(), {"names.txt": b"a\nb\nc\nd\n", "notes.json": b"{}"})
    (path := folder / "source.tflite").write_bytes(content)
    return path


def converted(path, **options):
    return convert_subgraph(path, "xnnpack", **{"precision": "float32", **options})


def test_a_sources_metadata_is_kept(tmp_path):
    result = converted(source(tmp_path), io_dtype={"t0": "uint8"})
    files = {"names.txt": "a\nb\nc\nd\n", "notes.json": "{}"}
    assert described(result) == (SOURCE["subgraphs"][0], files)
    entries = read(result.tflite, "new").model.metadata
    assert entries["mine"] == b"kept"
    assert "OfflineMemoryAllocation" not in entries


def test_it_follows_a_change_of_type(tmp_path):
    graph, _ = described(converted(source(tmp_path), io_dtype="float32"))
    assert normalization(graph) == ([128], [128])
    assert graph["inputs"][0]["stats"] == {"min": [-1], "max": [127 / 128]}


def test_it_says_nothing_of_outputs_that_are_cut_off(tmp_path):
    graph, files = described(converted(source(tmp_path), outputs=["t2"]))
    assert [entry["name"] for entry in graph["outputs"]] == ["t2"]
    assert (set(graph), set(files)) == ({"inputs", "outputs"}, {"notes.json"})


def test_new_labels_replace_the_old(tmp_path):
    graph, files = described(converted(source(tmp_path), labels=LABELS))
    assert [file["name"] for file in graph["outputs"][0]["files"]] == ["labels.txt"]
    assert set(files) == {"labels.txt", "notes.json"}


def test_damaged_metadata_is_left_out_with_a_note(tmp_path):
    rng, left_out = random.Random(0), 0
    for _ in range(60):
        damaged = bytearray(STORED)
        damaged[rng.randrange(len(damaged))] = rng.choice([0, 1, 4, 127, 255])
        notes = converted(source(tmp_path, bytes(damaged))).report.notes
        left_out += any("metadata is left out" in note for note in notes)
    assert 0 < left_out < 60
