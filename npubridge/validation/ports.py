"""A file's inputs and outputs as the source model has them."""

import numpy as np

from npubridge.ir.shuffle import TO_NCHW, permuted
from npubridge.samples.feeds import InputSpec
from npubridge.validation.runner.model import Port


def source_spec(port: Port) -> InputSpec:
    shape, dtype = port.tensor.shape, port.tensor.dtype
    if port.transposed:
        shape = permuted(shape, TO_NCHW)
    is_real = port.tensor.scale or port.mean or "float" in dtype
    return InputSpec(port.name, shape, np.dtype("float32" if is_real else dtype))
