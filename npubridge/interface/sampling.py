"""The user's samples as feeds of the file, and what looks wrong with them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice

import numpy as np

from npubridge.errors import ConversionError
from npubridge.execute.samples import Feed
from npubridge.frontend.graph import Graph
from npubridge.frontend.readers.tflite import TFLiteGraph
from npubridge.interface.module import Entry
from npubridge.interface.padding import masks_by_input
from npubridge.ir.interpret import interpret
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor
from npubridge.options import Options
from npubridge.report.text import counted
from npubridge.samples.batches import by_name, is_one_array, left_out, peek
from npubridge.samples.feeds import InputSpec, Samples, is_random, read_samples, stored_chunks
from npubridge.samples.shapes import glimpses, is_image_folder

_ENOUGH_SAMPLES = 16
_NOISE_FEEDS = 100  # for a model that reads nothing but noise


def file_feeds(entry: Entry, samples: Samples) -> Iterator[Feed]:
    """Real values in the file's layouts, under their names in the module."""
    ports = entry.inputs.values()
    state = {port.name: port.state for port in ports if port.state}
    feeds = source_feeds(entry.source, entry.graph, entry.options, state, samples)
    return ({entry.prefix + p.name: p.to_file(feed[p.name]) for p in ports} for feed in feeds)


def source_feeds(
    source: Program, graph: Graph, options: Options, state: Mapping[str, str], samples: Samples
) -> Iterable[Mapping[str, Array]]:
    """A state that the samples leave out is what the float model gave for the frame before.

    Noise that they leave out is drawn.
    """
    specs = [InputSpec(name, x.shape, np.dtype(x.dtype)) for name, x in source.inputs.items()]
    noise = {name: x for name, x in source.inputs.items() if "noise" in x.attrs}
    if noise:
        start, samples = peek(samples)
        others = [name for name in source.inputs if name not in (*noise, *state)]
        given = glimpses(start, others or [*noise])
        noise = {name: x for name, x in noise.items() if name not in given}
    specs = [spec for spec in specs if spec.name not in noise]
    frames: Iterable[Mapping[str, Array]] = [{}] * _NOISE_FEEDS
    first: dict[str, Array] = {}
    if specs:
        frames, first = read_frames(specs, graph, options, state, samples)
    frames = _with_noise(frames, noise)
    return with_own_state(partial(interpret, source), state, first, frames) if first else frames


def _with_noise(
    frames: Iterable[Mapping[str, Array]], inputs: Mapping[str, Tensor]
) -> Iterator[Mapping[str, Array]]:
    generator = np.random.default_rng(0)

    def draw(x: Tensor) -> Array:
        if x.attrs["noise"] == "normal":
            return generator.standard_normal(x.shape, np.float32)
        return generator.random(x.shape, np.float32)

    return ({**frame, **{name: draw(x) for name, x in inputs.items()}} for frame in frames)


def read_frames(
    specs: Sequence[InputSpec],
    graph: Graph,
    options: Options,
    state: Mapping[str, str],
    samples: Samples,
) -> tuple[Iterable[Mapping[str, Array]], dict[str, Array]]:
    """The samples as feeds, and the first value of each state that they leave out."""
    aliases = input_aliases(graph)
    first = {spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs if spec.name in state}
    if first:
        start, samples = peek(samples)
        given = glimpses(start, [spec.name for spec in specs if spec.name not in state], aliases)
        known = graph.first_state
        first = {name: known.get(name, zero) for name, zero in first.items() if name not in given}
        if len(first) == len(specs):
            raise ConversionError(
                "every input is a state or a constant, so there are no frames to calibrate on. "
                "Give the states themselves as samples, by name."
            )
    fed, (mean, std) = (
        [spec for spec in specs if spec.name not in first],
        (options.mean, options.std),
    )
    if isinstance(graph, TFLiteGraph) and len(fed) == 1 and not (mean or std):
        mean, std = graph.normalisations.get(fed[0].name, (None, None))
    frames = read_samples(
        samples,
        fed,
        mean=mean,
        std=std,
        bgr=options.bgr,
        ignored=(graph.inputs.keys() - {spec.name for spec in specs}),  # constants, or cut away
        aliases=aliases,
    )
    return frames, first


def unused_sample_notes(source: Program, graph: Graph, options: Options) -> Iterator[str]:
    """What the first sample holds that feeds no input."""
    start = options.first_samples
    if start is None or is_random(start) or is_image_folder(start):
        return
    fed = {
        name: x.shape
        for name, x in source.inputs.items()
        if name not in options.state and "noise" not in x.attrs
    }
    for chunk in islice(stored_chunks(start, len(fed)), 1 if fed else 0):
        if is_one_array(chunk, [*fed.values()]):
            return
        keys = by_name(chunk, [*fed], input_aliases(graph))
        if unused := [key for key in keys if key not in source.inputs]:
            yield f"The samples also hold {unused}, which the file has no input for."
        if count := left_out(chunk, [*fed]):
            yield f"Each batch of samples has {counted(count, 'more item')}, taken for labels."


