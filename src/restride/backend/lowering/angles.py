"""Sines, cosines and arctangents, within 4 ulp for every float32 and float64."""

import functools
import math
from fractions import Fraction

from restride._support.dtypes import FLOAT32, FLOAT64
from restride.backend.lowering import coefficients
from restride.backend.lowering.floats import absolute, multiply_add, polynomial, signbit, with_sign_of
from restride.backend.lowering.writer import Value, where

_FAR = 2.0**24
"""Below this, the number of quarter turns in an angle has so few bits that it multiplies each part of pi exactly."""


@functools.cache
def precise_pi() -> Fraction:
    """Pi to 1,250 binary places, by Machin's formula."""
    unit = 1 << 1280

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (unit // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(280))

    return Fraction(16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239), unit)


def _quarter_turn(*places: int) -> list[float]:
    """Parts that add up to pi / 2. Each but the last ends at one of the binary `places`."""
    rest, parts = precise_pi() / 2, []
    for place in places:
        parts.append(Fraction(round(rest * 2**place), 2**place))
        rest -= parts[-1]
    return [float(part) for part in (*parts, rest)]


def _sine(size: Value, quarters: int) -> Value:
    """The sine of an angle from 0 to `_FAR`, plus `quarters` quarter turns."""
    rest, rounder = size.to(FLOAT64), 1.5 * 2.0**52 + quarters
    rounded = multiply_add(rest, 2 / math.pi, rounder)  # the sum's low bits count quarter turns
    for part in _quarter_turn(28) if size.dtype == FLOAT32 else _quarter_turn(28, 52, 81):
        rest = multiply_add(rounded - rounder, -part, rest)
    rest, quadrant = rest.to(size.dtype), rounded.bits.to(size.bits.dtype)
    square = rest * rest
    sine = multiply_add(rest * square, polynomial(square, coefficients.SIN), rest)
    value = where((quadrant & 1).equals(0), sine, polynomial(square, coefficients.COS, 1))
    return with_sign_of(value, (quadrant << 8 * size.dtype.itemsize - 2).view(size.dtype))


def sin(x: Value) -> Value:
    size = absolute(x)
    return with_sign_of((size > _FAR).op("far_sin", size, _sine(size, 0)), x)


def cos(x: Value) -> Value:
    size = absolute(x)
    return (size > _FAR).op("far_cos", size, _sine(size, 1))


def _first_quadrant(ratio: Value, steep: Value) -> Value:
    """The angle whose tangent is `ratio`, at most 1, or where `steep`, whose cotangent is."""
    square = ratio * ratio
    angle = multiply_add(ratio * square, polynomial(square, coefficients.ARCTAN), ratio)
    return where(steep, math.pi / 2 - angle, angle)


def arctan(x: Value) -> Value:
    size = absolute(x)
    return with_sign_of(_first_quadrant(where(size > 1, 1 / size, size), size > 1), x)


def arctan2(y: Value, x: Value) -> Value:
    rise, run = absolute(y), absolute(x)
    steep = rise > run
    ratio = where(steep, run, rise) / where(steep, rise, run)
    ratio = where(rise.equals(run), where(run.equals(0), 0, x.like(1)), ratio)  # two zeros, or two infinities
    angle = _first_quadrant(ratio, steep)
    return with_sign_of(where(signbit(x), math.pi - angle, angle), y)
