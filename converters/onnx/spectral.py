"""Fourier transforms, their windows and the mel matrix. A last axis of 2 holds complex numbers."""

import numpy as np

from npubridge.converters.common.operands import number, positions
from npubridge.converters.onnx.operands import onnx_op
from npubridge.frontend.graph import Node
from npubridge.frontend.readers.onnx_tensors import element_type
from npubridge.ir.arranger import MAX_INDICES, positive_axis
from npubridge.ir.builder import Builder
from npubridge.ir.emitter import check_size
from npubridge.ir.ops.spec import require
from npubridge.ir.shuffle import smaller_factor
from npubridge.ir.tensor import Array, Tensor

# The weights of cos(0), cos(x) and cos(2x) over one period.
_WINDOWS = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}
# A longer DFT is factored, since its matrix grows with the square of its length.
_LONGEST_MATRIX = 512
_MAX_MATRIX = 2**25


@onnx_op(*_WINDOWS)
def cosine_window(
    b: Builder, size: Tensor, *, periodic: int = 1, output_datatype: int = 1, node: Node
) -> Tensor:
    count = number(size)
    period = count if periodic else count - 1
    require(period > 0, f"a window cannot have {count} elements")
    angles = positions(b, count).value * (2 * np.pi / period)
    values = sum(w * np.cos(k * angles) for k, w in enumerate(_WINDOWS[node.op_type]))
    return b.cast(b.constant(values), element_type(output_datatype).name)


