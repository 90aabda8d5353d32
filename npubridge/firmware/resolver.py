"""The methods of TFLite Micro's MicroMutableOpResolver that a file needs."""

from npubridge.errors import ConversionError
from npubridge.targets.arm.micro import TFLITE_MICRO
from npubridge.tflite.reader import read
from npubridge.validation.runner.model import Model

# Control flow and resource variables are left out: the interpreter is written for one graph.
_METHODS = """
    Abs Add AddN ArgMax ArgMin AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs BroadcastTo
    Cast Ceil Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D Dequantize Div
    DynamicUpdateSlice Elu EmbeddingLookup Equal Exp ExpandDims Fill Floor FloorDiv FloorMod
    FullyConnected Gather GatherNd Greater GreaterEqual HardSwish L2Normalization L2Pool2D LeakyRelu
    Less LessEqual Log LogicalAnd LogicalNot LogicalOr Logistic LogSoftmax Maximum MaxPool2D Mean
    Minimum MirrorPad Mul Neg NotEqual Pack Pad PadV2 Prelu Quantize ReduceAll ReduceMax ReduceMin
    Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor ReverseV2 Round Rsqrt SelectV2 Shape Sin
    Slice Softmax SpaceToBatchNd SpaceToDepth Split SplitV Sqrt Square SquaredDifference Squeeze
    StridedSlice Sub Sum Svdf Tanh Transpose TransposeConv UnidirectionalSequenceLSTM Unpack
    ZerosLike
"""
_BUILTIN = {method.upper(): method for method in _METHODS.split()}
_CUSTOM = {"ethos-u": "EthosU", "TFLite_Detection_PostProcess": "DetectionPostprocess"}
WAY_OUT = (
    "Convert the source model for an Ethos-U target, with int8 inputs and outputs. If Vela puts "
    "the op on the NPU, give Vela's file with --compiled."
)


def resolver_methods(model: Model) -> list[str]:
    """Such as AddConv2D, in alphabetical order."""
    methods: set[str] = set()
    missing: dict[str, list[str]] = {}
    operators = read(model.content, model.label).model.operators
    for index, (op, operator) in enumerate(zip(model.operators, operators, strict=True)):
        name = operator.name
        method = _CUSTOM.get(op.custom_name) or _BUILTIN.get(name.replace("_", ""))
        if model.dynamic_inputs(index):
            name, method = f"{name} with float inputs and integer weights", None
        elif method and not TFLITE_MICRO.has_kernel(operator):
            name, method = (
                f"{name} from {operator.inputs[0].dtype} to {operator.output.dtype}",
                None,
            )
        if method:
            methods.add(f"Add{method}")
        else:
            missing.setdefault(name, model.sources[index] or [model.tensors[op.outputs[0]].name])
    if missing:
        listed = ", ".join(f"{name} (at {sources[0]!r})" for name, sources in missing.items())
        raise ConversionError(
            f"the firmware has no TFLite Micro kernel for these ops of {model.label}: {listed}. "
            f"{WAY_OUT}"
        )
    if not methods:
        raise ConversionError(f"{model.label} has no op, so there is nothing to run.")
    return sorted(methods)
