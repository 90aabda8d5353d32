"""Google's Edge TPU, by Coral's documents and reports on compiler 16. Never run on one."""

import math

from npubridge.lowering.alternatives import ALTERNATIVES
from npubridge.targets import facts
from npubridge.targets.facts import reduced_axes
from npubridge.targets.target import Constraint, Target, any_version
from npubridge.tflite.model import Operator

# No limits are published. A mean over 64x128 positions is known to map, and one over 256x128 not;
# a bilinear resize to 8 million elements is known not to.
_MEAN_POSITIONS = 64 * 128
_RESIZED_ELEMENTS = 2**20


def _joins_no_constant(op: Operator) -> bool:
    constants = [tensor for tensor in op.inputs if tensor.is_constant]
    zeros = all(t.quant and (t.value == t.quant.zero).all() for t in constants)
    return not constants or (len(op.inputs) == 2 and zeros)


def _keeps_batch(op: Operator) -> bool:
    return op.inputs[0].shape[:1] == op.output.shape[:1]


def _drops_leading_axes(op: Operator) -> bool:
    return op.inputs[0].shape[op.inputs[0].rank - op.output.rank :] == op.output.shape


EDGETPU = Target(
    name="edgetpu",
    precisions=("int8", "uint8"),
    ops=any_version(
        f"""
        ADD CONCATENATION EXPAND_DIMS L2_NORMALIZATION LOGISTIC MAXIMUM MEAN MINIMUM MUL PACK PAD
        {facts.POOLS} PRELU QUANTIZE REDUCE_MAX REDUCE_MIN {facts.RELUS} RESHAPE {facts.RESIZES}
        SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SQUEEZE STRIDED_SLICE SUB TRANSPOSE {facts.WEIGHTED}
        BATCH_MATMUL RSQRT SQUARED_DIFFERENCE SUM TANH TILE
        """
    ),
    constraints=(
        facts.only_types("int8", "uint8"),
        Constraint(
            "",
            "only the three innermost axes may exceed 1",
            lambda op: all(math.prod(t.shape[:-3]) == 1 for t in facts.activations(op)),
            "Use a batch of 1.",
        ),
        facts.CONSTANT_WEIGHTS,
        facts.UNGROUPED,
        facts.PER_TENSOR_DENSE,
        facts.UNIT_STRIDES,
        Constraint(
            facts.CONVS,
            "both dilations must be equal",
            lambda op: len(set(facts.dilations(op))) == 1,
        ),
        Constraint(
            f"{facts.POOLS} CONCATENATION",
            "no activation may be fused",
            lambda op: not facts.has_activation(op),
        ),
        Constraint(
            "CONCATENATION",
            "a constant must be all zero, and one of two inputs",
            _joins_no_constant,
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
            lambda op: (
                op.inputs[0].rank - 1 not in reduced_axes(op) or op.inputs[0].shape[-1] % 4 == 0
            ),
        ),
        Constraint(
            "MEAN",
            f"a mean over more than {_MEAN_POSITIONS:,} positions may not map",
            lambda op: op.inputs[0].size // op.output.size <= _MEAN_POSITIONS,
        ),
        Constraint(
            "RESIZE_BILINEAR",
            f"a resize to more than {_RESIZED_ELEMENTS:,} elements may not map",
            lambda op: op.output.size <= _RESIZED_ELEMENTS,
        ),
        Constraint(
            "PRELU",
            "the slope may vary along the last axis only",
            lambda op: math.prod(op.inputs[1].shape[:-1]) == 1,
        ),
        Constraint(
            "SOFTMAX", "at most 16,000 classes are taken", lambda op: op.output.shape[-1] <= 16000
        ),
        Constraint(
            "BATCH_MATMUL",
            "Coral does not list it, though one build of YOLO26n is reported to map it",
            lambda _: False,
            uncertain=True,
        ),
    ),
    _caveats=(
        Constraint(
            "RSQRT SQUARED_DIFFERENCE", "no compiler log that maps it is known", lambda _: False
        ),
    ),
    rewrites=ALTERNATIVES,
    newest_runtime=(2, 5),
    first_subgraph_only=True,
    compiler="edgetpu_compiler",
)
