"""The steps of a lowered expression, on vectors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from restride._support.dtypes import DType
from restride._support.scalars import rule_for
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
    "divide": _binary("udiv", "fdiv"),
    "and": _binary("and"),
    "or": _binary("or"),
    "shift_left": _binary("shl"),
    "shift_right": _binary("lshr"),
    "negative": _negative,
    "maximum": _extreme("max", "ogt"),
    "minimum": _extreme("min", "olt"),
    "rint": _intrinsic("roundeven"),
    "equal": _comparison("oeq", "eq", "eq"),
    "less": _comparison("olt", "slt", "ult"),
    "where": _where,
    "widen_half": _widen_half,
    "narrow_half": _narrow_half,
    "cast": _cast,
    "bitcast": lambda at, a: at.code.let(f"bitcast {a} to {at.result.type}"),
}
"""Each hardware step, given its site and its operands. It gives the name of the result."""
