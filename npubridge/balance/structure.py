"""Finding attention and feed-forward layers by what they compute."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from npubridge.ir.matching import is_pointwise_on_one_tensor, mixes_channels, private
from npubridge.ir.ops import is_weighted
from npubridge.ir.parameters import uses_by_parameter
from npubridge.ir.program import Program
from npubridge.ir.sets import DisjointSets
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


def twins(program: Program, ops: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """For each op, the first of its kind whose results go into the same weights."""
    shared = (uses for uses in uses_by_parameter(program.ops()) if len(uses) > 1)
    parameters = {op: uses[0] for uses in shared for op in uses}
    sets, users = DisjointSets(len(ops)), dict[Hashable, int]()
    for index, op in enumerate(ops if parameters else ()):
        near = op.readers
        for reader in near:
            if reader in parameters:
                kind = op.op, op.shape[-1], op.shape[-3:-2] if op.op == "matmul" else ()
                sets.join((index, users.setdefault((kind, parameters[reader]), index)))
            elif not is_weighted(reader) and reader.op not in ("normalize", "matmul"):
                near += [each for each in reader.readers if each not in near]
    first: dict[Tensor, Tensor] = {}
    for index, op in enumerate(ops):
        first.setdefault(op, ops[sets.find(index)])
    return first
