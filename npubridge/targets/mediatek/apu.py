"""MediaTek's APU, in its current software and in the older one.

The current stack is LiteRT's MediaTek plugin (kSupportedOps in its compiler_plugin.cc) over Neuron.
The legacy stack is what LiteRT's NNAPI delegate, the Neuron delegate of 2022 and MDLA 2.0 all
accept. The limits on windows are from MediaTek's guidelines for MDLA 2.0.
"""

import math
from dataclasses import replace

from npubridge.lowering.alternatives import ALTERNATIVES
from npubridge.targets import facts
from npubridge.targets.cost import Throughput
from npubridge.targets.facts import dilations, is_quantized, kernel, strides
from npubridge.targets.finishing.forms import without_spread_activations
from npubridge.targets.mediatek.compiler import MediaTekPlugin
from npubridge.targets.target import Constraint, Target, any_version
from npubridge.tflite.model import Operator

_PLUGIN_OPS = f"""
    ABS ADD BATCH_MATMUL CAST CONCATENATION DEQUANTIZE DIV GELU GREATER HARD_SWISH L2_NORMALIZATION
    LEAKY_RELU LOGISTIC MAXIMUM MEAN MINIMUM MUL PAD PADV2 {facts.POOLS} PRELU QUANTIZE REDUCE_MAX
    RELU RESHAPE {facts.RESIZES} RSQRT SLICE SOFTMAX SPLIT SQRT SQUARED_DIFFERENCE STRIDED_SLICE SUB
    SUM TANH TILE TRANSPOSE UNPACK {facts.WEIGHTED}
"""
_NNAPI_FLOAT_ONLY = "ABS DIV EXP LOG SQRT SUM"
_NNAPI_BY_VERSION = {
    1: f"{_NNAPI_FLOAT_ONLY} HARD_SWISH LEAKY_RELU PRELU RELU_N1_TO_1 RESHAPE",
    2: f"""
        ADD ARG_MAX CONCATENATION DEPTH_TO_SPACE GATHER LOGISTIC MAXIMUM MEAN MINIMUM MUL PAD PADV2
        {facts.POOLS} QUANTIZE REDUCE_MAX RELU RELU6 SLICE SOFTMAX SPACE_TO_DEPTH SPLIT
        SQUARED_DIFFERENCE STRIDED_SLICE SUB TANH TRANSPOSE
    """,
    3: f"{facts.CONVS} DEQUANTIZE {facts.RESIZES} TRANSPOSE_CONV",
    5: "FULLY_CONNECTED",
}
# An estimate for the Genio 700: 4 TOPS in 8 bits. It runs float32 as float16.
_COST = Throughput(macs=2048, elements=48, casts=24, overhead=1000)


def _is_global(op: Operator) -> bool:
    return kernel(op) == op.inputs[0].shape[1:3] and op.output.shape[1:3] == (1, 1)


