"""The arena that TFLite Micro needs for a file, worked out as its allocator does.

The arena's head holds activations and the kernels' scratch buffers, placed by a greedy planner.
Its tail holds the interpreter's own records. Their sizes are those of a 64-bit build with the
reference kernels; a 32-bit build needs a little less.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from npubridge.validation.runner.model import Model

OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_ALIGNMENT = 16
_UNPLANNED = -1
_INTERPRETER_BYTES = 640
_TENSOR_BYTES = 24
_PORT_BYTES = 112
_NODE_BYTES = 64
# An op's options and its kernel's data, where they are larger than for most ops.
_KERNEL_BYTES = {
    "ADD": 96,
    "CONV_2D": 128,
    "DEPTHWISE_CONV_2D": 128,
    "FULLY_CONNECTED": 112,
    "SOFTMAX": 112,
    "STRIDED_SLICE": 128,
    "SUB": 96,
    "TRANSPOSE_CONV": 144,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": 896,
}
_OTHER_KERNEL_BYTES = 64
_SOFTMAX_TABLE_BYTES = 2 * 513 * 2
# While it plans, the allocator keeps records in the head: of each tensor, and of each buffer.
_PLANNING_TENSOR_BYTES, _PLANNING_BUFFER_BYTES = 32, 40
# While a kernel prepares, the head holds zero points: the weights' twice, and the bias's.
_PREPARING_BYTES, _PREPARING_CHANNEL_BYTES = 640, 12


@dataclass(frozen=True)
class _Buffer:
    size: int
    first: int  # the ops between which it is live; inputs are written at 0
    last: int
    offset: int = _UNPLANNED


def aligned(size: float) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def estimate_arena(model: Model) -> int:
    root = schema.ModelT.InitFromPackedBuf(model.content, 0)
    graph = root.subgraphs[0]
    buffers = list(_activations(model, root))
    tail = _INTERPRETER_BYTES + _TENSOR_BYTES * len(model.tensors)
    tail += _PORT_BYTES * (len(model.inputs) + len(model.outputs))
    tail += sum(aligned(t.nbytes) for t in model.tensors if graph.tensors[t.index].isVariable)
    most_channels = 0
    for index, (op, table) in enumerate(zip(model.operators, graph.operators, strict=True)):
        name = OP_NAMES[op.code]
        scratch = _scratch(model, name, index, graph)
        buffers += [_Buffer(aligned(size), index + 1, index + 1) for size in scratch]
        channels = _channels(model, name, index)
        most_channels = max(most_channels, channels)
        # A multiplier and a shift for each channel, and a handle for each scratch buffer.
        tail += 2 * aligned(4 * channels) + 8 * len(scratch)
        tail += _NODE_BYTES + _KERNEL_BYTES.get(name, _OTHER_KERNEL_BYTES)
        tail += _persistent(model, name, index, table.builtinOptions)
    planning = _PLANNING_TENSOR_BYTES * len(model.tensors) + _PLANNING_BUFFER_BYTES * len(buffers)
    preparing = _PREPARING_BYTES + _PREPARING_CHANNEL_BYTES * most_channels
    return aligned(tail + max(_planned_size(buffers), planning, preparing))


def _activations(model: Model, root: Any) -> Iterator[_Buffer]:
    first = {port.tensor.index: 0 for port in model.inputs}
    last = dict(first)
    for step, op in enumerate(model.operators, 1):
        for index in op.outputs:
            first.setdefault(index, step)
        last |= dict.fromkeys(op.inputs + op.outputs, step)
    last |= {port.tensor.index: len(model.operators) for port in model.outputs}
    offsets = [_UNPLANNED] * len(model.tensors)
    for entry in root.metadata or ():
        if entry.name == b"OfflineMemoryAllocation":  # Vela's plan: 3 words, then the offsets
            offsets = np.frombuffer(root.buffers[entry.buffer].data, "<i4")[3:].tolist()
    for tensor, table in zip(model.tensors, root.subgraphs[0].tensors, strict=True):
        stored = root.buffers[table.buffer]
        is_constant = stored.size or (stored.data is not None and len(stored.data))
        if tensor.dtype and tensor.nbytes and not is_constant and not table.isVariable:
            index = tensor.index
            live = first.get(index, -1), last.get(index, -1)
            yield _Buffer(aligned(tensor.nbytes), *live, offsets[index])


def _planned_size(buffers: list[_Buffer]) -> int:
    """Each buffer goes into the lowest gap that it fits: the largest first, and then the latest."""
    placed = [buffer for buffer in buffers if buffer.offset != _UNPLANNED]
    waiting = [buffer for buffer in reversed(buffers) if buffer.offset == _UNPLANNED]
    for buffer in sorted(waiting, key=lambda buffer: -buffer.size):
        offset = 0
        live = [o for o in placed if o.first <= buffer.last and buffer.first <= o.last]
        for other in sorted(live, key=lambda other: other.offset):
            if other.offset - offset >= buffer.size:
                break
            offset = max(offset, other.offset + other.size)
        placed.append(replace(buffer, offset=offset))
    return max(buffer.offset + buffer.size for buffer in placed)


def _channels(model: Model, name: str, index: int) -> int:
    op = model.operators[index]
    is_per_channel = name == "FULLY_CONNECTED" and model.tensors[op.inputs[1]].per_channel
    if is_per_channel or name in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"):
        return model.tensors[op.outputs[0]].shape[-1]
    return 0


def _scratch(model: Model, name: str, index: int, graph: Any) -> list[int]:
    """The buffers that a kernel asks for while it runs."""
    op = model.operators[index]
    output = model.tensors[op.outputs[0]]
    elements, small = math.prod(output.shape), [4 * len(model.tensors[op.inputs[0]].shape)] * 2
    if name in ("MEAN", "SUM"):
        return [4 * elements, *small] if output.scale else small
    if name in ("REDUCE_ALL", "REDUCE_MAX", "REDUCE_MIN", "MIRROR_PAD"):
        return small
    if name == "TRANSPOSE_CONV" and output.scale:
        return [4 * output.nbytes]
    if name == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        states = (model.tensors[i] for i in op.inputs if graph.tensors[i].isVariable)
        return [max(state.nbytes for state in states)] * 4
    if name == "SVDF":
        return [4 * output.shape[0] * model.tensors[op.inputs[1]].shape[0], 4 * elements]
    if name in ("ADD_N", "CUSTOM"):  # Tables of addresses.
        return [8 * (len(op.inputs) + len(op.outputs))] * 2
    # 4-bit weights are unpacked at every run.
    packed = [i for i in op.inputs if graph.tensors[i].type == schema.TensorType.INT4]
    return [math.prod(model.tensors[i].shape) for i in packed]


def _persistent(model: Model, name: str, index: int, options: Any) -> int:
    """The buffers that a kernel keeps for good."""
    inputs = [model.tensors[i] for i in model.operators[index].inputs]
    if name == "SOFTMAX" and inputs[0].dtype == "int16":
        return aligned(_SOFTMAX_TABLE_BYTES + _ALIGNMENT)
    if name == "BATCH_MATMUL":
        transposed = [inputs[0]] * options.adjX + [inputs[1]] * (not options.adjY)
        return sum(aligned(tensor.nbytes) + _OTHER_KERNEL_BYTES for tensor in transposed)
    return 0
