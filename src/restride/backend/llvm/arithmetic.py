"""The steps of a lowered expression, on vectors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from restride._support.dtypes import FLOAT32, FLOAT64, DType
from restride._support.scalars import rule_for
from restride.backend.llvm import routines
from restride.backend.llvm.ir import Function, Vector
from restride.plan.model import Step


def element_type(dtype: DType) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype.name) or f"i{8 * dtype.itemsize}"


def literal(code: Function, step: Step, length: int) -> Vector:
    bits, result = f"i{8 * step.dtype.itemsize}", Vector("", length, element_type(step.dtype))
    return result._replace(name=code.let(f"bitcast <{length} x {bits}> splat ({bits} {step.args[0]}) to {result.type}"))


def compute(code: Function, op: str, target: DType, source: DType, args: Sequence[Vector]) -> Vector:
    """`op` of operands of dtype `source`. No flag lets LLVM contract or reorder floats."""
    result = Vector("", args[0].length, element_type(target))
    return result._replace(name=rule_for(STEPS, op, "the llvm backend")(_Site(code, target, source, result), *args))


class _Site(NamedTuple):
    """Where one step is written: the function, the dtypes of the result and the last operand, and the result's type."""

    code: Function
    target: DType
    source: DType
    result: Vector

    @property
    def flags(self) -> str:
        return f"<{self.result.length} x i1>"

    def intrinsic(self, name: str, *args: Vector) -> str:
        suffix = f"v{self.result.length}{'f' if self.source.kind == 'f' else 'i'}{8 * self.source.itemsize}"
        return self.code.call(self.result.type, f"llvm.{name}.{suffix}", *map(str, args))

    def convert(self, instruction: str, a: Vector, element: str) -> Vector:
        result = a._replace(element=element)
        return a if a == result else result._replace(name=self.code.let(f"{instruction} {a} to {result.type}"))

    def any(self, flags: str) -> str:
        word = f"i{self.result.length}"
        return self.code.let(f"icmp ne {word} {self.code.let(f'bitcast {self.flags} {flags} to {word}')}, 0")

    def patched(self, usual: Vector, rare: str, routine: str, operands: Sequence[Vector], *more: str) -> str:
        """`usual`, but in each lane of the flags `rare`, the result of a scalar routine on doubles."""
        code, single = self.code, usual.element == "float"
        result = code.variable(usual.name, usual.type)
        with (
            code.when(self.any(rare)),
            code.loop(0, usual.length, never_empty=True) as lane,
            code.when(code.let(f"extractelement {self.flags} {rare}, i64 {lane}")),
        ):
            scalars = [code.let(f"extractelement {operand}, i64 {lane}") for operand in operands]
            doubles = [code.let(f"fpext float {x} to double") if single else x for x in scalars]
            value = code.let(f"call double @{routine}({', '.join([*[f'double {x}' for x in doubles], *more])})")
            value = code.let(f"fptrunc double {value} to float") if single else value
            result.set(code.let(f"insertelement {usual.type} {result.get()}, {usual.element} {value}, i64 {lane}"))
        return result.get()


def _binary(integer: str, floating: str = "") -> Callable[..., str]:
    return lambda at, a, b: at.code.let(f"{floating if at.source.kind == 'f' else integer} {a}, {b.name}")


def _intrinsic(name: str) -> Callable[..., str]:
    return lambda at, *args: at.intrinsic(name, *args)


def _comparison(floating: str, signed: str, unsigned: str) -> Callable[..., str]:
    tests = {"f": f"fcmp {floating}", "i": f"icmp {signed}", "u": f"icmp {unsigned}"}

    def write(at: _Site, a: Vector, b: Vector) -> str:
        holds = at.code.let(f"{tests[at.source.kind]} {a}, {b.name}")
        return at.code.let(f"zext {at.flags} {holds} to {at.result.type}")

    return write


def _extreme(name: str, order: str) -> Callable[..., str]:
    def write(at: _Site, a: Vector, b: Vector) -> str:
        if at.source.kind != "f":
            return at.intrinsic(f"{'s' if at.source.kind == 'i' else 'u'}{name}", a, b)
        # The comparison is false for any NaN and picks the second, so a NaN in the first is put back.
        let = at.code.let
        chosen = let(f"select {at.flags} {let(f'fcmp {order} {a}, {b.name}')}, {a}, {b}")
        return let(f"select {at.flags} {let(f'fcmp uno {a}, {a.name}')}, {a}, {a.type} {chosen}")

    return write


def _negative(at: _Site, a: Vector) -> str:
    return at.code.let(f"fneg {a}" if at.source.kind == "f" else f"sub {a.type} zeroinitializer, {a.name}")


def _where(at: _Site, condition: Vector, a: Vector, b: Vector) -> str:
    return at.code.let(f"select {at.flags} {at.code.let(f'icmp ne {condition}, zeroinitializer')}, {a}, {b}")


def _choose(at: _Site, truth: Vector, a: Vector, b: Vector) -> str:
    """LLVM cancels this truncation against a comparison's widening, which it does not do for the test in `_where`."""
    return at.code.let(f"select {at.convert('trunc', truth, 'i1')}, {a}, {b}")


def _widen_half(at: _Site, a: Vector) -> str:
    halves = f"<{a.length} x half>"
    return at.code.let(f"fpext {halves} {at.code.let(f'bitcast {a} to {halves}')} to {at.result.type}")


def _narrow_half(at: _Site, a: Vector) -> str:
    halves = f"<{a.length} x half>"
    return at.code.let(f"bitcast {halves} {at.code.let(f'fptrunc {a} to {halves}')} to {at.result.type}")


