"""Paddle's one op for stacks of LSTM, GRU and plain recurrent layers."""

from collections.abc import Callable
from functools import partial

from npubridge.converters.common import recurrent
from npubridge.converters.common.operands import one_of
from npubridge.converters.common.shapes import stack
from npubridge.converters.paddle.operands import paddle_op, require_inference
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

# The ONNX layer of each mode, and where Paddle keeps the gates that it expects.
_MODES: dict[str, tuple[Callable[..., list[Tensor]], tuple[int, ...]]] = {
    "LSTM": (recurrent.lstm, (0, 3, 1, 2)),
    "GRU": (partial(recurrent.gru, linear_before_reset=1), (1, 0, 2)),
    "RNN_TANH": (recurrent.rnn, (0,)),
    "RNN_RELU": (partial(recurrent.rnn, activations=["Relu", "Relu"]), (0,)),
}


@paddle_op("rnn")
def rnn(
    b: Builder,
    x: Tensor,
    initial: list[Tensor],
    weights: list[Tensor],
    sequence_length: Tensor | None = None,
    *,
    mode: str,
    num_layers: int = 1,
    is_bidirec: bool = False,
    dropout_prob: float = 0.0,
    is_test: bool = True,
) -> list[Tensor]:
    """Of [steps, batch, features]. Gives the sequence, the dropout state, and the last states."""
    one_of("mode", mode, list(_MODES))
    require_inference(is_test or not dropout_prob)
    (layer, gates), sides = _MODES[mode], 2 if is_bidirec else 1
    cells = num_layers * sides
    require(cells and len(weights) == 4 * cells, f"{len(weights)} weights do not fit its layers")

    def gathered(first: int) -> Tensor:
        """A matrix or bias of each direction. The list alternates the input's and the state's."""
        parts = weights[first : first + 2 * sides : 2]
        by_gate = stack(b, [b.reshape(t, (len(gates), -1)) for t in parts])
        return b.reshape(b.take(by_gate, gates, 1), (sides, *parts[0].shape))

    finals = []
    for cell in range(0, cells, sides):
        matrices, biases = 2 * cell, 2 * (cells + cell)
        sequence, *states = layer(
            b,
            x,
            gathered(matrices),
            gathered(matrices + 1),
            b.concat([gathered(biases), gathered(biases + 1)], 1),
            sequence_length,
            *(b.slice(state, {0: slice(cell, cell + sides)}) for state in initial),
            direction="bidirectional" if is_bidirec else "forward",
        )
        x = b.reshape(b.move_axis(sequence, 1, 2), (*x.shape[:2], -1))
        finals.append(states)
    return [x, b.constant(0.0), *(b.concat(parts, 0) for parts in zip(*finals, strict=True))]
