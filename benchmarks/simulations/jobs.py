"""Each kernel with arguments that take about a given number of bytes in all."""

import numpy as np

from benchmarks.simulations import kernels


def _random(*shape, dtype=np.float64):
    return np.random.default_rng(sum(shape)).random(shape, dtype)


def _fields(count, *shape):
    return [_random(*shape) * (1 + n / 8) for n in range(count)]


def _side(size, arrays, rank, itemsize=8):
    return round((size / arrays / itemsize) ** (1 / rank))


def _ocean(size, arrays):
    n = _side(size * 4, arrays, 3)
    return n, n + 3, n // 4


def _ocean_mixing(size):
    shape = _ocean(size, 19)
    wet, widths = (_random(*shape) < 0.8).astype(float), [0.5 + _random(n) for n in shape]
    return [wet, *_fields(2, *shape, 3), *widths, _random(*shape), *_fields(2, *shape, 2, 2), *_fields(3, *shape)]


def _turbulence(size):
    shape = _ocean(size, 9)
    wet, bottom = (_random(*shape) < 0.8).astype(float), (_random(*shape[:2]) * shape[2] / 2).astype(int)
    u, v, kappa, forcing, length = _fields(5, *shape)
    widths = 1 + _random(shape[0]), 1 + _random(shape[2])
    return [_random(*shape, 3), u - 0.5, v - 0.5, wet, kappa, forcing, length + 1, *widths, bottom]


def _diffusion(size):
    n, m, levels = _ocean(size, 3)
    return [_random(n + 4, m + 4, levels), *_fields(2, n, m, levels)]


def _sweep(size):
    n, m, levels = _ocean(size, 3)
    return [*_fields(2, n, m, levels), _random(n + 1, m, levels)]


def _plane(size):
    n = _side(size, 5, 2)
    return np.linspace(-2, 0.5, n) + 1j * np.linspace(-1.25, 1.25, n)[:, None]


def _bodies(size):
    n = _side(size, 5, 2)
    return [*_fields(2, n, 3), _random(n, 1) / n]


def _steps(size, in_cache, beyond):
    return in_cache if size < 1e8 else beyond


JOBS = {
    "equation of state": (kernels.equation_of_state, lambda size: _fields(3, _side(size, 4, 1))),
    "ocean mixing": (kernels.ocean_mixing, _ocean_mixing),
    "turbulence": (kernels.turbulence, _turbulence),
    "Jacobi": (kernels.jacobi, lambda size: [*_fields(2, *[_side(size, 2, 2)] * 2), _steps(size, 40, 8)]),
    "heat in 3-D": (kernels.heat_in_3d, lambda size: [*_fields(2, *[_side(size, 2, 3)] * 3), _steps(size, 24, 4)]),
    "FDTD": (kernels.fdtd, lambda size: [*_fields(3, *[_side(size, 3, 2)] * 2), _random(_steps(size, 48, 8))]),
    "cavity flow": (
        kernels.cavity_flow,
        lambda size: [*[np.zeros([_side(size, 6, 2)] * 2) for _ in range(3)], _steps(size, 4, 1), _steps(size, 50, 20)],
    ),
    "horizontal diffusion": (kernels.horizontal_diffusion, _diffusion),
    "softmax": (kernels.softmax, lambda size: [_random(_side(size, 2 * 64 * 250, 1, 4), 64, 250, dtype=np.float32)]),
    "sweep": (kernels.sweep, _sweep),
    "Floyd-Warshall": (
        kernels.floyd_warshall,
        lambda size: [(_random(*[_side(size, 1, 2, 4)] * 2) * 999).astype(np.int32), _steps(size, 100, 8)],
    ),
    "Mandelbrot": (kernels.mandelbrot, lambda size: [_plane(size), _steps(size, 40, 8)]),
    "n-body": (kernels.n_body, lambda size: [*_bodies(size), _steps(size, 10, 2)]),
}