def _padding(op: Operator) -> int:
    """The most that SAME adds on one side."""
    reach = max((k - 1) * d for k, d in zip(kernel(op), dilations(op), strict=True))
    return 0 if facts.is_valid_padding(op) else -(-reach // 2)


def _has_plugin_types(op: Operator) -> bool:
    plain = ("int32", "bool") if op.name in ("CAST", "GREATER") else ()
    return all("float" in t.dtype or t.quant or t.dtype in plain for t in facts.activations(op))


def _is_filter_supported(op: Operator) -> bool:
    filters, depth = op.inputs[1].shape[0], op.inputs[1].shape[-1]
    is_aligned = op.name == "CONV_2D" and filters % 16 == 0 and depth % 32 == 0
    return is_aligned or bool(facts.CONSTANT_WEIGHTS.holds(op))


def _float_only(ops: str) -> Constraint:
    return Constraint(ops, "it is supported only in float", lambda op: not is_quantized(op))


_COMMON = (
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
    Constraint(
        facts.WEIGHTED,
        "weights must be constant, unless a CONV_2D has 16n filters on 32n channels",
        _is_filter_supported,
    ),
    facts.UNGROUPED,
    Constraint(
        f"{facts.CONVS} FULLY_CONNECTED",
        "in uint8, the input scale times the weight scale must be below the output scale",
        lambda op: op.output.dtype != "uint8" or facts.product_ratio(op) < 1,
    ),
    Constraint(
        "CONCATENATION", "no activation may be fused", lambda op: not facts.has_activation(op)
    ),
)
_MDLA_2_WINDOWS = (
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
        "in 16 bits or float, there may be 4,095 input channels",
        lambda op: op.output.dtype in ("int8", "uint8") or op.inputs[0].shape[-1] <= 4095,
    ),
    Constraint(
        facts.CONVS,
        "dilations must be 2, 4 or 8, and then strides 1",
        lambda op: (
            dilations(op) == (1, 1)
            or (set(dilations(op)) <= {1, 2, 4, 8} and strides(op) == (1, 1))
        ),
    ),
    Constraint(
        "",
        "at rank 4, the batch must be 255 or less",
        lambda op: (
            op.name == "RESHAPE"
            or all(t.rank < 4 or t.shape[0] <= 255 for t in facts.activations(op))
        ),
    ),
    Constraint(facts.CONVS, "padding must be at most 15", lambda op: _padding(op) <= 15),
    Constraint(
        "DEPTHWISE_CONV_2D",
        "the kernel must be at most 8, and the stride at most 4 and the kernel",
        lambda op: max(kernel(op)) <= 8 and max(strides(op)) <= 4 and facts.stride_fits_window(op),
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
        lambda op: facts.reduced_count(op) <= 2**18,
    ),
)

APU = Target(
    name="apu",
    precisions=("int8", "uint8", "int16", "float16", "float32"),
    ops=any_version(_PLUGIN_OPS),
    constraints=(
        Constraint("", "only float and quantized tensors are supported", _has_plugin_types),
        _float_only("DIV SQRT"),
        *_COMMON,
        Constraint("RELU", "the scale must not change", facts.keeps_scale),
        facts.INT32_BIAS,
        Constraint(
            "RESIZE_BILINEAR",
            "the plugin gives Neuron the height for the width, so the result should be square",
            lambda op: op.output.shape[1] == op.output.shape[2],
            uncertain=True,
        ),
        # MediaTek does not publish these limits in full for the MDLAs after 2.0.
        *(
            replace(each, reason=f"on older APUs, {each.reason}", uncertain=True)
            for each in (facts.PER_TENSOR_DENSE, *_MDLA_2_WINDOWS)
        ),
    ),
    rewrites=ALTERNATIVES,
    crossing_cost=8.0,
    max_product_ratio=1.0,
    compiler=MediaTekPlugin,
    finishing=(without_spread_activations,),
    cost=_COST,
    _mended=(facts.PLAIN_TRANSPOSE_CONV,),
)
APU_LEGACY = Target(
    name="apu-legacy",
    precisions=("int8", "uint8", "float16", "float32"),
    ops={name: version for version, names in _NNAPI_BY_VERSION.items() for name in names.split()},
    constraints=(
        Constraint(
            "",
            "only float and quantized 8-bit tensors are supported",
            lambda op: all(
                "float" in t.dtype or (t.quant and t.dtype != "int16")
                for t in (op.operands if op.name == "ARG_MAX" else facts.activations(op))
            ),
        ),
        _float_only(_NNAPI_FLOAT_ONLY),
        *_COMMON,
        Constraint(facts.RELUS, "the scale must not change", facts.keeps_scale),
        Constraint("ARG_MAX", "indices must be int32", lambda op: op.output.dtype == "int32"),
        Constraint("GATHER", "Neuron gathers only quantized values", is_quantized),
        Constraint(
            "DEQUANTIZE",
            "NNAPI widens float16 weights, but Neuron does not",
            lambda op: op.inputs[0].dtype != "float16",
            'Use precision="float32", which the APU runs in float16 if you allow it.',
            uncertain=True,
        ),
        facts.PER_TENSOR_DENSE,
        *_MDLA_2_WINDOWS,
    ),
    rewrites=ALTERNATIVES,
    max_subgraphs=3,
    crossing_cost=8.0,
    max_product_ratio=1.0,
    cost=_COST,
    _mean_keeps_scale=True,
    _ranks_by_op_count=True,
    _bases=("apu",),
)
