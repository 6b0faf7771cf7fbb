"""The short-time Fourier transform and its inverse, checked against PyTorch's."""

import numpy as np
import torch

import restride as rs

SIZE, HOP = 400, 160
WINDOW = np.hanning(SIZE + 1)[:-1]


@rs.fuse
def frames_of(signal):
    return rs.unfold(signal, SIZE, HOP, padding=SIZE // 2, mode="reflect") * WINDOW


@rs.fuse
def overlap_add(frames, length):
    """The window was applied once already, so the divisor is the sum of its squares: this is no weighted mean."""
    ones = rs.broadcast_to(rs.lazy(1.0), frames.shape[-2:])
    grid = {"size": length, "stride": HOP, "padding": SIZE // 2}
    return rs.fold(frames, weights=WINDOW, **grid) / rs.fold(ones, weights=WINDOW * WINDOW, **grid)


def stft(signal):
    return np.fft.rfft(frames_of(signal))


def istft(spectrum, length):
    return overlap_add(np.fft.irfft(spectrum, SIZE), length)


def main():
    time = np.arange(16_037) / 16_000
    signal = np.stack([np.sin(2 * np.pi * 1500 * time**2), np.random.default_rng(0).standard_normal(len(time))])
    settings = {"n_fft": SIZE, "hop_length": HOP, "window": torch.from_numpy(WINDOW)}

    spectrum = stft(signal)
    theirs = torch.stft(torch.from_numpy(signal), return_complex=True, **settings)
    np.testing.assert_allclose(spectrum, theirs.mT.numpy(), atol=1e-10)
    np.testing.assert_allclose(istft(spectrum, len(time)), signal, atol=1e-10)

    # A changed spectrum belongs to no signal, so only the right inverse agrees on it.
    spectrum[..., 40:] = 0
    filtered = istft(spectrum, len(time))
    expected = torch.istft(torch.from_numpy(spectrum).mT, length=len(time), **settings).numpy()
    np.testing.assert_allclose(filtered, expected, atol=1e-10)
    print(f"{spectrum.shape[1]} frames; largest difference from torch.istft {np.abs(filtered - expected).max():.1e}")


if __name__ == "__main__":
    main()
