"""The Hexagon NPU, as LiteRT 2.2's Qualcomm plugin maps it with QNN 2.51.

The ops are those of the plugin's Qualcomm_QNN_Compiler.md. The types are what the compiler took,
one op at a time. It converts float32 to float16, in which it computes.
"""

from npubridge.lowering.activations import abs_as_maximum
from npubridge.lowering.alternatives import ALTERNATIVES
from npubridge.targets import facts
from npubridge.targets.cost import Throughput
from npubridge.targets.qualcomm.compiler import QualcommPlugin
from npubridge.targets.qualcomm.forms import for_hexagon
from npubridge.targets.target import Constraint, Target, any_version
from npubridge.tflite.model import Operator

_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
_LOGIC = "LOGICAL_AND LOGICAL_NOT LOGICAL_OR"
_RESHAPES = "EXPAND_DIMS RESHAPE SQUEEZE"
_SLICES = "SLICE STRIDED_SLICE"
_PADS = "MIRROR_PAD PAD PADV2"
_ON_INT32 = f"""
    ADD ARG_MAX CONCATENATION CUMSUM DIV FLOOR_MOD GATHER MAXIMUM MINIMUM MUL REDUCE_MAX REDUCE_MIN
    SELECT SELECT_V2 SUB SUM TOPK_V2 TRANSPOSE {_COMPARISONS} {_RESHAPES} {_SLICES}
"""
_OPS = f"""
    {_ON_INT32} ABS ARG_MIN BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_TO CAST CEIL COS DEPTH_TO_SPACE
    DEQUANTIZE ELU EMBEDDING_LOOKUP EXP FLOOR FLOOR_DIV GATHER_ND GELU HARD_SWISH L2_NORMALIZATION
    LEAKY_RELU LOG LOG_SOFTMAX LOGISTIC MEAN NEG PACK POW PRELU QUANTIZE RELU_0_TO_1 ROUND RSQRT
    SIGN SIN SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE
    TANH TILE UNPACK {_LOGIC} {_PADS} {facts.POOLS} {facts.RELUS} {facts.RESIZES} {facts.WEIGHTED}
"""
_PLAIN_OPS = {
    "int32": _ON_INT32,
    "int64": _ON_INT32,  # Finishing narrows it.
    "bool": f"CONCATENATION TRANSPOSE {_LOGIC} {_RESHAPES}",
    "uint8": f"{_RESHAPES} {_SLICES}",
}
_CASTS = {
    "float32": "float16 int32 bool uint8",
    "float16": "float32 int32",
    "int32": "float32 float16 int32 int64 bool uint8",
    "int64": "int32",
    "bool": "float32 float16 int32 uint8",
    "uint8": "float32 float16 int32 bool",
    "int16": "int32",
}
_RELU = 1  # as a fused activation
# An estimate for a recent chip: its matrix unit is fast, so moving data and small ops dominate.
_COST = Throughput(
    macs=8192,
    elements=128,
    casts=64,
    overhead=2000,
    depthwise_slowdown=32,
    slowdowns=(("int16", 2.0), ("float16", 4.0), ("float32", 4.0)),
)


def _has_data_type(op: Operator) -> bool:
    x = facts.data_operand(op)
    if x.quant or "float" in x.dtype:
        return op.name != "FLOOR_MOD"
    return op.name == "CAST" or op.name in _PLAIN_OPS.get(x.dtype, "").split()


HEXAGON = Target(
    name="hexagon",
    precisions=("int8", "uint8", "int16", "float16"),
    ops=any_version(_OPS),
    constraints=(
        Constraint("", "it is not supported on plain values of this type", _has_data_type),
        Constraint(
            "",
            "the rank must be 5 or less",
            lambda op: all(t.rank <= 5 for t in facts.activations(op)),
        ),
        facts.CONSTANT_WEIGHTS,
        facts.STATIC_SCALES,
        facts.INT32_BIAS,
        Constraint(
            "DEPTHWISE_CONV_2D",
            "it may have strides or dilations, but not both",
            lambda op: (1, 1) in (facts.strides(op), facts.dilations(op)),
        ),
        facts.not_in("int8 int16", "CUMSUM EXP LOG_SOFTMAX"),
        facts.not_in(
            "int16",
            """
            ABS ARG_MAX ARG_MIN AVERAGE_POOL_2D PADV2 RESIZE_NEAREST_NEIGHBOR TOPK_V2 TRANSPOSE_CONV
            """,
        ),
        # The compiler takes these, and some then come out wrong or fail the whole file.
        Constraint(
            "DEPTHWISE_CONV_2D",
            "the emulator computes wrong values with a depth multiplier, or with strides on 4 "
            "channels or fewer",
            lambda op: (
                op.output.shape[3] == op.inputs[0].shape[3]
                and (op.output.shape[3] > 4 or facts.strides(op) == (1, 1))
            ),
            uncertain=True,
        ),
        Constraint(
            "LEAKY_RELU",
            "the emulator computes wrong integers with a negative slope",
            lambda op: op.options["alpha"] >= 0 or not facts.is_quantized(op),
            uncertain=True,
        ),
        Constraint(
            "MAX_POOL_2D",
            "in float, a stride beyond the window can fail the compilation",
            lambda op: facts.is_quantized(op) or facts.stride_fits_window(op),
            uncertain=True,
        ),
    ),
    rewrites=(abs_as_maximum, *ALTERNATIVES),
    compiler=QualcommPlugin,
    finishing=(for_hexagon,),
    cost=_COST,
    _mended=(
        Constraint(
            "",
            "int64 is supported only in a CAST from or to int32",
            lambda op: op.name == "CAST" or all(t.dtype != "int64" for t in facts.activations(op)),
        ),
        Constraint(
            "CAST",
            "it is not supported between these types",
            lambda op: op.output.dtype in _CASTS.get(op.inputs[0].dtype, "").split(),
        ),
        facts.not_in(
            "int16", "DEPTHWISE_CONV_2D MINIMUM REDUCE_MIN RELU6 RELU_N1_TO_1 RELU_0_TO_1"
        ),
        Constraint(
            "MAXIMUM MINIMUM",
            "in 8 bits, a constant of several values can fail the compilation",
            lambda op: (
                op.output.dtype not in ("int8", "uint8")
                or all(t.size == 1 for t in op.inputs if t.is_constant)
            ),
        ),
        Constraint(
            "",
            "in int16, only a plain ReLU may be fused",
            lambda op: (
                op.output.dtype != "int16" or op.options.get("fusedActivationFunction", 0) <= _RELU
            ),
        ),
    ),
    _accelerator="sm8650",
    _rules_from="LiteRT 2.2 and QNN 2.51",
)