@onnx_op("MelWeightMatrix")
def mel_weight_matrix(
    b: Builder,
    num_mel_bins: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lower_edge_hertz: Tensor,
    upper_edge_hertz: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners lie on whole bins, evenly spaced in mels."""
    bands, length, rate = map(number, (num_mel_bins, dft_length, sample_rate))
    edges = number(lower_edge_hertz), number(upper_edge_hertz)
    fits = min(bands, length, rate) > 0 and 0 <= edges[0] < edges[1] <= rate / 2
    require(fits, f"{bands} bands from {edges[0]} to {edges[1]} Hz do not fit a rate of {rate}")
    check_size((length // 2 + 1, bands), MAX_INDICES)
    low, high = np.log1p(np.divide(edges, 700))
    hertz = 700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False))
    corners = np.floor((length + 1) * hertz / rate)
    past_peak = np.arange(length // 2 + 1)[:, None] - corners[1:-1]
    widths = np.maximum(np.diff(corners), 1)
    weights = 1 - np.abs(past_peak) / np.where(past_peak < 0, widths[:-1], widths[1:])
    return b.cast(b.constant(np.maximum(weights, 0)), element_type(output_datatype).name)


@onnx_op("STFT")
def stft(
    b: Builder,
    signal: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    """A convolution with the windowed Fourier basis, at a stride of one hop.

    NPUs have only small strides, so each hop's samples become channels and the stride becomes 1.
    """
    # PyTorch leaves out the last axis of a real signal.
    signal = b.unsqueeze(signal, [2]) if signal.rank == 2 else signal
    require(signal.rank == 3, f"{list(signal.shape)} is no batch of signals")
    batch, samples, parts = signal.shape
    _check_parts(signal, real_only=bool(onesided))
    length = number(frame_length) if frame_length else window.size if window else samples
    hop = number(frame_step)
    fits = hop > 0 and 0 < length <= samples and (window is None or window.shape == (length,))
    require(fits, f"frames of {length} at a step of {hop} do not fit the signal or the window")
    frames, bins = (samples - length) // hop + 1, length // 2 + 1 if onesided else length
    hop = hop if frames > 1 else length
    taps = -(-length // hop)

    basis = b.constant(_basis(length, length, parts, bins, 2, sign=-1))
    basis = basis if window is None else b.mul(basis, b.reshape(window, (-1, 1, 1, 1)))
    basis = b.pad(basis, [(0, taps * hop - length), (0, 0), (0, 0), (0, 0)])
    kernel = b.transpose(b.reshape(basis, (taps, hop * parts, 2 * bins)), (2, 1, 0))
    hops = b.reshape(_fitted(b, signal, (frames - 1 + taps) * hop), (batch, -1, hop * parts))
    spectra = b.move_axis(b.conv(b.move_axis(hops, 2, 1), kernel), 1, 2)
    return b.reshape(spectra, (batch, frames, bins, 2))


@onnx_op("DFT")
def dft(
    b: Builder,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Node,
) -> Tensor:
    default = -2 if node.opset >= 20 else 1
    along = positive_axis(default if axis is None else number(axis), x.rank)
    require(along < x.rank - 1, "the last axis holds the parts of complex numbers")
    _check_parts(x, real_only=bool(onesided and not inverse))
    to_real, x = bool(onesided and inverse), b.move_axis(x, along, -2)
    given = x.shape[-2]
    length = number(dft_length) if dft_length else 2 * (given - 1) if to_real else given
    require(length > 0, f"a transform cannot have the length {length}")
    check_size([length], MAX_INDICES)
    half = length // 2 + 1
    rows = _fitted(b, b.reshape(x, (-1, *x.shape[-2:])), min(given, half if to_real else length))
    if to_real:
        # Each bin also stands for its mirror image, unless it is its own.
        mirrored = 2 * np.arange(rows.shape[1])[:, None] % length != 0
        rows = b.mul(rows, 1.0 + mirrored)
    bins = half if onesided and not inverse else length
    result = _transform(b, rows, length, bins, 1 if to_real else 2, sign=1 if inverse else -1)
    result = b.div(result, length) if inverse else result
    return b.move_axis(b.reshape(result, (*x.shape[:-2], *result.shape[1:])), -2, along)


def _transform(b: Builder, x: Tensor, length: int, bins: int, parts: int, sign: int) -> Tensor:
    """The first `bins` results for x, [signals, samples, parts], which zeros extend to `length`."""
    signals, samples, given_parts = x.shape
    outer = smaller_factor(length)
    if length <= _LONGEST_MATRIX or outer == 1:
        basis = _basis(length, samples, given_parts, bins, parts, sign).reshape(-1, bins * parts)
        return b.reshape(b.matmul(b.reshape(x, (signals, -1)), basis), (signals, bins, parts))
    # Cooley and Tukey: transform the columns of an [outer, inner] table, turn each element by an
    # angle of its own, and transform the rows.
    inner = length // outer
    table = b.reshape(_fitted(b, x, length), (signals, outer, inner, given_parts))
    columns = b.reshape(b.move_axis(table, 1, 2), (-1, outer, given_parts))
    table = b.reshape(_transform(b, columns, outer, outer, 2, sign), (signals, inner, outer, 2))
    angles = _angles(length, inner, outer, sign)[..., None]
    crossed = b.mul(b.take(table, [1, 0], -1), np.sin(angles) * [-1, 1])
    rows = b.move_axis(b.add(b.mul(table, np.cos(angles)), crossed), 1, 2)
    rows = _transform(b, b.reshape(rows, (-1, inner, 2)), inner, -(-bins // outer), parts, sign)
    table = b.move_axis(b.reshape(rows, (signals, outer, -1, parts)), 1, 2)
    return _fitted(b, b.reshape(table, (signals, -1, parts)), bins)


def _angles(length: int, samples: int, bins: int, sign: int) -> Array:
    check_size((samples, bins), _MAX_MATRIX)
    return np.outer(np.arange(samples), np.arange(bins)) % length * (sign * 2 * np.pi / length)


def _basis(length: int, samples: int, given_parts: int, bins: int, parts: int, sign: int) -> Array:
    """The transform in real numbers, as [samples, given parts, bins, parts]."""
    angles = _angles(length, samples, bins, sign)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    turns = [(cos, sin), (-sin, cos)][:given_parts]
    return np.stack([np.stack(turn[:parts], -1) for turn in turns], 1)


def _fitted(b: Builder, x: Tensor, samples: int) -> Tensor:
    """[signals, samples, parts], cropped or extended with zeros."""
    return b.pad(x, [(0, 0), (0, samples - x.shape[1]), (0, 0)])


def _check_parts(x: Tensor, *, real_only: bool) -> None:
    require(x.shape[-1] in (1, 2), f"the last axis of {list(x.shape)} must have extent 1 or 2")
    require(x.shape[-1] == 1 or not real_only, "a one-sided spectrum needs a real signal")
