"""A folder of images as samples for one image input."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from npubridge.errors import ConversionError

IMAGE_CHANNELS = (1, 3)

_SUFFIXES_BY_FORMAT = {
    "AVIF": (".avif",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "HEIF": (".heic", ".heif"),
    "JPEG": (".jpg", ".jpeg", ".jfif"),
    "PNG": (".png",),
    "PPM": (".pbm", ".pgm", ".pnm", ".ppm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
}
_SUFFIXES = [suffix for suffixes in _SUFFIXES_BY_FORMAT.values() for suffix in suffixes]
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_USUAL_CHOICES = """The model's input is (pixel - mean) / std, with pixels in 0..255. Usual choices:
  ImageNet    mean 123.675,116.28,103.53   std 58.395,57.12,57.375
  -1 to 1     mean 127.5                   std 127.5
  0 to 1      mean 0                       std 255
  raw pixels  mean 0                       std 1"""


def read_images(
    folder: Path,
    name: str,
    shape: tuple[int, ...],
    *,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    bgr: bool,
) -> Iterator[np.ndarray]:
    """Yield each image under `folder`, in sorted order, as one batch entry of the input `name`.

    Images are stretched to the input's size. `mean` and `std` are in the model's channel order.
    """
    paths = list(image_paths(folder, visited=set()))
    if not paths:
        raise ConversionError(
            f"{folder} holds no images ({', '.join(_SUFFIXES)}). "
            "Give a folder of images, or the path of one .npy or .npz file."
        )
    channels_first = _has_channels_first(name, shape)
    height, width, channels = (*shape[2:], shape[1]) if channels_first else shape[1:]
    offset, divisor = _normalisation(mean, std, channels)
    for path in paths:
        pixels = _read_pixels(path, height, width, channels)
        sample = ((pixels[..., ::-1] if bgr else pixels) - offset) / divisor
        yield sample.transpose(2, 0, 1) if channels_first else sample


def common_size(folder: Path) -> tuple[int, int] | None:
    """The height and width of the upright images, if they all have the same."""
    sizes = set()
    for path in image_paths(folder, visited=set()):
        with _opened(path) as image:
            is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
            sizes.add(image.size if is_sideways else (image.height, image.width))
        if len(sizes) > 1:
            return None
    return sizes.pop() if sizes else None


def _has_channels_first(name: str, shape: tuple[int, ...]) -> bool:
    if len(shape) != 4 or not {shape[1], shape[3]} & set(IMAGE_CHANNELS):
        cause = "is not NCHW or NHWC with 1 or 3 channels"
    elif shape[1] in IMAGE_CHANNELS and shape[3] in IMAGE_CHANNELS:
        cause = "could be NCHW or NHWC"
    else:
        return shape[1] in IMAGE_CHANNELS
    raise ConversionError(
        f"A folder of images cannot feed input {name!r}: its shape {list(shape)} {cause}. "
        "Give the samples as an array or a .npy file."
    )


def _normalisation(
    mean: Sequence[float] | None, std: Sequence[float] | None, channels: int
) -> tuple[np.ndarray, np.ndarray]:
    if mean is None or std is None:
        raise ConversionError(
            "A folder of images needs both mean and std (--mean, --std), "
            f"as the model was trained. {_USUAL_CHOICES}"
        )
    offset, divisor = _per_channel("mean", mean, channels), _per_channel("std", std, channels)
    if (divisor <= 0).any():
        raise ConversionError(f"std must be positive, but is {std}. {_USUAL_CHOICES}")
    if (divisor < 1).all() and ((offset > 0) & (offset < 1)).all():
        raise ConversionError(
            f"mean {list(mean)} and std {list(std)} are for pixels in 0..1: multiply both by 255. "
            + _USUAL_CHOICES
        )
    return offset, divisor


def _per_channel(option: str, values: Sequence[float], channels: int) -> np.ndarray:
    problem = ConversionError(
        f"{option} must be one finite number, or one for each of the input's {channels} "
        f"channel(s), but is {values!r}."
    )
    try:
        array = np.asarray(values, np.float32).ravel()
    except (TypeError, ValueError) as error:
        raise problem from error
    if array.size not in (1, channels) or not np.isfinite(array).all():
        raise problem
    return array


def image_paths(folder: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(folder.resolve())  # A link may lead back to a parent.
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise ConversionError(f"The image folder {folder} cannot be listed: {error}") from error
    for entry in entries:
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            if entry.resolve() not in visited:
                yield from image_paths(entry, visited)
        elif entry.suffix.lower() in _SUFFIXES:
            yield entry


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if path.suffix.lower() in _SUFFIXES_BY_FORMAT["HEIF"]:
        try:
            import_module("pillow_heif").register_heif_opener()
        except ImportError as error:
            raise ConversionError(
                f"The image {path} is a HEIC photo, which Pillow reads only with a plug-in. "
                "Run `pip install pillow-heif`, or save the photos as JPEG."
            ) from error
    Image.init()
    try:
        with Image.open(path, formats=[f for f in _SUFFIXES_BY_FORMAT if f in Image.OPEN]) as image:
            yield image
    except Exception as error:  # Pillow's decoders share no exception type.
        raise ConversionError(
            f"The image {path} cannot be read ({error}). Replace it or remove it from the folder."
        ) from error


def _read_pixels(path: Path, height: int, width: int, channels: int) -> np.ndarray:
    with _opened(path) as stored:
        image = _with_8_bits(ImageOps.exif_transpose(stored), stored.format)
        image = image.convert("RGB" if channels == 3 else "L")
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized, np.float32).reshape(height, width, channels)


def _with_8_bits(image: Image.Image, file_format: str | None) -> Image.Image:
    # Pillow's own conversion clips deep samples at 255, which would turn the image white.
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PNG", "PPM")):
        return Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its signed or 32-bit values have no agreed white level")
    # Alpha is dropped, as training pipelines do; from a palette Pillow wants that in two steps.
    return image.convert("RGBA") if image.mode == "P" else image
