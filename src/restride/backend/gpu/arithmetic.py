"""Lowered expressions in the C that OpenCL and CUDA share."""

from restride._support.dtypes import DType
from restride.plan.model import Expression, Step

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "and": "&", "or": "|"}
_OPERATORS |= {"shift_left": "<<", "shift_right": ">>"}


def c_type(dtype: DType) -> str:
    return f"{dtype.kind}{8 * dtype.itemsize}"


def c_expression(step: Step, expression: Expression, names: list[str]) -> str:
    op, result = step.op, c_type(step.dtype)
    if op == "literal":
        bits = f"(u{8 * step.dtype.itemsize})0x{step.args[0]:x}ul"
        return f"AS_{result}({bits})" if step.dtype.kind == "f" else f"({result}){bits}"
    source, a, b = expression[step.args[-1]].dtype, names[0], names[-1]
    # Signed overflow is undefined in C, and small types are promoted to signed.
    wrapping = "" if source.kind == "f" else "(u64)" if source.itemsize == 8 else "(u32)"
    if op in _OPERATORS:
        return f"({result})({wrapping}{a} {_OPERATORS[op]} {wrapping}{b})"
    if op in ("maximum", "minimum"):
        return f"({a} {'>' if op == 'maximum' else '<'} {b}{f' || {a} != {a}' * (source.kind == 'f')}) ? {a} : {b}"
    reinterprets = op == "bitcast" and source != step.dtype
    return {
        "negative": f"({result})-{wrapping}{a}",
        "rint": f"rint({a})",
        "equal": f"{a} == {b}",
        "less": f"{a} < {b}",
        "where": f"{a} ? {names[len(names) // 2]} : {b}",
        "widen_half": f"widen_half({a})",
        "narrow_half": f"narrow_half({a})",
    }.get(op, f"AS_{result}({a})" if reinterprets else f"({result}){a}")
