import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from npubridge.errors import ConversionError
from npubridge.samples import array_files
from npubridge.samples.feeds import InputSpec, fit_feed, read_samples

RAW = {"mean": [0], "std": [1]}


def spec(*shape, name="x", dtype=np.float32):
    return InputSpec(name, shape, np.dtype(dtype))


def ramp(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def read(source, only_input, **options):
    """The feeds of a one-input model, stacked, once each is known to fit exactly."""
    feeds = [feed["x"] for feed in read_samples(source, [only_input], **options)]
    for feed in feeds:
        assert (feed.shape, feed.dtype) == (only_input.shape, only_input.dtype)
        assert feed.flags.c_contiguous
    return np.stack(feeds)


class Tensor:
    """Like a torch tensor, an array only through `__array__`."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


def saved(save, path, *arrays, **named):
    save(path, *arrays, **named)
    return path


def appended(path, arrays):
    with path.open("wb") as file:
        for array in arrays:
            np.save(file, array)
    return path


FORMS = {
    "array": lambda x, _: x,
    "array with batch axis": lambda x, _: x[:, None],
    "float64": lambda x, _: x.astype(np.float64),
    "float16": lambda x, _: x.astype(np.float16),
    "integers": lambda x, _: x.astype(np.int32),
    "tensor": lambda x, _: Tensor(x),
    "dict": lambda x, _: {"x": x},
    "list": lambda x, _: list(x),
    "feeds": lambda x, _: ({"x": Tensor(row[None])} for row in x),
    "uneven batches": lambda x, _: iter([x[:1], x[1:4], x[4:]]),
    "channels-last": lambda x, _: x.transpose(0, 2, 3, 1),
    "npy": lambda x, folder: str(saved(np.save, folder / "größe 1.npy", x)),
    "big-endian npy": lambda x, folder: saved(np.save, folder / "a.npy", x.astype(">f8")),
    "column-major npy": lambda x, folder: saved(np.save, folder / "a.npy", np.asfortranarray(x)),
    "appended npy": lambda x, folder: appended(folder / "a.npy", [x[0], x[1:4], *x[4:, None]]),
    "one batch with its labels": lambda x, _: [x, np.arange(len(x))],
    "npz": lambda x, folder: saved(np.savez, folder / "a.npz", x=x[:, None]),
    "unnamed npz": lambda x, folder: saved(np.savez_compressed, folder / "a.npz", x),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("batch", "order"), [(1, range(6)), (4, [0, 1, 2, 3, 4, 5, 4, 5])])
def test_every_form_gives_the_same_feeds(form, batch, order, tmp_path):
    samples = ramp(6, 3, 4, 5)
    feeds = read(FORMS[form](samples, tmp_path), spec(batch, 3, 4, 5))
    np.testing.assert_array_equal(feeds.reshape(-1, 3, 4, 5), samples[list(order)])


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ((3, 4, 5), (1, 3, 4, 5)),
        ((5, 3, 3, 3), (1, 3, 3, 3)),
        ((4, 4, 4, 4), (1, 4, 4, 4)),
        ((4, 4, 4, 4), (4, 4, 4, 4)),
        ((3, 2, 7), (2, 7)),
        ((3, 7), (7,)),
        ((7,), (7,)),
        ((7,), (1,)),
        ((7,), ()),
        ((), ()),
    ],
)
def test_a_shape_that_fits_is_taken_as_it_stands(given, wanted, tmp_path):
    samples = ramp(*given)
    for source in (samples, saved(np.save, tmp_path / "a.npy", samples)):
        np.testing.assert_array_equal(read(source, spec(*wanted)), samples.reshape(-1, *wanted))


def test_channels_first_samples_fit_a_channels_last_model():
    samples = ramp(2, 3, 4, 5)
    feeds = read(samples, spec(1, 4, 5, 3))
    np.testing.assert_array_equal(feeds[:, 0], samples.transpose(0, 2, 3, 1))


def test_a_generator_is_streamed_and_may_reuse_its_buffer():
    buffer = np.zeros((1, 2), np.float32)

    def generate():
        for value in range(4):
            buffer[:] = value
            yield buffer

    feeds = read_samples(generate(), [spec(2, 2)])
    first = next(feeds)
    assert buffer[0, 0] == 1
    assert [feed["x"][:, 0].tolist() for feed in [first, *feeds]] == [[0, 1], [2, 3]]


def test_several_inputs_stay_in_step(tmp_path):
    inputs = [spec(1, 2), spec(4, 3, name="a/b:0", dtype=np.int64), spec(name="gain")]
    arrays = {"gain": ramp(5), "a/b:0": ramp(5, 4, 3), "x": ramp(5, 2)}
    for source in (arrays, saved(np.savez_compressed, tmp_path / "a.npz", **arrays)):
        feeds = list(read_samples(source, inputs))
        assert list(feeds[0]) == ["x", "a/b:0", "gain"]
        assert feeds[0]["a/b:0"].dtype == np.int64
        for name, array in arrays.items():
            np.testing.assert_array_equal(np.ravel([feed[name] for feed in feeds]), array.ravel())


def test_a_column_major_file_larger_than_the_buffer(tmp_path, monkeypatch):
    monkeypatch.setattr(array_files, "_COLUMN_MAJOR_BUFFER_BYTES", 200)
    samples = ramp(10, 3, 4)
    path = saved(np.savez_compressed, tmp_path / "a.npz", x=np.asfortranarray(samples))
    np.testing.assert_array_equal(read(path, spec(2, 3, 4)), samples.reshape(5, 2, 3, 4))


def test_random_samples_are_seeded_and_integers_are_zero():
    feeds = read("random", spec(2, 50))
    assert len(np.unique(feeds, axis=0)) == 8
    np.testing.assert_array_equal(feeds, read("random", spec(2, 50)))
    assert not read("random", spec(1, 5, dtype=np.int64)).any()


@pytest.mark.parametrize(
    ("source", "inputs", "message"),
    [
        ([], [spec(1, 2)], "no samples"),
        (np.zeros((0, 2)), [spec(1, 2)], "no samples"),
        (None, [spec(1, 2)], "type NoneType"),
        ("absent.npy", [spec(1, 2)], "'absent.npy' do not exist"),
        ("", [spec(1, 2)], "do not exist"),
        (__file__, [spec(1, 2)], "cannot be read from the file"),
        (np.array([[0, 1], [np.nan, 0]]), [spec(1, 2)], "'x', sample 1 holds NaN"),
        (np.array([[0, np.inf]]), [spec(1, 2)], "infinity"),
        (np.array([[0, 1e300]]), [spec(1, 2)], "float32 cannot represent"),
        (np.array([[0, 0.5]]), [spec(1, 2, dtype=np.int64)], "int64 cannot represent"),
        (np.array([[0, 256]]), [spec(1, 2, dtype=np.uint8)], "uint8 cannot represent"),
        (np.array([["a", "b"]]), [spec(1, 2)], "real numbers"),
        (np.ones((1, 2), complex), [spec(1, 2)], "real numbers"),
        ([[[0, 1], [2]]], [spec(1, 2)], "not an array"),
        (ramp(2, 3, 5, 4), [spec(1, 3, 4, 5)], r"\[2, 3, 5, 4\] do not fit.*\[N, 3, 4, 5\]"),
        (ramp(2, 3, 4, 5), [spec(1, 4, 5)], "do not fit"),
        (ramp(5), [spec(1, 3, 4, 5)], "do not fit"),
        (ramp(7), [spec(5)], "do not fit"),
        (ramp(2, 3, 8, 3), [spec(1, 3, 3, 8)], "ambiguous"),
        (ramp(2, 2), [spec(0, 2)], "empty shape"),
        ({"y": ramp(1, 2)}, [spec(1, 2)], "'x' is missing, 'y' is not an input"),
        (ramp(1, 2), [spec(1, 2), spec(1, 2, name="y")], "only one input"),
        ({"x": ramp(3, 2), "y": ramp(4, 2)}, [spec(2, 2), spec(2, 2, name="y")], "different num"),
        (["a.png", "b.png"], [spec(1, 2)], "'a.png' in place of an array"),
    ],
)
def test_bad_samples_are_refused(source, inputs, message):
    with pytest.raises(ConversionError, match=message):
        list(read_samples(source, inputs))


class TouchesWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickle_is_loaded(tmp_path):
    objects = np.array([TouchesWhenUnpickled(tmp_path / "loaded")])
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", x=objects)
    (tmp_path / "b.npy").write_bytes(pickle.dumps(objects))
    for name, message in [("a.npy", "pickled"), ("a.npz", "pickled"), ("b.npy", "cannot be read")]:
        with pytest.raises(ConversionError, match=message):
            read(tmp_path / name, spec(1))
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize(("save", "name"), [(np.save, "a.npy"), (np.savez_compressed, "a.npz")])
def test_a_file_cut_anywhere_is_refused(save, name, tmp_path):
    path = saved(save, tmp_path / name, ramp(3, 4))
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ConversionError, match=name):
            read(path, spec(1, 4))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_refused_or_read_right(save, tmp_path):
    samples = ramp(3, 4)
    path = saved(save, tmp_path / "a.npz", x=samples)
    whole = path.read_bytes()
    for index, byte in enumerate(whole):
        path.write_bytes(whole[:index] + bytes([byte ^ 0x55]) + whole[index + 1 :])
        try:
            feeds = read(path, spec(1, 4))
        except ConversionError:
            continue
        np.testing.assert_array_equal(feeds[:, 0], samples)


PEAK_GROWTH = """
import re, sys
import numpy as np
from npubridge.samples.feeds import InputSpec, read_samples

def peak_after(path):
    inputs = [InputSpec("x", (1, 3, 128, 128), np.dtype("float32"))]
    count = sum(1 for _ in read_samples(path, inputs, mean=[0], std=[1]))
    return count, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

(_, few), (count, many) = map(peak_after, sys.argv[1:])
print(count, many - few)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("suffix", [".npy", ".npz", ""])
def test_peak_memory_does_not_grow_with_the_samples(suffix, tmp_path):
    paths = {count: tmp_path / f"{count}{suffix}" for count in (4, 200)}
    for count, path in paths.items():
        if suffix:
            save = np.save if suffix == ".npy" else np.savez
            save(path, np.ones((count, 3, 128, 128), np.float32))
        else:
            path.mkdir()
            for index in range(count):
                Image.new("RGB", (128, 128)).save(path / f"{index}.bmp")
    command = [sys.executable, "-c", PEAK_GROWTH, *paths.values()]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    count, growth_in_kb = map(int, printed.split())
    assert count == 200
    assert growth_in_kb < 5_000  # The samples take 38,400 KB.


def test_fit_feed_copies_casts_and_arranges():
    values = ramp(1, 3, 4, 5)
    for given in (values, values[0].tolist(), values.transpose(0, 2, 3, 1).astype(np.float64)):
        fitted = fit_feed({"x": given}, [spec(1, 3, 4, 5)])["x"]
        np.testing.assert_array_equal(fitted, values, strict=True)
        assert fitted.flags.c_contiguous
        assert not np.shares_memory(fitted, values)
    assert fit_feed({"x": 2}, [spec()])["x"].shape == ()


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"x": ramp(4, 3)}, "exactly one batch"),
        ({"x": ramp(1, 3)}, "exactly one batch"),
        ({"x": ramp(2, 4)}, "do not fit"),
        ({"x": np.full((2, 3), np.nan)}, "NaN"),
        ({}, "'x' is missing"),
    ],
)
def test_fit_feed_refuses(feed, message):
    with pytest.raises(ConversionError, match=message):
        fit_feed(feed, [spec(2, 3)])


