"""Operands at the edges of each dtype, and comparisons of results bit by bit or in units of the last place."""

import ml_dtypes
import numpy as np

from restride import ops
from restride.frontend.tensor import call

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64")]
REALS = [np.dtype(bool), *INTEGERS, *FLOATS]


def ufunc(name, *operands, **options):
    return call(ops.ufunc, name, *operands, **options)


def edges(dtype):
    """Values at which operations are known to go wrong, and a few ordinary ones."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "c":
        parts = np.array([0, -0.0, 1.5, -3, np.inf, np.nan], f"f{dtype.itemsize // 2}")
        return np.stack(pairs(parts, parts), -1).view(dtype)[:, 0]
    if dtype.kind in "iu":
        limits, bits = np.iinfo(dtype), 8 * dtype.itemsize
        sizes = [0, 1, 2, 3, 7, 100, bits - 1, bits, bits + 1, limits.max // 3, limits.max - 1, limits.max, 2**53 + 1]
        return np.array([v for v in {*sizes, *[-v for v in sizes], limits.min} if limits.min <= v <= limits.max], dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7.3, 1000, info.max, np.inf]
    return np.array([*[sign * float(size) for size in sizes for sign in (1, -1)], np.nan]).astype(dtype)


def random_bits(rng, dtype, count):
    """Every magnitude alike. NaNs are made quiet, since libraries differ on the others."""
    values = rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        return np.where(values != values, np.array(np.nan).astype(values.dtype), values)


def pairs(a, b):
    return np.repeat(a, len(b)), np.tile(b, len(a))


def assert_same(actual, expected, *context, zeros=True):
    """Equal bits, but that one NaN is as good as another. Without `zeros`, so is one zero."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    if expected.dtype.kind == "c":
        assert_same(actual.real, expected.real, *context, zeros=zeros)
        return assert_same(actual.imag, expected.imag, *context, zeros=zeros)
    same = (actual == expected) | ((actual != actual) & (expected != expected))
    if zeros and expected.dtype in FLOATS:
        same &= (np.signbit(actual) == np.signbit(expected)) | (expected != expected)
    assert same.all(), (*context, np.argwhere(~same)[:4].tolist(), actual[~same][:4], expected[~same][:4])


def ulps(actual, exact):
    """The error of each element in units of the last place. A wrong NaN, infinity or sign of zero is infinite."""
    info = ml_dtypes.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        wide = actual.astype(np.float64).astype(exact.dtype)
        rounded = exact.astype(np.float64).astype(actual.dtype).astype(np.float64)
        exponent = np.maximum(np.frexp(exact)[1] - 1, info.minexp)
        error = np.abs(wide - exact) / np.ldexp(np.ones_like(exact), exponent - info.nmant)
    error = np.where((exact == 0) & ((wide != 0) | (np.signbit(wide) != np.signbit(exact))), np.inf, error)
    special = (np.isnan(wide) & np.isnan(exact)) | (np.isinf(wide) & (wide == rounded))
    return np.where(special, 0, np.nan_to_num(error, nan=np.inf, posinf=np.inf))
