"""Arguments as people write them, and warnings about calibration that cannot be right."""

import sys

import numpy as np
import pytest
from PIL import Image, features

from npubridge import ConversionError, convert_segments, convert_subgraph, get_target
from npubridge.api import make_options
from npubridge.samples.feeds import InputSpec, read_samples
from tests.support import Net

NOISE = Net().normal(20, 3, 4, 5)
IMAGE = [InputSpec("x", (1, 3, 4, 5), np.dtype("float32"))]


def warnings_of(samples, **arguments):
    net = Net()
    model = net.model(net.conv(net.input(1, 3, 4, 5), 3, 4))
    result = convert_subgraph(model, calibration=samples, effort="fast", **arguments)
    return " ".join(result.report.warnings)


def test_choices_are_accepted_in_any_case():
    options = make_options(
        "APU", precision="INT8", io_layout="NHWC", io_dtype={"X": "UInt8"}, effort="Fast"
    )
    assert (options.precision, options.io_layout, options.effort) == ("int8", "nhwc", "fast")
    assert options.io_dtype == {"X": "uint8"}
    assert make_options("apu", op_precision={"Add": "Float32"}).op_precision == {"Add": "float32"}


@pytest.mark.parametrize("given", [524288, "524288", "512K", "512 kB", "0.5MiB", np.int64(2**19)])
def test_a_budget_is_bytes_or_text(given):
    assert make_options("ethos-u", sram_budget=given).sram_budget == 2**19


def test_dynamic_is_for_xnnpack_and_its_variants():
    assert make_options(get_target("xnnpack").derive("mine"), precision="dynamic")
    with pytest.raises(ConversionError, match='Use precision="mixed"'):
        make_options("edgetpu", precision="dynamic")


@pytest.mark.parametrize(
    "arguments",
    [
        *({"sram_budget": given} for given in ("lots", 0, -1, True)),
        *({"weight_bits": given} for given in (3, "4", None)),
        *({"op_precision": given} for given in ({"Add": "mixed"}, ["Add"], {1: "int8"})),
        *({"labels": given} for given in ([], [1, 2], {"a"}, "absent.txt")),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(arguments):
    with pytest.raises(ConversionError, match=next(iter(arguments))):
        make_options("apu", **arguments)


@pytest.mark.parametrize(
    "text",
    ["cat\nred fox\nbéluga", "\ufeffcat\r\nred fox \r\nbéluga\r\n\r\n", "cat\rred fox\rbéluga"],
)
def test_labels_are_read_as_editors_save_them(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    labels = make_options("apu", labels=tmp_path / "labels.txt").labels
    assert labels == ("cat", "red fox", "béluga")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"cat\n\ndog", "label 2"), ("cat\ndog".encode("utf-16"), "UTF-8"), (b"\n", "no names")],
)
def test_ambiguous_labels_are_refused(tmp_path, content, message):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(ConversionError, match=message):
        make_options("apu", labels=tmp_path / "labels.txt")


def test_each_segment_gets_only_the_patterns_that_match_in_it():
    net = Net()
    x = net.Sin(net.conv(net.input(1, 3, 4, 5), 3, 4, name="first"))
    model = net.model(net.conv(x, 4, 2, name="second"))
    segments = convert_segments(model, calibration=NOISE, host=["Sin"], cpu=["second"])
    on_cpu = [{op.op for op in segments[n].result.report.cpu_ops} for n in (0, 2)]
    assert ["CONV_2D" in ops for ops in on_cpu] == [False, True]


@pytest.mark.parametrize(
    ("samples", "arguments", "warning"),
    [
        (np.zeros_like(NOISE), {}, "a single value throughout"),
        (NOISE[:1].repeat(20, 0), {}, "all the same"),
        (NOISE, {"mean": 127.5, "std": 127.5}, "`mean` and `std` had no effect"),
        (NOISE, {"bgr": True}, "`bgr` had no effect"),
        (NOISE, {"mean": 0.45, "std": 58, "io_dtype": "uint8"}, "different units"),
        (NOISE, {"mean": 120, "std": 0.22, "io_dtype": "uint8"}, "different units"),
    ],
)
def test_calibration_that_cannot_be_right_gets_a_warning(samples, arguments, warning):
    assert warning in warnings_of(samples, **arguments)


def test_sound_calibration_gets_none(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 4, 5, 3), np.uint8)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    assert not warnings_of(NOISE)
    assert not warnings_of(tmp_path, mean=[104, 117, 123], std=1, bgr=True)
    assert not warnings_of(pixels / 255, mean=0, std=255, io_dtype="uint8")


def test_a_mask_that_hides_nothing_is_no_constant_sample():
    net = Net()
    x, mask = net.input(1, 4, 6), net.input(1, 1, 6, name="mask")
    model = net.model(net.Softmax(net.Add(x, net.Mul(net.Sub(1.0, mask), -10000.0)), axis=-1))
    samples = {"x": net.normal(20, 4, 6), "mask": np.ones((20, 1, 6))}
    report = convert_subgraph(model, calibration=samples, effort="fast").report
    assert not [warning for warning in report.warnings if "single value" in warning]


@pytest.mark.parametrize("suffix", ["avif", "HEIC"])
def test_phone_photos_are_read(tmp_path, suffix):
    if suffix == "HEIC":
        pytest.importorskip("pillow_heif").register_heif_opener()
    elif not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    Image.new("RGB", (64, 48), (200, 100, 30)).save(tmp_path / f"photo.{suffix}")
    (feed,) = read_samples(tmp_path, IMAGE, mean=[0], std=[1])
    np.testing.assert_allclose(feed["x"].mean((0, 2, 3)), [200, 100, 30], atol=4)


def test_a_heic_photo_is_never_skipped(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    Image.new("RGB", (5, 4)).save(tmp_path / "a.png")
    (tmp_path / "b.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ConversionError, match=r"b\.heic.*pillow-heif"):
        list(read_samples(tmp_path, IMAGE, mean=[0], std=[1]))


@pytest.mark.parametrize("convert", [convert_subgraph, convert_segments])
def test_labels_must_fit_an_output(convert):
    net = Net()
    with pytest.raises(ConversionError, match="`labels` has 2 names"):
        convert(net.model(net.Relu(net.input(1, 3))), labels=["cat", "dog"])
