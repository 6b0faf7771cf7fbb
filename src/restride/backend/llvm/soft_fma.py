"""A fused multiply-add for processors that lack the instruction. There LLVM would call the C library."""

import re

from restride.backend.llvm import routines

_DECLARATION = re.compile(r"^declare <(\d+) x (float|double)> @llvm\.fma\.(\w+)\(.*$", re.MULTILINE)


def with_soft_fma(source: str) -> str:
    """A module in which each fused multiply-add calls a function of that module."""
    kinds = {kind for _, kind, _ in _DECLARATION.findall(source)}
    source = _DECLARATION.sub(lambda found: _definition(*found.groups()), source).replace("@llvm.fma.", "@soft_fma.")
    return source + _OF_ONE_DOUBLE * ("double" in kinds)


def _definition(length: str, kind: str, suffix: str) -> str:
    vector = f"<{length} x {kind}>"
    body = _of_singles(length) if kind == "float" else _of_doubles(length)
    return f"define internal {vector} @soft_fma.{suffix}({vector} %a, {vector} %b, {vector} %c) nounwind {{{body}\n}}"


def _of_singles(length: str) -> str:
    """The product is exact in a double. The sum is rounded to odd there, so that rounding it again does no harm."""
    single, double, word, flags = (f"<{length} x {kind}>" for kind in ("float", "double", "i64", "i1"))
    return f"""
  %x = fpext {single} %a to {double}
  %y = fpext {single} %b to {double}
  %z = fpext {single} %c to {double}
  %product = fmul {double} %x, %y
  %sum = fadd {double} %product, %z
  %z.kept = fsub {double} %sum, %product
  %product.kept = fsub {double} %sum, %z.kept
  %z.lost = fsub {double} %z, %z.kept
  %product.lost = fsub {double} %product, %product.kept
  %error = fadd {double} %product.lost, %z.lost
  %inexact = fcmp one {double} %error, zeroinitializer
  %direction = fmul {double} %error, %sum
  %overshot = fcmp olt {double} %direction, zeroinitializer
  %bits = bitcast {double} %sum to {word}
  %back = sext {flags} %overshot to {word}
  %sticky = zext {flags} %inexact to {word}
  %truncated = add {word} %bits, %back
  %odd.bits = or {word} %truncated, %sticky
  %odd = bitcast {word} %odd.bits to {double}
  %result = fptrunc {double} %odd to {single}
  ret {single} %result"""


def _of_doubles(length: str) -> str:
    vector, lines, result = f"<{length} x double>", [""], "poison"
    for lane in range(int(length)):
        lines += [f"%{name}{lane} = extractelement {vector} %{name}, i32 {lane}" for name in "abc"]
        lines.append(f"%one{lane} = call double @soft_fma(double %a{lane}, double %b{lane}, double %c{lane})")
        lines.append(f"%all{lane} = insertelement {vector} {result}, double %one{lane}, i32 {lane}")
        result = f"%all{lane}"
    return "\n  ".join([*lines, f"ret {vector} {result}"])


def _operand(name: str) -> str:
    return f"""
  %{name}.word = bitcast double %{name}.given to i64
  %{name}.size = and i64 %{name}.word, {2**63 - 1}
  %{name} = bitcast i64 %{name}.size to double
  %{name}.below = sub i64 %{name}.size, 1
  %{name}.ordinary = icmp ult i64 %{name}.below, {(2047 << 52) - 1}{routines.significand(name)}"""


# The product's digits lie from bit 55 of a wide integer, and those of `c` beside them. Where one of the two is too
# small to decide more than a tie, it is moved closer to the other.
_OF_ONE_DOUBLE = f"""
define internal double @soft_fma(double %a.given, double %b.given, double %c.given) nounwind noinline {{
{_operand("a")}{_operand("b")}{_operand("c")}
  %has.product = and i1 %a.ordinary, %b.ordinary
  %ordinary = and i1 %has.product, %c.ordinary
  br i1 %ordinary, label %exact, label %special
special:
  %rounded.product = fmul double %a.given, %b.given
  %rounded.twice = fadd double %rounded.product, %c.given
  %c.zero = icmp eq i64 %c.size, 0
  %larger = select i1 %c.zero, double %rounded.product, double %c.given
  %trivial = select i1 %has.product, double %larger, double %rounded.twice
  ret double %trivial
exact:
  %a.wide = zext i64 %a.digits to i256
  %b.wide = zext i64 %b.digits to i256
  %c.wide = zext i64 %c.digits to i256
  %digits = mul i256 %a.wide, %b.wide
  %product = shl i256 %digits, 55
  %exponents = add i64 %a.exponent, %b.exponent
  %product.exponent = sub i64 %exponents, {1075 + 55}
  %apart = sub i64 %c.exponent, %product.exponent
  %not.below = call i64 @llvm.smax.i64(i64 %apart, i64 0)
  %place = call i64 @llvm.smin.i64(i64 %not.below, i64 170)
  %moved = sub i64 %not.below, %place
  %exponent = add i64 %product.exponent, %moved
  %place.wide = zext i64 %place to i256
  %addend = shl i256 %c.wide, %place.wide
  %product.sign = xor i64 %a.word, %b.word
  %signs = xor i64 %product.sign, %c.word
  %opposed = icmp slt i64 %signs, 0
  %subtrahend = sub i256 0, %addend
  %term = select i1 %opposed, i256 %subtrahend, i256 %addend
  %sum = add i256 %product, %term
  %c.wins = icmp slt i256 %sum, 0
  %sign.word = select i1 %c.wins, i64 %c.word, i64 %product.sign
  %sign = and i64 %sign.word, {-(2**63)}
  %opposite = sub i256 0, %sum
  %size = select i1 %c.wins, i256 %opposite, i256 %sum
  %zeros = call i256 @llvm.ctlz.i256(i256 %size, i1 false)
  %spare = sub i256 %zeros, 2
  %normal = shl i256 %size, %spare
  %spare.short = trunc i256 %spare to i64
  %normal.exponent = sub i64 %exponent, %spare.short
  %for.subnormal = sub i64 1, %normal.exponent
  %wanted = call i64 @llvm.smax.i64(i64 %for.subnormal, i64 {254 - 53})
  %dropped = call i64 @llvm.smin.i64(i64 %wanted, i64 255)
  %dropped.wide = zext i64 %dropped to i256
  %kept = lshr i256 %normal, %dropped.wide
  %odd = and i256 %kept, 1
  %unit = shl i256 1, %dropped.wide
  %half = lshr i256 %unit, 1
  %under.half = sub i256 %half, 1
  %push = add i256 %under.half, %odd
  %pushed = add i256 %normal, %push
  %nearest.wide = lshr i256 %pushed, %dropped.wide
  %nearest = trunc i256 %nearest.wide to i64
  %field = sub i64 %wanted, %for.subnormal
  %bounded = call i64 @llvm.smin.i64(i64 %field, i64 2046)
  %high = shl i64 %bounded, 52
  %unbounded = add i64 %high, %nearest
  %overflows = icmp ugt i64 %unbounded, {2047 << 52}
  %magnitude = select i1 %overflows, i64 {2047 << 52}, i64 %unbounded
  %signed = or i64 %magnitude, %sign
  %cancels = icmp eq i256 %sum, 0
  %result.bits = select i1 %cancels, i64 0, i64 %signed
  %result = bitcast i64 %result.bits to double
  ret double %result
}}"""
