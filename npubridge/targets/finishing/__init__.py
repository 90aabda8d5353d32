"""Last changes to a typed file, which depend on its scales and on what the target's CPU runs.

Tensors that stay in the file keep their identity, since the measured errors are stored by tensor.
"""

from npubridge.targets.arm import micro_forms
from npubridge.targets.arm.micro import TFLITE_MICRO
from npubridge.targets.finishing import order, ports
from npubridge.targets.finishing.arg_max import arg_max_as_arithmetic
from npubridge.targets.target import Target
from npubridge.tflite.aliasing import without_overwrites
from npubridge.tflite.model import FileModel


def finished(file: FileModel, target: Target) -> FileModel:
    if "xnnpack" in target.lineage:
        return file
    file = ports.bytes_as_quantized(file)
    if target.cpu_runtime is TFLITE_MICRO:
        file = ports.bools_as_int8(ports.int64_as_int32(file))
    file = arg_max_as_arithmetic(file, target)
    if target.cpu_runtime is TFLITE_MICRO:
        file = order.for_least_memory(micro_forms.decomposed(file, target))
    if target.first_subgraph_only:
        file = order.cpu_first(file, target)
    return without_overwrites(file)