def palette_image():
    image = Image.new("P", (9, 7), 1)
    image.putpalette([0, 0, 0, 200, 100, 50])
    image.info["transparency"] = bytes([0, 128])
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("a.JPG", Image.new("RGB", (31, 17), (200, 100, 50)), (200, 100, 50)),
        ("a.webp", Image.new("RGB", (2, 2), (200, 100, 50)), (200, 100, 50)),
        ("a.png", Image.new("RGBA", (9, 7), (200, 100, 50, 9)), (200, 100, 50)),
        ("a.jpeg", Image.new("CMYK", (9, 7), (55, 155, 205, 0)), (200, 100, 50)),
        ("a.png", palette_image(), (200, 100, 50)),
        ("a.bmp", Image.new("L", (9, 7), 90), (90, 90, 90)),
        ("a.png", Image.new("LA", (9, 7), (90, 9)), (90, 90, 90)),
        ("a.png", Image.new("1", (9, 7), 1), (255, 255, 255)),
        ("a.png", Image.new("I;16", (9, 7), 90 * 257), (90, 90, 90)),
        ("a.pgm", Image.new("I", (9, 7), 90 * 257), (90, 90, 90)),
        ("a.tif", Image.new("I;16", (9, 7), 90 * 257), (90, 90, 90)),
    ],
)
def test_every_kind_of_image(name, image, colour, tmp_path):
    image.save(tmp_path / name)
    pixels = read(tmp_path, spec(1, 4, 5, 3), **RAW).reshape(-1, 3)
    np.testing.assert_allclose(pixels, np.tile(colour, (20, 1)), atol=2)
    grey = read(tmp_path, spec(1, 1, 4, 5), **RAW)
    np.testing.assert_allclose(grey, np.dot(colour, [0.299, 0.587, 0.114]), atol=2)


