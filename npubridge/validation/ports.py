"""A file's inputs and outputs as the source model has them."""

import numpy as np

from npubridge.samples.feeds import InputSpec
from npubridge.validation.runner.model import Port

_TO_CHANNELS_FIRST = (0, 3, 1, 2)


def source_spec(port: Port) -> InputSpec:
    shape, dtype = port.tensor.shape, port.tensor.dtype
    if port.transposed:
        shape = tuple(shape[axis] for axis in _TO_CHANNELS_FIRST)
    is_real = port.tensor.scale or port.mean or "float" in dtype
    return InputSpec(port.name, shape, np.dtype("float32" if is_real else dtype))
