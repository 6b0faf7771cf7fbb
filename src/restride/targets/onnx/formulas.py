"""Scalar operations that ONNX or ONNX Runtime lacks, or defines otherwise than NumPy, written with those it has."""

from __future__ import annotations

import math

import numpy as np

from restride._support.dtypes import BOOL, FLOAT32, FLOAT64, DType, is_float
from restride.targets.onnx.builder import Builder, Value


def select(builder: Builder, condition: Value, a: Value, b: Value) -> Value:
    """`a` where `condition` holds, and `b` elsewhere."""
    known = builder.constants.get(a.name)
    if not is_float(a.dtype) or (known is not None and not np.signbit(known[known == 0]).any()):
        return builder.op("Where", condition, a, b)
    # ONNX Runtime's Where drops the sign of a zero in its first branch, and undoes a Not that swaps the branches.
    one, opposite = builder.constant(1, a.dtype), builder.op("Xor", condition, builder.constant(True, BOOL))
    return builder.op("Mul", builder.op("Where", opposite, one, a), builder.op("Where", condition, one, b))


class Symbol:
    """A value whose methods add nodes to the model. A Python number takes the value's dtype."""

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value, self.dtype = builder, value, value.dtype

    def constant(self, number: Symbol | float) -> Symbol:
        return number if isinstance(number, Symbol) else Symbol(self.builder, self.builder.constant(number, self.dtype))

    def __call__(self, kind: str, *others: Symbol | float, **attributes: int | str) -> Symbol:
        inputs = [self.constant(other).value for other in others]
        return Symbol(self.builder, self.builder.op(kind, self.value, *inputs, label="", **attributes))

    def cast(self, dtype: DType) -> Symbol:
        return Symbol(self.builder, self.builder.cast(self.value, dtype))

    def but(self, condition: Symbol, other: Symbol | float) -> Symbol:
        """This value, but `other` where `condition` holds."""
        return Symbol(self.builder, select(self.builder, condition.value, self.constant(other).value, self.value))


def signbit(x: Symbol) -> Symbol:
    """ONNX cannot see a float's bits, so every NaN counts as positive."""
    return x("Less", 0)("Or", x("Reciprocal")("Less", 0))


def copysign(a: Symbol, b: Symbol) -> Symbol:
    return a("Abs")("Mul", a.constant(1).but(signbit(b), -1))


def sign(x: Symbol) -> Symbol:
    return x("Sign").but(x("IsNaN"), math.nan) if is_float(x.dtype) else x("Sign")


def trunc(x: Symbol) -> Symbol:
    return x("Floor").but(x("Less", 0), x("Ceil"))


def multiply_add(a: Symbol, b: Symbol, c: Symbol) -> Symbol:
    """ONNX has no fused one. The product of float32 numbers is at least exact in float64."""
    return a.cast(FLOAT64)("Mul", b.cast(FLOAT64))("Add", c.cast(FLOAT64)).cast(a.dtype)


def cbrt(x: Symbol) -> Symbol:
    """The exponent is not exactly a third, for which a step of Newton's method makes up."""
    rough = copysign(x("Abs")("Pow", 1 / 3), x)
    step = x("Div", rough("Mul", rough))("Sub", rough)("Div", 3)
    return rough("Add", step).but(step("IsNaN"), rough)


def _shifted(x: Symbol, count: Symbol, direction: str) -> Symbol:
    """BitShift takes only unsigned words, and is undefined past their width."""
    width, word = 8 * x.dtype.itemsize, np.dtype(f"u{max(x.dtype.itemsize, 4)}")
    moved = x.cast(word)("BitShift", count("BitwiseAnd", width - 1).cast(word), direction=direction).cast(x.dtype)
    return moved.but(count.cast(word)("Less", width)("Not"), 0)


def left_shift(x: Symbol, count: Symbol) -> Symbol:
    return _shifted(x, count, "LEFT")


def right_shift(x: Symbol, count: Symbol) -> Symbol:
    if x.dtype.kind == "u":
        return _shifted(x, count, "RIGHT")
    fill = x.constant(0).but(x("Less", 0), -1)
    return _shifted(x("BitwiseXor", fill), count, "RIGHT")("BitwiseXor", fill)


