"""Questions that constraints ask of an operator, and the constraints that targets share."""

from npubridge.ir.tensor import QUANTIZED, Shape, Tensor
from npubridge.targets.target import Constraint
from npubridge.tflite.model import Operator

CONVS = "CONV_2D DEPTHWISE_CONV_2D"
POOLS = "AVERAGE_POOL_2D MAX_POOL_2D"
RESIZES = "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR"
RELUS = "RELU RELU6 RELU_N1_TO_1"
WEIGHTED = f"{CONVS} TRANSPOSE_CONV FULLY_CONNECTED"
LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
CASTS = ("QUANTIZE", "DEQUANTIZE", "CAST")


def activations(op: Operator) -> list[Tensor]:
    """The tensors that flow through the op. An LSTM's further operands are its own state."""
    return [*(op.inputs[:1] if op.name == LSTM else op.operands), *op.outputs]


def data_operand(op: Operator) -> Tensor:
    """The values that the op works on, not its indices, shape or condition."""
    places = {"EMBEDDING_LOOKUP": 1, "SELECT": 1, "SELECT_V2": 1, "SPLIT": 1, "TRANSPOSE_CONV": 2}
    return op.inputs[places.get(op.name, 0)] if op.inputs else op.output


def data_type(op: Operator) -> str:
    return data_operand(op).dtype


def is_quantized(op: Operator) -> bool:
    return op.output.dtype in QUANTIZED and op.output.quant is not None


def scale(tensor: Tensor) -> float:
    """1 for a float tensor, which so passes every rule on scales."""
    return tensor.quant.scale if tensor.quant else 1.0


def ints(op: Operator, index: int) -> Shape:
    """A constant operand's values; nothing if it is computed."""
    data = op.inputs[index].data
    return () if data is None else tuple(data.ravel().tolist())


def reduced_axes(op: Operator) -> set[int]:
    return {axis % op.inputs[0].rank for axis in ints(op, 1)}


def reduced_count(op: Operator) -> int:
    """How many elements a reduction combines into one."""
    return op.inputs[0].size // op.output.size


def strides(op: Operator) -> Shape:
    return op.options["strideH"], op.options["strideW"]


def dilations(op: Operator) -> Shape:
    return op.options["dilationHFactor"], op.options["dilationWFactor"]


def kernel(op: Operator) -> Shape:
    if op.name in POOLS:
        return op.options["filterHeight"], op.options["filterWidth"]
    return op.inputs[1].shape[1:3]


def is_valid_padding(op: Operator) -> bool:
    return bool(op.options["padding"] == 1)


def has_activation(op: Operator) -> bool:
    return bool(op.options.get("fusedActivationFunction"))


def keeps_scale(op: Operator) -> bool:
    return all(tensor.quant == op.output.quant for tensor in op.operands)


def stride_fits_window(op: Operator) -> bool:
    return all(s <= k for s, k in zip(strides(op), kernel(op), strict=True))


def product_ratio(op: Operator) -> float:
    """s_1 * s_2 / s_out."""
    return scale(op.inputs[0]) * scale(op.inputs[1]) / scale(op.output)


def only_types(*names: str) -> Constraint:
    return Constraint(
        "",
        f"only {' and '.join(names)} tensors are supported",
        lambda op: all(t.dtype in names and t.quant for t in activations(op)),
    )


def not_in(dtypes: str, ops: str) -> Constraint:
    return Constraint(
        ops,
        f"it is not supported in {' or '.join(dtypes.split())}",
        lambda op: data_type(op) not in dtypes.split(),
    )


CONSTANT_WEIGHTS = Constraint(
    WEIGHTED,
    "weights must be constant",
    lambda op: op.inputs[1].is_constant or op.inputs[1].op == "requantize",
)
STATIC_SCALES = Constraint(
    WEIGHTED,
    "a float op may not have quantized weights",
    lambda op: bool(op.output.quant) or not op.inputs[1].quant,
)
INT32_BIAS = Constraint(
    WEIGHTED,
    "an int64 bias must fit in int32",
    lambda op: all(
        abs(t.value).max(initial=0) < 2**31
        for t in op.inputs
        if t.dtype == "int64" and t.is_constant
    ),
)
PLAIN_TRANSPOSE_CONV = Constraint(
    "TRANSPOSE_CONV",
    "no activation may be fused, or the op is taken and the activation is dropped",
    lambda op: not has_activation(op),
    "Convert the model for this target, which writes the activation as an op of its own.",
)
UNGROUPED = Constraint(
    "CONV_2D",
    "grouped convolution is not supported",
    lambda op: op.inputs[0].shape[-1] == op.inputs[1].shape[-1],
)
PER_TENSOR_DENSE = Constraint(
    "FULLY_CONNECTED",
    "weights must have one scale",
    lambda op: op.inputs[1].channel_scales is None,
    "Write it as a 1x1 convolution.",
)
UNIT_STRIDES = Constraint(
    "STRIDED_SLICE",
    "strides must be 1, with no ellipsis or new axis",
    lambda op: (
        set(ints(op, 3)) == {1}
        and not (op.options.get("ellipsisMask") or op.options.get("newAxisMask"))
    ),
)
