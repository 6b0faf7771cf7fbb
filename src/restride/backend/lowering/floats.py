"""The exact operations on floats that no single hardware step gives, and the pieces that polynomials are built from."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from restride.backend.lowering.writer import Operand, Value, where


def fraction_bits(x: Value) -> int:
    return int(np.finfo(x.dtype).nmant)


def _sign_mask(x: Value) -> int:
    return 1 << 8 * x.dtype.itemsize - 1


def absolute(x: Value) -> Value:
    return (x.bits & _sign_mask(x) - 1).view(x.dtype)


def with_sign_of(magnitude: Value, x: Value) -> Value:
    """`magnitude`, negated where the sign bit of `x` is set."""
    return (magnitude.bits ^ (x.bits & _sign_mask(x))).view(x.dtype)


def copysign(a: Value, b: Value) -> Value:
    return with_sign_of(absolute(a), b)


def signbit(x: Value) -> Value:
    return x.bits > _sign_mask(x) - 1


def sign(x: Value) -> Value:
    return where(x > 0, x.like(1), where(x < 0, -1, x + 0))


def at_most(x: Value, limit: float) -> Value:
    """A minimum that keeps a NaN in `x`, in the form that is one instruction."""
    return where(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    return where(x < limit, limit, x)


def multiply_add(a: Value, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once where the hardware can. No formula may depend on that."""
    return a.op("multiply_add", b, c)


def product_error(a: Value, b: Operand, rounded: Value) -> Value:
    """`a * b - rounded`, with no rounding of the product. It is slow on a processor without a fused multiply-add."""
    return a.op("fused_multiply_add", b, -rounded)


def horner(x: Value, coefficients: Sequence[Operand]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, coefficient)
    return total


def polynomial(x: Value, by_size: Mapping[int, Sequence[float]], *lowest: float) -> Value:
    """One of the polynomials in `coefficients.py`, with the coefficients `lowest` put before its own."""
    return horner(x, (*lowest, *by_size[x.dtype.itemsize]))


def leading(x: Value, count: int) -> Value:
    """The first `count` significant bits. A product of such values is exact if their counts fit in the type."""
    return (x.bits & 2 * _sign_mask(x) - (1 << fraction_bits(x) + 1 - count)).view(x.dtype)


def _floored(a: Value, b: Value) -> tuple[Value, Value]:
    """The remainder of the truncated quotient, and whether the floored quotient is one less than that."""
    rest = a.op("fmod", b)
    return rest, where(b < 0, rest > 0, rest < 0)


def remainder(a: Value, b: Value) -> Value:
    rest, lower = _floored(a, b)
    return copysign(where(lower, rest + b, rest), b)


def floor_divide(a: Value, b: Value) -> Value:
    """Python's quotient, which agrees with the remainder even where `a / b` rounds up to a whole number."""
    rest, lower = _floored(a, b)
    nearly = (a - rest) / b
    nearly = where(lower, nearly - 1, nearly)
    below = nearly.op("floor")
    whole = where(nearly - below > 0.5, below + 1, below)
    return where(b.equals(0), a / b, where(nearly.equals(0), with_sign_of(with_sign_of(a.like(0), a), b), whole))


def hypot(a: Value, b: Value) -> Value:
    """Both sides are scaled by a power of two where their squares would overflow or vanish."""
    a, b = absolute(a), absolute(b)
    limit, shift = (2.0**45, 2.0**90) if a.dtype.itemsize == 4 else (2.0**400, 2.0**600)
    huge, tiny = a + b > limit, a + b < 1 / limit
    there = where(huge, 1 / shift, where(tiny, shift, a.like(1)))
    back = where(huge, shift, where(tiny, 1 / shift, a.like(1)))
    x, y = a * there, b * there
    return where(a.equals(math.inf) | b.equals(math.inf), math.inf, multiply_add(x, x, y * y).op("sqrt") * back)
