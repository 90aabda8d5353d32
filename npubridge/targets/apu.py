"""MediaTek's APU: what NNAPI, the Neuron delegate and MDLA 2.0 all take. Never run on one."""

import math

from npubridge.lowering.alternatives import ALTERNATIVES
from npubridge.targets import facts
from npubridge.targets.facts import dilations, is_quantized, kernel, strides
from npubridge.targets.target import Constraint, Target
from npubridge.tflite.model import Operator

_FLOAT_ONLY = "ABS DIV EXP LOG LOG_SOFTMAX SQRT SUM"
_BY_VERSION = {
    1: f"{_FLOAT_ONLY} HARD_SWISH LEAKY_RELU PRELU RELU_N1_TO_1 RESHAPE",
    2: f"""
        ADD ARG_MAX CONCATENATION DEPTH_TO_SPACE GATHER LOGISTIC MAXIMUM MEAN MINIMUM MUL PAD PADV2
        {facts.POOLS} QUANTIZE REDUCE_MAX RELU RELU6 SLICE SOFTMAX SPACE_TO_DEPTH SPLIT
        SQUARED_DIFFERENCE STRIDED_SLICE SUB TANH TRANSPOSE
    """,
    3: f"{facts.CONVS} DEQUANTIZE {facts.RESIZES} TRANSPOSE_CONV",
    5: "FULLY_CONNECTED",
}


def _is_global(op: Operator) -> bool:
    return kernel(op) == op.inputs[0].shape[1:3] and op.output.shape[1:3] == (1, 1)


def _padding(op: Operator) -> int:
    """The most that SAME adds on one side."""
    reach = max((k - 1) * d for k, d in zip(kernel(op), dilations(op), strict=True))
    return 0 if facts.is_valid_padding(op) else -(-reach // 2)


APU = Target(
    name="apu",
    precisions=("int8", "uint8", "float16", "float32"),
    ops={name: version for version, names in _BY_VERSION.items() for name in names.split()},
    constraints=(
        Constraint(
            "",
            "only float and quantized 8-bit tensors are taken",
            lambda op: all(
                "float" in t.dtype or (t.quant and t.dtype != "int16")
                for t in (op.operands if op.name == "ARG_MAX" else facts.activations(op))
            ),
        ),
        Constraint(
            "",
            "the rank must be 4 or less",
            lambda op: all(t.rank <= 4 for t in facts.activations(op)),
        ),
        Constraint(
            "",
            "no axis may exceed 65,535",
            lambda op: all(max(t.shape, default=1) < 2**16 for t in facts.activations(op)),
        ),
        Constraint(_FLOAT_ONLY, "it is taken only in float", lambda op: not is_quantized(op)),
        facts.CONSTANT_WEIGHTS,
        facts.UNGROUPED,
        facts.PER_TENSOR_DENSE,
        Constraint(
            f"{facts.CONVS} FULLY_CONNECTED",
            "in uint8, the input scale times the weight scale must be below the output scale",
            lambda op: op.output.dtype != "uint8" or facts.product_ratio(op) < 1,
        ),
        Constraint(facts.RELUS, "the scale must not change", facts.keeps_scale),
        Constraint(
            "CONCATENATION", "no activation may be fused", lambda op: not facts.has_activation(op)
        ),
        Constraint("ARG_MAX", "indices must be int32", lambda op: op.output.dtype == "int32"),
        Constraint(
            "CONV_2D",
            "the kernel must be at most 16, on at most 8,194 channels",
            lambda op: max(kernel(op)) <= 16 and op.inputs[0].shape[-1] <= 8194,
        ),
        Constraint(
            "CONV_2D",
            "strides must be 1, 2, 3, 4 or 8",
            lambda op: set(strides(op)) <= {1, 2, 3, 4, 8},
        ),
        Constraint(
            "CONV_2D",
            "dilations must be 2, 4 or 8, and then strides 1",
            lambda op: (
                dilations(op) == (1, 1)
                or (set(dilations(op)) <= {1, 2, 4, 8} and strides(op) == (1, 1))
            ),
        ),
        Constraint(facts.CONVS, "padding must be at most 15", lambda op: _padding(op) <= 15),
        Constraint(
            "DEPTHWISE_CONV_2D",
            "the kernel must be at most 8, and the stride at most 4 and the kernel",
            lambda op: (
                max(kernel(op)) <= 8 and max(strides(op)) <= 4 and facts.stride_fits_window(op)
            ),
        ),
        Constraint(
            "AVERAGE_POOL_2D",
            "the window must be at most 8 and no less than the stride, or all of 256 positions",
            lambda op: (
                math.prod(kernel(op)) <= 256
                if _is_global(op)
                else max(kernel(op)) <= 8 and facts.stride_fits_window(op)
            ),
        ),
        Constraint(
            "MEAN",
            "a mean may span at most 2^18 positions",
            lambda op: op.inputs[0].size // op.output.size <= 2**18,
        ),
    ),
    rewrites=ALTERNATIVES,
    max_subgraphs=3,
    crossing_cost=8.0,
    max_product_ratio=1.0,
)
