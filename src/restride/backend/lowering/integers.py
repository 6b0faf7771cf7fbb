"""Integer operations with NumPy's result in the cases that hardware leaves undefined or traps on."""

from restride.backend.lowering.writer import Value, where


def absolute(x: Value) -> Value:
    return x if x.dtype.kind == "u" else x.op("maximum", -x)


def sign(x: Value) -> Value:
    return x.op("minimum", 1) if x.dtype.kind == "u" else x.op("minimum", 1).op("maximum", -1)


def invert(x: Value) -> Value:
    return x ^ (-1 if x.dtype.kind == "i" else 2 ** (8 * x.dtype.itemsize) - 1)


def _shifted(step: str, x: Value, count: Value) -> Value:
    """A count that is negative or past the width shifts every bit out."""
    width = 8 * x.dtype.itemsize
    return where(count.bits < width, x.op(step, count & width - 1), 0)


def left_shift(x: Value, count: Value) -> Value:
    return _shifted("shift_left", x, count)


def right_shift(x: Value, count: Value) -> Value:
    if x.dtype.kind == "u":
        return _shifted("shift_right", x, count)
    return x.op("shift_right_signed", count.bits.op("minimum", 8 * x.dtype.itemsize - 1).view(x.dtype))


def _divided(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient and remainder of the magnitudes, both 0 where `b` is. As unsigned numbers, none overflows."""
    top, bottom = where(b.equals(0), 0, absolute(a).bits), absolute(b).bits.op("maximum", 1)
    quotient = top.op("quotient", bottom)
    return quotient.view(a.dtype), (top - quotient * bottom).view(a.dtype)


def floor_divide(a: Value, b: Value) -> Value:
    quotient, rest = _divided(a, b)
    if a.dtype.kind == "u":
        return quotient
    return where((a ^ b) < 0, where(rest.equals(0), -quotient, invert(quotient)), quotient)


def fmod(a: Value, b: Value) -> Value:
    """The remainder with the sign of `a`."""
    rest = _divided(a, b)[1]
    return rest if a.dtype.kind == "u" else where(a < 0, -rest, rest)


def remainder(a: Value, b: Value) -> Value:
    """The remainder with the sign of `b`."""
    rest = fmod(a, b)
    return rest if a.dtype.kind == "u" else where(rest.equals(0), rest, where((a ^ b) < 0, rest + b, rest))
