"""The user's samples as feeds of the file, and what looks wrong with them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from npubridge.errors import ConversionError
from npubridge.ir.interpret import interpret
from npubridge.ir.tensor import Array
from npubridge.pipeline.options import Options
from npubridge.pipeline.prepare import Prepared
from npubridge.quantize.taps import Feed
from npubridge.result import input_spec
from npubridge.samples.batches import peek
from npubridge.samples.feeds import Samples, read_samples
from npubridge.samples.shapes import glimpses

_ENOUGH_SAMPLES = 16


def file_feeds(model: Prepared, options: Options, samples: Samples) -> Iterator[Feed]:
    """Real values in the file's layouts, in the order of its inputs.

    A state that the samples leave out is the one that the float model gave for the frame before.
    """
    ports = model.inputs.values()
    carried = {port.name: port.state for port in ports if port.state}
    if carried:
        start, samples = peek(samples)
        given = glimpses(start, [port.name for port in ports if not port.state])
        carried = {name: output for name, output in carried.items() if name not in given}
    specs = [input_spec(port) for port in ports if port.name not in carried]
    if not specs:
        raise ConversionError(
            "every input is a state or a constant, so there are no frames to calibrate on. "
            "Give the states themselves as samples, by name."
        )
    feeds: Iterable[Mapping[str, Array]] = read_samples(
        samples,
        specs,
        mean=options.mean,
        std=options.std,
        bgr=options.bgr,
        ignored=options.cut.constants,
    )
    if carried:
        feeds = _with_own_state(model, carried, feeds)
    return ([port.to_file(feed[port.name]) for port in ports] for feed in feeds)


def _with_own_state(
    model: Prepared, carried: Mapping[str, str], frames: Iterable[Mapping[str, Array]]
) -> Iterator[Mapping[str, Array]]:
    ports = [model.inputs[name] for name in carried]
    state = {port.name: np.zeros(port.source_shape, port.source_dtype) for port in ports}
    for index, frame in enumerate(frames):
        if lost := [name for name, value in state.items() if not np.isfinite(value).all()]:
            raise ConversionError(
                f"the state {lost[0]!r} holds NaN or infinity after frame {index - 1}. Check the "
                "pairs in `state` and the frames' scale, or give the state in the samples too."
            )
        feed = {**frame, **state}
        yield feed
        results = interpret(model.source, feed)
        state = {name: results[output] for name, output in carried.items()}


def sample_warnings(
    model: Prepared, options: Options, count: int, feeds: Sequence[Feed]
) -> Iterator[str]:
    """`count` feeds were read, of which these few were kept."""
    batch = min((port.source_shape[:1] or (1,))[0] for port in model.inputs.values())
    count *= batch
    if count < _ENOUGH_SAMPLES:
        yield f"Only {count} calibration samples are too few for sound ranges. Use about 100."
    for index, port in enumerate(model.inputs.values()):
        if port.source_dtype != "float32" or len(port.source_shape) != 4:
            continue
        given = feeds[0][index]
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
