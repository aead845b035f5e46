import numpy as np
import pytest
from expectations import gives, refuses
from harness import check, normal, single


def parts(z):
    return np.stack([z.real, z.imag], -1)


@pytest.mark.parametrize("length", [1, 2, 7, 12, 31, 37, 64, 74, 400, 100_003])
def test_transforms_of_every_kind_of_length(length):
    real = normal(2, length).astype(np.float64)
    z = real + 1j * normal(2, length, seed=1)
    options = {"opset": 20, "tolerance": 1e-12}
    gives(parts(np.fft.fft(z)), "DFT", parts(z), **options)
    gives(parts(np.fft.ifft(z)), "DFT", parts(z), inverse=1, **options)
    half = parts(np.fft.rfft(real))
    gives(half, "DFT", real[..., None], onesided=1, **options)
    gives(real[..., None], "DFT", half, np.int64(length), onesided=1, inverse=1, **options)


@pytest.mark.parametrize("length", [3, 9, 16])
def test_a_signal_is_cut_or_padded(length):
    z = normal(5, 2) + 1j * normal(5, 2, seed=1)
    operands = parts(z), np.int32(length), np.int64(0)
    gives(parts(np.fft.fft(z, length, 0)), "DFT", *operands, opset=20)
    real = np.fft.irfft(z, length, 0)[..., None]
    gives(real, "DFT", *operands, onesided=1, inverse=1, opset=20)


def test_the_default_axis_changed_in_opset_20():
    x = normal(2, 3, 4, 1)
    gives(parts(np.fft.fft(x[..., 0], axis=1)), "DFT", x, opset=17)
    gives(parts(np.fft.fft(x[..., 0], axis=2)), "DFT", x, axis=2, opset=17)
    gives(parts(np.fft.fft(x[..., 0], axis=2)), "DFT", x, opset=20)


@pytest.mark.parametrize("shape", [(2, 50), (2, 50, 1)])
def test_stft_of_real_signals(shape):
    check(*single("STFT", normal(*shape), np.int64(7), normal(12), np.int64(12)))
    check(*single("STFT", normal(*shape), np.int64(7), None, np.int64(50), onesided=0))


def test_stft_of_a_complex_signal():
    z, window = normal(2, 20) + 1j * normal(2, 20, seed=1), normal(6)
    frames = np.lib.stride_tricks.sliding_window_view(z, 6, 1)[:, ::4]
    gives(parts(np.fft.fft(frames * window)), "STFT", parts(z), np.int64(4), window, onesided=0)


@pytest.mark.parametrize("op_type", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(op_type, periodic):
    check(*single(op_type, np.int32(9), periodic=periodic, output_datatype=11))


@pytest.mark.parametrize(("bands", "length"), [(80, 400), (40, 512), (10, 16)])
def test_mel_matrix(bands, length):
    sizes = np.int64([bands, length, 16000])
    check(*single("MelWeightMatrix", *sizes, np.float32(20), np.float32(7600)))


def test_bad_operands_are_refused():
    x, one = normal(1, 8, 1), np.int64(1)
    refuses("not 1 or 2", "DFT", normal(1, 8, 3))
    refuses("real signal", "DFT", normal(1, 8, 2), onesided=1)
    refuses("dft_length cannot be 0", "DFT", x, 0 * one)
    refuses("too short", "DFT", normal(1, 1, 2), onesided=1, inverse=1)
    refuses("last axis", "DFT", x, None, -one, opset=20)
    refuses("frame_step cannot be 0", "STFT", x, 0 * one)
    refuses("do not fit", "STFT", x, one, normal(9))
    refuses("window and frame", "STFT", x, one, normal(4), one)
    refuses("size cannot be -1", "HannWindow", -one)
    for rate, upper in [(8000, 9000), (0, 0), (-1, 10), (8000, np.nan)]:
        sizes = np.int64([4, 16, rate])
        refuses("sample rate", "MelWeightMatrix", *sizes, np.float32(0), np.float32(upper))
