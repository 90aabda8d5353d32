"""The oldest TensorFlow Lite runtime that knows each operator version.

The facts are those of LiteRT's runtime_version.cc. Releases before OLDEST are not told apart.
"""

from collections.abc import Iterable

from npubridge.tflite.model import Operator

Runtime = tuple[int, int]

OLDEST: Runtime = (1, 14)
# Older runtimes load a FULLY_CONNECTED with a scale for each channel, and compute nonsense.
_PER_CHANNEL_DENSE: Runtime = (2, 10)
# QUANTIZE from int8 to int16 has no version of its own. LiteRT 2.1.0 lacks it, and 2.1.6 has it.
_WIDENING: Runtime = (2, 21)
# The LSTM has one version for float and for int8. This is the release that Coral runs it on.
_INTEGER_LSTM: Runtime = (2, 5)
# These have no version of their own either. They were seen to fail on the release before.
_FOUR_BITS_BY_CHANNEL: Runtime = (2, 19)
_FOUR_BITS_IN_BLOCKS: Runtime = (2, 20)
_RESCALING_INT16_SUM: Runtime = (2, 20)
_NEWEST: Runtime = (2, 22)  # stands for whatever is not listed
# The runtimes of versions 1, 2 and so on, and the operators that have this history.
_HISTORIES = {
    "1.14": """
        ADD_N CEIL COS ELU EMBEDDING_LOOKUP_SPARSE EXPAND_DIMS FLOOR HASHTABLE_LOOKUP L2_POOL_2D
        LOCAL_RESPONSE_NORMALIZATION LOGICAL_AND LOGICAL_NOT LOGICAL_OR LSH_PROJECTION MATRIX_DIAG
        MATRIX_SET_DIAG NEG ONE_HOT POW PRELU RANK REDUCE_ANY RELU_N1_TO_1 RESHAPE REVERSE_SEQUENCE
        ROUND SHAPE SIN SKIP_GRAM SQUARE UNIQUE ZEROS_LIKE
    """,
    "1.14 1.14": "FAKE_QUANT GREATER L2_NORMALIZATION LESS_EQUAL LOG_SOFTMAX SPACE_TO_DEPTH",
    "1.14 1.14 1.14": "BIDIRECTIONAL_SEQUENCE_LSTM",
    "1.14 1.14 1.14 2.2 2.3 2.3 2.11": "DEPTHWISE_CONV_2D",
    "1.14 1.14 1.14 2.3": "LSTM SPLIT",
    "1.14 1.14 1.14 2.3 2.4 2.9 2.11 2.15": "CONV_2D",
    "1.14 1.14 1.14 2.4 2.5 2.14 2.21": "SLICE",
    "1.14 1.14 1.14 2.18 2.21": "EMBEDDING_LOOKUP",
    "1.14 1.14 1.14 1.14 2.0 2.1 2.3 2.3 2.3 2.11 2.15 2.17 2.18 2.21": "FULLY_CONNECTED",
    "1.14 1.14 1.15": "SPARSE_TO_DENSE",
    "1.14 1.14 1.15 2.2 2.7 2.18 2.21 2.22": "DEQUANTIZE",
    "1.14 1.14 1.15 2.3 2.4 2.12 2.14": "TRANSPOSE",
    "1.14 1.14 1.15 2.3 2.6 2.11 2.13": "MUL",
    "1.14 1.14 1.15 2.4 2.5 2.13 2.15": "GATHER",
    "1.14 1.14 2.1 2.2 2.5 2.6 2.14 2.14": "STRIDED_SLICE",
    "1.14 1.14 2.2 2.3": "SVDF",
    "1.14 1.14 2.2 2.3 2.22": "UNPACK",
    "1.14 1.14 2.2 2.5": "RESIZE_BILINEAR",
    "1.14 1.14 2.3": """
        AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_RNN LOGISTIC MAX_POOL_2D RNN SOFTMAX TANH
        UNIDIRECTIONAL_SEQUENCE_RNN
    """,
    "1.14 1.14 2.3 2.3": "MAXIMUM MINIMUM",
    "1.14 1.14 2.3 2.4": "RESIZE_NEAREST_NEIGHBOR",
    "1.14 1.14 2.3 2.4 2.4": "SUB",
    "1.14 1.14 2.3 2.12": "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND UNIDIRECTIONAL_SEQUENCE_LSTM",
    "1.14 1.14 2.3 2.13": "PACK",
    "1.14 1.14 2.3 2.13 2.21": "EQUAL",
    "1.14 1.14 2.3 2.14 2.21": "CONCATENATION",
    "1.14 1.14 2.3 2.21": "NOT_EQUAL",
    "1.14 1.14 2.4": "MEAN",
    "1.14 1.14 2.4 2.6 2.13": "ADD",
    "1.14 1.14 2.4 2.6 2.20": "PAD PADV2",
    "1.14 1.14 2.5": "REDUCE_MAX REDUCE_MIN RELU6",
    "1.14 1.14 2.9": "ARG_MAX ARG_MIN",
    "1.14 1.14 2.12 2.12": "SELECT",
    "1.14 1.14 2.13": "FLOOR_DIV GREATER_EQUAL LESS TOPK_V2",
    "1.14 1.15": "SUM",
    "1.14 1.15 2.7 2.21 2.21 2.21": "QUANTIZE",
    "1.14 2.1 2.5": "RELU",
    "1.14 2.2 2.3 2.13 2.15": "TRANSPOSE_CONV",
    "1.14 2.2 2.5": "REVERSE_V2",
    "1.14 2.2 2.8": "TILE",
    "1.14 2.3": "DIV LEAKY_RELU SPLIT_V",
    "1.14 2.3 2.5 2.12": "FILL",
    "1.14 2.3 2.5 2.13 2.16": "GATHER_ND",
    "1.14 2.3 2.12": "MIRROR_PAD",
    "1.14 2.4 2.5 2.6 2.12": "ABS",
    "1.14 2.5": "SQUARED_DIFFERENCE SQUEEZE",
    "1.14 2.5 2.15": "RSQRT",
    "1.14 2.6": "REDUCE_PROD",
    "1.14 2.7 2.8 2.9 2.12 2.15 2.17 2.21": "CAST",
    "1.14 2.8": "WHERE",
    "1.14 2.12": "EXP",
    "1.14 2.13": "FLOOR_MOD",
    "1.14 2.14": "RANGE",
    "1.14 2.15": "LOG",
    "1.14 2.21": "SQRT",
    "1.15": "HARD_SWISH IF WHILE",
    "2.1": "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND",
    "2.1 2.5": "DEPTH_TO_SPACE",
    "2.2": "DENSIFY SEGMENT_SUM",
    "2.2 2.12": "SELECT_V2",
    "2.3 2.3 2.4 2.5": "BATCH_MATMUL",
    "2.4": "CUMSUM",
    "2.5": """
        CALL_ONCE COMPLEX_ABS CONV_3D HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE IMAG
        REAL RFFT2D
    """,
    "2.5 2.5 2.5": "BROADCAST_TO",
    "2.6": "ASSIGN_VARIABLE BROADCAST_ARGS CONV_3D_TRANSPOSE READ_VARIABLE REDUCE_ALL VAR_HANDLE",
    "2.9 2.9": "GELU",
    "2.9 2.17 2.19 2.20": "DYNAMIC_UPDATE_SLICE",
    "2.10": "ATAN2 RELU_0_TO_1",
    "2.11 2.12": "SIGN",
}
_SINCE = {
    (name, version): runtime.split(".")
    for history, names in _HISTORIES.items()
    for name in names.split()
    for version, runtime in enumerate(history.split(), 1)
}