def _cast(at: _Site, a: Vector) -> str:
    converted = at.code.let(f"{_conversion(at.source, at.target)} {a} to {at.result.type}")
    may_be_poison = at.source.kind == "f" and at.target.kind != "f"  # when it is out of range
    return at.code.let(f"freeze {at.result.type} {converted}") if may_be_poison else converted


def _quotient(at: _Site, a: Vector, b: Vector) -> str:
    """Of unsigned integers. Vectors divide only floats, whose quotient truncates right if it has bits to spare."""
    code, size = at.code, at.source.itemsize
    real = element_type(FLOAT32 if size <= 2 else FLOAT64)
    top, bottom = (at.convert("sitofp" if size == 8 else "uitofp", x, real) for x in (a, b))
    ratio = top._replace(name=code.let(f"fdiv {top}, {bottom.name}"))
    if size <= 2:
        return at.convert("trunc", at.convert("fptosi", ratio, "i32"), a.element).name
    if size == 4:
        return at.convert("fptoui", ratio, a.element).name
    result = code.variable(at.convert("fptosi", ratio, a.element).name, a.type)
    large = code.let(f"icmp uge {a.type} {code.let(f'or {a}, {b.name}')}, splat (i64 {2**52})")
    with code.when(at.any(large)):
        result.set(code.let(f"udiv {a}, {b.name}"))
    return result.get()


def _fmod(at: _Site, a: Vector, b: Vector) -> str:
    """A quotient below 2**26 times each half of the divisor is exact in a double, and so are the differences."""
    let, sizes = at.code.let, [x._replace(name=at.intrinsic("fabs", x)) for x in (a, b)]
    top, bottom = (at.convert("fpext", x, "double") for x in sizes)
    wide, kind = at._replace(source=FLOAT64, result=top), top.type

    def times_quotient_from(total: str, part: str) -> str:
        return let(f"fsub {kind} {total}, {let(f'fmul {kind} {quotient}, {part}')}")

    quotient = wide.intrinsic("trunc", top._replace(name=let(f"fdiv {top}, {bottom.name}")))
    if a.element == "float":
        rest = times_quotient_from(top.name, bottom.name)
    else:
        bits = at.convert("bitcast", bottom, "i64")
        head = at.convert("bitcast", bits._replace(name=let(f"and {bits}, splat (i64 {-(2**27)})")), "double")
        rest = times_quotient_from(times_quotient_from(top.name, head.name), let(f"fsub {bottom}, {head.name}"))
    overshot = let(f"fcmp olt {kind} {rest}, zeroinitializer")  # the quotient was rounded up to a whole number
    rest = let(f"select {at.flags} {overshot}, {kind} {let(f'fadd {bottom}, {rest}')}, {kind} {rest}")
    long = let(f"fcmp oge {kind} {quotient}, splat (double {routines.double(2.0**26)})")
    may_overflow = let(f"fcmp oge {bottom}, splat (double {routines.double(2.0**990)})")
    at.code.declarations.add(routines.FMOD)
    usual = at.convert("fptrunc", top._replace(name=rest), a.element)
    size = at.patched(usual, let(f"or {at.flags} {long}, {may_overflow}"), "long_fmod", sizes)
    return at.intrinsic("copysign", a._replace(name=size), a)


def _far_sine(quarters: int) -> Callable[..., str]:
    def write(at: _Site, far: Vector, angle: Vector, usual: Vector) -> str:
        at.code.declarations.add(routines.far_sine())
        return at.patched(usual, at.convert("trunc", far, "i1").name, "far_sine", [angle], f"i64 {quarters}")

    return write


def _conversion(source: DType, target: DType) -> str:
    wider = target.itemsize > source.itemsize
    if source.kind == "f":
        return ("fpext" if wider else "fptrunc") if target.kind == "f" else "fptosi" if target.kind == "i" else "fptoui"
    if target.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if target.itemsize == source.itemsize:
        return "bitcast"
    return "trunc" if not wider else "sext" if source.kind == "i" else "zext"


STEPS: dict[str, Callable[..., str]] = {
    "add": _binary("add", "fadd"),
    "subtract": _binary("sub", "fsub"),
    "multiply": _binary("mul", "fmul"),
    "divide": _binary("", "fdiv"),
    "quotient": _quotient,
    "multiply_add": _intrinsic("fmuladd"),
    "fused_multiply_add": _intrinsic("fma"),
    "fmod": _fmod,
    "sqrt": _intrinsic("sqrt"),
    "far_sin": _far_sine(0),
    "far_cos": _far_sine(1),
    "and": _binary("and"),
    "or": _binary("or"),
    "xor": _binary("xor"),
    "shift_left": _binary("shl"),
    "shift_right": _binary("lshr"),
    "shift_right_signed": _binary("ashr"),
    "negative": _negative,
    "maximum": _extreme("max", "ogt"),
    "minimum": _extreme("min", "olt"),
    "rint": _intrinsic("roundeven"),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "trunc": _intrinsic("trunc"),
    "equal": _comparison("oeq", "eq", "eq"),
    "less": _comparison("olt", "slt", "ult"),
    "less_equal": _comparison("ole", "sle", "ule"),
    "where": _where,
    "choose": _choose,
    "widen_half": _widen_half,
    "narrow_half": _narrow_half,
    "cast": _cast,
    "bitcast": lambda at, a: at.code.let(f"bitcast {a} to {at.result.type}"),
}
"""Each hardware step, given its site and its operands. It gives the name of the result."""
