"""`correlate` and `warp` by their definitions, in float64 and with index arithmetic."""

import itertools

import numpy as np


def _cells(index, extent, mode):
    """Which cell a pad puts at each index, and whether there is one."""
    if mode in ("constant", "edge"):
        return index.clip(0, extent - 1), (mode == "edge") | ((index >= 0) & (index < extent))
    line = np.arange(extent)
    period = np.concatenate([line, {"wrap": line[:0], "symmetric": line[::-1], "reflect": line[-2:0:-1]}[mode]])
    return period[index % len(period)], np.True_


def _read(x, indices, mode, fill):
    """From the first axes of `x`."""
    cells, inside = zip(*[_cells(index, extent, mode) for index, extent in zip(indices, x.shape)])
    values = x[cells]
    values[~np.broadcast_to(np.all(inside, axis=0), indices[0].shape)] = fill
    return values


def _in_dtype(total, dtype):
    if dtype.kind in "iu":
        total = np.rint(total).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return total.astype(dtype)


def _wide(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def correlate(x, weights, axis, mode="constant", fill=0):
    first = range(len(axis))
    moved, total = np.moveaxis(_wide(x), axis, first), 0
    grid = np.indices(moved.shape[: len(axis)])
    for place in np.ndindex(weights.shape):
        indices = [index + at - extent // 2 for index, at, extent in zip(grid, place, weights.shape)]
        total = total + float(weights[place]) * _read(moved, indices, mode, fill)
    return _in_dtype(np.moveaxis(total, first, axis), x.dtype)


def positions(matrix, size):
    products = np.tensordot(matrix, np.stack([*np.indices(size), np.ones(size)]), 1)
    return products[:-1] / products[-1]


def _kernel(distance, method):
    d = abs(distance)
    if method == "linear":
        return 1 - d
    return np.where(d <= 1, 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2)


def warp(x, coordinates, axis, method="linear", mode="constant", fill=0):
    first = range(len(axis))
    if method == "nearest":
        result = _read(np.moveaxis(x, axis, first), np.floor(coordinates + 0.5).astype(int), mode, fill)
        return np.moveaxis(result, first, axis)
    moved, total, reach = np.moveaxis(_wide(x), axis, first), 0, 1 if method == "linear" else 2
    for offsets in itertools.product(range(1 - reach, reach + 1), repeat=len(axis)):
        indices = np.stack([np.floor(row).astype(int) + offset for row, offset in zip(coordinates, offsets)])
        weight = _kernel(indices - coordinates, method).prod(0)
        total = total + weight.reshape(weight.shape + (1,) * (x.ndim - len(axis))) * _read(moved, indices, mode, fill)
    return _in_dtype(np.moveaxis(total, first, axis), x.dtype)
