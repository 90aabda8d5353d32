"""Fourier transforms, against numpy and ONNX Runtime."""

import numpy as np
import pytest

from tests.converters.onnx.cases import (
    assert_op,
    assert_refused,
    assert_same,
    converted,
    floats,
    one_op,
    parsed,
    run_file,
)
from tests.support import Net, on_npu, op_counts, snr


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1:].sum(-1)


def as_pairs(z):
    return np.stack([z.real, z.imag], -1)


@pytest.mark.parametrize(("length", "hop"), [(16, 4), (10, 3), (5, 7), (7, 1), (40, 9), (4, 4)])
@pytest.mark.parametrize(("parts", "onesided"), [(1, 1), (1, 0), (2, 0)])
def test_stft(length, hop, parts, onesided):
    signal, window = floats(2, 41, parts), floats(length)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(signal), length, 1)[:, ::hop]
    wanted = np.fft.fft(frames * window)[..., : length // 2 + 1 if onesided else None]
    (got,) = run_file(*one_op("STFT", signal, np.int64(hop), window, onesided=onesided))
    assert snr(as_pairs(wanted), got) > 110


def test_stft_without_a_window_of_a_signal_without_a_last_axis():
    assert_op("STFT", floats(2, 30), np.int64(4), None, np.int64(8))


@pytest.mark.parametrize("target", ["apu", "edgetpu", "ethos-u"])
def test_stft_is_one_convolution_on_an_npu(target):
    net = Net()
    window = net.HannWindow(np.int64(400))
    model = net.model(net.STFT(net.input(1, 1600, 1), np.int64(160), window))
    result = on_npu(model, target, io_layout="source")
    counts = op_counts(result)
    assert counts["CONV_2D"] == 1
    assert set(counts) <= {"CONV_2D", "PAD", "RESHAPE"}


# 600 and 1030 are factored; 521 is prime.
@pytest.mark.parametrize(
    ("given", "length"), [(6, 6), (5, 9), (9, 4), (600, 600), (700, 1030), (521, 521)]
)
@pytest.mark.parametrize(
    ("function", "parts"), [("fft", 1), ("fft", 2), ("ifft", 2), ("rfft", 1), ("irfft", 2)]
)
def test_dft(function, parts, given, length):
    x = floats(2, given, 3, parts)
    z = getattr(np.fft, function)(as_complex(x) if parts == 2 else x[..., 0], length, 1)
    modes = {"inverse": int(function[0] == "i"), "onesided": int("r" in function)}
    (got,) = run_file(*one_op("DFT", x, np.int64(length), np.int64(1), **modes))
    assert snr(z[..., None] if function == "irfft" else as_pairs(z), got) > 110


@pytest.mark.parametrize("opset", [17, 20])
def test_the_default_axis_depends_on_the_opset(opset):
    assert_op("DFT", floats(4, 4, 4, 1), opset=opset)


def test_a_dft_of_one_second_has_small_weights():
    model, feeds = one_op("DFT", x := floats(1, 16000, 1), onesided=1)
    assert len(converted(model).tflite) < 2**20
    assert snr(as_pairs(np.fft.rfft(x[..., 0])), run_file(model, feeds)[0]) > 110


@pytest.mark.parametrize("kind", ["Hann", "Hamming", "Blackman"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(kind, periodic):
    body = f"w = {kind}Window <periodic = {periodic}> (n) y = Mul(x, w)"
    assert_same(parsed(f"g (float[11] x) => (y) {{ {body} }}", n=11), {"x": floats(11)})


@pytest.mark.parametrize(("bands", "length"), [(8, 16), (40, 512), (80, 400)])
def test_mel_matrix(bands, length):
    model = parsed(
        f"""g (float[3,{length // 2 + 1}] x) => (y) {{
            mel = MelWeightMatrix(bands, length, rate, low, high)
            y = MatMul(x, mel)
        }}""",
        bands=bands,
        length=length,
        rate=16000,
        low=np.float32(20),
        high=np.float32(7600),
    )
    assert_same(model, {"x": floats(3, length // 2 + 1)})


def test_what_does_not_fit_is_refused():
    assert_refused("do not fit", "STFT", floats(1, 8, 1), np.int64(2), floats(9))
    assert_refused("real signal", "STFT", floats(1, 8, 2), np.int64(2), floats(4))
    assert_refused("last axis", "DFT", floats(1, 8, 3))
