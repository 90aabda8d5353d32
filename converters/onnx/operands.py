"""Registering ONNX converters, and reading ONNX's forms of padding."""

from functools import partial

from npubridge.converters.common import geometry
from npubridge.converters.common.operands import one_of
from npubridge.frontend.registry import register_converter
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import PadList
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

onnx_op = partial(register_converter, framework="onnx", domain="")
onnxruntime_op = partial(register_converter, framework="onnx", domain="com.microsoft")


def paired(pads: Ints) -> PadList:
    """ONNX lists all the beginnings, then all the ends."""
    require(len(pads) % 2 == 0, f"the pads {list(pads)} do not come in pairs")
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def window_pads(
    x: Tensor,
    kernel: Ints,
    strides: Ints | None,
    dilations: Ints | None,
    auto_pad: str,
    pads: Ints,
) -> PadList | None:
    one_of("auto_pad", auto_pad or "NOTSET", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    if auto_pad.startswith("SAME"):
        return geometry.same_pads(x, kernel, strides, dilations, lower=auto_pad == "SAME_LOWER")
    return None if auto_pad == "VALID" else paired(pads)
