"""The kernels that are short enough to rewrite, as parallel loops for Numba."""

import numpy as np
from numba import njit, prange

parallel = njit(parallel=True)


@parallel
def _relax(a, b):
    for i in prange(1, a.shape[0] - 1):
        for j in range(1, a.shape[1] - 1):
            b[i, j] = 0.2 * (a[i, j] + a[i, j - 1] + a[i, j + 1] + a[i + 1, j] + a[i - 1, j])


def jacobi(a, b, steps):
    for _ in range(steps):
        _relax(a, b)
        _relax(b, a)


@parallel
def _conduct(a, b):
    for i in prange(1, a.shape[0] - 1):
        for j in range(1, a.shape[1] - 1):
            for k in range(1, a.shape[2] - 1):
                twice = 2.0 * a[i, j, k]
                b[i, j, k] = (
                    0.125 * (a[i + 1, j, k] - twice + a[i - 1, j, k])
                    + 0.125 * (a[i, j + 1, k] - twice + a[i, j - 1, k])
                    + 0.125 * (a[i, j, k + 1] - twice + a[i, j, k - 1])
                    + a[i, j, k]
                )


def heat_in_3d(a, b, steps):
    for _ in range(steps):
        _conduct(a, b)
        _conduct(b, a)


@parallel
def fdtd(ex, ey, hz, source):
    rows, columns = hz.shape
    for value in source:
        ey[0, :] = value
        for i in prange(rows):
            for j in range(columns * (i > 0)):
                ey[i, j] -= 0.5 * (hz[i, j] - hz[i - 1, j])
            for j in range(1, columns):
                ex[i, j] -= 0.5 * (hz[i, j] - hz[i, j - 1])
        for i in prange(rows - 1):
            for j in range(columns - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])


@parallel
def softmax(x):
    result = np.empty_like(x)
    for i in prange(x.shape[0]):
        for j in range(x.shape[1]):
            powers = np.exp(x[i, j] - x[i, j].max())
            result[i, j] = powers / powers.sum()
    return result


@parallel
def sweep(tendency, u, wind):
    levels = u.shape[2]
    for i in prange(u.shape[0]):
        c, d = np.zeros(levels), np.zeros(levels)
        for j in range(u.shape[1]):
            own, d[-1] = u[i, j], 0.0
            for k in range(1, levels - 1):
                below = -0.25 * (wind[i + 1, j, k] + wind[i, j, k])
                above = 0.25 * (wind[i + 1, j, k + 1] + wind[i, j, k + 1])
                explicit = -0.5 * below * (own[k - 1] - own[k]) - 0.5 * above * (own[k + 1] - own[k])
                scale = 1.0 / (3.0 - 0.5 * below - 0.5 * above - c[k - 1] * 0.5 * below)
                c[k] = 0.5 * above * scale
                d[k] = (3.0 * own[k] + tendency[i, j, k] + explicit - d[k - 1] * 0.5 * below) * scale
            for k in range(levels - 2, -1, -1):
                d[k] -= c[k] * d[k + 1]
                tendency[i, j, k] = 0.15 * (d[k] - own[k])


@parallel
def floyd_warshall(path, count):
    for k in range(count):
        row = path[k].copy()
        for i in prange(path.shape[0]):
            first = path[i, k]
            for j in range(path.shape[1]):
                path[i, j] = min(path[i, j], first + row[j])


@parallel
def mandelbrot(c, steps):
    escapes = np.zeros(c.shape, np.int64)
    for i in prange(c.shape[0]):
        for j in range(c.shape[1]):
            z = 0j
            for index in range(steps):
                if abs(z) >= 2.0:
                    break
                escapes[i, j], z = index, z * z + c[i, j]
    return escapes


@parallel
def n_body(position, velocity, mass, steps):
    for _ in range(steps):
        for i in prange(len(mass)):
            x = y = z = 0.0
            for j in range(len(mass)):
                dx, dy, dz = (
                    position[j, 0] - position[i, 0],
                    position[j, 1] - position[i, 1],
                    position[j, 2] - position[i, 2],
                )
                pull = (dx * dx + dy * dy + dz * dz + 0.01) ** -1.5 * mass[j, 0]
                x, y, z = x + dx * pull, y + dy * pull, z + dz * pull
            velocity[i, 0] += 1e-3 * x
            velocity[i, 1] += 1e-3 * y
            velocity[i, 2] += 1e-3 * z
        position += 1e-3 * velocity
