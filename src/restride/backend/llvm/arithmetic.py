"""The steps of a lowered expression, on vectors."""

from collections.abc import Sequence

from restride._support.dtypes import DType
from restride.backend.llvm.ir import Function, Vector
from restride.plan.model import Step

_INTEGER = {"add": "add", "subtract": "sub", "multiply": "mul", "and": "and", "or": "or"}
_INTEGER |= {"shift_left": "shl", "shift_right": "lshr"}
_FLOAT = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}


def element_type(dtype: DType) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype.name) or f"i{8 * dtype.itemsize}"


def literal(code: Function, step: Step, length: int) -> Vector:
    bits, result = f"i{8 * step.dtype.itemsize}", Vector("", length, element_type(step.dtype))
    return result._replace(name=code.let(f"bitcast <{length} x {bits}> splat ({bits} {step.args[0]}) to {result.type}"))


def compute(code: Function, op: str, target: DType, source: DType, args: Sequence[Vector]) -> Vector:
    """`op` of operands of dtype `source`. No flag lets LLVM contract or reorder floats."""
    a, length = args[0], args[0].length
    result, flags = Vector("", length, element_type(target)), f"<{length} x i1>"
    floating = source.kind == "f"
    suffix = f"v{length}{'f' if floating else 'i'}{8 * source.itemsize}"
    if op in _FLOAT or op in _INTEGER:
        text = f"{(_FLOAT if floating else _INTEGER)[op]} {a}, {args[1].name}"
    elif op == "negative":
        text = f"fneg {a}" if floating else f"sub {a.type} zeroinitializer, {a.name}"
    elif op == "rint":
        return result._replace(name=code.call(a.type, f"llvm.roundeven.{suffix}", str(a)))
    elif op in ("maximum", "minimum") and not floating:
        name = f"llvm.{'s' if source.kind == 'i' else 'u'}{op[:3]}.{suffix}"
        return result._replace(name=code.call(a.type, name, *map(str, args)))
    elif op in ("maximum", "minimum"):
        # The comparison is false for any NaN and picks the second, so a NaN in the first is put back.
        wins = code.let(f"fcmp {'ogt' if op == 'maximum' else 'olt'} {a}, {args[1].name}")
        chosen = code.let(f"select {flags} {wins}, {a}, {args[1]}")
        text = f"select {flags} {code.let(f'fcmp uno {a}, {a.name}')}, {a}, {a.type} {chosen}"
    elif op in ("equal", "less"):
        order = {"f": "fcmp olt", "i": "icmp slt", "u": "icmp ult"}[source.kind]
        comparison = order if op == "less" else "fcmp oeq" if floating else "icmp eq"
        text = f"zext {flags} {code.let(f'{comparison} {a}, {args[1].name}')} to {result.type}"
    elif op == "where":
        text = f"select {flags} {code.let(f'icmp ne {a}, zeroinitializer')}, {args[1]}, {args[2]}"
    elif op == "widen_half":
        text = f"fpext <{length} x half> {code.let(f'bitcast {a} to <{length} x half>')} to {result.type}"
    elif op == "narrow_half":
        text = f"bitcast <{length} x half> {code.let(f'fptrunc {a} to <{length} x half>')} to {result.type}"
    else:
        text = f"{'bitcast' if op == 'bitcast' else _conversion(source, target)} {a} to {result.type}"
        if op == "cast" and floating and target.kind != "f":  # out of range, the result would be poison
            text = f"freeze {result.type} {code.let(text)}"
    return result._replace(name=code.let(text))


def _conversion(source: DType, target: DType) -> str:
    wider = target.itemsize > source.itemsize
    if source.kind == "f":
        return ("fpext" if wider else "fptrunc") if target.kind == "f" else "fptosi" if target.kind == "i" else "fptoui"
    if target.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if target.itemsize == source.itemsize:
        return "bitcast"
    return "trunc" if not wider else "sext" if source.kind == "i" else "zext"
