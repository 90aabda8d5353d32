"""Long attention in blocks of queries, so that each block's scores stay in a CPU's cache."""

import math

from npubridge.balance.structure import Attention, attentions
from npubridge.ir.builder import Builder
from npubridge.ir.program import Program
from npubridge.ir.tensor import Tensor

_CACHED_SCORES = 2**18  # 1 MB in float32
_MIN_QUERIES = 64  # each block packs the keys and values again
_MAX_BLOCKS = 1024  # in all


def split_queries(program: Program) -> None:
    found = [(each, rows) for each in attentions(program) if (rows := _block_rows(each))]
    if sum(math.ceil(each.product.shape[-2] / rows) for each, rows in found) > _MAX_BLOCKS:
        return
    for each, rows in found:
        b, starts = Builder(), range(0, each.product.shape[-2], rows)
        b.sources = each.product.sources
        blocks = [_block(b, each, slice(start, start + rows)) for start in starts]
        program.replace(each.product, b.concat(blocks, -2))
    program.relinked()


def _block_rows(attention: Attention) -> int | None:
    if attention.scores is None:
        return None
    queries = attention.scores.shape[-2]
    count = min(attention.scores.size // _CACHED_SCORES, queries // _MIN_QUERIES)
    return math.ceil(queries / count) if count > 1 else None


def _block(b: Builder, attention: Attention, rows: slice) -> Tensor:
    def own(x: Tensor) -> Tensor:
        return b.slice(x, {-2: rows}) if x.rank > 1 and x.shape[-2] > 1 else x

    previous = attention.scores
    assert previous is not None
    x = b.like(previous, own(previous.inputs[0]))
    for step in (*attention.between, attention.softmax):
        previous, x = step, b.like(step, *(x if t is previous else own(t) for t in step.inputs))
    return b.like(attention.product, x)
