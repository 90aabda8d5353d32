"""The kernels of TFLite Micro, which runs what Vela leaves on the CPU.

The types are those that its interpreter ran, one op at a time, in the build of October 2026.
"""

from dataclasses import replace

from npubridge.targets import facts
from npubridge.targets.target import CpuRuntime
from npubridge.tflite.model import Operator

_MAX_JOINED = 10
_OPS_BY_TYPES = {
    "float32": "CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD L2_POOL_2D LOG NEG ROUND SIN SQRT SQUARE",
    "float32 int8": """
        ADD_N ARG_MAX ARG_MIN BATCH_TO_SPACE_ND CUMSUM DEPTH_TO_SPACE ELU GATHER GATHER_ND
        HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX MIRROR_PAD PRELU REDUCE_MAX REDUCE_MIN
        RESIZE_BILINEAR SPACE_TO_BATCH_ND SPACE_TO_DEPTH SVDF
    """,
    "float32 int8 int16": f"""
        ABS BATCH_MATMUL LEAKY_RELU LOGISTIC MEAN {facts.POOLS} RELU RELU6 RESIZE_NEAREST_NEIGHBOR
        RSQRT SELECT_V2 SOFTMAX SUM TANH TRANSPOSE {facts.LSTM} {facts.WEIGHTED}
    """,
    "float32 int8 int32": "DIV",
    "float32 int8 int16 int32": """
        ADD MUL PACK PAD PADV2 SPLIT SPLIT_V SQUARED_DIFFERENCE SUB UNPACK
    """,
    "float32 int8 int32 int64": "GREATER GREATER_EQUAL LESS LESS_EQUAL",
    "float32 int8 int32 int64 bool": "EQUAL NOT_EQUAL",
    "float32 int8 int16 int32 int64": "MAXIMUM MINIMUM",
    "float32 int8 int16 int32 bool": "CAST SLICE STRIDED_SLICE",
    "float32 int8 int16 int32 int64 bool": "CONCATENATION",
    "float32 int8 uint8 int16 int32 int64 bool": "RESHAPE SQUEEZE",
    "float32 int8 uint8 int16 int32": "QUANTIZE",
    "int8 uint8 int16": "DEQUANTIZE",
    "bool": "LOGICAL_AND LOGICAL_NOT LOGICAL_OR REDUCE_ALL",
}
# Others' files may hold these, whose types were not tried.
_UNTRIED = """
    ASSIGN_VARIABLE BROADCAST_ARGS BROADCAST_TO CALL_ONCE DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP
    EXPAND_DIMS FILL IF READ_VARIABLE REVERSE_V2 SHAPE VAR_HANDLE WHILE ZEROS_LIKE
"""
_TYPES = {op: types.split() for types, ops in _OPS_BY_TYPES.items() for op in ops.split()}


def _has_kernel(op: Operator) -> bool:
    if op.name.startswith("CUSTOM") or op.name in _UNTRIED.split():
        return True
    types = _TYPES.get(op.name, [])
    if not types or facts.data_type(op) not in types:
        return False
    if op.name == "CAST":
        return op.output.dtype in types
    if op.name == "QUANTIZE":
        pair = {op.inputs[0].dtype, op.output.dtype}
        return "uint8" not in pair or pair == {"uint8", "int8"}
    if op.name in ("ARG_MAX", "ARG_MIN", "GATHER", "GATHER_ND"):
        return all(tensor.dtype != "int64" for tensor in (*op.inputs, op.output))
    return op.name != "CONCATENATION" or len(op.inputs) <= _MAX_JOINED


def _has_kernel_in_int32(op: Operator) -> bool:
    inputs, outputs = (
        [replace(t, dtype="int32") if t.dtype == "int64" else t for t in side]
        for side in (op.inputs, op.outputs)
    )
    return _has_kernel(replace(op, inputs=inputs, outputs=outputs))


TFLITE_MICRO = CpuRuntime(
    "TFLite Micro", _has_kernel, _has_kernel_in_int32, on_microcontroller=True
)
