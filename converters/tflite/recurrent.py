"""LSTM, RNN and SVDF. Each returns its result, and then the next value of each of its states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from npubridge.converters.common.operands import check_steps
from npubridge.converters.tflite.options import activated, tflite_op
from npubridge.errors import ConversionError
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor
from npubridge.tflite.lstm import Layer

States = Sequence[Tensor]  # the one that is also the result comes first
Operands = Sequence[Tensor | None]
_NORM_EPSILON = 1e-8
_INPUT, _FORGET, _CANDIDATE, _OUTPUT = range(4)


@tflite_op("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(
    b: Builder,
    x: Tensor,
    *operands: Tensor | None,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    time_major: bool = False,
    cell_scale: float | None = None,
) -> States:
    given = [*operands, *[None] * 8]
    hidden, cell = given[17:19]
    if hidden is None or cell is None:
        # The reader leaves the states out where the file can go on holding them itself.
        groups = [[t for t in given[i : i + 4] if t and t.value.size] for i in (0, 4, 11)]
        weights, recurrent, biases = groups
        require(all(t.dtype == "float32" for g in groups for t in g), "its weights have no scale")
        check_steps(x.shape[not time_major])
        layer = Layer(weights, recurrent, biases, time_major, max(cell_clip, 0.0), cell_scale)
        return [b.op("quantized_lstm" if cell_scale else "lstm", x, layer=layer)]
    step = _LstmCell(b, given[:17], given[19:23], fused_activation_function, cell_clip, proj_clip)
    return _unrolled(b, step, x, [hidden, cell], time_major)


@tflite_op("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(
    b: Builder,
    x: Tensor,
    *operands: Tensor | None,
    fused_activation_function: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    merge_outputs: bool = False,
    time_major: bool = True,
) -> States:
    states = [tensor for tensor in operands[34:] if tensor and tensor.size]
    require(len(states) == 4, "an auxiliary input is not supported")
    options = fused_activation_function, cell_clip, proj_clip
    (forward, *first), (backward, *second) = (
        _unrolled(b, _LstmCell(b, weights, [None] * 4, *options), x, own, time_major, backwards)
        for weights, own, backwards in (
            (operands[:17], states[:2], False),
            (operands[17:34], states[2:], True),
        )
    )
    results = [b.concat([forward, backward], -1)] if merge_outputs else [forward, backward]
    return [*results, *first, *second]


@tflite_op("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(
    b: Builder,
    x: Tensor,
    weight: Tensor,
    recurrent: Tensor,
    bias: Tensor,
    hidden: Tensor,
    *,
    fused_activation_function: str = "NONE",
    time_major: bool = False,
) -> States:
    def step(frame: Tensor, states: States) -> States:
        total = b.add(_dense(b, frame, weight, bias), _dense(b, states[0], recurrent))
        return [_squashed(b, total, fused_activation_function)]

    return _unrolled(b, step, x, [hidden], time_major)


@tflite_op("SVDF")
def svdf(
    b: Builder,
    x: Tensor,
    feature_weights: Tensor,
    time_weights: Tensor,
    bias: Tensor | None,
    state: Tensor,
    *,
    rank: int = 0,
    fused_activation_function: str = "NONE",
) -> States:
    """Each filter remembers its last features, and each unit sums `rank` filters over them."""
    batch, (filters, length) = x.shape[0], time_weights.shape
    require(rank > 0 and filters % rank == 0, f"{filters} filters do not have the rank {rank}")
    older = b.slice(b.reshape(state, (batch, filters, length)), {2: slice(1, None)})
    memory = b.concat([older, b.unsqueeze(_dense(b, x, feature_weights), [2])], 2)
    # One group of a convolution for each unit keeps the sum in the kernel's accumulator.
    grouped = b.reshape(time_weights, (filters // rank, 1, rank * length))
    totals = b.conv(b.reshape(memory, (batch, -1, rank * length)), grouped, bias)
    result = _squashed(b, b.squeeze(totals, [2]), fused_activation_function)
    return [result, b.reshape(memory, state.shape)]


@dataclass(frozen=True)
class _LstmCell:
    """`weights` are TFLite's 17 operands from the input weights to the projection's bias."""

    b: Builder
    weights: Operands
    norms: Operands
    activation: str
    cell_clip: float
    projection_clip: float

    def __call__(self, x: Tensor, states: States) -> States:
        b, (hidden, cell) = self.b, states

        def gate(index: int, memory: Tensor) -> Tensor:
            return b.unary("sigmoid", self._total(index, x, hidden, memory))

        keep = gate(_FORGET, cell)
        admit = gate(_INPUT, cell) if self.weights[_INPUT] else b.sub(1, keep)
        candidate = _squashed(b, self._total(_CANDIDATE, x, hidden, cell), self.activation)
        cell = self._clipped(b.add(b.mul(keep, cell), b.mul(admit, candidate)), self.cell_clip)
        result = b.mul(gate(_OUTPUT, cell), _squashed(b, cell, self.activation))
        if projection := self.weights[15]:
            result = _dense(b, result, projection, self.weights[16])
            result = self._clipped(result, self.projection_clip)
        return [result, cell]

    def _total(self, gate: int, x: Tensor, hidden: Tensor, cell: Tensor) -> Tensor:
        b, bias, norm = self.b, self.weights[11 + gate], self.norms[gate]
        weight, recurrent = self.weights[gate], self.weights[4 + gate]
        if weight is None or recurrent is None or bias is None:
            raise ConversionError("one of its gates lacks weights. Export the model again.")
        total = b.add(_dense(b, x, weight, None if norm else bias), _dense(b, hidden, recurrent))
        if gate != _CANDIDATE and (peephole := self.weights[8 + min(gate, 2)]):
            total = b.add(total, b.mul(cell, peephole))
        return b.add(b.mul(b.normalize(total, [-1], _NORM_EPSILON), norm), bias) if norm else total

    def _clipped(self, x: Tensor, limit: float) -> Tensor:
        return self.b.clip(x, -limit, limit) if limit > 0 else x


def _unrolled(
    b: Builder,
    step: Callable[[Tensor, States], States],
    x: Tensor,
    initial: States,
    time_major: bool,
    backwards: bool = False,
) -> States:
    """An x of rank 2 is one step."""
    axis = 0 if time_major or x.rank == 2 else 1
    frames = b.unsqueeze(x, [0]) if x.rank == 2 else x
    check_steps(frames.shape[axis])
    states: States = [b.reshape(state, (frames.shape[1 - axis], -1)) for state in initial]
    results = []
    for index in range(frames.shape[axis])[:: -1 if backwards else 1]:
        states = step(b.take(frames, index, axis), states)
        results.append(b.unsqueeze(states[0], [axis]))
    sequence = b.concat(results[:: -1 if backwards else 1], axis)
    final = (b.reshape(new, old.shape) for new, old in zip(states, initial, strict=True))
    return [b.reshape(sequence, (*x.shape[:-1], -1)), *final]


def _dense(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = b.matmul(x, b.transpose(weight, (1, 0)))
    return product if bias is None else b.add(product, bias)


def _squashed(b: Builder, x: Tensor, activation: str) -> Tensor:
    return b.unary("tanh", x) if activation == "TANH" else activated(b, x, activation)
