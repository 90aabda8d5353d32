"""Which of the thresholds that a model records, but does not round to, become fixed scales.

A fixed scale rounds, clamps and stops fusion. So a tensor gets one only if it will exist in the
integer file, and has no scale for another reason.
"""

from collections import defaultdict

from npubridge.frontend.graph import Node
from npubridge.frontend.readers.paddle.model import Model, operand
from npubridge.frontend.readers.paddle.quantized import (
    CHANNEL_AXES,
    DEQUANTIZERS,
    QUANTIZERS,
    ROUNDING,
    stored_number,
)

_PRODUCTS = {*CHANNEL_AXES, "depthwise_conv2d_transpose", "linear_v2"}
_ARITHMETIC = {"add", "subtract", "multiply", "divide"}
_AFFINE = {*_ARITHMETIC, "batch_norm", "affine_channel", "scale", "dropout"}
_CLAMPS = {"relu", "relu6"}
_FIXED_RANGE = {"sigmoid", "softmax", "tanh"}
_MOVES = {
    *("reshape", "transpose", "squeeze", "unsqueeze", "flatten", "flatten2", "tile", "expand"),
    *("slice", "strided_slice", "split", "split_with_num", "unstack", "unbind", "gather"),
    *("index_select", "roll", "reverse_roll", "flip", "shuffle_channel", "channel_shuffle"),
    *("pixel_shuffle", "pixel_unshuffle", "max_pool2d_with_index"),
    *("nearest_interp", "nearest_interp_v1"),
}
_USABLE = (1e-30, 1e30)  # an observer that saw no data leaves 0


def recorded_scales(model: Model) -> dict[str, float]:
    """int8 scales, by tensor name."""
    if not model.thresholds:
        return {}
    flow = _Flow(model)
    thresholds: dict[str, float] = {}
    for name, threshold in model.thresholds.items():
        if _USABLE[0] < threshold < _USABLE[1]:
            thresholds.setdefault(flow.origin(name), threshold)
    chosen: dict[str, float] = {}
    scaled: set[str] = set()
    linear: set[str] = set()  # results of a product, with the affine maps that fold into it

    def choose(name: str) -> None:
        if name not in thresholds or name in scaled or name not in flow.computed:
            return
        roundings = [node for node in flow.readers[name] if node and node.op_type == ROUNDING]
        if len(roundings) < len(flow.readers[name]):
            # With the grid of a reader that rounds it anyway, it is not rounded twice.
            shared = stored_number(model, operand(roundings[0], 1)) if roundings else None
            usable = shared is not None and _USABLE[0] < shared < _USABLE[1]
            chosen[name] = (shared if shared and usable else thresholds[name]) / 127
        scaled.add(name)

    for name in model.inputs:
        choose(name)
    for node in flow.nodes:
        source = next(iter(flow.operands(node)), "")
        for name in node.outputs:
            if node.op_type in (ROUNDING, *_FIXED_RANGE) or (_moves(node) and source in scaled):
                scaled.add(name)
                continue
            if node.op_type in _PRODUCTS or (source in linear and flow.is_affine(node)):
                linear.add(name)
            if node.op_type in _CLAMPS and source in thresholds and source not in scaled:
                thresholds.setdefault(name, thresholds[source])
            reader = flow.only_reader(name)
            fused = reader is not None and (
                (name in linear and flow.is_affine(reader))
                or (reader.op_type in _CLAMPS and node.op_type in _PRODUCTS | _AFFINE)
            )
            is_quantized = node.op_type in QUANTIZERS or any(
                other and other.op_type in DEQUANTIZERS for other in flow.readers[name]
            )
            if not fused and not is_quantized:
                choose(name)
    return chosen


def _moves(node: Node) -> bool:
    return node.op_type in _MOVES or node.attributes.get("pooling_type") == "max"


def _is_identity(node: Node) -> bool:
    given = node.attributes
    return (
        node.op_type == "assign"
        or (node.op_type == "dropout" and given.get("mode") == "upscale_in_train")
        or (node.op_type == "scale" and given.get("scale") == 1 and not given.get("bias"))
    )


class _Flow:
    """Who reads which of the tensors that depend on the inputs, with identities seen through."""

    def __init__(self, model: Model) -> None:
        self.aliases: dict[str, str] = {}
        self.computed = set(model.inputs)
        self.nodes: list[Node] = []
        self.readers: dict[str, list[Node | None]] = defaultdict(list)  # None is a graph output
        for node in model.nodes:
            if _is_identity(node) and node.outputs:
                self.aliases[node.outputs[0]] = self.origin(operand(node, 0))
            elif node.op_type not in ("shape", "shape64") and self.operands(node):
                self.computed.update(node.outputs)
                self.nodes.append(node)
        for name in model.outputs:
            self.readers[self.origin(name)].append(None)
        # Backwards, so that ops which nothing needs, such as replaced quantizers, do not count.
        for node in reversed(self.nodes):
            if any(self.readers[name] for name in node.outputs):
                for name in self.operands(node):
                    self.readers[name].append(node)

    def origin(self, name: str) -> str:
        return self.aliases.get(name, name)

    def operands(self, node: Node) -> list[str]:
        return [name for name in map(self.origin, node.reads()) if name in self.computed]

    def only_reader(self, name: str) -> Node | None:
        return self.readers[name][0] if len(self.readers[name]) == 1 else None

    def is_affine(self, node: Node) -> bool:
        return node.op_type in _AFFINE and len(self.operands(node)) == 1
