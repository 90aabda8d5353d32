"""XNNPACK, LiteRT's default CPU delegate. What it refuses runs on the builtin kernels."""

from npubridge.lowering import activations, arrangements, tunings, windows
from npubridge.targets import facts
from npubridge.targets.cost import Throughput
from npubridge.targets.facts import is_quantized, scale
from npubridge.targets.target import Constraint, Target, WeightFormats, any_version
from npubridge.tflite.model import Operator

_FLOAT_ONLY = f"""
    ABS AVERAGE_POOL_2D CEIL COS DIV EXP FLOOR GELU HARD_SWISH LOG MAXIMUM MINIMUM NEG PRELU
    {facts.RELUS} ROUND RSQRT SIN SOFTMAX SQRT SQUARE SQUARED_DIFFERENCE
"""
_ALL_TYPES = f"""
    ADD BATCH_MATMUL CONCATENATION {facts.WEIGHTED} DEPTH_TO_SPACE DEQUANTIZE ELU LEAKY_RELU
    LOGISTIC MAX_POOL_2D MEAN MUL PAD QUANTIZE REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR SLICE
    SPACE_TO_DEPTH SPLIT STRIDED_SLICE SUB SUM TANH TRANSPOSE
"""
_BUILTIN = "It runs on LiteRT's builtin kernel, which costs time only if the tensor is large."
# One x86 core with dot-product instructions. XNNPACK leaves int16 to the reference kernels.
_COST = Throughput(
    macs=64,
    elements=12,
    casts=5,
    overhead=256,
    lanes=8,
    depthwise_slowdown=8,
    merges_gates=True,
    slowdowns=(("int16", 50.0), ("float16", 3.0), ("float32", 3.0)),
)


def _ratios(op: Operator) -> list[float]:
    return [scale(tensor) / scale(op.output) for tensor in op.inputs]


def _requantizes(op: Operator) -> bool:
    same_type = op.inputs[0].dtype == op.output.dtype
    return op.inputs[0].dtype == "float32" or (same_type and 2**-8 <= _ratios(op)[0] <= 2**7)


def _leaks(op: Operator) -> bool:
    ratios = _ratios(op)[0], abs(_ratios(op)[0] * op.options["alpha"])
    return not is_quantized(op) or all(2**-8 <= ratio <= 2**7 for ratio in ratios)


XNNPACK = Target(
    name="xnnpack",
    precisions=("int8", "uint8", "int16", "float16", "float32"),
    ops=any_version(_FLOAT_ONLY + _ALL_TYPES),
    constraints=(
        Constraint(
            "",
            "only float and quantized 8-bit tensors are taken",
            lambda op: all(
                "float" in t.dtype or (t.quant and t.dtype != "int16")
                for t in facts.activations(op)
            ),
            _BUILTIN,
        ),
        Constraint(
            _FLOAT_ONLY, "it is taken only in float", lambda op: not is_quantized(op), _BUILTIN
        ),
        Constraint(
            "DEQUANTIZE",
            "float16 is widened only in constants",
            lambda op: op.inputs[0].dtype != "float16" or op.inputs[0].is_constant,
            _BUILTIN,
        ),
        Constraint("RESHAPE", "the result must have an axis", lambda op: op.output.rank, _BUILTIN),
        facts.CONSTANT_WEIGHTS,
        facts.UNIT_STRIDES,
        Constraint(
            "ADD SUB",
            "each input's scale must be between 2^-10 and 2^8 times the output's",
            lambda op: all(2**-10 <= ratio < 2**8 for ratio in _ratios(op)),
            _BUILTIN,
        ),
        Constraint(
            "MUL",
            "the product of the input scales must be between 2^-16 and 2^8 times the output's",
            lambda op: 2**-16 <= facts.product_ratio(op) < 2**8,
            _BUILTIN,
        ),
        Constraint(
            "QUANTIZE",
            "a requantize must keep the type, and change the scale by less than 2^7",
            _requantizes,
            _BUILTIN,
        ),
        Constraint("LEAKY_RELU", "both slopes, in steps, must be 2^-8 to 2^7", _leaks, _BUILTIN),
        Constraint(
            "BATCH_MATMUL",
            "the right operand must have zero point 0",
            lambda op: not (op.inputs[1].quant and op.inputs[1].quant.zero),
            _BUILTIN,
        ),
        Constraint("CONCATENATION", "2 to 5 inputs are taken", lambda op: 2 <= len(op.inputs) <= 5),
        Constraint("CONCATENATION RESHAPE", "the scale must not change", facts.keeps_scale),
        Constraint("SPLIT", "2 to 4 outputs are taken", lambda op: 2 <= len(op.outputs) <= 4),
        Constraint(facts.POOLS, "the stride must not exceed the window", facts.stride_fits_window),
    ),
    rewrites=(
        activations.hard_swish_as_product,
        arrangements.concat_as_tree,
        arrangements.pad_with_edges,
        arrangements.take_as_dense,
        arrangements.stride_as_reshape,
        windows.average_as_depthwise,
    ),
    symmetric_matmul=True,
    is_cpu=True,
    cost=_COST,
    weight_formats=WeightFormats(("int8",), packed=True, dynamic=True),
    _tunings=(tunings.pixels_as_channels, tunings.spread_as_pointwise),
)
