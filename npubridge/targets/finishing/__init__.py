"""Last changes to a typed file, which depend on its scales and on what the target's CPU runs.

Tensors that stay in the file keep their identity, since the measured errors are stored by tensor.
"""

from npubridge.targets.finishing import order, ports
from npubridge.targets.finishing.arg_max import arg_max_as_arithmetic
from npubridge.targets.finishing.blends import blends_as_arithmetic
from npubridge.targets.target import Target
from npubridge.tflite.aliasing import without_overwrites
from npubridge.tflite.model import FileModel


def finished(file: FileModel, target: Target) -> FileModel:
    """The target's own steps run between those that every NPU needs."""
    if not target.is_cpu:
        file = ports.bytes_as_quantized(blends_as_arithmetic(file))
        file = arg_max_as_arithmetic(file, target)
    for step in target.finishing:
        file = step(file, target)
    if target.first_subgraph_only:
        file = order.cpu_first(file, target)
    return file if target.is_cpu else without_overwrites(file)
