"""Scalar operations, with NumPy's results where ONNX Runtime's differ."""

from collections.abc import Callable

import numpy as np

from restride._support.dtypes import BOOL, is_float
from restride._support.scalars import rule_for
from restride.targets.onnx.builder import Builder, Value, is_text

Rule = Callable[..., Value]


def apply(builder: Builder, name: str, operands: list[Value]) -> Value:
    dtype = operands[-1].dtype
    if is_text(dtype) and name != "where":
        raise TypeError(f"export: ONNX has no {name} for the dtype {dtype}")
    return rule_for(RULES, name, "the ONNX target")(builder, *operands)


def select(builder: Builder, condition: Value, a: Value, b: Value) -> Value:
    """`a` where `condition` holds, and `b` elsewhere."""
    known = builder.constants.get(a.name)
    if not is_float(a.dtype) or (known is not None and not np.signbit(known[known == 0]).any()):
        return builder.op("Where", condition, a, b)
    # ONNX Runtime's Where drops the sign of a zero in its first branch, and undoes a Not that swaps the branches.
    one, opposite = builder.constant(1, a.dtype), builder.op("Xor", condition, builder.constant(True, BOOL))
    return builder.op("Mul", builder.op("Where", opposite, one, a), builder.op("Where", condition, one, b))


def _operator(name: str, on_bool: str | None = None) -> Rule:
    return lambda builder, *operands: builder.op(on_bool if on_bool and operands[0].dtype == BOOL else name, *operands)


def _negative(builder: Builder, x: Value) -> Value:
    return builder.op("Sub", builder.constant(0, x.dtype), x) if x.dtype.kind == "u" else builder.op("Neg", x)


def _divide(builder: Builder, a: Value, b: Value) -> Value:
    if np.all(builder.constants.get(a.name, 0) == 1):
        # ONNX Runtime rewrites 1 / x * y as y / x, which rounds differently.
        a, b = builder.op("Neg", a), builder.op("Neg", b)
    return builder.op("Div", a, b)


RULES: dict[str, Rule] = {
    "add": _operator("Add", "Or"),
    "subtract": _operator("Sub"),
    "multiply": _operator("Mul", "And"),
    "divide": _divide,
    "negative": _negative,
    "absolute": lambda builder, x: x if x.dtype.kind in "bu" else builder.op("Abs", x),
    "maximum": _operator("Max", "Or"),
    "minimum": _operator("Min", "And"),
    "rint": lambda builder, x: builder.op("Round", x) if is_float(x.dtype) else x,
    "equal": _operator("Equal"),
    "less": _operator("Less"),
    "where": select,
}
