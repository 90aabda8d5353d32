"""What libvx_delegate.so takes, from op_map.cc and op_status.md of its public source."""

from npubridge.lowering.alternatives import ALTERNATIVES
from npubridge.targets import facts
from npubridge.targets.cost import Throughput
from npubridge.targets.finishing.forms import without_spread_activations
from npubridge.targets.target import Constraint, Target, any_version
from npubridge.tflite.model import Operator

_OPS = f"""
    ABS ADD ADD_N ARG_MAX ARG_MIN BATCH_MATMUL BATCH_TO_SPACE_ND CONCATENATION COS DEPTH_TO_SPACE
    DEQUANTIZE DIV ELU EQUAL EXP EXPAND_DIMS FLOOR FLOOR_DIV GATHER GATHER_ND GELU GREATER
    GREATER_EQUAL HARD_SWISH L2_NORMALIZATION LEAKY_RELU LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT
    LOGICAL_OR LOGISTIC MAXIMUM MEAN MINIMUM MUL NEG NOT_EQUAL PACK PAD POW PRELU QUANTIZE
    REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RESHAPE RSQRT SELECT SELECT_V2 SIN SLICE SOFTMAX
    SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUEEZE STRIDED_SLICE SUB SUM TANH
    TRANSPOSE UNPACK {facts.POOLS} {facts.RELUS} {facts.RESIZES} {facts.WEIGHTED}
"""
# An estimate for the i.MX 8M Plus: 2.3 TOPS in 8 bits at 1 GHz. Float falls to its vector unit.
_COST = Throughput(
    macs=1152,
    elements=16,
    casts=8,
    overhead=2000,
    slowdowns=(("int16", 100.0), ("float16", 30.0), ("float32", 30.0)),
)


def _is_depthwise_sound(op: Operator) -> bool:
    return op.inputs[1].channel_scales is None or len(set(facts.strides(op))) == 1


VERISILICON = Target(
    name="verisilicon",
    precisions=("int8", "uint8", "float16", "float32"),
    ops=any_version(_OPS),
    constraints=(
        Constraint(
            "",
            "int16 and int64 are not supported",
            lambda op: all(t.dtype not in ("int16", "int64") for t in (*op.inputs, *op.outputs)),
        ),
        Constraint(
            "", "the rank must be 6 or less", lambda op: all(t.rank <= 6 for t in op.inputs)
        ),
        Constraint(
            "",
            "no axis but the first may exceed 65,535",
            lambda op: all(max(t.shape[1:], default=1) < 2**16 for t in op.inputs),
        ),
        facts.STATIC_SCALES,
        Constraint(
            "DEPTHWISE_CONV_2D",
            "with a scale for each channel, both strides must be equal, or the delegate takes the "
            "op and computes wrong values",
            _is_depthwise_sound,
            "Convert the model for verisilicon, which writes the op in another form.",
        ),
        Constraint(
            "CONV_2D",
            "a grouped convolution needs a batch of 1",
            lambda op: op.output.shape[0] == 1 or facts.UNGROUPED.holds(op),
        ),
        Constraint(
            "SLICE",
            "from rank 4 on, the first axis must stay whole",
            lambda op: op.output.rank < 4 or op.output.shape[0] == op.inputs[0].shape[0],
        ),
        Constraint(
            "STRIDED_SLICE",
            "strides must be constant and positive, with no ellipsis or new axis",
            lambda op: (
                min(facts.ints(op, 3) or (0,)) > 0
                and not (op.options.get("ellipsisMask") or op.options.get("newAxisMask"))
            ),
        ),
        Constraint(
            "ARG_MAX ARG_MIN RESHAPE", "the result must have an axis", lambda op: op.output.rank
        ),
        facts.not_in("int8", "ARG_MAX ARG_MIN"),
        facts.not_in("int8 uint8 bool", "SELECT SELECT_V2"),
        facts.not_in("int32", "BATCH_MATMUL DEPTH_TO_SPACE PACK POW SPACE_TO_DEPTH"),
        # The boards' runtimes are often too old for these, and compute wrong values on the CPU.
        Constraint(
            "FULLY_CONNECTED",
            "older runtimes need weights with one scale",
            facts.PER_TENSOR_DENSE.holds,
            facts.PER_TENSOR_DENSE.remedy,
            uncertain=True,
        ),
    ),
    rewrites=ALTERNATIVES,
    finishing=(without_spread_activations,),
    crossing_cost=8.0,
    cost=_COST,
    _caveats=(
        Constraint("GELU", "delegates from before May 2023 lack it", lambda _: False),
        Constraint(
            "BATCH_MATMUL",
            "older delegates do not take it in int8",
            lambda op: op.output.dtype != "int8",
        ),
    ),
    _mended=(facts.PLAIN_TRANSPOSE_CONV,),
    _rules_from="the VX delegate's source",
)
