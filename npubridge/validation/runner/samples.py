"""Fitting samples to a model's tensors. Each array stacks samples along a new first axis."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from .errors import SetupError
from .model import Model, Port


def arrange(port: Port, samples: np.ndarray) -> np.ndarray:
    """Stack samples in the tensor's axis order. They may be NCHW where the tensor is NHWC."""
    shape = port.tensor.shape
    layouts = [(shape, tuple(range(len(shape) + 1)))]
    if len(shape) == 4:
        channels_first = ((shape[0], shape[3], shape[1], shape[2]), (0, 1, 3, 4, 2))
        # The order matters where both fit: real values follow the source.
        layouts.insert(0 if port.transposed and samples.dtype.kind == "f" else 1, channels_first)
    for one, axes in layouts:
        batched = one[:1] == (1,) and samples.ndim > 0 and samples.shape[1:] == one[1:]
        if samples.size and (batched or one in (samples.shape, samples.shape[1:])):
            return np.ascontiguousarray(samples.reshape(-1, *one).transpose(axes))
    raise SetupError(
        f"the samples of {port.name!r} have shape {list(samples.shape)}, but the tensor has "
        f"{list(shape)}. Stack one or more samples along the first axis."
    )


def to_steps(port: Port, real: np.ndarray) -> np.ndarray:
    """The values to store in a quantized tensor, before rounding and clipping."""
    tensor = port.tensor
    if port.mean and port.std:  # The model takes raw pixels.
        channels_first = not port.transposed and tensor.shape[-3:-2] == (len(port.mean),)
        along = (-1, 1, 1) if channels_first else (-1,)
        return np.asarray(real * np.reshape(port.std, along) + np.reshape(port.mean, along))
    return real.astype(np.float64) / tensor.scale + tensor.zero_point


def encode(port: Port, samples: np.ndarray) -> np.ndarray:
    """Turn arranged samples into the tensor's type. Floats are real values."""
    tensor = port.tensor
    if samples.dtype == tensor.dtype:
        return samples
    if samples.dtype.kind == "f" and (tensor.scale or port.mean):
        if not np.isfinite(samples).all():
            raise SetupError(f"the samples of {port.name!r} hold NaN or infinity. Remove those.")
        stored = to_steps(port, samples)
        limits = np.iinfo(tensor.dtype)
        return np.asarray(np.clip(np.rint(stored), limits.min, limits.max), tensor.dtype)
    if samples.dtype.kind == "f" and "float" in tensor.dtype:
        return samples.astype(tensor.dtype)
    if samples.dtype.kind in "biu" and not tensor.scale and "float" not in tensor.dtype:
        converted = samples.astype(tensor.dtype)
        if np.array_equal(converted, samples):
            return converted
    raise SetupError(
        f"the samples of {port.name!r} are {samples.dtype}, but the tensor is {tensor.dtype}. "
        "Give values of that type, or floats for a quantized or float tensor."
    )


def initial_state(port: Port, count: int) -> np.ndarray:
    """The stored values of a state of zeros, `count` times."""
    return np.full((count, *port.tensor.shape), port.tensor.zero_point, port.tensor.dtype)


def with_state(
    model: Model, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """The inputs that each step really had, in the run that gave these outputs."""
    fed = list(inputs)
    for place, source in model.state.items():
        fed[place] = np.concatenate([inputs[place][:1], outputs[source][:-1]])
    return fed
