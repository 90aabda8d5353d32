"""Arm's Ethos-U55, U65 and U85, as Vela 5.2 maps them. See `vela --supported-ops-report`."""

import math
from dataclasses import replace

from npubridge.lowering.alternatives import ALTERNATIVES
from npubridge.lowering.tiling import resize_by_image
from npubridge.lowering.tunings import patches_as_rows, row_peak_in_lanes, samples_as_channels
from npubridge.targets import facts
from npubridge.targets.arm.micro import TFLITE_MICRO
from npubridge.targets.arm.micro_forms import for_micro
from npubridge.targets.arm.vela import Vela
from npubridge.targets.cost import Throughput
from npubridge.targets.facts import is_valid_padding, kernel, reduced_axes, strides
from npubridge.targets.target import Constraint, Target, WeightFormats, any_version
from npubridge.tflite.model import Operator

_MAX_SUM = 8_323_072
# Fitted to Vela's estimates for an Ethos-U65 with 256 MACs. Float ops fall to the microcontroller.
_COST = Throughput(
    macs=256,
    elements=10,
    casts=1,
    overhead=256,
    softmax_passes=10,
    cached_elements=2**19,
    fuses_tables=True,
    slowdowns=(("int16", 2.0), ("float32", 100.0)),
)


def _mean_axes_fit(op: Operator) -> bool:
    shape = op.inputs[0].shape
    if len(shape) == 4 and shape[0] > 1:
        return False
    return len(shape) < 3 or len(shape) - 1 not in reduced_axes(op) or 1 in shape[-3:]


def _resize_fits(op: Operator) -> bool:
    old, new = op.inputs[0].shape[1:3], op.output.shape[1:3]
    if old in ((1, 1), new):
        return True
    less = int(op.options["alignCorners"])
    half_pixel = op.name == "RESIZE_BILINEAR" and op.options["halfPixelCenters"]
    if old[0] == new[0] == 1 and not half_pixel:
        old, new = old[1:], new[1:]
    return any(
        all((n - less) == factor * (o - less) for o, n in zip(old, new, strict=True))
        for factor in ((2,) if half_pixel else (2, 4, 8))
    )


def _transpose_fits(op: Operator) -> bool:
    shape, perm = op.inputs[0].shape, facts.ints(op, 1)
    within_image = math.prod(shape[:-3]) == 1 and perm[:-3] == tuple(range(len(perm) - 3))
    return max(shape) <= 2**16 and (within_image or math.prod(sorted(shape)[2:]) <= 2**16)


def _spreads(op: Operator) -> bool:
    is_row, is_column = (op.inputs[2].shape[axis + 1] == kernel(op)[axis] == 1 for axis in (0, 1))
    return strides(op) in ((1, 1), (2, 2), *[(1, 2)] * is_row, *[(2, 1)] * is_column)


def _sums_fit(op: Operator) -> bool:
    weight = op.inputs[1]
    if (
        weight.data is None
        or weight.quant is None
        or weight.size * 255 <= _MAX_SUM * weight.shape[0]
    ):
        return True
    rows = weight.data.reshape(weight.shape[0], -1).astype(float) - weight.quant.zero
    return bool(abs(rows).sum(axis=1).max() <= _MAX_SUM)


def _resizes_by_powers_of_two(op: Operator) -> bool:
    less = int(op.options["alignCorners"])
    old, new = op.inputs[0].shape[1:3], op.output.shape[1:3]
    return old == (1, 1) or all(
        any(n - less == (o - less) * 2**power for power in range(11))
        for o, n in zip(old, new, strict=True)
    )


def _types(plain: dict[str, str]) -> Constraint:
    """Quantized tensors, or plain ones of these types in the ops listed for each."""

    def holds(op: Operator) -> bool:
        tensors = facts.activations(op)
        # Indices are int32, or int64 from ARG_MAX.
        tensors = {"ARG_MAX": [*op.inputs[:1]], "GATHER": [op.output]}.get(op.name, tensors)
        return all(t.quant or op.name in plain.get(t.dtype, "").split() for t in tensors)

    return Constraint("", "tensors must be quantized, except in a few integer ops", holds)


