"""Google's Edge TPU, as compiler 16 maps files.

Coral publishes a table of operators but no size limits. Each size here is the nearest case in a
public compiler log or compiled file; a number such as #31 is an issue of google-coral/edgetpu.
Between the largest case that mapped and the smallest that did not, the verdict is uncertain.
"""

import math

from npubridge.lowering.alternatives import ALTERNATIVES
from npubridge.lowering.batches import one_axis_at_a_time, stack_images, transpose_without_batch
from npubridge.lowering.tiling import resize_in_tiles, stride_as_pool, transpose_in_tiles
from npubridge.targets import facts
from npubridge.targets.coral.compiler import EdgeTpuCompiler
from npubridge.targets.cost import Throughput
from npubridge.targets.facts import reduced_axes
from npubridge.targets.target import BATCH_OF_ONE, Constraint, CpuRuntime, Target, any_version
from npubridge.tflite.model import Operator

# YOLOv8's 20x20x144 maps and its 32x32x144 does not. From NCHW, 64x32x32 fails to compile and
# 32x64x64 stays on the CPU (onnxsim/onnxsim #1418).
_TRANSPOSE_MAPPED, _TRANSPOSE_REFUSED = 20 * 20 * 144, 32 * 64 * 64
# Detection heads of 1,344 anchors map whole. Of YOLOv8's 8,400 anchors, the logs blame the tensors
# of 64 rows or more, and not those of 5 or fewer (ultralytics/ultralytics #4089, hub #1136).
_SHORT_AXIS, _LONG_AXIS = 1344, 6400
_PLANE_MAPPED, _PLANE_REFUSED = 144 * 400, 64 * 8400
_BLAMED_FOR_LONG_AXES = "CONCATENATION LOGISTIC QUANTIZE RESHAPE SLICE STRIDED_SLICE"
# YOLOv5's head splits its channels by anchor. That maps at 32x32x255, and not at 48x48x255 (#512).
_RESHAPE_MAPPED, _RESHAPE_REFUSED = 32 * 32 * 255, 48 * 48 * 255
# A bilinear resize to 128x128x32 maps and one to 512x512x32 does not (#31), nor does DeepLab's to
# 513x513x19. YOLOv8's nearest resize to 80x80x128 maps.
_BILINEAR_MAPPED, _NEAREST_MAPPED, _RESIZE_REFUSED = 128 * 128 * 32, 80 * 80 * 128, 513 * 513 * 19
# DeepLab's 1x1 to 33x33 and 33x33 to 513x513, both with aligned corners, stay on the CPU.
_CORNERS_FACTOR_REFUSED = 16
_MEAN_MAPPED, _MEAN_REFUSED = 64 * 128, 256 * 128  # positions (#461)


def _joins_no_constant(op: Operator) -> bool:
    constants = [tensor for tensor in op.inputs if tensor.is_constant]
    zeros = all(t.quant and (t.value == t.quant.zero).all() for t in constants)
    return not constants or (len(op.inputs) == 2 and zeros)


def _keeps_batch(op: Operator) -> bool:
    return op.operands[0].shape[:1] == op.output.shape[:1]


def _drops_leading_axes(op: Operator) -> bool:
    return op.inputs[0].shape[op.inputs[0].rank - op.output.rank :] == op.output.shape


def _largest_plane(op: Operator, axis: int) -> int:
    """The most elements in the last two axes, among tensors whose last axis is at least so long."""
    long = (t for t in facts.activations(op) if t.rank and t.shape[-1] >= axis)
    return max((math.prod(t.shape[-2:]) for t in long), default=0)


def _growth(op: Operator) -> float:
    less = int(op.options["alignCorners"])
    pairs = zip(op.inputs[0].shape[1:3], op.output.shape[1:3], strict=True)
    return max((new - less) / max(old - less, 1) for old, new in pairs)


def _keeps_channels(op: Operator) -> bool:
    return op.inputs[0].shape[-1:] == op.output.shape[-1:]


