"""TFLite's own LSTM operator, as an op of the IR.

It keeps its state inside the file from one run to the next, which no unrolled form can. So a
source's LSTM stays this operator, and whoever ran the source can run the new file the same way.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from npubridge.ir.gradients import define_gradient
from npubridge.ir.ops.spec import Builtin, Layout, OpSpec, define, require
from npubridge.ir.tensor import Array, Quant, Shape, Tensor, constant
from npubridge.tflite.model import omitted

_TANH = 4
# The integer kernel needs a power of two in this range as the cell's scale.
_CELL_EXPONENTS = (-15, -9)


@dataclass(frozen=True, eq=False)
class Layer:
    """Constants for the input gate, the forget gate, the candidate and the output gate."""

    weights: Sequence[Tensor]
    recurrent: Sequence[Tensor]
    biases: Sequence[Tensor]
    time_major: bool
    cell_clip: float
    cell_scale: float | None  # the source's, if it is quantized


def _shape(x: Shape, layer: Layer) -> Shape:
    units = layer.biases[0].size
    shapes = [t.shape for t in (*layer.weights, *layer.recurrent, *layer.biases)]
    wanted = [(units, x[-1])] * 4 + [(units, units)] * 4 + [(units,)] * 4
    require(len(x) == 3 and shapes == wanted, f"the LSTM's weights do not fit {list(x)}")
    return (*x[:2], units)


def _joined(layer: Layer) -> list[Array]:
    parts = (layer.weights, layer.recurrent, layer.biases)
    return [np.concatenate([tensor.value for tensor in gates]) for gates in parts]


def _steps(x: Array, layer: Layer) -> Iterator[tuple[Array, ...]]:
    """At each time: the four gates, the cell before and after, and the result."""
    weights, recurrent, bias = _joined(layer)
    time_axis, clip = int(not layer.time_major), layer.cell_clip or math.inf
    hidden = cell = np.zeros((x.shape[1 - time_axis], recurrent.shape[1]), np.float32)
    for projected in np.moveaxis(x, time_axis, 0) @ weights.T + bias:
        totals = np.split(projected + hidden @ recurrent.T, 4, -1)
        admit, keep, _, show = (1 / (1 + np.exp(-total)) for total in totals)
        new, old = np.tanh(totals[2]), cell
        cell = np.clip(keep * old + admit * new, -clip, clip)
        yield admit, keep, new, show, old, cell, (hidden := show * np.tanh(cell))


def _evaluate(x: Array, layer: Layer) -> Array:
    return np.stack([step[-1] for step in _steps(x, layer)], int(not layer.time_major))


def _gradient(op: Tensor, index: int, xs: Sequence[Array], y: Array, g: Array) -> Array:
    layer = op.attrs["layer"]
    (weights, recurrent, _), time_axis = _joined(layer), int(not layer.time_major)
    steps, sent = list(_steps(xs[0], layer)), []
    to_hidden = to_cell = np.zeros_like(steps[0][-1])
    for step, own in zip(steps[::-1], np.moveaxis(g, time_axis, 0)[::-1], strict=True):
        admit, keep, new, show, old, cell, hidden = step
        to_hidden = to_hidden + own
        to_cell = to_cell + to_hidden * show * (1 - np.tanh(cell) ** 2)
        to_cell = to_cell * (np.abs(cell) < (layer.cell_clip or math.inf))
        slopes = (new * admit * (1 - admit), old * keep * (1 - keep), admit * (1 - new * new))
        totals = np.concatenate(
            [*(to_cell * slope for slope in slopes), to_hidden * hidden * (1 - show)], -1
        )
        sent.append(totals @ weights)
        to_hidden, to_cell = totals @ recurrent, to_cell * keep
    return np.stack(sent[::-1], time_axis)


def _int8_weights(weight: Tensor) -> Tensor:
    """At the source's scale, if that is one number that int8 can hold the values in."""
    scale = float(np.abs(weight.value).max()) / 127 or 1.0
    if weight.steps is not None and weight.steps.min() == weight.steps.max() > 0.99 * scale:
        scale = float(weight.steps.max())
    quant = Quant("int8", scale)
    return constant(quant.encode(weight.value), quant)


def _int32_bias(bias: Tensor, x: Quant, weight: Tensor) -> Tensor:
    assert weight.quant is not None
    scale = x.scale * weight.quant.scale
    values = np.clip(np.rint(bias.value.astype(np.float64) / scale), -(2**30), 2**30)
    return constant(values.astype(np.int32), Quant("int32", scale))


def _scratch(kind: str, shape: Shape, quant: Quant | None) -> Tensor:
    return replace(constant(np.zeros(shape, quant.dtype if quant else "float32"), quant), op=kind)


def _encode(op: Tensor) -> Builtin:
    x, layer = op.inputs[0], op.attrs["layer"]
    weights, biases = [*layer.weights, *layer.recurrent], layer.biases
    cell, intermediates = None, []
    if x.quant is not None:
        weights = [_int8_weights(weight) for weight in weights]
        biases = [_int32_bias(t, x.quant, w) for t, w in zip(biases, weights, strict=False)]
        exponent = math.ceil(math.log2(min(layer.cell_clip or math.inf, 2**15) / 2**15))
        cell = Quant("int16", layer.cell_scale or 2.0 ** int(np.clip(exponent, *_CELL_EXPONENTS)))
        # The kernel reads the scales of the four gates and of the hidden state from these.
        gate = Quant("int16", 2.0**-12)
        intermediates = [_scratch("intermediate", (0,), q) for q in (*[gate] * 4, op.quant)]
    state_shape = (op.shape[layer.time_major], op.shape[2])
    states = [_scratch("variable", state_shape, quant) for quant in (op.quant, cell)]
    peepholes, projection, norms = ([omitted()] * count for count in (3, 2, 4))
    return Builtin(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [x, *weights, *peepholes, *biases, *projection, *states, *norms, *intermediates],
        1,
        "UnidirectionalSequenceLSTMOptions",
        {
            "fusedActivationFunction": _TANH,
            "cellClip": layer.cell_clip,
            "timeMajor": layer.time_major,
        },
    )


def _macs(op: Tensor) -> int:
    return 4 * op.size * (op.inputs[0].shape[2] + op.shape[2])


# The result is also the state that the next step reads, so its range must not be cut to what the
# following ops need: it is the source's own, or else all that tanh can give.
for _name, _output in (("lstm", Quant("int8", 1 / 128)), ("quantized_lstm", None)):
    define(
        OpSpec(
            _name,
            _shape,
            _evaluate,
            Layout.FIXED,
            _encode,
            {"int8": 1},
            fixed_output=_output,
            macs=_macs,
        )
    )
    define_gradient(_name, _gradient)
