"""Computing some tensors of a lowered graph in LiteRT, block by block and on every core.

Only the running block and the next are flatbuffers. The activations between blocks are stored for
as many feeds as fit in memory, so each block is loaded once for all of them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from queue import SimpleQueue

from npubridge import progress
from npubridge.execute.cores import in_parallel, one_ahead
from npubridge.execute.samples import Feed
from npubridge.execute.taps import copy_onto
from npubridge.ir.program import is_op, upstream
from npubridge.ir.tensor import Array, Tensor
from npubridge.tflite.aliasing import without_overwrites
from npubridge.tflite.model import FileModel, file_model
from npubridge.tflite.runtime import Session
from npubridge.tflite.writer import write

_BLOCK_BYTES = 2**24  # of constants; each worker packs a copy of them
_BLOCK_OPS = 1000  # the time that LiteRT takes to load a graph grows with the square of its ops
_STORED_BYTES = 2**27  # of activations between blocks

Values = dict[Tensor, Array]


@dataclass(eq=False)
class _Block:
    ops: list[Tensor] = field(default_factory=list)
    reads: dict[Tensor, None] = field(default_factory=dict)  # of inputs and earlier blocks
    gives: list[Tensor] = field(default_factory=list)
    live: set[Tensor] = field(default_factory=set)  # what later blocks need of those so far


def run(
    inputs: Mapping[str, Tensor], wanted: Sequence[Tensor], feeds: Sequence[Feed]
) -> Iterator[tuple[int, Values]]:
    """A feed's position with some of its wanted values, until all have come.

    A feed gives the tensors that its own inputs decide, so feeds may be for several signatures.
    List the wanted tensors in the order in which they arise, which frees memory soonest.
    """
    for names, group in groupby(range(len(feeds)), lambda index: tuple(feeds[index])):
        given, positions = {inputs[name]: name for name in names}, list(group)
        own = _decided_by(given, wanted)
        blocks = [block for block in _blocks(given, own) if block.gives]
        stored = max((sum(4 * t.size for t in block.live) for block in blocks), default=0)
        size = max(1, _STORED_BYTES // max(1, stored))
        for start in range(0, len(positions), size):
            between: dict[int, Values] = {index: {} for index in positions[start : start + size]}
            for number, (block, content, model) in enumerate(one_ahead(_written, blocks)):
                results = _results(block, content, model, given, feeds, between)
                for done, (index, values) in enumerate(results, 1):
                    kept = between[index] | values
                    between[index] = {t: kept[t] for t in block.live}
                    yield index, {t: value for t, value in values.items() if t in own}
                    share = (number * len(between) + done) / len(blocks)
                    progress.advance((start + share) / len(positions))


def run_all(
    inputs: Mapping[str, Tensor], wanted: Sequence[Tensor], feeds: Sequence[Feed]
) -> list[Values]:
    """Each feed's wanted values."""
    results: list[Values] = [{} for _ in feeds]
    for index, values in run(inputs, wanted, feeds):
        results[index] |= values
    return results


def _decided_by(given: Mapping[Tensor, str], wanted: Sequence[Tensor]) -> dict[Tensor, None]:
    foreign: set[Tensor] = set()
    for tensor in upstream(wanted, given.__contains__):
        if tensor.op == "input" or not foreign.isdisjoint(tensor.inputs):
            foreign.add(tensor)
    return dict.fromkeys(tensor for tensor in wanted if tensor not in foreign)


def _blocks(given: Mapping[Tensor, str], wanted: Mapping[Tensor, None]) -> list[_Block]:
    blocks, size = [_Block()], 0
    homes: dict[Tensor, _Block] = {}
    for op in filter(is_op, upstream(wanted, given.__contains__)):
        # An op that only widens a constant goes with each block that reads it.
        constants = [t for x in op.inputs for t in (x.inputs if _is_widened(x) else [x])]
        own = sum(t.value.nbytes for t in constants if t.is_constant)
        if _is_widened(op):
            continue
        is_full = (size and size + own > _BLOCK_BYTES) or len(blocks[-1].ops) >= _BLOCK_OPS
        if is_full and (own or op not in wanted):  # so that the taps on one tensor come together
            blocks.append(_Block())
            size = 0
        block, size = blocks[-1], size + own
        block.ops.append(op)
        block.reads |= {x: None for x in op.operands if x in given or homes.get(x, block) != block}
        homes[op] = block
    ends = [tensor for tensor in wanted if tensor not in homes]  # inputs and constants
    blocks[0].reads |= dict.fromkeys(tensor for tensor in ends if tensor in given)
    needed: set[Tensor] = set()
    for block in reversed(blocks):
        block.live = set(needed)
        block.gives = [op for op in block.ops if op in needed or op in wanted]
        needed = needed.difference(block.ops).union(t for t in block.reads if t not in given)
    blocks[0].gives += ends
    return blocks


def _is_widened(x: Tensor) -> bool:
    return x.op == "requantize" and x.inputs[0].is_constant


def _written(block: _Block) -> tuple[_Block, bytes, FileModel]:
    copies = {t: replace(t, op="input", inputs=()) for t in block.reads}
    inputs = {f"in {index}": tensor for index, tensor in enumerate(copies.values())}
    if all(tensor.op == "input" for tensor in block.reads):
        inputs, copies = dict(zip(inputs, block.reads, strict=True)), {}
    for tensor in block.gives if copies else ():
        copy_onto(tensor, copies)
    outputs = {f"out {index}": copies.get(t, t) for index, t in enumerate(block.gives)}
    model = without_overwrites(file_model(inputs, outputs))
    return block, write(model), model


def _results(
    block: _Block,
    content: bytes,
    model: FileModel,
    given: Mapping[Tensor, str],
    feeds: Sequence[Feed],
    between: Mapping[int, Values],
) -> Iterator[tuple[int, Values]]:
    idle: SimpleQueue[Session] = SimpleQueue()

    def compute(index: int) -> tuple[int, Values]:
        session = Session(content, "in order", model) if idle.empty() else idle.get()
        try:
            read = [
                feeds[index][given[t]] if t in given else between[index][t] for t in block.reads
            ]
            return index, dict(zip(block.gives, session.run(read), strict=True))
        finally:
            idle.put(session)

    largest = max(op.output.size for op in model.operators)
    yield from in_parallel(compute, list(between), len(content) + 8 * largest)