_DOCUMENTED = (
    facts.only_types("int8", "uint8"),
    Constraint(
        "",
        "only the three innermost axes may exceed 1",
        lambda op: all(math.prod(t.shape[:-3]) == 1 for t in facts.activations(op)),
        BATCH_OF_ONE,
    ),
    facts.CONSTANT_WEIGHTS,
    facts.UNGROUPED,
    facts.PER_TENSOR_DENSE,
    facts.UNIT_STRIDES,
    Constraint(
        facts.CONVS, "both dilations must be equal", lambda op: len(set(facts.dilations(op))) == 1
    ),
    Constraint(
        f"{facts.POOLS} CONCATENATION",
        "no activation may be fused",
        lambda op: not facts.has_activation(op),
    ),
    Constraint(
        "CONCATENATION", "a constant must be all zero, and one of two inputs", _joins_no_constant
    ),
    Constraint(
        "FULLY_CONNECTED",
        "the output must be one row",
        lambda op: op.output.size == op.output.shape[-1],
    ),
    Constraint(
        "MEAN PAD REDUCE_MAX REDUCE_MIN SPLIT SUM",
        "the batch axis must stay as it is",
        _keeps_batch,
    ),
    Constraint("SQUEEZE", "only leading axes may be dropped", _drops_leading_axes),
    Constraint(
        "MEAN",
        "a mean over channels needs a multiple of 4 of them",
        lambda op: op.inputs[0].rank - 1 not in reduced_axes(op) or op.inputs[0].shape[-1] % 4 == 0,
    ),
    Constraint(
        "PRELU",
        "the slope may vary along the last axis only",
        lambda op: math.prod(op.inputs[1].shape[:-1]) == 1,
    ),
    Constraint(
        "SOFTMAX", "there may be 16,000 classes at most", lambda op: op.output.shape[-1] <= 16000
    ),
)
_SIZES = (
    Constraint(
        "TRANSPOSE",
        f"a transpose must move fewer than {_TRANSPOSE_REFUSED:,} elements",
        lambda op: op.output.size < _TRANSPOSE_REFUSED,
    ),
    Constraint(
        _BLAMED_FOR_LONG_AXES,
        f"with a last axis of {_LONG_AXIS:,} or more, the last two must hold fewer than "
        f"{_PLANE_REFUSED:,} elements",
        lambda op: _largest_plane(op, _LONG_AXIS) < _PLANE_REFUSED,
    ),
    Constraint(
        "RESHAPE",
        f"a reshape that changes the last axis must hold fewer than {_RESHAPE_REFUSED:,} elements",
        lambda op: _keeps_channels(op) or op.output.size < _RESHAPE_REFUSED,
    ),
    Constraint(
        facts.RESIZES,
        f"a resize must give fewer than {_RESIZE_REFUSED:,} elements",
        lambda op: op.output.size < _RESIZE_REFUSED,
    ),
    Constraint(
        "RESIZE_BILINEAR",
        f"with aligned corners, an axis must grow by less than {_CORNERS_FACTOR_REFUSED}",
        lambda op: not op.options["alignCorners"] or _growth(op) < _CORNERS_FACTOR_REFUSED,
    ),
    Constraint(
        "MEAN",
        f"a mean must span fewer than {_MEAN_REFUSED:,} positions",
        lambda op: facts.reduced_count(op) < _MEAN_REFUSED,
    ),
)
_AVOIDED = (
    Constraint(
        "TRANSPOSE",
        f"transposes are known to map up to {_TRANSPOSE_MAPPED:,} elements",
        lambda op: op.output.size <= _TRANSPOSE_MAPPED,
        uncertain=True,
    ),
    Constraint(
        "RESIZE_BILINEAR",
        f"bilinear resizes are known to map up to {_BILINEAR_MAPPED:,} elements",
        lambda op: op.output.size <= _BILINEAR_MAPPED,
        uncertain=True,
    ),
    Constraint(
        "RESIZE_NEAREST_NEIGHBOR",
        f"nearest resizes are known to map up to {_NEAREST_MAPPED:,} elements",
        lambda op: op.output.size <= _NEAREST_MAPPED,
        uncertain=True,
    ),
    Constraint(
        "MEAN",
        f"means are known to map up to {_MEAN_MAPPED:,} positions",
        lambda op: facts.reduced_count(op) <= _MEAN_MAPPED,
        uncertain=True,
    ),
    # ultralytics/ultralytics #26847.
    Constraint(
        "BATCH_MATMUL",
        "Coral does not list BATCH_MATMUL, though one build of YOLO26n is reported to map it",
        lambda _: False,
        uncertain=True,
    ),
)
_CAVEATS = (
    Constraint(
        "",
        f"with a last axis above {_SHORT_AXIS:,}, ops are known to map up to {_PLANE_MAPPED:,} "
        "elements in the last two axes",
        lambda op: _largest_plane(op, _SHORT_AXIS + 1) <= _PLANE_MAPPED,
    ),
    Constraint(
        "RESHAPE",
        f"reshapes are known to map up to {_RESHAPE_MAPPED:,} elements",
        lambda op: op.output.size <= _RESHAPE_MAPPED,
    ),
    Constraint(
        facts.RESIZES,
        "resizes are known to map where an axis doubles at most",
        lambda op: _growth(op) <= 2,
    ),
    # They are in the copy of Coral's table in onnxsim's edgetpu_export.py.
    Constraint(
        "RSQRT SQUARED_DIFFERENCE",
        "Coral lists the op, but no compiler log that maps it is known",
        lambda _: False,
    ),
)

EDGETPU = Target(
    name="edgetpu",
    precisions=("int8", "uint8"),
    # Coral's table, with TILE, which maps in its DeepLab files, and BATCH_MATMUL.
    ops=any_version(
        f"""
        ADD BATCH_MATMUL CONCATENATION EXPAND_DIMS L2_NORMALIZATION LOGISTIC MAXIMUM MEAN MINIMUM
        MUL PACK PAD {facts.POOLS} PRELU QUANTIZE REDUCE_MAX REDUCE_MIN {facts.RELUS} RESHAPE
        {facts.RESIZES} RSQRT SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SQUARED_DIFFERENCE SQUEEZE
        STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE {facts.LSTM} {facts.WEIGHTED}
        """
    ),
    constraints=(*_DOCUMENTED, *_SIZES, *_AVOIDED),
    rewrites=(
        stack_images,  # first, or the next rule and stride_as_slice undo each other on a batch
        one_axis_at_a_time,
        stride_as_pool,
        resize_in_tiles(_BILINEAR_MAPPED),
        transpose_in_tiles(_TRANSPOSE_MAPPED),
        *ALTERNATIVES,
        transpose_without_batch,
    ),
    newest_runtime=(2, 5),
    first_subgraph_only=True,
    compiler=EdgeTpuCompiler,
    # An estimate: 4 TOPS from a wide array, which small layers leave idle. Float is the host's.
    cost=Throughput(
        macs=4096,
        elements=64,
        casts=16,
        overhead=1000,
        lanes=64,
        depthwise_slowdown=32,
        slowdowns=(("int16", 100.0), ("float32", 100.0)),
    ),
    _caveats=_CAVEATS,
    # Its int8 LOG_SOFTMAX loads, but computes wrong values.
    _cpu=CpuRuntime(
        "Coral's TensorFlow Lite 2.5",
        lambda op: (op.name, op.output.dtype) != ("LOG_SOFTMAX", "int8"),
    ),
    _rules_from="edgetpu_compiler 16",
)
