"""Resizing by its definition: a dense matrix for each axis, filled cell by cell from exact fractions."""

import math
from fractions import Fraction

import numpy as np

HALF = Fraction(1, 2)


def position(index, size, count, coordinates):
    if coordinates == "align_corners":
        return Fraction(index * (size - 1), max(count - 1, 1))
    return Fraction(index * size, count) if coordinates == "asymmetric" else (index + HALF) * size / count - HALF


def nearest(x, size, axes, coordinates):
    shift = 0 if coordinates == "asymmetric" else HALF
    for axis, count in zip(axes, size):
        x = x.take([math.floor(position(i, x.shape[axis], count, coordinates) + shift) for i in range(count)], axis)
    return x


def _weight(method, d):
    d = abs(d)
    if method == "linear":
        return max(1 - d, 0)
    if method == "cubic":
        return 1.5 * d**3 - 2.5 * d**2 + 1 if d <= 1 else -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2 if d < 2 else 0
    if d >= 3 or d == int(d):
        return int(d == 0)
    return 3 * math.sin(math.pi * d) * math.sin(math.pi * d / 3) / (math.pi * d) ** 2


def matrix(size, count, method, antialias=False, coordinates="half_pixel"):
    if method == "nearest":
        return nearest(np.eye(size), [count], [0], coordinates)
    ratio, rows = Fraction(size, count), np.zeros((count, size))
    stretch = max(ratio, 1) if antialias else 1
    for i in range(count):
        centre = position(i, size, count, coordinates)
        for j in range(max(int(centre - 4 * max(ratio, 1)), 0), min(int(centre + 4 * max(ratio, 1)) + 1, size)):
            overlap = max(min((i + 1) * ratio, j + 1) - max(i * ratio, j), 0) if method == "area" else None
            rows[i, j] = _weight(method, (j - centre) / stretch) if overlap is None else overlap
    return rows / rows.sum(1, keepdims=True)


def resize(x, size, axis, method="linear", **options):
    """In float64 or complex128, with no rounding."""
    x = x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
    for each, count in zip(axis, size):
        x = np.moveaxis(np.tensordot(matrix(x.shape[each], count, method, **options), x, (1, each)), 0, each)
    return x


def random_call(rng, shape, longest=40):
    axes = rng.sample(range(len(shape)), rng.randint(1, min(len(shape), 3)))
    return {
        "size": [rng.choice([1, shape[a], rng.randint(1, longest), rng.randint(1, 2 * shape[a])]) for a in axes],
        "axis": axes,
        "method": rng.choice(["nearest", "linear", "linear", "cubic", "lanczos", "area"]),
        "antialias": rng.random() < 0.5,
        "coordinates": rng.choice(["half_pixel", "half_pixel", "align_corners", "asymmetric"]),
    }


def assert_close(result, x, call):
    """`result` is the resize of `x`, within the rounding of its dtype."""
    exact = resize(x, **call)
    assert (result.shape, result.dtype.name) == (exact.shape, x.dtype.name)
    wide = result.dtype.name in ("float64", "complex128", "int32", "uint32", "int64", "uint64")
    error = (1e-13 if wide else 2e-6) * abs(x.astype(exact.dtype)).max(initial=1)
    if result.dtype.kind in "iu":
        exact, error = exact.clip(np.iinfo(result.dtype).min, np.iinfo(result.dtype).max), error + 0.5
    elif result.dtype.itemsize == 2:
        error += abs(exact) / 256
    assert (abs(result.astype(exact.dtype) - exact) <= error).all()