def input_aliases(graph: Graph) -> dict[str, str]:
    """The other names that a .tflite file's signature has for its inputs."""
    aliases = graph.signature.inputs if isinstance(graph, TFLiteGraph) else {}
    return {alias: name for alias, name in aliases.items() if alias not in graph.inputs}


def with_own_state(
    step: Callable[[Mapping[str, Array]], Mapping[str, Array]],
    pairs: Mapping[str, str],
    state: Mapping[str, Array],
    frames: Iterable[Mapping[str, Array]],
) -> Iterator[Mapping[str, Array]]:
    for index, frame in enumerate(frames):
        if lost := [name for name, value in state.items() if not np.isfinite(value).all()]:
            raise ConversionError(
                f"the state {lost[0]!r} holds NaN or infinity at frame {index}. Check the pairs "
                "in `state` and the frames' scale, or give the state in the samples too."
            )
        feed = {**frame, **state}
        yield feed
        results = step(feed)
        state = {name: results[pairs[name]] for name in state}


def normalisation_warnings(options: Options, has_pixel_input: bool) -> Iterator[str]:
    """What is wrong with `mean`, `std` and `bgr`, whatever the samples hold."""
    reads_images = is_image_folder(options.first_samples)
    given = " and ".join(f"`{key}`" for key in ("mean", "std") if getattr(options, key))
    if given and not (reads_images or has_pixel_input or options.labels):
        yield (
            f"{given} had no effect: the samples are not a folder of images, and no input takes "
            'raw pixels. Normalise the samples yourself; for raw pixels, add io_dtype="uint8".'
        )
    elif options.mean and options.std:
        mean, std = max(map(abs, options.mean)), max(options.std)
        # A std of exactly 1 only leaves the pixels unscaled, as in Caffe's models.
        if (mean > 2 and std < 1) or (0 < mean < 1 and std > 2):
            yield (
                f"`mean` ({mean:g}) and `std` ({std:g}) seem to be in different units. Give both "
                "for pixels of 0 to 255: multiply the smaller one by 255."
            )
    if options.bgr and not reads_images:
        yield (
            "`bgr` had no effect, since it only says how to read a folder of images. Give the "
            "samples, and the file's input, in the channel order that the model was trained on."
        )


def _is_flat(values: Array) -> bool:
    return bool(np.allclose(values, values.flat[0], rtol=1e-6, atol=0))


def sample_warnings(entry: Entry, count: int, feeds: Sequence[Feed]) -> Iterator[str]:
    """`count` feeds were read, of which these few were kept."""
    count *= entry.batch_size
    if count < _ENOUGH_SAMPLES:
        yield f"Calibration had {counted(count, 'sample')}, too few for good ranges. Use about 100."
    if len(feeds) > 1 and all(
        np.array_equal(value, feed[name]) for name, value in feeds[0].items() for feed in feeds
    ):
        yield "The calibration samples are all the same. Use about 100 different, real inputs."
    masks = masks_by_input(entry.source.copy()[0])
    for port in entry.inputs.values():
        name = entry.prefix + port.name
        is_data = port.source_dtype == "float32" and not port.state and port.name not in masks
        if (
            is_data
            and feeds[0][name].size > 1
            and all(_is_flat(port.from_file(feed[name])) for feed in feeds)
        ):
            yield (
                f"Each calibration sample for {port.name!r} holds a single value throughout, so "
                "the ranges will not fit real inputs. Use real samples, or if the input never "
                "changes, fix it with `constants`."
            )
        if not is_data or len(port.source_shape) != 4:
            continue
        given = feeds[0][name]
        if port.mean:
            pixels = given + port.pixel_offset
            if pixels.min() < -1 or pixels.max() > 256 or 0 < pixels.max() < 2:
                yield (
                    f"With this `mean` and `std`, the first sample for {port.name!r} has pixels of "
                    f"{pixels.min():.3g} to {pixels.max():.3g}. Give both in units of 0 to 255, "
                    "and `io_dtype` by name if this input is not an image."
                )
        values = port.from_file(given)
        if values.min() >= 0 and 64 < values.max() <= 255:
            yield (
                f"The samples for {port.name!r} look like unnormalised pixels, 0 to 255. If the "
                "model was trained on normalised images, normalise them alike."
            )
