"""LSTM, GRU and RNN, unrolled over their steps. Operands and attributes are ONNX's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from npubridge.converters.common import activations as nonlinear
from npubridge.converters.common.operands import check_steps, one_of
from npubridge.converters.common.shapes import stack
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

Activation = Callable[[Tensor], Tensor]
States = Sequence[Tensor]  # the hidden state first
# From the direction's index, the step's projected input and the states, to the next states.
Cell = Callable[[int, Tensor, States], States]

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def rnn(
    b: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    layer = _Layer.of(b, w, r, bias, 1, direction, hidden_size, clip)
    functions = layer.functions(activations, ["Tanh"], activation_alpha, activation_beta)

    def cell(side: int, projected: Tensor, states: States) -> States:
        total = b.add(projected, layer.recurred(side, states[0]))
        return [functions[side][0](layer.clipped(total))]

    return layer.unrolled(cell, x, [initial_h], lengths, layout)


def gru(
    b: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    layer = _Layer.of(b, w, r, bias, 3, direction, hidden_size, clip)
    defaults = ["Sigmoid", "Tanh"]
    functions = layer.functions(activations, defaults, activation_alpha, activation_beta)
    size = layer.size

    def cell(side: int, projected: Tensor, states: States) -> States:
        (h,), (gate, squash) = states, functions[side]
        for_gates, for_candidate = b.split(projected, [2 * size, size], -1)
        gates = gate(layer.clipped(b.add(for_gates, layer.recurred(side, h, slice(2 * size)))))
        update, reset = b.split(gates, [size, size], -1)
        if linear_before_reset:
            carried = b.mul(reset, layer.recurred(side, h, slice(2 * size, None)))
        else:
            carried = layer.recurred(side, b.mul(reset, h), slice(2 * size, None))
        candidate = squash(layer.clipped(b.add(for_candidate, carried)))
        return [b.add(candidate, b.mul(update, b.sub(h, candidate)))]

    return layer.unrolled(cell, x, [initial_h], lengths, layout)


def lstm(
    b: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    layer = _Layer.of(b, w, r, bias, 4, direction, hidden_size, clip)
    defaults = ["Sigmoid", "Tanh", "Tanh"]
    functions = layer.functions(activations, defaults, activation_alpha, activation_beta)

    def cell(side: int, projected: Tensor, states: States) -> States:
        (h, c), (gate, squash_input, squash_output) = states, functions[side]
        # In ONNX's order: input gate, output gate, forget gate, candidate.
        parts = b.split(b.add(projected, layer.recurred(side, h)), [layer.size] * 4, -1)

        def opened(index: int, memory: Tensor) -> Tensor:
            if peepholes is None:
                return gate(layer.clipped(parts[index]))
            weights = b.take(b.reshape(peepholes, (-1, 3, layer.size)), side, 0)
            return gate(
                layer.clipped(b.add(parts[index], b.mul(memory, b.take(weights, index, 0))))
            )

        admitted = opened(0, c)
        kept = b.sub(1, admitted) if input_forget else opened(2, c)
        c = b.add(b.mul(kept, c), b.mul(admitted, squash_input(layer.clipped(parts[3]))))
        return [b.mul(opened(1, c), squash_output(c)), c]

    return layer.unrolled(cell, x, [initial_h, initial_c], lengths, layout)


@dataclass(frozen=True)
class _Layer:
    """Weights and biases lead with the direction. Biases are [input's, state's]."""

    b: Builder
    w: Tensor
    r: Tensor
    biases: list[Tensor]
    backwards: tuple[bool, ...]
    clip: float | None

    @staticmethod
    def of(
        b: Builder,
        w: Tensor,
        r: Tensor,
        bias: Tensor | None,
        gates: int,
        direction: str,
        hidden_size: int | None,
        clip: float | None,
    ) -> "_Layer":
        one_of("direction", direction, list(_DIRECTIONS))
        backwards, size = _DIRECTIONS[direction], hidden_size or r.shape[-1]
        sides, rows = len(backwards), gates * size
        fits = r.shape == (sides, rows, size) and w.shape[:-1] == (sides, rows)
        require(fits, f"weights {list(w.shape)} and {list(r.shape)} do not fit {size} units")
        bias = bias or b.expand(b.constant(0.0), (sides, 2 * rows))
        return _Layer(b, w, r, b.split(bias, [rows, rows], 1), backwards, clip)

    @property
    def size(self) -> int:
        return self.r.shape[-1]

    def functions(
        self,
        names: Sequence[str],
        defaults: list[str],
        alphas: Sequence[float],
        betas: Sequence[float],
    ) -> list[list[Activation]]:
        """The activations of each direction. Those with an alpha or a beta use up the next."""
        count, sides = len(defaults), len(self.backwards)
        require(not names or len(names) >= count * sides, f"it needs {count * sides} activations")
        queues = [("alpha", list(alphas)), ("beta", list(betas))]
        found: list[Activation] = []
        for name in names or defaults * sides:
            one_of("activation", name.lower(), list(nonlinear.BY_NAME))
            function, used = nonlinear.BY_NAME[name.lower()]
            values = {key: queue.pop(0) for key, queue in queues[:used] if queue}
            found.append(partial(function, self.b, **values))
        return [found[side * count : (side + 1) * count] for side in range(sides)]

    def clipped(self, x: Tensor) -> Tensor:
        return x if self.clip is None else self.b.clip(x, -self.clip, self.clip)

    def recurred(self, side: int, h: Tensor, rows: slice = slice(None)) -> Tensor:
        return self._linear(h, self.r, self.biases[1], side, rows)

    def unrolled(
        self,
        cell: Cell,
        x: Tensor,
        initial: Sequence[Tensor | None],
        lengths: Tensor | None,
        layout: int,
    ) -> list[Tensor]:
        """All hidden states, then the last value of each state."""
        b, batch_axis = self.b, 0 if layout else 1
        require(x.rank == 3, f"the input {list(x.shape)} is not a batch of sequences")
        steps, batch = x.shape[1 - batch_axis], x.shape[batch_axis]
        check_steps(steps)
        zeros = b.expand(b.constant(0.0), (batch, self.size))
        sequences, finals = [], []
        for side, backwards in enumerate(self.backwards):
            projected = self._linear(x, self.w, self.biases[0], side, slice(None))
            states: States = [b.take(t, side, 1 - batch_axis) if t else zeros for t in initial]
            outputs = [zeros] * steps
            for step in range(steps)[:: -1 if backwards else 1]:
                new = cell(side, b.take(projected, step, 1 - batch_axis), states)
                outputs[step] = new[0]
                if lengths is not None:
                    running = b.binary("greater", b.reshape(lengths, (batch, 1)), step)
                    outputs[step] = b.where(running, new[0], zeros)
                    new = [b.where(running, *pair) for pair in zip(new, states, strict=True)]
                states = new
            sequences.append(stack(b, outputs, 1 - batch_axis))
            finals.append(states)
        last = (stack(b, sides, 1 - batch_axis) for sides in zip(*finals, strict=True))
        return [stack(b, sequences, 2 - batch_axis), *last]

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor, side: int, rows: slice) -> Tensor:
        b = self.b
        weight, bias = (b.slice(b.take(t, side, 0), {0: rows}) for t in (weight, bias))
        return b.add(b.matmul(x, b.transpose(weight, (1, 0))), bias)