def _int32_transpose_fits(op: Operator) -> bool:
    perm, extra = facts.ints(op, 1), 4 - op.output.rank
    perm = (*range(extra), *(axis + extra for axis in perm))
    swaps_rows = perm == (0, 2, 1, 3) and math.prod(op.output.shape[:-3]) == 1
    return op.output.dtype != "int32" or swaps_rows or perm in ((0, 1, 2, 3), (0, 1, 3, 2))


_U55_OPS = f"""
    ABS ADD ARG_MAX BATCH_MATMUL CONCATENATION ELU EXP EXPAND_DIMS GELU HARD_SWISH LEAKY_RELU LOG
    LOGISTIC MAXIMUM MEAN MINIMUM MIRROR_PAD MUL PACK PAD PADV2 {facts.POOLS} PRELU QUANTIZE
    REDUCE_MAX REDUCE_MIN {facts.RELUS} RESHAPE {facts.RESIZES} RSQRT SLICE SOFTMAX SPLIT SPLIT_V
    SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TRANSPOSE UNPACK {facts.WEIGHTED}
    {facts.LSTM} NEG RELU_0_TO_1 TILE
"""
_LOGIC = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR NOT_EQUAL"
_U85_OPS = f"{_U55_OPS} {_LOGIC} CAST DIV GATHER REDUCE_ALL REDUCE_ANY SELECT SELECT_V2"
_BYTE_MOVES = "MIRROR_PAD PAD PADV2 TRANSPOSE"
_U55_PLAIN = {
    "int32": "ADD MIRROR_PAD MUL RESHAPE SUB SUM TRANSPOSE",
    **dict.fromkeys(("int8", "uint8", "int16"), _BYTE_MOVES),
}
_U85_PLAIN = _U55_PLAIN | dict.fromkeys(
    ("int32", "bool"),
    f"""
    ABS ADD CAST CONCATENATION DIV GATHER MAXIMUM MINIMUM MUL REDUCE_ALL REDUCE_ANY REDUCE_MAX
    REDUCE_MIN RESHAPE SELECT SELECT_V2 SLICE STRIDED_SLICE SUB SUM {_BYTE_MOVES} {_LOGIC}
    """,
)
_COMMON = (
    facts.CONSTANT_WEIGHTS,
    Constraint(
        "CONV_2D FULLY_CONNECTED",
        f"a filter's quantized weights may sum to {_MAX_SUM:,} at most",
        _sums_fit,
    ),
    Constraint(
        "MEAN",
        "in int16, a mean may span 65,536 elements",
        lambda op: op.output.dtype != "int16" or facts.reduced_count(op) <= 2**16,
    ),
    Constraint(
        facts.POOLS,
        "the window may be 256 high and span 65,536 positions",
        lambda op: kernel(op)[0] <= 256 and math.prod(kernel(op)) <= 2**16,
    ),
    Constraint(
        "AVERAGE_POOL_2D",
        "a padded window may be 8x8 at most",
        lambda op: is_valid_padding(op) or max(kernel(op)) <= 8,
    ),
    Constraint(
        "MEAN",
        "the batch must be 1; over channels, so must one of the last three axes",
        _mean_axes_fit,
    ),
    Constraint(
        "MEAN",
        "each reduced axis must be below 4,096",
        lambda op: all(op.inputs[0].shape[axis] < 4096 for axis in reduced_axes(op)),
    ),
    Constraint(
        "SOFTMAX",
        "there must be fewer than 65,536 rows",
        lambda op: math.prod(op.output.shape[-3:-1]) < 2**16,
    ),
    Constraint("MAXIMUM MINIMUM", "the scale must not change", facts.keeps_scale),
    Constraint("ELU", "it is supported only in int8", lambda op: op.output.dtype == "int8"),
    Constraint(
        "ARG_MAX GELU HARD_SWISH",
        "it is not supported in int16",
        lambda op: op.inputs[0].dtype != "int16",
    ),
    Constraint(
        "BATCH_MATMUL LOG PRELU RSQRT",
        "it is not supported in uint8",
        lambda op: op.output.dtype != "uint8",
    ),
    Constraint(
        "STRIDED_SLICE",
        "only height and width may have strides, and these must be positive",
        lambda op: min(steps := facts.ints(op, 3) or (0,)) > 0 and {*steps[:-3], steps[-1]} == {1},
    ),
)
_U55_ONLY = (
    # Vela accepts these two, and then aborts.
    Constraint(
        "CONV_2D",
        "a grouped convolution's strides must be 3 or less",
        lambda op: max(strides(op)) <= 3 or facts.UNGROUPED.holds(op),
    ),
    Constraint(
        "CONV_2D",
        "a stride above 3 may not follow a PAD",
        lambda op: max(strides(op)) <= 3 or op.inputs[0].op != "pad",
    ),
    Constraint(
        f"CONV_2D {facts.POOLS}",
        "a stride above 3 needs VALID padding and no dilation",
        lambda op: (
            max(strides(op)) <= 3
            or (is_valid_padding(op) and (op.name != "CONV_2D" or facts.dilations(op) == (1, 1)))
        ),
    ),
    Constraint("DEPTHWISE_CONV_2D", "strides must be 3 or less", lambda op: max(strides(op)) <= 3),
    Constraint(
        "TRANSPOSE_CONV", "strides must be 1x1 or 2x2, or 2 along a single row or column", _spreads
    ),
    Constraint(
        facts.RESIZES,
        "both axes must grow by 2, 4 or 8; by 2 for bilinear with half-pixel centres",
        _resize_fits,
    ),
    # Vela accepts a larger batch, and then aborts.
    Constraint(
        facts.RESIZES,
        "the batch must be 1",
        lambda op: op.output.shape[0] == 1 or op.inputs[0].shape[1:3] == (1, 1),
    ),
    Constraint(
        "BATCH_MATMUL", "it is supported only in int8", lambda op: op.output.dtype == "int8"
    ),
    Constraint(
        "ARG_MAX",
        "it must run along a last axis of at most 127",
        lambda op: reduced_axes(op) == {op.inputs[0].rank - 1} and op.inputs[0].shape[-1] <= 127,
    ),
    Constraint(
        "TRANSPOSE",
        "axes may hold 65,536 elements; so may any two together, if the batch axis is used",
        _transpose_fits,
    ),
    Constraint(
        "TRANSPOSE", "in int32, only neighbouring inner axes may swap", _int32_transpose_fits
    ),
)

