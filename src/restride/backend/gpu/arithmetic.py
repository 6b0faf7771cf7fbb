"""Lowered expressions in the C that OpenCL and CUDA share."""

from collections.abc import Callable

from restride._support.dtypes import DType
from restride._support.scalars import rule_for
from restride.plan.model import Expression, Step


def c_type(dtype: DType) -> str:
    return f"{dtype.kind}{8 * dtype.itemsize}"


def c_expression(step: Step, expression: Expression, names: list[str]) -> str:
    """One step, whose operands are held in the variables `names`."""
    if step.op == "literal":
        bits, result = f"(u{8 * step.dtype.itemsize})0x{step.args[0]:x}ul", c_type(step.dtype)
        return f"AS_{result}({bits})" if step.dtype.kind == "f" else f"({result}){bits}"
    return rule_for(STEPS, step.op, "GPU source")(step.dtype, expression[step.args[-1]].dtype, *names)


def _wrapping(dtype: DType) -> str:
    """Signed overflow is undefined in C, and small types are promoted to signed."""
    return "" if dtype.kind == "f" else "(u64)" if dtype.itemsize == 8 else "(u32)"


def _infix(symbol: str) -> Callable[..., str]:
    return lambda target, source, a, b: f"({c_type(target)})({_wrapping(source)}{a} {symbol} {_wrapping(source)}{b})"


def _extreme(symbol: str) -> Callable[..., str]:
    return lambda target, source, a, b: f"({a} {symbol} {b}{f' || {a} != {a}' * (source.kind == 'f')}) ? {a} : {b}"


def _template(text: str) -> Callable[..., str]:
    return lambda target, source, *names: text.format(*names)


def _cast(target: DType, source: DType, a: str) -> str:
    return f"({c_type(target)}){a}"


def _bitcast(target: DType, source: DType, a: str) -> str:
    return _cast(target, source, a) if source == target else f"AS_{c_type(target)}({a})"


STEPS: dict[str, Callable[..., str]] = {
    "add": _infix("+"),
    "subtract": _infix("-"),
    "multiply": _infix("*"),
    "divide": _infix("/"),
    "quotient": _infix("/"),
    "multiply_add": _template("fma({}, {}, {})"),
    "fused_multiply_add": _template("fma({}, {}, {})"),
    "fmod": _template("fmod({}, {})"),
    "sqrt": _template("sqrt({})"),
    "far_sin": _template("{} ? sin({}) : {}"),
    "far_cos": _template("{} ? cos({}) : {}"),
    "and": _infix("&"),
    "or": _infix("|"),
    "xor": _infix("^"),
    "shift_left": _infix("<<"),
    "shift_right": _infix(">>"),
    "shift_right_signed": _template("{} >> {}"),
    "negative": lambda target, source, a: f"({c_type(target)})-{_wrapping(source)}{a}",
    "maximum": _extreme(">"),
    "minimum": _extreme("<"),
    "rint": _template("rint({})"),
    "floor": _template("floor({})"),
    "ceil": _template("ceil({})"),
    "trunc": _template("trunc({})"),
    "equal": _template("{} == {}"),
    "less": _template("{} < {}"),
    "less_equal": _template("{} <= {}"),
    "where": _template("{} ? {} : {}"),
    "choose": _template("{} ? {} : {}"),
    "widen_half": _template("widen_half({})"),
    "narrow_half": _template("narrow_half({})"),
    "cast": _cast,
    "bitcast": _bitcast,
}
"""Each hardware step, given the result's dtype, the last operand's dtype and the operands' names."""
