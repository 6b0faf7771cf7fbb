"""`a * b + c` with a single rounding, on NumPy arrays. NumPy has no such function."""

import math
from fractions import Fraction

import numpy as np

from restride._support.dtypes import FLOAT32, FLOAT64, INT64, Array

_SPLITTER = 2.0**27 + 1
_ORDINARY = 2.0**400  # between this and its inverse, no part of a product overflows or is subnormal


def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """Half floats are computed in float32, and rounded again."""
    a, b, c = np.broadcast_arrays(a, b, c)
    with np.errstate(all="ignore"):
        if a.dtype == FLOAT64:
            return _of_doubles(a, b, c)
        exact_product = a.astype(FLOAT64) * b.astype(FLOAT64)
        return _sum_to_odd(exact_product, c.astype(FLOAT64)).astype(FLOAT32).astype(a.dtype, copy=False)


def _sum_and_error(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _sum_to_odd(a: Array, b: Array) -> Array:
    """A sum whose last bit records any loss, so that rounding it again gives what one rounding would."""
    total, error = _sum_and_error(a, b)
    is_inexact = np.abs(error) > 0
    overshot = is_inexact & ((error < 0) != (total < 0))
    return np.asarray((np.asarray(total).view(INT64) - overshot) | is_inexact).view(FLOAT64)


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * _SPLITTER
    head = scaled - (scaled - x)
    return head, x - head


def _of_doubles(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's emulation, and fractions where that would leave the range of floats."""
    product, (a_head, a_tail), (b_head, b_tail) = a * b, _halves(a), _halves(b)
    product_error = a_head * b_head - product + a_head * b_tail + a_tail * b_head + a_tail * b_tail
    total, error = _sum_and_error(product, c)
    has_product = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    result = np.where(has_product, np.where(np.isfinite(c), total + _sum_to_odd(error, product_error), c), total)
    is_extreme = (np.maximum(np.maximum(abs(a), abs(b)), abs(c)) > _ORDINARY) | (
        np.minimum(abs(a), abs(b)) < 1 / _ORDINARY
    )
    rare = has_product & np.isfinite(c) & is_extreme
    result[rare] = list(map(_by_fractions, a[rare].tolist(), b[rare].tolist(), c[rare].tolist()))
    return result


def _by_fractions(a: float, b: float, c: float) -> float:
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