def _harmless(divisor: Symbol) -> Symbol:
    """An integer divisor with 1 in place of the values that can stop the runtime. The remainder is 0 for all three."""
    divisor = divisor.but(divisor("Equal", 0), 1)
    return divisor.but(divisor("Equal", -1), 1) if divisor.dtype.kind == "i" else divisor


def fmod(a: Symbol, b: Symbol) -> Symbol:
    if is_float(a.dtype):
        return a("Mod", b, fmod=1)
    return a("Sub", a("Div", _harmless(b))("Mul", _harmless(b)))


def _opposed(rest: Symbol, b: Symbol) -> Symbol:
    """Where a truncated quotient is one more than the floored one."""
    return rest("Less", 0)("Xor", b("Less", 0))("And", rest("Equal", 0)("Not"))


def remainder(a: Symbol, b: Symbol) -> Symbol:
    rest = fmod(a, b)
    floored = rest.but(_opposed(rest, b), rest("Add", b))
    return copysign(floored, b) if is_float(a.dtype) else floored


def floor_divide(a: Symbol, b: Symbol) -> Symbol:
    rest = fmod(a, b)
    excess = _opposed(rest, b).cast(a.dtype)
    if not is_float(a.dtype):
        quotient = a("Div", _harmless(b))("Sub", excess).but(b("Equal", 0), 0)
        return quotient.but(b("Equal", -1), a.constant(0)("Sub", a)) if a.dtype.kind == "i" else quotient
    nearly = a("Sub", rest)("Div", b)("Sub", excess)
    whole = nearly("Floor")("Add", a.constant(0.5)("Less", nearly("Sub", nearly("Floor"))).cast(a.dtype))
    return copysign(whole, a("Div", b)).but(b("Equal", 0), a("Div", b))


def expm1(x: Symbol) -> Symbol:
    """Kahan's way: the logarithm of the rounded exponential says which `x` that is exact for."""
    grown = x("Exp")
    plain = grown("Sub", 1)
    return plain.but(x("Abs")("Less", 1), plain("Mul", x("Div", grown("Log")))).but(grown("Equal", 1), x)


def log1p(x: Symbol) -> Symbol:
    whole = x("Add", 1)
    corrected = whole("Log")("Mul", x("Div", whole("Sub", 1)))
    return corrected.but(whole("Equal", 1), x).but(x("Equal", math.inf), math.inf)


def erf(x: Symbol) -> Symbol:
    if x.dtype == FLOAT64:
        raise TypeError("export: ONNX Runtime has no Erf for the dtype float64")
    return x("Erf")


def arctan(x: Symbol) -> Symbol:
    if x.dtype != FLOAT64:
        return x("Atan")
    # ONNX Runtime has only a float32 Atan. What that misses is so small that it equals its own tangent.
    size = x("Abs")("Min", 1e300)
    rough = size.cast(FLOAT32)("Atan").cast(FLOAT64)
    sine, cosine = rough("Sin"), rough("Cos")
    return copysign(rough("Add", size("Mul", cosine)("Sub", sine)("Div", size("Mul", sine)("Add", cosine))), x)


def _ratio(a: Symbol, b: Symbol) -> Symbol:
    """Of two magnitudes: 0 for two zeros, and 1 for two infinities."""
    return a("Div", b).but(a("Equal", b), a("Sign"))


def arctan2(y: Symbol, x: Symbol) -> Symbol:
    angle = arctan(_ratio(y("Abs"), x("Abs")))
    return copysign(angle.but(signbit(x), x.constant(math.pi)("Sub", angle)), y)


def hypot(a: Symbol, b: Symbol) -> Symbol:
    a, b = a("Abs"), b("Abs")
    ratio = _ratio(a("Min", b), a("Max", b))
    length = a("Max", b)("Mul", ratio("Mul", ratio)("Add", 1)("Sqrt"))
    return length.but(a("Equal", math.inf)("Or", b("Equal", math.inf)), math.inf)