def needed_runtime(name: str, version: int) -> Runtime:
    if name.startswith("CUSTOM"):
        return OLDEST
    major, minor = _SINCE.get((name, version), _NEWEST)
    return int(major), int(minor)


def oldest_runtime(operators: Iterable[Operator]) -> Runtime:
    """The oldest release that computes all of a file's operators correctly."""
    needed = [OLDEST]
    for op in operators:
        needed.append(needed_runtime(op.name, op.version))
        if op.name == "FULLY_CONNECTED" and any(t.channel_scales is not None for t in op.inputs):
            needed.append(_PER_CHANNEL_DENSE)
        for scales in (t.channel_scales for t in op.inputs if t.dtype == "int4"):
            if scales is not None:
                needed.append(_FOUR_BITS_IN_BLOCKS if scales.ndim > 1 else _FOUR_BITS_BY_CHANNEL)
        if (op.name, op.output.dtype) == ("SUM", "int16") and op.output.quant != op.inputs[0].quant:
            needed.append(_RESCALING_INT16_SUM)
        if op.name == "UNIDIRECTIONAL_SEQUENCE_LSTM" and op.output.quant:
            needed.append(_INTEGER_LSTM)
        if op.name == "QUANTIZE" and (op.inputs[0].dtype, op.output.dtype) == ("int8", "int16"):
            needed.append(_WIDENING)
    return max(needed)
