"""Attributes that have no bearing on an op's result, and so never reach its converter."""

from collections.abc import Mapping
from keyword import iskeyword
from typing import Any

_BOOKKEEPING = {
    *("op_callstack", "op_device", "op_namescope", "op_role", "op_role_var", "struct_name"),
    *("name", "origin_id", "persistable", "stop_gradient", "chunk_id", "inplace"),
    # What the quantizer did; the ops and thresholds that it left say the same.
    *("with_quant_attr", "quantization_type", "skip_quant", "activation_bits", "weight_bits"),
    # Choice of device and kernel.
    *("place", "place_type", "force_cpu", "use_cudnn", "use_mkldnn", "use_onednn", "use_addto"),
    *("use_quantizer", "exhaustive_search", "workspace_size_MB", "force_fp32_output"),
    *("x_data_format", "y_data_format", "infer_flags"),
    # These count only together with an attribute of the next table.
    *("Scale_in", "Scale_in_eltwise", "Scale_out", "Scale_weights", "Scale_x", "Scale_y"),
    "fuse_brelu_threshold",
}
# Attributes that change the result unless they have one of these values.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "is_test": (True,),
    "head_number": (1,),
    "padding_weights": (False,),
    "fuse_activation": ("",),
    **dict.fromkeys(("fuse_alpha", "fuse_beta"), (0,)),
    **dict.fromkeys(("scale_x", "scale_y", "scale_out"), (1, [1])),
    **dict.fromkeys(("mkldnn_data_type", "onednn_data_type"), ("", "float32", "bfloat16")),
    **dict.fromkeys(("fuse_relu", "fuse_brelu", "fuse_with_relu"), (False,)),
    **dict.fromkeys(("fuse_residual_connection", "fuse_relu_before_depthwise_conv"), (False,)),
    **{
        f"fused_{kind}_{slot}": ([],)
        for kind in ("reshape", "transpose")
        for slot in ("X", "Y", "Out")
    },
}
_AVERAGING = ("moving_rate", "window_size")
_SHARDING = (
    *("sparse", "is_sparse", "is_distributed", "remote_prefetch", "entry", "entry_config"),
    *("table_class", "table_names", "trainer_id", "slot", "grad_inplace", "epmap"),
    *("height_sections", "is_test"),
)
# What else single ops can do without: settings for training and for gradients, mostly.
_BY_OP: dict[str, tuple[str, ...]] = {
    "batch_norm": ("momentum",),
    "cast": ("in_dtype",),
    "dropout": ("seed", "fix_seed"),
    "embedding": _SHARDING,
    "lookup_table": _SHARDING,
    "rnn": ("seed", "input_size", "hidden_size"),
    "softmax": ("data_format", "is_test"),
    "transpose": ("data_format",),
    **dict.fromkeys(("sum", "mean", "max", "min", "prod", "amax", "amin"), ("in_dtype",)),
    **dict.fromkeys(("conv2d", "depthwise_conv2d", "conv2d_transpose", "conv3d"), ("is_test",)),
    **dict.fromkeys(("pool2d", "pool3d", "layer_norm", "lrn", "norm", "prelu"), ("is_test",)),
    **dict.fromkeys(("depthwise_conv2d_transpose", "conv3d_transpose"), ("is_test",)),
}


def without_hints(op_type: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that count. One named like a Python keyword gains an underscore."""
    idle = _AVERAGING if "quantize" in op_type else _BY_OP.get(op_type, ())
    return {
        f"{name}_" if iskeyword(name) else name: value
        for name, value in attributes.items()
        if name not in _BOOKKEEPING and name not in idle and value not in _NEUTRAL.get(name, ())
    }
