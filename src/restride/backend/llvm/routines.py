"""Scalar functions for the rare operands that vector code cannot handle. A kernel links against no libm."""

import functools
import struct
from collections.abc import Sequence

from restride.backend.lowering import coefficients
from restride.backend.lowering.angles import precise_pi


def double(value: float) -> str:
    return f"0x{struct.pack('>d', value).hex()}"


_INFINITY, _NAN = double(float("inf")), double(float("nan"))


def significand(name: str) -> str:
    """The positive double `%name` is `%name.digits * 2 ** (%name.exponent - 1075)`."""
    return f"""
  %{name}.bits = bitcast double %{name} to i64
  %{name}.field = lshr i64 %{name}.bits, 52
  %{name}.subnormal = icmp eq i64 %{name}.field, 0
  %{name}.exponent = select i1 %{name}.subnormal, i64 1, i64 %{name}.field
  %{name}.excess = sub i64 %{name}.exponent, 1
  %{name}.high = shl i64 %{name}.excess, 52
  %{name}.digits = sub i64 %{name}.bits, %{name}.high"""


FMOD = f"""
define internal double @long_fmod(double %a, double %b) nounwind noinline cold {{
  %finite = fcmp olt double %a, {_INFINITY}
  %divides = fcmp ogt double %b, 0.0
  %defined = and i1 %finite, %divides
  %reaches = fcmp oge double %a, %b
  %long = and i1 %defined, %reaches
  br i1 %long, label %start, label %short
short:
  %trivial = select i1 %defined, double %a, double {_NAN}
  ret double %trivial
start:{significand("a")}{significand("b")}
  %distance = sub i64 %a.exponent, %b.exponent
  br label %divide
divide:
  %digits = phi i64 [%a.digits, %start], [%shifted, %divide]
  %left = phi i64 [%distance, %start], [%later, %divide]
  %rest = urem i64 %digits, %b.digits
  %few = icmp ult i64 %left, 11
  %step = select i1 %few, i64 %left, i64 11
  %shifted = shl i64 %rest, %step
  %later = sub i64 %left, %step
  %done = icmp eq i64 %left, 0
  br i1 %done, label %finish, label %divide
finish:
  %count = sitofp i64 %rest to double
  %fraction = fmul double %count, {double(2.0**-52)}
  %scale.bits = shl i64 %b.exponent, 52
  %scale = bitcast i64 %scale.bits to double
  %result = fmul double %fraction, %scale
  ret double %result
}}"""
"""The exact remainder of two magnitudes, by long division of their significands, 11 bits at a time."""


def _horner(name: str, terms: Sequence[float]) -> str:
    """`%name.0` is the polynomial of `%square`."""
    lines = [f"%{name}.{len(terms) - 1} = fadd double {double(terms[-1])}, 0.0"]
    for power in reversed(range(len(terms) - 1)):
        lines.append(f"%{name}.times{power} = fmul double %{name}.{power + 1}, %square")
        lines.append(f"%{name}.{power} = fadd double %{name}.times{power}, {double(terms[power])}")
    return "\n  ".join(lines)


@functools.cache
def far_sine() -> str:
    """The sine of a large positive angle plus some quarter turns, by Payne and Hanek's reduction.

    Of the bits of 2 / pi, those that make whole turns of the angle are skipped. The next 192, times the angle's
    significand, give the quadrant in two bits and the fraction of a quarter turn in the others.
    """
    table = int(2**1168 / precise_pi()).to_bytes(168, "little")
    return f"""
@inverse_pi = private constant [168 x i8] [{", ".join(f"i8 {byte}" for byte in table)}]
define internal double @far_sine(double %x, i64 %quarters) nounwind noinline cold {{
  %finite = fcmp olt double %x, {_INFINITY}
  br i1 %finite, label %reduce, label %undefined
undefined:
  ret double {_NAN}
reduce:{significand("x")}
  %skipped = sub i64 2052, %x.exponent
  %byte = lshr i64 %skipped, 3
  %bit = and i64 %skipped, 7
  %address = getelementptr i8, ptr @inverse_pi, i64 %byte
  %window = load i256, ptr %address, align 1
  %bit.wide = zext i64 %bit to i256
  %aligned = lshr i256 %window, %bit.wide
  %factor = trunc i256 %aligned to i192
  %digits = zext i64 %x.digits to i192
  %turns = mul i192 %factor, %digits
  %nearest = add i192 %turns, {1 << 189}
  %count.wide = lshr i192 %nearest, 190
  %count = trunc i192 %count.wide to i64
  %quadrant = add i64 %count, %quarters
  %fraction = shl i192 %turns, 2
  %behind = icmp slt i192 %fraction, 0
  %opposite = sub i192 0, %fraction
  %size = select i1 %behind, i192 %opposite, i192 %fraction
  %size.short = lshr i192 %size, 64
  %radians = mul i192 %size.short, {round(precise_pi() * 2**62)}
  %high.wide = lshr i192 %radians, 128
  %low.wide = lshr i192 %radians, 64
  %high.bits = trunc i192 %high.wide to i64
  %low.bits = trunc i192 %low.wide to i64
  %high.count = uitofp i64 %high.bits to double
  %low.count = uitofp i64 %low.bits to double
  %high = fmul double %high.count, {double(2.0**-63)}
  %low = fmul double %low.count, {double(2.0**-127)}
  %ahead = fadd double %high, %low
  %back = fneg double %ahead
  %rest = select i1 %behind, double %back, double %ahead
  %square = fmul double %rest, %rest
  {_horner("sin", (0, *coefficients.SIN[8]))}
  {_horner("cos", (1, *coefficients.COS[8]))}
  %bend = fmul double %sin.0, %rest
  %sine = fadd double %bend, %rest
  %odd = trunc i64 %quadrant to i1
  %value = select i1 %odd, double %cos.0, double %sine
  %half = lshr i64 %quadrant, 1
  %flips = trunc i64 %half to i1
  %flipped = fneg double %value
  %result = select i1 %flips, double %flipped, double %value
  ret double %result
}}"""
