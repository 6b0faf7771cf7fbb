"""Exponentials, logarithms and the functions built on them, within 4 ulp for every float32 and float64."""

import math
from fractions import Fraction

import numpy as np

from restride._support.dtypes import FLOAT32
from restride.backend.lowering import coefficients
from restride.backend.lowering.floats import (
    absolute,
    at_least,
    at_most,
    copysign,
    fraction_bits,
    leading,
    multiply_add,
    polynomial,
    product_error,
    with_sign_of,
)
from restride.backend.lowering.writer import Value, where

_LN2 = Fraction(sum((1 << 200 - n) // n for n in range(1, 200)), 1 << 200)
_LN10 = 3 * _LN2 + Fraction(sum((1 << 200) // (n * 5**n) for n in range(1, 86)), 1 << 200)


def _split(constant: Fraction, count: int) -> tuple[float, float]:
    """A small constant as its first `count` binary places, whose small multiples are exact, and the rest."""
    head = Fraction(round(constant * 2**count), 2**count)
    return float(head), float(constant - head)


def _bias(x: Value) -> int:
    return int(np.finfo(x.dtype).maxexp) - 1


def _rounder(x: Value, offset: int) -> float:
    """Adding this to a small float leaves the nearest integer, plus `offset`, in the low bits of the sum."""
    return 1.5 * 2.0 ** fraction_bits(x) + offset


def _power_of_two(biased: Value, like: Value) -> Value:
    """The float whose exponent field is the low bits of `biased`."""
    return (biased << fraction_bits(like)).view(like.dtype)


def _in_octaves(x: Value, offset: int) -> tuple[Value, Value]:
    """`x` as `n log(2) + r`: an integer with `n + offset` in its low bits, and `r`."""
    rounder = _rounder(x, offset)
    rounded = multiply_add(x, float(1 / _LN2), rounder)
    head, tail = _split(_LN2, fraction_bits(x) - 11)
    return rounded.bits, multiply_add(rounded - rounder, -tail, multiply_add(rounded - rounder, -head, x))


def _within_range(x: Value, unit: float) -> tuple[Value, Value]:
    """Where `2 ** (x / unit)` is zero, and an `x` that is safe. Zero is selected: to underflow is slow on a CPU."""
    vanishes = x < -(_bias(x) + fraction_bits(x) + 1) * unit
    return vanishes, where(vanishes, 0, at_most(x, (_bias(x) + 2) * unit))


def _scaled(x: Value, twice_biased: Value, vanishes: Value) -> Value:
    """`x * 2**n` in two halves, each a normal float even where the result overflows or is subnormal."""
    half = twice_biased >> 1
    return where(vanishes, 0, x * _power_of_two(half, x) * _power_of_two(twice_biased - half, x))


def exp(x: Value) -> Value:
    vanishes, x = _within_range(x, float(_LN2))
    octaves, rest = _in_octaves(x, 2 * _bias(x))
    return _scaled(polynomial(rest, coefficients.EXP, 1, 1), octaves, vanishes)


def exp2(x: Value, tail: Value | None = None) -> Value:
    """`2 ** (x + tail)`, where `tail` is far below 1."""
    vanishes, x = _within_range(x, 1)
    rounder = _rounder(x, 2 * _bias(x))
    rest = x - (x + rounder - rounder)
    return _scaled(
        polynomial(rest if tail is None else rest + tail, coefficients.EXP2, 1), (x + rounder).bits, vanishes
    )


def _moderate_exp2(x: Value) -> Value:
    """`2 ** x`, for a result that is a normal float."""
    rounder = _rounder(x, _bias(x))
    return polynomial(x - (x + rounder - rounder), coefficients.EXP2, 1) * _power_of_two((x + rounder).bits, x)


def _grown(scale: Value, rest: Value, less: float) -> Value:
    """`scale * exp(rest) - less`, which stays accurate where that is near zero."""
    return multiply_add(scale, multiply_add(rest * rest, polynomial(rest, coefficients.EXP), rest), scale - less)


def _part_of_expm1(x: Value, halvings: int) -> Value:
    """`(exp(x) - 1) / 2**halvings`, for an `x` that is neither huge nor very negative."""
    octaves, rest = _in_octaves(x, _bias(x) - halvings)
    return _grown(_power_of_two(octaves, x), rest, 0.5**halvings)


def expm1(x: Value) -> Value:
    # A quarter of the result is finite for every clamped `x`. A tiny `x` is its own result.
    quarter = _part_of_expm1(at_most(at_least(x, -40), (_bias(x) + 2) * float(_LN2)), 2)
    return where(absolute(x) < 2.0**-60, x, quarter * 4)


def tanh(x: Value) -> Value:
    size = at_most(absolute(x), 20)
    grown = _part_of_expm1(size + size, 0)
    return with_sign_of(grown / (grown + 2), x)


def erf(x: Value) -> Value:
    size = at_most(absolute(x), coefficients.ERF_SATURATES[x.dtype.itemsize])
    if x.dtype == FLOAT32:  # one formula serves both ends, and the error of `rest` vanishes as the octaves grow
        exponent, rounder = multiply_add(-size, polynomial(size, coefficients.LOG_ERFC), -size), _rounder(x, _bias(x))
        rounded = multiply_add(exponent, float(1 / _LN2), rounder)
        rest = multiply_add(rounded - rounder, -float(_LN2), exponent)
        return copysign(_grown(_power_of_two(rounded.bits, x), rest, 1), x)
    near = multiply_add(size, polynomial(size * size, coefficients.ERF), size)
    far = 1 - _moderate_exp2(polynomial(size - 1, coefficients.ERFC))
    return with_sign_of(where(size >= 1, far, near), x)


def _decomposed(x: Value) -> tuple[Value, Value]:
    """A positive, finite `x` as `2**e * (1 + f)`, with `1 + f` within a factor of sqrt(2) of 1: `e` and `f`."""
    places = fraction_bits(x)
    subnormal = x < float(np.finfo(x.dtype).tiny)
    one, root = (int(np.array(value, x.dtype).view(x.bits.dtype)) for value in (1, math.sqrt(0.5)))
    # The sum carries into the exponent field just where the significand passes sqrt(2).
    shifted = where(subnormal, x * 2.0**places, x).bits + (one - root)
    lifted = ((shifted >> places) | _bias(x) + places << places).view(x.dtype)
    base = 2.0**places + _bias(x)
    return lifted - where(subnormal, base + places, x.like(base)), ((shifted & (1 << places) - 1) + root).view(
        x.dtype
    ) - 1


def _log_near_one(f: Value) -> Value:
    """log(1 + f)."""
    if f.dtype == FLOAT32:
        return multiply_add(f * f, polynomial(f, coefficients.LOG), f)
    s = f / (f + 2)  # the logarithm is 2 atanh(s), and 2 s is f - s f
    return multiply_add(s, multiply_add(s * s, polynomial(s * s, coefficients.ATANH), -f), f)


def _plus_octaves(small: Value, octaves: Value, each: Fraction) -> Value:
    head, tail = _split(each, fraction_bits(small) - 11)
    return multiply_add(octaves, head, multiply_add(octaves, tail, small))


def _with_edges(logarithm: Value, x: Value) -> Value:
    """`logarithm` where `x` is positive and finite, and every logarithm's value elsewhere."""
    return where(x > 0, where(x < math.inf, logarithm, x), where(x.equals(0), -math.inf, x.like(math.nan)))


def log(x: Value) -> Value:
    e, f = _decomposed(x)
    return _with_edges(_plus_octaves(_log_near_one(f), e, _LN2), x)


def log2(x: Value) -> Value:
    e, f = _decomposed(x)
    return _with_edges(multiply_add(_log_near_one(f), float(1 / _LN2), e), x)


def log10(x: Value) -> Value:
    e, f = _decomposed(x)
    return _with_edges(_plus_octaves(_log_near_one(f) * float(1 / _LN10), e, _LN2 / _LN10), x)


def log1p(x: Value) -> Value:
    whole = x + 1
    e, f = _decomposed(whole)
    lost = (x - (whole - 1)) / whole  # what rounding the sum took from its logarithm
    return where(x.equals(0), x, _with_edges(_plus_octaves(_log_near_one(f) + lost, e, _LN2), whole))


def power(x: Value, y: Value) -> Value:
    """C's `pow`. The logarithm needs more precision than its type has, since `y` magnifies its error."""
    size = absolute(x)
    e, f = _decomposed(size)
    e = where(size.equals(0), -math.inf, where(size < math.inf, e, size))
    magnitude = (_single_power if x.dtype == FLOAT32 else _double_power)(e, f, y)
    magnitude = where(y.equals(0) | size.equals(1), 1, magnitude)
    # What depends on `y` alone leaves the loop where that is one number.
    whole, even = y.op("trunc").equals(y), ((y * 0.5).op("trunc") * 2).equals(y)
    sign_if_odd, least_base = where(whole ^ even, -0.0, y.like(0)), where(whole, -math.inf, y.like(0))
    signed = (magnitude.bits ^ (x.bits & sign_if_odd.bits)).view(x.dtype)
    return where((x < least_base) & (size < math.inf), math.nan, signed)


def _single_power(e: Value, f: Value, y: Value) -> Value:
    """Each quantity is a float and the error of rounding it. log(1 + f) is 2 atanh(s)."""
    inverse = 1 / (f + 2)
    s = f * inverse
    s_error = product_error(-s, f, multiply_add(s, 2, -f)) * inverse
    slope, slope_error = _split(2 / _LN2, 22)
    bend = polynomial(s * s, coefficients.LOG2_TAIL, slope_error)
    straight = multiply_add(s, slope, e)
    log = multiply_add(s, bend, straight)
    log_error = product_error(s, slope, straight - e) + product_error(s, bend, log - straight)
    log_error = multiply_add(s_error, multiply_add(bend, 3, slope), log_error)
    exponent = y * log
    return exp2(exponent, where(exponent < 200, multiply_add(y, log_error, product_error(y, log, exponent)), 0))


def _double_power(e: Value, f: Value, y: Value) -> Value:
    """Each quantity is a head with so few bits that its products are exact, and a small tail."""
    s = leading(f / (f + 2), 17)
    f_head, square = leading(f, 26), s * s
    # log(1 + f) is 2 atanh(s) + 2 atanh(missed).
    missed = multiply_add(-s, f - f_head, multiply_add(-s, f_head, f - (s + s))) / multiply_add(-s, f, f + 2)
    linear, cube = s * 3, square * s
    first = linear + cube
    small = multiply_add(missed, multiply_add(missed, missed, 3), linear - first + cube)
    small = multiply_add(cube * square, polynomial(square, coefficients.ATANH_TAIL), small)
    head = leading(first + small, 26)
    tail = first - head + small

    to_octaves = 2 / (3 * _LN2)
    factor_head, factor_tail = _split(to_octaves, 26)
    head, tail = head * factor_head, multiply_add(head, factor_tail, tail * float(to_octaves))
    log_head = leading(e + head + tail, 26)
    log_tail = e - log_head + head + tail

    y_head, rough = leading(y, 26), y * log_head
    in_range = absolute(rough) < 2000
    exponent_tail = multiply_add(y - y_head, log_head, y * log_tail)
    return exp2(where(in_range, y_head * log_head, rough), where(in_range, exponent_tail, 0))
