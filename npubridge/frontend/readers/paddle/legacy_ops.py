"""How legacy ops are spelled in PIR. An op that is not listed keeps its name and attributes."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Spelling:
    op_type: str
    # Input slots that go by position, and output slots in order. A star marks a list.
    inputs: str = "X"
    # The keyword for an attribute or a further input slot. Of several, the last one present wins.
    keywords: Mapping[str, str] = field(default_factory=dict)
    outputs: str = "Out"


def _all(keyword: str, *sources: str) -> dict[str, str]:
    return dict.fromkeys(sources, keyword)


_LAYOUT = {"data_layout": "data_format"}
_REDUCTION = {"dim": "axis", "keep_dim": "keepdim", "out_dtype": "dtype"}
_BOUNDS = {
    **_all("starts", "StartsTensorList", "StartsTensor"),
    **_all("ends", "EndsTensorList", "EndsTensor"),
    **_all("strides", "StridesTensorList", "StridesTensor"),
}
_RESIZE = {**_LAYOUT, "Scale": "scale_tensor"}
_FILL = {
    **_all("value", "str_value", "ValueTensor"),
    **_all("shape", "ShapeTensorList", "ShapeTensor"),
}
_VALUES = _all(
    "values", "bool_values", "int32_values", "int64_values", "fp32_values", "fp64_values"
)
_STEPS = {**_BOUNDS, **_VALUES, "StepsTensorList": "steps", "ValueTensor": "values"}
_RESHAPE = Spelling("reshape", "X", _all("shape", "Shape", "ShapeTensor"))
_TRANSPOSE = Spelling("transpose", "X", {"axis": "perm"})
_SQUEEZE = Spelling("squeeze", "X", {"axes": "axis"})
_UNSQUEEZE = Spelling("unsqueeze", "X", _all("axis", "axes", "AxesTensorList", "AxesTensor"))
_BATCH_NORM = Spelling("batch_norm", "X Mean Variance Scale Bias", _LAYOUT, "Y")
_TOP_K = Spelling("topk", "X", {"K": "k"}, "Out Indices")
_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
    "mod": "remainder",
    "floordiv": "floor_divide",
}

SPELLINGS: dict[str, Spelling] = {
    # Convolutions, pools and matrix products
    **{
        name: Spelling(name, "Input Filter", outputs="Output")
        for kind in ("conv2d", "depthwise_conv2d", "conv3d")
        for name in (kind, f"{kind}_transpose")
    },
    **{
        name: Spelling(name, "X", {"ksize": "kernel_size"})
        for name in ("pool2d", "pool3d", "max_pool2d_with_index")
    },
    "matmul": Spelling(
        "matmul", "X Y", {"transpose_X": "transpose_x", "transpose_Y": "transpose_y"}
    ),
    "matmul_v2": Spelling("matmul", "X Y", {"trans_x": "transpose_x", "trans_y": "transpose_y"}),
    "einsum": Spelling("einsum", "Operands*"),
    "fc": Spelling("fc", "Input W Bias"),
    "rnn": Spelling("rnn", "Input PreState* WeightList*", outputs="Out DropoutState State*"),
    # Norms
    "batch_norm": _BATCH_NORM,
    "sync_batch_norm": _BATCH_NORM,
    "group_norm": Spelling("group_norm", "X Scale Bias", _LAYOUT, "Y"),
    "affine_channel": Spelling("affine_channel", "X Scale Bias"),
    # Arithmetic and activations
    **{f"elementwise_{old}": Spelling(new, "X Y") for old, new in _ARITHMETIC.items()},
    **{
        f"fusion_elementwise_{old}_activation": Spelling(new, "X Y")
        for old, new in _ARITHMETIC.items()
    },
    "sum": Spelling("add_n", "X*"),
    "where": Spelling("where", "Condition X Y"),
    "cast": Spelling("cast", "X", {"out_dtype": "dtype"}),
    "scale": Spelling("scale", "X", {"ScaleTensor": "scale"}),
    "pow": Spelling("pow", "X", _all("y", "factor", "FactorTensor")),
    "clip": Spelling("clip", "X", {"Min": "min", "Max": "max"}),
    "mish": Spelling("mish", "X", {"threshold": "lambda"}),
    "brelu": Spelling("hardtanh"),
    "hard_sigmoid": Spelling("hardsigmoid"),
    "hard_swish": Spelling("hardswish"),
    "leaky_relu": Spelling("leaky_relu", "X", {"alpha": "negative_slope"}),
    "dropout": Spelling("dropout", "X", {"dropout_prob": "p", "dropout_implementation": "mode"}),
    # Reductions
    **{
        f"reduce_{kind}": Spelling(kind, "X", _REDUCTION)
        for kind in ("mean", "sum", "max", "min", "prod", "amax", "amin")
    },
    "mean": Spelling("mean_all"),
    "arg_max": Spelling("argmax"),
    "arg_min": Spelling("argmin"),
    "top_k": _TOP_K,
    "top_k_v2": _TOP_K,
    # Shapes
    "reshape": _RESHAPE,
    "reshape2": _RESHAPE,
    "transpose": _TRANSPOSE,
    "transpose2": _TRANSPOSE,
    "squeeze": _SQUEEZE,
    "squeeze2": _SQUEEZE,
    "unsqueeze": _UNSQUEEZE,
    "unsqueeze2": _UNSQUEEZE,
    "flatten": Spelling("flatten2"),
    "flatten_contiguous_range": Spelling("flatten"),
    "expand": Spelling(
        "tile", "X", _all("repeat_times", "expand_times", "expand_times_tensor", "ExpandTimes")
    ),
    "tile": Spelling("tile", "X", _all("repeat_times", "repeat_times_tensor", "RepeatTimes")),
    "expand_v2": Spelling("expand", "X", _all("shape", "expand_shapes_tensor", "Shape")),
    "expand_as_v2": Spelling("expand_as", "X Y"),
    # Paddle-Lite's moves between devices and memory orders leave the values as they are.
    **dict.fromkeys(
        ("io_copy", "io_copy_once", "layout", "layout_once"), Spelling("assign", "Input")
    ),
    # Parts of tensors
    "concat": Spelling("concat", "X*", {"AxisTensor": "axis"}),
    "stack": Spelling("stack", "X*", outputs="Y"),
    "meshgrid": Spelling("meshgrid", "X*", outputs="Out*"),
    "split": Spelling(
        "split", "X", {"AxisTensor": "axis", "SectionsTensorList": "sections"}, "Out*"
    ),
    "slice": Spelling("slice", "Input", _BOUNDS),
    "strided_slice": Spelling("strided_slice", "Input", _BOUNDS),
    "set_value": Spelling("set_value", "Input", _STEPS),
    "gather": Spelling("gather", "X Index", {"Axis": "axis"}),
    "index_select": Spelling("index_select", "X Index", {"dim": "axis"}),
    "lookup_table": Spelling("lookup_table", "Ids W"),
    "lookup_table_v2": Spelling("embedding", "Ids W"),
    "roll": Spelling("roll", "X", {"ShiftsTensor": "shifts"}),
    "pad3d": Spelling("pad3d", "X", {"Paddings": "paddings", "value": "pad_value"}),
    # Resizes. The first versions work out their ratio in another way.
    **{
        f"{method}_interp{old}": Spelling(f"{method}_interp{new}", "X OutSize SizeTensor*", _RESIZE)
        for method in ("nearest", "linear", "bilinear", "trilinear", "bicubic")
        for old, new in (("", "_v1"), ("_v2", ""))
    },
    "grid_sampler": Spelling("grid_sample", "X Grid", outputs="Output"),
    # Constants
    "fill_constant": Spelling("full", "", _FILL),
    "fill_any_like": Spelling("full_like"),
    "fill_constant_batch_size_like": Spelling("full_batch_size_like", "Input", _FILL),
    "assign_value": Spelling("assign_value", "", _VALUES),
    "range": Spelling("arange", "Start End Step"),
    # Quantization
    **{
        name: Spelling(name, "X InScale")
        for name in (
            "fake_quantize_range_abs_max",
            "fake_quantize_moving_average_abs_max",
            "fake_quantize_dequantize_moving_average_abs_max",
        )
    },
    **{
        name: Spelling(name, outputs="Out OutScale")
        for name in ("fake_quantize_abs_max", "fake_channel_wise_quantize_abs_max")
    },
    **{
        name: Spelling(name, "X Scale ZeroPoint", outputs="Y")
        for name in ("quantize_linear", "dequantize_linear")
    },
    "fake_dequantize_max_abs": Spelling("fake_dequantize_max_abs", "X Scale"),
    "fake_channel_wise_dequantize_max_abs": Spelling(
        "fake_channel_wise_dequantize_max_abs", "X Scales*"
    ),
}

# Input slots that only training reads.
TRAINING_SLOTS = ("InAccum", "InState", "Iter", "MomentumTensor", "Seed")
