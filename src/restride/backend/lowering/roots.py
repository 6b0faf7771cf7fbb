"""The cube root, without a division. Its inverse is guessed from the bits, and improved by two binomial series."""

import math

import numpy as np

from restride._support.dtypes import FLOAT32
from restride.backend.lowering.floats import absolute, fraction_bits, horner, multiply_add, with_sign_of
from restride.backend.lowering.writer import INT32, UINT32, Value, where

_LOGARITHM_GAP = 0.0499  # about how far a float's bits, read as a number, lie below its biased logarithm
_SUBNORMAL_SCALE = 2.0**18  # its cube makes any subnormal float normal

# (1 - e) ** (-1 / 3) and (1 - e) ** (-2 / 3) are 1 + e P(e).
_ONE_THIRD = (1 / 3, 2 / 9, 14 / 81)
_TWO_THIRDS = {4: (2 / 3,), 8: (2 / 3, 5 / 9, 40 / 81)}


def _rough_inverse(x: Value) -> Value:
    """Within 4% of `x ** (-1 / 3)`. The leading 32 bits are divided by 3 as a float, which vectors do quickly."""
    low_bits = 8 * x.dtype.itemsize - 32
    high = (x.bits >> low_bits if low_bits else x.bits).to(INT32).to(FLOAT32)
    one = (int(np.finfo(x.dtype).maxexp) - 1 - _LOGARITHM_GAP) * 2 ** (fraction_bits(x) - low_bits)
    guess = multiply_add(high, -1 / 3, one * 4 / 3).to(INT32).to(UINT32).to(x.bits.dtype)
    return (guess << low_bits if low_bits else guess).view(x.dtype)


def cbrt(x: Value) -> Value:
    size = absolute(x)
    subnormal = size < float(np.finfo(x.dtype).tiny)
    size = where(subnormal, size * _SUBNORMAL_SCALE**3, size)
    inverse = _rough_inverse(size)
    missed = multiply_add(-(size * inverse), inverse * inverse, 1)
    inverse = multiply_add(inverse * missed, horner(missed, _ONE_THIRD), inverse)
    root = size * inverse * inverse
    missed = multiply_add(-root, inverse, 1)
    root = multiply_add(root * missed, horner(missed, _TWO_THIRDS[x.dtype.itemsize]), root)
    return with_sign_of(where(size < math.inf, where(subnormal, root * (1 / _SUBNORMAL_SCALE), root), size), x)
