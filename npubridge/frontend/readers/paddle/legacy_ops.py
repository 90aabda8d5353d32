"""How legacy ops are written in PIR. An op that is not listed keeps its name and attributes."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class PirForm:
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
_RESHAPE = PirForm("reshape", "X", _all("shape", "Shape", "ShapeTensor"))
_TRANSPOSE = PirForm("transpose", "X", {"axis": "perm"})
_SQUEEZE = PirForm("squeeze", "X", {"axes": "axis"})
_UNSQUEEZE = PirForm("unsqueeze", "X", _all("axis", "axes", "AxesTensorList", "AxesTensor"))
_BATCH_NORM = PirForm("batch_norm", "X Mean Variance Scale Bias", _LAYOUT, "Y")
_TOP_K = PirForm("topk", "X", {"K": "k"}, "Out Indices")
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

PIR_FORMS: dict[str, PirForm] = {
    # Convolutions, pools and matrix products
    **{
        name: PirForm(name, "Input Filter", outputs="Output")
        for kind in ("conv2d", "depthwise_conv2d", "conv3d")
        for name in (kind, f"{kind}_transpose")
    },
    **{
        name: PirForm(name, "X", {"ksize": "kernel_size"})
        for name in ("pool2d", "pool3d", "max_pool2d_with_index")
    },
    "matmul": PirForm(
        "matmul", "X Y", {"transpose_X": "transpose_x", "transpose_Y": "transpose_y"}
    ),
    "matmul_v2": PirForm("matmul", "X Y", {"trans_x": "transpose_x", "trans_y": "transpose_y"}),
    "einsum": PirForm("einsum", "Operands*"),
    "fc": PirForm("fc", "Input W Bias"),
    "rnn": PirForm("rnn", "Input PreState* WeightList*", outputs="Out DropoutState State*"),
    # Norms
    "batch_norm": _BATCH_NORM,
    "sync_batch_norm": _BATCH_NORM,
    "group_norm": PirForm("group_norm", "X Scale Bias", _LAYOUT, "Y"),
    "affine_channel": PirForm("affine_channel", "X Scale Bias"),
    # Arithmetic and activations
    **{f"elementwise_{old}": PirForm(new, "X Y") for old, new in _ARITHMETIC.items()},
    **{
        f"fusion_elementwise_{old}_activation": PirForm(new, "X Y")
        for old, new in _ARITHMETIC.items()
    },
    "sum": PirForm("add_n", "X*"),
    "where": PirForm("where", "Condition X Y"),
    "cast": PirForm("cast", "X", {"out_dtype": "dtype"}),
    "scale": PirForm("scale", "X", {"ScaleTensor": "scale"}),
    "pow": PirForm("pow", "X", _all("y", "factor", "FactorTensor")),
    "clip": PirForm("clip", "X", {"Min": "min", "Max": "max"}),
    "mish": PirForm("mish", "X", {"threshold": "lambda"}),
    "brelu": PirForm("hardtanh"),
    "hard_sigmoid": PirForm("hardsigmoid"),
    "hard_swish": PirForm("hardswish"),
    "leaky_relu": PirForm("leaky_relu", "X", {"alpha": "negative_slope"}),
    "dropout": PirForm("dropout", "X", {"dropout_prob": "p", "dropout_implementation": "mode"}),
    # Reductions
    **{
        f"reduce_{kind}": PirForm(kind, "X", _REDUCTION)
        for kind in ("mean", "sum", "max", "min", "prod", "amax", "amin")
    },
    "mean": PirForm("mean_all"),
    "arg_max": PirForm("argmax"),
    "arg_min": PirForm("argmin"),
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
    "flatten": PirForm("flatten2"),
    "flatten_contiguous_range": PirForm("flatten"),
    "expand": PirForm(
        "tile", "X", _all("repeat_times", "expand_times", "expand_times_tensor", "ExpandTimes")
    ),
    "tile": PirForm("tile", "X", _all("repeat_times", "repeat_times_tensor", "RepeatTimes")),
    "expand_v2": PirForm("expand", "X", _all("shape", "expand_shapes_tensor", "Shape")),
    "expand_as_v2": PirForm("expand_as", "X Y"),
    # Paddle-Lite's moves between devices and memory orders leave the values as they are.
    **dict.fromkeys(
        ("io_copy", "io_copy_once", "layout", "layout_once"), PirForm("assign", "Input")
    ),
    # Parts of tensors
    "concat": PirForm("concat", "X*", {"AxisTensor": "axis"}),
    "stack": PirForm("stack", "X*", outputs="Y"),
    "meshgrid": PirForm("meshgrid", "X*", outputs="Out*"),
    "split": PirForm(
        "split", "X", {"AxisTensor": "axis", "SectionsTensorList": "sections"}, "Out*"
    ),
    "slice": PirForm("slice", "Input", _BOUNDS),
    "strided_slice": PirForm("strided_slice", "Input", _BOUNDS),
    "set_value": PirForm("set_value", "Input", _STEPS),
    "gather": PirForm("gather", "X Index", {"Axis": "axis"}),
    "index_select": PirForm("index_select", "X Index", {"dim": "axis"}),
    "lookup_table": PirForm("lookup_table", "Ids W"),
    "lookup_table_v2": PirForm("embedding", "Ids W"),
    "roll": PirForm("roll", "X", {"ShiftsTensor": "shifts"}),
    "pad3d": PirForm("pad3d", "X", {"Paddings": "paddings", "value": "pad_value"}),
    # Resizes. The first versions work out their ratio in another way.
    **{
        f"{method}_interp{old}": PirForm(f"{method}_interp{new}", "X OutSize SizeTensor*", _RESIZE)
        for method in ("nearest", "linear", "bilinear", "trilinear", "bicubic")
        for old, new in (("", "_v1"), ("_v2", ""))
    },
    "grid_sampler": PirForm("grid_sample", "X Grid", outputs="Output"),
    # Constants
    "fill_constant": PirForm("full", "", _FILL),
    "fill_any_like": PirForm("full_like"),
    "fill_constant_batch_size_like": PirForm("full_batch_size_like", "Input", _FILL),
    "assign_value": PirForm("assign_value", "", _VALUES),
    "range": PirForm("arange", "Start End Step"),
    # Quantization
    **{
        name: PirForm(name, "X InScale")
        for name in (
            "fake_quantize_range_abs_max",
            "fake_quantize_moving_average_abs_max",
            "fake_quantize_dequantize_moving_average_abs_max",
        )
    },
    **{
        name: PirForm(name, outputs="Out OutScale")
        for name in ("fake_quantize_abs_max", "fake_channel_wise_quantize_abs_max")
    },
    **{
        name: PirForm(name, "X Scale ZeroPoint", outputs="Y")
        for name in ("quantize_linear", "dequantize_linear")
    },
    "fake_dequantize_max_abs": PirForm("fake_dequantize_max_abs", "X Scale"),
    "fake_channel_wise_dequantize_max_abs": PirForm(
        "fake_channel_wise_dequantize_max_abs", "X Scales*"
    ),
}

# Input slots that only training reads.
TRAINING_SLOTS = ("InAccum", "InState", "Iter", "MomentumTensor", "Seed")