def test_images_are_normalised_in_the_models_channel_order(tmp_path):
    pixels = ramp(4, 5, 3).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    feeds = read(tmp_path, spec(1, 3, 4, 5), mean=[1, 2, 3], std=[2], bgr=True)
    expected = (pixels[..., ::-1] - np.array([1.0, 2, 3])) / 2
    np.testing.assert_array_equal(feeds[0, 0], expected.transpose(2, 0, 1))
    np.testing.assert_array_equal(read(tmp_path, spec(1, 4, 5, 3, dtype=np.uint8))[0, 0], pixels)


def test_mean_std_and_bgr_leave_arrays_alone():
    samples = ramp(2, 3, 4, 5)
    feeds = read(samples, spec(1, 3, 4, 5), mean=[9], std=[2], bgr=True)
    np.testing.assert_array_equal(feeds[:, 0], samples)


def test_exif_rotation_is_applied(tmp_path):
    upright = ramp(4, 5).astype(np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: turn clockwise to view.
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(read(tmp_path, spec(1, 1, 4, 5), **RAW)[0, 0, 0], upright)


def test_a_folder_is_walked_in_order_past_stray_files(tmp_path):
    for value, name in [(3, "c.png"), (2, "b.png/z.PNG"), (9, ".cache/a.png"), (1, "a.bmp")]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (value, 7), value).save(tmp_path / name)
    for name in ("labels.txt", "._a.png", "Thumbs.db"):
        (tmp_path / name).write_text("not an image")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert read(tmp_path, spec(2, 1, 4, 4), **RAW)[..., 0, 0, 0].tolist() == [[1, 2], [3, 3]]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 3, 4, 5), {}, "(?s)needs both mean and std.*ImageNet"),
        ((1, 3, 4, 5), {"mean": [0]}, "needs both"),
        ((1, 3, 4, 5), {"mean": [0, 0], "std": [1]}, "mean must be one finite number"),
        ((1, 3, 4, 5), {"mean": "imagenet", "std": [1]}, "mean must be one finite number"),
        ((1, 3, 4, 5), {"mean": [0], "std": [np.nan]}, "std must be one finite number"),
        ((1, 3, 4, 5), {"mean": [0], "std": [0]}, "std must be positive"),
        ((1, 3, 4, 5), {"mean": [0.485], "std": [0.229]}, "multiply both by 255"),
        ((1, 3, 4, 3), RAW, "could be NCHW or NHWC"),
        ((1, 8, 4, 5), RAW, "1 or 3 channels"),
        ((1, 60), RAW, "1 or 3 channels"),
    ],
)
def test_a_folder_is_never_guessed_at(shape, options, message, tmp_path):
    Image.new("RGB", (5, 4)).save(tmp_path / "a.png")
    with pytest.raises(ConversionError, match=message):
        read(tmp_path, spec(*shape), **options)


@pytest.mark.parametrize("shape", [(1, 3, 4, 5), (1, 60)])
def test_a_folder_of_arrays_is_not_taken_for_images(shape, tmp_path):
    np.save(tmp_path / "0.npy", ramp(*shape))
    with pytest.raises(ConversionError, match=r"holds no images.*one \.npy"):
        read(tmp_path, spec(*shape))


@pytest.mark.parametrize("length", [0, 20, 200])
def test_a_corrupt_image_is_named(length, tmp_path):
    path = tmp_path / "broken.png"
    Image.effect_noise((40, 40), 50).save(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ConversionError, match=r"broken\.png cannot be read"):
        read(tmp_path, spec(1, 3, 4, 5), **RAW)


def test_a_float_image_is_refused_rather_than_clipped(tmp_path):
    Image.new("F", (4, 4), 0.5).save(tmp_path / "a.tiff")
    with pytest.raises(ConversionError, match="white level"):
        read(tmp_path, spec(1, 1, 4, 4), **RAW)


def test_a_mask_may_hold_minus_infinity():
    (feed,) = read_samples(np.array([[0, -np.inf]]), [spec(1, 2)])
    assert feed["x"].tolist() == [[0, -np.inf]]
