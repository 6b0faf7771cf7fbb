"""Shallow water on a staggered grid, with a spectrum now and then."""

import numpy as np


def fluxes(h, u, v):
    return 0.5 * (h[1:] + h[:-1]) * u[1:-1], 0.5 * (h[:, 1:] + h[:, :-1]) * v[:, 1:-1]


def advance(h, u, v, dt=0.01):
    u[1:-1] -= dt * 9.81 * (h[1:] - h[:-1])
    v[:, 1:-1] -= dt * 9.81 * (h[:, 1:] - h[:, :-1])
    east, north = fluxes(h, u, v)
    h[1:-1, 1:-1] -= dt * (east[1:, 1:-1] - east[:-1, 1:-1] + north[1:-1, 1:] - north[1:-1, :-1])


def spectrum(h):
    return np.abs(np.fft.rfft2(h)).mean()


def main(n=900):
    y, x = np.ogrid[-1 : 1 : n * 1j, -1 : 1 : n * 1j]
    h, u, v = 1 + 0.1 * np.exp(-30 * (x * x + y * y)), np.zeros((n + 1, n)), np.zeros((n, n + 1))
    for step in range(250):
        advance(h, u, v)
        if step % 25 == 0:
            print(round(spectrum(h), 3))


main()
