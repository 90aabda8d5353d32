"""Finding attention and feed-forward layers by what they compute."""

from dataclasses import dataclass

from npubridge.ir.matching import is_pointwise_on_one_tensor, mixes_channels, private
from npubridge.ir.program import Program
from npubridge.ir.tensor import Tensor


@dataclass(frozen=True)
class Attention:
    """softmax(scores + masks) @ values, where the scores are a product of queries and keys."""

    product: Tensor
    scores: Tensor | None  # None where other ops stand between it and the softmax
    between: tuple[Tensor, ...] = ()  # from the scores to the softmax's input

    @property
    def softmax(self) -> Tensor:
        return self.product.inputs[0]

    @property
    def heads(self) -> int:
        return self.product.shape[-3] if self.product.rank > 2 else 1


def attentions(program: Program) -> list[Attention]:
    products = (op for op in program.ops() if op.op == "matmul" and len(op.operands) == 2)
    return [
        _traced(op)
        for op in products
        if private(op.inputs[0], "softmax") and op.inputs[0].shape[:-2] == op.shape[:-2]
    ]


def _traced(product: Tensor) -> Attention:
    x = product.inputs[0].inputs[0]
    between: list[Tensor] = []
    while private(x, "add", "mul"):
        between.append(x)
        full = [t for t in x.operands if t.shape == x.shape and private(t, "add", "mul", "matmul")]
        if not full:
            break
        x = next((t for t in full if t.op == "matmul"), full[0])
    if private(x, "matmul") and len(x.operands) == 2 and x.shape[:-2] == product.shape[:-2]:
        return Attention(product, x, tuple(reversed(between)))
    return Attention(product, None)


def is_hidden(x: Tensor) -> bool:
    """Whether x is an activation of a layer that weights compute, or a gated pair of such."""

    def follows_weights(t: Tensor, depth: int) -> bool:
        if not t.has_one_reader or not depth:
            return False
        if t.op == "mul" and len(t.operands) == 2:
            return all(
                each.shape == t.shape and follows_weights(each, depth - 1) for each in t.operands
            )
        is_unary = is_pointwise_on_one_tensor(t) and t.dtype == "float32"
        return mixes_channels(t) or (is_unary and follows_weights(t.inputs[0], depth - 1))

    return not mixes_channels(x) and x.rank > 0 and follows_weights(x, 4)