ETHOS_U = Target(
    name="ethos-u",
    precisions=("int8", "uint8", "int16"),
    ops=any_version(_U55_OPS),
    constraints=(_types(_U55_PLAIN), *_COMMON, *_U55_ONLY),
    rewrites=(resize_by_image, *ALTERNATIVES),
    compiler=Vela,
    finishing=(for_micro,),
    cost=_COST,
    weight_formats=WeightFormats(("int8", "int16")),
    _tunings=(samples_as_channels, patches_as_rows, row_peak_in_lanes),
    _cpu=TFLITE_MICRO,
    _accelerator="ethos-u55-256",
    _rules_from="Vela 5.2",
)
ETHOS_U55 = ETHOS_U.derive("ethos-u55")
ETHOS_U65 = ETHOS_U.derive("ethos-u65", _accelerator="ethos-u65-256")
ETHOS_U85 = replace(
    ETHOS_U.derive("ethos-u85", _accelerator="ethos-u85-256"),
    ops=any_version(_U85_OPS),
    constraints=(
        _types(_U85_PLAIN),
        *_COMMON,
        Constraint(
            "GATHER",
            "it must pick along the first axis after the batch axes",
            lambda op: op.options["axis"] == op.options.get("batchDims", 0),
        ),
        Constraint(
            "RESIZE_BILINEAR", "each axis must grow by a power of two", _resizes_by_powers_of_two
        ),
        Constraint(
            "RESIZE_NEAREST_NEIGHBOR",
            "an axis may grow by 1,024 at most",
            lambda op: all(
                new <= 1024 * old
                for old, new in zip(op.inputs[0].shape, op.output.shape, strict=True)
            ),
        ),
    ),
)
